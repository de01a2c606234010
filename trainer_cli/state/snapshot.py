"""Snapshots of an object graph, in which each object has a name such as `model.head.weight`."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer_cli.state.slots import (
    GLOBAL_PREFIX,
    TYPES_WITH_CONTENTS,
    Slots,
    diff_slots,
    is_same_value,
    read_contents,
    read_slots,
    write_contents,
    write_slots,
)
from trainer_cli.state.torch_hooks import HOOK_PREFIX
from trainer_cli.state.tree import SCALAR_TYPES, are_scalars
from trainer_cli.state.value_categories import ValueCategory, classify_value, get_composite_items
from trainer_cli.utils.digests import digest_bytes
from trainer_cli.utils.randomness import GENERATOR_TYPES
from trainer_cli.utils.tensors import get_local_shard, is_sharded, view_as_bytes
from trainer_cli.utils.user_code import is_user_module

_BASIC_TYPE_MODULES = ("builtins", "collections", "types", "numpy", "torch")


class Snapshot:
    """The slots of every object that is reachable from `roots`. Contents, such as a tensor's values, are not copied.

    `unvisited` objects get names but are not traversed. Objects keep the names that they have in `previous`. Without
    `traverse_libraries`, instances of third-party classes other than modules and tensors are treated as opaque.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        unvisited_objects: Mapping[str, Any] | None = None,
        previous_snapshot: "Snapshot | None" = None,
        traverse_libraries: bool = True,
    ) -> None:
        unvisited_objects = unvisited_objects or {}
        self.objects: dict[str, Any] = {
            **(previous_snapshot.objects if previous_snapshot else {}),
            **roots,
            **unvisited_objects,
        }
        self.names = {id(obj): name for name, obj in self.objects.items()}
        self.slots: dict[str, Slots] = {}
        self.opaque: dict[str, str] = {}  # The parent's name for each opaque object.
        self.parents: dict[str, str] = {}  # The parent's name for each traversed object.
        self.root_names: dict[str, str] = {}
        self._previous = previous_snapshot
        self._traverse_libraries = traverse_libraries
        self._seen_ids = {id(obj) for obj in (*roots.values(), *unvisited_objects.values())}
        self._queue: deque[tuple[str, Any]] = deque()
        self._deferred_hooks: deque[tuple[Any, str, str]] = deque()
        for name, root in roots.items():
            self._queue.append((name, root))
            self._visit_queue(name)
        # Inference does not need the torch hooks registered on a model, so they are visited last and belong to no root.
        while self._deferred_hooks:
            self._add_value(*self._deferred_hooks.popleft())
            self._visit_queue("")

    def is_new(self, obj: Any) -> bool:
        """Return whether `obj` was created after the first of the previous snapshots."""
        return self._previous is not None and (id(obj) not in self._previous.names or self._previous.is_new(obj))

    def is_saved(self, obj: Any, slot: str) -> bool:
        """Return whether `slot` of `obj` is part of its state."""
        if slot.startswith(GLOBAL_PREFIX):
            return not self.is_new(obj)
        if slot[:1] == "$":  # It describes the object itself.
            return True
        if slot[:1] == "_" and type(obj).__module__.startswith("transformers."):
            return False  # These are caches, and flags that record which hooks the library has installed.
        return slot not in getattr(type(obj), "not_saved", ())

    def _visit_queue(self, root_name: str) -> None:
        while self._queue:
            name, obj = self._queue.popleft()
            self.slots[name] = read_slots(obj)
            self.root_names[name] = root_name
            for slot, value in self.slots[name].items():
                if type(value) in SCALAR_TYPES or id(value) in self._seen_ids:
                    continue
                if (type(value) is tuple and are_scalars(value)) or not self.is_saved(obj, slot):
                    continue
                path = name if slot in ("$items", "$values") else f"{name}.{slot.removeprefix(GLOBAL_PREFIX)}"
                if slot.startswith(HOOK_PREFIX) and not type(value.function).__module__.startswith("torch.nn.utils."):
                    self._deferred_hooks.append((value, path, name))
                else:
                    self._add_value(value, path, name)

    def _add_value(self, value: Any, path: str, parent_name: str) -> None:
        if id(value) in self._seen_ids:
            return
        category = classify_value(value)
        if category is ValueCategory.VALUE:
            return
        if category is ValueCategory.COMPOSITE:
            items = get_composite_items(value)
            if not are_scalars(items):
                for index, item in enumerate(items):
                    self._add_value(item, f"{path}.{index}", parent_name)
            return
        if category is ValueCategory.CODE and self.is_new(value):  # It is saved by its qualified name.
            return
        self._seen_ids.add(id(value))
        name = self._assign_name(value, path)
        if category is ValueCategory.OPAQUE or not (self._traverse_libraries or _has_basic_or_user_type(value)):
            self.opaque[name] = parent_name
        else:
            self.parents[name] = parent_name
            self._queue.append((name, value))

    def _assign_name(self, obj: Any, path: str) -> str:
        if id(obj) not in self.names:
            name = path
            while name in self.objects:
                name += "'"
            self.objects[name] = obj
            self.names[id(obj)] = name
        return self.names[id(obj)]


