"""The regular grid on which series are sampled: inferring it, and converting between times and step numbers.

A time is an int64 number of seconds since 1970, or the value of an integer time column. Each series has a phase, which
is its offset from the grid, so that weekly series may fall on different weekdays.
"""

from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
COUNTER_HINT = "number the periods consecutively and set the source's `season_lengths` to the periods per year"
_FIRST_MONDAY = 4 * DAY
_PHASES_PER_MONTH = 32  # The phase of a monthly series combines its month within a step and its day of the month.
_MIN_MONTH_SECONDS = 25 * DAY
_MIN_STEP_FREQUENCY = 0.05  # A shorter interval that is rarer than this is an irregular time, and not the step.
_MIN_WEEKS_FOR_SCHEDULE = 3
_MIN_SLOT_OCCUPANCY = 0.5  # If a slot has rows in fewer of the weeks, another slot may have none by chance.
_MAX_SEASON_LENGTH = 1440
_UNIT_NAMES = ((WEEK, "week"), (DAY, "day"), (HOUR, "hour"), (60, "minute"), (1, "second"))

MonthDay = Literal["same", "last", "first_weekday", "last_weekday"]
_MONTH_DAY_RULES: tuple[MonthDay, ...] = ("last", "same", "first_weekday", "last_weekday")


