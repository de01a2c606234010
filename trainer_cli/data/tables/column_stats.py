"""Statistics of a sample of each column's cells, from which its type and format are inferred."""

from dataclasses import dataclass

from trainer_cli.data.tables.column_names import is_entity_name
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.value_formats import (
    DAY_DURATION_PATTERN,
    DURATION_UNITS,
    SIMPLE_NUMBER_PATTERN,
    VALUE_FORMATS,
    build_is_missing_sql,
    build_parse_sql,
    build_simple_parse_sql,
    build_unit_sql,
)

# Chinese, Japanese, Thai and related scripts have no spaces, so four characters count as a word. A name has under two.
UNSPACED_WORD_PATTERN = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{4}"

# The Unicode blocks of most scripts. A repeated \pL takes longer to compile than a small table takes to read.
_LETTER = r"[A-Za-z\x{B5}\x{C0}-\x{D6}\x{D8}-\x{F6}\x{F8}-\x{1FFF}\x{3040}-\x{D7FF}]"
_WORD_PATTERN = r"[^\d\s[:punct:]]{2,12}"  # The name of a month or weekday, in any language.
_FULL_DATE_PATTERN = (
    r"(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)-\d\d|"  # The number may be a year or a day.
    rf"[0-3]?\d[-/. ]+(de )?{_WORD_PATTERN}[-/., ]+(de )?(19|20)\d\d|\d{{4}} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]"
)
_DAY_PATTERN = rf"\d+[-/.]\d\d?[-/.]\d+|\d\d?-{_WORD_PATTERN}-\d\d|{_WORD_PATTERN}\.? +\d\d?,?( \d{{4}})?"
# A date in any format, supported or not. Without a time, a word between two numbers must precede a four-digit year.
_DATE_LIKE_PATTERN = (
    rf"({_WORD_PATTERN}[.,]* )?({_FULL_DATE_PATTERN}|({_FULL_DATE_PATTERN}|{_DAY_PATTERN})"
    rf"[ T,:]+({_LETTER}{{1,3}} )?\d\d?[:.]\d\d[\d:.,]* ?\S*( \d{{4}}| [-+]\d\S*| [A-Z][a-z]+/\S+)?)"
)
# As in 74 bhp, 1.2K or '12.
_QUANTITY_PATTERN = rf"^(?:('')[-+]?\d[\d.,]*|[-+$€£]?\d[\d.,]*( ?{_LETTER}(?:{_LETTER}|[/²]){{0,7}}| ?°[CF]))$"
_VECTOR_PATTERN = r"(?i)\[([-+.\de,\s\[\]]|null|none|nan|inf)*\]"
_MIN_DISTINCT_COMPACT_DATES = 3
_MAX_LEVEL_COUNT = 10
_MAX_DISTINCT_MARKERS = 3
_MAX_DISTINCT_SUFFIXES = 3
_MAX_QUANTITY_LEVELS = 30


@dataclass(frozen=True)
class ColumnStats:
    """Statistics of the sampled cells of a column that are not missing."""

    cell_count: int
    distinct_count: int
    zero_padded_count: int
    mean_word_count: float
    decimal_point_count: int  # This and the next three count the cells that parse in that format.
    decimal_comma_count: int
    day_first_count: int
    month_first_count: int
    distinct_non_numeric_count: int
    leading_digit_count: int
    fractional_count: int
    has_fixed_length: bool
    units: list[str]
    has_point_or_comma: bool
    is_simple: bool  # Whether each cell matches SIMPLE_NUMBER_PATTERN or has no digit.
    has_non_numeric_words: bool | None  # Whether a cell that is not a number has a letter or a digit.
    date_like_count: int  # The cells that resemble a date. An unparsable one is an error, not text.
    is_vector: bool  # Whether each cell is a list of numbers, or of such lists.
    has_timedeltas: bool  # Whether a cell has both days and a time, such as 2 days 03:37:35.
    quantity_count: int  # The cells that are a number with a unit, whether or not the parser supports it.
    distinct_suffix_count: int

    def get_parse_counts(self, value_type: str) -> tuple[int, int]:
        """Return the number of cells that parse in each of `VALUE_FORMATS[value_type]`."""
        if value_type == "number":
            return self.decimal_point_count, self.decimal_comma_count
        return self.day_first_count, self.month_first_count

    def has_majority_type(self, value_type: str) -> bool:
        """Return whether over half of the cells parse as `value_type`."""
        return max(self.get_parse_counts(value_type)) > self.cell_count / 2

    def is_date(self) -> bool:
        """Return whether the column has dates or times of day. Cells such as 20230101 and 12:30 are also numbers."""
        date_count = max(self.get_parse_counts("date"))
        if not self.has_majority_type("number"):
            return max(date_count, self.date_like_count) > self.cell_count / 2
        number_count = max(self.get_parse_counts("number"))
        if self.has_durations():
            return date_count >= number_count
        return date_count >= 0.9 * number_count and self.distinct_count >= _MIN_DISTINCT_COMPACT_DATES

    def is_number(self) -> bool:
        """Return whether the column is numeric. Low-cardinality values such as 70:30 are categories, not durations."""
        has_levels = self.distinct_count <= _MAX_LEVEL_COUNT and not self.has_timedeltas
        if self.has_durations() and (self.is_date() or has_levels):
            return False
        return self.has_majority_type("number") or self.has_unknown_markers() or self.has_quantities()

    def has_quantities(self) -> bool:
        """Return whether the cells are numbers with a unit. In such a column, an unsupported unit is an error."""
        has_units = self.quantity_count > self.cell_count / 2 and self.distinct_suffix_count <= _MAX_DISTINCT_SUFFIXES
        return has_units and self.distinct_count > _MAX_QUANTITY_LEVELS

    def has_durations(self) -> bool:
        """Return whether any cell has the format of a duration, as a time of day also does."""
        return not set(self.units).isdisjoint(DURATION_UNITS)

    def has_unknown_markers(self) -> bool:
        """Return whether the column has high-cardinality numbers and up to `_MAX_DISTINCT_MARKERS` other values."""
        number_count = self.distinct_count - self.distinct_non_numeric_count
        if not 0 < self.distinct_non_numeric_count <= _MAX_DISTINCT_MARKERS or number_count <= _MAX_LEVEL_COUNT:
            return False
        return number_count > 30 or self.fractional_count > 0 or not self.has_non_numeric_words


