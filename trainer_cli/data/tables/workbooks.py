"""Conversion of a workbook's sheet to CSV, which is then read like any other CSV file."""

import csv
import datetime
import errno
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast
from xml.etree import ElementTree

from trainer_cli.data import limits
from trainer_cli.data.tables.column_names import complete_column_names
from trainer_cli.data.tables.error_cells import read_error_cells
from trainer_cli.data.tables.layout import CsvLayout, ReadOptions, normalize_name
from trainer_cli.data.tables.number_formats import iterate_number_formats
from trainer_cli.data.tables.ods_xml import check_ods_size, read_ods_merged_ranges
from trainer_cli.data.tables.xlsb_records import check_xlsb_size
from trainer_cli.errors import InputError, format_suggestion, format_truncated_list
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_HEADER_SEARCH_ROWS = 200
_FORMAT_ERRORS = (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, struct.error, NotImplementedError, OSError)


def write_sheet_as_csv(path: Path, options: ReadOptions, output_path: Path) -> int:
    """Write the sheet that `options` select to `output_path`. Return the index in the sheet of its first row.

    Raises InputError if `options` select no sheet or several, or a formula has no stored result.
    """
    with _open_workbook(path) as workbook, output_path.open("w", encoding="utf-8", newline="") as output:
        sheet = _select_sheet(workbook, path, options)
        if len(workbook.sheet_names) > 1:
            log.info(f"Reading the sheet '{sheet.name}' of {path}.")
        rows = _read_sheet_rows(sheet, path)
        for (row_index, column_index), error in read_error_cells(path, sheet.name, (len(rows), len(rows[0]))).items():
            rows[row_index][column_index] = error
        for column_index in range(len(rows[0])):
            _convert_long_durations(rows, column_index)
        csv.writer(output).writerows(_format_rows(rows, sheet))
        return int(sheet.start[0])


def digest_sheet(path: Path, options: ReadOptions) -> str:
    """Return a digest of the selected sheet's cells. Unlike the file's bytes, they do not change on each save."""
    with _open_workbook(path) as workbook:
        sheet = _select_sheet(workbook, path, options)
        return digest_values([digest_values(row) for row in _format_rows(_read_sheet_rows(sheet, path), sheet)])


def check_text_is_as_displayed(path: Path, options: ReadOptions, layout: CsvLayout, names: Collection[str]) -> None:
    """Raise InputError if a number or date in the columns `names` is displayed differently from its stored value."""
    normalized_names = set(map(normalize_name, names))
    with _open_workbook(path) as workbook:
        sheet = _select_sheet(workbook, path, options)
        rows = _read_sheet_rows(sheet, path)
        first_row = sheet.start[0] + layout.header_row + layout.has_header
        indexed_names = enumerate(complete_column_names(list(layout.names)), sheet.start[1])
        columns = {index: name for index, name in indexed_names if normalize_name(name) in normalized_names}
        data_rows = rows[first_row:]
        text_columns = {index for index in columns for row in data_rows if isinstance(row[index], str) and row[index]}
        values = {
            (row_index, index): row[index]
            for row_index, row in enumerate(data_rows, first_row)
            for index in columns
            if not isinstance(row[index], str | bool)
        }
        for row_index, index, number_format in iterate_number_formats(path, sheet.name) if values else ():
            value = values.get((row_index, index))
            if value is not None and not _is_displayed_as_stored(value, number_format, index in text_columns):
                raise InputError(
                    f"{path}, sheet row {row_index + 1}, column '{columns[index]}': the cell is used as text, but "
                    f"stores {value} and displays it with the number format '{number_format}'. Save the sheet as CSV "
                    "(UTF-8), which contains the displayed text, or enter the cell as text."
                )


def _is_displayed_as_stored(value: Any, number_format: str, column_has_text: bool) -> bool:
    if number_format.lower() in ("general", "@"):
        return True
    if re.fullmatch(r"0(\.0+)?", number_format) and isinstance(value, int | float):
        # A column of only such numbers has scores or weights, which need their stored precision.
        return not column_has_text or f"{value:.{len(number_format[2:])}f}" == format_cell(value)
    return type(value) is datetime.date and number_format.lower().replace("\\", "").removesuffix(";@") == "yyyy-mm-dd"


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import python_calamine as calamine  # Imported lazily, since most tables are not workbooks.

    try:
        _check_workbook_size(path)
        # calamine selects a path's format by its suffix, and a stream's by its content.
        is_misnamed = path.suffix.lower() == ".xls" and zipfile.is_zipfile(path)
        source = io.BytesIO(path.read_bytes()) if is_misnamed else path
        with calamine.CalamineWorkbook.from_object(source) as workbook:
            yield workbook
    except (calamine.CalamineError, *_FORMAT_ERRORS) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # None or EINVAL indicates a corrupt file.
            raise
        raise InputError(
            f"Cannot read {path} as a workbook: {error}. If it is a text file, rename it to end in .csv."
        ) from None


