"""Reading CoNLL files: one token on each line, and a blank line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainer_cli.data import limits
from trainer_cli.data.sources.paths import get_format_suffix
from trainer_cli.data.tables.layout import open_text
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES
from trainer_cli.domains.language.entities.columns import TAG_NAMES, TOKEN_NAMES
from trainer_cli.domains.language.entities.documents import (
    OUTSIDE_TAG,
    TAG_PATTERN,
    AnnotationError,
    AnnotationParser,
    Document,
    join_tokens,
)
from trainer_cli.domains.language.table_rows import raise_row_errors
from trainer_cli.errors import InputError
from trainer_cli.utils.log import log

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_DOCUMENT_MARKER = "-DOCSTART-"
_COMMENT_PATTERN = re.compile(r"#(\s|[\w.]+ ?=)")
_NEW_DOCUMENT_PATTERN = re.compile(r"# ?newdoc\b")  # CoNLL-U's equivalent of `_DOCUMENT_MARKER`.
_INDEX_PATTERN = re.compile(r"\d+([-.]\d+)?")  # CoNLL-U has ranges for contractions, and decimals for empty nodes.
_QUOTED_FIELD_PATTERN = re.compile(r'"((?:[^"]|"")*)"')
_SNIFFED_CHARACTER_COUNT = 2**16
_MIN_TAG_FRACTION = 0.9


class _Line(NamedTuple):
    number: int
    fields: list[str]


def is_conll_file(path: Path, encoding: str) -> bool:
    """Return whether `path` has a CoNLL file suffix, or starts with sentences that have a column of tags."""
    suffix = get_format_suffix(path)
    if suffix in _SUFFIXES or (suffix in TABLE_SUFFIXES and suffix != ".tsv"):
        return suffix in _SUFFIXES
    try:
        with open_text(path, encoding) as file:
            lines = file.read(_SNIFFED_CHARACTER_COUNT).strip().splitlines()
    except InputError:  # It is not text in this encoding.
        return False
    rows = [list(map(_unquote_field, line.split())) for line in lines if line.strip() and not line.startswith("#")]
    if not rows or (suffix == ".tsv" and all(map(str.strip, lines))):
        return False
    # Words such as `I` and `U-turn` match TAG_PATTERN, so also require equal column counts and an `O` tag.
    column_count, row_count = Counter(map(len, rows)).most_common(1)[0]
    regular_rows = [row for row in rows if len(row) == column_count]
    has_outside_tag = any(
        row[index] == OUTSIDE_TAG for index in _find_tag_columns(regular_rows) for row in regular_rows
    )
    return has_outside_tag and row_count > max(1, _MIN_TAG_FRACTION * len(rows))


def _unquote_field(value: str) -> str:
    match = _QUOTED_FIELD_PATTERN.fullmatch(value)
    return match[1].replace('""', '"') if match else value


def _has_csv_quoting(rows: list[list[str]]) -> bool:
    """Return whether each field with a quote is quoted as in CSV, and one has an escaped quote or every row has one."""
    matches = [_QUOTED_FIELD_PATTERN.fullmatch(value) for row in rows for value in row if '"' in value]
    has_escaped_quote = any(match and '"' in match[1] for match in matches)
    return all(matches) and (has_escaped_quote or all(any('"' in value for value in row) for row in rows))


def _find_tag_columns(rows: list[list[str]]) -> list[int]:
    """Return the indices of the columns after the first in which nearly all values are tags."""
    tag_counts = Counter(
        index for row in rows for index, value in enumerate(row) if index and TAG_PATTERN.fullmatch(value)
    )
    return sorted(index for index, count in tag_counts.items() if count > _MIN_TAG_FRACTION * len(rows))


def _has_leading_tags(rows: list[list[str]]) -> bool:
    """Return whether the first column has the tags, as in the MIT movie and restaurant corpora."""
    has_outside_tag = any(row[0] == OUTSIDE_TAG for row in rows)
    return has_outside_tag and all(TAG_PATTERN.fullmatch(row[0]) for row in rows) and not _find_tag_columns(rows)


@dataclass
class ConllReader:
    """Reads one file. `token_column` and `tag_column` count from 1. They and `quote` are detected if they are None."""

    path: Path
    encoding: str
    token_column: int | None
    tag_column: int | None
    quote: bool | None  # Whether fields are quoted as in CSV.

    def read_documents(self, parser: AnnotationParser | None) -> list[Document]:
        """Return the sentences, with no entities if `parser` is None. Raise `InputError` for invalid lines."""
        sentences, column_count = self._read_sentences()
        rows = [line.fields for _, lines in sentences for line in lines]
        has_indices = all(_INDEX_PATTERN.fullmatch(row[0]) for row in rows) and column_count > 1
        has_leading_tags = column_count == 2 and self.tag_column in (None, 1) and _has_leading_tags(rows)
        token_index = (self.token_column or 1 + (has_indices or has_leading_tags)) - 1
        tag_index = self._select_tag_column(rows, has_indices, token_index) if parser else token_index
        if max(token_index, tag_index) >= column_count:
            raise InputError(
                f"{self.path} has {column_count} columns, but token_column={self.token_column} and "
                f"tag_column={self.tag_column}."
            )
        if parser and column_count > 2 + has_indices:
            log.info(
                f"{self.path}: reading token_column={token_index + 1} and tag_column={tag_index + 1}. "
                f"The others of the {column_count} columns are unused."
            )
        documents = []
        errors: list[str] = []
        for group, lines in sentences:
            word_lines = [line for line in lines if not has_indices or line.fields[0].isdecimal()]
            tokens = [line.fields[token_index] for line in word_lines]
            location = f"{self.path}, line {lines[0].number}"
            if parser is None:
                documents.append(join_tokens(tokens, location))
                continue
            try:
                document = parser.parse_tagged_tokens(tokens, [line.fields[tag_index] for line in word_lines], location)
            except AnnotationError:
                errors += _iterate_tag_errors(word_lines, tag_index, parser)
                continue
            document.group = group
            documents.append(document)
        raise_row_errors(str(self.path), errors)
        return documents

    def _read_sentences(self) -> tuple[list[tuple[str | None, list[_Line]]], int]:
        """Return each sentence's document and lines, without comments and a header, and the number of columns."""
        limits.check_gzip_file(self.path)
        with open_text(self.path, self.encoding) as file:
            raw_lines = [text.rstrip() for text in file]
        token_lines = [text for text in raw_lines if text and not _COMMENT_PATTERN.match(text)]
        if not token_lines:
            raise InputError(f"{self.path} contains no tokens.")
        has_tabs = 2 * sum("\t" in text for text in token_lines) > len(token_lines)

        def split_fields(text: str, is_quoted: bool) -> list[str]:
            fields = [value.strip(" ") for value in text.split("\t")] if has_tabs else re.findall(r"[^ \t]+", text)
            return list(map(_unquote_field, fields)) if is_quoted else fields

        rows = [split_fields(text, is_quoted=False) for text in token_lines]
        is_quoted = _has_csv_quoting(rows) if self.quote is None else self.quote
        if is_quoted:
            rows = [split_fields(text, is_quoted) for text in token_lines]
        column_count = Counter(map(len, rows)).most_common(1)[0][0]
        tag_indices = _find_tag_columns(rows)
        is_numbered = column_count > 1 and all(_INDEX_PATTERN.fullmatch(row[0]) for row in rows if row)

        def is_comment(text: str, fields: list[str]) -> bool:
            """Return whether the line is a comment, which may have as many fields as the line of the token `#`."""
            if not _COMMENT_PATTERN.match(text):
                return False
            if is_numbered or len(fields) != column_count or " = " in text:
                return True
            return bool(tag_indices) and not any(TAG_PATTERN.fullmatch(fields[index]) for index in tag_indices)

        sentences: list[tuple[str | None, list[_Line]]] = []
        errors = []
        group = None
        for has_text, block in itertools.groupby(enumerate(raw_lines, 1), lambda item: bool(item[1])):
            lines: list[_Line] = []
            for line_number, text in block if has_text else ():
                fields = split_fields(text, is_quoted)
                is_header = line_number == 1 and fields[0].lower() in TOKEN_NAMES and fields[-1].lower() in TAG_NAMES
                if fields[0].startswith(_DOCUMENT_MARKER) or _NEW_DOCUMENT_PATTERN.match(text):
                    group = f"{self.path.name}:{line_number}"
                elif (not lines and is_comment(text, fields)) or is_header:
                    continue
                elif len(fields) == column_count:
                    lines.append(_Line(line_number, fields))
                else:
                    errors.append(
                        f"line {line_number}: expected {column_count} columns, as on most lines; got {text!r:.80}."
                    )
            if lines:
                sentences.append((group, lines))
        raise_row_errors(str(self.path), errors)
        return sentences, column_count

    def _select_tag_column(self, rows: list[list[str]], has_indices: bool, token_index: int) -> int:
        if self.tag_column:
            return self.tag_column - 1
        if rows and len(rows[0]) == 2 and token_index == 1 and not has_indices:
            return 0
        candidates = _find_tag_columns(rows)
        # In CoNLL-2003 the last tag column has the entities. In numbered formats it may have nested entities instead.
        if len(candidates) == 1 or (candidates and not has_indices):
            return candidates[-1]
        if rows and len(rows[0]) == 2 + has_indices:
            return len(rows[0]) - 1
        raise InputError(
            f"{self.path} has {len(candidates)} columns of tags such as O and B-PER, in lines such as "
            f"{rows[:1]!r:.120}. Set `tag_column` to the number of the column to train on, counting from 1."
        )


def _iterate_tag_errors(lines: list[_Line], tag_index: int, parser: AnnotationParser) -> Iterator[str]:
    for line in lines:
        try:
            parser.parse_tag(line.fields[tag_index])
        except AnnotationError as error:
            yield f"line {line.number}: {error}"
