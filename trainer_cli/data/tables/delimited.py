"""Line-by-line reading of a delimited file, for the files and checks that DuckDB's reader does not cover."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer_cli.config.yaml_io import dump_yaml
from trainer_cli.data.tables.layout import (
    CsvLayout,
    ReadOptions,
    build_csv_reader,
    count_filled_cells,
    is_numeric_text,
    is_skipped_row,
    open_text,
)
from trainer_cli.errors import InputError

TOTAL_WORDS = "(grand |sub-?)?totals?|sum|(zwischen)?summe|gesamt(ergebnis)?|ergebnis|totaal|totale"
TOTAL_LABEL = re.compile(rf"(?i)\s*({TOTAL_WORDS}):?\s*")
_MAX_NOTE_LINES = 50
_PREFIX_LENGTH = 40
_CHUNK_LENGTH = 2**18
_UNQUOTED_HINT = "If its quotes are ordinary characters, set the source's `quote: false`."


def iterate_rows(path: Path, options: ReadOptions, layout: CsvLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield the zero-based index and the cells of each row from the header on, except blank and skipped rows.

    Raises InputError for malformed quotes, or a row whose width differs from the header's.
    """
    with open_text(path, options.encoding) as file:
        reader = build_csv_reader(file, layout.separator, layout.is_quoted, strict=True)
        rows = (
            (index, row)
            for index, row in itertools.islice(enumerate(reader), layout.header_row, layout.end_row)
            if count_filled_cells(row) and not is_skipped_row(row, layout.separator, options)
        )
        try:
            for index, row in rows:
                if len(row) != len(layout.names):
                    location = f"{path}, line {reader.line_num}"
                    following_rows = [cells for _, cells in itertools.islice(rows, _MAX_NOTE_LINES)]
                    raise _build_width_error(location, [row, *following_rows], layout)
                yield index, row
        except csv.Error as error:
            raise InputError(
                f"{path}, line {reader.line_num}: {error}. Check its separators and quotes. {_UNQUOTED_HINT}"
            ) from None


def write_normalized_csv(path: Path, options: ReadOptions, layout: CsvLayout, output_path: Path) -> CsvLayout:
    """Copy `iterate_rows` as UTF-8 with standard quoting and uniform line endings. Return the copy's layout."""
    with output_path.open("w", encoding="utf-8", newline="") as output:
        writer = csv.writer(output, delimiter=layout.separator)
        writer.writerow(["title"])  # DuckDB detects the line ending from the first line.
        writer.writerows(row for _, row in iterate_rows(path, options, layout))
    return CsvLayout(layout.separator, 1, layout.names, layout.has_header)


def iterate_data_row_indices(path: Path, options: ReadOptions, layout: CsvLayout) -> Iterator[int]:
    """Yield the index in the file of each row of the table."""
    header_cells = layout.get_header_cells()
    for index, row in itertools.islice(iterate_rows(path, options, layout), int(layout.has_header), None):
        if not header_cells or any(row[column_index] != name for column_index, name in header_cells):
            yield index


def contains_quote(path: Path, encoding: str) -> bool:
    """Return whether the file has a double quote, without which no cell can span lines."""
    with open_text(path, encoding) as file:
        return any('"' in chunk for chunk in iter(lambda: file.read(_CHUNK_LENGTH), ""))


def check_quotes_are_unambiguous(path: Path, options: ReadOptions, layout: CsvLayout) -> None:
    """Raise InputError if quotes join several lines into one row, although each line is a complete row."""
    if len(layout.names) == 1 and ".tsv" not in map(str.lower, path.suffixes):
        return  # Any text is a complete row of one column, and CSV writers always escape quotes.
    with open_text(path, options.encoding) as file:
        rows = itertools.islice(build_csv_reader(file, layout.separator, is_quoted=False), layout.header_row, None)
        data_rows = (row for row in rows if row and not is_skipped_row(row, layout.separator, options))
        if any(len(row) != len(layout.names) for row in data_rows):
            return
        file.seek(0)
        reader = build_csv_reader(file, layout.separator, is_quoted=True)
        for first_line, _ in enumerate(reader, 1):
            if reader.line_num > first_line:
                raise InputError(
                    f"{path}: a quote joins lines {first_line} to {reader.line_num} into one row, although each is a "
                    f"complete row. {_UNQUOTED_HINT} If that is one row, set `quote: true`."
                )


def format_skip_lines_hint(rows: list[list[str]], separator: str) -> str:
    """Return a hint with the `skip_lines` option that skips `rows`."""
    prefixes = [separator.join(row).rstrip(separator)[:_PREFIX_LENGTH] for row in rows]
    return f"To skip lines such as units or notes, set the source's {format_skip_lines_option(prefixes)}."


def format_skip_lines_option(prefixes: Sequence[str]) -> str:
    """Return the config line that sets `skip_lines` to `prefixes`, in backticks."""
    return f"`{dump_yaml({'skip_lines': list(prefixes)}, inline=True)[1:-1]}`"


def is_note_row(row: list[str]) -> bool:
    """Return whether `row` has no number or date, like a row of units or a footnote."""
    return not any(map(is_numeric_text, row))


def _build_width_error(location: str, rows: list[list[str]], layout: CsvLayout) -> InputError:
    """Return the error for `rows[0]`, whose width differs from the header's. `rows[1:]` are the following rows."""
    message = f"{location}: it has {len(rows[0])} cells, and the header has {len(layout.names)}. "
    if any(map(TOTAL_LABEL.fullmatch, rows[0])):
        return InputError(f"{message}It is a row of totals. {format_skip_lines_hint(rows[:1], layout.separator)}")
    message += "Check its separators and quotes."
    note_rows = list(itertools.takewhile(lambda row: len(row) != len(layout.names) and is_note_row(row), rows))
    if note_rows:
        message += f" {format_skip_lines_hint(note_rows, layout.separator)}"
    if len(rows) > 1 and all(len(row) == len(layout.names) + 1 for row in rows):
        names = dump_yaml(["rownames", *layout.names], inline=True)
        message += f" If the first cells are row names, as R writes them, set the source's `header: {names}`."
    return InputError(message)
