"""Encoding rows as arrays: once, on all cores, into one memory-mapped cache entry.

An entry has the values and the row lengths of each field, then a JSON index, then the index's length in 8 bytes.
"""

import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from trainer_cli.data.decode_cache import prefetch_items
from trainer_cli.data.process_pool import ProcessPool, WorkerError
from trainer_cli.data.rows import release_mapped_pages
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.table_rows import Row, iterate_row_chunks, raise_row_errors
from trainer_cli.errors import InputError
from trainer_cli.utils import cache
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.progress import track_progress
from trainer_cli.utils.system import count_usable_cores

EncodedRow = Mapping[str, Sequence[int] | Sequence[float] | np.ndarray | bytes]
FieldTypes = Mapping[str, DTypeLike]

_SERIAL_SECONDS = 0.5  # A job that ends within this time starts no processes and shows no progress.
_MAX_ERROR_COUNT = 1000
_ALIGNMENT_BYTES = 64
_LENGTH_DTYPE = np.uint32


class RowEncoder(NamedTuple):
    """The columns to read from a table, and the function that encodes each row.

    `encode_row` returns any number of values for each field, and none for a field that it omits. It raises
    `InputError` for an invalid row. It may run in a forked process, so changes to its own state are lost.
    """

    column_names: Sequence[str]
    encode_row: Callable[[Row], EncodedRow]
    metadata: Mapping[str, Any] = {}  # JSON values that are cached with the arrays.


class EncodingJob(NamedTuple):
    """Picklable rows in chunks of bounded size, and the function that encodes each, as in `RowEncoder`."""

    chunks: Iterable[list[Any]]
    encode_row: Callable[[Any], EncodedRow]
    row_count: int  # It determines only the progress bar, so it may be an estimate.
    metadata: Mapping[str, Any] = {}


@dataclass(frozen=True)
class RaggedArray:
    """The concatenated `values` of all rows, and the number of values in each row."""

    values: np.ndarray
    lengths: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index in `values` at which each row starts, followed by the end of the last row."""
        return compute_offsets(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> np.ndarray:
        """Return a copy of the values of `row`."""
        values = np.array(self.values[self.offsets[row] : self.offsets[row + 1]])
        release_mapped_pages(self.values)
        return values


@dataclass(frozen=True)
class EncodedRows:
    """A `RaggedArray` for each field, and the job's `metadata`."""

    fields: dict[str, RaggedArray]
    metadata: dict[str, Any]

    def __getitem__(self, name: str) -> RaggedArray:
        return self.fields[name]

    @property
    def column_names(self) -> list[str]:
        """The names of all columns of the table that `load_encoded_table` read."""
        return self.metadata["column_names"]


class _EncodedChunk(NamedTuple):
    row_count: int
    arrays: list[np.ndarray]  # The values and then the lengths of each field.
    errors: list[tuple[int, str]]  # Each has the index of a row in the chunk.


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return 0 followed by the cumulative sums of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def load_encoded_table(
    name: str,
    settings: object,
    dtypes: FieldTypes,
    open_table: Callable[[], AbstractContextManager[RawTable]],
    prepare: Callable[[RawTable], RowEncoder],
) -> EncodedRows:
    """Return `load_encoded_rows` for the rows of a table. `open_table` and `prepare` run only on a cache miss."""

    @contextmanager
    def open_job() -> Iterator[EncodingJob]:
        with open_table() as table:
            column_names, encode_row, metadata = prepare(table)
            metadata = {"column_names": table.column_names, **metadata}
            yield EncodingJob(iterate_row_chunks(table, column_names), encode_row, table.row_count, metadata)

    return load_encoded_rows(name, settings, dtypes, open_job)


def load_encoded_rows(
    name: str, settings: object, dtypes: FieldTypes, open_job: Callable[[], AbstractContextManager[EncodingJob]]
) -> EncodedRows:
    """Return the fields in `dtypes` for all rows of the data `name`, from the cache or by running the job.

    `settings` are JSON values that must cover everything that determines the result, including the data's fingerprint.
    Raises an `InputError` that lists the invalid rows, or if the result exceeds the size limit of the cache.
    """

    def write_entry(file: BinaryIO) -> None:
        with open_job() as job:
            _write_entry(name, job, dtypes, file)

    field_types = [(field, np.dtype(dtype).str) for field, dtype in dtypes.items()]
    key = digest_values("encoded rows", settings, field_types)
    return cache.load_or_create_entry(key, write_entry, partial(_map_entry, dtypes))


