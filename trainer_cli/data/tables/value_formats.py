"""The supported formats of numbers and dates, and the DuckDB expressions that parse a cell or return NULL.

`cell_parsing.py` applies the same patterns in Python, so they must be valid in both RE2 and `re`.
"""

from typing import NamedTuple


class Rewrite(NamedTuple):
    """A regular expression substitution."""

    pattern: str
    replacement: str
    is_global: bool = False


class DateRule(NamedTuple):
    """A date that contains `pattern` is rewritten, and parsed with the first matching strptime format in `formats`."""

    pattern: str
    rewrites: tuple[Rewrite, ...]
    formats: list[str]


DATE_SERIAL_RANGE = (25_569, 73_051)  # The years 1970 to 2099, in a spreadsheet's days.
MISSING_MARKERS = (
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
    "nil",
    "?",
    "-",
    "--",
    ".",
    "\u2013",
    "\u2014",
)
# Statistics offices and databases write these for a missing number or date. In other columns they are values.
PLACEHOLDER_MARKERS = ("..", "...", "\u2026", ":", "\\n")
# In a numeric column, these are also missing values. Spreadsheets write most of them for a failed formula.
ERROR_MARKERS = (
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!", "#nv", "#wert!"),
    *(f"{sign}{symbol}" for sign in ("", "+", "-") for symbol in ("inf", "infinity", "\u221e")),
)
NON_VALUE_MARKERS = MISSING_MARKERS + PLACEHOLDER_MARKERS + ERROR_MARKERS
BOOLEAN_SPELLINGS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
VALUE_FORMATS = {"number": (".", ","), "date": ("day_first", "month_first")}

DURATION_UNITS = ("h:mm", "h:mm:ss")
COMPACT_DATE_PATTERN = r"(19|20)\d{6}(\.0|T?\d{4}(\d\d)?)?"  # pandas writes 20230101.0 if other cells are missing.
SIMPLE_NUMBER_PATTERN = r"-?\d+(\.\d+)?"

