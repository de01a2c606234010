"""The limits on data files that can expand or nest. Each check raises an `InputError` that states its limit.

The checks run before a library reads the file, since native readers abort the process when they exhaust the stack or
the memory. The limits of a config are in `config/yaml_io.py`.
"""

import glob
import gzip
import io
import json
import math
import os
import re
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from trainer_cli.errors import InputError

MAX_JSON_DEPTH = 100
MAX_MASK_PIXELS = 8192**2
MAX_SPARSE_SHEET_CELLS = 10_000_000  # A larger sheet needs one byte of XML per cell: a density of about 3%.
MAX_ARCHIVE_BYTES = 2**31
MAX_EXPANSION_RATIO = 500
MIN_EXPANSION_LIMIT_BYTES = 2**28  # Any file may expand to this size, whatever the ratio.
GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)

# numpy parses a header with `ast`, which is not thread-safe in early releases of Python 3.11 and 3.12.
_npy_lock = threading.Lock()
os.register_at_fork(before=_npy_lock.acquire, after_in_parent=_npy_lock.release, after_in_child=_npy_lock.release)

_BLOCK_BYTES = 2**22
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_SHEET_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]{1,3})(\d{1,9})"')
_FILLED_CELL = re.compile(rb'[<:]c [^<>]*?\br="([A-Z]{1,3})(\d{1,9})"[^<>/]*><(?!/)')
_SHARED_STRING_CELL = re.compile(rb't="s"[^<>]*><(?:\w+:)?v>(\d{1,9})<')
_SHARED_STRING_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")


def check_expanded_size(
    expanded_bytes: int, stored_bytes: int, name: object, min_limit_bytes: int | None = None
) -> None:
    """Raise `InputError` if `expanded_bytes` exceeds the limit for the file `name` of `stored_bytes` on disk."""
    min_limit_bytes = min_limit_bytes or MIN_EXPANSION_LIMIT_BYTES
    limit_bytes = max(min_limit_bytes, MAX_EXPANSION_RATIO * stored_bytes)
    if expanded_bytes > limit_bytes:
        raise InputError(
            f"{name} has {stored_bytes:,} bytes, and expands to more than the limit of {limit_bytes >> 20:,} MB, which "
            f"is {MAX_EXPANSION_RATIO} times its size or at least {min_limit_bytes >> 20:,} MB. "
            "If that is expected, save it in an uncompressed format."
        )


def check_gzip_file(path: Path) -> None:
    """Check the decompressed size of `path` if it is a .gz file."""
    if _has_gzip_suffix(path):
        with suppress(*GZIP_ERRORS):  # The reader reports corruption.
            for _ in iterate_gzip_blocks(path, path):
                pass


def iterate_gzip_blocks(path: Path, name: object) -> Iterator[bytes]:
    """Yield the decompressed data of `path`, and check its size. Raises one of `GZIP_ERRORS` if it is corrupt."""
    stored_bytes = path.stat().st_size
    with gzip.open(path) as stream:
        while block := stream.read(_BLOCK_BYTES):
            check_expanded_size(stream.tell(), stored_bytes, name)
            yield block


def check_json_file(path: Path) -> None:
    """Check the nesting depth of a JSON or JSON Lines file, which may be compressed with gzip."""
    _check_json_depth(_iterate_file_blocks(path, _has_gzip_suffix(path)), path)


def parse_json(content: bytes, name: object) -> Any:
    """Return `json.loads(content)` after checking its nesting depth."""
    if content.count(b"[") + content.count(b"{") > MAX_JSON_DEPTH:
        _check_json_depth(iter([content]), name)
    return json.loads(content)


def check_parquet_file(path: Path) -> None:
    """Check the size of the values after dictionary and run-length decoding. The reader reports corruption."""
    status = path.stat()
    _check_parquet_size_cached(path.absolute(), path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=65_536)
