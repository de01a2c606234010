"""Write checkpoints in a background thread. Training waits only for a copy of the tensors to host memory."""

import json
import shutil
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from trainer_cli.checkpoint import reader, shards
from trainer_cli.checkpoint.atomic_files import fsync_path
from trainer_cli.checkpoint.attributes import serialize_attributes
from trainer_cli.checkpoint.reader import Manifest
from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.errors import RunError, SaveError
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.tree import encode_tree
from trainer_cli.utils.digests import digest_file
from trainer_cli.utils.tensors import gather_full_tensor, get_local_shard, is_sharded

T = TypeVar("T")
MAX_GATHERED_BYTES = 2**25  # Sharded weights up to this total size are gathered into one file.
_OPTIMIZER_KEY_PREFIX = "/saved/objects/optimizers."


class WriterGroup(Protocol):
    """The part of a process group that the writer uses."""

    @property
    def rank(self) -> int: ...
    @property
    def is_main(self) -> bool: ...
    def all_gather_object(self, value: T) -> list[T]: ...
    def wait_for_storage(self) -> None: ...


@dataclass
class PendingSave:
    """The contents of a checkpoint. Its tensors are live, and the writer copies them."""

    name: str
    manifest: Manifest
    weights: dict[str, Tensor]
    attributes: SavedState
    state: dict[str, Any]
    text_files: dict[str, str]  # Contents by file name.
    trainable_names: set[str]  # These weights must be finite. A buffer may be a mask of infinities.


