"""Detection of a delimited file's separator and header row. DuckDB's own sniffer fails on title rows."""

import csv
import gzip
import itertools
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from trainer_cli.data.tables.value_formats import MISSING_MARKERS
from trainer_cli.errors import InputError, format_truncated_list

MAX_COLUMNS = 5000
MAX_LINE_BYTES = 2**21
_MIN_SAMPLE_LINES = 30
_MAX_SAMPLE_LINES = 200
_SAMPLE_BYTES = 2**19
INVISIBLE_CHARACTERS = "\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"  # Text copied from a web page has them.
_INVISIBLE_CHARACTER_REMOVAL = str.maketrans("", "", INVISIBLE_CHARACTERS)
_DEFAULT_SEPARATORS = ",;\t|"
_NUMERIC_TEXT = re.compile(r"\s*[-+($€£]*[.,]?\d[\d.,:/ T-]*([eE][-+]?\d+)?[%)]?\s*")
_MISDECODED_UTF8 = re.compile("Ã[\x80-¿]|ï»¿")


@dataclass(frozen=True)
class CsvLayout:
    """The detected structure of a delimited file."""

    separator: str
    header_row: int
    names: tuple[str, ...]
    has_header: bool = True  # If false, `header_row` is the first data row.
    is_quoted: bool = True  # If false, a double quote is an ordinary character.
    end_row: int | None = None  # The index of the first row below the table, if the file has footnotes.
    has_multi_line_head: bool = False  # Whether a cell in the rows up to `header_row` has a line break.

    @property
    def needs_normalization(self) -> bool:
        """Whether DuckDB would misread the file. It takes the first line break, even if quoted, as the line ending."""
        return self.end_row is not None or self.has_multi_line_head

    def get_header_cells(self) -> list[tuple[int, str]]:
        """Return the `(index, name)` pairs by which a repeated header is recognized, as in concatenated files."""
        return [(index, name) for index, name in enumerate(self.names) if not is_numeric_text(name)][-3:]


@dataclass(frozen=True)
class ReadOptions:
    """A source's options for reading its table files."""

    encoding: str = "utf-8"
    separator: str | None = None
    header: bool | list[str] | None = None
    sheet: str | None = None
    expected: Collection[str] = ()  # Columns that the file must have. They help to find the header row and the sheet.
    optional: Collection[str] = ()  # Columns of `header` that may be absent, such as the target at prediction time.
    quote: bool | None = None  # Whether double quotes enclose cells. By default they do, unless that is ambiguous.
    skip_lines: tuple[str, ...] = ()  # The prefixes of lines that are not rows of the table.


def normalize_name(name: str) -> str:
    """Return a name or category with its Unicode form, letter case and whitespace normalized."""
    if not name.isascii():
        name = name.translate(_INVISIBLE_CHARACTER_REMOVAL)
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def is_numeric_text(text: str) -> bool:
    """Return whether `text` resembles a number, a date or a time."""
    return bool(_NUMERIC_TEXT.fullmatch(text))


def build_csv_reader(lines: Iterable[str], separator: str, is_quoted: bool, strict: bool = False) -> Any:
    """Return a `csv.reader` over `lines`."""
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=quoting, strict=strict)


def is_skipped_row(row: list[str], separator: str, options: ReadOptions) -> bool:
    """Return whether the cells of `row`, joined by `separator`, start with one of `options.skip_lines`."""
    return bool(options.skip_lines) and separator.join(row).startswith(options.skip_lines)


def detect_csv_layout(path: Path, options: ReadOptions, display_path: Path) -> CsvLayout:
    """Return the layout of the file at `path`. Error messages refer to the file as `display_path`.

    Raises InputError if the file is empty, binary or too wide, or appears to have no header and `header` is not set.
    """
    lines = _read_sample_lines(path, options.encoding)
    has_header = options.header in (None, True)
    expected_names = {normalize_name(name) for name in options.expected if name and has_header}
    candidates = [
        _evaluate_separator(lines, separator, expected_names, options)
        for separator in options.separator or _DEFAULT_SEPARATORS
    ]
    if not any(candidates):
        raise InputError(f"{display_path} is empty.")
    _, layout = max(filter(None, candidates), key=lambda candidate: candidate[0])
    width = len(layout.names)
    if width > MAX_COLUMNS:
        raise InputError(
            f"{display_path} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Use the `arrays` source instead."
        )
    rows = _parse_sample_rows(lines, layout.separator, options)
    head_text = "".join("".join(row) for index, row in rows.items() if index <= layout.header_row)
    layout = replace(layout, has_multi_line_head="\n" in head_text or "\r" in head_text)
    complete_rows = {index: row for index, row in rows.items() if len(row) == width}
    if not has_header:
        first_index = next(
            index for index, row in complete_rows.items() if count_filled_cells(row) > 1 or index >= layout.header_row
        )
        names = _build_column_names(width, options, display_path)
        return replace(layout, header_row=first_index, names=names, has_header=False)
    data_rows = [row for row in complete_rows.values() if tuple(row) != layout.names]
    if options.header is None and _resembles_data_row(layout.names, data_rows):
        raise InputError(
            f"{display_path} appears to have no header: its first row, {format_truncated_list(layout.names, 5)}, "
            "resembles the data rows. Set the source's `header` to false to number the columns from 1, "
            "or to true if those are the column names."
        )
    return layout