SPACES = " \t\u00a0\u202f"
# As pandas and Python write a timedelta. The sign applies only to the days: -1 days +23:00:00 is minus one hour.
DAY_DURATION_PATTERN = r" *(-?\d+) days?(?:,? \+?(\d\d?):([0-5]\d):([0-5]\d(?:\.\d+)?))? *"
DURATION_PATTERN = r" *-?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)? *"
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %I:%M:%S.%f %p")
_NAMED_MONTH_FORMATS = [f"{order} {year}" for order in ("%d %b", "%d %B", "%b %d", "%B %d") for year in ("%y", "%Y")]
ZONE_OFFSET_HOURS = {
    "Z": 0,
    "UTC": 0,
    "GMT": 0,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "JST": 9,
    "AEST": 10,
    "AEDT": 11,
    "EDT": -4,
    "EST": -5,
    "CDT": -5,
    "CST": -6,
    "MDT": -6,
    "MST": -7,
    "PDT": -7,
    "PST": -8,  # As in RFC 5322.
}
_ZONE_NAMES = "|".join(ZONE_OFFSET_HOURS)
_ZONE_COMMENT_PATTERN = r"(?: \([A-Z ]+\))?"  # JavaScript writes the zone's name after its offset.
_OFFSET_PATTERN = r"(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?|(?:UTC|GMT)[-+]\d(?::\d\d)?"
_ZONE_PATTERN = f"(?:{_OFFSET_PATTERN}){_ZONE_COMMENT_PATTERN}|{_ZONE_NAMES}"
_TIME_END_PATTERN = r":\d\d(?:\.\d+)?(?: ?[AP]\.?M\.?)?"
_SLASH_TIMESTAMP_PATTERN = r"\d\d?/\d\d?/\d{4}( ([01]?\d|2[0-3]):\d\d(:\d\d)?)?"  # It needs no normalization.
# DuckDB's cast ignores a trailing word such as PM, so it is applied only to cells that match this pattern in full.
ISO_TIMESTAMP_PATTERN = (
    rf" *\d{{4}}[-/]\d\d?[-/]\d\d?((T| +)\d\d?:\d\d(:\d\d(\.\d+)?)?( ?([-+]\d\d(:?\d\d)?|{_ZONE_NAMES}))?)? *"
)
_CURRENCY_CODES = "USD EUR GBP CHF JPY CNY INR AUD CAD NZD SGD HKD SEK NOK DKK PLN CZK HUF BRL MXN ZAR KRW AED"
_CURRENCY_PATTERN = "|".join([*_CURRENCY_CODES.split(), r"(?:US|R)\$", r"Fr\.", "kr", "zł", "Kč", "[$€£¥₹₩₽₺₪]"])
UNIT_PATTERN = f"(?:{_CURRENCY_PATTERN}|%)"
_PADDED_CURRENCY = f"[{SPACES}]*(?:{_CURRENCY_PATTERN})[{SPACES}]*"
_PADDED_DASH = f"[{SPACES}]*[-\u2013\u2014][{SPACES}]*"
NUMBER_REWRITES = (
    Rewrite(f"^(?:{_PADDED_CURRENCY}{_PADDED_DASH}|{_PADDED_DASH}{_PADDED_CURRENCY})$", "0"),  # An accounting zero.
    Rewrite(rf"(\d)[{SPACES}]*{UNIT_PATTERN}[{SPACES}]*(\d)", r"\1x\2"),  # 1€50 is invalid, and not 150.
    Rewrite(f"[{SPACES}]*{UNIT_PATTERN}[{SPACES}]*", "", is_global=True),
    Rewrite("([0-9][.,])[-\u2013\u2014]+ *$", r"\100"),  # 12.- is a whole amount.
    Rewrite("\u2212", "-", is_global=True),
    Rewrite(r"^ *(?:\((.*)\)|(.*\d)-) *$", r"-\1\2"),  # In accounting, these mean negative.
)
# Only a time that follows a date has a zone: 08:00-12:00 is a range.
ZONE_REMOVAL = Rewrite(rf"(?i)([ T][\d:]+{_TIME_END_PATTERN}) ?(?:{_ZONE_PATTERN})$", r"\1")
END_OF_DAY_PATTERN = r"(^|[ T])24:00(:00)?$"
TIME_REWRITES = (
    Rewrite(r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]( .*)?$", r"\1/\2/\3\4"),
    Rewrite(r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월]$", r"\1/\2"),
    Rewrite(END_OF_DAY_PATTERN, r"\100:00"),
    Rewrite(r"(?i)(\d) ?([ap])\.?m\.?$", r"\1 \2m"),
    Rewrite(r"(\d)(?:T|,? at )(\d\d?:)", r"\1 \2"),
    Rewrite(r"(?i)^(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?,? ", ""),
)
QUARTER_PATTERN = r"(?i)\d{4}[- ]?q[1-4]|q[1-4][- ]\d{4}"
UTC_OFFSET_PATTERN = (
    rf"(?i){_TIME_END_PATTERN} ?(?:(?:UTC|GMT)?([-+])(\d\d?):?(\d\d)?{_ZONE_COMMENT_PATTERN}|({_ZONE_NAMES})) *$"
)
_NUMERIC_DATE_REWRITES = (Rewrite(r"^(\d+)[-./] ?(\d+)[-./] ?(\d+),?", r"\1/\2/\3"),)
_NAMED_MONTH_REWRITES = (
    Rewrite(r"^(\d\d)([A-Za-z]{3})(\d\d(?:\d\d)?)(?::|\b)", r"\1 \2 \3 "),  # As in SAS and Stata: 04MAR2024:10:15:00.
    Rewrite(r"(\d)(st|nd|rd|th)", r"\1"),
    # A point after the seconds starts their fraction, and is kept. Any other punctuation becomes one space.
    Rewrite(r"(:\d\d\.\d+)|[-,./ ]+", r"\1 ", is_global=True),
)


def get_number_patterns(decimal_mark: str) -> tuple[str, str]:
    """Return the patterns of a number after `NUMBER_REWRITES`, and of the marks that group its digits."""
    thousands_mark = "," if decimal_mark == "." else "."
    grouping = f"[{thousands_mark}{SPACES}'\u2019]"
    integer = rf"\d+|[1-9]\d?\d?({grouping}\d\d\d)+"
    if decimal_mark == ".":
        integer += r"|[1-9]\d?(,\d\d)+,\d\d\d"  # Indian digit grouping.
    return rf"[{SPACES}]*[+-]?({integer})?([{decimal_mark}]\d*)?([eE][+-]?\d+)?[{SPACES}]*", grouping