def _has_basic_or_user_type(value: Any) -> bool:
    module_name = type(value).__module__
    return module_name in _BASIC_TYPE_MODULES or isinstance(value, nn.Module | Tensor) or is_user_module(module_name)


def digest_array(array: np.ndarray) -> str:
    return digest_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def digest_contents(values: Any) -> str:
    """Return a digest of the shape and values of an array, or of a tensor's local shard."""
    if isinstance(values, np.ndarray):
        return f"{values.shape} {digest_array(values)}"
    tensor = get_local_shard(values).detach()
    if tensor.is_sparse:
        return digest_contents(tensor._indices()) + digest_contents(tensor._values())
    return f"{tuple(tensor.shape)} {digest_bytes(view_as_bytes(tensor.resolve_conj()))}"


@contextmanager
def record_edits(roots: Mapping[str, Any], unvisited_objects: Mapping[str, Any]) -> Iterator[Callable[[], None]]:
    """Record the slots that the block sets or removes. Yields a function that repeats those edits after the block."""
    snapshot = Snapshot(roots, unvisited_objects)
    edits: list[tuple[Any, Slots, list[str]]] = []

    def replay_edits() -> None:
        for obj, changed_slots, removed_slots in edits:
            remaining_slots = {slot: value for slot, value in read_slots(obj).items() if slot not in removed_slots}
            write_slots(obj, remaining_slots | changed_slots)

    yield replay_edits
    for name, original_slots in snapshot.slots.items():
        obj = snapshot.objects[name]
        changed_slots, removed_slots = diff_slots(original_slots, read_slots(obj))
        if changed_slots or removed_slots:
            edits.append((obj, changed_slots, removed_slots))


