"""Constructing a model that is too large for one process's memory.

Each large parameter is moved to a memory-mapped file when a module registers it, and its pages are released after
each use. Unlike construction on the meta device, the constructor runs unchanged and draws the same random numbers, so
the initial weights equal those of a single process.
"""

import ctypes
import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer_cli.errors import RunError
from trainer_cli.storage.scratch import create_scratch_directory
from trainer_cli.utils.malloc import set_malloc_thresholds
from trainer_cli.utils.tensors import view_as_bytes

_MIN_MAPPED_BYTES = 2**18


@contextmanager
def memory_map_parameters() -> Iterator[None]:
    """Back the large CPU parameters that are registered in this block by files in a scratch directory."""
    # Otherwise the freed parameters fragment the heap, which grows to several times the model's size.
    set_malloc_thresholds(trim_bytes=2**24, mmap_bytes=2**21)
    directory = create_scratch_directory()

    def map_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if type(parameter) is not nn.Parameter or not parameter.is_cpu or not _is_mappable(parameter):
            return
        try:
            with tempfile.NamedTemporaryFile(dir=directory, buffering=0) as file:
                view_as_bytes(parameter).tofile(file)
                mapped_tensor = torch.from_file(file.name, shared=True, size=parameter.numel(), dtype=parameter.dtype)
        except OSError as error:
            raise RunError(
                f"train.strategy=fsdp builds the model in {directory}, and writing there failed: {error}. "
                "Free some disk space, or set TRAINER_CACHE_DIR to another directory."
            ) from None
        parameter.data = mapped_tensor.view(parameter.shape)

    with nn.modules.module.register_module_parameter_registration_hook(map_parameter), _PageReleaseMode():
        yield


def _is_mappable(parameter: Tensor) -> bool:
    """Return whether `parameter` is large and owns its storage. A view of another tensor must remain a view."""
    if parameter.layout != torch.strided or not parameter.is_contiguous() or parameter.nbytes < _MIN_MAPPED_BYTES:
        return False
    storage = parameter.untyped_storage()
    return storage.filename is None and (storage.nbytes() == parameter.nbytes or not storage.resizable())


class _PageReleaseMode(TorchFunctionMode):
    """Releases the resident pages of mapped storages as soon as an operation uses other mapped storages."""

    def __init__(self) -> None:
        super().__init__()
        self._resident_storages: dict[int, torch.UntypedStorage] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [argument for argument in (*args, *kwargs.values()) if type(argument) in (Tensor, nn.Parameter)]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
        mapped_storages = {storage.data_ptr(): storage for storage in storages if storage.filename}
        if mapped_storages:
            for address in self._resident_storages.keys() - mapped_storages.keys():
                # The mapping is shared, so the file keeps what was written.
                byte_count = ctypes.c_size_t(self._resident_storages[address].nbytes())
                ctypes.CDLL(None).madvise(ctypes.c_void_p(address), byte_count, mmap.MADV_DONTNEED)
            self._resident_storages = mapped_storages
        return function(*args, **kwargs)
