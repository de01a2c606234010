"""Arrays that share memory with another array or a tensor. They must share it again after a restore."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_cli.state.snapshot import Snapshot
from trainer_cli.utils.tensors import is_sharded


class _MemoryRange(NamedTuple):
    name: str
    start: int
    end: int
    array: np.ndarray


def find_array_views(
    current_snapshot: Snapshot, built_snapshot: Snapshot
) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """Return the base, byte offset and strides of each view that involves an array and is not in `built_snapshot`.

    The second result describes the objects that overlap another in a way that cannot be restored.
    """
    views: dict[str, dict[str, Any]] = {}
    unsupported_reasons: dict[str, str] = {}
    objects = {name: current_snapshot.objects[name] for name in current_snapshot.slots}
    if not any(isinstance(obj, np.ndarray) for obj in objects.values()):
        return views, unsupported_reasons
    # `Tensor.numpy` makes a storage permanently non-resizable, so a resizable one is not shared with an array.
    objects = {name: obj for name, obj in objects.items() if not _has_resizable_storage(obj)}
    ranges = []
    for name, obj in objects.items():
        array = _view_as_array(obj)
        if array is not None and array.size:
            ranges.append(_MemoryRange(name, *np.lib.array_utils.byte_bounds(array), array))
    ranges.sort(
        key=lambda span: (
            span.start,
            -span.end,
            span.name not in built_snapshot.slots,
            not span.array.flags.c_contiguous,
        )
    )
    base = None
    for view in ranges:
        if base is None or view.start >= base.end:
            base = view
            continue
        names = (view.name, base.name)
        if all(name in built_snapshot.slots for name in names) or all(
            isinstance(objects[name], Tensor) for name in names
        ):
            continue
        if view.name not in built_snapshot.slots and view.end <= base.end and base.array.flags.c_contiguous:
            offset = view.array.ctypes.data - base.start
            views[view.name] = {"base": base.name, "offset": offset, "strides": list(view.array.strides)}
        elif view.array.flags.writeable and np.shares_memory(view.array, base.array):
            unsupported_reasons[view.name] = f"an array that partly overlaps {base.name}"
    return views, unsupported_reasons


def create_array_view(base: Any, contents: Any, view: dict[str, Any]) -> Any:
    """Return the `view` of `base`, with the type and shape of `contents`, or None if `base` has another layout now."""
    base_array = _view_as_array(base)
    template = _view_as_array(contents)
    if base_array is None or template is None:
        return None
    try:
        array = np.ndarray(template.shape, template.dtype, base_array, view["offset"], view["strides"])
    except (TypeError, ValueError):
        return None
    return torch.from_numpy(array) if isinstance(contents, Tensor) else array


def _has_resizable_storage(obj: Any) -> bool:
    is_dense_tensor = isinstance(obj, Tensor) and obj.layout == torch.strided and not is_sharded(obj)
    return is_dense_tensor and (torch.nn.parameter.is_lazy(obj) or obj.untyped_storage().resizable())


def _view_as_array(obj: Any) -> np.ndarray | None:
    if isinstance(obj, np.ndarray):
        return obj
    if not isinstance(obj, Tensor) or is_sharded(obj) or not obj.is_cpu:
        return None
    try:
        return obj.detach().numpy()
    except (TypeError, RuntimeError, ValueError):  # numpy has no such dtype or layout.
        return None
