"""Finding a table's time columns, series columns and covariate roles, for `trainer init`."""

import itertools
import re
from contextlib import suppress

import numpy as np

from trainer_cli.data.tables.cell_parsing import parse_date
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.column_names import is_id_name, split_name_into_words
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.timeseries.frequency import DAY
from trainer_cli.domains.timeseries.panel import Panel
from trainer_cli.domains.timeseries.periods import parse_period_label
from trainer_cli.domains.timeseries.schema import RowIndex
from trainer_cli.domains.timeseries.time_columns import TimeFormat
from trainer_cli.domains.timeseries.time_fields import (
    WEEK_WORDS,
    TimeField,
    infer_date_order,
    infer_unix_field,
    is_date_column,
    is_in_range,
    starts_with_period_label,
)
from trainer_cli.errors import InputError, format_truncated_list

_CALENDAR_NAMES = (
    ("year", "yr"),
    ("month", "mon", "quarter", "qtr"),
    ("day", "day of month", "date of month", "dom"),
    ("hour", "hr"),
    ("minute",),
)
_WEEK_NAMES = {*WEEK_WORDS, "week of year", "week no", "week number", "iso week", "calendar week"}
_DERIVED_NAMES = {"date", "weekday", "day of week", "dayofweek", "dow", "wday", "day of year", *_WEEK_NAMES}
_TIME_NAMES = {
    *("date", "time", "timestamp", "datetime", "ds", "t", "period", "step", "time idx", "month", "day"),
    *("datum", "periode", "monat", "year month", *WEEK_WORDS),
}
_UNIX_TIME_WORDS = {"time", "timestamp", "date", "datetime", "ts", "dt", "at", "unix", "epoch", "utc"}
_MAX_KEY_CANDIDATES = 8
_MAX_KEY_COLUMNS = 3
_SAMPLE_ROWS = 100_000
_MIN_UNIQUE_FRACTION = 0.95  # The remaining duplicates are reported, and not resolved by adding a covariate to the key.
_MIN_FUTURE_FRACTION = 0.9
_MIN_SMALL_COUNT_FRACTION = 0.1
_MAX_EXCEPTION_FRACTION = 0.05  # Of returns among the targets, and of zeros relative to sales of one unit.
_MIN_PERIOD_COLUMNS = 6
_PERIOD_NAME = re.compile(
    r"(19|20)\d\d(\d\d)?|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*|([kc]?w|wk|week) ?\d\d?", re.IGNORECASE
)
# One zone for each common rule of daylight saving time. Zones with the same rule give the same local times.
_TIMEZONES = ("Europe/Berlin", "Europe/London", "Europe/Athens", "America/New_York", "Australia/Sydney")


def _normalize_words(name: str) -> str:
    return " ".join(split_name_into_words(name))


def find_time_columns(columns: Columns, names: list[str]) -> list[str]:
    """Return the columns among `names` that form the time. Raise `InputError` if that is unclear."""
    names_by_words = {_normalize_words(name): name for name in names}
    date_names = [name for name in names if columns.profile.is_date(name)]
    time_of_day_names = [name for name in date_names if is_in_range(_read_days(columns, name), -1, 1)]
    date_names = [name for name in date_names if name not in time_of_day_names]
    date_names = date_names or [name for name in names if _has_serials_or_labels(columns, name)]
    if len(date_names) > 1:
        date_names = [name for name in date_names if _normalize_words(name) in _TIME_NAMES] or date_names
    if len(date_names) == 1:
        time_of_day_names += [names_by_words[words] for words in _CALENDAR_NAMES[3] if words in names_by_words]
        has_time_of_day = (np.nan_to_num(_read_days(columns, date_names[0])) % 1).any()
        return date_names + ([] if has_time_of_day else time_of_day_names[:1])
    if not date_names:
        matches = (
            next((names_by_words[words] for words in synonyms if words in names_by_words), "")
            for synonyms in _CALENDAR_NAMES
        )
        calendar_names = list(itertools.takewhile(bool, matches))
        week_names = [name for words, name in names_by_words.items() if words in _WEEK_NAMES]
        if len(calendar_names) in (1, 2) and week_names:  # Beside a month, a week below 7 counts within that month.
            is_week_of_year = len(calendar_names) == 1 or np.nanmax(columns[week_names[0]].numbers()) > 6
            calendar_names = [calendar_names[0], week_names[0]] if is_week_of_year else calendar_names
        counter_names = [name for words, name in names_by_words.items() if words in _TIME_NAMES]
        if calendar_names or len(counter_names) == 1:
            return calendar_names or counter_names
        date_names = [name for name in names if _has_unix_times(columns, name)]
        if len(date_names) == 1:
            return date_names
    raise InputError(
        f"Specify the time column with --time. The candidates are {format_truncated_list(date_names or names, 40)}."
    )


