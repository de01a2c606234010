"""The source option `missing_values`: cells that are read as empty."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainer_cli.config.yaml_io import dump_yaml
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.options import MissingValuesOption
from trainer_cli.data.tables.raw_table import RawTable


class MissingValues:
    """The markers of missing values, for all columns or by column name.

    A cell matches a marker if they are equal as floats, or as strings ignoring case and surrounding spaces.
    """

    def __init__(self, option: MissingValuesOption | None = None) -> None:
        markers_by_name = option if isinstance(option, dict) else {}
        self.has_markers = bool(option)
        self.column_names = list(markers_by_name)
        self._shared_markers = option if isinstance(option, list) else []
        self._column_markers = {normalize_name(name): markers for name, markers in markers_by_name.items()}

    def is_declared(self, name: str) -> bool:
        """Return whether `missing_values` has an entry for the column `name`, which disables sentinel detection."""
        return normalize_name(name) in self._column_markers

    def get_texts(self, name: str) -> list[str]:
        """Return the markers of the column `name` as lower-case strings."""
        markers = self._column_markers.get(normalize_name(name), self._shared_markers)
        return [str(marker).strip(" ").lower() for marker in markers]

    def get_numbers(self, name: str) -> list[float]:
        """Return the markers of the column `name` that parse as floats."""
        return _parse_floats(self.get_texts(name))

    def matches_any(self, name: str, values: list[Any]) -> bool:
        """Return whether any of the column's `values` matches a marker."""
        markers = self.get_texts(name)
        if not markers:
            return False
        texts = {str(value).strip(" ").lower() for value in values}
        return not texts.isdisjoint(markers) or not set(_parse_floats(texts)).isdisjoint(self.get_numbers(name))

    def clear_cells(self, table: RawTable) -> None:
        """Set the matching cells of `table` to NULL."""
        for name in filter(self.get_texts, table.column_names):
            cell = table.get_sql_name(name)
            table.connection.execute(
                f"UPDATE cells SET {cell} = NULL WHERE list_contains(?, lower(trim({cell}::VARCHAR)))"
                f" OR list_contains(?::DOUBLE[], TRY_CAST({cell} AS DOUBLE))",
                [self.get_texts(name), self.get_numbers(name)],
            )


def format_missing_values_option(name: str, markers: list[Any]) -> str:
    """Return the config line that declares `markers` as the missing values of the column `name`."""
    return f"`missing_values: {dump_yaml({name: markers}, inline=True)}`"


def _parse_floats(texts: Iterable[str]) -> list[float]:
    floats = []
    for text in texts:
        with suppress(ValueError):
            floats.append(float(text))
    return floats