class Frequency(BaseModel):
    """A grid with steps of `size` units. Step 0 is at the time `origin`.

    Attributes:
        month_day: For the unit `month`, the day on which a step falls.
        week_slots: If the grid skips part of each week, as business days do: the steps that it keeps, counted from
            `origin`, which is then on a Monday.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    unit: Literal["integer", "second", "month"]
    size: int
    origin: int = 0
    month_day: MonthDay = "same"
    week_slots: list[int] | None = None

    @classmethod
    def from_times(cls, times: np.ndarray, series: np.ndarray, is_integer: bool) -> Self | None:
        """Infer the grid of rows that are sorted by series and time. Return None if no series has two times."""
        differences = np.diff(times)
        is_interval = (series[1:] == series[:-1]) & (differences > 0)
        intervals = differences[is_interval]
        if not len(intervals):
            return None
        size = _select_step_size(intervals)
        if is_integer:
            return cls(unit="integer", size=size, origin=int(times[0]) % size)
        if size >= _MIN_MONTH_SECONDS:
            month_size = _select_step_size(np.diff(to_months(times))[is_interval].clip(min=1))
            month_day = _find_month_day(times, series)
            if month_day or (intervals % size).any():
                return cls(unit="month", size=month_size, month_day=month_day or "same")
        if size >= DAY - HOUR:  # Local midnights that are stored in UTC are 23 or 25 hours apart twice a year.
            size = _select_step_size(np.where(intervals % DAY == DAY - HOUR, intervals + HOUR, intervals))
        frequency = cls(unit="second", size=size, origin=_FIRST_MONDAY + int(times[0] - _FIRST_MONDAY) % size)
        return frequency.model_copy(update={"week_slots": frequency._find_week_slots(times)})

    def _find_week_slots(self, times: np.ndarray) -> list[int] | None:
        """Return the Cartesian product of the observed weekdays and times of day, or None if it covers the week.

        For opening hours that regularly differ by weekday, return only the observed combinations.
        """
        if DAY % self.size or np.ptp(times) < _MIN_WEEKS_FOR_SCHEDULE * WEEK:
            return None
        slots_per_day = DAY // self.size
        observed_slots, week_counts = np.unique(
            np.unique(self._round_to_slots(times)) % (7 * slots_per_day), return_counts=True
        )
        weekdays, day_slots = np.divmod(observed_slots, slots_per_day)
        is_regular = week_counts.min() > _MIN_SLOT_OCCUPANCY * np.ptp(times) / WEEK
        if is_regular and len(np.unique(day_slots)) < slots_per_day and len(observed_slots) <= _MAX_SEASON_LENGTH:
            return observed_slots.tolist()
        slots = np.unique(weekdays)[:, None] * slots_per_day + np.unique(day_slots)
        return slots.flatten().tolist() if slots.size < 7 * slots_per_day else None

    def _round_to_slots(self, times: np.ndarray) -> np.ndarray:
        return (times - self.origin + self.size // 2) // self.size

    def to_steps(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest step to each time, and its phase. A skipped slot's phase exceeds half a step."""
        if self.unit == "month":
            steps, remainders = np.divmod(to_months(times), self.size)
            return steps, remainders * _PHASES_PER_MONTH + get_days_of_month(times)
        steps = self._round_to_slots(times)
        if self.week_slots:
            weeks, slots = np.divmod(steps, WEEK // self.size)
            steps = weeks * len(self.week_slots) + np.searchsorted(self.week_slots, slots)
        return steps, times - self.to_times(steps)

    def to_times(self, steps: np.ndarray, phases: np.ndarray | int = 0) -> np.ndarray:
        """Return the time of each step, for series with these `phases`."""
        if self.unit == "month":
            remainders, days = np.divmod(phases, _PHASES_PER_MONTH)
            return _get_month_times(steps * self.size + remainders, days, self.month_day)
        if self.week_slots:
            weeks, ranks = np.divmod(steps, len(self.week_slots))
            steps = weeks * (WEEK // self.size) + np.array(self.week_slots)[ranks]
        return self.origin + steps * self.size + phases

    def select_series_phases(self, phases: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Return each series' phase, given the `phases` of rows that are sorted by series and time."""
        starts = np.flatnonzero(np.diff(series, prepend=-1))
        if self.unit == "month":  # February truncates the days 29 to 31.
            return np.maximum.reduceat(phases, starts)
        return phases[np.append(starts[1:], len(series)) - 1]

    def find_irregular_rows(self, phases: np.ndarray, series_phases: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that are off the grid. `series_phases` has the phase of each row's series."""
        if self.unit == "month":
            return phases // _PHASES_PER_MONTH != series_phases // _PHASES_PER_MONTH
        tolerance = HOUR if self.unit == "second" and self.size >= DAY else 0
        return (np.abs(phases - series_phases) > tolerance) | (2 * np.abs(phases) > self.size)

    def list_season_lengths(self) -> list[int]:
        """Return the step counts of the calendar's cycles, from the shortest."""
        if self.unit == "month":
            lengths = [12 / self.size]
        elif self.unit == "integer":
            lengths = []
        elif self.week_slots:
            _, day_lengths = np.unique(np.array(self.week_slots) * self.size // DAY, return_counts=True)
            lengths = [len(self.week_slots)] if np.ptp(day_lengths) else [day_lengths[0], len(self.week_slots)]
        else:
            lengths = [DAY / self.size, WEEK / self.size] if self.size < WEEK else [52 * WEEK / self.size]
        return sorted({int(length) for length in lengths if length % 1 == 0 and 1 < length <= _MAX_SEASON_LENGTH})

    def format_step(self) -> str:
        """Return the length of a step in words, such as `30 minutes`."""
        if self.unit == "integer":
            return str(self.size)
        units = ((12, "year"), (1, "month")) if self.unit == "month" else _UNIT_NAMES
        unit_count, name = next((self.size // length, name) for length, name in units if self.size % length == 0)
        text = f"{unit_count} {name}{'s' * (unit_count > 1)}"
        return f"{text} ({len(self.week_slots)} steps per week)" if self.week_slots else text


def to_months(times: np.ndarray) -> np.ndarray:
    """Return the months since 1970."""
    return times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


def get_month_starts(months: np.ndarray) -> np.ndarray:
    """Return the time at which each of the months since 1970 starts."""
    return months.astype("datetime64[M]").astype("datetime64[s]").astype(np.int64)


def get_days_of_month(times: np.ndarray) -> np.ndarray:
    """Return 0 for the first of a month, up to 30."""
    return (times - get_month_starts(to_months(times))) // DAY


def _get_month_times(months: np.ndarray, days: np.ndarray, month_day: MonthDay) -> np.ndarray:
    first_days = get_month_starts(months) // DAY
    last_days = get_month_starts(months + 1) // DAY - 1
    if month_day == "same":
        return np.minimum(first_days + days, last_days) * DAY
    if month_day == "last":
        return last_days * DAY
    if month_day == "first_weekday":
        return np.busday_offset(first_days.astype("datetime64[D]"), 0, "forward").astype(np.int64) * DAY
    return np.busday_offset(last_days.astype("datetime64[D]"), 0, "backward").astype(np.int64) * DAY


def _find_month_day(times: np.ndarray, series: np.ndarray) -> MonthDay | None:
    """Return the first rule that matches at least 90% of the dates. The others may be moved by holidays."""
    months = to_months(times)
    series_days = np.zeros(series.max() + 1, np.int64)
    np.maximum.at(series_days, series, get_days_of_month(times))
    for month_day in _MONTH_DAY_RULES:
        if np.mean(_get_month_times(months, series_days[series], month_day) == times // DAY * DAY) >= 0.9:
            return month_day
    return None


def _select_step_size(intervals: np.ndarray) -> int:
    """Return the shortest frequent interval that divides the most frequent one."""
    sizes, counts = np.unique(intervals, return_counts=True)
    is_candidate = (counts >= _MIN_STEP_FREQUENCY * counts.max()) & (sizes[counts.argmax()] % sizes == 0)
    return int(sizes[is_candidate][0])
