"""Parsing single cells in Python, with the rules of `value_formats.py` and the results of its DuckDB expressions.

DuckDB needs about 100 ms to plan those expressions, which is too slow for a few rows.
"""

import datetime
import math
import re
from collections.abc import Callable, Collection
from functools import cache

from trainer_cli.data.tables import value_formats
from trainer_cli.data.tables.value_formats import VALUE_FORMATS, Rewrite

ParsedCell = tuple[float | None, float | None]  # The value in each of `VALUE_FORMATS`, or None if it has none.

MAX_CELL_LENGTH = 200  # A longer cell is not parsed, since `re` backtracks.
_SPACE_SEPARATORS = " \u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))  # For DuckDB's trim.
_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_NUMBERS = {name[:3]: number for number, name in enumerate(_MONTH_NAMES, 1)}
_DAYS_IN_400_YEARS = 146_097
_UNIX_EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()
_STRPTIME_PATTERNS = {
    "%Y": r"(?P<year>\d{1,4})",
    "%y": r"(?P<short_year>\d\d?)",
    "%m": r"(?P<month>\d\d?)",
    "%b": f"(?P<month_name>{'|'.join(_MONTH_NUMBERS)})",
    "%B": f"(?P<month_name>{'|'.join(_MONTH_NAMES)})",
    "%d": r"(?P<day>\d\d?)",
    "%H": r"(?P<hour>[01]?\d|2[0-3])",
    "%I": r"(?P<hour>0?[1-9]|1[0-2])",
    "%M": r"(?P<minute>\d\d?)",
    "%S": r"(?P<second>\d\d?)",
    "%f": r"(?P<fraction>\d{1,6})",
    "%p": "(?P<period>[ap]m)",
    " ": r"\s+",
    ".": r"\.",
}


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile an RE2 pattern, whose classes are ASCII and whose `$` does not match before a final newline."""
    return re.compile(re.sub(r"\$$", r"\\Z", pattern), re.ASCII)


@cache
def _compile_rewrites(rewrites: tuple[Rewrite, ...]) -> Callable[[str], str]:
    substitutions = [
        (_compile_pattern(pattern).sub, re.sub(r"\\(\d)", r"\\g<\1>", replacement), 0 if is_global else 1)
        for pattern, replacement, is_global in rewrites
    ]

    def rewrite_text(text: str) -> str:
        for substitute, replacement, max_replacement_count in substitutions:
            text = substitute(replacement, text, max_replacement_count)
        return text

    return rewrite_text


_INTEGER = _compile_pattern(r"-?\d+")
_CASTABLE_NUMBER = _compile_pattern(r"(?i)\s*(?:\+?(-)|\+)?((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|infinity|nan)\s*")
_DURATION = _compile_pattern(value_formats.DURATION_PATTERN)
_DAY_DURATION = _compile_pattern(value_formats.DAY_DURATION_PATTERN)
_UNIT = _compile_pattern(value_formats.UNIT_PATTERN)
_NUMBER_PATTERNS = {
    mark: tuple(map(_compile_pattern, value_formats.get_number_patterns(mark))) for mark in VALUE_FORMATS["number"]
}
_ISO_TIMESTAMP = _compile_pattern(value_formats.ISO_TIMESTAMP_PATTERN)
_ISO_FIELDS = _compile_pattern(
    r" *(?P<year>\d+)([-/])(?P<month>\d+)\2(?P<day>\d+)"
    r"(?:[T ]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>\d+)(?::(?P<second>\d+)(?:\.(?P<fraction>\d+))?)?"
    r"(?![\d.:A-Y])|\s*$)"  # DuckDB's cast needs a space before a zone's name, except Z.
)
_POSSIBLE_DATE = _compile_pattern(rf"(?s)[{_SPACE_SEPARATORS}]*(?=\w.{{3}})(\D*\d){{3}}")
_COMPACT_DATE = _compile_pattern(value_formats.COMPACT_DATE_PATTERN)
_COMPACT_FIELDS = _compile_pattern(
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?:T?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?)?"
)
_rewrite_number = _compile_rewrites(value_formats.NUMBER_REWRITES)
_remove_zone = _compile_rewrites((value_formats.ZONE_REMOVAL,))
_rewrite_time = _compile_rewrites(value_formats.TIME_REWRITES)
_DATE_RULES = list(zip(*map(value_formats.list_date_rules, VALUE_FORMATS["date"]), strict=True))


def is_marker(cell: str, markers: Collection[str]) -> bool:
    """Return whether `cell` is one of `markers`, ignoring case and surrounding spaces."""
    return cell.strip(value_formats.SPACES).lower() in markers


def parse_number(cell: str) -> ParsedCell:
    """Return the value of `cell` with a decimal point and with a decimal comma. A duration is a number of days."""
    if len(cell) > MAX_CELL_LENGTH or "_" in cell:
        return None, None
    if _INTEGER.fullmatch(cell):
        return float(cell), float(cell)
    if _DURATION.fullmatch(cell):
        hours, minutes, seconds = (abs(float(field)) for field in [*cell.split(":"), "0"][:3])
        days = (-1 if "-" in cell else 1) * (hours * 3600 + minutes * 60 + seconds) / 86400
        return days, days
    if match := _DAY_DURATION.fullmatch(cell):
        day_count, hours, minutes, seconds = map(float, match.groups("0"))
        days = (day_count * 86400 + hours * 3600 + minutes * 60 + seconds) / 86400
        return days, days
    rewritten_cell = _rewrite_number(cell)
    return _parse_number_with_mark(cell, rewritten_cell, "."), _parse_number_with_mark(cell, rewritten_cell, ",")


def _parse_number_with_mark(cell: str, rewritten_cell: str, decimal_mark: str) -> float | None:
    value = _cast_to_float(cell if decimal_mark == "." else cell.replace(".", "x").replace(",", "."))
    number_pattern, grouping_pattern = _NUMBER_PATTERNS[decimal_mark]
    if value is None and number_pattern.fullmatch(rewritten_cell):
        value = _cast_to_float(grouping_pattern.sub("", rewritten_cell).replace(",", "."))
        return value / 100 if value is not None and "%" in cell else value
    return value


def _cast_to_float(text: str) -> float | None:
    match = _CASTABLE_NUMBER.fullmatch(text)
    return float((match[1] or "") + match[2]) if match else None


def get_unit(cell: str) -> str:
    """Return the cell's percent or currency sign, one of `DURATION_UNITS`, or ""."""
    if _DURATION.fullmatch(cell):
        return value_formats.DURATION_UNITS[cell.count(":") - 1]
    if _DAY_DURATION.fullmatch(cell):
        return value_formats.DURATION_UNITS[1]
    match = _UNIT.search(cell)
    return match[0] if match else ""