def _check_workbook_size(path: Path) -> None:
    limits.check_workbook_file(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size = check_ods_size if "content.xml" in archive.namelist() else check_xlsb_size
            check_size(archive, path)


def _select_sheet(workbook: Any, path: Path, options: ReadOptions) -> Any:
    """Return the sheet named `options.sheet`, or else the visible sheet with the most expected columns."""
    requested_names = [
        name for name in workbook.sheet_names if options.sheet and normalize_name(name) == normalize_name(options.sheet)
    ]
    visible_names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == type(sheet.visible).Visible]
    sheets = {}
    for name in requested_names or visible_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=_supports_merged_cells(path))
        if sheet.height:
            sheets[name] = sheet
    if not sheets:
        raise InputError(
            f"{path}: the sheet '{requested_names[0]}' is empty." if requested_names else f"{path} is empty."
        )
    if len(sheets) == 1:  # The only sheet of a prediction file may differ in name from the training file's.
        return next(iter(sheets.values()))
    if options.sheet:
        raise InputError(f"{path} has no sheet '{options.sheet}'. {format_suggestion(options.sheet, sheets)}")
    expected_names = {normalize_name(name) for name in options.expected if name}
    match_counts = {name: _count_matching_columns(sheet, expected_names) for name, sheet in sheets.items()}
    max_count = max(match_counts.values())
    best_names = [name for name, match_count in match_counts.items() if match_count == max_count]
    if len(best_names) == 1:
        return sheets[best_names[0]]
    sheet_list = format_truncated_list(map(repr, best_names))
    if expected_names and not max_count:
        column_list = format_truncated_list(map(repr, options.expected))
        raise InputError(f"{path}: none of the sheets {sheet_list} has a column {column_list}.")
    raise InputError(f"{path} has the sheets {sheet_list}. Set the source's `sheet`.")


def _count_matching_columns(sheet: Any, expected_names: set[str]) -> int:
    return max(
        len(expected_names & {normalize_name(format_cell(cell)) for cell in row})
        for row in sheet.to_python(nrows=_HEADER_SEARCH_ROWS)
    )


def _read_sheet_rows(sheet: Any, path: Path) -> list[list[Any]]:
    """Return the cells from A1 on. A vertically merged cell is stored in its first row, and is copied to the others."""
    rows = sheet.to_python(skip_empty_area=False)
    ranges = sheet.merged_cell_ranges if _supports_merged_cells(path) else read_ods_merged_ranges(path, sheet.name)
    for (top, left), (bottom, right) in ranges:
        if left == right and top < len(rows) and left < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return cast(list[list[Any]], rows)


def _convert_long_durations(rows: list[list[Any]], column_index: int) -> None:
    """Replace a column's times by strings such as 38:07:00 if any is 24 hours or more (a 1900 date in calamine)."""
    is_duration_column = False
    has_times = False
    for row in rows:
        cell = row[column_index]
        if isinstance(cell, datetime.date):
            if cell.year != 1900:
                return
            is_duration_column = True
        has_times = has_times or isinstance(cell, datetime.time | datetime.datetime)
    if is_duration_column and has_times:
        for row in rows:
            if isinstance(row[column_index], datetime.date | datetime.time):
                row[column_index] = _format_duration(row[column_index])


def _format_duration(cell: datetime.date | datetime.time) -> str:
    days = 0
    if isinstance(cell, datetime.date):
        days = cell.timetuple().tm_yday + (cell.month > 2)  # Spreadsheets count 29 February 1900.
    time = cell.time() if isinstance(cell, datetime.datetime) else cell
    if not isinstance(time, datetime.time):
        time = datetime.time()
    return f"{24 * days + time.hour}{time.isoformat()[2:]}"


def _format_rows(rows: list[list[Any]], sheet: Any) -> Iterator[list[str]]:
    first_row, first_column = sheet.start
    return ([format_cell(cell) for cell in row[first_column:]] for row in rows[first_row:])


def _supports_merged_cells(path: Path) -> bool:
    return path.suffix.lower() != ".ods"  # calamine cannot read merged cells in this format.


def format_cell(cell: Any) -> str:
    """Return the text that a table has for a cell's value."""
    if isinstance(cell, float):
        text = str(int(cell)) if cell.is_integer() and abs(cell) < 1e16 else repr(cell)
        # A fourth decimal prevents 1.234 from being parsed as 1234 in a sheet whose text cells use decimal commas.
        return f"{text}0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(cell, datetime.timedelta):
        return format_cell(cell / datetime.timedelta(days=1))
    return str(cell)
