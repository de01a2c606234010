"""Writing columns to an .xlsx workbook. Unlike in a CSV file, a spreadsheet program reads each cell with its type."""

import datetime
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_cli.data.tables.workbooks import format_cell
from trainer_cli.errors import InputError
from trainer_cli.utils.extras import import_optional

_MAX_ROWS = 2**20 - 1  # Below the header.
_MAX_COLUMNS = 2**14
_MAX_TEXT_LENGTH = 32_767
_MAX_NUMBER = 1e15  # A spreadsheet keeps 15 significant digits, so it would round a longer id.
_MIN_YEAR = 1901
_MIN_COLUMN_WIDTH = 12
_FORMAT_HINT = "Write a .csv or .jsonl file instead."


def write_workbook(chunks: Iterable[Mapping[str, list[Any]]], path: Path) -> int:
    """Write `chunks` as one sheet, and return the number of rows. Raise `InputError` if they do not fit in it."""
    openpyxl = import_optional("openpyxl", "An .xlsx output")
    columns: dict[str, list[Any]] = {}
    row_count = 0
    for chunk in chunks:
        for name, values in chunk.items():
            columns.setdefault(name, []).extend(values)
        row_count += len(next(iter(chunk.values())))
        if row_count > _MAX_ROWS or len(columns) > _MAX_COLUMNS:
            raise InputError(f"A sheet has at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. {_FORMAT_HINT}")
    for name, values in columns.items():
        _check_texts(name, values, openpyxl.cell.cell.ILLEGAL_CHARACTERS_RE.search)
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Predictions")
    sheet.freeze_panes = "A2"
    for column_number, name in enumerate(columns, 1):
        column_letter = openpyxl.utils.get_column_letter(column_number)
        sheet.column_dimensions[column_letter].width = max(_MIN_COLUMN_WIDTH, len(name) + 2)

    def build_cell(value: Any) -> Any:
        if (
            value is None
            or isinstance(value, int | datetime.date)
            or (isinstance(value, float) and math.isfinite(value))
        ):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, str(value))
        cell.data_type = "s"  # Otherwise text such as =1+1 is a formula.
        return cell

    sheet.append(list(map(build_cell, columns)))
    typed_columns = [values if name == "prediction" else _restore_types(values) for name, values in columns.items()]
    for row in zip(*typed_columns, strict=True):
        sheet.append(list(map(build_cell, row)))
    workbook.save(path)
    return row_count


def _check_texts(name: str, values: list[Any], find_illegal_character: Callable[[str], object]) -> None:
    for index, value in enumerate(values):
        text = "" if isinstance(value, float) else str(value)
        if len(text) > _MAX_TEXT_LENGTH or find_illegal_character(text):
            raise InputError(
                f"Row {index + 1} of the column '{name}' has a control character or over {_MAX_TEXT_LENGTH:,} "
                f"characters, which a workbook cannot store. {_FORMAT_HINT}"
            )


def _restore_types(values: list[Any]) -> list[Any]:
    """Return a column of strings as numbers or dates if that is lossless for all of them, so that 007 stays text."""
    if all(isinstance(value, str) for value in values):
        with suppress(ValueError):
            return [_parse_cell(text) if text else None for text in values]
    return values


def _parse_cell(text: str) -> float | datetime.date:
    """Return the number or date that `format_cell` converts to `text`. Raise `ValueError` if there is none."""
    with suppress(ValueError):
        number = float(text)
        if abs(number) < _MAX_NUMBER and format_cell(number) == text:
            return number
    date = datetime.datetime.fromisoformat(text) if " " in text else datetime.date.fromisoformat(text)
    if format_cell(date) != text or date.year < _MIN_YEAR or getattr(date, "tzinfo", None):
        raise ValueError(f"A cell cannot store {text!r} as a date.")
    return date
