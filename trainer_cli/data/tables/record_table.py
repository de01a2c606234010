"""A few in-memory rows, parsed in Python with the results that `TableProfile` returns for the same rows in DuckDB."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from trainer_cli.data.item_formats import FieldError
from trainer_cli.data.tables import cell_parsing
from trainer_cli.data.tables.cell_parsing import ParsedCell, is_marker
from trainer_cli.data.tables.format_selection import (
    check_units,
    resolve_ambiguous_format,
    select_majority_format,
    warn_about_error_markers,
)
from trainer_cli.data.tables.layout import MAX_COLUMNS, normalize_name
from trainer_cli.data.tables.missing_values import MissingValues
from trainer_cli.data.tables.raw_table import IN_MEMORY_TABLE_NAME
from trainer_cli.data.tables.records import format_record_value, has_only_floats, normalize_records
from trainer_cli.data.tables.value_formats import ERROR_MARKERS, NON_VALUE_MARKERS, VALUE_FORMATS
from trainer_cli.errors import InputError

_CELL_PARSERS = {"number": cell_parsing.parse_number, "date": cell_parsing.parse_date}
_NON_VALUE_MARKERS = frozenset(NON_VALUE_MARKERS)
_normalize_column_name = lru_cache(MAX_COLUMNS)(normalize_name)  # Only for a model's names, whose size is bounded.


class ParsedColumn(NamedTuple):
    """A column's values with NaN for a missing one, the format that was selected, if any, and its unit."""

    values: list[float]
    value_format: str | None
    unit: str


class RecordTable:
    """Rows that are mappings from column names to values. Invalid values raise a `FieldError` at (row, column)."""

    name = IN_MEMORY_TABLE_NAME

    def __init__(
        self,
        records: Sequence[Mapping[str, Any]],
        configured_formats: Mapping[str, str | None],
        missing_values: MissingValues,
    ) -> None:
        self._rows = normalize_records(records)
        self.row_count = len(self._rows)
        self.column_names = {name: None for row in self._rows for name in row}.keys()
        self.missing_values = missing_values
        self._configured_formats = configured_formats
        self._strings: dict[str, list[str]] = {}
        self._float_columns: set[str] = set()
        self._cells: dict[tuple[str, str], dict[int, ParsedCell]] = {}
        self._parsed_columns: dict[tuple[str, str], ParsedColumn] = {}

    def read_strings(self, name: str) -> list[str]:
        """Return the text of each cell, with "" for a null or a declared missing value."""
        return self._read_strings(_normalize_column_name(name))

    def _read_strings(self, key: str) -> list[str]:
        if key not in self._strings:
            values = [row.get(key) for row in self._rows]
            is_float = has_only_floats(values)
            strings = [format_record_value(value, is_float) or "" for value in values]
            if is_float:
                self._float_columns.add(key)
                strings = [text and repr(float(text)) for text in strings]
            if self.missing_values.has_markers:
                strings = ["" if self.missing_values.matches_any(key, [text]) else text for text in strings]
            self._strings[key] = strings
        return self._strings[key]

    def parse_column(self, name: str, value_type: str, training_format: str | None) -> ParsedColumn:
        """Return the column's numbers, or its dates as days since 1970. The result is cached."""
        if (name, value_type) not in self._parsed_columns:
            self._parsed_columns[name, value_type] = self._parse_column(name, value_type, training_format)
        return self._parsed_columns[name, value_type]

    def _parse_column(self, name: str, value_type: str, training_format: str | None) -> ParsedColumn:
        key = _normalize_column_name(name)
        strings = self._read_strings(key)
        cells = self._parse_cells(key, value_type)
        units = {""}
        if value_type == "number":
            units = {cell_parsing.get_unit(strings[row]) for row, cell in cells.items() if cell != (None, None)} or {""}
        try:
            if len(units) > 1:
                check_units(units, "The column")
            value_format = self._select_format(key, cells, value_type, training_format)
        except InputError as error:
            raise FieldError(str(error), min(cells), name) from None
        format_index = int(value_format == VALUE_FORMATS[value_type][1])
        values = [math.nan] * self.row_count
        for row, cell in cells.items():
            value = cell[format_index]
            if value is None:
                raise FieldError(f"'{strings[row][:80]}' is not a {value_type}.", row, name)
            values[row] = value
        error_rows = [
            row
            for row, text in enumerate(strings)
            if (math.isinf(values[row]) if row in cells else is_marker(text, ERROR_MARKERS))
        ]
        if error_rows:
            warn_about_error_markers(f"{self.name}, column '{name}'", len(error_rows), strings[error_rows[0]])
            values = [math.nan if math.isinf(value) else value for value in values]
        return ParsedColumn(values, value_format, max(units))

    def _parse_cells(self, key: str, value_type: str) -> dict[int, ParsedCell]:
        """Return the cells that are not missing, by row."""
        if (key, value_type) not in self._cells:
            strings = self._read_strings(key)
            is_float = value_type == "number" and key in self._float_columns
            parse_cell = _parse_float if is_float else _CELL_PARSERS[value_type]
            self._cells[key, value_type] = {
                row: parse_cell(text) for row, text in enumerate(strings) if not is_marker(text, _NON_VALUE_MARKERS)
            }
        return self._cells[key, value_type]

    def _select_format(
        self, key: str, cells: Mapping[int, ParsedCell], value_type: str, training_format: str | None
    ) -> str | None:
        differing_cells = {row: cell for row, cell in cells.items() if cell[0] != cell[1] and not _is_nan(cell)}
        if not differing_cells or key in self._float_columns:
            return None
        majority_format = select_majority_format(value_type, *_count_parsed_cells(differing_cells))
        ambiguous_texts = [self._strings[key][row] for row, cell in differing_cells.items() if None not in cell]
        if majority_format or not ambiguous_texts:
            return majority_format
        other_counts = self._iterate_parse_counts(value_type)
        return self._configured_formats[value_type] or resolve_ambiguous_format(
            value_type, min(ambiguous_texts), None, other_counts, training_format, separator=None
        )

    def _iterate_parse_counts(self, value_type: str) -> Iterator[tuple[int, int]]:
        """Yield the parse counts of each column of text in which over half of the cells are a `value_type`."""
        for key in self.column_names:
            self._read_strings(key)
            if key not in self._float_columns:
                cells = self._parse_cells(key, value_type)
                counts = _count_parsed_cells(cells)
                if max(counts) > len(cells) / 2:
                    yield counts


def _parse_float(text: str) -> ParsedCell:
    return float(text), float(text)


def _count_parsed_cells(cells: Mapping[int, ParsedCell]) -> tuple[int, int]:
    first_count = sum(first_value is not None for first_value, _ in cells.values())
    return first_count, sum(second_value is not None for _, second_value in cells.values())


def _is_nan(cell: ParsedCell) -> bool:
    return cell[0] is not None and math.isnan(cell[0])
