"""Detection of extra header rows below the column names, such as a survey export's question texts."""

import itertools
from collections import Counter

from trainer_cli.data.tables.cell_parsing import is_marker
from trainer_cli.data.tables.delimited import format_skip_lines_hint
from trainer_cli.data.tables.layout import is_numeric_text
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.value_formats import NON_VALUE_MARKERS
from trainer_cli.errors import InputError

_MAX_HEADER_ROWS = 5
_MIN_ROWS = 20
_SAMPLE_ROWS = 1000
_MIN_MISMATCHED_COLUMNS = 2


def check_no_extra_header_rows(table: RawTable) -> None:
    """Raise InputError if the first rows have no numbers, and their cells do not match the column types."""
    if table.row_count < _MIN_ROWS:
        return
    leading_rows = table.read_rows(list(range(_MIN_ROWS))).values()
    if any(is_numeric_text(column[0]) and _has_several_values(column) for column in zip(*leading_rows, strict=True)):
        return
    sample_rows = list(table.read_rows(list(range(min(table.row_count, _SAMPLE_ROWS)))).values())
    columns = list(zip(*sample_rows, strict=True))
    header_rows = list(itertools.takewhile(lambda row: _is_header_row(row, columns), sample_rows[:_MAX_HEADER_ROWS]))
    if not header_rows:
        return
    subject = "data row 1 is a header row"
    if len(header_rows) > 1:
        subject = f"data rows 1 to {len(header_rows)} are header rows"
    previews = "; ".join(" | ".join([cell[:40] for cell in cells if cell][:3]) for cells in header_rows)
    hint = format_skip_lines_hint(header_rows, table.separator) if table.separator else "Remove such rows."
    raise InputError(f"{table.name}: {subject} below the column names: {previews}. {hint}")


def _is_value(cell: str) -> bool:
    return not is_marker(cell, NON_VALUE_MARKERS)


def _has_several_values(column: tuple[str, ...]) -> bool:
    return len(set(filter(_is_value, column))) > 1


def _is_header_row(cells: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Return whether each cell is unique in its column, and several do not match their columns' types.

    A column with one value is no evidence: a survey repeats a checkbox's header in the rows that select it.
    """
    mismatch_count = 0
    blank_count = 0  # Of cells whose columns are filled in all later rows.
    for cell, column in zip(cells, columns, strict=True):
        if not cell.strip():
            blank_count += all(map(str.strip, column[_MAX_HEADER_ROWS:]))
        elif _is_value(cell) and _has_several_values(column):
            if is_numeric_text(cell) or column.count(cell) > 1:
                return False
            mismatch_count += _has_numbers_or_categories(column)
    return mismatch_count > 0 and mismatch_count + blank_count >= _MIN_MISMATCHED_COLUMNS


def _has_numbers_or_categories(column: tuple[str, ...]) -> bool:
    """Return whether the cells below the possible header rows are numbers, dates, or values that nearly all recur."""
    cells = list(filter(_is_value, column[_MAX_HEADER_ROWS:]))
    singleton_count = sum(count == 1 for count in Counter(cells).values())
    return len(cells) >= 10 and (singleton_count <= len(cells) / 50 or all(map(is_numeric_text, cells)))
