"""Reading a table's time columns as int64 times, and writing times in the same columns."""

import re
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from trainer_cli.data.tables.cell_parsing import parse_date
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.tables.value_formats import DATE_SERIAL_RANGE
from trainer_cli.domains.timeseries.frequency import (
    COUNTER_HINT,
    DAY,
    HOUR,
    get_days_of_month,
    get_month_starts,
    to_months,
)
from trainer_cli.domains.timeseries.periods import parse_period_label, to_iso_weeks, to_week_starts
from trainer_cli.domains.timeseries.time_fields import UNIX_TICKS_PER_SECOND, TimeField, infer_date_order, is_in_range
from trainer_cli.domains.timeseries.timezones import (
    compute_local_time_offsets,
    compute_zone_offsets,
    count_schedule_slots,
    find_second_occurrences,
)
from trainer_cli.errors import InputError

_FIELD_RANGES = {
    "year": (1, 9999),
    "quarter": (1, 4),
    "month": (1, 12),
    "week": (1, 53),
    "day": (1, 31),
    "hour": (0, 24),
    "hour_ending": (1, 24),
    "minute": (0, 59),
    "year_week": (1_01, 9999_53),
    "integer": (-(2**53), 2**53),
    "unix_seconds": (0, 10**11),
    "unix_milliseconds": (0, 10**14),
}
_DATE_FIELDS = ("date", "month_label", "week_label")
_OFFSET_SAMPLE_ROWS = 500
_SERIAL_OF_1970 = 25_569
_DECIMAL_YEAR_TOLERANCE = 0.07  # In months. It accepts years that are rounded to two decimals.
_EXPECTED_WEEK = "an ISO 8601 week of that year. Write other weeks as dates"
_EXPECTED_TIME_FORMAT = (
    "in a supported time format, such as 2025-01-31, 2025-01, 2025-Q1, 2025-W05 or 2025. Write fiscal periods in one "
    f"of those formats, or {COUNTER_HINT}"
)


