"""Operations that treat CPU, device, sharded and lazily loaded tensors uniformly."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_sharded(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a sharded tensor, or an unsharded tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the unsharded tensor. For a sharded one this is a collective, so every rank must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def get_local_row_range(tensor: Any) -> range:
    """Return the indices along dimension 0 that this rank stores. FSDP partitions them as `torch.chunk` does."""
    if not is_sharded(tensor):
        return range(len(tensor))
    rows_per_rank = math.ceil(len(tensor) / tensor.device_mesh.size())
    start = min(len(tensor), rows_per_rank * tensor.device_mesh.get_local_rank())
    return range(start, min(len(tensor), start + rows_per_rank))


def create_lazy_tensor(shape: Sequence[int], dtype: torch.dtype, read_rows: Callable[[range], Tensor]) -> Tensor:
    """Return a meta tensor that represents a tensor in a file. `copy_into` reads only the rows that it needs."""
    lazy_tensor = torch.empty(shape, dtype=dtype, device="meta")
    vars(lazy_tensor)["read_rows"] = read_rows
    return lazy_tensor


def materialize_tensor(tensor: Tensor, mesh: Any = None) -> Tensor:
    """Read a lazy tensor, sharded over the device `mesh` if there is one. Any other tensor is returned unchanged."""
    if not hasattr(tensor, "read_rows"):
        return tensor
    if mesh is None:
        return tensor.read_rows(range(len(tensor)))
    from torch.distributed.tensor import Shard, empty

    return copy_into(empty(tensor.shape, dtype=tensor.dtype, device_mesh=mesh, placements=[Shard(0)]), tensor)


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Copy `source` into `target` in place, and return `target`. A sharded target receives only its local shard."""
    with torch.no_grad():
        if read_rows := getattr(source, "read_rows", None):
            get_local_shard(target).copy_(read_rows(get_local_row_range(target)))
            return target
        if is_sharded(target) and not is_sharded(source):
            from torch.distributed.tensor import distribute_tensor

            source = source.to(target.device)
            source = distribute_tensor(source, target.device_mesh, target.placements, src_data_rank=None)  # type: ignore[attr-defined]
        return target.copy_(source)


def fetch_scalars(values: list[Any]) -> list[Any]:
    """Convert the tensors in `values` to Python numbers, in one device transfer if all are 0-dimensional tensors."""
    if values and all(isinstance(value, Tensor) and value.ndim == 0 for value in values):
        return torch.stack(values).flatten().tolist()
    return [value.item() if isinstance(value, Tensor) else value for value in values]


def reshape_for_row_broadcast(values: Tensor, reference: Tensor) -> Tensor:
    """Reshape one value per row so that it broadcasts over the other dimensions of `reference`."""
    return values.view(-1, *[1] * (reference.ndim - 1))


def view_as_bytes(tensor: Tensor) -> Any:
    """Return the tensor's data as a flat uint8 array. It uses DLPack, because `numpy()` makes a tensor unresizable."""
    return np.from_dlpack(tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8))


def get_partition_slice(size: int, index: int, partition_count: int) -> slice:
    """Return partition `index` of `size` elements, split contiguously and evenly. It may be empty."""
    return slice(math.ceil(size * index / partition_count), math.ceil(size * (index + 1) / partition_count))


def compute_bit_checksum(tensor: Tensor) -> Tensor:
    """Return a checksum of the bit patterns, which needs no copy of `tensor` and is defined for NaN.

    Their wrapping sum alone would miss a negation or a halving of 512 floats, so it includes the largest pattern.
    """
    values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    dtype = _INTEGER_DTYPES.get(values.itemsize, torch.uint8)
    patterns = values.view(dtype)
    total = patterns.sum(dtype=dtype)
    return total + patterns.amax() if patterns.numel() else total


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return whether `tensor` has a hook from `register_hook` or `register_post_accumulate_grad_hook`."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
