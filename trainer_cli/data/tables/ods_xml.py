"""Reading the .ods data that calamine omits: error values, formulas with no stored result, and merged cells."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from trainer_cli.data import limits
from trainer_cli.data.tables.sheet_xml import ErrorCells, build_missing_result_error

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_CALC_VALUE_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"


def read_ods_error_cells(archive: zipfile.ZipFile, sheet_name: str, shape: tuple[int, int]) -> ErrorCells:
    """Return the error cells within `shape`. Raises InputError for a formula whose result the file does not store."""
    errors = {}
    for row_indices, column_indices, cell in _iterate_ods_cells(archive, sheet_name):
        formula = cell.get(f"{_TABLE}formula")
        text = cell.findtext("{*}p") or ""
        has_value = _ODS_VALUE_TYPE in cell.attrib
        if cell.get(_CALC_VALUE_TYPE) == "error" or (formula and text.startswith("#") and not has_value):
            for row_index in range(row_indices.start, min(row_indices.stop, shape[0])):
                for column_index in range(column_indices.start, min(column_indices.stop, shape[1])):
                    errors[row_index, column_index] = text if text.startswith("#") else "#VALUE!"  # As for Err:502.
        elif formula and not has_value and cell.find("{*}p") is None:
            location = (row_indices.start, column_indices.start)
            raise build_missing_result_error(archive, sheet_name, location, formula.partition("=")[2])
    return errors


def iterate_ods_number_formats(archive: zipfile.ZipFile, sheet_name: str) -> Iterator[tuple[int, int, str]]:
    """Yield the row and column indices and the type of each percentage or currency cell, except its repetitions."""
    for row_indices, column_indices, cell in _iterate_ods_cells(archive, sheet_name):
        if (value_type := cell.get(_ODS_VALUE_TYPE, "")) in ("percentage", "currency"):
            yield row_indices.start, column_indices.start, value_type


def read_ods_merged_ranges(path: Path, sheet_name: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Yield the row and column indices of the first and last cell of each range that spans several rows."""
    with zipfile.ZipFile(path) as archive:
        for row_indices, column_indices, cell in _iterate_ods_cells(archive, sheet_name):
            if (row_count := _get_count_attribute(cell, "rows-spanned")) > 1:
                last_column = column_indices.start + _get_count_attribute(cell, "columns-spanned") - 1
                yield (row_indices.start, column_indices.start), (row_indices.start + row_count - 1, last_column)


def check_ods_size(archive: zipfile.ZipFile, path: Path) -> None:
    """Raise InputError if a sheet's repeated rows and cells exceed the limits on its range or on its text."""
    xml_bytes = archive.getinfo("content.xml").file_size
    stored_bytes = path.stat().st_size
    column_counts: dict[str, int] = {}
    text_length = 0
    for name, row_indices, column_indices, cell in _iterate_workbook_cells(archive):
        if len(cell) or _ODS_VALUE_TYPE in cell.attrib:
            column_counts[name] = max(column_counts.get(name, 0), column_indices.stop)
            limits.check_sheet_size(row_indices.stop, column_counts[name], xml_bytes, path)
            text_length += len(row_indices) * len(column_indices) * sum(map(len, cell.itertext()))
    limits.check_expanded_size(text_length, stored_bytes, path)


def _iterate_ods_cells(archive: zipfile.ZipFile, sheet_name: str) -> Iterator[tuple[range, range, ElementTree.Element]]:
    return (item[1:] for item in _iterate_workbook_cells(archive) if item[0] == sheet_name)


def _iterate_workbook_cells(archive: zipfile.ZipFile) -> Iterator[tuple[str, range, range, ElementTree.Element]]:
    """Yield each cell, after its sheet's name and the rows and columns in which it is repeated."""
    sheet_name = ""
    row_indices = range(0)
    with archive.open("content.xml") as stream:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start" and element.tag == f"{_TABLE}table":
                sheet_name = element.get(f"{_TABLE}name", "")
                row_indices = range(0)
            elif event == "end" and element.tag == f"{_TABLE}table-row":
                row_indices = _get_next_range(row_indices, _get_count_attribute(element, "rows-repeated"))
                column_indices = range(0)
                for cell in element:
                    column_indices = _get_next_range(column_indices, _get_count_attribute(cell, "columns-repeated"))
                    yield sheet_name, row_indices, column_indices, cell
                element.clear()


def _get_count_attribute(element: ElementTree.Element, attribute: str) -> int:
    text = element.get(f"{_TABLE}number-{attribute}", "")
    return int(text[:18]) if text.isdecimal() else 1


def _get_next_range(previous_range: range, length: int) -> range:
    return range(previous_range.stop, previous_range.stop + length)
