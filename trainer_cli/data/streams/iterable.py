"""A user's IterableDataset as a stream. It resumes from the dataset's `state_dict` if that is exact, or by replay."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from trainer_cli.data.loaders.stream import Stream, StreamChunk
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError
from trainer_cli.state import tree
from trainer_cli.state.snapshot import ChangeDetector
from trainer_cli.state.stored_keys import check_known_keys
from trainer_cli.utils.digests import digest_bytes, digest_values
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import derive_seed, find_generators, fork_global_rngs
from trainer_cli.utils.tensors import view_as_bytes

MAX_EVALUATION_SAMPLES = 2_000_000  # A stream without a length that yields more is considered infinite.
_CURSOR_KEYS = ("chunk", "size", "state", "remembers", "digest", "first_digest", "last_digest")


class _ItemChunk(NamedTuple):
    chunk_index: int  # Within the epoch.
    items: list[Any]
    dataset_state: Any  # The dataset's `state_dict` before the first of `items`.


class ItemWindow:
    """Consecutive items of a stream, addressed by their indices in the epoch."""

    def __init__(self, items: list[Any], start_index: int) -> None:
        self._items = items
        self._start_index = start_index

    def __len__(self) -> int:
        return self._start_index + len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._items[index - self._start_index]


def read_items(dataset: Any, iterator: Iterator[Any], max_count: int, seed: int) -> list[Any]:
    """Return up to `max_count` items of `iterator`, with the global generators seeded by `seed` while it runs."""
    with fork_global_rngs(seed):
        try:
            return list(itertools.islice(iterator, max_count))
        except Exception as error:
            error.add_note(f"In {type(dataset).__name__}.")
            raise


def iterate_lazily(dataset: Any) -> Iterator[Any]:
    """Iterate over `dataset`, deferring `__iter__` to the first item so that it runs under that item's seed."""
    yield from dataset


def is_hugging_face_dataset(dataset: object) -> bool:
    """Return whether `dataset` is from the `datasets` library, without importing it."""
    return type(dataset).__module__.startswith("datasets.")


