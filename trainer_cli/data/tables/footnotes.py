"""Detection of the footnotes below a table, which a spreadsheet saves as rows with one or two filled cells."""

import os
import re
import statistics
from collections import deque
from dataclasses import replace
from pathlib import Path

from trainer_cli.data.tables.delimited import TOTAL_LABEL, iterate_rows
from trainer_cli.data.tables.layout import CsvLayout, ReadOptions, count_filled_cells, is_numeric_text
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import format_count, log

_MAX_FOOTNOTE_ROWS = 50
_SAMPLE_ROWS = 200
_MAX_LEADING_CELLS = 3  # A footnote is within this many cells from the start of its row.
_MAX_NAME_WORDS = 6  # A column with a longer cell has free text.
_TAIL_BYTES = 2**16
_PREVIEW_LENGTH = 40
_MARKER = re.compile(r"[*†‡¹²³]+|[(\[]?\w[)\]](?!\S)|\d\.(?!\S)|[^\W\d][^:]{1,30}:(?!\S)")  # As in "*", "1)", "Note:".


def exclude_footnotes(path: Path, options: ReadOptions, layout: CsvLayout, display_path: Path) -> CsvLayout:
    """Return `layout` with `end_row` at the first footnote, if there is one, and log the excluded rows."""
    if not _has_padded_last_line(path, layout):
        return layout
    try:
        rows = list(deque(iterate_rows(path, options, layout), _SAMPLE_ROWS + _MAX_FOOTNOTE_ROWS))
    except InputError:  # Loading the file reports a malformed row.
        return layout
    rows = [(index, cells) for index, cells in rows if not (layout.has_header and index == layout.header_row)]
    start = _find_first_footnote(rows)
    if start is None:
        return layout
    previews = [repr(" ".join(_list_filled_cells(cells))[:_PREVIEW_LENGTH]) for _, cells in rows[start:]]
    log.info(
        f"Skipped {format_count(len(previews), 'footnote')} of {display_path}: {format_truncated_list(previews, 3)}"
    )
    return replace(layout, end_row=rows[start][0])


def _has_padded_last_line(path: Path, layout: CsvLayout) -> bool:
    """Return whether the file ends in empty cells. Other files have no footnotes, and are not parsed."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        tail = file.read().replace(b"\0", b"").rstrip(b"\r\n")  # UTF-16 has a zero byte in each ASCII character.
    return tail.endswith(layout.separator.encode() * max(1, len(layout.names) - _MAX_LEADING_CELLS))


def _find_first_footnote(rows: list[tuple[int, list[str]]]) -> int | None:
    """Return the position in `rows`, a file's last `(index, cells)` pairs, from which all rows are footnotes."""
    data_count = len(rows)
    while data_count and _has_footnote_shape(rows[data_count - 1][1]):
        data_count -= 1
    data_rows = [cells for _, cells in rows[:data_count]]
    if not data_rows or len(rows) - data_count > _MAX_FOOTNOTE_ROWS:
        return None
    typical_filled_count = statistics.median(map(count_filled_cells, data_rows))
    for position in range(data_count, len(rows)):
        index, cells = rows[position]
        follows_gap = index > rows[position - 1][0] + 1
        if 2 * count_filled_cells(cells) <= typical_filled_count and _is_footnote(cells, follows_gap, data_rows):
            return position
    return None


def _has_footnote_shape(cells: list[str]) -> bool:
    """Return whether a row has one filled cell, or a marker and one more. A total is not a footnote."""
    first_text, *other_texts = _list_filled_cells(cells)
    if TOTAL_LABEL.fullmatch(first_text):
        return False
    return not other_texts or (len(other_texts) == 1 and bool(_MARKER.fullmatch(first_text)))


def _is_footnote(cells: list[str], follows_gap: bool, data_rows: list[list[str]]) -> bool:
    """Return whether a row is a footnote, and not a sample with missing values.

    It needs two of these: a gap above it, a marker, and text that is unlike its column. A text that has over twice as
    many words as any cell in its column is sufficient. In a column of free text, length is no evidence.
    """
    text = " ".join(_list_filled_cells(cells))
    if is_numeric_text(text):
        return False
    column_index = next(index for index, cell in enumerate(cells) if cell.strip())
    column = _list_filled_cells([row[column_index] for row in data_rows])
    word_count = len(text.split())
    max_word_count = max((len(cell.split()) for cell in column), default=1)
    has_marker = bool(_MARKER.match(text))
    if max_word_count > _MAX_NAME_WORDS:
        return follows_gap and has_marker
    is_unlike_column = word_count > max_word_count or all(map(is_numeric_text, column))
    return follows_gap + has_marker + is_unlike_column >= 2 or word_count > 2 * max_word_count


def _list_filled_cells(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]
