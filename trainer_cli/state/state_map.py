"""The map of all stateful objects of a run.

A resumed run rebuilds its objects from the config, so only the difference from that is saved: the slots that have
changed, and complete objects that were created later. An object's custom `state_dict` is saved as well.
"""

import copy
import math
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from trainer_cli.errors import InputError, format_indented_list, format_truncated_list
from trainer_cli.state.array_views import find_array_views
from trainer_cli.state.compatibility import check_code_names, check_saved_keys
from trainer_cli.state.fingerprints import OpaqueObjectMonitor
from trainer_cli.state.initial_values import MAX_SAVED_CONSTANT_BYTES, InitialValues
from trainer_cli.state.process_values import ProcessLocalValues
from trainer_cli.state.restorer import Restorer
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.serialization import KEEP, SlotEncoder
from trainer_cli.state.slots import TYPES_WITH_CONTENTS, read_contents
from trainer_cli.state.snapshot import Snapshot, digest_contents, record_edits, rollback_changes
from trainer_cli.state.state_methods import find_state_methods
from trainer_cli.state.torch_hooks import HOOK_PREFIX, TorchHook
from trainer_cli.state.value_categories import is_iterator
from trainer_cli.state.views import find_views
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.log import log

_CONTAINER_SLOTS = ("$items", "$keys", "$values")


@dataclass(frozen=True)
class StateEntry:
    """A root object of a `StateMap`."""

    obj: Any
    by_attributes: bool = True  # If False, only the object's state_dict is saved, if it has one.
    for_inference: bool = False  # Whether `eval` and `predict` need its state too.


