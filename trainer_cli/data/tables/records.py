"""In-memory rows, each a mapping from column names to values."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from trainer_cli.data.tables.embedded_files import format_embedded_file
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError

_FRACTIONAL_TYPES = (float, np.floating, Decimal)


def normalize_records(records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return `records` with normalized column names. Raise `InputError` if one is not a mapping."""
    for record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"Each item must be a dict from column names to values, not a {type(record).__name__}.")
    return [{normalize_name(str(name)): value for name, value in record.items()} for record in records]


def serialize_records(records: Sequence[Mapping[str, Any]]) -> tuple[dict[str, bool], str]:
    """Return whether each column has floats, by name, and the rows as a JSON array of arrays of strings.

    DuckDB ingests one JSON string much faster than a list of Python values.
    """
    rows = normalize_records(records)
    names = dict.fromkeys(name for row in rows for name in row)
    is_float_by_column = {name: has_only_floats([row.get(name) for row in rows]) for name in names}
    return is_float_by_column, json.dumps(
        [[format_record_value(row.get(name), is_float_by_column[name]) for name in names] for row in rows]
    )


def has_only_floats(values: list[Any]) -> bool:
    """Return whether the non-null `values` are all floats, or a mixture of floats and integers."""
    non_floats = [value for value in values if value is not None and not isinstance(value, _FRACTIONAL_TYPES)]
    if not non_floats:
        return True
    has_floats = len(non_floats) < sum(value is not None for value in values)
    return has_floats and all(type(value) is int or isinstance(value, np.integer) for value in non_floats)


def format_record_value(value: Any, is_float_column: bool) -> str | None:
    """Return `value` as a string, or None for None.

    Unless `is_float_column`, a float such as 5.125 gets a trailing 0, so its point is not a thousands separator.
    """
    if value is None or type(value) is str:
        return value
    if type(value) is int or (type(value) is float and is_float_column):
        return str(value)
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes):
        return format_embedded_file(value)
    if isinstance(value, list | tuple):
        value = [item.item() if isinstance(item, np.generic) else item for item in value]
    text = str(value.tolist() if getattr(value, "ndim", 0) else value)
    if not is_float_column and isinstance(value, _FRACTIONAL_TYPES) and re.search(r"\.\d{3}$", text):
        return f"{text}0"
    return text