def list_date_rules(date_order: str) -> list[DateRule]:
    """Return the rules for a date after `TIME_REWRITES`. The first one whose pattern it contains applies."""
    day_first = _append_time_formats(["%d/%m/%y", "%d/%m/%Y"])
    month_first = _append_time_formats(["%m/%d/%y", "%m/%d/%Y"])
    year_first = _append_time_formats(["%Y/%m/%d", "%Y-%m", "%Y/%m"])
    ordered_formats = day_first if date_order == "day_first" else month_first
    named_month = _append_time_formats(_NAMED_MONTH_FORMATS)
    return [
        DateRule(r"^\d\d\d\d[-/.]\d", _NUMERIC_DATE_REWRITES, year_first),
        DateRule(r"^\d\d?:\d\d", (Rewrite("^", "1970 "),), _append_time_formats(["%Y"])),
        DateRule(r"^(\d\d?\. ?\d\d?\. ?\d\d\d\d|\d\d\.\d\d\.\d\d)", _NUMERIC_DATE_REWRITES, day_first),
        DateRule(r"^\d\d?[-/]\d\d?[-/]\d\d", _NUMERIC_DATE_REWRITES, ordered_formats),
        DateRule(r"^[A-Za-z]+\W+\d{4}$", _NAMED_MONTH_REWRITES, ["%b %Y", "%B %Y"]),
        DateRule(r"^(\d\d?\D+|[A-Za-z]+\W+\d\d?\D+)\d\d", _NAMED_MONTH_REWRITES, named_month),
    ]


def _append_time_formats(date_formats: list[str]) -> list[str]:
    return [date_format + time_format for date_format in date_formats for time_format in _TIME_FORMATS]


def _build_rewrite_sql(text: str, *rewrites: Rewrite) -> str:
    for pattern, replacement, is_global in rewrites:
        text = f"regexp_replace({text}, '{pattern}', '{replacement}', '{'g' if is_global else ''}')"
    return text


def build_simple_parse_sql(value_type: str, value_format: str, cell: str) -> str:
    """Return a much faster `build_parse_sql` for cells that match `SIMPLE_NUMBER_PATTERN` or contain no digit."""
    if value_type == "date":
        return f"(epoch({_build_compact_date_sql(cell)}) / 86400)"
    pattern = SIMPLE_NUMBER_PATTERN
    digits = cell
    if value_format == ",":
        pattern = r"-?(\d+|[1-9]\d?\d?\.\d\d\d)"
        digits = f"replace({cell}, '.', '')"
    return f"CASE WHEN regexp_full_match({cell}, '{pattern}') THEN TRY_CAST({digits} AS DOUBLE) END"


def build_is_missing_sql(cell: str, markers: tuple[str, ...] = NON_VALUE_MARKERS) -> str:
    """Return a condition that is true if the string expression `cell` is NULL or one of `markers`."""
    literals = ", ".join(f"'{marker}'" for marker in markers)
    return f"({cell} IS NULL OR lower(trim({cell}, '{SPACES}')) IN ({literals}))"


def build_parse_sql(value_type: str, value_format: str, cell: str) -> str:
    """Return an expression that parses the string expression `cell` as a DOUBLE, or is NULL if that fails.

    `value_format` is one of `VALUE_FORMATS[value_type]`. A date is returned as days since 1970, and a duration such
    as 38:07:00 as a number of days.
    """
    return _build_number_sql(value_format, cell) if value_type == "number" else _build_date_sql(value_format, cell)


def build_unit_sql(cell: str) -> str:
    """Return an expression for the cell's percent or currency sign, one of `DURATION_UNITS`, or ""."""
    without_seconds, with_seconds = DURATION_UNITS
    return (
        f"CASE WHEN regexp_full_match({cell}, '{DAY_DURATION_PATTERN}') THEN '{with_seconds}' "
        f"WHEN NOT regexp_full_match({cell}, '{DURATION_PATTERN}') THEN regexp_extract({cell}, '{UNIT_PATTERN}') "
        f"WHEN regexp_matches({cell}, ':.*:') THEN '{with_seconds}' ELSE '{without_seconds}' END"
    )


def _build_duration_sql(cell: str) -> str:
    hours, minutes, seconds = (f"abs(TRY_CAST(split_part({cell}, ':', {index}) AS DOUBLE))" for index in (1, 2, 3))
    sign = f"CASE WHEN contains({cell}, '-') THEN -1 ELSE 1 END"
    days = f"{sign} * ({hours} * 3600 + {minutes} * 60 + coalesce({seconds}, 0)) / 86400"
    day_count, hours, minutes, seconds = (
        f"coalesce(TRY_CAST(regexp_extract({cell}, '{DAY_DURATION_PATTERN}', {group}) AS DOUBLE), 0)"
        for group in (1, 2, 3, 4)
    )
    return (
        f"CASE WHEN regexp_full_match({cell}, '{DURATION_PATTERN}') THEN {days} "
        f"WHEN regexp_full_match({cell}, '{DAY_DURATION_PATTERN}') "
        f"THEN ({day_count} * 86400 + {hours} * 3600 + {minutes} * 60 + {seconds}) / 86400 END"
    )


