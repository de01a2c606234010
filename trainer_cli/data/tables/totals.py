"""Detection of totals, subtotals and other summary rows, which would distort the feature scaling and the metrics."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from trainer_cli.data.tables.delimited import TOTAL_LABEL, TOTAL_WORDS, format_skip_lines_option
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.errors import InputError

_MIN_ROW_COUNT = 6  # Smaller tables are not searched for summary rows.
_TOTAL_WORD = re.compile(rf"(?i)\b({TOTAL_WORDS})\b")
_MAX_SEARCHED_COLUMNS = 20
_CANDIDATES_PER_COLUMN = 3
_MAX_LABEL_COLUMNS = 3
_MAX_SEARCHED_ROWS = 10_000
_MIN_UNLABELLED_SUBTOTALS = 3
_MAX_CHECKED_SUBTOTALS = 5
_MAX_FOOTER_ROWS = 20
_MAX_LABEL_LENGTH = 40
_MAX_LEVEL_COUNT = 10
# By the pattern of a row's label: the values that the row may have for a column's numbers.
_STATISTICS: dict[str, Callable[[np.ndarray], list[float]]] = {
    "averages?|avg|means?|mittelwert|durchschnitt|moyenne|promedio|m[eé]dia|gemiddelde": lambda values: [values.mean()],
    "m[eé]dian[aes]?": lambda values: [np.median(values)],
    "min|minimum|m[ií]nimo|lowest|smallest": lambda values: [values.min()],
    "max|maximum|m[aá]ximo|highest|largest": lambda values: [values.max()],
    "count|n|anzahl|observations": lambda values: [len(values)],
    "std?|sd|std?[ ._]*dev[ap]?|deviation|stabw|standardabweichung": lambda values: [values.std(), values.std(ddof=1)],
    "var|variance|varianz": lambda values: [values.var(), values.var(ddof=1)],
    "sem?|std[ ._]*err|standard error": lambda values: [values.std(ddof=1) / math.sqrt(len(values))],
    "range": lambda values: [np.ptp(values)],
    "q[13]|quartile": lambda values: list(np.quantile(values, [0.25, 0.75])),
}
_SUMMARY_WORD = re.compile(rf"(?i)\b({'|'.join(_STATISTICS)}|{TOTAL_WORDS})\b")


def check_last_row_label(table: RawTable) -> None:
    """Raise InputError if only the last row is labelled as a total, regardless of its values."""
    row = table.row_count - 1
    if _has_unique_label(table, table.read_rows([row])[row], TOTAL_LABEL.fullmatch):
        raise _build_total_row_error(table, row)


def check_last_prediction_row(table: RawTable) -> None:
    """Run `check_last_row_label` if only the last row has some blank cell. In a few rows, a category may be unique."""
    row = table.row_count - 1
    if table.row_count >= _MIN_ROW_COUNT and _has_unique_label(
        table, table.read_rows([row])[row], lambda cell: not cell
    ):
        check_last_row_label(table)


def check_last_text_row(table: RawTable) -> None:
    """Raise InputError if a spreadsheet of texts ends in a row whose only text is a label such as `Total`."""
    if not table.separator or table.row_count < _MIN_ROW_COUNT:
        return
    row = table.row_count - 1
    texts = list(filter(_has_letters, table.read_rows([row])[row][: len(table.column_names)]))
    if len(texts) == 1 and TOTAL_LABEL.fullmatch(texts[0]):
        raise _build_total_row_error(table, row)


def check_no_total_rows(table: RawTable, columns: list[np.ndarray], needs_label: bool = False) -> None:
    """Raise InputError if the numeric `columns` have a row that summarizes other rows.

    That is a total in the first or last row, a subtotal, a labelled statistic near the first or last row, or a
    mean in the last row. With `needs_label`, a total must also have a blank cell or a word such as `Total`, since
    one of a few rows can equal the sum of the others by chance.
    """
    if not columns or table.row_count < _MIN_ROW_COUNT:
        return
    column_sums = [np.nansum(values) for values in columns]
    trailing_rows = reversed(range(table.row_count)[-_MAX_FOOTER_ROWS:])
    last_row = next((row for row in trailing_rows if not all(np.isnan(values[row]) for values in columns)), 0)
    for row in (last_row, 0):
        if _is_grand_total(columns, column_sums, row) and (not needs_label or _has_total_label(table, row)):
            raise _build_total_row_error(table, row)
    # Subtotals are among the largest values, so only those rows are read.
    candidate_rows = {row for values in columns[-_MAX_SEARCHED_COLUMNS:] for row in _find_largest_rows(values)}
    edge_rows = sorted({*range(table.row_count)[:_MAX_FOOTER_ROWS], *range(table.row_count)[-_MAX_FOOTER_ROWS:]})
    cells_by_row = table.read_rows([*candidate_rows, *edge_rows])
    for row in sorted(candidate_rows):
        cells = cells_by_row[row]
        labels = list(filter(_has_letters, cells))
        is_labelled = any(map(TOTAL_LABEL.fullmatch, labels)) or (
            any(map(_TOTAL_WORD.search, labels)) and _has_unique_label(table, cells, _TOTAL_WORD.search)
        )
        if (is_labelled and _is_subtotal(columns, row)) or _is_unlabelled_subtotal(table, columns, cells):
            raise _build_total_row_error(table, row)
    _check_no_statistic_rows(table, columns, {row: cells_by_row[row] for row in edge_rows})
    is_data = np.arange(table.row_count) != last_row
    has_unique_blank = _has_unique_label(table, cells_by_row[last_row], lambda cell: not cell)
    if has_unique_blank and _has_labelled_statistic(columns, last_row, "mean", is_data):
        raise _build_total_row_error(table, last_row, "summary statistics")


def _has_total_label(table: RawTable, row: int) -> bool:
    return _has_unique_label(table, table.read_rows([row])[row], lambda cell: not cell or _TOTAL_WORD.search(cell))


def _is_unlabelled_subtotal(table: RawTable, columns: list[np.ndarray], cells: list[str]) -> bool:
    """Return whether one of a row's first `cells` is blank in a column whose first blank rows are all subtotals."""
    for name, cell in zip(table.column_names[:_MAX_LABEL_COLUMNS], cells, strict=False):
        if not cell:
            blank_rows = np.flatnonzero(table.read_strings(name, range(min(table.row_count, _MAX_SEARCHED_ROWS))) == "")
            rows = blank_rows[:_MAX_CHECKED_SUBTOTALS].tolist()
            if len(rows) >= _MIN_UNLABELLED_SUBTOTALS and all(_is_subtotal(columns, row) for row in rows):
                return True
    return False