class IterableStream(Stream):
    """Reads an iterable dataset in chunks of `chunk_size` items.

    `create_dataset` returns the dataset in its initial state, and `build_rows` converts a chunk's items to samples.
    """

    supports_workers = False

    def __init__(
        self, create_dataset: Callable[[], Any], build_rows: Callable[[ItemWindow], Rows], seed: int, chunk_size: int
    ) -> None:
        self._create_dataset = create_dataset
        self._build_rows = build_rows
        self._seed = seed
        self._chunk_size = chunk_size
        self._dataset = create_dataset()
        self._is_fresh = True
        self.name = type(self._dataset).__name__
        with suppress(TypeError):
            self.sample_count = len(self._dataset) or None
        self._has_state_dict = hasattr(self._dataset, "state_dict") and hasattr(self._dataset, "load_state_dict")
        self._change_detector = self._create_change_detector()
        self._end_of_epoch_state: Any = None
        self._depends_on_previous_epochs = False
        self._first_chunk_digest: str | None = None
        self._last_chunk_digest: str | None = None  # Set only if a resume would replay the latest epoch.
        self._resumed_chunks: Iterator[_ItemChunk] | None = None

    def _create_change_detector(self) -> ChangeDetector | None:
        return None if self._has_state_dict else ChangeDetector({"dataset": self._dataset})

    def iterate_chunks(self, epoch: int, is_training: bool) -> Generator[StreamChunk, None, None]:
        for chunk in self._read_chunks(self._create_dataset(), epoch if is_training else None):
            is_unbounded = not is_training and not self.sample_count
            if is_unbounded and chunk.chunk_index * self._chunk_size > MAX_EVALUATION_SAMPLES:
                raise InputError(
                    f"{self.name} has yielded {MAX_EVALUATION_SAMPLES:,} samples for evaluation, and may never end. "
                    "Limit its length, or define its `__len__`."
                )
            yield self._to_stream_chunk(chunk)

    def digest_first_chunk(self) -> str:
        """Return a digest of the first items of a fresh dataset. The first result is saved with each epoch."""
        digest = self._digest_first_items(0)
        self._first_chunk_digest = self._first_chunk_digest or digest
        if digest != self._first_chunk_digest:  # Reading changes state outside the dataset, such as a global.
            self._depends_on_previous_epochs = True
        return digest

    def _digest_first_items(self, epoch: int, state: Any = None) -> str:
        chunks = itertools.islice(self._read_chunks(self._create_dataset(), epoch, state=state), 1)
        return _digest_item([chunk.items for chunk in chunks])

    def continue_epoch(self, epoch: int, cursor: Any) -> Generator[StreamChunk, None, None]:
        chunks = self._resumed_chunks or self._start_training_epoch(epoch)
        self._resumed_chunks = None
        yield from map(self._to_stream_chunk, chunks)

    def get_end_of_epoch_cursor(self) -> dict[str, Any]:
        return {
            "chunk": None,
            "size": self._chunk_size,
            "state": self._end_of_epoch_state,
            "remembers": self._depends_on_previous_epochs,
            "first_digest": self._first_chunk_digest,
            "last_digest": self._last_chunk_digest,
        }

    def seek(self, epoch: int, cursor: Any) -> list[str]:
        """Restore the position, and verify it against the cursor's digest of the samples that come next."""
        if not isinstance(cursor, Mapping) or "chunk" not in cursor:
            return []
        check_known_keys(cursor, _CURSOR_KEYS, f"the position in {self.name}")
        self._chunk_size = cursor["size"]
        self._first_chunk_digest = cursor.get("first_digest")
        self._depends_on_previous_epochs = cursor["remembers"]
        if cursor["chunk"] is None:
            return [] if self._seek_to_epoch_start(epoch, cursor) else [self._describe_mismatch("")]
        strategies = [self._resume_by_replay]
        if cursor["state"] is not None:
            strategies.insert(0, self._resume_from_state)
        for resume_stream in strategies:
            chunks = resume_stream(epoch, cursor)
            next_chunk = next(chunks, None)
            self._resumed_chunks = itertools.chain([next_chunk], chunks) if next_chunk else None
            if next_chunk and _digest_item(next_chunk.items) == cursor["digest"]:
                return []
        return [self._describe_mismatch(f" after sample {cursor['chunk'] * self._chunk_size:,}")]

    def _seek_to_epoch_start(self, epoch: int, cursor: Mapping[str, Any]) -> bool:
        """Seek to the start of `epoch`, and return whether the first and last chunks match the digests in `cursor`."""
        state = cursor["state"]
        self._end_of_epoch_state = state
        if state is not None:  # It may restore a generator that was not seeded.
            return self._digest_first_items(epoch, state) == self._digest_first_items(epoch, state)
        if cursor.get("first_digest") and self._digest_first_items(0) != cursor["first_digest"]:
            return False
        if cursor["remembers"]:
            self._replay_epochs(epoch)
        return cursor.get("last_digest") in (None, self._last_chunk_digest)

    def _describe_mismatch(self, position: str) -> str:
        return (
            f"{self.name} yields different samples{position} than it did before. "
            "It may use an unseeded generator, or read data that has changed"
        )

    def _resume_from_state(self, epoch: int, cursor: Mapping[str, Any]) -> Iterator[_ItemChunk]:
        self._dataset = self._create_dataset()
        return self._record_end_of_epoch(self._read_chunks(self._dataset, epoch, cursor["chunk"], cursor["state"]))

    def _resume_by_replay(self, epoch: int, cursor: Mapping[str, Any]) -> Iterator[_ItemChunk]:
        reason = "its state_dict does not restore the same samples" if self._has_state_dict else "it has no state_dict"
        log.info(f"Replaying {self.name} up to sample {cursor['chunk'] * self._chunk_size:,}, because {reason}.")
        self._dataset = self._create_dataset()
        self._is_fresh = True
        self._end_of_epoch_state = None
        self._change_detector = self._create_change_detector()
        if cursor["remembers"]:
            self._replay_epochs(epoch)
        return itertools.islice(self._start_training_epoch(epoch), cursor["chunk"], None)

    def _replay_epochs(self, epoch_count: int) -> None:
        if epoch_count:
            log.info(f"Replaying the previous epochs of {self.name}, because it may change while it is read.")
        for epoch in range(epoch_count):
            for _ in self._start_training_epoch(epoch):
                pass

    def _start_training_epoch(self, epoch: int) -> Iterator[_ItemChunk]:
        """Return the epoch's chunks. A dataset with a `state_dict` is recreated first, exactly as on a resume."""
        state = self._end_of_epoch_state
        was_fresh = self._is_fresh
        self._is_fresh = False
        if state is not None:
            self._dataset = self._create_dataset()
        chunks = self._read_chunks(self._dataset, epoch, state=state)
        first_chunks = list(itertools.islice(chunks, 1))
        if not first_chunks and (state is not None or not was_fresh):  # The dataset is exhausted and does not restart.
            self._dataset = self._create_dataset()
            chunks = self._read_chunks(self._dataset, epoch)
        return self._record_end_of_epoch(itertools.chain(first_chunks, chunks))

    def _record_end_of_epoch(self, chunks: Iterator[_ItemChunk]) -> Iterator[_ItemChunk]:
        last_items: list[Any] = []
        for chunk in chunks:
            last_items = chunk.items
            yield chunk
        self._is_fresh = False
        if is_hugging_face_dataset(self._dataset):  # Its order depends only on `set_epoch`.
            self._dataset = self._create_dataset()
            return
        self._end_of_epoch_state = self._copy_state(self._dataset)
        detector = self._change_detector
        if (
            not detector
            or detector.find_first_change()
            or detector.has_opaque_state()
            or find_generators(self._dataset)
        ):
            self._depends_on_previous_epochs = True
        self._last_chunk_digest = _digest_item(last_items) if self._depends_on_previous_epochs else None

    def _read_chunks(
        self, dataset: Any, epoch: int | None, start_index: int = 0, state: Any = None
    ) -> Iterator[_ItemChunk]:
        """Yield the chunks from `start_index` on, after loading any `state`. `epoch` is None for evaluation."""
        if hasattr(dataset, "set_epoch") and epoch is not None:
            dataset.set_epoch(epoch)
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
            if hasattr(dataset, "set_epoch") and start_index == 0:  # The state is from the previous epoch.
                dataset.set_epoch(epoch)
        iterator = iterate_lazily(dataset)
        for chunk_index in itertools.count(start_index):
            # Before its first item is requested, a dataset's `state_dict` may still describe the previous epoch.
            if epoch is not None and chunk_index > start_index:
                state = self._copy_state(dataset)
            seed = derive_seed(self._seed, "stream", "scored" if epoch is None else epoch, chunk_index)
            items = read_items(dataset, iterator, self._chunk_size, seed)
            if items:
                yield _ItemChunk(chunk_index, items, state)
            if len(items) < self._chunk_size:
                return

    def _copy_state(self, dataset: Any) -> Any:
        return copy.deepcopy(dataset.state_dict()) if self._has_state_dict else None

    def _to_stream_chunk(self, chunk: _ItemChunk) -> StreamChunk:
        start_index = chunk.chunk_index * self._chunk_size
        rows = self._build_rows(ItemWindow(chunk.items, start_index))
        indices = torch.arange(start_index, start_index + len(chunk.items))
        get_cursor = partial(self._build_cursor, chunk, self._depends_on_previous_epochs)
        return StreamChunk(rows, indices, (chunk.chunk_index,), get_cursor)

    def _build_cursor(self, chunk: _ItemChunk, depends_on_previous_epochs: bool) -> dict[str, Any]:
        state = chunk.dataset_state
        try:
            tree.encode_tree(state, {})
        except InputError:  # The state is not serializable, so a resume replays the dataset.
            state = None
        return {
            "chunk": chunk.chunk_index,
            "size": self._chunk_size,
            "state": state,
            "digest": _digest_item(chunk.items),
            "first_digest": self._first_chunk_digest,
            "remembers": depends_on_previous_epochs,
        }


def _digest_item(item: Any) -> str:
    if isinstance(item, torch.Tensor):
        return digest_bytes(view_as_bytes(item.to_dense()))
    if isinstance(item, Mapping | list | tuple):
        values = list(item.values() if isinstance(item, Mapping) else item)
        return digest_values(values if tree.are_scalars(values) else list(map(_digest_item, values)))
    if isinstance(item, np.ndarray) and item.dtype.hasobject:
        return _digest_item(item.tolist())
    if isinstance(item, bytes) or hasattr(item, "tobytes"):
        return digest_bytes(item if isinstance(item, bytes) else item.tobytes())
    if type(item) in tree.SCALAR_TYPES:
        return digest_values(item)
    return _digest_item([value for value in getattr(item, "__dict__", {}).values() if not callable(value)])
