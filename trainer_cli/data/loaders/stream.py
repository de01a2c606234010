"""The loader for streams. A stream yields an epoch in chunks that fit in memory, and a batch may span several."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.collate import Collator, FunctionCollator
from trainer_cli.data.loaders.base import LoadedBatch, Loader
from trainer_cli.data.loaders.concatenated_rows import ConcatenatedRows
from trainer_cli.data.loaders.indexed import LOADER_STATE_KEYS, IndexedLoader, Placement
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.utils.randomness import derive_seed


class StreamChunk(NamedTuple):
    rows: Rows
    order: Tensor  # The indices in `rows` that the epoch reads.
    seed_components: tuple[int, ...]  # These identify the chunk within the epoch, and seed its random ops.
    cursor: Callable[[], Any]  # It returns the state for resuming at this chunk.


class Stream(ABC):
    """Samples with sequential access only."""

    sample_count: int | None = None  # It may be an estimate.
    supports_workers = True

    @abstractmethod
    def iterate_chunks(self, epoch: int, is_training: bool) -> Generator[StreamChunk, None, None]:
        """Yield `epoch` from its start, with no effect on the state of the run."""

    @abstractmethod
    def continue_epoch(self, epoch: int, cursor: Any) -> Generator[StreamChunk, None, None]:
        """Yield the training epoch from `cursor`, a result of `StreamChunk.cursor` or `get_end_of_epoch_cursor`."""

    def get_end_of_epoch_cursor(self) -> Any:
        """Return the cursor from which the next epoch starts."""
        return None

    def seek(self, epoch: int, cursor: Any) -> list[str]:
        """Prepare to resume from a saved `cursor`. Return any reasons why the resume will not be exact."""
        return []


@dataclass
class _ChunkSlice:
    chunk: StreamChunk
    start: int
    stop: int


class _NoDatasetError(InputError, AttributeError):
    """It is an `AttributeError`, so that `hasattr(loader, "dataset")` is false."""


@dataclass(eq=False)
class StreamLoader(Loader):
    """Splits the chunks of `stream` into batches, and reads each with an `IndexedLoader`."""

    state_keys = LOADER_STATE_KEYS

    stream: Stream
    pipeline: Pipeline
    batch_size: int
    collator: Collator
    placement: Placement = field(default_factory=Placement)
    seed: int = 0
    training: bool = False
    min_batch_size: int = 1  # A last batch below this size is dropped.
    workers: int | Literal["auto"] = 0
    float_dtype: torch.dtype = torch.float32
    max_batches: int | None = None  # The limit on `read_epoch`, which trial runs set.

    def __post_init__(self) -> None:
        self._get_cursor: Callable[[], Any] = lambda: None
        self._offset = 0  # The number of consumed samples in the cursor's chunk.

    @property
    def sample_count(self) -> int | None:
        return self.stream.sample_count

    @property
    def dataset(self) -> NoReturn:
        raise _NoDatasetError(
            "A stream's loader has no `dataset`: it reads ahead, so a change could not be resumed exactly. Define "
            "`set_epoch` in the dataset, which is called before each epoch, or use a map-style dataset. The number "
            "of samples is the loader's `sample_count`."
        )

    @property
    def steps_per_epoch(self) -> int | None:
        if self.sample_count is None:
            return None
        full_batch_count, remainder = divmod(self.sample_count, self.batch_size)
        return max(1, full_batch_count + (remainder >= self.min_batch_size))

    @property
    def has_fixed_epoch_length(self) -> bool:
        return False

    def get_user_components(self) -> dict[str, Any]:
        components = super().get_user_components()
        if isinstance(self.collator, FunctionCollator):
            components["collate"] = self.collator.function
        return components

    def get_first_batch(self, size: int | None = None) -> Batch:
        local_slice = replace(self.placement, rank=0).get_local_slice(self.batch_size)
        loader = replace(
            self,
            pipeline=self.pipeline.drop_debug_ops(),
            batch_size=size or local_slice.stop - local_slice.start,
            placement=Placement(self.placement.device),
            min_batch_size=1,
            workers=0,
        )
        with rollback_changes(self.get_user_components()), closing(loader.read_epoch()) as batches:
            return next(batches).batch

    def create_prefix_loader(self, sample_count: int) -> IndexedLoader:
        """Return a loader with random access to the first `sample_count` samples of an epoch."""
        with closing(self.stream.iterate_chunks(0, self.training)) as chunks:
            slices, _ = next(_slice_into_batches(chunks, 0, sample_count, 1))
        rows = self._concatenate_slices(slices)
        return replace(self._create_chunk_loader(rows, torch.arange(len(rows)), ()), workers=0)

    def read_epoch(self, epoch: int = 0, start: int = 0) -> Generator[LoadedBatch, None, None]:
        with closing(self._read_batches(self.stream.iterate_chunks(epoch, self.training), 0, epoch)) as batches:
            for loaded_batch, _ in itertools.islice(batches, start, self.max_batches):
                yield loaded_batch

    def continue_epoch(self, epoch: int) -> Generator[LoadedBatch, None, None]:
        chunks = self.stream.continue_epoch(epoch, self._get_cursor())
        with closing(self._read_batches(chunks, self._offset, epoch)) as batches:
            for loaded_batch, next_slice in batches:
                self.position = self.position + 1 if next_slice else 0
                self._get_cursor = next_slice.chunk.cursor if next_slice else self.stream.get_end_of_epoch_cursor
                self._offset = next_slice.start if next_slice else 0
                yield loaded_batch

    def seek(self, epoch: int) -> list[str]:
        return self.stream.seek(epoch, self._get_cursor())

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self.position, "cursor": self._get_cursor(), "offset": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The state of an IndexedLoader has none of these keys, so a run that changes its source restarts the epoch.
        self.position = state.get("batches", 0)
        self._offset = state.get("offset", 0)
        cursor = state.get("cursor")
        self._get_cursor = lambda: cursor

    def _read_batches(
        self, chunks: Generator[StreamChunk, None, None], offset: int, epoch: int
    ) -> Generator[tuple[LoadedBatch, _ChunkSlice | None], None, None]:
        """Yield each batch with the slice at which the next one starts, or None after the last batch."""
        with closing(chunks), ExitStack() as open_readers:
            current_chunk = None
            chunk_batches: Iterator[LoadedBatch] = iter(())
            for slices, next_slice in _slice_into_batches(chunks, offset, self.batch_size, self.min_batch_size):
                chunk = slices[0].chunk
                start = slices[0].start
                if len(slices) > 1:
                    rows = self._concatenate_slices(slices)
                    loader = self._create_chunk_loader(rows, torch.arange(len(rows)), (*chunk.seed_components, start))
                    (loaded_batch,) = loader.read_epoch(epoch)
                else:
                    if chunk is not current_chunk:
                        open_readers.close()
                        current_chunk = chunk
                        # The loader covers the chunk from its first batch, so that a resume changes no rounding.
                        first_batch_index, first_row = divmod(start, self.batch_size)
                        loader = self._create_chunk_loader(chunk.rows, chunk.order[first_row:], chunk.seed_components)
                        chunk_batches = open_readers.enter_context(closing(loader.read_epoch(epoch, first_batch_index)))
                    loaded_batch = next(chunk_batches)
                yield loaded_batch._replace(ends_epoch=next_slice is None), next_slice

    def _concatenate_slices(self, slices: list[_ChunkSlice]) -> Rows:
        selections = []
        for chunk_slice in slices:
            chunk = chunk_slice.chunk
            chunk.rows.float_dtype = self.float_dtype
            selections.append((chunk.rows, chunk.order[chunk_slice.start : chunk_slice.stop]))
        return ConcatenatedRows(selections)

    def _create_chunk_loader(self, rows: Rows, order: Tensor, seed_components: tuple[int, ...]) -> IndexedLoader:
        rows.float_dtype = self.float_dtype
        return IndexedLoader(
            rows,
            self.pipeline,
            self.batch_size,
            order,
            collator=self.collator,
            placement=self.placement,
            seed=derive_seed(self.seed, *seed_components),
            training=self.training,
            workers=self.workers if self.stream.supports_workers and len(order) > self.batch_size else 0,
        )


def _slice_into_batches(
    chunks: Iterator[StreamChunk], offset: int, batch_size: int, min_batch_size: int
) -> Iterator[tuple[list[_ChunkSlice], _ChunkSlice | None]]:
    """Yield the slices of each batch, and the slice at which the next batch starts. Skip `offset` samples first.

    A batch is yielded only when it is known whether another follows, since the last one ends the epoch.
    """
    pending_slices = deque[_ChunkSlice]()
    pending_count = 0
    has_yielded_batch = bool(offset)
    for chunk in chunks:
        if len(chunk.order):
            start = min(offset, len(chunk.order) - 1)  # If the data has changed, `offset` may exceed the chunk.
            pending_slices.append(_ChunkSlice(chunk, start, len(chunk.order)))
            pending_count += len(chunk.order) - start
        offset = 0
        while pending_count >= batch_size + min_batch_size:
            has_yielded_batch = True
            pending_count -= batch_size
            yield _pop_samples(pending_slices, batch_size), pending_slices[0]
    if not pending_count:
        raise InputError("The stream has no samples: its source yielded 0 rows in this epoch.")
    if pending_count < min_batch_size and not has_yielded_batch:
        raise InputError(
            f"The stream has {pending_count:,} samples, too few for one batch of data.batch_size={batch_size}. "
            "Lower data.batch_size, or set data.drop_last=false."
        )
    yield _pop_samples(pending_slices, min(batch_size, pending_count)), None


def _pop_samples(pending_slices: deque[_ChunkSlice], sample_count: int) -> list[_ChunkSlice]:
    """Remove the first `sample_count` samples from `pending_slices`, and return them."""
    slices = []
    while sample_count:
        first_slice = pending_slices.popleft()
        stop = min(first_slice.stop, first_slice.start + sample_count)
        slices.append(replace(first_slice, stop=stop))
        sample_count -= stop - first_slice.start
        if stop < first_slice.stop:
            pending_slices.appendleft(replace(first_slice, start=stop))
    return slices
