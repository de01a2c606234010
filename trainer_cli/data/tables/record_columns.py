"""The columns that encoders read from `RecordTable` rows. This path avoids the cost of starting DuckDB."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from trainer_cli.data.tables.cell_parsing import parse_utc_offset
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.record_table import RecordTable
from trainer_cli.errors import InputError, format_suggestion


class RecordRow(NamedTuple):
    """A row of a table. Formats are inferred within that table, so rows of several requests can share a batch."""

    table: RecordTable
    row_index: int


class _RecordColumn(Column):
    def __init__(self, profile: Any, name: str, record_rows: Sequence[RecordRow], unit: str | None) -> None:
        super().__init__(profile, name, range(len(record_rows)))
        self._record_rows = record_rows
        self._first_table = record_rows[0].table
        self._unit = unit

    def read_strings(self) -> np.ndarray:
        return np.array([table.read_strings(self.name)[row] for table, row in self._record_rows], object)

    def read_utc_offsets(self, max_rows: int | None = None) -> np.ndarray:
        return np.array([parse_utc_offset(text) for text in self.read_strings()[:max_rows]], float)

    def get_value_format(self, value_type: str, training_format: str | None = None) -> str | None:
        return self._first_table.parse_column(self.name, value_type, training_format).value_format

    def get_unit(self) -> str:
        return self._first_table.parse_column(self.name, "number", None).unit if self._unit is None else self._unit

    def format_cell_location(self, row: int) -> str:
        return f"{self.table_name}, data row {row + 1} (id {row}), column '{self.name}'"

    def factorize_strings(self) -> tuple[list[str], np.ndarray]:
        return self.read_strings().tolist(), np.arange(len(self.rows))

    def _parse_values(self, value_type: str, training_format: str | None) -> np.ndarray:
        if value_type not in self._parsed_values:
            self._parsed_values[value_type] = np.array(
                [
                    table.parse_column(self.name, value_type, training_format).values[row]
                    for table, row in self._record_rows
                ]
            )
        return self._parsed_values[value_type]


class RecordColumns(Columns):
    """The columns of `record_rows`. `units` overrides the unit of each column that passed its encoder's unit check."""

    def __init__(self, record_rows: Sequence[RecordRow], units: Mapping[str, str | None]) -> None:
        table = record_rows[0].table
        # Columns read only these attributes of a profile.
        profile: Any = SimpleNamespace(table=table, missing_values=table.missing_values)
        super().__init__(profile, range(len(record_rows)))
        self._record_rows = record_rows
        self._units = units

    def __missing__(self, name: str) -> Column:
        column_names = self.profile.table.column_names
        if normalize_name(name) not in column_names:
            raise InputError(f"{RecordTable.name} has no column '{name}'. {format_suggestion(name, column_names)}")
        return self.setdefault(name, _RecordColumn(self.profile, name, self._record_rows, self._units.get(name)))