def compute_column_stats(table: RawTable, select: str, assume_simple: bool = False) -> dict[str, ColumnStats]:
    """Return the statistics by SQL name of the string columns that the query `select` returns.

    With `assume_simple` it is much faster, but only the statistics that have `is_simple` set are valid.
    """
    build_parser = build_simple_parse_sql if assume_simple else build_parse_sql
    point, comma = (build_parser("number", value_format, "cell") for value_format in VALUE_FORMATS["number"])
    day_first, month_first = (build_parser("date", value_format, "cell") for value_format in VALUE_FORMATS["date"])

    def build_complex_sql(expression: str, simple_value: str) -> str:
        """Return `expression`, or the constant that it equals for all simple cells."""
        return simple_value if assume_simple else expression

    units = f"list(DISTINCT {build_unit_sql('cell')}) FILTER (point IS NOT NULL OR comma IS NOT NULL)"
    is_timedelta = f"contains(cell, ':') AND regexp_full_match(cell, '{DAY_DURATION_PATTERN}')"
    word_count = f"len(string_split(trim(cell), ' ')) + len(regexp_extract_all(cell, '{UNSPACED_WORD_PATTERN}'))"
    is_zero_padded = r"regexp_matches(cell, '^0\d+$')"
    has_leading_digit = r"CASE WHEN is_plain_number THEN true ELSE regexp_matches(cell, '^\W*\d') END"
    is_non_numeric = "point IS NULL AND comma IS NULL"
    suffixes = f"list(DISTINCT nullif(regexp_extract(cell, '{_QUANTITY_PATTERN}', 2), ''))"
    # Each distinct cell is analyzed once.
    rows = table.connection.execute(rf"""
        WITH distinct_cells AS MATERIALIZED (
            SELECT sql_name, cell, count(*) AS frequency,
                regexp_full_match(cell, '{SIMPLE_NUMBER_PATTERN}') AS is_plain_number
            FROM ({select}) UNPIVOT (cell FOR sql_name IN (COLUMNS(*))) GROUP BY sql_name, cell
        )
        SELECT sql_name, sum(frequency), count(*), {_build_count_sql(is_zero_padded)},
            sum(frequency * CASE WHEN is_plain_number THEN 1 ELSE {word_count} END) / sum(frequency),
            {", ".join(_build_count_sql(f"{name} IS NOT NULL") for name in ("point", "comma", "dmy", "mdy"))},
            count_if({is_non_numeric}),
            {_build_count_sql(has_leading_digit)},
            {_build_count_sql("coalesce(point, comma) % 1 <> 0")}, min(length(cell)) = max(length(cell)),
            {build_complex_sql(f"coalesce({units}, [''])", "['']")},
            bool_or(contains(cell, '.') OR contains(cell, ',')),
            bool_and(CASE WHEN is_plain_number THEN true ELSE regexp_full_match(cell, '\D*') END),
            bool_or(CASE WHEN {is_non_numeric} THEN regexp_matches(cell, '[\pL\d]') END),
            {build_complex_sql(_build_count_sql(f"regexp_full_match(cell, '{_DATE_LIKE_PATTERN}')"), "0")},
            bool_and(CASE WHEN is_plain_number THEN false ELSE regexp_full_match(cell, '{_VECTOR_PATTERN}') END),
            {build_complex_sql(f"bool_or({is_timedelta})", "false")},
            {build_complex_sql(_build_count_sql(f"regexp_matches(cell, '{_QUANTITY_PATTERN}')"), "0")},
            {build_complex_sql(f"list_count({suffixes})", "0")}
        FROM (
            SELECT *, {point} AS point, {comma} AS comma, {day_first} AS dmy, {month_first} AS mdy
            FROM distinct_cells WHERE CASE WHEN is_plain_number THEN true ELSE NOT {build_is_missing_sql("cell")} END
        ) GROUP BY sql_name""").fetchall()
    return {sql_name: ColumnStats(*fields) for sql_name, *fields in rows}


def _build_count_sql(condition: str) -> str:
    """Return an aggregate over distinct cells: the number of cells for which `condition` is true."""
    return f"sum(CASE WHEN {condition} THEN frequency ELSE 0 END)"


def has_alphanumeric_codes(name: str, stats: ColumnStats) -> bool:
    """Return whether a mostly numeric column contains codes. If not, parsing reports its other cells as errors."""
    number_count = max(stats.get_parse_counts("number"))
    has_many_non_numeric_values = (
        stats.distinct_non_numeric_count > 5 and stats.leading_digit_count < 0.9 * stats.cell_count
    )
    has_mixed_levels = number_count < 0.95 * stats.cell_count - 2 and stats.distinct_count <= 30  # 0, 1, 2 and "3+".
    has_mixed_levels = has_mixed_levels and not stats.has_unknown_markers()
    has_entity_codes = is_entity_name(name) and stats.distinct_count > 30 and number_count < stats.cell_count
    is_zero_padded = stats.zero_padded_count > (0 if stats.has_fixed_length else stats.cell_count / 5)
    return has_many_non_numeric_values or has_mixed_levels or has_entity_codes or is_zero_padded