def _check_parquet_size_cached(absolute_path: Path, path: Path, stored_bytes: int, change_time_ns: int) -> None:
    """Check the decoded size of `path`, cached by size and change time since a shard is opened in every epoch."""
    import duckdb

    from trainer_cli.data.database import Database

    parameters = [glob.escape(str(absolute_path))]
    with closing(Database(memory_limit="1GB")) as database, suppress(duckdb.Error, UnicodeDecodeError):
        connection = database.connection
        value_count, max_string_bytes = connection.execute(
            "SELECT coalesce(sum(num_values), 0), "
            "coalesce(sum(num_values::HUGEINT * total_uncompressed_size) FILTER (type = 'BYTE_ARRAY'), 0) "
            "FROM parquet_metadata(?)",
            parameters,
        ).fetchall()[0]
        check_expanded_size(value_count, stored_bytes, path)
        if max_string_bytes <= max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * stored_bytes):
            return
        columns = connection.execute("DESCRIBE FROM read_parquet(?)", parameters).fetchall()
        size_expressions = [
            f"octet_length(#{column_number})" if sql_type == "BLOB" else f"strlen(#{column_number}::VARCHAR)"
            for column_number, (_, sql_type, *_) in enumerate(columns, 1)
            if "VARCHAR" in sql_type or "BLOB" in sql_type or "JSON" in sql_type
        ]
        sums_sql = ", ".join(f"coalesce(sum({size}), 0)" for size in size_expressions)
        try:
            string_bytes = sum(connection.execute(f"SELECT {sums_sql} FROM read_parquet(?)", parameters).fetchall()[0])
        except duckdb.OutOfMemoryException:
            string_bytes = 2**30
        check_expanded_size(string_bytes, stored_bytes, path)


def check_workbook_file(path: Path) -> None:
    """Check a zipped workbook's decompressed size, and an .xlsx file's cell range and repeated strings.

    Raises `zipfile.BadZipFile` or `zlib.error` if the archive is corrupt.
    """
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        expanded_bytes = sum(member.file_size for member in members)
        if expanded_bytes > MAX_ARCHIVE_BYTES:
            raise InputError(
                f"{path} decompresses to more than 2 GB: {expanded_bytes:,} bytes. Save the sheet as CSV or Parquet."
            )
        string_sizes = [0]
        for member in members:
            if member.filename.lower() == "xl/sharedstrings.xml":
                string_sizes = list(map(len, _SHARED_STRING_END.split(archive.read(member))))
        for member in members:
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", member.filename.lower()):
                _check_sheet_range(archive, member, path)
                _check_shared_strings(archive, member, string_sizes, path)


def check_sheet_size(row_count: int, column_count: int, sheet_bytes: int, name: object) -> None:
    """Check the range from A1 to the last value of a sheet whose decompressed size is `sheet_bytes`."""
    max_cell_count = max(MAX_SPARSE_SHEET_CELLS, sheet_bytes)
    if row_count * column_count > max_cell_count:
        raise InputError(
            f"{name} has a sparse sheet with values up to row {row_count:,} and column "
            f"{_format_column_letters(column_count)}, which exceeds the limit of {max_cell_count:,} cells. "
            "Delete the cells outside the table, or save the sheet as CSV."
        )


