"""Formatting paths and tables for the terminal."""

import math
from collections.abc import Sequence
from pathlib import Path

from trainer_cli.utils.log import escape_unprintable, format_metric_value
from trainer_cli.utils.urls import is_url, replace_local_paths_with_urls


def format_path(path: Path | str) -> str:
    """Return the URL that `path` is a local copy of, or else `path` relative to the working directory if inside it."""
    location = replace_local_paths_with_urls(str(path))
    if is_url(location):
        return location
    return str(Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else path)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return aligned columns, of which the first row is the header. Numeric columns are right-aligned."""
    columns = [_align_column(column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _align_column(values: Sequence[object]) -> list[str]:
    cells = [format_cell(value) for value in values]
    width = max(map(len, cells))
    is_numeric = any(type(value) in (int, float) for value in values[1:])
    return [cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells]


def format_cell(value: object) -> str:
    """Return `value` as printable text. None is an undefined metric, and a list is separated by commas."""
    if isinstance(value, float | None):
        return format_metric_value(math.nan if value is None else value)
    if isinstance(value, list):
        return ", ".join(map(format_cell, value))
    return f"{value:,}" if type(value) is int else escape_unprintable(value)
