"""Check that saved state refers only to classes, attributes and keys that the built-in components still have.

Otherwise a rename would silently reset state on resume. Changes to user code are detected by its digests instead.
"""

from collections.abc import Mapping
from typing import Any

from trainer_cli.state.code_names import resolve_code_name
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.snapshot import Snapshot
from trainer_cli.state.state_methods import find_state_methods
from trainer_cli.state.stored_keys import UnknownStoredKeyError, check_known_keys
from trainer_cli.utils.capabilities import Capability, has_capability

_PACKAGE_PREFIX = "trainer_cli."


def check_code_names(saved_state: SavedState) -> None:
    """Raise `UnknownStoredKeyError` if `saved_state` names a class of this package that cannot be resolved."""
    package_names = (name for name in saved_state.get_code_names() if name.startswith(_PACKAGE_PREFIX))
    unresolved_names = sorted(name for name in package_names if resolve_code_name(name) is None)
    if unresolved_names:
        raise UnknownStoredKeyError("the saved objects", unresolved_names)


def check_saved_keys(saved_state: SavedState, built_snapshot: Snapshot) -> None:
    """Raise `UnknownStoredKeyError` if `saved_state` has state that the objects in `built_snapshot` do not define.

    `built_snapshot` must come from the config of `saved_state`, since another config builds other objects.
    """
    for name, saved_object in saved_state.objects.items():
        if "recipe" in saved_object:
            _check_created_object(name, saved_object, built_snapshot)
        elif name not in built_snapshot.objects:
            _check_missing_object(name, built_snapshot)
        elif name in built_snapshot.slots and _is_built_in(built_snapshot.objects[name]):
            # `was` lists the changed slots that the object had when it was built. Any others are the user's additions.
            check_known_keys(_list_attributes(saved_object.get("was", {})), built_snapshot.slots[name], name)
    for name, state_dict in saved_state.state_dicts.items():
        if name in built_snapshot.objects:
            _check_state_dict(name, state_dict, built_snapshot.objects[name])


def _check_state_dict(name: str, state_dict: Any, obj: Any) -> None:
    methods = find_state_methods(obj)
    if methods and methods.keys is not None:
        check_known_keys(state_dict, methods.keys, name)
        _check_nested_mappings(name, state_dict, obj)
    elif not methods and _is_built_in(obj) and not getattr(obj, "observes_only", False):  # An observer is replaceable.
        check_known_keys(state_dict, (), name)


def _check_nested_mappings(name: str, state_dict: Mapping[str, Any], obj: Any) -> None:
    """Check the `(path, keys)` pairs in the object's `nested_state_keys`. In a dotted path, `*` matches any key."""
    for path, known_keys in getattr(obj, "nested_state_keys", ()):
        mappings = [state_dict]
        for pattern in path.split("."):
            mappings = [value for mapping in mappings for key, value in mapping.items() if pattern in ("*", key)]
        for mapping in mappings:
            check_known_keys(mapping, known_keys, f"{name}.{path}")


def _check_missing_object(name: str, built_snapshot: Snapshot) -> None:
    ancestor_name = name
    while ancestor_name and ancestor_name not in built_snapshot.objects:
        ancestor_name = ancestor_name.rpartition(".")[0]
    if ancestor_name and _is_built_in(built_snapshot.objects[ancestor_name]):
        raise UnknownStoredKeyError(ancestor_name, [name.removeprefix(f"{ancestor_name}.")])


def _check_created_object(name: str, saved_object: Mapping[str, Any], built_snapshot: Snapshot) -> None:
    """Compare a copy of a built-in object with the built instances of its class.

    User code may add attributes to a copy, so an unknown attribute is an error only if a known one is also missing.
    """
    class_name = saved_object["recipe"].get("class")
    cls = resolve_code_name(class_name) if class_name else None
    if not has_capability(cls, Capability.BUILT_IN):
        return
    attribute_sets = [
        _list_attributes(slots)
        for built_name, slots in built_snapshot.slots.items()
        if type(built_snapshot.objects[built_name]) is cls
    ]
    saved_attributes = _list_attributes(saved_object["slots"])
    if attribute_sets and set.intersection(*attribute_sets) - saved_attributes:
        check_known_keys(saved_attributes, set.union(*attribute_sets), name)


def _list_attributes(slots: Mapping[str, Any]) -> set[str]:
    return {slot for slot in slots if not slot.startswith("$")}


def _is_built_in(obj: object) -> bool:
    return has_capability(type(obj), Capability.BUILT_IN)
