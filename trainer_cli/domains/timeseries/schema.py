"""The columns of a table of time series, and reading such a table into a `Panel`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from trainer_cli.data.tables.column import Column, Columns, normalize_value
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.timeseries.frequency import COUNTER_HINT, DAY, WEEK, Frequency, to_months
from trainer_cli.domains.timeseries.panel import Panel, SeriesKey, normalize_key
from trainer_cli.domains.timeseries.time_columns import TimeFormat
from trainer_cli.errors import InputError

Role = Literal["past", "known", "static"]
GapPolicy = Literal["missing", "zero"]

MAX_CATEGORIES = 10_000
MAX_CELLS_PER_ROW = 100
MIN_CELL_LIMIT = 1_000_000
MAX_MAGNITUDE = 1e18  # Squares and sums of the values must be finite in float32.
_MIN_INTERVALS_FOR_CHECK = 4


class Covariate(BaseModel):
    """A column that helps to predict the target. A category's code is its index in `categories` plus 1, or else 0."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    role: Role
    categories: list[str] | None = None  # None for a numeric column.
    decimal_mark: str | None = None

    @classmethod
    def from_column(cls, column: Column, role: Role, is_category: bool) -> Self:
        """Describe `column`, with its `MAX_CATEGORIES` most frequent values if it is categorical."""
        if not is_category:
            return cls(name=column.name, role=role, decimal_mark=column.get_value_format("number"))
        texts, indices = column.read_categories()
        categories, category_indices = np.unique(texts, return_inverse=True)
        counts = np.bincount(category_indices[indices], minlength=len(categories))
        frequent_indices = np.sort(np.argsort(-counts, kind="stable")[:MAX_CATEGORIES])
        return cls(name=column.name, role=role, categories=categories[frequent_indices].tolist())

    def read_values(self, column: Column) -> np.ndarray:
        """Return the numbers or the category codes of `column`."""
        if self.categories is None:
            return read_numbers(column, self.decimal_mark)
        codes = {category: index + 1 for index, category in enumerate(self.categories)}
        categories, indices = column.read_categories()
        blank_code = np.nan if self.role == "static" else codes.get("", 0)
        category_codes = [codes.get(category, 0) if category else blank_code for category in categories]
        return np.array(category_codes, np.float32)[indices]

    def find_unknown_values(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the missing numbers or the unknown categories in a result of `read_values`."""
        return np.isnan(values) if self.categories is None else values == 0


class RowIndex(NamedTuple):
    """A table's series, and its rows in the order of series and time."""

    keys: list[SeriesKey]
    rows: np.ndarray
    series: np.ndarray
    times: np.ndarray

    @classmethod
    def from_columns(cls, columns: Columns, series_columns: Sequence[str], time_format: TimeFormat) -> "RowIndex":
        keys, series = read_series_keys(columns, series_columns)
        times = time_format.read_times(columns, series)
        rows = np.lexsort([times, series])
        return cls(keys, rows, series[rows], times[rows])

    def find_duplicates(self, positions: np.ndarray) -> np.ndarray:
        """Return the indices of the rows whose series and value in `positions` equal those of the next row."""
        return np.flatnonzero((np.diff(self.series) == 0) & (np.diff(positions) == 0))


class SeriesSchema(BaseModel):
    """How a table's columns map to series. `covariates` has the past ones, the known ones, and then the static ones."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    target: str
    decimal_mark: str | None
    series_columns: list[str]
    time_format: TimeFormat
    frequency: Frequency
    gaps: GapPolicy
    covariates: list[Covariate]

    def get_covariates(self, role: Role) -> list[Covariate]:
        return [covariate for covariate in self.covariates if covariate.role == role]

    def get_value_slice(self, role: Role) -> slice:
        """Return the columns of `Panel.values` that have the covariates with the role `past` or `known`."""
        known_start = 1 + len(self.get_covariates("past"))
        return slice(1, known_start) if role == "past" else slice(known_start, None)

    def format_series(self, key: SeriesKey) -> str:
        """Return the name of a series for a message."""
        pairs = ", ".join(f"{name}='{value}'" for name, value in zip(self.series_columns, key, strict=True))
        return f"the series {pairs}" if pairs else "the series"

    def format_position(self, panel: Panel, series: int, position: int) -> str:
        """Return the time of a position in a series, for a message."""
        times = self.frequency.to_times(panel.first_steps[[series]] + position, panel.phases[[series]])
        return self.time_format.format_time(int(times[0]))

    def format_end(self, panel: Panel) -> str:
        """Return the time of the latest target, for a message."""
        series = int(panel.end_steps.argmax())
        return self.format_position(panel, series, panel.history_lengths[series] - 1)

    def format_steps(self, steps: np.ndarray, phases: np.ndarray) -> Mapping[str, list[object]]:
        """Return the values of the time columns for `steps` of series that have these `phases`."""
        times = self.frequency.to_times(steps, phases)
        has_time_of_day = self.frequency.unit == "second" and bool(self.frequency.size % DAY or (times % DAY).any())
        return self.time_format.format_times(times, has_time_of_day)

    def read_panel(self, columns: Columns, index: RowIndex | None = None, is_future: bool = False) -> Panel:
        """Return the table's series, with unfilled gaps. Raise `InputError` for a duplicate or an irregular time.

        With `is_future`, only the known covariates are read. Static columns are optional, as is the target.
        """
        index = index or RowIndex.from_columns(columns, self.series_columns, self.time_format)
        steps, row_phases = self.frequency.to_steps(index.times)
        phases = self.frequency.select_series_phases(row_phases, index.series)
        self._check_rows(columns, index, steps, self.frequency.find_irregular_rows(row_phases, phases[index.series]))
        starts = np.flatnonzero(np.diff(index.series, prepend=-1))
        lengths = np.maximum.reduceat(steps, starts) - steps[starts] + 1
        self._check_cell_count(columns, index, steps, lengths)
        self._check_key_spellings(columns, index.keys, steps[starts], steps[starts] + lengths)
        cells = np.empty(len(steps), np.int64)
        cells[index.rows] = (lengths.cumsum() - lengths - steps[starts])[index.series] + steps
        has_row = np.zeros(lengths.sum(), bool)
        has_row[cells] = True
        varying_covariates = [covariate for covariate in self.covariates if covariate.role != "static"]
        values = np.full((len(has_row), 1 + len(varying_covariates)), np.nan, np.float32)
        if not is_future and has_column(columns, self.target):
            values[cells, 0] = read_numbers(columns[self.target], self.decimal_mark)
        has_targets = not np.isnan(values[:, 0]).all()
        for column_index, covariate in enumerate(varying_covariates, 1):
            if has_targets or covariate.role == "known":
                values[cells, column_index] = covariate.read_values(columns[covariate.name])
        panel = Panel(index.keys, steps[starts], phases, lengths, values, has_row, np.zeros((len(starts), 0)))
        return replace(panel, static_values=self._read_static_values(columns, index, starts))

    def _read_static_values(self, columns: Columns, index: RowIndex, starts: np.ndarray) -> np.ndarray:
        covariates = self.get_covariates("static")
        static_values = np.full((len(starts), len(covariates)), np.nan, np.float32)
        for column_index, covariate in enumerate(covariates):
            if not has_column(columns, covariate.name):
                continue
            column = columns[covariate.name]
            values = covariate.read_values(column)[index.rows]
            static_values[:, column_index] = np.fmax.reduceat(values, starts)
            is_different = values < static_values[index.series, column_index]
            if is_different.any():
                row = int(is_different.argmax())
                raise InputError(
                    f"{column.format_cell_location(int(index.rows[row]))}: the value differs from another value of "
                    f"{self.format_series(index.keys[index.series[row]])}, but the column is static. "
                    "Set it to `past` or `known` under the source's `columns`."
                )
        return static_values

    def _check_rows(self, columns: Columns, index: RowIndex, steps: np.ndarray, is_irregular: np.ndarray) -> None:
        column = columns[next(iter(self.time_format.fields))]
        step = self.frequency.format_step()
        check_no_duplicates(column, index, self.time_format, self.series_columns)
        is_irregular[index.find_duplicates(steps)] = True
        if is_irregular.any() and self._is_semi_monthly(index.times):
            raise InputError(
                f"{column.location} has two dates in each month, which is not a supported time step. Aggregate the "
                "rows by month, or replace the dates with a counter of half months and set the source's "
                "`season_lengths: [24]`."
            )
        if is_irregular.any():
            row = int(is_irregular.argmax())
            has_long_steps = self.frequency.unit == "month" or (
                self.frequency.unit == "second" and self.frequency.size >= 4 * WEEK
            )
            hint = f" For a fiscal calendar such as 4-4-5, {COUNTER_HINT}." if has_long_steps else ""
            raise InputError(
                f"{column.format_cell_location(int(index.rows[row]))}: "
                f"{self.time_format.format_time(int(index.times[row]))} does not fit the time step of {step} in "
                f"{self.format_series(index.keys[index.series[row]])}. Resample the rows to regular times.{hint}"
            )
        if self.frequency.unit == "month" and _has_constant_weekday(index.times):
            raise InputError(
                f"{column.location}: all dates have the same weekday, as in a 4-4-5 calendar, so a time step of {step} "
                f"cannot continue them. Write each period as a month, as in 2025-01, or {COUNTER_HINT}."
            )
        intervals = np.diff(steps)[np.diff(index.series) == 0]
        if self.gaps == "missing" and len(intervals) >= _MIN_INTERVALS_FOR_CHECK and intervals.min() > 1:
            raise InputError(
                f"{column.location}: the rows are at least {intervals.min()} steps apart, but the model's time step "
                f"is {step}. Use data of the training frequency."
            )

    def _is_semi_monthly(self, times: np.ndarray) -> bool:
        if self.frequency.unit != "second" or not 13 * DAY <= self.frequency.size <= 17 * DAY:
            return False
        months = to_months(np.unique(times))
        return bool(np.bincount(months - months[0]).max() == 2)

    def _check_key_spellings(
        self, columns: Columns, keys: list[SeriesKey], first_steps: np.ndarray, stop_steps: np.ndarray
    ) -> None:
        """Raise `InputError` if keys differ only in letter case or leading zeros, unless any such overlap in time."""
        first_indices: dict[SeriesKey, int] = {}
        matches = np.array([first_indices.setdefault(normalize_key(key), index) for index, key in enumerate(keys)])
        is_variant = matches != np.arange(len(keys))
        is_overlapping = (first_steps < stop_steps[matches]) & (first_steps[matches] < stop_steps)
        if is_variant.any() and not is_overlapping[is_variant].any():
            index = int(is_variant.argmax())
            raise InputError(
                f"{columns.profile.table.name}: {self.format_series(keys[matches[index]])} and "
                f"{self.format_series(keys[index])} differ only in letter case or leading zeros, and do not overlap "
                "in time. Spell them alike if they are one series, and otherwise rename one."
            )

    def _check_cell_count(self, columns: Columns, index: RowIndex, steps: np.ndarray, lengths: np.ndarray) -> None:
        if self.gaps == "zero":  # Each series will be extended to the latest step.
            lengths = steps.max() - steps[np.flatnonzero(np.diff(index.series, prepend=-1))] + 1
        cell_limit = max(MIN_CELL_LIMIT, MAX_CELLS_PER_ROW * len(steps))
        if lengths.sum(dtype=float) > cell_limit:
            raise InputError(
                f"{columns[next(iter(self.time_format.fields))].location}: {len(steps):,} rows span "
                f"{lengths.sum(dtype=float):,.0f} steps of {self.frequency.format_step()}, and the limit is "
                f"{cell_limit:,}. Check the times of {self.format_series(index.keys[lengths.argmax()])}, or resample "
                "the rows."
            )


def _has_constant_weekday(times: np.ndarray) -> bool:
    days = np.unique(times // DAY)
    return len(days) > _MIN_INTERVALS_FOR_CHECK and not np.ptp(days % 7)


def check_no_duplicates(column: Column, index: RowIndex, time_format: TimeFormat, series_columns: list[str]) -> None:
    """Raise `InputError` if a series has two rows with the same time. `column` is the first time column."""
    duplicates = index.find_duplicates(index.times)
    if not len(duplicates):
        return
    first_row, second_row = index.rows[duplicates[0] : duplicates[0] + 2].tolist()
    key = index.keys[index.series[duplicates[0]]]
    hint = "Aggregate such rows, or list the columns that distinguish them in the source's `series`."
    if (index.times % DAY).any() and not (time_format.is_integer or time_format.timezone):
        hint += " If the hour repeats because daylight saving time ends, set the source's `timezone` before training."
    raise InputError(
        f"{column.format_cell_location(second_row)}: the time {time_format.format_time(index.times[duplicates[0]])} "
        f"is a duplicate of data row {first_row + 1}{f', with the same {series_columns} {list(key)}' if key else ''} "
        f"({len(duplicates):,} duplicates in total). {hint}"
    )


def has_column(columns: Columns, name: str) -> bool:
    return normalize_name(name) in map(normalize_name, columns.profile.table.column_names)


def read_numbers(column: Column, decimal_mark: str | None) -> np.ndarray:
    """Return the column as float32. Raise `InputError` for a value above `MAX_MAGNITUDE`."""
    values = column.numbers(decimal_mark)
    is_too_large = np.abs(values) > MAX_MAGNITUDE
    if is_too_large.any():
        row = int(is_too_large.argmax())
        raise InputError(
            f"{column.format_cell_location(row)}: {values[row]:g} exceeds the limit of {MAX_MAGNITUDE:g}. Rescale the "
            "column, or list the value in the source's `missing_values`."
        )
    return values.astype(np.float32)


def read_series_keys(columns: Columns, names: Sequence[str]) -> tuple[list[SeriesKey], np.ndarray]:
    """Return the distinct values of the columns `names` in order of appearance, and each row's index into them."""
    series = np.zeros(len(columns.rows), np.int64)
    first_rows = series[:1]
    factorized_columns = []
    for name in names:
        texts, indices = columns[name].factorize_strings()
        values, value_indices = np.unique(
            [normalize_value(text, keep_case=True) for text in texts], return_inverse=True
        )
        codes = value_indices[indices]
        if values[0] == "":
            location = columns[name].format_cell_location(int(codes.argmin()))
            raise InputError(f"{location} is empty, but the column identifies the series. Each row needs a value.")
        _, first_rows, series = np.unique(series * len(values) + codes, return_index=True, return_inverse=True)
        factorized_columns.append((values, codes))
    order = first_rows.argsort()
    key_columns = [values[codes[first_rows[order]]].tolist() for values, codes in factorized_columns]
    return list(zip(*key_columns, strict=True)) or [()], order.argsort()[series]
