"""A range of rows of one table column, as an encoder reads it."""

import re
import unicodedata

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.data.tables.value_formats import MISSING_MARKERS, build_utc_offset_sql
from trainer_cli.utils.digests import hash_strings

# "NA" can be North America, and "none" a survey response.
BLANK_CATEGORIES = tuple(marker for marker in MISSING_MARKERS if marker not in ("na", "none", "-"))
NUMBER_PATTERN = re.compile(r"[-+]?\d+([.,]\d+)?")


class Column:
    """The `rows` of one column. Parsed values are cached, since both fitting and transforming read them."""

    def __init__(self, profile: TableProfile, name: str, rows: range) -> None:
        self.name = name
        self.rows = rows
        self.table_name = profile.table.name
        self.location = f"{self.table_name}, column '{name}'"
        self.is_first_chunk = rows.start == 0  # A large file is read in chunks, and warnings are logged only once.
        self.fitted_encoder: Encoder | None = None  # The encoder that was fitted on this object, if any.
        self.has_declared_missing_values = profile.missing_values.is_declared(name)
        self._profile = profile
        self._parsed_values: dict[str, np.ndarray] = {}
        self._categories: tuple[list[str], np.ndarray] | None = None

    def select_last_rows(self, row_count: int) -> "Column":
        return Column(self._profile, self.name, self.rows[len(self.rows) - row_count :])

    def read_strings(self) -> np.ndarray:
        """Return each cell's unparsed text, with "" for a null."""
        return self._profile.table.read_strings(self.name, self.rows)

    def numbers(self, training_format: str | None = None) -> np.ndarray:
        """Return each cell as a float, with NaN for a missing one. Raise InputError for any other text.

        `training_format` is the decimal mark to assume if the column is ambiguous.
        """
        return self._parse_values("number", training_format)

    def read_dates(self, training_format: str | None = None) -> np.ndarray:
        """Return each cell as days since 1970, with NaN for a missing one. Raise InputError for any other text.

        `training_format` is the order of day and month to assume if the column is ambiguous.
        """
        return self._parse_values("date", training_format)

    def read_utc_offsets(self, max_rows: int | None = None) -> np.ndarray:
        """Return each cell's offset from UTC in hours, or NaN if it has none."""
        table = self._profile.table
        offset_sql = build_utc_offset_sql(f"{table.get_sql_name(self.name)}::VARCHAR")
        return table.fetch_expression(f"coalesce({offset_sql}, 'nan')::DOUBLE", self.rows[:max_rows])

    def read_categories(self) -> tuple[list[str], np.ndarray]:
        """Return a list of values, normalized for case and spacing, and each row's index into that list."""
        if self._categories is None:
            values, value_indices = self.factorize_strings()
            self._categories = [normalize_category(value) for value in values], value_indices
        return self._categories

    def compute_digests(self, column_type: str) -> np.ndarray:
        """Return a uint64 for each cell that depends on its value and not on its formatting."""
        if column_type in ("number", "date"):
            values = np.empty(len(self.rows), np.float32)
            self._parse_values(column_type, None).clip(-1e38, 1e38, out=values)
            values[np.isnan(values)] = -1e30
            values += 0  # This turns -0.0 into 0.0.
            return values.view(np.uint32).astype(np.uint64)
        categories, category_indices = self.read_categories()
        return hash_strings(categories)[category_indices]

    def get_presence_mask(self, column_type: str) -> np.ndarray:
        """Return a mask of the cells that are not missing when read as `column_type`."""
        if column_type in ("number", "date"):
            return ~np.isnan(self._parse_values(column_type, None))
        categories, category_indices = self.read_categories()
        return np.array([bool(category) for category in categories])[category_indices]

    def get_value_format(self, value_type: str, training_format: str | None = None) -> str | None:
        """Return the column's decimal mark or date order, or None if both formats parse to the same values."""
        return self._profile.get_value_format(self.name, value_type, training_format)

    def get_unit(self) -> str:
        """Return the column's percent or currency sign or its format of durations, or "" if it has none."""
        return self._profile.get_unit(self.name)

    def format_cell_location(self, row: int) -> str:
        """Return the location of the cell in the table's row `row`, for an error message."""
        return self._profile.table.format_cell_location(row, self.name)

    def factorize_strings(self) -> tuple[list[str], np.ndarray]:
        """Return a list of unparsed texts, and each row's index into that list."""
        return self._profile.table.factorize_column(self.name, self.rows)

    def _parse_values(self, value_type: str, training_format: str | None) -> np.ndarray:
        if value_type not in self._parsed_values:
            values = self._profile.parse_values(self.name, value_type, training_format, self.rows)
            self._parsed_values[value_type] = values
        return self._parsed_values[value_type]


class Columns(dict[str, Column]):
    """The `rows` of a table, by column name. Each `Column` is created on first access."""

    def __init__(self, profile: TableProfile, rows: range) -> None:
        self.profile = profile
        self.rows = rows

    def __missing__(self, name: str) -> Column:
        return self.setdefault(name, Column(self.profile, name, self.rows))


def normalize_value(text: str, keep_case: bool = False) -> str:
    """Return the canonical form of `text`, which is invariant to spreadsheet rewrites (1.0 to 1, 1.5 to 1,5)."""
    text = unicodedata.normalize("NFC", text).strip() if keep_case else normalize_name(text)
    return re.sub(r"\.0+$", "", text.replace(",", ".")) if NUMBER_PATTERN.fullmatch(text) else text


def normalize_category(text: str) -> str:
    """Return the canonical form of a category, which is "" for a marker of a missing value."""
    normalized_text = normalize_value(text)
    return "" if normalized_text in BLANK_CATEGORIES else normalized_text