class TimeFormat(BaseModel):
    """How a table stores times.

    Attributes:
        fields: The meaning of each time column, by name.
        date_order: The order of day and month in training, which resolves an ambiguous file.
        timezone: The zone of times that have no UTC offset. With it, times are in UTC.
        utc_offset: If the cells' offsets are applied, so that times are in UTC: the latest offset, in seconds.
        has_local_schedule: Whether times are instead converted to `timezone`, because they follow opening hours.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    fields: dict[str, TimeField]
    date_order: str | None = None
    timezone: str | None = None
    utc_offset: int | None = None
    has_local_schedule: bool = False

    @classmethod
    def from_columns(cls, columns: Columns, fields: dict[str, TimeField], timezone: str | None) -> Self:
        """Infer the date order and UTC offset of the time columns `fields`."""
        name, first_field = next(iter(fields.items()))
        if first_field in UNIX_TICKS_PER_SECOND:
            return cls(fields=fields, timezone=timezone)._detect_local_schedule(columns)
        first_column = columns[name]
        is_date = first_field == "date" and columns.profile.is_date(name)
        time_format = cls(fields=fields, date_order=infer_date_order(columns, name) if is_date else None)
        has_offsets = is_date and not np.isnan(first_column.read_utc_offsets(_OFFSET_SAMPLE_ROWS)).all()
        if time_format.is_integer or not (has_offsets or timezone):
            return time_format
        local_times = time_format._read_local_times(columns)
        # Steps of several hours, days or months usually follow the local clock through daylight saving time.
        if np.gcd.reduce(local_times - local_times[0]) > HOUR:
            return time_format
        utc_offset = None
        if has_offsets:
            offsets = _read_offsets(first_column)
            if not timezone and count_schedule_slots(local_times) < count_schedule_slots(local_times - offsets):
                return time_format
            utc_offset = int(offsets[local_times.argmax()])
        time_format = time_format.model_copy(update={"timezone": timezone, "utc_offset": utc_offset})
        return time_format._detect_local_schedule(columns)

    def _detect_local_schedule(self, columns: Columns) -> Self:
        if self.timezone is None:
            return self
        local_format = self.model_copy(update={"has_local_schedule": True})
        local_times = local_format.read_times(columns, np.zeros(len(columns.rows), np.int64))
        return local_format if np.isfinite(count_schedule_slots(local_times)) else self

    @property
    def is_integer(self) -> bool:
        """Whether times are the values of an integer column, and not seconds."""
        return "integer" in self.fields.values()

    @property
    def is_unix_time(self) -> bool:
        """Whether the cells are Unix times, which are in UTC regardless of `timezone`."""
        return not UNIX_TICKS_PER_SECOND.keys().isdisjoint(self.fields.values())

    def read_times(self, columns: Columns, series: np.ndarray) -> np.ndarray:
        """Return each row's time. Raise `InputError` for a missing or invalid one. `series` has each row's series."""
        times = self._read_local_times(columns)
        column = columns[next(iter(self.fields))]
        if self.utc_offset is not None:
            times = times - _read_offsets(column)
        elif self.timezone and not self.is_unix_time:
            times = _convert_to_utc(times, series, self.timezone, column)
        if self.timezone and self.has_local_schedule:
            return times + compute_zone_offsets(times, self.timezone)
        return times

    def _read_local_times(self, columns: Columns) -> np.ndarray:
        times = np.zeros(len(columns.rows), np.int64)
        for name, field in self.fields.items():
            column = columns[name]
            values = self._read_field(column, field)
            if field in (*_DATE_FIELDS, "time_of_day"):
                times += np.round(values * DAY).astype(np.int64)
            elif field in UNIX_TICKS_PER_SECOND:
                times = values.astype(np.int64) // UNIX_TICKS_PER_SECOND[field]
            elif field in ("week", "year_week"):
                numbers = values.astype(np.int64)
                years, weeks = (to_months(times) // 12 + 1970, numbers) if field == "week" else np.divmod(numbers, 100)
                times = to_week_starts(years, weeks)
                _check_cells(column, to_iso_weeks(times)[0] != years, _EXPECTED_WEEK)
            elif field == "hour_ending":
                times += (values.astype(np.int64) - 1) * HOUR
            elif field in ("year", "quarter", "month", "year_month", "decimal_year"):
                times = get_month_starts(to_months(times) + _count_months(column, field, values))
            elif field == "day":
                dates = times + (values.astype(np.int64) - 1) * DAY
                _check_cells(column, to_months(dates) != to_months(times), "a day of that month")
                times = dates
            else:
                times += values.astype(np.int64) * {"integer": 1, "hour": HOUR, "minute": 60}[field]
        return times

    def _read_field(self, column: Column, field: TimeField) -> np.ndarray:
        if field in ("date", "time_of_day"):
            values = _read_dates(column, self.date_order)
        elif field in ("month_label", "week_label"):
            values = _read_period_labels(column, field, self.date_order)
        elif field in ("month", "quarter"):
            texts, indices = column.read_categories()
            values = np.array([_parse_month_or_quarter(text) for text in texts])[indices]
        else:
            values = column.numbers(".")
        _check_cells(column, np.isnan(values), "a time. Each row needs one")
        if field in _FIELD_RANGES:
            low, high = _FIELD_RANGES[field]
            expected = "an integer" if field == "integer" else f"an integer from {low} to {high}"
            if field in ("hour", "hour_ending") and values.max(initial=0) == 25:
                expected += ". If a day has 25 hours because daylight saving time ends, use timestamps with UTC offsets"
            _check_cells(column, (values % 1 != 0) | (values < low) | (values > high), expected)
        return values

    def compute_utc_offsets(self, times: np.ndarray) -> np.ndarray:
        """Return the seconds to add to each of `times` to get the local time."""
        if self.timezone is None or self.has_local_schedule:
            return np.full(len(times), 0 if self.has_local_schedule else self.utc_offset or 0)
        return compute_zone_offsets(times, self.timezone)

    def format_times(self, times: np.ndarray, has_time_of_day: bool) -> dict[str, list[Any]]:
        """Return the values of each time column. A date is written in ISO 8601."""
        offsets = self.compute_utc_offsets(times)
        if self.timezone and self.has_local_schedule:
            offsets = compute_local_time_offsets(times, self.timezone)
            times = times - offsets
        local_times = times if self.is_unix_time else times + offsets
        columns = {name: _format_field(field, local_times) for name, field in self.fields.items()}
        if "week" in self.fields.values():  # The first and last week of a year may start or end in another year.
            return dict(zip(self.fields, (values.tolist() for values in to_iso_weeks(local_times)), strict=True))
        if list(self.fields.values()) == ["date"] and has_time_of_day:
            texts = np.datetime_as_string(local_times.astype("datetime64[s]")).tolist()
            suffixes = [""] * len(times) if self.utc_offset is None else map(_format_offset, offsets.tolist())
            timestamps = [text.replace("T", " ") + suffix for text, suffix in zip(texts, suffixes, strict=True)]
            return dict.fromkeys(self.fields, timestamps)
        return columns

    def format_time(self, time: int) -> str:
        """Return one time for a message."""
        has_time_of_day = bool(time % DAY or self.timezone or self.utc_offset is not None)
        columns = self.format_times(np.array([time]), has_time_of_day)
        separators = {"time_of_day": " ", "hour": " hour ", "hour_ending": " hour ", "minute": " minute "}
        parts = (f"{separators.get(field, '-')}{columns[name][0]}" for name, field in self.fields.items())
        return "".join(parts).removeprefix("-")


def _read_dates(column: Column, date_order: str | None) -> np.ndarray:
    """Return the days since 1970 of dates, or of a spreadsheet's serial numbers."""
    try:
        return column.read_dates(date_order)
    except InputError:
        texts, _ = column.factorize_strings()
        is_serial = all(re.fullmatch(r"\s*(\d{5}([.,]\d+)?)?\s*", text) for text in texts)
        if is_serial and is_in_range(column.numbers(), *DATE_SERIAL_RANGE):
            return column.numbers() - _SERIAL_OF_1970
        if all(parse_date(text) == (None, None) for text in texts):
            _check_cells(column, np.ones(len(column.read_strings()), bool), _EXPECTED_TIME_FORMAT)
        raise


