"""Reading the .xlsb data that calamine omits: a sheet's error values, and its size before allocation."""

import io
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

from trainer_cli.data import limits
from trainer_cli.data.tables.sheet_xml import ErrorCells, resolve_sheet_member

# The record types of [MS-XLSB]: BrtRowHdr, BrtCellRk to BrtFmlaError, BrtCellError and BrtFmlaError, and BrtBundleSh.
_ROW_RECORD = 0
_VALUE_RECORDS = range(2, 12)
_ERROR_RECORDS = (3, 11)
_SHEET_RECORD = 156


def get_error_text(code: int) -> str:
    """Return the text of an error code of the formats .xls and .xlsb."""
    from xlrd import error_text_from_code

    return error_text_from_code.get(code, "#N/A")


def read_xlsb_error_cells(archive: zipfile.ZipFile, sheet_name: str) -> ErrorCells:
    """Return the error cells of a sheet."""
    member = _find_xlsb_sheet_member(archive, sheet_name)
    return {
        (row_index, column_index): get_error_text(struct.unpack_from("B", payload, 8)[0])
        for row_index, column_index, record_type, payload in _iterate_cells(archive.read(member) if member else b"")
        if record_type in _ERROR_RECORDS
    }


def check_xlsb_size(archive: zipfile.ZipFile, path: Path) -> None:
    """Raise InputError if a sheet exceeds the limit on its range."""
    for member in archive.infolist():
        if Path(member.filename.lower()).match("xl/worksheets/*.bin"):
            row_count = 0
            column_count = 0
            for row_index, column_index, _, _ in _iterate_cells(archive.read(member)):
                row_count = max(row_count, row_index + 1)
                column_count = max(column_count, column_index + 1)
            limits.check_sheet_size(row_count, column_count, member.file_size, path)


def _iterate_cells(content: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the row index, column index, record type and payload of each cell that has a value."""
    row_index = 0
    for record_type, payload in _iterate_xlsb_records(content):
        if record_type == _ROW_RECORD:
            (row_index,) = struct.unpack_from("<I", payload)
        elif record_type in _VALUE_RECORDS:
            yield row_index, struct.unpack_from("<I", payload)[0], record_type, payload


def _find_xlsb_sheet_member(archive: zipfile.ZipFile, sheet_name: str) -> str | None:
    for record_type, payload in _iterate_xlsb_records(archive.read("xl/workbook.bin")):
        if record_type == _SHEET_RECORD:  # Two integers precede the relationship's id and the name, each with a length.
            id_end = 12 + 2 * struct.unpack_from("<I", payload, 8)[0]
            if payload[id_end + 4 :].decode("utf-16-le", "replace") == sheet_name:
                return resolve_sheet_member(archive, "workbook.bin", payload[12:id_end].decode("utf-16-le", "replace"))
    return None


def _iterate_xlsb_records(content: bytes) -> Iterator[tuple[int, bytes]]:
    stream = io.BytesIO(content)
    while stream.tell() < len(content):
        record_type = _read_variable_length_integer(stream)
        yield record_type, stream.read(_read_variable_length_integer(stream))


def _read_variable_length_integer(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 28, 7):
        byte = int.from_bytes(stream.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
