"""Write saved state into the objects that a resumed run has built, and recreate the objects that it created later."""

import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.state.array_views import create_array_view
from trainer_cli.state.code_names import get_closure_name, get_code_name
from trainer_cli.state.serialization import KEEP, UnresolvedReferenceError, create_empty_object, decode_value
from trainer_cli.state.slots import Slots, get_original_class, read_slots, write_contents, write_slots
from trainer_cli.state.snapshot import Snapshot
from trainer_cli.state.torch_hooks import HOOK_PREFIX, rebind_handle
from trainer_cli.state.views import share_memory
from trainer_cli.utils.tensors import is_sharded


class Restorer:
    """Restores `saved_objects`, the `objects` of a `SavedState`.

    The snapshot `built` was taken after construction, and `after_hooks` after the hooks' startup stages.
    """

    def __init__(
        self,
        built_snapshot: Snapshot,
        post_hook_snapshot: Snapshot,
        saved_objects: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self._built_snapshot = built_snapshot
        self._post_hook_snapshot = post_hook_snapshot
        self._saved_objects = saved_objects
        self._device = device
        self._recreated_objects: dict[str, Any] = {}

    def restore_constants(self, constants: Mapping[str, Any]) -> None:
        """Write `constants` into the built tensors and arrays, which may come from an unseeded generator."""
        for name, contents in constants.items():
            if name in self._built_snapshot.slots:
                write_contents(self._built_snapshot.objects[name], contents)

    def restore_built_object(self, name: str, configured_slots: Slots | None, keep_hooks: bool) -> None:
        """Restore an object that the config builds.

        A slot keeps its value in `configured_slots` if that differs from the value that the saved run built.
        With `keep_hooks`, torch hooks that were registered since construction are kept.
        """
        obj = self._built_snapshot.objects[name]
        saved_object = self._saved_objects.get(name, {})
        live_slots = read_slots(obj)
        slots = self._get_initial_slots(name, live_slots, keep_hooks)
        for slot in saved_object.get("removed", ()):
            slots.pop(slot, None)
        original_values = saved_object.get("was", {})
        changed_slots = {
            slot: value
            for slot, value in saved_object.get("slots", {}).items()
            if configured_slots is None
            or slot not in original_values
            or configured_slots.get(slot) == original_values[slot]
        }
        slots |= self._decode_slots(changed_slots, live_slots)
        if isinstance(obj, Tensor) and slots["$shape"] != tuple(obj.shape) and not is_sharded(obj):
            obj.data = obj.new_zeros(slots["$shape"])
        if "contents" in saved_object:
            write_contents(obj, saved_object["contents"])
        write_slots(obj, slots)

    def restore_links(self) -> None:
        """Bind handles to their hooks, gradients to their tensors, and views to their bases. Call this last."""
        for name, saved_object in self._saved_objects.items():
            if saved_object.get("removes"):
                owner_name, slot = saved_object["removes"]
                with suppress(UnresolvedReferenceError):
                    rebind_handle(self._resolve_object(name), self._resolve_object(owner_name), slot)
            if "gradient" in saved_object:
                with suppress(UnresolvedReferenceError):
                    _restore_gradient(self._resolve_object(name), saved_object["gradient"])
            view = saved_object.get("view")
            if view and name in self._recreated_objects:
                with suppress(UnresolvedReferenceError):
                    share_memory(self._recreated_objects[name], self._resolve_object(view["base"]), view)

    def _get_initial_slots(self, name: str, live_slots: Slots, keep_hooks: bool) -> Slots:
        """Return the slots as built, plus the live ones that a restore must not reset."""
        obj = self._built_snapshot.objects[name]
        built_slots = self._built_snapshot.slots[name]
        slots_after_hooks = self._post_hook_snapshot.slots.get(name, {})
        slots = dict(built_slots)
        for slot, value in live_slots.items():
            is_persistent = slot in slots_after_hooks or (keep_hooks and slot.startswith(HOOK_PREFIX))
            if not self._built_snapshot.is_saved(obj, slot) or (slot not in built_slots and is_persistent):
                slots[slot] = value
        return slots

    def _decode_slots(
        self, encoded_slots: Mapping[str, Any], live_slots: Slots, is_empty_object: bool = False
    ) -> Slots:
        slots = {}
        for slot, value in encoded_slots.items():
            try:
                slots[slot] = decode_value(value, self._resolve_object)
            except UnresolvedReferenceError:
                is_required = is_empty_object and value != KEEP
                if is_required and not slot.startswith(HOOK_PREFIX):
                    raise  # A partially restored object must not be used.
                if not is_required and slot in live_slots:
                    slots[slot] = live_slots[slot]
        return slots

    def _resolve_object(self, name: str) -> Any:
        if name in self._recreated_objects:
            return self._recreated_objects[name]
        if "recipe" in self._saved_objects.get(name, {}):
            return self._recreate_object(name)
        if name not in self._post_hook_snapshot.objects:
            raise UnresolvedReferenceError
        return self._post_hook_snapshot.objects[name]

    def _recreate_object(self, name: str) -> Any:
        saved_object = self._saved_objects[name]
        # An object that a hook has just recreated is filled in place, since it may hold an open file.
        obj = self._post_hook_snapshot.objects.get(name)
        is_empty_object = name in self._built_snapshot.objects or not _matches_recipe(obj, saved_object)
        if is_empty_object:
            obj = self._create_empty_object(saved_object)
        self._recreated_objects[name] = obj
        try:
            if "contents" in saved_object:
                write_contents(obj, saved_object["contents"])
            write_slots(obj, self._decode_slots(saved_object["slots"], read_slots(obj), is_empty_object))
        except UnresolvedReferenceError:
            del self._recreated_objects[name]
            raise
        return obj

    def _create_empty_object(self, saved_object: Mapping[str, Any]) -> Any:
        contents = saved_object.get("contents")
        view = saved_object.get("array_view")
        if view and not saved_object["recipe"].get("is_parameter"):
            shared_array = create_array_view(self._resolve_object(view["base"]), contents, view)
            if shared_array is not None:
                return shared_array
        shape = decode_value(saved_object["slots"].get("$shape", ()), self._resolve_object)
        return create_empty_object(saved_object["recipe"], contents, shape, self._device)


def _restore_gradient(tensor: Any, gradient: Tensor) -> None:
    if isinstance(tensor, Tensor) and tensor.shape == gradient.shape:
        tensor.grad = gradient.to(tensor.device, tensor.dtype, copy=True)


def _matches_recipe(obj: Any, saved_object: Mapping[str, Any]) -> bool:
    recipe = saved_object["recipe"]
    if "tensor" in recipe:
        return isinstance(obj, Tensor) and obj.is_leaf and list(obj.shape) == saved_object["slots"]["$shape"]["parts"]
    if "array" in recipe:
        return isinstance(obj, np.ndarray) and obj.shape == saved_object["contents"].shape
    if "closure" in recipe:
        return isinstance(obj, types.FunctionType) and get_closure_name(obj) == recipe["closure"]
    return obj is not None and "class" in recipe and get_code_name(get_original_class(obj)) == recipe["class"]