def _read_period_labels(column: Column, field: TimeField, date_order: str | None) -> np.ndarray:
    """Return the days since 1970 at which the labelled periods start. The column may have dates instead."""
    texts, indices = column.factorize_strings()
    labels = list(map(parse_period_label, texts))
    if not any(labels):
        return _read_dates(column, date_order)
    years, numbers, has_week_marker = np.array([label[:3] if label else (1970, 0, 0) for label in labels]).T
    if field == "week_label":
        times = to_week_starts(years, numbers)
        _check_cells(column, (to_iso_weeks(times)[0] != years)[indices], _EXPECTED_WEEK)
    else:
        times = get_month_starts((years - 1970) * 12 + numbers - 1)
        _check_cells(column, ((numbers < 1) | (numbers > 12) | (has_week_marker > 0))[indices], "a month and a year")
    return times[indices] / DAY


def _count_months(column: Column, field: TimeField, values: np.ndarray) -> np.ndarray:
    """Return the number of months that `field` adds to January 1970, or to the start of a year."""
    if field == "decimal_year":
        months = (values - 1970) * 12
        is_invalid = (np.abs(months - months.round()) > _DECIMAL_YEAR_TOLERANCE) | (values < 1) | (values > 9999)
        _check_cells(column, is_invalid, "a date, an integer, or a year with a fraction for the month")
        return months.round().astype(np.int64)
    if field == "year_month":
        years, months = np.divmod(values, 100)
        is_invalid = (values % 1 != 0) | (months < 1) | (months > 12) | (years < 1) | (years > 9999)
        _check_cells(column, is_invalid, "a year and a month, as in 202401")
        return ((years - 1970) * 12 + months - 1).astype(np.int64)
    return ((values - 1970) * 12 if field == "year" else (values - 1) * (3 if field == "quarter" else 1)).astype(
        np.int64
    )


def _parse_month_or_quarter(text: str) -> float:
    if match := re.fullmatch(r"q?(\d{1,9})", text):
        return float(match[1])
    days, _ = parse_date(f"{text} 1970") if text.isalpha() else (None, None)
    return np.nan if days is None else float(to_months(np.array(int(days) * DAY)) + 1)


def _format_field(field: TimeField, times: np.ndarray) -> list[Any]:
    if field == "integer":
        return times.tolist()
    if field in UNIX_TICKS_PER_SECOND:
        return (times * UNIX_TICKS_PER_SECOND[field]).tolist()
    if field in _DATE_FIELDS:
        return np.datetime_as_string(times.astype("datetime64[s]"), "D").tolist()
    if field == "time_of_day":
        return [text.partition("T")[2] for text in np.datetime_as_string(times.astype("datetime64[s]")).tolist()]
    years, months = np.divmod(to_months(times) + 1970 * 12, 12)
    iso_years, weeks = to_iso_weeks(times)
    values = {
        "year": years,
        "quarter": months // 3 + 1,
        "month": months + 1,
        "year_month": years * 100 + months + 1,
        "week": weeks,
        "year_week": iso_years * 100 + weeks,
        "decimal_year": (years + months / 12).round(6),
        "day": get_days_of_month(times) + 1,
        "hour": times // HOUR % 24,
        "hour_ending": times // HOUR % 24 + 1,
        "minute": times // 60 % 60,
    }
    return values[field].tolist()


def _check_cells(column: Column, is_invalid: np.ndarray, expected: str) -> None:
    if is_invalid.any():
        row = int(is_invalid.argmax())
        raise InputError(f"{column.format_cell_location(row)}: '{column.read_strings()[row]}' is not {expected}.")


def _read_offsets(column: Column) -> np.ndarray:
    hours = column.read_utc_offsets()
    _check_cells(column, np.isnan(hours), "a time with a UTC offset, as the model's other times are")
    return np.round(hours * HOUR).astype(np.int64)


def _format_offset(seconds: int) -> str:
    return f"{'-' if seconds < 0 else '+'}{abs(seconds) // HOUR:02}:{abs(seconds) // 60 % 60:02}"


def _convert_to_utc(local_times: np.ndarray, series: np.ndarray, timezone: str, column: Column) -> np.ndarray:
    """Apply the offsets of `timezone`. Raise `InputError` for a time or a cell's offset that the zone does not have."""
    first_offsets, second_offsets = (compute_local_time_offsets(local_times, timezone, fold) for fold in (0, 1))
    _check_cells(column, first_offsets < second_offsets, f"a time that exists in the source's `timezone: {timezone}`")
    is_second = find_second_occurrences(local_times, series, first_offsets > second_offsets)
    cell_offsets = np.round(column.read_utc_offsets() * HOUR)
    has_offset = ~np.isnan(cell_offsets)
    _check_cells(
        column,
        has_offset & (cell_offsets != first_offsets) & (cell_offsets != second_offsets),
        f"in the source's `timezone: {timezone}`. Write local times with no UTC offset, as in the training data",
    )
    is_second = np.where(has_offset, cell_offsets == second_offsets, is_second)
    return local_times - np.where(is_second, second_offsets, first_offsets)
