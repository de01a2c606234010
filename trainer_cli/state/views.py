"""Tensors that share memory, as `weight.data` does with `weight`. They must share it again after a restore."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer_cli.state.snapshot import Snapshot
from trainer_cli.utils.tensors import is_sharded


def find_views(current_snapshot: Snapshot, built_snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    """Return the base, offset and strides of each tensor view that was created since `built_snapshot`."""
    views = {}
    for tensors in _group_by_storage(current_snapshot):
        # The preferred bases come first: built tensors, then parameters, then large tensors.
        tensors.sort(key=lambda item: (item[0] not in built_snapshot.slots, type(item[1]) is Tensor, -item[1].numel()))
        bases: dict[str, Tensor] = {}
        for name, tensor in tensors:
            base_names = (candidate for candidate, base in bases.items() if _contains_view(base, tensor))
            if name in built_snapshot.slots or (base_name := next(base_names, None)) is None:
                bases[name] = tensor
                continue
            base = bases[base_name]
            views[name] = {
                "base": base_name,
                "offset": tensor.storage_offset() - base.storage_offset(),
                "strides": list(tensor.stride()),
                "of": list(base.stride()),
            }
    return views


def _group_by_storage(snapshot: Snapshot) -> list[list[tuple[str, Tensor]]]:
    groups = defaultdict(list)
    for name in snapshot.slots:
        obj = snapshot.objects[name]
        if isinstance(obj, Tensor) and obj.layout == torch.strided and not is_sharded(obj) and obj.numel():
            groups[obj.untyped_storage()._cdata, obj.dtype].append((name, obj))
    return list(groups.values())


def share_memory(tensor: Tensor, base: Tensor, view: dict[str, Any]) -> None:
    """Make `tensor` the `view` of `base` from `find_views`, unless the layout of `base` has changed."""
    has_same_layout = list(base.stride()) == view["of"] and base.dtype == tensor.dtype and base.device == tensor.device
    if has_same_layout and view["offset"] + _compute_extent(tensor.shape, view["strides"]) <= base.numel():
        tensor.data = base.detach().as_strided(tensor.shape, view["strides"], base.storage_offset() + view["offset"])


def _contains_view(base: Tensor, tensor: Tensor) -> bool:
    offset = int(tensor.storage_offset() - base.storage_offset())
    is_dense = _compute_extent(base.shape, base.stride()) == base.numel()
    return is_dense and offset >= 0 and offset + _compute_extent(tensor.shape, tensor.stride()) <= base.numel()


def _compute_extent(shape: torch.Size, strides: Sequence[int]) -> int:
    """Return the number of storage elements from a tensor's first element to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