def _check_no_statistic_rows(table: RawTable, columns: list[np.ndarray], cells_by_row: dict[int, list[str]]) -> None:
    rows = range(table.row_count)
    is_data_by_column: dict[str, np.ndarray] = {}
    for row, cells in cells_by_row.items():
        for name, cell in zip(table.column_names, cells, strict=False):
            if not _is_summary_label(cell):
                continue
            labels, label_indices = table.factorize_column(name, rows)
            if (label_indices == label_indices[row]).sum() > 1:  # It is a category, such as the grade Average.
                continue
            if name not in is_data_by_column:
                is_data_by_column[name] = ~np.array(list(map(_is_summary_label, labels)))[label_indices]
            if _has_labelled_statistic(columns, row, cell, is_data_by_column[name]):
                raise _build_total_row_error(table, row, "summary statistics")


def _has_letters(cell: str) -> bool:
    """Return whether `cell` can be a label. It is much faster than the patterns, which matters in a wide table."""
    return cell.lower() != cell.upper()


def _is_summary_label(cell: str) -> bool:
    return len(cell) <= _MAX_LABEL_LENGTH and _has_letters(cell) and bool(_SUMMARY_WORD.search(cell))


def _has_labelled_statistic(columns: list[np.ndarray], row: int, label: str, is_data: np.ndarray) -> bool:
    """Return whether most numbers in `row` equal the statistic in `label`, computed over the rows in `is_data`."""
    pairs = [(values[row], values[is_data & ~np.isnan(values)]) for values in columns if not np.isnan(values[row])]
    for pattern, compute_statistics in _STATISTICS.items():
        if not re.search(rf"(?i)\b({pattern})\b", label):
            continue
        matching_columns = [
            values
            for value, values in pairs
            if len(values) > 1
            and any(_is_rounded_from(value, exact_value) for exact_value in compute_statistics(values))
        ]
        # Low-cardinality columns can match by chance, so then all columns, and at least 3, must match.
        has_high_cardinality = any(len(np.unique(values)) > _MAX_LEVEL_COUNT for values in matching_columns)
        min_count = len(pairs) // 2 + 1 if has_high_cardinality else max(len(pairs), 3)
        if len(matching_columns) >= min_count:
            return True
    return False


