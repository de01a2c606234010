"""Reading the documents of a corpus: text files, or the rows of a table such as a JSON Lines file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from trainer_cli.data.encoders.tokens import Tokenizer, Tokens
from trainer_cli.data.sources.paths import find_files, find_table_files, get_format_suffix
from trainer_cli.data.tables.layout import ReadOptions, normalize_name
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.table_rows import CHARACTERS_PER_CHUNK, open_text_table
from trainer_cli.domains.language.token_cache import (
    EncodedRow,
    EncodedRows,
    EncodingJob,
    RowEncoder,
    load_encoded_rows,
    load_encoded_table,
)
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import format_count, log

DEFAULT_TEXT_COLUMN = "text"
_RECORD_SUFFIXES = frozenset({".jsonl", ".ndjson", ".parquet", ".pq"})
_FRAGMENT_CHARACTERS = 2**20  # A longer file is tokenized in fragments, so this value affects the tokens.
_CACHE_VERSION = 1  # Increase it when the same documents produce other tokens.


class Corpus(NamedTuple):
    """The concatenated tokens of all documents, and each document's token count and hash."""

    tokens: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray


class _Fragment(NamedTuple):
    text: str
    document_hash: int | None = None  # It is set on the last fragment of a document.


def is_record_corpus(path: Path) -> bool:
    """Return whether the files at `path` contain records, like JSON Lines or Parquet, instead of plain text.

    Raises `InputError` for a mixture of both. A .json file among text files, as in a source tree, counts as text.
    """
    files = find_table_files(path)
    text_files = [file for file in files if get_format_suffix(file) not in {*_RECORD_SUFFIXES, ".json"}]
    record_files = [file for file in files if get_format_suffix(file) in _RECORD_SUFFIXES]
    if text_files and record_files:
        raise InputError(
            f"{path} contains both records ({record_files[0].name}) and text files ({text_files[0].name}). "
            f"Select one format, such as with `path: {record_files[0].with_name('*' + record_files[0].suffix)}`."
        )
    return not text_files


def load_corpus(path: Path, fingerprint: str, encoder: Tokens, column: str | None, encoding: str) -> Corpus:
    """Return the tokenized documents at `path` from the token cache. A `column` makes any file a table.

    Unused columns and empty rows are logged. Raises `InputError` if the corpus has fewer than two tokens.
    """
    tokenizer = encoder.build_text_tokenizer()
    suffixes = [file.suffixes for file in find_files(path)]
    settings = (
        "text",
        _CACHE_VERSION,
        fingerprint,
        suffixes,
        column,
        encoding,
        encoder.definition,
        tokenizer.eos_token_id,
    )
    dtypes = {"tokens": tokenizer.dtype, "document_hash": np.dtype(np.uint64)}
    if column or is_record_corpus(path):
        options = ReadOptions(encoding=encoding.removesuffix("-sig"), expected=[column] if column else [])
        column = column or DEFAULT_TEXT_COLUMN
        prepare = partial(_prepare_table, tokenizer, column)
        arrays = load_encoded_table(str(path), settings, dtypes, partial(open_text_table, path, options), prepare)
        _report_unused_data(path, arrays, column)
    else:
        arrays = load_encoded_rows(str(path), settings, dtypes, partial(_open_file_job, tokenizer, path, encoding))
    if len(arrays["tokens"].values) < 2:
        raise InputError(f"{path} contains no text to train on: it has fewer than 2 tokens.")
    end_offsets = arrays["tokens"].offsets[1:][arrays["document_hash"].lengths > 0]
    return Corpus(arrays["tokens"].values, np.diff(end_offsets, prepend=0), arrays["document_hash"].values)


def _tokenize_fragment(tokenizer: Tokenizer, fragment: _Fragment) -> EncodedRow:
    tokens = tokenizer.encode(fragment.text)
    if fragment.document_hash is None:
        return {"tokens": tokens}
    if tokenizer.eos_token_id is not None:
        tokens = np.append(tokens, tokenizer.dtype.type(tokenizer.eos_token_id))
    return {"tokens": tokens, "document_hash": [fragment.document_hash]}


def _prepare_table(tokenizer: Tokenizer, column: str, table: RawTable) -> RowEncoder:
    if normalize_name(column) not in map(normalize_name, table.column_names):
        raise InputError(
            f"{table.name} has no column '{column}', only {format_truncated_list(table.column_names)}. "
            "Name the column that contains the documents in the source: `column: NAME`."
        )

    def encode_row(row: dict[str, str]) -> EncodedRow:
        text = row[column]
        return _tokenize_fragment(tokenizer, _Fragment(text, xxhash.xxh3_64_intdigest(text.encode()))) if text else {}

    return RowEncoder([column], encode_row)


def _report_unused_data(path: Path, arrays: EncodedRows, column: str) -> None:
    if unused_names := [name for name in arrays.column_names if normalize_name(name) != normalize_name(column)]:
        log.info(f"{path}: reading the column '{column}'. Unused columns: {', '.join(unused_names)}.")
    empty_row_numbers = np.flatnonzero(arrays["document_hash"].lengths == 0) + 1
    if len(empty_row_numbers):
        log.warning(
            f"{path}: skipping {format_count(len(empty_row_numbers), 'row')} with an empty '{column}': "
            f"{format_truncated_list(empty_row_numbers)}."
        )


@contextmanager
def _open_file_job(tokenizer: Tokenizer, path: Path, encoding: str) -> Iterator[EncodingJob]:
    files = find_files(path)
    fragments = (fragment for file in files for fragment in _read_fragments(file, encoding))
    fragment_count = sum(file.stat().st_size // _FRAGMENT_CHARACTERS + 2 for file in files)
    yield EncodingJob(_group_fragments(fragments), partial(_tokenize_fragment, tokenizer), fragment_count)


def _read_fragments(file: Path, encoding: str) -> Iterator[_Fragment]:
    """Yield the text of `file`, and then an empty fragment with its hash. An empty file is not a document."""
    hasher = xxhash.xxh3_64()
    text = ""
    for text in read_text_chunks(file, encoding):
        hasher.update(text.encode())
        yield _Fragment(text)
    if text:
        yield _Fragment("", hasher.intdigest())


def _group_fragments(fragments: Iterable[_Fragment]) -> Iterator[list[_Fragment]]:
    chunk: list[_Fragment] = []
    character_count = 0
    for fragment in fragments:
        if character_count >= CHARACTERS_PER_CHUNK:
            yield chunk
            chunk = []
            character_count = 0
        chunk.append(fragment)
        character_count += len(fragment.text)
    if chunk:
        yield chunk


def read_text_chunks(path: Path, encoding: str) -> Iterator[str]:
    """Yield a file's text in chunks that end at line boundaries. Raises `InputError` if it cannot be decoded."""
    try:
        with path.open(encoding=encoding) as file:
            while chunk := file.read(_FRAGMENT_CHARACTERS) + file.readline(_FRAGMENT_CHARACTERS):
                yield chunk
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"Cannot decode {path} with encoding={encoding}: {error}. Save it as UTF-8, or set `encoding`."
        ) from None