def _build_number_sql(decimal_mark: str, cell: str) -> str:
    pattern, grouping = (pattern.replace("'", "''") for pattern in get_number_patterns(decimal_mark))
    rewritten_sql = _build_rewrite_sql(cell, *NUMBER_REWRITES)
    digits = f"replace(regexp_replace({rewritten_sql}, '{grouping}', '', 'g'), ',', '.')"
    formatted_value = (
        f"CASE WHEN regexp_full_match({rewritten_sql}, '{pattern}') "
        f"THEN TRY_CAST({digits} AS DOUBLE) / CASE WHEN contains({cell}, '%') THEN 100 ELSE 1 END END"
    )
    # A cast suffices for most cells, but it would accept 2024_01, and always treats a point as the decimal mark.
    castable_sql = cell if decimal_mark == "." else f"translate({cell}, ',.', '.x')"
    value = f"coalesce(TRY_CAST({castable_sql} AS DOUBLE), {formatted_value}, {_build_duration_sql(cell)})"
    return f"CASE WHEN NOT contains({cell}, '_') THEN {value} END"


def _build_compact_date_sql(cell: str) -> str:
    digits = rf"rpad(regexp_replace({cell}, 'T|\.0$', ''), 14, '0')"
    timestamp = f"try_strptime({digits}, '%Y%m%d%H%M%S')"
    return f"CASE WHEN regexp_full_match({cell}, '{COMPACT_DATE_PATTERN}') THEN {timestamp} END"


def _build_date_sql(date_order: str, cell: str) -> str:
    """Return an expression that parses all of `cell` as days since 1970, without applying its UTC offset."""
    text = _build_rewrite_sql(f"trim({cell})", ZONE_REMOVAL)
    is_end_of_day = f"regexp_matches({text}, '{END_OF_DAY_PATTERN}')"
    text = _build_rewrite_sql(text, *TIME_REWRITES)
    # The lambda evaluates the normalized text once, where repeating its expression would slow down query planning.
    timestamp = f"list_transform([{text}], lambda normalized: {_build_timestamp_sql(date_order, 'normalized')})[1]"
    date_format = "%d/%m/%Y" if date_order == "day_first" else "%m/%d/%Y"
    slash_formats = [date_format + time_format for time_format in _TIME_FORMATS[:3]]
    return f"""coalesce(CASE
        WHEN regexp_full_match({cell}, '{ISO_TIMESTAMP_PATTERN}') THEN epoch(TRY_CAST({cell} AS TIMESTAMP)) / 86400
    END, CASE
        WHEN regexp_full_match({cell}, '{_SLASH_TIMESTAMP_PATTERN}')
            THEN epoch(try_strptime({cell}, {slash_formats})) / 86400
        WHEN regexp_matches({cell}, '\\d') THEN epoch({timestamp}) / 86400 + {is_end_of_day}::INT
    END)"""


def _build_timestamp_sql(date_order: str, text: str) -> str:
    rule_branches = " ".join(
        f"WHEN regexp_matches({text}, '{pattern}') THEN try_strptime({_build_rewrite_sql(text, *rewrites)}, {formats})"
        for pattern, rewrites, formats in list_date_rules(date_order)
    )
    year = rf"regexp_extract({text}, '\d{{4}}')::INT"
    quarter = rf"make_date({year}, regexp_extract({text}, '[Qq](\d)', 1)::INT * 3 - 2, 1)::TIMESTAMP"
    return rf"""CASE
        WHEN regexp_full_match({text}, '{QUARTER_PATTERN}') THEN {quarter}
        WHEN regexp_matches({text}, '^\d{{8}}') THEN {_build_compact_date_sql(text)}
        {rule_branches}
    END"""


def build_utc_offset_sql(cell: str) -> str:
    """Return an expression for the UTC offset in hours that follows the time in `cell`, or NULL if there is none."""
    match = f"regexp_extract({cell}, '{UTC_OFFSET_PATTERN}', ['sign', 'h', 'm', 'zone'])"
    hours = f"TRY_CAST(({match}).h AS DOUBLE) + coalesce(TRY_CAST(({match}).m AS DOUBLE), 0) / 60"
    zone_hours = f"{list(ZONE_OFFSET_HOURS.values())}[list_position({list(ZONE_OFFSET_HOURS)}, upper(({match}).zone))]"
    return (
        f"CASE WHEN ({match}).zone <> '' THEN {zone_hours} WHEN ({match}).sign = '-' THEN -({hours}) ELSE {hours} END"
    )