class StateMap:
    """Captures and restores the state of `entries`, relative to their state when this map was constructed.

    `get_weights` returns the tensors whose values the caller saves and loads itself. New weights go to `device`.
    """

    def __init__(
        self, entries: Mapping[str, StateEntry], get_weights: Callable[[], Mapping[str, Tensor]], device: torch.device
    ) -> None:
        self.entries = dict(entries)
        self._get_weights = get_weights
        self._device = device
        # Inference entries are visited first, so that their descendants get the same names in an inference-only map.
        ordered_entries = sorted(entries.items(), key=lambda item: not item[1].for_inference)
        self._roots = {name: entry.obj for name, entry in ordered_entries if entry.by_attributes}
        self._unvisited_objects = {name: entry.obj for name, entry in ordered_entries if not entry.by_attributes}
        self._built_snapshot = Snapshot(self._roots, self._unvisited_objects)
        self._post_hook_snapshot = self._built_snapshot
        self._process_values = ProcessLocalValues()
        self._opaque_monitor = OpaqueObjectMonitor(self._built_snapshot)
        self._initial_values = InitialValues(self._built_snapshot, self._get_weight_ids())
        self._record_built_state()

    def _record_built_state(self) -> None:
        encoder = SlotEncoder(self._built_snapshot, set(self._built_snapshot.names))
        self._built_slots = {name: encoder.encode_slots(name) for name in self._built_snapshot.slots}
        weight_ids = self._get_weight_ids()
        self._built_digests = {}
        for name in self._built_snapshot.slots:
            obj = self._built_snapshot.objects[name]
            if isinstance(obj, Tensor | np.ndarray) and id(obj) not in weight_ids:
                self._built_digests[name] = digest_contents(obj)

    def snapshot_after_hooks(self) -> None:
        """Record the objects that the hooks' startup stages created. A resume runs those stages, and recreates them."""
        self._post_hook_snapshot = Snapshot(self._roots, self._unvisited_objects, self._built_snapshot)
        self._process_values.record_values(self._built_snapshot, self._post_hook_snapshot)
        self._opaque_monitor = OpaqueObjectMonitor(self._post_hook_snapshot)

    def restore_initial_values(self, saved_state: SavedState, reconfigured_entries: Collection[str]) -> list[str]:
        """Restore the values that user objects' constructors produced in the saved run. Call it before other restores.

        `reconfigured_entries` are those whose options have changed. Returns the names of the values that differ and
        cannot be restored.
        """
        differences = self._initial_values.restore_values(
            saved_state.initial_values, saved_state.objects, reconfigured_entries
        )
        if differences.restored:
            self._record_built_state()
            log.info(
                f"Restored the saved values of {format_truncated_list(differences.restored)}, which this process "
                "constructed differently. To keep a new value, list its attribute in the class's `not_saved`."
            )
        return differences.unrestorable

    def list_built_hooks(self) -> list[Any]:
        """Return the functions of the torch hooks that were registered before this map was constructed."""
        values = (value for slots in self._built_snapshot.slots.values() for value in slots.values())
        return [value.function for value in values if isinstance(value, TorchHook)]

    def check_no_iterators(self) -> None:
        """Raise `InputError` if an object without a state_dict stores an iterator, whose position cannot be saved."""
        snapshot = self._post_hook_snapshot
        iterator_names = [name for name in snapshot.opaque if is_iterator(snapshot.objects[name])]
        check_all_serializable(
            {name: "an iterator" for name in iterator_names if not self._is_covered_by_state_dict(snapshot, name)}
        )

    def capture_state(self) -> tuple[SavedState, SavedState]:
        """Return the state that inference needs, and the remaining state. Their tensors are live, not copies."""
        snapshot = Snapshot(self._roots, self._unvisited_objects, self._post_hook_snapshot)
        encoder = SlotEncoder(snapshot, set(self._post_hook_snapshot.names))
        weight_ids = self._get_weight_ids()
        views = find_views(snapshot, self._built_snapshot)
        array_views, overlapping_arrays = find_array_views(snapshot, self._built_snapshot)
        inference_state = SavedState()
        training_state = SavedState()
        for name in snapshot.slots:
            obj = snapshot.objects[name]
            saved_object = self._encode_changes(name, encoder)
            if isinstance(obj, TYPES_WITH_CONTENTS) and id(obj) not in weight_ids:
                if name in self._built_digests and digest_contents(obj) == self._built_digests[name]:
                    training_state.constants[name] = (
                        read_contents(obj) if _fits_size_limit(obj) else self._built_digests[name]
                    )
                else:
                    saved_object["contents"] = read_contents(obj)
            elif isinstance(obj, RemovableHandle):
                saved_object["removes"] = _find_hook_slot(obj, snapshot)
            if name in views:
                saved_object["view"] = views[name]
            elif name in array_views:
                saved_object["array_view"] = array_views[name]
            if type(obj) is Tensor and obj.is_leaf and obj.grad is not None:  # It may accumulate across steps.
                saved_object["gradient"] = obj.grad
            destination = inference_state if self._is_for_inference(snapshot, name) else training_state
            if saved_object:
                destination.objects[name] = saved_object
            if id(obj) in self._post_hook_snapshot.names and (methods := find_state_methods(obj)):
                destination.state_dicts[name] = methods.save()
        for name, obj in self._unvisited_objects.items():
            if methods := find_state_methods(obj):
                training_state.state_dicts[name] = methods.save()
        for name, record in self._initial_values.records.items():
            is_for_inference = self._is_for_inference(self._built_snapshot, self._built_snapshot.opaque.get(name, name))
            (inference_state if is_for_inference else training_state).initial_values[name] = record
        opaque_changes = self._opaque_monitor.find_changes(snapshot, weight_ids)
        unserializable = encoder.unserializable | overlapping_arrays | opaque_changes
        for name, description in unserializable.items():
            if not self._is_covered_by_state_dict(snapshot, name):
                training_state.unserializable[name] = description
                root_entry = self.entries.get(name.partition(".")[0])
                if root_entry and root_entry.for_inference:
                    inference_state.unserializable[name] = description
        return inference_state, training_state

    def check_compatible(self, saved_state: SavedState, config_has_changed: bool) -> None:
        """Raise `UnknownStoredKeyError` if no built-in object defines a class, attribute or key of `saved_state`."""
        check_code_names(saved_state)
        if not config_has_changed:
            check_saved_keys(saved_state, self._built_snapshot)

    def load_state_dicts(self, saved_state: SavedState, names: Collection[str]) -> None:
        """Load the saved state_dict of each object in `names` that has one."""
        for name in names:
            methods = find_state_methods(self._post_hook_snapshot.objects.get(name))
            if methods and name in saved_state.state_dicts:
                methods.load(copy.deepcopy(saved_state.state_dicts[name]))

    def restore_state(self, saved_state: SavedState, config_has_changed: bool, only_inference: bool = False) -> None:
        """Restore the entries to the `saved_state` state, except for the values of the weights.

        With `config_has_changed`, a slot that the new config builds with another value keeps that value.
        Raises `UnknownStoredKeyError` as `check_compatible` does.
        """
        self.check_compatible(saved_state, config_has_changed)
        restorer = Restorer(self._built_snapshot, self._post_hook_snapshot, saved_state.objects, self._device)
        if not config_has_changed:
            constants = {name: value for name, value in saved_state.constants.items() if not isinstance(value, str)}
            restorer.restore_constants(constants)
        for name, slots in self._built_slots.items():
            if not only_inference or self._is_for_inference(self._built_snapshot, name):
                restorer.restore_built_object(name, slots if config_has_changed else None, keep_hooks=only_inference)
        restorer.restore_links()
        self.load_state_dicts(saved_state, saved_state.state_dicts)

    def find_changed_constants(self, saved_state: SavedState) -> list[str]:
        """Return the names of the large constants, saved only as digests, that are now built with other values."""
        digests = {name: value for name, value in saved_state.constants.items() if isinstance(value, str)}
        return [name for name, digest in digests.items() if self._built_digests.get(name, digest) != digest]

    def rollback_changes(self, only_inference: bool = False) -> AbstractContextManager[None]:
        """Return a context manager that undoes all changes to the entries on exit."""
        return rollback_changes(*self._partition_entries(only_inference))

    def record_inference_edits(self) -> AbstractContextManager[Callable[[], None]]:
        """Return `record_edits` for the inference entries."""
        return record_edits(*self._partition_entries(only_inference=True))

    def _get_weight_ids(self) -> set[int]:
        return set(map(id, self._get_weights().values()))

    def _is_for_inference(self, snapshot: Snapshot, name: str) -> bool:
        root_entry = self.entries.get(snapshot.root_names[name])
        return root_entry is not None and root_entry.for_inference

    def _partition_entries(self, only_inference: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the objects to visit, and all other entries' objects."""
        roots = self._roots
        if only_inference:
            roots = {name: obj for name, obj in roots.items() if self.entries[name].for_inference}
        return roots, {name: entry.obj for name, entry in self.entries.items() if name not in roots}

    def _encode_changes(self, name: str, encoder: SlotEncoder) -> dict[str, Any]:
        snapshot = encoder.snapshot
        slots = encoder.encode_slots(name) | dict.fromkeys(self._process_values.get_slot_names(name, snapshot), KEEP)
        built_slots = self._built_slots.get(name)
        if built_slots is None:
            return {"recipe": encoder.encode_recipe(name), "slots": slots}
        obj = snapshot.objects[name]
        changed_slots = {
            slot: value
            for slot, value in slots.items()
            if (slot not in built_slots or built_slots[slot] != value) and snapshot.is_saved(obj, slot)
        }
        removed_slots = sorted({*built_slots, *self._post_hook_snapshot.slots.get(name, ())} - slots.keys())
        if not (changed_slots or removed_slots):
            return {}
        original_values = {
            slot: built_slots[slot] for slot in changed_slots if slot in built_slots and slot not in _CONTAINER_SLOTS
        }
        return {"slots": changed_slots, "was": original_values, "removed": removed_slots}

    def _is_covered_by_state_dict(self, snapshot: Snapshot, name: str) -> bool:
        """Return whether this object or an ancestor has a state_dict, which is then responsible for it.

        A built-in object's state_dict does not count, since it cannot cover what user code attaches to that object.
        """
        if name not in snapshot.objects:
            name = name.rpartition(".")[0]
        while name in snapshot.objects:
            obj = snapshot.objects[name]
            is_built_in = has_capability(type(obj), Capability.BUILT_IN)
            if not is_built_in and id(obj) in self._post_hook_snapshot.names and find_state_methods(obj):
                return True
            name = snapshot.parents.get(name) or snapshot.opaque.get(name, "")
        return False


def check_all_serializable(unserializable: Mapping[str, str]) -> None:
    """Raise `InputError` if `unserializable`, which maps object names to descriptions, is not empty."""
    if not unserializable:
        return
    lines = [f"{name}: {description}" for name, description in unserializable.items()]
    error_message = format_indented_list("Resume would not be exact, because these values cannot be saved:", lines)
    raise InputError(
        f"{error_message}\nDefine state_dict and load_state_dict on the object that contains the value. "
        "If the value cannot affect results, list its attribute in that class's `not_saved`."
    )


def _find_hook_slot(handle: RemovableHandle, snapshot: Snapshot) -> list[str] | None:
    """Return the object name and slot of the torch hook that `handle` removes."""
    for name, slots in snapshot.slots.items():
        for slot, value in slots.items():
            if slot.startswith(HOOK_PREFIX) and value.id == handle.id:
                return [name, slot]
    return None


def _fits_size_limit(values: Any) -> bool:
    return math.prod(values.shape) * values.itemsize <= MAX_SAVED_CONSTANT_BYTES
