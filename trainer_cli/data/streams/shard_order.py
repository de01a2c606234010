"""The order of an epoch over shards. It depends only on the seed, the epoch and the files.

The shards are shuffled and grouped into blocks. A block is read in rounds that fit in memory. Each round contains an
equal fraction of every shard in its block, and is shuffled as one unit.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
import torch

from trainer_cli.data.loaders.stream import Stream, StreamChunk
from trainer_cli.data.rows import Rows
from trainer_cli.data.streams.shard_files import LocalShard, ShardFile, run_in_background
from trainer_cli.utils.randomness import SampleRng, derive_seed, generate_permutation

MAX_BLOCK_BYTES = 2**32  # Two blocks are on disk at a time.
MAX_ROUND_ROWS = 200_000
MAX_ROUND_BYTES = 2**26
_MIN_SLICES_PER_ROUND = 16
_MIN_VALIDATION_SHARDS = 16
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Shard(LocalShard, ABC):
    """An open shard with a known sample count."""

    is_read_into_memory = True  # Whether its samples count towards `MAX_ROUND_BYTES`.

    @abstractmethod
    def __len__(self) -> int: ...


ShardSlice = tuple[Shard, np.ndarray]  # A shard, and the sorted indices of some of its samples.


def count_slice_rows(slices: Iterable[ShardSlice]) -> int:
    """Return the total number of samples in `slices`."""
    return sum(len(indices) for _, indices in slices)


class ShardValidationSplit:
    """Selects `fraction` of the samples for validation, from a few shards so that validation need not read them all."""

    def __init__(self, files: list[ShardFile], fraction: float, seed: int) -> None:
        self._fraction = fraction
        self._seed = seed
        validation_bytes = fraction * sum(file.size for file in files)
        selected_names: list[str] = []
        selected_bytes = 0
        for index in generate_permutation(len(files), seed, "held out").tolist():
            if selected_bytes < validation_bytes or len(selected_names) < _MIN_VALIDATION_SHARDS:
                selected_names.append(files[index].name)
                selected_bytes += files[index].size
        self.fraction_per_shard = validation_bytes / max(1, selected_bytes)
        self.shard_names = set(selected_names) if fraction else set()

    def get_held_out_mask(self, keys: np.ndarray) -> np.ndarray:
        """Return which rows are held out, such that rows with equal uint64 `keys` agree across all shards."""
        rng = SampleRng(derive_seed(self._seed, "held out"), torch.from_numpy(keys.view(np.int64)))
        return rng.draw_uniform(1)[0].numpy() < self._fraction

    def select_rows(self, shard: Shard, is_held_out: bool) -> np.ndarray:
        """Return the indices of the validation samples of `shard` if `is_held_out`, or else of its training samples."""
        indices = np.arange(len(shard))
        if shard.file.name not in self.shard_names:
            return indices[:0] if is_held_out else indices
        # A golden-ratio sequence spreads the held-out samples evenly, and does not alias with any period in the data.
        offset = derive_seed(self._seed, shard.file.name) / 2**64
        return indices[((offset + indices * _GOLDEN_RATIO) % 1 < self.fraction_per_shard) == is_held_out]


class ShardStream(Stream):
    """Yields one chunk per round. Its cursor is `[block index, round index, preceding sample count]`.

    Args:
        files: The shards.
        open_shard: Opens a shard. It is called from background threads.
        select_rows: Returns the indices of a shard's samples that belong to this stream.
        read_round: Reads a round's slices, given the number of samples that precede them.
        shards_per_block: The maximum number of shards that are shuffled together.
        seed: The shuffling seed, or None to read in order.
    """

    def __init__(
        self,
        files: list[ShardFile],
        open_shard: Callable[[ShardFile], Shard],
        select_rows: Callable[[Shard], np.ndarray],
        read_round: Callable[[list[ShardSlice], int], Rows],
        shards_per_block: int,
        seed: int | None,
    ) -> None:
        self._files = files
        self._open_shard = open_shard
        self._select_rows = select_rows
        self._read_round = read_round
        self._seed = seed
        self.open_shards: dict[ShardFile, Future[Shard]] = {}
        self._first_round_cache: dict[tuple[tuple[ShardFile, bytes], ...], Rows] = {}
        block_count_by_size = math.ceil(sum(file.size for file in files) / MAX_BLOCK_BYTES)
        self._block_count = min(len(files), max(math.ceil(len(files) / shards_per_block), block_count_by_size))

    def _derive_epoch_seed(self, epoch: int) -> int | None:
        return None if self._seed is None else derive_seed(self._seed, "shards", epoch)

    def iterate_chunks(self, epoch: int, is_training: bool) -> Generator[StreamChunk, None, None]:
        return self._iterate_rounds(self._derive_epoch_seed(epoch) if is_training else None, 0, 0, 0)

    def continue_epoch(self, epoch: int, cursor: Any) -> Generator[StreamChunk, None, None]:
        block_index, round_index, *row_offsets = cursor if isinstance(cursor, list) else (0, 0, 0)
        block_index = min(block_index, self._block_count - 1)
        seed = self._derive_epoch_seed(epoch)
        # A cursor of format 2 has no sample count.
        row_offset = row_offsets[0] if row_offsets else self._count_preceding_rows(seed, block_index, round_index)
        return self._iterate_rounds(seed, block_index, round_index, row_offset)

    def _count_preceding_rows(self, seed: int | None, block_index: int, round_index: int) -> int:
        blocks = self._partition_blocks(seed)
        row_count = 0
        for index in range(block_index + 1):
            rounds = self._open_rounds(blocks, index, seed)
            row_count += sum(map(count_slice_rows, rounds[:round_index] if index == block_index else rounds))
        return row_count

    def _open_rounds(self, blocks: list[np.ndarray], block_index: int, seed: int | None) -> list[list[ShardSlice]]:
        shards = self._open_block(*blocks[block_index : block_index + 2])
        slices = [(shard, self._select_rows(shard)) for shard in shards]
        return _partition_rounds(slices, seed and derive_seed(seed, block_index))

    def _partition_blocks(self, seed: int | None) -> list[np.ndarray]:
        return np.array_split(_generate_index_order(len(self._files), seed).numpy(), self._block_count)

    def _iterate_rounds(
        self, seed: int | None, start_block: int, start_round: int, row_offset: int
    ) -> Generator[StreamChunk, None, None]:
        blocks = self._partition_blocks(seed)
        for block_index in range(start_block, len(blocks)):
            rounds = self._open_rounds(blocks, block_index, seed)
            for round_index in range(min(start_round, len(rounds) - 1), len(rounds)):
                if rounds[round_index]:
                    rows = self._read_round_with_cache(rounds[round_index], row_offset)
                    position = (block_index, round_index)
                    get_cursor: Callable[[], list[int]] = partial(list, (*position, row_offset))
                    row_offset += count_slice_rows(rounds[round_index])
                    yield StreamChunk(rows, _generate_index_order(len(rows), seed, *position), position, get_cursor)
            start_round = 0

    def _read_round_with_cache(self, slices: list[ShardSlice], row_offset: int) -> Rows:
        """Return the rows of `slices`. The first round of an epoch is cached until another round is read.

        The dry run reads that round several times, and a single-round stream reads it in every epoch. Rows that are
        not in memory are never cached, since they would keep their shards on disk.
        """
        if row_offset or not all(shard.is_read_into_memory for shard, _ in slices):
            self._first_round_cache.clear()
            return self._read_round(slices, row_offset)
        key = tuple((shard.file, indices.tobytes()) for shard, indices in slices)
        if key not in self._first_round_cache:
            self._first_round_cache.clear()
            self._first_round_cache[key] = self._read_round(slices, row_offset)
        return self._first_round_cache[key]

    def _open_block(self, file_indices: np.ndarray, next_file_indices: Iterable[int] = ()) -> list[Shard]:
        """Return a block's open shards, release all others, and start to prefetch those of the next block."""
        files = [self._files[index] for index in file_indices]
        next_files = [self._files[index] for index in next_file_indices]
        self.open_shards = {file: self.open_shards[file] for file in (*files, *next_files) if file in self.open_shards}
        self._start_opening(files)
        shards = [self.open_shards[file].result() for file in files]
        self._start_opening(next_files)
        for shard in shards:
            shard.check_unchanged()
        return shards

    def _start_opening(self, files: list[ShardFile]) -> None:
        for file in files:
            if file not in self.open_shards:
                self.open_shards[file] = run_in_background(self._open_shard, file)

    def estimate_sample_count(self) -> int:
        """Extrapolate the stream's sample count from its first block, by file size."""
        shards = self._open_block(self._partition_blocks(None)[0])
        size_fraction = sum(shard.file.size for shard in shards) / max(1, sum(file.size for file in self._files))
        return round(sum(len(self._select_rows(shard)) for shard in shards) / (size_fraction or 1))


