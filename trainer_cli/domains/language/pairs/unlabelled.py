"""Reading the texts or the pairs that an embedding model or a reranker predicts on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from trainer_cli.data.item_formats import ItemFormat, build_union_type
from trainer_cli.data.rows import Rows
from trainer_cli.data.sources.paths import find_table_files, get_format_suffix
from trainer_cli.data.tables.frames import is_frame
from trainer_cli.data.tables.layout import ReadOptions, normalize_name
from trainer_cli.data.tables.raw_table import IN_MEMORY_TABLE_NAME, TABLE_SUFFIXES, RawTable
from trainer_cli.domains.language.embedding.tokens import EmbeddingTokens
from trainer_cli.domains.language.pairs.columns import PairColumns, detect_pair_columns
from trainer_cli.domains.language.pairs.rows import Columns, TokenizedRows, build_text_pair_rows
from trainer_cli.domains.language.pairs.table import read_column, read_single_texts, read_text_lists
from trainer_cli.domains.language.text_records import read_text_chunks
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log

_ROWS_PER_CHUNK = 16_384
_TEXT_COLUMN_NAMES = ("text", "sentence")


@dataclass
class UnlabelledReader:
    """Builds samples of one text or of a pair. A reranker, whose `encoder` is None, reads only pairs.

    Attributes:
        reads_single_texts: Whether pairs are not accepted.
        column: The column of single texts. By default it is detected.
        prompt_name: The prompt of single texts. By default it is that of the column in training, or the model's.
    """

    path: Path
    read_options: ReadOptions
    training_columns: PairColumns
    keep: list[str]
    encoder: EmbeddingTokens | None
    reads_single_texts: bool = False
    column: str | None = None
    prompt_name: str | None = None

    def get_item_format(self) -> ItemFormat:
        """Return the format of a text, of a list of two texts, or of an object with the two columns."""
        pair_type: Any = Annotated[list[str], Field(min_length=2, max_length=2)] | dict[str, str]
        expected = "a list of two strings, or an object with a string for each column"
        if self.encoder:
            return ItemFormat(build_union_type(str | pair_type, f"a string, {expected}"), "A text to embed.")
        return ItemFormat(build_union_type(pair_type, expected), ["A query.", "A passage to score."])

    def build_item_rows(self, items: Sequence[Any]) -> Rows:
        """Return the samples of a data frame, or of items that are all strings or all pairs."""
        if is_frame(items):
            with closing(RawTable(IN_MEMORY_TABLE_NAME).read_frame(items)) as table:
                return next(self._iterate_table_rows(table, table.row_count))
        texts = [self._parse_item(item, index) for index, item in enumerate(items)]
        if len(set(map(len, texts))) > 1:
            raise InputError(
                f"`items` contains both single texts and pairs: {sum(len(text) == 1 for text in texts)} of the "
                f"{len(texts)} are single. Pass each type in a separate call."
            )
        return self._build_rows(np.arange(len(texts)), texts, {}, self.prompt_name)

    def _parse_item(self, item: Any, index: int) -> Sequence[str]:
        texts = [item]
        if isinstance(item, Mapping):
            texts = [item[name] for name in self._select_columns(list(item), f"Item {index}")]
        elif isinstance(item, list | tuple) and len(item) == 2:
            texts = list(item)
        expected_counts = (2,) if self.encoder is None else (1,) if self.reads_single_texts else (1, 2)
        if len(texts) not in expected_counts or not all(isinstance(text, str) for text in texts):
            expected = " or ".join(("a string", "a pair of strings")[text_count - 1] for text_count in expected_counts)
            raise InputError(f"Item {index} must be {expected}; got {item!r:.80}.")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"Item {index} is not valid Unicode: {error.reason}.") from None
        return texts

    def iterate_file_rows(self) -> Iterator[Rows]:
        """Yield the rows of a table, or the lines of text files, in chunks."""
        files = find_table_files(self.path)
        if self.encoder is None or self.column or any(get_format_suffix(file) in TABLE_SUFFIXES for file in files):
            with closing(RawTable(str(self.path), nested=True).read_files(files, self.read_options)) as table:
                yield from self._iterate_table_rows(table, _ROWS_PER_CHUNK)
            return
        if self.keep:
            raise InputError(f"--keep {self.keep[0]} requires a table, but {self.path} has one text on each line.")
        line_count = 0
        for lines in _iterate_line_chunks(files):
            ids = np.arange(line_count, line_count + len(lines))
            yield self._build_rows(ids, [(line,) for line in lines], {}, self.prompt_name)
            line_count += len(lines)
        if not line_count:
            raise InputError(f"{self.path} contains no text.")

    def _iterate_table_rows(self, table: RawTable, chunk_size: int) -> Iterator[Rows]:
        names = self._select_columns(table.column_names, table.name)
        prompt_name = self.prompt_name
        if self.encoder and len(names) == 1:
            prompt_name = prompt_name or self.encoder.column_prompts.get(normalize_name(names[0]))
            if prompt := self.encoder.get_prompt(prompt_name):
                log.info(f"{table.name}: the texts of '{names[0]}' get the prompt {prompt!r}.")
        for start in range(0, table.row_count, chunk_size):
            rows = range(start, min(start + chunk_size, table.row_count))
            indices, texts = zip(*_iterate_samples(table, names, rows), strict=True)
            kept_values = {name: read_column(table, name, rows) for name in self.keep}
            kept_columns = {name: [values[index] for index in indices] for name, values in kept_values.items()}
            yield self._build_rows(start + np.array(indices), texts, kept_columns, prompt_name)

    def _select_columns(self, column_names: list[str], location: str) -> list[str]:
        """Return the column of single texts, or the two of a pair. Training's columns have precedence."""
        if self.column:
            return [self.column]
        names = {normalize_name(name): name for name in column_names}
        anchor, positive = (
            names.get(normalize_name(name or ""))
            for name in (self.training_columns.anchor, self.training_columns.positive)
        )
        columns = detect_pair_columns(column_names, PairColumns(anchor, positive), ())
        pair_names = [name for name in (columns.anchor, columns.positive) if name]
        if len(pair_names) == 2 and not self.reads_single_texts:
            return pair_names
        text_names = [names[name] for name in _TEXT_COLUMN_NAMES if name in names] or pair_names or column_names
        if self.encoder and len(text_names) == 1:
            return text_names
        hint = "Name the one to embed with `trainer embed --column`."
        if self.encoder is None:
            hint = f"The model requires '{self.training_columns.anchor}' and '{self.training_columns.positive}'."
        raise InputError(f"{location} has the columns {format_truncated_list(column_names, 20)}. {hint}")

    def _build_rows(
        self, ids: np.ndarray, texts: Sequence[Sequence[str]], kept_columns: Columns, prompt_name: str | None
    ) -> Rows:
        if self.encoder is None:
            return build_text_pair_rows({"id": ids}, kept_columns, texts, self.training_columns)
        prompt_names = self.encoder.pair_prompt_names if len(texts[0]) == 2 else [prompt_name]
        return TokenizedRows({"id": ids}, kept_columns, texts, self.encoder, prompt_names)


def _iterate_samples(table: RawTable, names: list[str], rows: range) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each sample's index in `rows`, and its texts. A pair with a list has a sample for each item."""
    first_texts = read_single_texts(table, names[0], rows)
    if len(names) == 1:
        yield from enumerate(zip(first_texts))
        return
    for index, second_texts in enumerate(read_text_lists(table, names[1], rows)):
        for text in second_texts or [""]:
            yield index, (first_texts[index], text)


def _iterate_line_chunks(files: list[Path]) -> Iterator[list[str]]:
    """Yield all lines of `files`. An empty one is kept, so that each embedding has the index of its line."""
    for file in files:
        partial_line = ""
        for chunk in read_text_chunks(file, "utf-8-sig"):
            *lines, partial_line = (partial_line + chunk).split("\n")
            if lines:
                yield lines
        if partial_line:
            yield [partial_line]
