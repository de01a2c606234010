"""The `tagged_text` source: CoNLL files, tables of tagged tokens, and tables of texts with character spans."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from trainer_cli.config.schema import Count, SplitChoice, TrainerConfig
from trainer_cli.data import limits
from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.data.item_formats import ItemFormat, build_union_type
from trainer_cli.data.pretrained import load_model_config
from trainer_cli.data.schema import DataSpec, TargetKind, TensorSpec
from trainer_cli.data.sources.base import Source
from trainer_cli.data.sources.paths import find_table_files, get_format_suffix, is_documentation_file
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.frames import is_frame
from trainer_cli.data.tables.layout import ReadOptions, normalize_name, open_text
from trainer_cli.data.tables.raw_table import IN_MEMORY_TABLE_NAME, TABLE_SUFFIXES, RawTable
from trainer_cli.domains.language.entities import tables
from trainer_cli.domains.language.entities.columns import EntityColumns, detect_columns
from trainer_cli.domains.language.entities.conll import ConllReader, is_conll_file
from trainer_cli.domains.language.entities.documents import (
    AnnotationError,
    AnnotationParser,
    Document,
    TagScheme,
    join_tokens,
)
from trainer_cli.domains.language.entities.rows import WindowRows
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.entities.task import TASK_NAME
from trainer_cli.domains.language.entities.tokens import WindowTokens, WordUnit, get_window_tokens
from trainer_cli.domains.language.model_tokenizer import ModelTokenizer
from trainer_cli.domains.language.pairs.text_keys import compute_text_keys
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.arrays import find_connected_rows
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files
from trainer_cli.utils.log import log

MAX_LABEL_COUNT = 5000
_DOCUMENTS_PER_CHUNK = 4096
_MAX_GROUP_FRACTION = 0.1  # If a group exceeds this fraction of the documents, only duplicates are grouped.


@declare_capabilities(Capability.BUILT_IN)
class TaggedTextSource(Source):
    """Texts with entities, for `token_classification`: CoNLL files, `tokens` with `tags`, or `text` with `spans`.

    Those options name a table's columns, and conventional names are detected. With `sentence`, each row has one token.
    `token_column` and `tag_column` number a CoNLL file's columns from 1. `tag_names` names integer tags. A text of more
    than `max_length` tokens is read in windows that share `overlap` tokens.
    """

    path_options = ("path",)
    file_options = ("separator",)
    supports_folds = False

    def __init__(
        self,
        path: Path,
        tokens: str | None = None,
        tags: str | None = None,
        text: str | None = None,
        spans: str | None = None,
        sentence: str | None = None,
        token_column: Count | None = None,
        tag_column: Count | None = None,
        scheme: TagScheme = "iob",
        tag_names: list[str] | None = None,
        ignore_labels: list[str] | None = None,
        unit: WordUnit = "word",
        max_length: Count | None = None,
        overlap: Annotated[int, Field(ge=0)] | None = None,
        tokenizer: str | None = None,
        revision: str | None = None,
        keep: list[str] | None = None,
        header: list[str] | None = None,
        quote: bool | None = None,
        sheet: str | None = None,
        separator: str | None = None,
        encoding: str = "utf-8",
        skip_lines: list[Annotated[str, Field(min_length=1)]] | None = None,
    ) -> None:
        self.path = path
        self.columns = EntityColumns(text, spans, tokens, tags, sentence)
        self.token_column = token_column
        self.tag_column = tag_column
        self.scheme = scheme
        self.tag_names = tag_names
        self.ignore_labels = ignore_labels or []
        self.unit = unit
        self.max_length = max_length
        self.overlap = overlap
        self.tokenizer = tokenizer
        self.revision = revision
        self.keep = keep or []
        label_names = [name for name in (tags, spans) if name]
        self.read_options = ReadOptions(
            encoding, separator, header, sheet, optional=label_names, quote=quote, skip_lines=tuple(skip_lines or ())
        )

    def bind_config(self, config: TrainerConfig) -> None:
        model_tokenizer = ModelTokenizer.from_encoder_config(config)
        if self.tokenizer is None:
            self.tokenizer = model_tokenizer.name
            self.revision = model_tokenizer.revision

    def list_files(self) -> list[Path]:
        return select_data_files(find_table_files(self.path))

    def fingerprint(self) -> str:
        return digest_files(self.list_files())

    def is_table_file(self, file: Path) -> bool:
        return get_format_suffix(file) in TABLE_SUFFIXES and not is_conll_file(file, self.read_options.encoding)

    def open_table(self, file: Path, max_rows: int | None = None) -> closing[RawTable]:
        table = RawTable(str(file), nested=True, max_rows=max_rows).read_files([file], self.read_options)
        return closing(tables.unnest_examples(table))

    @cached_property
    def documents(self) -> list[Document]:
        """The labelled documents. The first access reads the files."""
        return list(self._iterate_documents(is_labelled=True, kept_names=self.keep))

    def _iterate_documents(self, is_labelled: bool, kept_names: Sequence[str]) -> Iterator[Document]:
        encoding = self.read_options.encoding
        for file in self.list_files():
            parser = AnnotationParser(self.scheme, self.tag_names, self.ignore_labels) if is_labelled else None
            if self.is_table_file(file):
                with self.open_table(file) as table:
                    yield from self._iterate_table_documents(table, kept_names, parser)
            elif kept_names:
                raise InputError(f"{file} is not a table, so it has no column '{kept_names[0]}'.")
            elif is_labelled or is_conll_file(file, encoding):
                reader = ConllReader(file, encoding, self.token_column, self.tag_column, self.read_options.quote)
                yield from reader.read_documents(parser)
            else:
                limits.check_gzip_file(file)
                with open_text(file, encoding) as lines:
                    for line_number, line in enumerate(lines, 1):
                        yield Document(line.rstrip("\r\n"), f"{file}, line {line_number}")
            if parser:
                parser.log_notes(str(file))

    def _iterate_table_documents(
        self, table: RawTable, kept_names: Sequence[str], parser: AnnotationParser | None
    ) -> Iterator[Document]:
        columns = self.select_columns(table.column_names, table.name, is_labelled=parser is not None)
        used_names = set(map(normalize_name, tables.list_used_columns(table, columns, kept_names)))
        unused_names = [name for name in table.column_names if normalize_name(name) not in used_names]
        if parser and unused_names:
            log.info(f"{table.name}: unused columns: {', '.join(unused_names)}.")
        if parser and columns.tags and not parser.tag_names:
            parser.tag_names = tables.read_parquet_tag_names(table, Path(table.name), columns.tags)
        has_sentences = table.row_count == 1 or not (parser and columns.tokens)
        for document in tables.iterate_table_documents(table, columns, kept_names, parser):
            has_sentences |= len(document.token_offsets or ()) != 1
            yield document
        if not has_sentences:
            raise InputError(
                f"{table.name} has one token in each row. Set `sentence` to the column that identifies its sentence."
            )

    def select_columns(self, column_names: Sequence[str], location: str, is_labelled: bool) -> EntityColumns:
        """Return the columns to read. Raise `InputError`, which names `location`, if they are missing."""
        columns = detect_columns(column_names, self.columns, is_labelled)
        if columns is None:
            expected = "`tokens` with `tags`, or `text` with `spans`" if is_labelled else "`text` or `tokens`"
            options_text = "".join(f", {role}={name}" for role, name in self.columns.to_options().items())
            raise InputError(
                f"{location} has the columns {format_truncated_list(column_names, 20)}, but the source "
                f"tagged_text{options_text} needs {expected}. The options of those names select the columns."
            )
        return columns

    def population(self, target_kind: TargetKind) -> Population:
        """Return the documents to split. Duplicates stay in one split, as do the sentences of a CoNLL document."""
        text_keys = compute_text_keys(document.text for document in self.documents)

        def find_duplicates() -> np.ndarray:
            groups = compute_text_keys(document.group or document.text for document in self.documents)
            connected_groups = find_connected_rows(np.column_stack([text_keys, groups]))
            for keys in (connected_groups, groups):  # A frequent sentence can connect many documents.
                if np.unique(keys, return_counts=True)[1].max() <= _MAX_GROUP_FRACTION * len(keys):
                    return keys
            return text_keys

        def find_groups(column: str) -> np.ndarray:
            documents = self._iterate_documents(is_labelled=True, kept_names=[column])  # Without the skipped rows.
            return compute_text_keys(document.columns[column] for document in documents)

        return Population(
            len(text_keys),
            groups=find_groups,
            duplicate_keys=find_duplicates,
            row_hashes=lambda: text_keys.view(np.uint64),
        )

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        return SplitChoice("copies")

    def count_labels(self) -> Counter[str]:
        """Return the number of entities that have each label."""
        return Counter(span.label for document in self.documents for span in document.spans)

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind != "raw":
            raise InputError(
                f"data.train.type=tagged_text requires task.type={TASK_NAME}, but the task expects {target_kind}."
            )
        if self.tokenizer is None:
            raise InputError("data.train.type=tagged_text requires `tokenizer` unless model.type=huggingface.")
        label_counts = self.count_labels()
        if not 0 < len(label_counts) <= MAX_LABEL_COUNT:
            raise InputError(
                f"{self.path} has entities of {len(label_counts):,} labels, but needs 1 to {MAX_LABEL_COUNT:,}. "
                "Check the column of tags or spans, and `ignore_labels`."
            )
        encoder = WindowTokens.from_pretrained(self.tokenizer, self.revision, self.max_length, self.overlap, self.unit)
        tag_set = TagSet.from_labels(label_counts, load_model_config(self.tokenizer, self.revision))
        training_counts = Counter(span.label for row in training_rows for span in self.documents[row].spans)
        counts = [float(training_counts[name[2:]] * name.startswith("B-")) for name in tag_set.classes]
        classes = ClassLabels(classes=list(tag_set.classes), has_ignored=True, counts=counts)
        tensors = [TensorSpec(name=name, shape=(None, None), dtype="int64") for name in ("input_ids", "attention_mask")]
        return DataSpec(inputs={"text": encoder}, targets={"tags": classes}, tensors=tensors)

    def load(self, spec: DataSpec) -> WindowRows:
        tag_set = TagSet.from_spec(spec)
        if unknown_labels := sorted(self.count_labels().keys() - set(tag_set.labels)):
            document = next(row for row in self.documents if any(span.label in unknown_labels for span in row.spans))
            raise InputError(
                f"{document.location}: the model has the labels {format_truncated_list(tag_set.labels)}, but not "
                f"{format_truncated_list(unknown_labels)}. To read those as O, list them in `ignore_labels`."
            )
        return WindowRows(self.documents, _get_encoder(spec), tag_set)

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[WindowRows]:
        documents = self._iterate_documents(is_labelled=False, kept_names=self.keep)
        chunk = list(itertools.islice(documents, _DOCUMENTS_PER_CHUNK))
        if not chunk:
            raise InputError(f"{self.path} contains no text.")
        while chunk:
            yield WindowRows(chunk, _get_encoder(spec))
            chunk = list(itertools.islice(documents, _DOCUMENTS_PER_CHUNK))

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> WindowRows:
        """Return the windows of a data frame, or of texts, lists of tokens, and mappings that have either."""
        if not is_frame(items):
            return WindowRows([self._parse_item(item, index) for index, item in enumerate(items)], _get_encoder(spec))
        with closing(RawTable(IN_MEMORY_TABLE_NAME, nested=True).read_frame(items)) as table:
            return WindowRows(list(self._iterate_table_documents(table, (), None)), _get_encoder(spec))

    def _parse_item(self, item: Any, index: int) -> Document:
        location = f"Item {index}"
        if isinstance(item, Mapping):
            columns = self.select_columns(list(item), location, is_labelled=False)
            item = item[columns.text or columns.tokens]
        is_sequence = isinstance(item, list | tuple | np.ndarray)
        try:
            tables.check_tokens(item if is_sequence else [item])
        except AnnotationError as error:
            raise InputError(f"{location} must be a text or a list of tokens: {error}") from None
        return join_tokens(item, location) if is_sequence else Document(item, location)

    def get_item_format(self, spec: DataSpec) -> ItemFormat:
        expected = "a string, a list of strings, or an object with either"
        item_type = build_union_type(str | list[str] | dict[str, str | list[str]], expected)
        return ItemFormat(item_type, "Ada Lovelace was born in London.")


def select_data_files(files: list[Path]) -> list[Path]:
    """Return `files` without a README or a license, unless there are no others."""
    return [file for file in files if not is_documentation_file(file)] or files


def _get_encoder(spec: DataSpec) -> WindowTokens:
    encoder = get_window_tokens(spec)
    if encoder is None:
        raise InputError(f"The source tagged_text requires a model with task.type={TASK_NAME}.")
    return encoder
