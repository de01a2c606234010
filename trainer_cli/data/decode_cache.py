"""Files that decode to arrays of one shape. Each is decoded once, into the cache, if all of them fit there."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer_cli import __version__
from trainer_cli.data.process_pool import ProcessPool, WorkerError
from trainer_cli.data.rows import ArrayRows, gather_rows, release_mapped_pages
from trainer_cli.utils import cache
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log
from trainer_cli.utils.system import count_usable_cores

T = TypeVar("T")
DecodeJob = Callable[[], np.ndarray]

_ROWS_PER_BLOCK = 8
_MAX_SMALL_ROW_COUNT = 2000  # Up to this many rows, filling the cache needs no log line and no processes.
_MAX_CORES_FOR_THREADS = 4  # With more cores, the GIL limits decoding in threads.


class DecodedArrays:
    """One array for each row, from the cache or decoded at each read. All have the same shape."""

    def __init__(
        self,
        row_count: int,
        decode_row: Callable[[int], np.ndarray],
        cache_key: str | None,
        create_job: Callable[[int], DecodeJob] | None = None,
    ) -> None:
        """Decode all rows into the cache, unless `cache_key` is None or they exceed its size limit.

        `cache_key` must cover everything that determines the arrays. `decode_row` is called from several threads.
        `create_job(row)` returns a picklable equivalent of `decode_row(row)`, which worker processes can run.
        """
        self.decode_row = decode_row
        self.create_job = create_job
        self._row_count = row_count
        cached_array = _decode_into_cache(row_count, decode_row, cache_key) if cache_key else None
        # This copies a small array into memory, and leaves a large one memory-mapped.
        self._cached_rows = None if cached_array is None else ArrayRows({"values": cached_array})

    def __len__(self) -> int:
        return self._row_count

    @property
    def is_cached(self) -> bool:
        return self._cached_rows is not None

    @property
    def is_resident(self) -> bool:
        """Whether all rows are in one tensor, in host or device memory."""
        return self._cached_rows is not None and isinstance(self._cached_rows.arrays["values"], Tensor)

    def cache_on_device(self, device: torch.device) -> None:
        """Move resident rows to `device`, if they fit."""
        if self._cached_rows is not None:
            self._cached_rows.cache_on_device(device)

    def read_rows(self, rows: Tensor) -> Tensor:
        """Return the arrays of `rows`, stacked."""
        if self._cached_rows is not None:
            return gather_rows(self._cached_rows.arrays["values"], rows)
        (arrays,) = prefetch_decoded_rows(self.decode_row, [rows])
        return torch.from_numpy(stack_pixels(arrays))

    def copy_rows(self, rows: list[int], destination: np.ndarray, pool: ProcessPool | None) -> bool:
        """Write the non-resident arrays of `rows` to `destination`, decoding in `pool` if possible.

        Returns False if they differ from `destination` in dtype. This is thread-safe.
        """
        if self._cached_rows is not None:
            mapped_array = self._cached_rows.arrays["values"]
            np.take(mapped_array, rows, axis=0, out=destination, mode="clip")  # The default mode makes another copy.
            release_mapped_pages(mapped_array)
            return True
        copy_block = partial(_copy_if_compatible, destination)
        if pool and self.create_job:
            with suppress(WorkerError):
                return pool.run_call(partial(_run_jobs, [self.create_job(row) for row in rows]), copy_block)
        return copy_block(stack_pixels([self.decode_row(row) for row in rows]))


def convert_to_unit_floats(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 to float32 in [0, 1]. This uses NumPy, since torch would start a thread pool in each thread."""
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def stack_pixels(arrays: list[np.ndarray]) -> np.ndarray:
    """Stack `arrays`. If their dtypes differ, the uint8 ones are converted to floats in [0, 1]."""
    if len({array.dtype for array in arrays}) > 1:
        arrays = [convert_to_unit_floats(array) for array in arrays]
    return np.stack(arrays)


