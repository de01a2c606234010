"""Sharded tensors. Each rank writes its rows to its own file, and reads only the rows that it needs."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer_cli.state.stored_keys import check_known_keys
from trainer_cli.utils.digests import digest_file
from trainer_cli.utils.tensors import create_lazy_tensor, get_local_row_range, get_local_shard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# For each tensor: its `shape`, its `dtype`, and as `parts` a list of `[file name, first row, row count]`.
ShardLayouts = dict[str, dict[str, Any]]

WEIGHTS_PREFIX = "weights/"  # In a shard, it distinguishes the weights from the training state.


def write_shard(tensors: dict[str, Tensor], directory: Path, rank: int) -> tuple[Path, str, ShardLayouts]:
    """Write this rank's rows of `tensors`. Returns the file's path, its digest and the layouts of those rows."""
    directory.mkdir(parents=True, exist_ok=True)
    local_shards = {}
    seen_addresses: set[int] = set()
    for key, tensor in tensors.items():
        local_shard = get_local_shard(tensor.detach()).contiguous()
        is_tied = local_shard.data_ptr() in seen_addresses
        local_shards[key] = local_shard.clone() if is_tied else local_shard  # safetensors rejects shared memory.
        seen_addresses.add(local_shard.data_ptr())
    temporary_path = directory / f".{rank}"
    save_file(local_shards, temporary_path)
    digest = digest_file(temporary_path)
    path = temporary_path.rename(directory / f"shard-{rank:05d}-{digest[:16]}.safetensors")
    return path, digest, {key: _describe_layout(tensor, path.name) for key, tensor in tensors.items()}


def _describe_layout(tensor: Tensor, filename: str) -> dict[str, Any]:
    rows = get_local_row_range(tensor)
    return {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "parts": [[filename, rows.start, len(rows)]],
    }


def merge_layouts(layouts_by_rank: list[ShardLayouts]) -> ShardLayouts:
    """Return the layouts that list every rank's rows."""
    return {
        key: layout | {"parts": [row_block for layouts in layouts_by_rank for row_block in layouts[key]["parts"]]}
        for key, layout in layouts_by_rank[0].items()
    }


def create_lazy_shard_tensors(layouts: ShardLayouts, get_path: Callable[[str], Path]) -> dict[str, Tensor]:
    """Return a lazy tensor for each layout. `get_path` maps a file name to a path, when that file is first read."""
    for key, layout in layouts.items():
        check_known_keys(layout, ("shape", "dtype", "parts"), f"the shard layout of {key}")
    return {
        key: create_lazy_tensor(
            layout["shape"], getattr(torch, layout["dtype"]), partial(_read_rows, key, layout, get_path)
        )
        for key, layout in layouts.items()
    }


def _read_rows(key: str, layout: dict[str, Any], get_path: Callable[[str], Path], rows: range) -> Tensor:
    result = torch.empty((len(rows), *layout["shape"][1:]), dtype=getattr(torch, layout["dtype"]))
    for filename, first_row, row_count in layout["parts"]:
        start = max(rows.start, first_row)
        stop = min(rows.stop, first_row + row_count)
        if start < stop:
            file_rows = range(start - first_row, stop - first_row)
            result[start - rows.start : stop - rows.start] = read_tensor_rows(get_path(filename), key, file_rows)
    return result


def read_tensor_rows(path: Path, key: str, rows: range) -> Tensor:
    """Read `rows` of the tensor `key`. The file is unmapped after each call, so that resident memory stays bounded."""
    with safe_open(path, "pt") as file:
        return file.get_slice(key)[rows.start : rows.stop].clone()


def read_legacy_shards(layouts: ShardLayouts, directory: Path, mesh: "DeviceMesh | None") -> dict[str, Tensor]:
    """Read the shards that earlier releases wrote with torch.distributed.checkpoint, in full if `mesh` is None."""
    from torch.distributed import checkpoint, tensor

    def allocate_tensor(shape: list[int], dtype: str) -> Tensor:
        if mesh is None:
            return torch.empty(shape, dtype=getattr(torch, dtype))
        return tensor.empty(shape, dtype=getattr(torch, dtype), device_mesh=mesh, placements=[tensor.Shard(0)])

    tensors = {key: allocate_tensor(**layout) for key, layout in layouts.items()}
    storage_reader = checkpoint.HuggingFaceStorageReader(str(directory))
    with warnings.catch_warnings(action="ignore"):  # torch warns about loading in a single process.
        checkpoint.load(tensors, storage_reader=storage_reader, no_dist=mesh is None)
    return tensors
