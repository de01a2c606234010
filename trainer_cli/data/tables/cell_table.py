"""Queries on a table's unparsed cells in DuckDB. User-provided text is only ever passed as a query parameter."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.data.database import Database
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError, format_suggestion

_COLUMNS_PER_QUERY = 256
_MAX_WIDE_TABLE_ROWS = 20_000


class CellTable:
    """The DuckDB table `cells`, with the columns c0, c1 and so on. Its `rowid` is a row's id.

    A subclass creates the table, and sets `column_names` and the attributes below.
    """

    row_count: int
    numeric_columns: set[str]  # By SQL name.
    _sql_names: dict[str, str]  # By normalized column name.

    def __init__(self, name: str, memory_limit: str | None, thread_count: int | None) -> None:
        self.name = name
        self.column_names: list[str] = []
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="trainer-")
        self._distinct_values: dict[str, list[str]] = {}
        self._batched_results: dict[str, tuple[range | None, Any]] = {}
        self._database = Database(Path(self._temporary_directory.name), memory_limit, thread_count)
        self.connection = self._database.connection

    def close(self) -> None:
        """Close the database and delete its temporary files."""
        self._database.close()
        self._temporary_directory.cleanup()

    def get_sql_name(self, name: str) -> str:
        """Return a column's name in `cells`. Case and spacing are ignored. Raise InputError if it does not exist."""
        if normalize_name(name) not in self._sql_names:
            raise InputError(f"{self.name} has no column '{name}'. {format_suggestion(name, self.column_names)}")
        return self._sql_names[normalize_name(name)]

    def resolve_column_name(self, name: str) -> str:
        """Return `name` with the letter case and spacing that it has in the table."""
        return self.column_names[int(self.get_sql_name(name)[1:])]

    def query_row(self, query: str) -> tuple[Any, ...]:
        """Return the first row of a query's result."""
        return self.connection.execute(query).fetchall()[0]

    def fetch_expression(self, expression: str, rows: range) -> np.ndarray:
        """Return the value of a SQL expression for each of `rows`."""
        return np.asarray(self._fetch_arrays(f"{expression} AS fetched", rows)["fetched"])

    def _fetch_arrays(self, expressions: str, rows: range) -> Mapping[str, Any]:
        query = f"SELECT {expressions} FROM cells WHERE rowid >= {rows.start} AND rowid < {rows.stop}"
        return self.connection.execute(query).fetchnumpy()

    @property
    def is_wide(self) -> bool:
        """Whether the overhead of one query for each column would exceed the time to read the values."""
        return len(self.column_names) > _COLUMNS_PER_QUERY / 4 and self.row_count <= _MAX_WIDE_TABLE_ROWS

    def fetch_expression_batched(self, template: str, sql_name: str, rows: range) -> np.ndarray:
        """Return the expression `template`, with `@` replaced by `sql_name`, for each of `rows`.

        The same query evaluates and caches it for a block of adjacent columns.
        """
        if template not in self._batched_results or self._batched_results[template][0] != rows:
            self._batched_results[template] = rows, {}
        results = self._batched_results[template][1]
        if sql_name not in results:
            start = int(sql_name[1:]) // _COLUMNS_PER_QUERY * _COLUMNS_PER_QUERY
            block = [f"c{index}" for index in range(start, min(start + _COLUMNS_PER_QUERY, len(self.column_names)))]
            results |= self._fetch_block(template, block, rows)
        return np.array(results[sql_name])

    def _fetch_block(self, template: str, sql_names: list[str], rows: range) -> Mapping[str, Any]:
        if not self.numeric_columns.isdisjoint(sql_names):
            return self._fetch_arrays(", ".join(f"{template.replace('@', name)} AS {name}" for name in sql_names), rows)
        # Columns of one type are unpivoted, so that the expression is planned once instead of once for each column.
        query = (
            f"SELECT {template.replace('@', 'cell')} AS fetched "
            f"FROM (SELECT {', '.join(sql_names)} FROM cells WHERE rowid >= {rows.start} AND rowid < {rows.stop}) "
            "UNPIVOT INCLUDE NULLS (cell FOR sql_name IN (COLUMNS(*)))"
        )
        values = np.asarray(self.connection.execute(query).fetchnumpy()["fetched"]).reshape(-1, len(sql_names))
        return dict(zip(sql_names, values.T, strict=True))

    def read_strings(self, name: str, rows: range) -> np.ndarray:
        """Return the values of the column `name` in `rows` as strings, with "" for a null."""
        return self.fetch_expression(f"coalesce({self.get_sql_name(name)}::VARCHAR, '')", rows)

    def read_rows(self, rows: list[int]) -> dict[int, list[str]]:
        """Return the text of all cells in `rows`, by row id in ascending order."""
        row_ids = ", ".join(str(int(row)) for row in rows)
        records = self.connection.execute(f"SELECT rowid, * FROM cells WHERE rowid IN ({row_ids})").fetchall()
        return {row: ["" if cell is None else str(cell) for cell in cells] for row, *cells in sorted(records)}

    def hash_rows(self, names: list[str]) -> np.ndarray:
        """Return a hash of the columns `names` for each row, ignoring letter case and surrounding spaces."""
        expressions = [
            sql_name if sql_name in self.numeric_columns else f"lower(trim({sql_name}))"
            for sql_name in map(self.get_sql_name, names)
        ]
        return self.fetch_expression(f"hash({', '.join(expressions)})", range(self.row_count))

    def hash_rows_stably(self, names: list[str]) -> np.ndarray:
        """Return row hashes as `hash_rows` does, but slower and stable across file formats and DuckDB versions."""
        expressions = ", ".join(
            f"coalesce(try_cast({sql_name} AS DOUBLE)::VARCHAR, lower(trim({sql_name}::VARCHAR)), '')"
            for sql_name in map(self.get_sql_name, names)
        )
        return self.fetch_expression(f"md5_number_lower(concat_ws(chr(31), {expressions}))", range(self.row_count))

    def factorize_column(self, name: str, rows: range) -> tuple[list[str], np.ndarray]:
        """Return the sorted distinct strings of the entire column, and an index into them for each of `rows`."""
        sql_name = self.get_sql_name(name)
        if self.is_wide and self.row_count <= _MAX_WIDE_TABLE_ROWS / 10:  # Strings need more memory than numbers.
            strings = self.fetch_expression_batched("coalesce(@::VARCHAR, '')", sql_name, range(self.row_count))
            distinct_values, indices = np.unique(strings, return_inverse=True)
            return distinct_values.tolist(), indices[rows.start : rows.stop]
        text = f"coalesce({sql_name}::VARCHAR, '')"
        enum_type = f"{sql_name}_text"
        if sql_name not in self._distinct_values:
            self.connection.execute(f"CREATE TYPE {enum_type} AS ENUM (SELECT DISTINCT {text} FROM cells ORDER BY 1)")
            self._distinct_values[sql_name] = self.query_row(f"SELECT enum_range(NULL::{enum_type})")[0]
        return self._distinct_values[sql_name], self.fetch_expression(f"enum_code({text}::{enum_type})", rows)