def check_npz_file(path: Path) -> None:
    """Check the decompressed size of `path`, and the shape that each array declares."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        check_expanded_size(sum(member.file_size for member in members), path.stat().st_size, path, MAX_ARCHIVE_BYTES)
        for member in members:
            with archive.open(member) as stream:
                _check_npy_header(stream, member.file_size, f"{path}, {member.filename}")


def parse_npy(content: bytes, name: object) -> np.ndarray:
    """Return the array in the .npy file `content`, after checking that it is as large as its header declares."""
    with _npy_lock:
        _check_npy_header(io.BytesIO(content), len(content), name)
        return np.load(io.BytesIO(content), allow_pickle=False)


def check_mask_size(width: int, height: int, name: object) -> None:
    """Raise `InputError` if the mask `name` has more than `MAX_MASK_PIXELS` pixels."""
    if width * height > MAX_MASK_PIXELS:
        raise InputError(
            f"{name} has {height:,}x{width:,} pixels, and the limit for a mask is {MAX_MASK_PIXELS:,} pixels. "
            "Divide the images and masks into tiles."
        )


def _has_gzip_suffix(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _iterate_file_blocks(path: Path, is_compressed: bool) -> Iterator[bytes]:
    open_file: Any = gzip.open if is_compressed else open
    with open_file(path, "rb") as stream, suppress(*GZIP_ERRORS):
        while block := stream.read(_BLOCK_BYTES):
            yield block


def _check_json_depth(blocks: Iterator[bytes], name: object) -> None:
    """Raise `InputError` if the JSON text in `blocks` nests deeper than `MAX_JSON_DEPTH`."""
    depth = 0
    quote_count = 0
    pending_escape = b""
    for block in blocks:
        text = pending_escape + block
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if text.endswith(b"\\") else b""
        symbols = np.frombuffer(text.translate(None, _NON_STRUCTURAL_BYTES).replace(b'""', b""), np.uint8)
        if not len(symbols):
            continue
        quote_counts = quote_count + np.cumsum(symbols == ord('"'))
        depth_deltas = np.isin(symbols, list(b"[{")).astype(np.int8) - np.isin(symbols, list(b"]}"))
        depths = depth + np.cumsum(depth_deltas * (quote_counts % 2 == 0))
        if depths.max() > MAX_JSON_DEPTH:
            raise InputError(f"{name} nests lists and objects deeper than the limit of {MAX_JSON_DEPTH} levels.")
        depth = depths[-1]
        quote_count = quote_counts[-1]


def _iterate_sheet_blocks(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the XML of a sheet in blocks that end between two rows."""
    remainder = b""
    with archive.open(member) as stream:
        while block := stream.read(_BLOCK_BYTES):
            complete_rows, separator, remainder = (remainder[-_BLOCK_BYTES:] + block).rpartition(b"row>")
            yield complete_rows + separator
    yield remainder


def _check_sheet_range(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
    """Check the size of the range from A1 to the last non-empty row and column, which the reader allocates."""
    max_cell_count = max(MAX_SPARSE_SHEET_CELLS, member.file_size)
    with archive.open(member) as stream:
        dimension = _SHEET_DIMENSION.search(stream.read(4096))
    if dimension and _parse_column_letters(dimension[1]) * int(dimension[2]) <= max_cell_count:
        return
    # The declared dimension also covers empty formatted cells, which the reader does not allocate.
    last_row_number = 0
    column_letters = {b"A"}
    for block in _iterate_sheet_blocks(archive, member):
        cells = _FILLED_CELL.findall(block)
        column_letters.update(letters for letters, _ in cells)
        last_row_number = max(last_row_number, int(cells[-1][1]) if cells else 0)
    last_column = max(column_letters, key=_parse_column_letters)
    check_sheet_size(last_row_number, _parse_column_letters(last_column), member.file_size, path)


def _format_column_letters(column_number: int) -> str:
    return (
        _format_column_letters((column_number - 1) // 26) + chr(ord("A") + (column_number - 1) % 26)
        if column_number
        else ""
    )


def _parse_column_letters(letters: bytes) -> int:
    """Return the one-based number of a spreadsheet column, such as 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _check_shared_strings(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, string_sizes: list[int], path: Path
) -> None:
    """Check the expanded size of the shared strings, which the reader copies for each referring cell."""
    stored_bytes = path.stat().st_size
    max_reference_count = member.file_size // len('<c t="s"><v>0</v></c>')
    if max_reference_count * max(string_sizes) <= max(MIN_EXPANSION_LIMIT_BYTES, MAX_EXPANSION_RATIO * stored_bytes):
        return
    expanded_bytes = 0
    for block in _iterate_sheet_blocks(archive, member):
        indices = map(int, _SHARED_STRING_CELL.findall(block))
        expanded_bytes += sum(string_sizes[index] for index in indices if index < len(string_sizes))
        check_expanded_size(expanded_bytes, stored_bytes, path)


def _check_npy_header(stream: IO[bytes], file_bytes: int, name: object) -> None:
    """Check the size that the .npy header declares, which NumPy allocates before it reads the values."""
    npy_format = np.lib.format
    try:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception as error:  # The header is parsed as Python source, which can raise any type of error.
        raise InputError(f"{name} is not a valid .npy array: {error}") from None
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > file_bytes:
        raise InputError(f"{name} declares the shape {shape} of {dtype}, but has only {file_bytes:,} bytes.")
