"""Inferring what each of a table's time columns stores."""

from typing import Literal

import numpy as np

from trainer_cli.data.tables.cell_parsing import parse_date
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.tables.column_names import split_name_into_words
from trainer_cli.data.tables.value_formats import DATE_SERIAL_RANGE, VALUE_FORMATS
from trainer_cli.domains.timeseries.frequency import DAY, get_days_of_month, to_months
from trainer_cli.domains.timeseries.periods import has_fiscal_years, may_have_days, parse_period_label
from trainer_cli.errors import InputError

TimeType = Literal["date", "integer", "unix_seconds", "unix_milliseconds", "month_label", "week_label"]
TimeField = Literal[
    TimeType,
    "year_month",
    "year_week",
    "decimal_year",
    "year",
    "quarter",
    "month",
    "week",
    "day",
    "hour",
    "hour_ending",
    "minute",
    "time_of_day",
]
UNIX_TICKS_PER_SECOND: dict[TimeField, int] = {"unix_seconds": 1, "unix_milliseconds": 1000}
WEEK_WORDS = {"week", "wk", "kw", "woche", "kalenderwoche", "calweek", "yearweek", "semaine", "semana"}

_CALENDAR_FIELDS: tuple[TimeField, ...] = ("year", "month", "day", "hour", "minute")
_DATE_SUFFIXES = ("date", "datum", "fecha", "datetime", "timestamp", "day", "month", "monat", "period", "periode")
_COUNTER_WORDS = {"step", "idx", "index", "iteration", "counter", "id", "no", "number"}
_UNIX_SECONDS_RANGE = (3e8, 4e9)  # The years 1979 to 2096.
_MIN_WEEK_NUMBER_FRACTION = 0.25  # If fewer periods have a number above 12, those are invalid months.
_MAX_MONTHLY_DATE_COUNT = 3600


def infer_time_fields(columns: Columns, names: list[str], time_type: TimeType | None = None) -> dict[str, TimeField]:
    """Return the meaning of each of the time columns `names`. `time_type` is the configured one of the first."""
    if len(names) == 1:
        return {names[0]: time_type or _infer_single_field(columns, names[0])}
    if time_type not in (None, "date"):
        raise InputError(f"The source's `time_type: {time_type}` requires one time column; got {names}.")
    is_date = time_type == "date" or is_date_column(columns, names[0])
    words = split_name_into_words(names[1])
    fields: list[TimeField]
    if len(names) == 2 and is_date:
        fields = ["date", "time_of_day" if columns.profile.is_date(names[1]) else "hour"]
    elif len(names) == 2 and {"quarter", "qtr", "q"}.intersection(words):
        fields = ["year", "quarter"]
    elif len(names) == 2 and WEEK_WORDS.intersection(words):
        fields = ["year", "week"]
    elif is_date or len(names) > len(_CALENDAR_FIELDS) or WEEK_WORDS.intersection(words):
        raise InputError(
            f"The time columns {names} must be a date and a time of day, a year and a quarter or week, or the first of "
            "year, month, day, hour and minute in that order. Otherwise, combine them into one column of dates."
        )
    else:
        fields = list(_CALENDAR_FIELDS[: len(names)])
    if fields[-1] == "hour" and (hours := columns[names[-1]].numbers()).min() >= 1 and hours.max() == 24:
        fields[-1] = "hour_ending"
    return dict(zip(names, fields, strict=True))


def is_date_column(columns: Columns, name: str) -> bool:
    """Return whether the column has dates, or has a date's name and a spreadsheet's serial numbers."""
    if columns.profile.is_date(name):
        return True
    words = split_name_into_words(name)
    has_date_name = any(word.endswith(_DATE_SUFFIXES) or word in ("ds", *WEEK_WORDS) for word in words[-1:] + words[:1])
    return (
        has_date_name
        and not _COUNTER_WORDS.intersection(words)
        and columns.profile.is_numeric(name)
        and is_in_range(columns[name].numbers(), *DATE_SERIAL_RANGE)
    )


def starts_with_period_label(columns: Columns, name: str) -> bool:
    """Return whether the column's first cell is a label such as `01/2024`."""
    return parse_period_label(columns.profile.table.read_strings(name, columns.rows[:1])[0]) is not None