def _read_days(columns: Columns, name: str) -> np.ndarray:
    """Return the column's dates or serial numbers in days, or no values if it has labels of periods."""
    if starts_with_period_label(columns, name):
        return np.zeros(0)
    is_date = columns.profile.is_date(name)
    return columns[name].read_dates(infer_date_order(columns, name)) if is_date else columns[name].numbers()


def _has_serials_or_labels(columns: Columns, name: str) -> bool:
    """Return whether the column has serial dates or labels of periods. A label such as 01.2024 is also a number."""
    words = _normalize_words(name)
    may_have_labels = words in _TIME_NAMES or words in _WEEK_NAMES or not columns.profile.is_numeric(name)
    return is_date_column(columns, name) or (may_have_labels and starts_with_period_label(columns, name))


def _has_unix_times(columns: Columns, name: str) -> bool:
    """Return whether the column has Unix times, and a name such as `open_time` or `created_at`."""
    if _UNIX_TIME_WORDS.isdisjoint(split_name_into_words(name)) or not columns.profile.is_numeric(name):
        return False
    return infer_unix_field(columns[name].numbers()) is not None


def find_series_columns(columns: Columns, names: list[str], time_fields: dict[str, TimeField]) -> list[str]:
    """Return the columns among `names` that make the times unique with the fewest series."""
    times = TimeFormat.from_columns(columns, time_fields, None).read_times(columns, np.zeros(len(columns.rows), int))
    rows = np.argsort(times, kind="stable")[-_SAMPLE_ROWS:]
    time_ranks = np.unique(times[rows], return_inverse=True)[1]
    identifier_names = [name for name in names if is_id_name(name) or not columns.profile.is_numeric(name)]
    number_names = [
        name for name in names if name not in identifier_names and not columns.profile.has_unsupported_units(name)
    ]
    integer_names = [name for name in number_names if not np.any(columns[name].numbers() % 1)]
    codes: dict[str, np.ndarray] = {}
    for name in [*identifier_names, *integer_names]:
        values, indices = columns[name].factorize_strings()
        if 1 < len(values) <= len(indices) / 2 and values[0].strip() and len(codes) < _MAX_KEY_CANDIDATES:
            codes[name] = indices[rows].astype(np.int64)
    candidates: list[tuple[bool, int, int, tuple[str, ...]]] = []
    for size in range(_MAX_KEY_COLUMNS + 1):
        for key_names in itertools.combinations(codes, size):
            series = np.zeros(len(rows), np.int64)
            for name in key_names:
                series = np.unique(series * len(times) + codes[name], return_inverse=True)[1]
            unique_fraction = len(np.unique(series * len(rows) + time_ranks)) / len(rows)
            is_exact = unique_fraction == 1 and set(key_names) <= set(identifier_names)
            if unique_fraction >= _MIN_UNIQUE_FRACTION:
                candidates.append((not is_exact, series.max(), len(candidates), key_names))
    if not candidates:
        sparse_names = [name for name in identifier_names if not columns[name].factorize_strings()[0][0].strip()]
        hint = f" A series column needs a value in each row, and {sparse_names} have empty cells." * bool(sparse_names)
        raise InputError(
            f"{columns.profile.table.name} has several rows for each {' and '.join(time_fields)}, and no columns were "
            f"found that distinguish them. Specify those with --series, or aggregate the duplicate rows.{hint}"
        )
    # The id of a single series is kept, so that later input may have other series.
    constant_ids = [name for name in filter(is_id_name, names) if len(columns[name].factorize_strings()[0]) == 1]
    key_names = min(candidates)[-1] or tuple(name for name in constant_ids if columns[name].read_strings()[0].strip())
    return [name for name in names if name in key_names]


def find_timezone(columns: Columns, time_fields: dict[str, TimeField], series_columns: list[str]) -> str | None:
    """Return a zone in which the duplicate times are those at the end of daylight saving time, if there is one."""
    for timezone in (None, *_TIMEZONES):
        with suppress(InputError):  # A time may not exist in the zone.
            time_format = TimeFormat.from_columns(columns, time_fields, timezone)
            index = RowIndex.from_columns(columns, series_columns, time_format)
            if not len(index.find_duplicates(index.times)):
                return timezone
            if timezone is None and (time_format.is_integer or not (index.times % DAY).any()):
                break
    return None


