"""Parsing the lists in a table's cells, which are JSON, Python literals, NumPy arrays or space-separated values."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_ARRAY_ITEM_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[0-9]+""")
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def parse_json_cell(cell: str) -> Any:
    """Return the value that `cell` contains as JSON, or None if it is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    return None


def parse_list_cell(cell: str) -> list[Any] | None:
    """Return the list that `cell` contains as JSON or as pandas writes one, or None if it contains no list."""
    cell = cell.strip()
    if not cell.startswith("["):
        return None if cell else []
    if (values := parse_json_cell(cell)) is not None:
        return values
    with suppress(*_LITERAL_ERRORS):
        # NumPy omits the commas, so `literal_eval` of the whole cell would concatenate the strings.
        if "".join(_ARRAY_ITEM_PATTERN.sub("", cell).split()) == "[]":
            return [ast.literal_eval(item) for item in _ARRAY_ITEM_PATTERN.findall(cell)]
        values = ast.literal_eval(cell)
        if isinstance(values, list) and repr(values).replace(" ", "") == cell.replace(" ", ""):
            return values
    return None


def parse_sequence_cell(cell: str) -> list[Any]:
    """Return the tokens or tags in `cell`, which is a list or has space-separated values."""
    values = parse_list_cell(cell)
    return cell.split() if values is None else values
