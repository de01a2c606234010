"""Converting the layouts of pandas' `to_json` that are one object: `columns`, `index`, `split` and `table`."""

import json
import re
from collections.abc import Collection
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError

_INDEX_COLUMN = "__index_level_0__"
_MAX_FILE_BYTES = 2**28  # The whole object is parsed in memory.
_EPOCH = datetime.fromisoformat("1970-01-01")
_TIMESTAMP_RANGE = range(3 * 10**10, 4 * 10**12)  # In milliseconds, in which pandas writes a DatetimeIndex.
_SNIFFED_BYTES = 4096
_INDEX_KEY = rb'"(?:-?\d+|\d{4}-\d\d-\d\d[^"]*)"'  # An integer, or a time in ISO format.
_LAYOUT_PATTERNS = {
    "index": re.compile(rb'\s*\{\s*%b\s*:\s*\{\s*(?!%b)"' % (_INDEX_KEY, _INDEX_KEY)),
    "columns": re.compile(rb'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{\s*%b\s*:' % _INDEX_KEY),
    "table": re.compile(rb'\s*\{\s*"schema"\s*:\s*\{\s*"fields"\s*:'),
    "split": re.compile(rb'\s*\{\s*"columns"\s*:\s*\['),
    "string_index": re.compile(rb'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{'),  # Either `columns` or `index`.
}


def write_frame_as_records(file: Path, output_path: Path, expected_names: Collection[str]) -> bool:
    """Write the rows of a .json `file` in one of these layouts as JSON Lines, and return whether it has one.

    An index other than the row numbers becomes a column. Check the file's nesting depth first.
    """
    if file.suffix.lower() != ".json" or file.stat().st_size > _MAX_FILE_BYTES:
        return False
    with file.open("rb") as stream:
        prefix = stream.read(_SNIFFED_BYTES)
    layout = next((name for name, pattern in _LAYOUT_PATTERNS.items() if pattern.match(prefix)), None)
    if layout is None:
        return False
    try:
        frame = json.loads(file.read_bytes())
        if layout == "string_index":
            layout = _infer_orientation(frame, expected_names, file)
        rows = _list_indexed_rows(frame, layout, file) if layout else []
    except InputError:
        raise
    except ValueError:  # It may be JSON Lines. Otherwise the reader reports the error.
        return False
    if not rows:
        return False
    has_row_numbers = all(str(key) == str(number) for number, (key, _) in enumerate(rows))
    with output_path.open("w") as output:
        for index, (_, row) in zip(_parse_index([key for key, _ in rows]), rows, strict=True):
            output.write(json.dumps(row if has_row_numbers else {_INDEX_COLUMN: index, **row}) + "\n")
    return True


def _infer_orientation(frame: dict[str, Any], expected_names: Collection[str], file: Path) -> str | None:
    """Return `columns` or `index` for an object of objects with equal keys, and None for any other object.

    The column names are the keys that include `expected_names`, or else those whose values each have one type.
    """
    first_object = next(iter(frame.values()))
    if not all(isinstance(value, dict) and value.keys() == first_object.keys() for value in frame.values()):
        return None
    candidates = {
        "columns": {name: list(column.values()) for name, column in frame.items()},
        "index": {name: [row[name] for row in frame.values()] for name in first_object},
    }
    scores = {
        layout: (
            len(set(map(normalize_name, expected_names)) & set(map(normalize_name, columns))),
            all(len({type(cell) for cell in column if cell is not None}) <= 1 for column in columns.values()),
        )
        for layout, columns in candidates.items()
    }
    if scores["columns"] == scores["index"]:
        raise InputError(
            f"{file} is an object of objects, and either level of keys could be the column names. Save it with "
            '`to_json(orient="split")`, or as a list of rows.'
        )
    return max(scores, key=scores.__getitem__)


def _parse_index(keys: list[Any]) -> list[Any]:
    """Return `keys` as times or as integers if all of them are, and otherwise unchanged."""
    if not all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(key)) for key in keys):
        return keys
    numbers = list(map(int, keys))
    if max(map(abs, numbers)) in _TIMESTAMP_RANGE and not any(number % 1000 for number in numbers):
        return [str(_EPOCH + timedelta(milliseconds=number)) for number in numbers]
    return numbers


def _list_indexed_rows(frame: dict[str, Any], layout: str, file: Path) -> list[tuple[Any, dict[str, Any]]]:
    """Return each row's index value and cells, or no rows unless `frame` has `layout` throughout."""
    if layout == "table":  # Its index is among the columns.
        records = frame.get("data")
        has_records = isinstance(records, list) and all(isinstance(record, dict) for record in records)
        return list(enumerate(frame["data"])) if has_records and frame.keys() == {"schema", "data"} else []
    if layout == "split":
        rows = frame.get("data")
        if not (isinstance(rows, list) and frame.keys() <= {"columns", "index", "data"}):
            return []
        keys = frame.get("index", list(range(len(rows))))
        if not all(isinstance(value, list) for value in (keys, frame["columns"], *rows)):
            return []
        names = list(map(str, frame["columns"]))
        if len(set(names)) < len(names):
            raise InputError(
                f"{file} has two columns named '{max(names, key=names.count)}'. Give each column a unique name."
            )
        return [(key, dict(zip(names, row, strict=True))) for key, row in zip(keys, rows, strict=True)]
    if not all(isinstance(value, dict) for value in frame.values()):
        return []
    if layout == "index":
        return list(frame.items())
    first_column = next(iter(frame.values()))
    if any(column.keys() != first_column.keys() for column in frame.values()):
        return []
    return [(key, {name: column[key] for name, column in frame.items()}) for key in first_column]