def parse_date(cell: str) -> ParsedCell:
    """Return `cell` as days since 1970, with the day first and with the month first. Its UTC offset is not applied."""
    if len(cell) > MAX_CELL_LENGTH or not _POSSIBLE_DATE.match(cell):
        return None, None
    days = _convert_to_days(_ISO_FIELDS.match(cell)) if _ISO_TIMESTAMP.fullmatch(cell) else None
    if days is not None:
        return days, days
    text = _remove_zone(cell.strip(_SPACE_SEPARATORS))
    extra_days = int(bool(_compile_pattern(value_formats.END_OF_DAY_PATTERN).search(text)))
    day_first_value, month_first_value = (
        None if days is None else days + extra_days for days in _parse_normalized_date(_rewrite_time(text))
    )
    return day_first_value, month_first_value


def _parse_normalized_date(text: str) -> ParsedCell:
    if _compile_pattern(value_formats.QUARTER_PATTERN).fullmatch(text):
        quarter = int(text.lower().partition("q")[2][0])
        days = _count_days(int(text[:4] if text[0].isdigit() else text[-4:]), quarter * 3 - 2, 1)
        return days, days
    if _compile_pattern(r"\d{8}").match(text):
        compact_days = _convert_to_days(_COMPACT_FIELDS.match(text)) if _COMPACT_DATE.fullmatch(text) else None
        return compact_days, compact_days
    for day_first_rule, month_first_rule in _DATE_RULES:
        if _compile_pattern(day_first_rule.pattern).search(text):
            text = _compile_rewrites(day_first_rule.rewrites)(text)
            day_first_value = _parse_with_formats(text, tuple(day_first_rule.formats))
            if day_first_rule == month_first_rule:
                return day_first_value, day_first_value
            return day_first_value, _parse_with_formats(text, tuple(month_first_rule.formats))
    return None, None