class CheckpointWriter:
    """Writes one checkpoint at a time into `run_directory`. Ranks other than zero write only their shards."""

    def __init__(self, run_directory: RunDirectory, group: WriterGroup) -> None:
        self.run_directory = run_directory
        self.group = group
        self._executor = ThreadPoolExecutor(1, "checkpoint")
        self._pending_write: Future[None] | None = None
        # Host buffers are reused, since faulting in new memory takes several times as long as the copy.
        self._free_buffers: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)
        self._used_buffers: list[Tensor] = []

    def preallocate_buffers(self, tensors: list[Tensor]) -> None:
        """Allocate host buffers for `tensors` in the background, so that the first save is as fast as later ones."""

        def allocate_buffers() -> None:
            for tensor in tensors:
                buffer = _allocate_host_buffer(tensor)
                buffer.flatten().view(torch.uint8).numpy().fill(0)
                self._used_buffers.append(buffer)

        if self.group.is_main:
            self._pending_write = self._executor.submit(allocate_buffers)

    def save_checkpoint(self, pending_save: PendingSave) -> None:
        """Copy the tensors of `pending_save`, and start writing it. It is a collective operation.

        Raises `SaveError` if a shard or the previous checkpoint could not be written.
        Raises `RunError` if a shard or the previous checkpoint has non-finite weights.
        """
        self.wait_for_write()
        self.group.wait_for_storage()
        self._release_buffers()
        tensors: dict[str, Tensor] = {}
        encoded_state = encode_tree(pending_save.state, tensors)
        sharded_state = {key: tensors.pop(key) for key in list(tensors) if is_sharded(tensors[key])}
        sharded_weights = _select_weights_to_keep_sharded(pending_save.weights)
        weights = self._copy_to_host(
            {name: weight for name, weight in pending_save.weights.items() if name not in sharded_weights}
        )
        contents = serialize_attributes(pending_save.attributes)
        contents |= {filename: text.encode() for filename, text in pending_save.text_files.items()}
        prefixed_weights = {shards.WEIGHTS_PREFIX + name: weight for name, weight in sharded_weights.items()}
        layouts = self._write_shard(pending_save, sharded_state | prefixed_weights)
        if not self.group.is_main:
            return
        state_layouts = {key: layouts.pop(key) for key in sharded_state}
        contents[reader.STATE_FILE] = json.dumps({"state": encoded_state, "sharded": state_layouts}).encode()
        if sharded_weights:
            contents[reader.SHARD_INDEX_FILE] = json.dumps(layouts).encode()
        state_tensors = self._copy_to_host(tensors)
        self._pending_write = self._executor.submit(
            self._write_checkpoint, pending_save, weights, state_tensors, contents
        )

    def raise_if_failed(self) -> None:
        """Raise the error of a failed write or upload, without waiting."""
        self.run_directory.raise_if_failed()
        if self._pending_write and self._pending_write.done():
            self.wait_for_write()

    def wait_for_write(self) -> None:
        """Block until the background write has finished, and raise its error, if any."""
        pending_write = self._pending_write
        self._pending_write = None
        if pending_write:
            pending_write.result()

    def close(self) -> None:
        self._executor.shutdown()
        self._free_buffers.clear()
        self._used_buffers.clear()

    def _release_buffers(self) -> None:
        self._free_buffers.clear()
        for buffer in self._used_buffers:
            self._free_buffers[buffer.shape, buffer.dtype].append(buffer)
        self._used_buffers = []

    def _copy_to_host(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gather each tensor, which all ranks must do for a sharded one. Only rank zero gets copies."""
        tensor_copies = {}
        for name, tensor in tensors.items():
            full_tensor = gather_full_tensor(tensor.detach())
            if self.group.is_main:
                free_buffers = self._free_buffers[full_tensor.shape, full_tensor.dtype]
                buffer = free_buffers.pop() if free_buffers else _allocate_host_buffer(full_tensor)
                tensor_copies[name] = buffer.copy_(full_tensor)
        self._used_buffers += tensor_copies.values()
        return tensor_copies

    def _write_shard(self, pending_save: PendingSave, tensors: dict[str, Tensor]) -> shards.ShardLayouts:
        """Write this rank's rows of the sharded `tensors`, and list every rank's file in the manifest."""
        if not tensors:
            return {}
        for key, tensor in tensors.items():
            name = key.removeprefix(shards.WEIGHTS_PREFIX)
            if name in pending_save.weights or name.startswith(_OPTIMIZER_KEY_PREFIX):
                _check_finite(pending_save, name, get_local_shard(tensor.detach()).cpu())
        try:
            partial_path = self.run_directory.get_partial_path(pending_save.name)
            path, digest, layouts = shards.write_shard(tensors, partial_path, self.group.rank)
            path.chmod(partial_path.stat().st_mode & 0o666)
            self.run_directory.add_shard(pending_save.name, path, pending_save.manifest)
        except (OSError, SafetensorError) as error:
            raise self._create_save_error(pending_save, error) from None
        self.group.wait_for_storage()
        rank_shards = self.group.all_gather_object((path.name, digest, layouts))
        pending_save.manifest.files = {filename: shard_digest for filename, shard_digest, _ in rank_shards}
        return shards.merge_layouts([rank_layouts for _, _, rank_layouts in rank_shards])

    def _write_checkpoint(
        self,
        pending_save: PendingSave,
        weights: dict[str, Tensor],
        tensors: dict[str, Tensor],
        contents: dict[str, bytes],
    ) -> None:
        partial_path = self.run_directory.get_partial_path(pending_save.name)
        optimizer_tensors = {key: tensor for key, tensor in tensors.items() if key.startswith(_OPTIMIZER_KEY_PREFIX)}
        weights_filename = reader.UNSHARDED_WEIGHTS_FILE if reader.SHARD_INDEX_FILE in contents else reader.WEIGHTS_FILE
        try:
            for name, tensor in (weights | optimizer_tensors).items():
                _check_finite(pending_save, name, tensor)
            partial_path.mkdir(exist_ok=True)
            save_file(weights, partial_path / weights_filename, {"format": "pt"})
            save_file(tensors, partial_path / reader.STATE_TENSORS_FILE)
            for filename, content in contents.items():
                (partial_path / filename).write_bytes(content)
            _write_manifest_and_sync(partial_path, pending_save.manifest)
            self.run_directory.commit_checkpoint(pending_save.name, pending_save.manifest)
        except (OSError, SafetensorError) as error:
            raise self._create_save_error(pending_save, error) from None
        finally:
            shutil.rmtree(partial_path, ignore_errors=True)

    def _create_save_error(self, pending_save: PendingSave, error: Exception) -> SaveError:
        return SaveError(
            f"Cannot save checkpoint {pending_save.name} in {self.run_directory.path}: {error}. "
            "Previous checkpoints are intact; run the same command to resume."
        )


def _write_manifest_and_sync(directory: Path, manifest: Manifest) -> None:
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith(("shard-", "."))]
    manifest.files |= {path.name: digest_file(path) for path in paths}
    manifest_path = directory / reader.MANIFEST_FILE
    manifest_path.write_bytes(manifest.serialize_with_checksum())
    mode = manifest_path.stat().st_mode
    for path in (*paths, manifest_path):
        path.chmod(mode)  # safetensors creates files with mode 0600, regardless of the umask.
        fsync_path(path, drop_cache=True)


def _select_weights_to_keep_sharded(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the sharded `weights` if they exceed `MAX_GATHERED_BYTES`, or else none: one file is more portable."""
    sharded_weights = {name: weight for name, weight in weights.items() if is_sharded(weight)}
    byte_count = sum(weight.numel() * weight.itemsize for weight in sharded_weights.values())
    return sharded_weights if byte_count > MAX_GATHERED_BYTES else {}


def _allocate_host_buffer(tensor: Tensor) -> Tensor:
    # Pinned memory would make the copy faster, but its allocator rounds sizes up and never releases memory.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _check_finite(pending_save: PendingSave, name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point() or not tensor.numel():
        return
    # This uses numpy, because torch would start a second thread pool, which slows down training.
    values = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    max_value = values.max()
    if np.isnan(max_value) or (name in pending_save.trainable_names and np.isinf([max_value, values.min()]).any()):
        raise RunError(
            f"After step {pending_save.manifest.step}, {name} is NaN or infinite, so the checkpoint was not saved. "
            "Try a lower optimizer.lr."
        )