def infer_role(columns: Columns, name: str, index: RowIndex, future_rows: np.ndarray) -> tuple[str, str]:
    """Return the role of the column `name` and the reason for it. `future_rows` are those after the last targets."""
    column_type = columns.profile.infer_column_type(name)
    words = _normalize_words(name)
    if words in _DERIVED_NAMES or any(words in synonyms for synonyms in _CALENDAR_NAMES):
        return "ignore", "it is derived from the time"
    if column_type not in ("number", "category"):
        return "ignore", "it is empty" if column_type == "ignore" else f"its type is {column_type}"
    if columns.profile.has_unsupported_units(name):
        return "ignore", "its numbers have a unit or a multiplier; save them without it to use them"
    values, indices = columns[name].factorize_strings()
    if len(values) == 1:
        return "ignore", "it is constant"
    is_present = columns[name].get_presence_mask(column_type)
    is_history = np.ones(len(indices), bool)
    is_history[future_rows] = is_present[future_rows]
    is_used = is_history[index.rows]
    if not (
        (np.diff(index.series[is_used]) == 0) & (np.diff(indices[index.rows[is_used]].astype(np.int64)) != 0)
    ).any():
        is_identifier = column_type == "category" and len(values) > len(index.keys) / 2
        return ("ignore", "it identifies the series") if is_identifier else ("static", "it is constant in each series")
    if len(future_rows) and is_present[future_rows].mean() >= is_present.mean() / 2:
        return "known", "it has values in the rows after the last target"
    return "past", "only its past values are read"


def find_future_rows(has_target: np.ndarray, index: RowIndex, horizon: int) -> np.ndarray:
    """Return the rows after each series' last target, or none unless nearly all series have `horizon` such rows."""
    positions = np.arange(len(index.rows))
    last_targets = np.full(len(index.keys), -1)
    np.maximum.at(last_targets, index.series, np.where(has_target[index.rows], positions, -1))
    is_future = positions > last_targets[index.series]
    has_future_horizon = np.mean(np.bincount(index.series, is_future) >= horizon) >= _MIN_FUTURE_FRACTION
    return index.rows[is_future & has_future_horizon]


def omits_zero_rows(panel: Panel) -> bool:
    """Return whether the series that have gaps often sell one or two units but hardly ever 0, as in a sales log.

    A series' unit is the greatest common divisor of its targets, such as a pack size. Returns may be negative.
    """
    cells = np.flatnonzero(panel.has_target)
    targets = panel.values[cells, 0]
    gap_counts = panel.count_gaps()
    if not gap_counts.any() or (targets % 1).any() or np.mean(targets < 0) > _MAX_EXCEPTION_FRACTION:
        return False
    series, _ = panel.locate_cells(cells)
    starts = np.flatnonzero(np.diff(series, prepend=-1))
    counts = targets.astype(np.int64)
    units = np.gcd.reduceat(counts, starts)
    is_constant = np.minimum.reduceat(counts, starts) == np.maximum.reduceat(counts, starts)
    units[is_constant] = 1 if is_constant.all() else np.gcd.reduce(units)
    unit_counts = counts // units.clip(min=1)[series]
    small_fractions = np.bincount(series, (unit_counts == 1) | (unit_counts == 2)) / np.bincount(series)
    return bool(
        (counts == 0).sum() < _MAX_EXCEPTION_FRACTION * (unit_counts == 1).sum()
        and np.average(small_fractions, weights=gap_counts) >= _MIN_SMALL_COUNT_FRACTION
    )


def check_table_is_long(table: RawTable) -> None:
    """Raise `InputError` if most of the column names are dates or periods."""
    period_names = [name for name in table.column_names if _is_period_name(name)]
    if len(period_names) >= max(_MIN_PERIOD_COLUMNS, len(table.column_names) / 2):
        key_names = [name for name in table.column_names if name not in period_names]
        raise InputError(
            f"{table.name} has a column for each period, from '{period_names[0]}' to '{period_names[-1]}', but a "
            "forecast needs a row for each series and period. Unpivot the table, with Excel's Unpivot Columns or with "
            f"pandas: table.melt({key_names}, var_name='period', value_name='value')."
        )


def _is_period_name(name: str) -> bool:
    return bool(parse_period_label(name) or _PERIOD_NAME.fullmatch(name.strip())) or parse_date(name) != (None, None)
