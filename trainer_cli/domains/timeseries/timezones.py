"""UTC offsets of time zones, and the effects of daylight saving time on a table's rows."""

import datetime
import zoneinfo

import numpy as np

from trainer_cli.domains.timeseries.frequency import DAY, HOUR, WEEK, Frequency

_EPOCH = datetime.datetime(1970, 1, 1)
_FIRST_SUNDAY = 3 * DAY
_LATEST_TRANSITION = 4 * HOUR  # On a Sunday, in local time.


def compute_zone_offsets(utc_times: np.ndarray, timezone: str) -> np.ndarray:
    """Return the UTC offset of `timezone` at each of `utc_times`, in seconds."""
    distinct_times, indices = np.unique(utc_times, return_inverse=True)
    zone = zoneinfo.ZoneInfo(timezone)
    datetimes = (_to_datetime(time).replace(tzinfo=datetime.UTC).astimezone(zone) for time in distinct_times)
    return np.array(list(map(_get_offset_seconds, datetimes)), np.int64)[indices]


def compute_local_time_offsets(local_times: np.ndarray, timezone: str, fold: int = 0) -> np.ndarray:
    """Return the UTC offset of each of `local_times`. `fold=1` selects the second occurrence of a repeated time."""
    distinct_times, indices = np.unique(local_times, return_inverse=True)
    zone = zoneinfo.ZoneInfo(timezone)
    datetimes = (_to_datetime(time).replace(tzinfo=zone, fold=fold) for time in distinct_times)
    return np.array(list(map(_get_offset_seconds, datetimes)), np.int64)[indices]


def find_second_occurrences(local_times: np.ndarray, series: np.ndarray, is_ambiguous: np.ndarray) -> np.ndarray:
    """Return a mask of the `is_ambiguous` rows that repeat a time of their series, in ascending or descending rows."""
    rows = np.flatnonzero(is_ambiguous)
    is_second = np.zeros(len(series), bool)
    if not len(rows):
        return is_second
    order = np.argsort(series, kind="stable")
    directions = np.sign(np.diff(local_times[order])) * (np.diff(series[order]) == 0)
    is_descending = np.bincount(series[order][1:], directions, series.max() + 1) < 0
    rows = rows[np.argsort(np.where(is_descending[series[rows]], -rows, rows))]
    _, first_indices = np.unique(np.stack([series[rows], local_times[rows]], 1), axis=0, return_index=True)
    is_second[np.delete(rows, first_indices)] = True
    return is_second


def count_schedule_slots(times: np.ndarray) -> float:
    """Return the steps per week of the schedule that `times` follow, such as opening hours.

    It is infinite if there is no schedule, or if it includes the hours in which daylight saving time starts or ends.
    """
    distinct_times = np.unique(times)
    if ((distinct_times - _FIRST_SUNDAY) % WEEK < _LATEST_TRANSITION).any():
        return np.inf
    frequency = Frequency.from_times(distinct_times, np.zeros(len(distinct_times), np.int64), is_integer=False)
    return len(frequency.week_slots) if frequency and frequency.week_slots else np.inf


def _to_datetime(time: int) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(seconds=int(time))


def _get_offset_seconds(local_datetime: datetime.datetime) -> int:
    return int((local_datetime.utcoffset() or datetime.timedelta()).total_seconds())
