"""Inference of each column's type and value format, from a sample or, if that is ambiguous, the entire column."""

import re
from functools import cached_property

import numpy as np

from trainer_cli.config import yaml_io
from trainer_cli.data.tables.column_names import (
    is_id_name,
    is_pandas_index_name,
    is_postcode_name,
    is_serial_number_name,
    split_name_into_words,
)
from trainer_cli.data.tables.column_stats import ColumnStats, compute_column_stats, has_alphanumeric_codes
from trainer_cli.data.tables.delimited import format_skip_lines_hint, is_note_row
from trainer_cli.data.tables.format_selection import (
    check_units,
    resolve_ambiguous_format,
    select_majority_format,
    warn_about_error_markers,
)
from trainer_cli.data.tables.header_rows import check_no_extra_header_rows
from trainer_cli.data.tables.missing_values import MissingValues, format_missing_values_option
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.value_formats import (
    MISSING_MARKERS,
    PLACEHOLDER_MARKERS,
    SIMPLE_NUMBER_PATTERN,
    VALUE_FORMATS,
    build_is_missing_sql,
    build_parse_sql,
)
from trainer_cli.errors import InputError

_SAMPLE_ROWS = 500
_MIN_SAMPLE_CELLS = 50
_MAX_LIST_CATEGORIES = 30  # Up to this many distinct lists, such as the intervals [0, 10], are categories.
_MAX_FOOTER_ROWS = 20
_PARSE_ERROR = -1.2345678901234567e307  # A query's result for an unparsable cell. No file contains it by chance.
_SIMPLE_NUMBER_TEMPLATE = (  # It is infinite for a cell that needs the general parser.
    f"CASE WHEN regexp_full_match(@::VARCHAR, '{SIMPLE_NUMBER_PATTERN}(e-?\\d+)?') THEN @::DOUBLE "
    "WHEN @ IS NULL OR @::VARCHAR IN ('NA', 'nan', 'NaN') THEN 'nan' ELSE 'inf' END::DOUBLE"
)


