"""Parsing of dates inside an ONNX graph."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from trainer_cli.data.tables.value_formats import MISSING_MARKERS, PLACEHOLDER_MARKERS
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.raw_onnx.categories import escape_pattern
from trainer_cli.domains.tabular.raw_onnx.node_builder import NodeBuilder

_FIELD_RANGES: dict[str, Sequence[int]] = {
    "century": range(100),
    "year": range(100),
    "month": range(1, 13),
    "day": range(1, 32),
    "hour": range(25),  # 24:00 is the end of the day.
    "minute": range(60),
    "second": range(60),
}
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_TWO_DIGIT_YEAR_PIVOT = 68  # Two-digit years up to this value are in the 21st century.
_DAYS_FROM_YEAR_0_TO_1970 = 719_468  # Counted from 1 March.
_SECONDS_PER_DAY = 86_400
_NEVER_MATCHES = r"[^\s\S]"


def build_date_features(builder: NodeBuilder, strings: str, column_name: str, encoder: DateEncoder) -> dict[str, str]:
    """Add nodes that compute `DateEncoder.parts` as doubles from the tensor `strings`.

    Return the output name of each feature. At run time, a string that is neither a date nor missing is an error.
    """

    def parse_field(field: str) -> str:
        def build_pattern(values: list[int]) -> str:
            return _DatePatternBuilder(encoder, _FIELD_RANGES | {field: values}).build_pattern()

        return builder.match_number(strings, build_pattern, list(_FIELD_RANGES[field]))

    century, year, month, day, hour, minute, second = map(parse_field, _FIELD_RANGES)
    missing_pattern = rf"(?i)\s*{_join_alternatives(map(escape_pattern, MISSING_MARKERS + PLACEHOLDER_MARKERS))}\s*"
    is_missing = builder.RegexFullMatch(strings, pattern=missing_pattern)
    total_months = builder.Add(builder.Mul(builder.Add(builder.Mul(century, 100), year), 12), month)
    month_start = _build_month_start(builder, total_months)
    month_length = builder.Sub(_build_month_start(builder, builder.Add(total_months, 1)), month_start)
    is_valid = builder.And(builder.Greater(day, 0), builder.LessOrEqual(day, month_length))
    seconds = builder.Add(builder.Mul(builder.Add(builder.Mul(hour, 60), minute), 60), second)
    is_valid = builder.And(is_valid, builder.LessOrEqual(seconds, _SECONDS_PER_DAY))
    assertion = builder.add_assertion(
        builder.Or(is_valid, is_missing), f"The column '{column_name}' has a value that is not a date"
    )
    day = builder.Add(day, builder.Div(seconds, _SECONDS_PER_DAY))
    seconds = builder.Mod(seconds, _SECONDS_PER_DAY)
    days = builder.Add(builder.Add(month_start, builder.Sub(day, 1)), assertion)
    is_next_month = builder.Greater(day, month_length)
    day = builder.Where(is_next_month, 1, day)
    month = builder.Where(is_next_month, builder.Add(builder.Mod(month, 12), 1), month)
    hours = builder.Div(builder.add_cast(seconds, "DOUBLE"), 3600.0)
    features = {
        "value": builder.Add(builder.add_cast(days, "DOUBLE"), builder.Div(hours, 24.0)),
        "month": builder.add_cast(builder.Sub(month, 1), "DOUBLE"),
        "day": builder.add_cast(builder.Sub(day, 1), "DOUBLE"),
        "weekday": builder.add_cast(builder.Mod(builder.Add(days, 3), 7), "DOUBLE"),
        "hour": hours,
    }
    if encoder.bounds:
        minimum, maximum = encoder.bounds
        is_sentinel = builder.Or(builder.Less(features["value"], minimum), builder.Greater(features["value"], maximum))
        is_missing = builder.Or(is_missing, is_sentinel)
    features = {name: builder.Where(is_missing, np.nan, value) for name, value in features.items()}
    return features | {"missing": builder.add_cast(is_missing, "DOUBLE")}


def _build_month_start(builder: NodeBuilder, total_months: str) -> str:
    """Compute the days from 1970 to the first day of the month `total_months`, which is `12 * year + month`."""
    months_from_march = builder.Sub(total_months, 3)  # In a year that starts in March, the leap day is the last.
    year = builder.Div(months_from_march, 12)
    month = builder.Mod(months_from_march, 12)
    leap_days = builder.Add(builder.Sub(builder.Div(year, 4), builder.Div(year, 100)), builder.Div(year, 400))
    day_of_year = builder.Div(builder.Add(builder.Mul(month, 153), 2), 5)
    days = builder.Add(builder.Add(builder.Mul(year, 365), leap_days), day_of_year)
    return builder.Sub(days, _DAYS_FROM_YEAR_0_TO_1970)


class _DatePatternBuilder:
    """Builds a regular expression for all supported formats of the dates whose fields have `allowed_values`."""

    def __init__(self, encoder: DateEncoder, allowed_values: dict[str, Sequence[int]]) -> None:
        self.encoder = encoder
        self.allowed_values = allowed_values

    def build_pattern(self) -> str:
        time = self._build_time_pattern()
        optional_time = _join_alternatives(
            [f"(?:t|,? +){time}", self._match_with_defaults("", hour=0, minute=0, second=0)]
        )
        time_only = self._match_with_defaults(time, century=19, year=70, month=1, day=1)
        patterns = [self._build_date_pattern() + optional_time, time_only, self._build_compact_pattern()]
        return rf"(?i)\s*{_join_alternatives(patterns)}\s*"

    def _build_compact_pattern(self) -> str:
        century = self._match_field("century", str, lambda century: century in (19, 20))
        date = century + "".join(map(self._match_two_digits, ("year", "month", "day")))
        hour = self._match_field("hour", "{:02d}".format, lambda hour: hour < 24)
        second = _join_alternatives([self._match_two_digits("second"), self._match_with_defaults("", second=0)])
        midnight = self._match_with_defaults(r"(?:\.0)?", hour=0, minute=0, second=0)
        return date + _join_alternatives([f"t?{hour}{self._match_two_digits('minute')}{second}", midnight])

    def _build_date_pattern(self) -> str:
        long_year = self._match_two_digits("century") + self._match_two_digits("year")
        short_year = self._match_field(
            "year",
            "{:02d}".format,
            lambda year: (20 if year <= _TWO_DIGIT_YEAR_PIVOT else 19) in self.allowed_values["century"],
        )
        year = _join_alternatives([long_year, short_year])
        month = self._match_digits("month")
        day = self._match_digits("day")
        month_name = self._match_field("month", _build_month_name_pattern)
        quarter = self._match_field("month", lambda value: f"q{value // 3 + 1}", lambda value: value % 3 == 1)
        separator = r"[-,./ ]+"
        ordinal_day = f"{day}(?:st|nd|rd|th)?"
        patterns = [
            f"{long_year}[-/.]{month}[-/.]{day}",
            self._match_with_defaults(f"{long_year}[-/]{month}", day=1),
            rf"{day}\. ?{month}\. ?{long_year}",
            rf"{self._match_two_digits('day')}\.{self._match_two_digits('month')}\.{short_year}",
            self._match_with_defaults(f"{month_name}{separator}{long_year}", day=1),
            self._match_with_defaults(f"{long_year}[- ]?{quarter}|{quarter}[- ]{long_year}", day=1),
            f"{ordinal_day}{separator}{month_name}{separator}{year}",
            f"{month_name}{separator}{ordinal_day}{separator}{year}",
        ]
        # 01/02/2024 is accepted only if the training data determined the order of day and month.
        if self.encoder.date_order == "day_first":
            patterns.append(f"{day}[-/]{month}[-/]{year}")
        elif self.encoder.date_order == "month_first":
            patterns.append(f"{month}[-/]{day}[-/]{year}")
        return _join_alternatives(patterns)

    def _build_time_pattern(self) -> str:
        seconds = [rf":{self._match_two_digits('second')}(?:\.\d+)?", self._match_with_defaults("", second=0)]
        minutes_and_seconds = f":{self._match_two_digits('minute')}{_join_alternatives(seconds)}"
        am_hour = self._match_field("hour", lambda hour: f"0?{hour or 12}", lambda hour: hour < 12)
        pm_hour = self._match_field("hour", lambda hour: f"0?{hour - 12 or 12}", lambda hour: 12 <= hour < 24)
        # The graph cannot convert to UTC, so an encoder that would do so accepts only a zero offset.
        offset = "[-+]00(?::?00)?" if self.encoder.is_utc else r"[-+]\d\d(?::?\d\d)?"
        times = [
            f"{self._match_digits('hour')}{minutes_and_seconds}",
            rf"{am_hour}{minutes_and_seconds} ?a\.?m\.?",
            rf"{pm_hour}{minutes_and_seconds} ?p\.?m\.?",
        ]
        return f"{_join_alternatives(times)}(?: ?(?:z|utc|gmt|{offset}))?"

    def _match_field(
        self, field: str, format_value: Callable[[int], str], is_included: Callable[[int], bool] = lambda _: True
    ) -> str:
        return _join_alternatives(format_value(value) for value in self.allowed_values[field] if is_included(value))

    def _match_digits(self, field: str) -> str:
        return self._match_field(field, lambda value: f"0?{value}" if value < 10 else str(value))

    def _match_two_digits(self, field: str) -> str:
        return self._match_field(field, "{:02d}".format)

    def _match_with_defaults(self, pattern: str, **defaults: int) -> str:
        """Return `pattern`, which omits the fields in `defaults`, only if their default values are allowed."""
        is_allowed = all(value in self.allowed_values[field] for field, value in defaults.items())
        return pattern if is_allowed else _NEVER_MATCHES


def _build_month_name_pattern(month: int) -> str:
    name = _MONTH_NAMES[month - 1]
    return f"{name[:3]}(?:{name[3:]})?"


def _join_alternatives(patterns: Iterable[str]) -> str:
    alternatives = list(patterns)
    return f"(?:{'|'.join(alternatives)})" if alternatives else _NEVER_MATCHES
