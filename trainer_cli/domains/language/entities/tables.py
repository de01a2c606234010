"""Reading documents from a table."""

import glob
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import duckdb

from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.workbooks import check_text_is_as_displayed
from trainer_cli.domains.language.entities.annotation_tools import ANSWER_COLUMN, parse_span_row, read_text
from trainer_cli.domains.language.entities.columns import ARRAY_COLUMN, NER_ANNOTATOR_COLUMNS, EntityColumns
from trainer_cli.domains.language.entities.documents import AnnotationError, AnnotationParser, Document, join_tokens
from trainer_cli.domains.language.list_cells import parse_json_cell, parse_sequence_cell
from trainer_cli.domains.language.pairs.table import read_column
from trainer_cli.domains.language.table_rows import raise_row_errors
from trainer_cli.errors import InputError

_ROWS_PER_CHUNK = 4096
_MAX_ROW_ERRORS = 100


def unnest_examples(table: RawTable) -> RawTable:
    """Return `table`, or if it is an export of NER Annotator, close it and return a row for each example."""
    if set(table.column_names) != NER_ANNOTATOR_COLUMNS:
        return table
    with closing(table):
        cells = read_column(table, "annotations")
    records = []
    for cell in cells:
        examples = parse_json_cell(cell)
        if not isinstance(examples, list) or not examples:
            raise InputError(f"{table.name}: 'annotations' must be a list of examples; got {cell!r:.80}.")
        records += [{ARRAY_COLUMN: "" if example is None else json.dumps(example)} for example in examples]
    return RawTable(table.name, nested=True).read_records(records)


def list_used_columns(table: RawTable, columns: EntityColumns, kept_names: Sequence[str]) -> list[str]:
    """Return the names of the columns that `iterate_table_documents` reads."""
    has_answers = columns.spans and ANSWER_COLUMN in table.column_names
    return [*columns.to_options().values(), *kept_names, *([ANSWER_COLUMN] if has_answers else [])]


def iterate_table_documents(
    table: RawTable, columns: EntityColumns, kept_names: Sequence[str], parser: AnnotationParser | None
) -> Iterator[Document]:
    """Yield the documents, with no entities if `parser` is None. Raise `InputError` for the rows that are invalid."""
    for path, options, layout in table.workbooks:
        check_text_is_as_displayed(path, options, layout, [str(columns.text or columns.tokens)])
    errors = []
    for row_index, rows in _iterate_document_rows(table, list_used_columns(table, columns, kept_names), columns):
        location = f"data row {row_index + 1}"
        try:
            document = _parse_document(rows, columns, parser, f"{table.name}, {location}")
        except AnnotationError as error:
            errors.append(f"{location}: {error}")
            if len(errors) == _MAX_ROW_ERRORS:
                raise_row_errors(table.name, errors, is_complete=False)
            continue
        if document:
            document.columns = {name: rows[0][name] for name in kept_names}
            yield document
        elif parser:
            parser.skipped_locations.append(f"{table.name}, {location}")
    raise_row_errors(table.name, errors)


def _iterate_document_rows(
    table: RawTable, names: list[str], columns: EntityColumns
) -> Iterator[tuple[int, list[dict[str, str]]]]:
    """Yield the index of each document's first row, and its rows. An empty `sentence` continues the previous one."""
    first_index = 0
    rows: list[dict[str, str]] = []
    for start in range(0, table.row_count, _ROWS_PER_CHUNK):
        chunk = [read_column(table, name, range(start, start + _ROWS_PER_CHUNK)) for name in names]
        for index, values in enumerate(zip(*chunk, strict=True), start):
            row = dict(zip(names, values, strict=True))
            sentence_id = row[columns.sentence].strip() if columns.sentence else ""
            if rows and not (columns.sentence and sentence_id in ("", rows[0][columns.sentence].strip())):
                yield first_index, rows
                first_index = index
                rows = []
            rows.append(row)
    yield first_index, rows


def _parse_document(
    rows: list[dict[str, str]], columns: EntityColumns, parser: AnnotationParser | None, location: str
) -> Document | None:
    def read_sequence(name: str) -> list[Any]:
        return [row[name].strip() for row in rows] if columns.sentence else parse_sequence_cell(rows[0][name])

    if columns.tokens:
        tokens = read_sequence(columns.tokens)
        check_tokens(tokens)
        if parser and columns.tags:
            return parser.parse_tagged_tokens(tokens, read_sequence(columns.tags), location)
        return join_tokens(tokens, location)
    if parser and columns.spans:
        return parse_span_row(rows[0], columns, parser, location)
    return Document(read_text(rows[0], columns), location)


def check_tokens(tokens: Sequence[Any]) -> None:
    """Raise `AnnotationError` unless each of `tokens` is a string of valid Unicode."""
    for token in tokens:
        if not isinstance(token, str) or token.encode(errors="ignore").decode() != token:
            raise AnnotationError(f"expected a string of valid Unicode; got {token!r:.80}.")


def read_parquet_tag_names(table: RawTable, file: Path, column_name: str) -> list[str] | None:
    """Return the class names that the datasets library stores for a column of indices, or None if there are none."""
    query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'huggingface'"
    with suppress(duckdb.Error, ValueError, LookupError, TypeError, RecursionError):
        metadata = table.connection.execute(query, [glob.escape(str(file))]).fetchall()[0][0]
        feature = json.loads(metadata)["info"]["features"][column_name]
        return list((feature[0] if isinstance(feature, list) else feature["feature"])["names"])
    return None