def is_in_range(values: np.ndarray, low: float, high: float) -> bool:
    """Return whether there are `values` other than NaN, and all of those are from `low` to `high`."""
    return bool((values >= low).any() and not ((values < low) | (values > high)).any())


def infer_unix_field(values: np.ndarray) -> TimeField | None:
    """Return the unit in which `values` other than NaN are Unix times of whole seconds, if there is one."""
    for unix_field, tick_count in UNIX_TICKS_PER_SECOND.items():
        if is_in_range(values / tick_count, *_UNIX_SECONDS_RANGE) and not (values % tick_count > 0).any():
            return unix_field
    return None


def _infer_single_field(columns: Columns, name: str) -> TimeField:
    column = columns[name]
    if starts_with_period_label(columns, name) and (field := _infer_label_field(column)):
        return field
    if is_date_column(columns, name) or not columns.profile.is_numeric(name):
        return "date"
    values = np.unique(column.numbers())
    values = values[~np.isnan(values)]
    if not _COUNTER_WORDS.intersection(split_name_into_words(name)):
        if is_in_range(values, *DATE_SERIAL_RANGE):
            raise InputError(
                f"{column.location}: {values[0]:g} is either a spreadsheet's serial date or a step counter. "
                "Set the source's `time_type` to date or integer."
            )
        if unix_field := infer_unix_field(values):
            return unix_field
    if (values % 1).any():
        return "decimal_year"
    # A counter in this range would not skip the numbers between one year's last period and the next year's first.
    if not (is_in_range(values, 1900_01, 2100_12) and is_in_range(values % 100, 1, 53)):
        return "integer"
    return "year_week" if _has_week_numbers(name, values % 100) else "year_month"


def _infer_label_field(column: Column) -> TimeField | None:
    """Return the type of the column's labels, or None if it has decimal years such as 2024.25 and 2024.5."""
    strings, indices = column.factorize_strings()
    first_rows = np.sort(np.unique(indices, return_index=True)[1])
    labels = list(filter(None, (parse_period_label(strings[index]) for index in indices[first_rows])))
    period_numbers = np.array([label.number for label in labels])
    first_string = strings[indices[0]].strip()
    if has_fiscal_years(labels):
        raise InputError(f"{column.location}: '{first_string}' is a fiscal year. Write it as one year, as in 2024.")
    if may_have_days(labels):
        raise InputError(
            f"{column.location}: '{first_string}' may be a day with no year. Write the year with four digits, or if "
            "the number is the year, set the source's `time_type` to month_label."
        )
    if first_string[4:5] == "." and (
        period_numbers.min() == 0 or period_numbers.max() > 53 or not (period_numbers % 25).any()
    ):
        return None
    return (
        "week_label" if labels[0].has_week_marker or _has_week_numbers(column.name, period_numbers) else "month_label"
    )


def _has_week_numbers(name: str, period_numbers: np.ndarray) -> bool:
    has_week_name = bool(WEEK_WORDS.intersection(split_name_into_words(name)))
    return has_week_name or bool(np.mean(period_numbers > 12) >= _MIN_WEEK_NUMBER_FRACTION)


def infer_date_order(columns: Columns, name: str) -> str | None:
    """Return the order of day and month in the column, or None if both give the same dates.

    Dates such as 1/1/2024, 2/1/2024 and 1/1/2025 are months, since the other order has only days of January.
    """
    monthly_order = None
    if columns.profile.count_distinct_in_sample(name) <= _MAX_MONTHLY_DATE_COUNT:
        texts, _ = columns[name].factorize_strings()
        days = np.array(list(map(parse_date, texts[:_MAX_MONTHLY_DATE_COUNT])), float)
        times = days[~np.isnan(days).any(1)].astype(np.int64) * DAY
        for order, order_times in zip(VALUE_FORMATS["date"], times.T, strict=True):
            if len(np.unique(to_months(order_times) // 12)) > 1 and not np.ptp(get_days_of_month(order_times)):
                monthly_order = order
    return columns[name].get_value_format("date", monthly_order)