def _generate_index_order(size: int, seed: int | None, *key: int) -> torch.Tensor:
    return torch.arange(size) if seed is None else generate_permutation(size, seed, *key)


def _partition_rounds(slices: list[ShardSlice], seed: int | None) -> list[list[ShardSlice]]:
    """Partition a block's `slices` into rounds within `MAX_ROUND_ROWS` and `MAX_ROUND_BYTES`."""
    resident_bytes = sum(
        shard.path.stat().st_size * len(indices) / max(1, len(shard))
        for shard, indices in slices
        if shard.is_read_into_memory
    )
    round_count = max(
        1, math.ceil(count_slice_rows(slices) / MAX_ROUND_ROWS), math.ceil(resident_bytes / MAX_ROUND_BYTES)
    )
    if seed is None:
        rounds = _partition_sequentially(slices, round_count)
    else:
        rounds = _partition_randomly(slices, round_count, seed)
    return [[(shard, indices) for shard, indices in round_slices if len(indices)] for round_slices in rounds]


def _partition_sequentially(slices: list[ShardSlice], round_count: int) -> list[list[ShardSlice]]:
    row_count = count_slice_rows(slices)
    rounds: list[list[ShardSlice]] = [[] for _ in range(round_count)]
    offset = 0
    for shard, indices in slices:
        for round_index in range(round_count):
            start = row_count * round_index // round_count - offset
            end = row_count * (round_index + 1) // round_count - offset
            rounds[round_index].append((shard, indices[max(0, start) : max(0, end)]))
        offset += len(indices)
    return rounds


def _partition_randomly(slices: list[ShardSlice], round_count: int, seed: int) -> list[list[ShardSlice]]:
    # Consecutive rows are fast to read. With few shards, each contributes several ranges to a round.
    ranges_per_round = 1 if round_count == 1 else max(1, _MIN_SLICES_PER_ROUND // len(slices))
    rounds: list[list[ShardSlice]] = [[] for _ in range(round_count)]
    for slice_index, (shard, indices) in enumerate(slices):
        row_ranges = np.array_split(indices, round_count * ranges_per_round)
        for position, range_index in enumerate(generate_permutation(len(row_ranges), seed, slice_index).tolist()):
            rounds[position // ranges_per_round].append((shard, row_ranges[range_index]))
    return rounds