def _build_column_names(width: int, options: ReadOptions, path: Path) -> tuple[str, ...]:
    if not isinstance(options.header, list):
        return tuple(str(index + 1) for index in range(width))
    if width == len(options.header):
        return tuple(options.header)
    optional_names = set(map(normalize_name, options.optional))
    required_names = tuple(name for name in options.header if normalize_name(name) not in optional_names)
    if width != len(required_names):
        raise InputError(f"{path} has {width} columns and no header, but {len(options.header)} columns are expected.")
    return required_names


def _resembles_data_row(header: tuple[str, ...], rows: list[list[str]]) -> bool:
    """Return whether the candidate `header` matches the column types and categories of the data `rows`."""
    numeric_names = []
    repeats_a_category = False
    for name, *column in zip(header, *rows, strict=True):
        cells = [cell for cell in map(normalize_name, column) if cell not in MISSING_MARKERS]
        if not cells or normalize_name(name) in MISSING_MARKERS:
            continue
        if sum(map(is_numeric_text, cells)) > len(cells) / 2:
            if not is_numeric_text(name):
                return False
            numeric_names.append(name)
        elif normalize_name(name) in cells:
            repeats_a_category = len(rows) >= 5
        elif len(set(cells)) < len(cells) / 5:  # The column is categorical, and `name` is none of its categories.
            return False
    return repeats_a_category or (bool(numeric_names) and not _is_name_sequence(numeric_names))


def _is_name_sequence(names: list[str]) -> bool:
    """Return whether numeric `names` form a sequence such as years, wavelengths or pandas' default column labels."""
    try:
        steps = [number - previous_number for previous_number, number in itertools.pairwise(map(float, names))]
    except ValueError:
        return len(names) > 2 and len({len(name) for name in names}) == 1 and names == sorted(set(names))
    has_constant_step = set(steps) <= {1} or (len(steps) > 1 and len(set(steps)) == 1 and steps[0] > 0)
    if has_constant_step and all(name.strip().isdecimal() for name in names):
        return True
    return len(steps) > 7 and (min(steps) > 0 or max(steps) < 0)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open a text file, which may be compressed with gzip. Raise InputError if it cannot be decoded."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="") as file:
            yield file
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} is not {encoding} text. Save it as CSV (UTF-8), "
            "or set the source's `encoding`, for example to cp1252 or utf-16."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"Cannot decompress {path}: {error}.") from None


def _read_sample_lines(path: Path, encoding: str) -> list[str]:
    lines: list[str] = []
    total_length = 0
    with open_text(path, encoding) as file:
        while len(lines) < _MAX_SAMPLE_LINES and (len(lines) < _MIN_SAMPLE_LINES or total_length < _SAMPLE_BYTES):
            line = file.readline(MAX_LINE_BYTES)
            if not line:
                break
            lines.append(line)
            total_length += len(line)
    if encoding != "utf-8" and any(map(_MISDECODED_UTF8.search, lines)):
        raise InputError(f"{path} is UTF-8, but the source's `encoding` is {encoding}. Set it to utf-8.")
    if any(len(line) == MAX_LINE_BYTES or "\0" in line for line in lines):
        raise InputError(f"{path} is not a table: it has binary content, or a line of over 2 MB.")
    return lines


def _parse_sample_rows(lines: list[str], separator: str, options: ReadOptions) -> dict[int, list[str]]:
    """Return the rows that are neither blank nor skipped, by their index in the file."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES * _MAX_SAMPLE_LINES))
    rows = enumerate(build_csv_reader(lines, separator, options.quote is not False))
    return {
        index: row for index, row in rows if count_filled_cells(row) and not is_skipped_row(row, separator, options)
    }


def _evaluate_separator(
    lines: list[str], separator: str, expected_names: set[str], options: ReadOptions
) -> tuple[tuple[float, ...], CsvLayout] | None:
    """Return a sort key that ranks `separator` on `lines`, and the resulting layout, or None if there are no rows."""
    rows = _parse_sample_rows(lines, separator, options)
    if not rows:
        return None
    width_counts = Counter(map(len, rows.values()))
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width))
    max_filled_count = max(count_filled_cells(row) for row in rows.values() if len(row) == modal_width)

    def rank_header_candidate(index: int) -> tuple[int, bool]:
        row = rows[index]
        filled_count = count_filled_cells(row)
        # A title row may be padded with separators, and pandas leaves the first column name blank.
        is_complete = filled_count >= max_filled_count or (filled_count == max_filled_count - 1 and not row[0].strip())
        is_plausible = len(row) == modal_width and (is_complete or filled_count > max(2, max_filled_count / 2))
        return len(expected_names & set(map(normalize_name, row))), is_plausible

    header_index = max(rows, key=rank_header_candidate)
    header = rows[header_index]
    matched_name_count, _ = rank_header_candidate(header_index)
    consistent_count = sum(len(row) == len(header) for index, row in rows.items() if index >= header_index)
    sort_key = (matched_name_count, len(header) > 1, consistent_count / len(rows), len(header))
    return sort_key, CsvLayout(separator, header_index, tuple(header), is_quoted=options.quote is not False)


def count_filled_cells(row: list[str]) -> int:
    """Return the number of cells that are not blank."""
    return sum(bool(cell.strip()) for cell in row)
