"""Categorical features of a step's date and time, from which a model learns holidays and weekly patterns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trainer_cli.domains.timeseries.frequency import DAY, HOUR, WEEK, Frequency, get_days_of_month, to_months

_YEAR = 365 * DAY
_MIN_YEARS = 2
_MIN_SERIES_YEARS = 6  # With fewer observations of each date, its embedding would mostly fit noise.


class CalendarFeature(NamedTuple):
    """`compute_codes` maps times to integers below `size`. `description` defines them for an exported graph."""

    size: int
    compute_codes: Callable[[np.ndarray], np.ndarray]
    description: str


def _get_weekdays(times: np.ndarray) -> np.ndarray:
    return (times // DAY + 3) % 7


def _get_dates_in_year(times: np.ndarray) -> np.ndarray:
    return to_months(times) % 12 * 31 + get_days_of_month(times)


def _get_weekdays_in_year(times: np.ndarray) -> np.ndarray:
    return (to_months(times) % 12 * 5 + get_days_of_month(times) // 7) * 7 + _get_weekdays(times)


def _get_last_weekdays_in_year(times: np.ndarray) -> np.ndarray:
    months = to_months(times)
    return np.where(to_months(times + WEEK) > months, 1 + months % 12 * 7 + _get_weekdays(times), 0)


CALENDAR_FEATURES = {
    "hour": CalendarFeature(24, lambda times: times // HOUR % 24, "The hour of the day."),
    "weekday": CalendarFeature(7, _get_weekdays, "0 for Monday, to 6."),
    "day": CalendarFeature(31, get_days_of_month, "0 for the first of the month, to 30."),
    "week": CalendarFeature(54, lambda times: _get_dates_in_year(times) // 7, "(31 * month + day) // 7, both from 0."),
    "date": CalendarFeature(372, _get_dates_in_year, "31 * month + day, both from 0."),
    "nth_weekday": CalendarFeature(420, _get_weekdays_in_year, "35 * month + 7 * (day // 7) + weekday, all from 0."),
    "last_weekday": CalendarFeature(
        85, _get_last_weekdays_in_year, "1 + 7 * month + weekday in a month's last 7 days, and else 0."
    ),
}


def select_calendar_features(frequency: Frequency, series_lengths: np.ndarray) -> list[str]:
    """Return the features of the cycles that series with these step counts cover several times."""
    if frequency.unit != "second" or frequency.size > WEEK:
        return []
    step_seconds = WEEK / len(frequency.week_slots) if frequency.week_slots else frequency.size
    spans = series_lengths * step_seconds
    has_years = spans.max() >= _MIN_YEARS * _YEAR and spans.sum() >= _MIN_SERIES_YEARS * _YEAR
    names = []
    if frequency.size < DAY and spans.max() >= 3 * DAY:
        names.append("hour")
    if frequency.size <= DAY and spans.max() >= 3 * WEEK:
        names.append("weekday")
    if frequency.size == DAY and spans.max() >= _YEAR:
        names.append("day")
    if has_years:
        names += ["date", "nth_weekday", "last_weekday"] if frequency.size <= DAY else ["week"]
    return names