class ChangeDetector:
    """Detects cheaply whether the objects under `roots` have changed since construction. It ignores RNG state."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._snapshot = Snapshot(roots, traverse_libraries=False)
        self._versions = self._read_versions()

    def has_opaque_state(self) -> bool:
        """Return whether an object could change undetected, as an iterator or an open file can."""
        objects = (self._snapshot.objects[name] for name in self._snapshot.opaque)
        return any(isinstance(obj, Iterator) or not (callable(obj) or inspect.ismodule(obj)) for obj in objects)

    def find_first_change(self) -> str | None:
        """Return the name of a changed attribute or modified tensor, or None."""
        return next(itertools.chain(self.iter_changed_attributes(), self.iter_modified_tensors()), None)

    def iter_changed_attributes(self) -> Iterator[str]:
        """Yield the name of each attribute or container whose value has changed."""
        for name, original_slots in self._snapshot.slots.items():
            obj = self._snapshot.objects[name]
            current_slots = read_slots(obj)
            for slot in current_slots.keys() | original_slots.keys():
                is_unchanged = is_same_value(current_slots.get(slot, ...), original_slots.get(slot, ...))
                if not is_unchanged and self._snapshot.is_saved(obj, slot):
                    yield name if slot[0] == "$" else f"{name}.{slot}"

    def iter_modified_tensors(
        self, excluded_objects: Iterable[Any] = (), written_tensors: Iterable[Tensor] = ()
    ) -> Iterator[str]:
        """Yield the name of each tensor or array, other than `excluded_objects`, that was modified in place.

        A write through `.data` keeps the tensor's version, so it is found only if `written_tensors` has that tensor.
        """
        written_names = {self._snapshot.names.get(id(tensor)) for tensor in written_tensors}
        excluded_names = {self._snapshot.names.get(id(obj)) for obj in excluded_objects}
        versions = self._read_versions()
        modified_names = (name for name in versions if versions[name] != self._versions[name] or name in written_names)
        return (name for name in modified_names if name not in excluded_names)

    def _read_versions(self) -> dict[str, int | str | None]:
        versions: dict[str, int | str | None] = {}
        for name in self._snapshot.slots:
            obj = self._snapshot.objects[name]
            if isinstance(obj, Tensor):
                versions[name] = None if obj.is_inference() else obj._version
            elif isinstance(obj, np.ndarray):
                versions[name] = digest_array(obj)
        return versions


@contextmanager
def rollback_changes(
    roots: Mapping[str, Any],
    unvisited_objects: Mapping[str, Any] | None = None,
    keep_parameters: bool = False,
    keep_generators: bool = False,
    only_on_error: bool = False,
) -> Iterator[None]:
    """On exit, undo all changes to the objects that are reachable from `roots`, other than through `unvisited_objects`.

    `keep_parameters` skips the copy of the parameters, for a block that does not modify them. `keep_generators` lets
    random generators advance. With `only_on_error`, the changes persist unless the block raises.
    """
    kept_types: tuple[type, ...] = GENERATOR_TYPES if keep_generators else ()
    if keep_parameters:
        kept_types += (nn.Parameter,)
    backup = StateBackup(roots, unvisited_objects, kept_types)
    should_roll_back = True
    try:
        yield
        should_roll_back = not only_on_error
    finally:
        if should_roll_back:
            backup.restore_objects()


class StateBackup:
    """The slots of the objects that are reachable from `roots`, and a copy of their contents except `kept_types`."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        unvisited_objects: Mapping[str, Any] | None = None,
        kept_types: tuple[type, ...] = (),
    ) -> None:
        snapshot = Snapshot(roots, unvisited_objects)
        self._slots = snapshot.slots
        # A lazy module creates its parameters in its first call, and they must persist.
        self.objects = {name: snapshot.objects[name] for name in snapshot.slots if not _is_lazy(snapshot.objects[name])}
        self._contents = [
            _ContentsBackup(obj)
            for obj in self.objects.values()
            if isinstance(obj, TYPES_WITH_CONTENTS) and not isinstance(obj, kept_types)
        ]

    def restore_objects(self) -> None:
        for contents in self._contents:
            contents.restore_contents()
        for name, obj in self.objects.items():
            write_slots(obj, self._slots[name])


def _is_lazy(obj: Any) -> bool:
    return isinstance(obj, nn.modules.lazy.LazyModuleMixin) and obj.has_uninitialized_params()  # type: ignore[misc]


class _ContentsBackup:
    def __init__(self, obj: Any) -> None:
        self.obj = obj
        self.contents: Any
        if isinstance(obj, Tensor):
            self.storage = obj.data
            self.gradient = obj.grad if obj.is_leaf else None
            # The copy is on the CPU, since the device may have no free memory.
            self.contents = get_local_shard(obj).detach().to("cpu", copy=True)
        else:
            self.contents = obj.copy() if isinstance(obj, np.ndarray) else read_contents(obj)

    def restore_contents(self) -> None:
        obj = self.obj
        if not isinstance(obj, Tensor):
            write_contents(obj, self.contents)
            return
        if not is_sharded(obj):
            obj.data = self.storage
        with torch.inference_mode(obj.is_inference()):
            # Writing through `.data` keeps the version counter, so a graph that has saved this tensor stays valid.
            write_contents(get_local_shard(obj).data, self.contents)
        if obj.is_leaf:
            obj.grad = self.gradient
