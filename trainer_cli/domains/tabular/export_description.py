"""The preprocessing rules for a table's columns, which are stored with an exported graph."""

from typing import Any

from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.column import BLANK_CATEGORIES

_TABLE_RULES = {
    "input": "One value for each entry of `numbers`, and then one for each of `categories`, in the order given here.",
    "numbers": "(x - mean) / std, where x is the column's `part`, or `fill` if the cell is missing.",
    "parts": {
        "value": "The number, with 12% as 0.12. For a date, the days since 1970-01-01 00:00, with their fraction. "
        "With `is_utc`, a time is first converted to UTC.",
        "missing": "1 if the cell is missing, and else 0. A value that is infinite or outside `bounds` is missing.",
        "month": "0 for January, to 11.",
        "day": "0 for the first of the month, to 30.",
        "weekday": "0 for Monday, to 6.",
        "hour": "The hours since midnight, with their fraction.",
    },
    "categories": (
        "The 1-based index of the string in its column's list, or 0 if it is absent. First normalize the string to "
        "Unicode NFC, case-fold it as Python's str.casefold does, trim it, and collapse whitespace to one space. "
        "In a number, replace a decimal comma with a point and strip an all-zero fraction. A number also matches "
        "an entry with leading zeros. A missing cell, and each of `blanks`, is the empty string."
    ),
    "blanks": BLANK_CATEGORIES,
}


def describe_table_preprocessing(spec: DataSpec) -> dict[str, Any]:
    """Return the rules and the empty lists that the column encoders extend, or {} if `spec` has no columns."""
    if not (spec.features or spec.category_sizes):
        return {}
    return {"numbers": [], "categories": {}, "rules": _TABLE_RULES}
