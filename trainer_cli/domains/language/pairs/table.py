"""Reading the texts and scores of a table of pairs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.workbooks import check_text_is_as_displayed
from trainer_cli.domains.language.list_cells import parse_json_cell, parse_list_cell
from trainer_cli.domains.language.pairs.columns import PairColumns
from trainer_cli.domains.language.pairs.text_keys import ABSENT_KEY, compute_text_keys
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import format_count, log

_BOOLEAN_SCORES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII)


@dataclass
class PairTable:
    """The samples of a table. A row has one for each of its positives."""

    columns: PairColumns
    row_ids: np.ndarray
    texts: list[tuple[str, ...]]  # Each sample's anchor, positive and negatives.
    scores: np.ndarray | None = None
    kept_columns: dict[str, list[str]] = field(default_factory=dict)  # Each sample's raw value, by column.
    unused_columns: list[str] = field(default_factory=list)
    has_connecting_negatives: bool = False  # Whether shared negatives would put most samples in one split.
    has_connecting_passages: bool = False  # The same for the scored passages of queries.

    @cached_property
    def text_keys(self) -> np.ndarray:
        """The key of each text, with a row for each sample. The rows are padded with `ABSENT_KEY`."""
        counts = np.array([len(texts) for texts in self.texts])
        keys = np.full((len(counts), counts.max()), ABSENT_KEY, np.int64)
        keys[np.arange(counts.max()) < counts[:, None]] = compute_text_keys(
            text for texts in self.texts for text in texts
        )
        return keys


def read_column(table: RawTable, name: str, rows: range | None = None) -> list[str]:
    return table.read_strings(name, rows or range(table.row_count)).tolist()


def read_pair_table(table: RawTable, columns: PairColumns, max_negative_count: int) -> PairTable:
    """Return the samples, and log the rows that are skipped. Raise `InputError` for an invalid cell or no sample."""
    assert columns.anchor and columns.positive
    for path, options, layout in table.workbooks:
        check_text_is_as_displayed(path, options, layout, [columns.anchor, columns.positive, *columns.negatives])
    anchors = read_single_texts(table, columns.anchor)
    positives = read_text_lists(table, columns.positive)
    negatives_by_column = [read_text_lists(table, name) for name in columns.negatives]
    scores_by_row = _read_scores(table, columns.score) if columns.score else [0.0] * len(anchors)
    row_ids = []
    texts = []
    scores = []
    incomplete_rows = []
    truncated_rows = []
    for row, (anchor, row_positives, row_scores) in enumerate(zip(anchors, positives, scores_by_row, strict=True)):
        if isinstance(row_scores, list) and len(row_scores) != len(row_positives):
            raise InputError(
                f"{table.format_cell_location(row, columns.score or '')}: expected one score for each of the "
                f"{len(row_positives)} texts in '{columns.positive}'; got {len(row_scores)}."
            )
        row_scores = row_scores if isinstance(row_scores, list) else [row_scores] * len(row_positives)
        scored_positives = [
            (text, score) for text, score in zip(row_positives, row_scores, strict=True) if text.strip()
        ]
        if not (anchor.strip() and scored_positives) or any(math.isnan(score) for _, score in scored_positives):
            incomplete_rows.append(row + 1)
            continue
        negatives = [text for column in negatives_by_column for text in column[row] if text.strip()]
        if len(negatives) > max_negative_count:
            truncated_rows.append(row + 1)
        for positive, score in scored_positives:
            row_ids.append(row)
            texts.append((anchor, positive, *negatives[:max_negative_count]))
            scores.append(score)
    required_names = " or ".join(f"'{name}'" for name in (columns.anchor, columns.positive, columns.score) if name)
    if not texts:
        raise InputError(f"{table.name}: every row has an empty {required_names}.")
    if incomplete_rows:
        log.warning(
            f"{table.name}: skipping {format_count(len(incomplete_rows), 'row')} with an empty {required_names}: "
            f"{format_truncated_list(incomplete_rows)}."
        )
    if truncated_rows:
        log.warning(
            f"{table.name}: using only the first max_negatives={max_negative_count} negatives of "
            f"{format_count(len(truncated_rows), 'row')}: {format_truncated_list(truncated_rows)}."
        )
    return PairTable(columns, np.array(row_ids), texts, np.array(scores, np.float32) if columns.score else None)


def read_single_texts(table: RawTable, name: str, rows: range | None = None) -> list[str]:
    """Return the text of each row of the column `name`. Raise `InputError` if it has lists."""
    raw_values = read_column(table, name, rows)
    if any(raw_value.startswith("[") for raw_value in raw_values[:1]) and _parse_lists(raw_values) is not None:
        raise InputError(f"{table.name}: the column '{name}' has lists, but must have one text in each row.")
    return raw_values


def read_text_lists(table: RawTable, name: str, rows: range | None = None) -> list[list[str]]:
    """Return the texts of each row of a column of texts, or of lists of texts. A null is an empty text."""
    raw_values = read_column(table, name, rows)
    parsed_lists = _parse_lists(raw_values) or [[raw_value] for raw_value in raw_values]
    for row, items in enumerate(parsed_lists):
        if not all(isinstance(item, str | None) for item in items):
            location = table.format_cell_location(rows[row] if rows else row, name)
            raise InputError(f"{location}: expected a text or a list of texts; got {raw_values[row]:.80}.")
    return [[text or "" for text in items] for items in parsed_lists]


def _parse_lists(raw_values: list[str]) -> list[list] | None:
    """Return `raw_values` as lists if each that is not empty is a list or a JSON object, and otherwise None."""
    if not any(raw_values) or not all(raw_value[0] in "[{" for raw_value in raw_values if raw_value):
        return None
    values = [parse_json_cell(cell) if cell.startswith("{") else parse_list_cell(cell) for cell in raw_values]
    if any(value is None for value in values):
        return None
    return [value if isinstance(value, list) else [value] for value in values]


def _read_scores(table: RawTable, name: str) -> Sequence[float | list[float]]:
    """Return each row's score, or its list of scores if the column has lists. An empty value is NaN."""
    raw_values = read_column(table, name)

    def parse_score(value: object, row: int) -> float:
        text = "" if value is None else str(value).strip().lower()
        if text in _BOOLEAN_SCORES:
            return _BOOLEAN_SCORES[text]
        if _NUMBER_PATTERN.fullmatch(text) and abs(score := float(text.replace(",", "."))) < np.finfo(np.float32).max:
            return score
        if text:
            raise InputError(
                f"{table.format_cell_location(row, name)}: a score must be a number, true or false; got {value!r:.80}. "
                f"If the column is not a score, set the source's `ignore: [{name}]`."
            )
        return math.nan

    if parsed_lists := _parse_lists(raw_values):
        return [[parse_score(value, row) for value in values] or math.nan for row, values in enumerate(parsed_lists)]
    return [parse_score(raw_value, row) for row, raw_value in enumerate(raw_values)]
