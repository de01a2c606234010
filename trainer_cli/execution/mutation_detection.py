"""Detecting cheaply that some layers have not been modified."""

import operator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.execution.allowlist import CALL_OVERRIDE_ATTRIBUTE, HOOK_TABLES
from trainer_cli.state.settings import get_scalar_settings
from trainer_cli.utils.digests import digest_bytes, digest_values
from trainer_cli.utils.tensors import view_as_bytes

_C: Any = torch._C
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_get_requires_grad = operator.attrgetter("requires_grad")
_get_shape = operator.attrgetter("shape")


class LayerChangeDetector:
    """Records the state of `layers`, which are submodules of `parent`.

    A write through `.data` does not change a tensor's version, and a digest at every step would be slow. Each tensor is
    therefore marked as copy-on-write. torch removes that mark whenever anything could write to its memory.
    """

    def __init__(self, parent: nn.Module, layers: list[nn.Module]) -> None:
        self._parent = parent
        self._layers = layers
        self._attributes = [vars(layer) for layer in layers]
        self._getters = [operator.itemgetter(*(names.keys() - {CALL_OVERRIDE_ATTRIBUTE})) for names in self._attributes]
        self._tables = [vars(layer)[name] for layer in layers for name in (*_MEMBER_TABLES, *HOOK_TABLES)]
        self._tensors = [tensor for layer in layers for tensor in (*layer.parameters(False), *layer.buffers(False))]
        settings = [(type(layer).__name__, get_scalar_settings(vars(layer) | {"training": None})) for layer in layers]
        self.tensor_digests = [digest_bytes(view_as_bytes(tensor)) for tensor in self._tensors]
        self.digest = digest_values(settings, self.tensor_digests)
        self._objects = self._list_objects()
        supports_marks = (
            hasattr(torch, "_lazy_clone") and hasattr(_C, "_is_cow_tensor") and hasattr(_C, "_data_address")
        )
        self._is_marked = supports_marks and all(map(_owns_memory, self._tensors))
        if self._is_marked:
            for tensor in self._tensors:
                torch._lazy_clone(tensor.detach())
        self._layouts = self._read_layouts()

    def passes_fast_identity_check(self) -> bool:
        """Return True only if the layers are unchanged. It runs at every step, so each loop is a single call into C."""
        with _C.DisableTorchFunction():
            try:
                objects = self._list_objects()
            except KeyError:  # An attribute has been deleted.
                return False
            return (
                self._is_marked
                and len(objects) == len(self._objects)
                and all(map(operator.is_, objects, self._objects))
                and all(map(_C._is_cow_tensor, self._tensors))
                and self._read_layouts() == self._layouts
            )

    def _list_objects(self) -> list[Any]:
        """Return every object whose replacement counts as a change."""
        override_flags = map(operator.contains, self._attributes, repeat(CALL_OVERRIDE_ATTRIBUTE))
        return [
            *self._parent._modules.values(),
            *map(operator.sub, map(len, self._attributes), override_flags),
            *chain.from_iterable(map(operator.call, self._getters, self._attributes)),
            *chain.from_iterable(map(dict.values, filter(None, self._tables))),
            *map(type, self._layers),
            *map(_get_requires_grad, self._tensors),
        ]

    def _read_layouts(self) -> list[Any]:
        readers = (_C._data_address, _get_shape, Tensor.stride) if self._is_marked else ()
        return [list(map(reader, self._tensors)) for reader in readers]


def _owns_memory(tensor: Tensor) -> bool:
    """Return whether only torch can write to the storage of `tensor`.

    Storage shared with numpy is not resizable, and torch does not detect writes to it.
    """
    return tensor.untyped_storage().resizable() and not tensor.is_shared()
