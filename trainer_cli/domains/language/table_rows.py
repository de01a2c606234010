"""Reading the rows of a table of texts in chunks, with memory that does not depend on the table's size."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import duckdb

from trainer_cli.data.sources.paths import find_table_files
from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.totals import check_last_text_row
from trainer_cli.data.tables.workbooks import check_text_is_as_displayed
from trainer_cli.errors import InputError, format_indented_list

Row = dict[str, str]  # By column name. A list or a mapping is JSON text, and a null is empty.

CHARACTERS_PER_CHUNK = 2**19
_FIRST_CHUNK_ROW_COUNT = 64
_MAX_CHUNK_ROW_COUNT = 4096
_MAX_LISTED_ERRORS = 5
_TABLE_MEMORY_LIMIT = "128MB"  # DuckDB moves the rest of a table to temporary files.


def open_text_table(
    path: Path, options: ReadOptions, max_rows: int | None = None, keeps_types: bool = False
) -> closing[RawTable]:
    """Read the table at `path`, with nested values as JSON. Raises `InputError` if it is unreadable or empty."""
    files = find_table_files(path)
    # Each thread has its own read buffers, which count towards the limit.
    table = RawTable(
        str(path), _TABLE_MEMORY_LIMIT, nested=True, max_rows=max_rows, thread_count=1, keeps_types=keeps_types
    )
    try:
        return closing(table.read_files(files, options))
    except duckdb.OutOfMemoryException:  # A single row, Parquet page or set of columns exceeds the limit.
        table.close()
        return closing(
            RawTable(str(path), nested=True, max_rows=max_rows, keeps_types=keeps_types).read_files(files, options)
        )


def iterate_row_chunks(table: RawTable, column_names: Sequence[str]) -> Iterator[list[Row]]:
    """Yield all rows in order, in chunks of about `CHARACTERS_PER_CHUNK` characters.

    Raises `InputError` if a workbook displays a cell of these columns differently from its stored value, or
    if the last row has totals.
    """
    if not table.is_truncated:
        check_last_text_row(table)
    for path, options, layout in table.workbooks:
        check_text_is_as_displayed(path, options, layout, column_names)
    start = 0
    row_count = _FIRST_CHUNK_ROW_COUNT
    while start < table.row_count:
        columns = [_read_column(table, name, range(start, start + row_count)) for name in column_names]
        yield [dict(zip(column_names, values, strict=True)) for values in zip(*columns, strict=True)]
        start += row_count
        character_count = sum(len(text) for column in columns for text in column)
        target_row_count = row_count * CHARACTERS_PER_CHUNK // (character_count + 1)
        row_count = max(1, min(target_row_count, 4 * row_count, _MAX_CHUNK_ROW_COUNT))


def _read_column(table: RawTable, name: str, rows: range) -> list[str]:
    texts: Iterable[str] = table.read_strings(name, rows)
    if table.get_sql_name(name) in table.struct_columns:
        texts = map(_remove_null_fields, texts)
    # Line endings are normalized, so that tokens do not depend on the system that saved the file.
    return [text.replace("\r\n", "\n") for text in texts]


def _remove_null_fields(json_text: str) -> str:
    """Return `json_text` without null-valued keys, which Parquet adds when it unifies struct schemas."""
    if ":null" not in json_text:
        return json_text
    parsed_value = json.loads(
        json_text, object_hook=lambda fields: {key: value for key, value in fields.items() if value is not None}
    )
    return json.dumps(parsed_value, ensure_ascii=False)


def raise_row_errors(table_name: str, row_errors: list[str], is_complete: bool = True) -> None:
    """Raise an `InputError` that lists up to `_MAX_LISTED_ERRORS` of `row_errors`, if there are any.

    `is_complete` is False if later rows have not been checked.
    """
    if not row_errors:
        return
    lines = row_errors[:_MAX_LISTED_ERRORS]
    if len(row_errors) > _MAX_LISTED_ERRORS:
        lines.append(f"and {'' if is_complete else 'at least '}{len(row_errors) - _MAX_LISTED_ERRORS:,} more")
    raise InputError(format_indented_list(f"{table_name} has rows that cannot be used:", lines))