def _parse_with_formats(text: str, formats: tuple[str, ...]) -> float | None:
    for pattern in _compile_strptime_formats(formats, text.count(":")):
        match = pattern.fullmatch(text)
        if match and (days := _convert_to_days(match)) is not None:
            return days
    return None


@cache
def _compile_strptime_formats(formats: tuple[str, ...], colon_count: int) -> list[re.Pattern[str]]:
    """Return the patterns of the `formats` that have `colon_count` colons."""
    return [_compile_strptime_format(date_format) for date_format in formats if date_format.count(":") == colon_count]


def _compile_strptime_format(date_format: str) -> re.Pattern[str]:
    """Return a pattern for DuckDB's strptime. Python's is slower, depends on the locale, and accepts other text."""
    pattern = re.sub(r"%\w|[ .]", lambda match: _STRPTIME_PATTERNS[match[0]], date_format)
    return _compile_pattern(rf"(?i)\s*{pattern}\s*")


def _convert_to_days(match: re.Match[str] | None) -> float | None:
    """Return the days since 1970 of a match with the groups of `_STRPTIME_PATTERNS`, or None for an invalid date."""
    if match is None:
        return None
    fields = match.groupdict()
    hour, minute, second = (int(fields.get(name) or 0) for name in ("hour", "minute", "second"))
    if "period" in fields:
        hour = hour % 12 + (12 if fields["period"].lower() == "pm" else 0)
    # Two-digit years run from 1969 to 2068.
    year = int(fields["year"]) if "year" in fields else 1969 + (int(fields["short_year"]) - 69) % 100
    month = _MONTH_NUMBERS[fields["month_name"][:3].lower()] if "month_name" in fields else int(fields.get("month", 1))
    day_count = _count_days(year, month, int(fields.get("day", 1)))
    if day_count is None or hour > 23 or minute > 59 or second > 59:
        return None
    seconds = day_count * 86400 + hour * 3600 + minute * 60 + second
    microseconds = seconds * 10**6 + int((fields.get("fraction") or "")[:6].ljust(6, "0"))
    return microseconds / 1e6 / 86400


def _count_days(year: int, month: int, day: int) -> int | None:
    """Return the days since 1970, or None for an invalid date. `datetime` has no year 0, but the calendar repeats."""
    cycle_count, year_in_cycle = divmod(year - 1, 400)
    try:
        ordinal = datetime.date(year_in_cycle + 1, month, day).toordinal()
    except ValueError:
        return None
    return ordinal + cycle_count * _DAYS_IN_400_YEARS - _UNIX_EPOCH_ORDINAL


def parse_utc_offset(cell: str) -> float:
    """Return the UTC offset in hours that follows the time in `cell`, or NaN if there is none."""
    match = _compile_pattern(value_formats.UTC_OFFSET_PATTERN).search(cell[:MAX_CELL_LENGTH])
    if match is None:
        return math.nan
    sign, hours, minutes, zone = match.groups()
    if zone:
        return value_formats.ZONE_OFFSET_HOURS[zone.upper()]
    return (int(hours) + int(minutes or 0) / 60) * (-1 if sign == "-" else 1)