class TableProfile:
    """Infers the types and formats of the columns of `table`, and parses them.

    `configured_formats` maps "number" and "date" to the format to use for an ambiguous column, or to None. The cells
    that match `missing_values` are cleared.
    """

    def __init__(
        self,
        table: RawTable,
        configured_formats: dict[str, str | None],
        missing_values: MissingValues,
        has_type_option: bool = True,
    ) -> None:
        """`has_type_option` is whether the source's `columns` sets types, which an error message may then suggest."""
        missing_values.clear_cells(table)
        self.table = table
        self.missing_values = missing_values
        self.configured_formats = configured_formats
        self._has_type_option = has_type_option
        self._value_formats: dict[str, str | None] = {}
        self._distinct_fractions: dict[str, float] = {}

    @cached_property
    def _stats(self) -> dict[str, ColumnStats]:
        """The statistics by SQL name. An empty column has none."""
        is_sampled = f"hash(rowid) % {max(1, self.table.row_count // _SAMPLE_ROWS)} = 0"
        stats = compute_column_stats(
            self.table, f"SELECT COLUMNS(*)::VARCHAR FROM cells WHERE {is_sampled}", assume_simple=True
        )
        complex_columns = [
            f"{name}::VARCHAR AS {name}" for name, column_stats in stats.items() if not column_stats.is_simple
        ]
        if complex_columns:
            stats |= compute_column_stats(
                self.table, f"SELECT {', '.join(complex_columns)} FROM cells WHERE {is_sampled}"
            )
        if self._is_fully_sampled:
            return stats
        for sql_name in map(self.table.get_sql_name, self.table.column_names):
            if sql_name not in stats or stats[sql_name].cell_count < _MIN_SAMPLE_CELLS:  # Resample a sparse column.
                is_present = f"NOT {build_is_missing_sql(f'{sql_name}::VARCHAR')}"
                stats |= compute_column_stats(
                    self.table,
                    f"SELECT {sql_name}::VARCHAR AS {sql_name} FROM cells WHERE {is_present} LIMIT {_SAMPLE_ROWS}",
                )
        return stats

    @property
    def _is_fully_sampled(self) -> bool:
        return self.table.row_count < 2 * _SAMPLE_ROWS

    def _get_stats(self, name: str) -> ColumnStats | None:
        return self._stats.get(self.table.get_sql_name(name))

    def infer_column_type(self, name: str) -> str:
        """Return "number", "date", "category", "vector", "text", "id", or "ignore" for an empty column."""
        stats = self._get_stats(name)
        if stats is None:
            return "ignore"
        if is_id_name(name) and not stats.fractional_count:
            return "id" if self.compute_distinct_fraction(name) > 0.9 else "category"
        if stats.is_date():
            return "date"
        if is_pandas_index_name(name):
            return "id"
        if stats.is_number():
            is_code = split_name_into_words(name)[-1:] == ["code"] and stats.distinct_count <= stats.cell_count / 2
            if not stats.fractional_count and (is_code or is_postcode_name(name)):
                return "category"
            if not has_alphanumeric_codes(name, stats):
                is_unique_integer = stats.distinct_count == stats.cell_count >= 20 and not stats.fractional_count
                is_serial_number = is_serial_number_name(name) and is_unique_integer
                return "id" if is_serial_number or self._is_row_index(name) else "number"
        if stats.is_vector and stats.distinct_count > min(stats.cell_count / 2, _MAX_LIST_CATEGORIES):
            return "vector"
        has_high_cardinality = stats.cell_count >= 20 and stats.distinct_count > 0.5 * stats.cell_count
        if has_high_cardinality and self.compute_distinct_fraction(name) > 0.5:
            return "text" if stats.mean_word_count >= 2 else "id"
        return "text" if stats.mean_word_count > 8 else "category"

    def is_empty(self, name: str) -> bool:
        """Return whether every cell of the column is missing."""
        return self._get_stats(name) is None

    def is_numeric(self, name: str) -> bool:
        """Return whether the column's sampled values are numbers, apart from any markers of missing values."""
        stats = self._get_stats(name)
        return stats is not None and stats.is_number()

    def has_unsupported_units(self, name: str) -> bool:
        """Return whether most sampled cells are numbers with a suffix that the parser rejects, as in 1.2M or 74 bhp."""
        stats = self._get_stats(name)
        return stats is not None and stats.has_quantities() and not stats.has_majority_type("number")

    def is_date(self, name: str) -> bool:
        """Return whether the column's sampled values are dates or times of day."""
        stats = self._get_stats(name)
        return stats is not None and stats.is_date()

    def has_sentences(self, name: str) -> bool:
        """Return whether the sampled cells of the column `name` have a mean word count of at least 2."""
        stats = self._get_stats(name)
        return stats is not None and stats.mean_word_count >= 2

    def count_distinct_in_sample(self, name: str) -> int:
        """Return the number of distinct values among the column's sampled cells."""
        stats = self._get_stats(name)
        return stats.distinct_count if stats else 0

    def get_unit(self, name: str) -> str:
        """Return the percent or currency sign or the format of durations in the column's sampled cells, or ""."""
        if self.table.get_sql_name(name) in self.table.numeric_columns:
            return ""
        stats = self._get_stats(name)
        return max(stats.units) if stats else ""

    def compute_distinct_fraction(self, name: str) -> float:
        """Return the ratio of distinct values to non-null cells in the entire column."""
        stats = self._get_stats(name)
        if stats and stats.cell_count == self.table.row_count:
            return stats.distinct_count / stats.cell_count
        sql_name = self.table.get_sql_name(name)
        if sql_name not in self._distinct_fractions:
            query = f"SELECT count(DISTINCT {sql_name}) / greatest(count({sql_name}), 1) FROM cells"
            self._distinct_fractions[sql_name] = self.table.query_row(query)[0]
        return self._distinct_fractions[sql_name]

    def _is_row_index(self, name: str) -> bool:
        if self.table.get_sql_name(name) != "c0" or self.table.row_count < 20:
            return False
        offset = "TRY_CAST(c0 AS DOUBLE) - rowid"
        minimum, maximum, count = self.table.query_row(
            f"SELECT min({offset}), max({offset}), count({offset}) FROM cells"
        )
        return count == self.table.row_count and minimum == maximum and minimum in (0, 1)

    def get_value_format(self, name: str, value_type: str, training_format: str | None) -> str | None:
        """Return the column's format among `VALUE_FORMATS[value_type]`, or None if both parse to the same values.

        Raises InputError if the column mixes units, or is ambiguous and neither the config, the other columns nor
        `training_format` resolves it.
        """
        if name not in self._value_formats:
            self._value_formats[name] = self._infer_value_format(name, value_type, training_format)
        return self._value_formats[name]

    def _infer_value_format(self, name: str, value_type: str, training_format: str | None) -> str | None:
        sql_name = self.table.get_sql_name(name)
        if sql_name in self.table.numeric_columns or sql_name not in self._stats:
            return None
        stats = self._stats[sql_name]
        location = f"{self.table.name}, column '{name}'"
        if value_type == "number":
            check_units(set(stats.units), location)
        sample_format = select_majority_format(value_type, *stats.get_parse_counts(value_type))
        if sample_format:
            return sample_format
        if value_type == "number" and self._is_fully_sampled and not stats.has_point_or_comma:
            return None
        first_format_sql, second_format_sql = (
            build_parse_sql(value_type, candidate, sql_name) for candidate in VALUE_FORMATS[value_type]
        )
        ambiguous_pattern = "[.,]" if value_type == "number" else r"^ *\d\d?[-/]"
        first_count, second_count, ambiguous_cell = self.table.query_row(
            f"SELECT count(one), count(other), min(cell) FILTER (one <> other) FROM (SELECT {sql_name} AS cell,"
            f" {first_format_sql} AS one, {second_format_sql} AS other FROM cells WHERE regexp_matches({sql_name}, "
            f"'{ambiguous_pattern}'))"
        )
        column_format = select_majority_format(value_type, first_count, second_count)
        if column_format or ambiguous_cell is None:
            return column_format
        other_column_counts = (
            stats.get_parse_counts(value_type)
            for sql_name, stats in self._stats.items()
            if stats.has_majority_type(value_type) and sql_name not in self.table.numeric_columns
        )
        return self.configured_formats[value_type] or resolve_ambiguous_format(
            value_type, ambiguous_cell, location, other_column_counts, training_format, self.table.separator
        )

    def parse_values(
        self, name: str, value_type: str, training_format: str | None, rows: range, is_target: bool = False
    ) -> np.ndarray:
        """Return a column's numbers, or its dates as days since 1970, with NaN for missing and infinite values.

        Raises InputError for a cell that is neither missing nor a `value_type`. `is_target` selects that error's hint.
        """
        # For few rows, planning the general parser's query takes longer than running it.
        tries_simple_parser = value_type == "number" and (self.table.is_wide or self._is_fully_sampled)
        if tries_simple_parser and self.get_value_format(name, "number", training_format) != ",":
            values = self.table.fetch_expression_batched(_SIMPLE_NUMBER_TEMPLATE, self.table.get_sql_name(name), rows)
            if not np.isinf(values).any():
                return values
        values = self.table.fetch_expression(self._build_value_sql(name, value_type, training_format), rows)
        infinite_indices = np.flatnonzero(np.isinf(values))
        if len(infinite_indices):
            example = self._read_cell(name, rows[infinite_indices[0]])
            warn_about_error_markers(f"{self.table.name}, column '{name}'", len(infinite_indices), example)
            values = np.where(np.isinf(values), np.nan, values)
        invalid_indices = np.flatnonzero(values == _PARSE_ERROR)
        if len(invalid_indices):
            check_no_extra_header_rows(self.table)
            raise self._build_parse_error(name, value_type, [rows[index] for index in invalid_indices], is_target)
        return values

    def _build_parse_error(self, name: str, value_type: str, invalid_rows: list[int], is_target: bool) -> InputError:
        row = invalid_rows[0]
        cell = self._read_cell(name, row)
        count_suffix = f" ({len(invalid_rows) - 1:,} more invalid values)" if len(invalid_rows) > 1 else ""
        message = f"{self.table.format_cell_location(row, name)}: '{cell}' is not a {value_type}{count_suffix}."
        note_rows = self._find_note_rows(row)
        if note_rows and self.table.separator:
            return InputError(f"{message} {format_skip_lines_hint(note_rows, self.table.separator)}")
        is_duration = value_type == "date" and re.fullmatch(r"[\d:.]+", cell.strip())
        other_type = "number" if is_duration else "category"
        type_hint = f"set its type: `columns: {yaml_io.dump_yaml({name: other_type}, inline=True)}`"
        if is_target:
            type_hint = "set task.type: classification"
        if value_type == "number" and self.has_unsupported_units(name):
            message += " Convert the column to one unit, and remove the unit and any other text from its cells."
        else:
            missing_values_option = format_missing_values_option(name, [cell.strip()])
            message += f" Correct it. If it marks a missing value, set the source's {missing_values_option}."
        return InputError(
            f"{message} If the column has no {value_type}s, {type_hint}." if self._has_type_option else message
        )

    def _find_note_rows(self, row: int) -> list[list[str]]:
        """Return the cells of the units row or the footer that starts at `row`, or an empty list if it is neither."""
        if len(self.table.column_names) == 1 or 0 < row < self.table.row_count - _MAX_FOOTER_ROWS:
            return []
        rows = list(self.table.read_rows(list(range(row, self.table.row_count)) if row else [0]).values())
        # A data row with one invalid cell has other numbers, unless the table has only one numeric column.
        has_other_numbers = sum(stats.is_number() or stats.is_date() for stats in self._stats.values()) > 1
        is_note = all(is_note_row(cells) and (has_other_numbers or "" in cells) for cells in rows)
        return rows if is_note else []

    def _build_value_sql(self, name: str, value_type: str, training_format: str | None) -> str:
        """Return an expression that is NaN for a missing cell, infinite for an error marker, or `_PARSE_ERROR`."""
        sql_name = self.table.get_sql_name(name)
        if sql_name in self.table.numeric_columns and value_type == "number":
            return f"coalesce({sql_name}::DOUBLE, 'nan')"
        cell = f"{sql_name}::VARCHAR"
        value_format = self.get_value_format(name, value_type, training_format) or VALUE_FORMATS[value_type][0]
        fallback = (
            f"CASE WHEN {build_is_missing_sql(cell, MISSING_MARKERS + PLACEHOLDER_MARKERS)} THEN 'nan' "
            f"WHEN {build_is_missing_sql(cell)} THEN 'inf' ELSE '{_PARSE_ERROR!r}' END::DOUBLE"
        )
        return f"coalesce({build_parse_sql(value_type, value_format, cell)}, {fallback})"

    def _read_cell(self, name: str, row: int) -> str:
        return self.table.read_strings(name, range(row, row + 1))[0]
