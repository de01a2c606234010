"""Random-access collections of samples."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, Sample, cast_model_input, extract_sample, get_field, select_rows
from trainer_cli.data.collate import stack_samples
from trainer_cli.data.dataset_edits import DatasetEdits
from trainer_cli.utils.randomness import fork_global_rngs

if TYPE_CHECKING:
    from trainer_cli.data.pipeline import Pipeline
    from trainer_cli.data.samplers import Sampler

MAX_RESIDENT_BYTES = 256 * 2**20  # A larger memory-mapped array is never loaded into memory.
_SCAN_BATCH_SIZE = 4096
_MAX_FREE_DEVICE_MEMORY_FRACTION = 0.25


class Rows(ABC):
    """Samples addressed by row index. A subclass overrides `read_batch`, or `read_sample` with `reads_per_sample`.

    Attributes:
        reads_per_sample: Whether samples must be read individually.
        cache_key: The key of the decoded samples, if caching applies to them.
        row_bytes: The size of one sample if a batch is only a gather from tensors in memory, and otherwise 0.
        generators: The object's random generators, which are seeded for each sample.
        is_deterministic: Whether every read of a row returns the same sample.
        float_dtype: The dtype of floating-point inputs.
        edits: The changes that hooks have made to the user's dataset, if there is one.
    """

    reads_per_sample = False
    cache_key: str | None = None
    row_bytes = 0
    generators: list[Any] = []
    is_deterministic = True
    float_dtype = torch.float32
    edits: DatasetEdits | None = None

    @property
    def dataset(self) -> Any:
        """The object that is passed to a user's sampler."""
        return self

    @abstractmethod
    def __len__(self) -> int: ...

    def read_batch(self, indices: Tensor) -> Batch:
        """Return the rows at `indices` as a batch."""
        return stack_samples([self.read_sample(index) for index in indices.tolist()])

    def read_batches(self, index_batches: Iterable[Tensor]) -> Generator[Batch, None, None]:
        """Yield a batch for each tensor of indices. Override it to prefetch."""
        return (self.read_batch(indices) for indices in index_batches)

    def read_sample(self, index: int) -> Sample:
        """Return the row at `index`."""
        return extract_sample(self.read_batch(torch.tensor([index])), 0)

    def __getitem__(self, index: int) -> Sample:
        return self.read_sample(range(len(self))[index])

    def read_field_values(
        self, key: str, indices: Tensor, transform: Callable[[Any], Any] = lambda value: value
    ) -> list[Any]:
        """Return `transform` of the field `key` for each row in `indices`. The global generators are not advanced."""
        with fork_global_rngs(0):
            if self.reads_per_sample:
                return [transform(get_field(self.read_sample(index), key)) for index in indices.tolist()]
            values: list[Any] = []
            for chunk in indices.split(_SCAN_BATCH_SIZE):
                column = get_field(self.read_batch(chunk), key)
                if isinstance(column, Tensor) and column.ndim == 1:
                    column = column.tolist()
                elif isinstance(column, dict):
                    column = [select_rows(column, row) for row in range(len(chunk))]
                values += map(transform, column)
            return values

    def get_row_indices(self, sample_indices: Tensor) -> Tensor:
        """Map indices in the source's population to row indices. A sample may become several rows, or none."""
        return sample_indices

    def select_samples(self, sample_indices: Tensor) -> tuple["Rows", Tensor]:
        """Return the rows of a split that has these samples of the population, and the split's indices in them.

        Override it if a row combines several samples. The default returns these rows and `get_row_indices`.
        """
        return self, self.get_row_indices(sample_indices)

    def select_held_out_samples(self, sample_indices: Tensor) -> tuple["Rows", Tensor]:
        """Return `select_samples` for the validation split. Override it if validation rows are built differently."""
        return self.select_samples(sample_indices)

    def build_sampler(self) -> "Sampler | None":
        """Return the sampler that the source's options require for training, or None to use the config's."""
        return None

    def cache_on_device(self, device: torch.device) -> None:  # noqa: B027
        """Move the data to the GPU `device`, if that is supported and it fits."""

    def cache_decoded(self, pipeline: "Pipeline", ops_may_change: bool) -> tuple["Rows", "Pipeline"]:
        """Return rows that read from a cache of decoded samples, and the ops of `pipeline` that remain to be applied.

        `ops_may_change` is True if a callback can change the ops' options. The default caches nothing.
        """
        return self, pipeline


class SubsetRows(Rows):
    """The rows of `parent` at `indices`."""

    def __init__(self, parent: Rows, indices: Tensor) -> None:
        self._parent = parent
        self._indices = indices
        self.reads_per_sample = parent.reads_per_sample
        self.row_bytes = parent.row_bytes
        self.is_deterministic = parent.is_deterministic

    def __len__(self) -> int:
        return len(self._indices)

    def read_batch(self, indices: Tensor) -> Batch:
        self._parent.float_dtype = self.float_dtype
        return self._parent.read_batch(self._indices[indices])

    def read_sample(self, index: int) -> Sample:
        self._parent.float_dtype = self.float_dtype
        return self._parent.read_sample(int(self._indices[index]))


class ArrayRows(Rows):
    """Named arrays with one row per sample. A batch is a copy, so an in-place op cannot modify them."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self.arrays = {key: _load_into_memory(array) for key, array in arrays.items()}
        if all(isinstance(array, Tensor) for array in self.arrays.values()):
            self.row_bytes = sum(array[:1].nbytes for array in self.arrays.values())

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def read_batch(self, indices: Tensor) -> Batch:
        batch = {"id": indices.clone()} if "id" not in self.arrays else {}
        for key, array in self.arrays.items():
            batch[key] = gather_rows(array, indices)
        if "input" in batch:
            batch["input"] = cast_model_input(batch["input"], self.float_dtype)
        return batch

    def cache_on_device(self, device: torch.device) -> None:
        tensors = {key: array for key, array in self.arrays.items() if isinstance(array, Tensor) and key != "id"}
        free_bytes = torch.cuda.mem_get_info(device)[0]
        if sum(tensor.nbytes for tensor in tensors.values()) < free_bytes * _MAX_FREE_DEVICE_MEMORY_FRACTION:
            self.arrays |= {key: tensor.to(device) for key, tensor in tensors.items()}


def gather_rows(array: Tensor | np.ndarray, indices: Tensor) -> Any:
    """Return a copy of the rows at `indices`: a tensor for numeric data, and otherwise a list."""
    if isinstance(array, Tensor):
        if not array.is_cpu:
            indices = indices.pin_memory().to(array.device, non_blocking=True)
        return array.index_select(0, indices)
    selected_rows = array[indices.numpy()]
    release_mapped_pages(array)
    return _convert_to_tensor(selected_rows) if selected_rows.dtype.kind in "biuf" else selected_rows.tolist()


def release_mapped_pages(array: np.ndarray) -> None:
    """Release the resident pages of a large memory-mapped array, so that memory use stays constant."""
    buffer: Any = array
    while isinstance(buffer, np.ndarray):
        buffer = buffer.base
    if isinstance(buffer, mmap.mmap) and len(buffer) > MAX_RESIDENT_BYTES:
        buffer.madvise(mmap.MADV_DONTNEED)


def _load_into_memory(array: Any) -> Any:
    """Return `array` as a tensor, unless it is non-numeric or a large memory map."""
    if isinstance(array, Tensor):
        return array.detach()
    if array.dtype.kind not in "biuf" or (isinstance(array, np.memmap) and array.nbytes > MAX_RESIDENT_BYTES):
        return array
    return _convert_to_tensor(array)


def _convert_to_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))