def _is_rounded_from(value: float, exact_value: float) -> bool:
    decimal_count = len(np.format_float_positional(value, precision=9).partition(".")[2].rstrip("0"))
    return math.isclose(value, exact_value, rel_tol=1e-6, abs_tol=0.501 * 10**-decimal_count)


def _find_largest_rows(values: np.ndarray) -> Iterator[int]:
    magnitudes = np.abs(values)
    np.fmax(magnitudes, 0, out=magnitudes)  # NaN becomes 0.
    for _ in range(_CANDIDATES_PER_COLUMN):
        row = int(magnitudes.argmax())
        yield row
        magnitudes[row] = 0


def _has_unique_label(table: RawTable, cells: list[str], is_label: Callable[[str], object]) -> bool:
    """Return whether one of a row's `cells` satisfies `is_label` and is unique in its column, unlike a category."""
    return any(
        (table.read_strings(name, range(table.row_count)) == cell).sum() == 1
        for name, cell in zip(table.column_names, cells, strict=True)
        if is_label(cell)
    )


def _is_grand_total(columns: list[np.ndarray], column_sums: list[float], row: int) -> bool:
    """Return whether `row` equals the sum of the other rows in most of the columns where it has a value."""
    present_count = sum(not np.isnan(values[row]) for values in columns)
    matching_columns = [
        values
        for values, column_sum in zip(columns, column_sums, strict=True)
        if math.isclose(column_sum - values[row], values[row], rel_tol=1e-3)
    ]
    maximum_count = sum(
        bool((values < values[row]).any() and (values >= values[row]).sum() == 1) for values in matching_columns
    )
    # With values of both signs the sum need not be the maximum, so more columns must match.
    high_cardinality_count = sum(len(np.unique(values[:1000])) > 10 for values in matching_columns)
    return maximum_count >= max(1, present_count / 2) or high_cardinality_count >= max(2, present_count / 2)


def _is_subtotal(columns: list[np.ndarray], row: int) -> bool:
    """Return whether `row` is the sum of one adjacent range of rows in most of the columns where it is not zero."""
    nonzero_columns = [values for values in columns if np.nan_to_num(values[row])]
    rows_above = slice(row - 1, None, -1) if row else slice(0)
    rows_below = slice(row + 1, None)
    for adjacent_rows in (rows_above, rows_below):
        match_counts = sum(
            np.isclose(np.nancumsum(values[adjacent_rows])[1:], values[row], 1e-4).astype(int)
            for values in nonzero_columns
        )
        if np.max(match_counts, initial=0) >= max(1, len(nonzero_columns) / 2):
            return True
    return False


def _build_total_row_error(table: RawTable, row: int, content: str = "totals") -> InputError:
    cells = table.read_rows([row])[row]
    filled_cells = [cell for cell in cells if cell.strip()]
    message = (
        f"{table.format_row_location(row)} contains the {content} of other rows: {' | '.join(filled_cells[:3])}. "
        "Remove all totals, subtotals and other summary rows."
    )
    label = filled_cells[0]
    if table.separator and _is_summary_label(label):
        # The final separator keeps the prefix from matching a sample such as "Total Wine".
        prefix = table.separator.join([*cells[: cells.index(label) + 1], ""])
        message += f" To skip this one, set the source's {format_skip_lines_option([*table.skip_lines, prefix])}."
    return InputError(message)