def prefetch_items(items: Iterable[T], lookahead: int) -> Iterator[T]:
    """Yield `items` in order, after advancing the iterable by up to `lookahead` additional items."""
    pending_items = deque[T]()
    for item in items:
        pending_items.append(item)
        if len(pending_items) > lookahead:
            yield pending_items.popleft()
    while pending_items:
        yield pending_items.popleft()


def prefetch_decoded_rows(decode_row: Callable[[int], T], batches: Iterable[Tensor]) -> Generator[list[T], None, None]:
    """Yield the decoded rows of each batch, while threads decode the next batch."""
    executor = ThreadPoolExecutor(count_usable_cores())  # Pillow releases the GIL while it decodes.
    try:
        for results in prefetch_items((executor.map(decode_row, rows.tolist()) for rows in batches), 1):
            yield list(results)
    finally:
        executor.shutdown(cancel_futures=True)


def _run_jobs(jobs: list[DecodeJob]) -> np.ndarray:
    return stack_pixels([run_job() for run_job in jobs])


def _copy_if_compatible(destination: np.ndarray, block: np.ndarray) -> bool:
    if block.dtype != destination.dtype or block.shape != destination.shape:
        return False
    np.copyto(destination, block)
    return True


def _decode_into_cache(row_count: int, decode_row: Callable[[int], np.ndarray], cache_key: str) -> np.ndarray | None:
    """Return all rows as one memory-mapped array, or None if they exceed the size limit of the cache."""
    first_array = decode_row(0)
    byte_count = first_array.nbytes * row_count
    size_limit = cache.get_cache_size_limit()
    if byte_count > size_limit:
        log.info(
            f"Decoding the images in every epoch: they need {byte_count / 2**30:.3g} GB, which exceeds "
            f"TRAINER_CACHE_GB={size_limit / 2**30:.3g}. Increase it to cache them."
        )
        return None

    def write_entry(file: BinaryIO) -> None:
        if row_count > _MAX_SMALL_ROW_COUNT:
            log.info(f"Decoding {row_count:,} images into the cache.")
        # One image of more than 8 bits among uint8 ones requires float32 for all.
        if not _write_rows(file, row_count, decode_row, first_array.dtype):
            file.seek(0)
            _write_rows(file, row_count, decode_row, np.dtype(np.float32))

    def load_entry(path: Path) -> np.ndarray:
        content = np.memmap(path, np.uint8, "r")
        dtype = first_array.dtype if len(content) == byte_count else np.float32
        return content.view(dtype).reshape(row_count, *first_array.shape)

    return cache.load_or_create_entry(digest_values(__version__, torch.__version__, cache_key), write_entry, load_entry)


def _write_rows(file: BinaryIO, row_count: int, decode_row: Callable[[int], np.ndarray], dtype: np.dtype) -> bool:
    """Write all rows as `dtype`. Return False on reaching one that `dtype` cannot represent."""
    with closing(_decode_blocks(row_count, decode_row)) as blocks:
        for block in blocks:
            converted_block = block if block.dtype == dtype else convert_to_unit_floats(block)
            if converted_block.dtype != dtype:
                return False
            file.write(np.ascontiguousarray(converted_block).data)
    return True


def _decode_blocks(row_count: int, decode_row: Callable[[int], np.ndarray]) -> Generator[np.ndarray, None, None]:
    """Yield all rows in order, in blocks that are decoded on all cores."""

    def decode_block(start: int) -> np.ndarray:
        return stack_pixels([decode_row(row) for row in range(start, min(start + _ROWS_PER_BLOCK, row_count))])

    def fetch_block(start: int) -> np.ndarray:
        if pool:
            with suppress(WorkerError):
                return pool.run_call(start, np.array)
        return decode_block(start)

    core_count = count_usable_cores()
    uses_processes = core_count > _MAX_CORES_FOR_THREADS and row_count > _MAX_SMALL_ROW_COUNT
    pool = ProcessPool(core_count, decode_block) if uses_processes else None
    executor = ThreadPoolExecutor(core_count)
    try:
        futures = (executor.submit(fetch_block, start) for start in range(0, row_count, _ROWS_PER_BLOCK))
        for future in prefetch_items(futures, 4 * core_count):
            yield future.result()
    finally:
        executor.shutdown(cancel_futures=True)