def _write_entry(name: str, job: EncodingJob, dtypes: FieldTypes, file: BinaryIO) -> None:
    with ExitStack() as stack:
        directory = Path(file.name).parent
        array_files = [stack.enter_context(tempfile.TemporaryFile(dir=directory)) for _ in range(2 * len(dtypes))]
        size_limit = cache.get_cache_size_limit()
        for arrays in stack.enter_context(closing(_encode_valid_chunks(name, job, dtypes))):
            for array_file, array in zip(array_files, arrays, strict=True):
                array_file.write(array.data)
            if sum(array_file.tell() for array_file in array_files) > size_limit:
                raise InputError(
                    f"The tokens of {name} exceed the cache limit of {size_limit:,.0f} bytes. "
                    "Increase TRAINER_CACHE_GB."
                )
        byte_ranges = []
        for array_file in array_files:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            byte_ranges.append((file.tell(), file.tell() + array_file.tell()))
            array_file.seek(0)
            shutil.copyfileobj(array_file, file)
            array_file.close()
    index = json.dumps({"byte_ranges": byte_ranges, "metadata": job.metadata}).encode()
    file.write(index + len(index).to_bytes(8, "little"))


def _map_entry(dtypes: FieldTypes, path: Path) -> EncodedRows:
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    index_length = int.from_bytes(content[-8:].tobytes(), "little")
    index = json.loads(content[-8 - index_length : -8].tobytes())
    arrays = (content[start:stop] for start, stop in index["byte_ranges"])
    fields = {
        name: RaggedArray(next(arrays).view(dtype), next(arrays).view(_LENGTH_DTYPE)) for name, dtype in dtypes.items()
    }
    return EncodedRows(fields, index["metadata"])


def _encode_valid_chunks(name: str, job: EncodingJob, dtypes: FieldTypes) -> Generator[list[np.ndarray], None, None]:
    """Yield the arrays of each chunk, and then raise an `InputError` if any row was invalid."""
    row_errors: list[str] = []
    row_count = 0
    parallel_start_time = time.monotonic() + _SERIAL_SECONDS
    chunks = _encode_chunks(job.chunks, partial(_encode_chunk, job.encode_row, dtypes), parallel_start_time)
    with closing(chunks), track_progress(f"Encoding {name}") as report_progress:
        for chunk in chunks:
            row_errors += [f"row {row_count + index + 1}: {message}" for index, message in chunk.errors]
            row_count += chunk.row_count
            if len(row_errors) > _MAX_ERROR_COUNT:
                raise_row_errors(name, row_errors, is_complete=row_count == job.row_count)
            if time.monotonic() > parallel_start_time:
                report_progress(min(1, row_count / job.row_count))
            yield chunk.arrays
    raise_row_errors(name, row_errors)


def _encode_chunks(
    chunks: Iterable[list[Any]], encode_chunk: Callable[[list[Any]], _EncodedChunk], parallel_start_time: float
) -> Generator[_EncodedChunk, None, None]:
    """Yield the encoded chunks in order. From `parallel_start_time`, worker processes encode them."""
    core_count = count_usable_cores()
    remaining_chunks = iter(chunks)
    for chunk in remaining_chunks:
        if core_count > 1 and time.monotonic() > parallel_start_time:
            break
        yield encode_chunk(chunk)
    else:
        return
    pool = ProcessPool(core_count, encode_chunk)

    def encode_in_worker(rows: list[Any]) -> _EncodedChunk | list[Any]:
        with suppress(WorkerError):
            return pool.run_call(rows, deepcopy)
        return rows

    executor = ThreadPoolExecutor(core_count)
    try:
        futures = (executor.submit(encode_in_worker, rows) for rows in itertools.chain([chunk], remaining_chunks))
        for future in prefetch_items(futures, 2 * core_count):
            result = future.result()
            yield result if isinstance(result, _EncodedChunk) else encode_chunk(result)  # It raises the worker's error.
    finally:
        executor.shutdown(cancel_futures=True)


def _encode_chunk(encode_row: Callable[[Any], EncodedRow], dtypes: FieldTypes, rows: list[Any]) -> _EncodedChunk:
    encoded_rows = []
    errors = []
    for index, row in enumerate(rows):
        try:
            encoded_rows.append(encode_row(row))
        except InputError as error:
            errors.append((index, str(error)))
    arrays = []
    for name, dtype in dtypes.items():
        values = [encoded_row.get(name, ()) for encoded_row in encoded_rows]
        row_arrays = (np.frombuffer(item, dtype) if type(item) is bytes else np.asarray(item, dtype) for item in values)
        arrays.append(np.concatenate([np.empty(0, dtype), *row_arrays]))
        arrays.append(np.fromiter(map(len, values), _LENGTH_DTYPE))
    return _EncodedChunk(len(rows), arrays, errors)
