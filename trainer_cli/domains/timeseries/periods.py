"""Labels of months and weeks that are not dates, such as `Jan-24`, `01.2024` and `2024-W05`, and ISO 8601 weeks."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer_cli.data.tables.cell_parsing import parse_date
from trainer_cli.domains.timeseries.frequency import DAY, WEEK, get_month_starts, to_months

_WEEK_MARKER = r"(?P<week_marker>[kc]?w|wk|week)"
_LABEL_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        rf"(?P<year>\d{{4}})[-/ ]?{_WEEK_MARKER} ?(?P<number>\d\d?)",
        rf"{_WEEK_MARKER} ?(?P<number>\d\d?)[-/. ]+(?P<year>\d{{4}})",
        r"(?P<year>\d{4})[-/ ]?m(?P<number>\d\d?)",
        r"(?P<year>\d{4})[-/.](?P<number>\d\d)",
        r"(?P<number>0?\d\d?)[-/.](?P<year>\d{4})",
        r"(?P<month_name>[a-z]{3,9})[-/ ]'?(?P<short_year>\d\d)",
    )
)
_THURSDAY = 3 * DAY  # From Monday. An ISO week belongs to the year of its Thursday, and 1970 starts on a Thursday.


class PeriodLabel(NamedTuple):
    """A year, and the 1-based `number` of a month or week in it."""

    year: int
    number: int
    has_week_marker: bool = False
    has_short_year: bool = False


def parse_period_label(text: str) -> PeriodLabel | None:
    """Return the label in `text`, or None if it has no supported format. `number` is not validated."""
    match = next(filter(None, (pattern.fullmatch(text.strip()) for pattern in _LABEL_PATTERNS)), None)
    if match is None:
        return None
    fields = match.groupdict()
    if "month_name" not in fields:
        return PeriodLabel(int(fields["year"]), int(fields["number"]), "week_marker" in fields)
    days, _ = parse_date(f"1 {fields['month_name']} {fields['short_year']}")
    if days is None:
        return None
    years_since_1970, month_index = divmod(int(to_months(np.array(int(days) * DAY))), 12)
    return PeriodLabel(1970 + years_since_1970, month_index + 1, has_short_year=True)


def has_fiscal_years(labels: Sequence[PeriodLabel]) -> bool:
    """Return whether the distinct `labels` are pairs of consecutive years, such as 2010-11 and 2011-12."""
    return len(labels) > 1 and all(
        label.number == (label.year + 1) % 100 and not (label.has_week_marker or label.has_short_year)
        for label in labels
    )


def may_have_days(labels: Sequence[PeriodLabel]) -> bool:
    """Return whether `labels`, which are distinct and in order of appearance, may be days: Jan-24, Jan-25, Jan-26."""
    same_month_count = sum(
        previous_label.number == next_label.number for previous_label, next_label in itertools.pairwise(labels)
    )
    return labels[0].has_short_year and 2 * same_month_count >= len(labels) > 1


def to_week_starts(years: np.ndarray, weeks: np.ndarray) -> np.ndarray:
    """Return the time of the Monday of each ISO week. A week that its year does not have falls in another year."""
    first_thursdays = -(-get_month_starts((years - 1970) * 12) // WEEK) * WEEK
    return first_thursdays - _THURSDAY + (weeks - 1) * WEEK


def to_iso_weeks(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ISO year and the 1-based ISO week of each of `times`."""
    thursdays = (times + _THURSDAY) // WEEK * WEEK
    years_since_1970 = to_months(thursdays) // 12
    return 1970 + years_since_1970, (thursdays - get_month_starts(years_since_1970 * 12)) // WEEK + 1
