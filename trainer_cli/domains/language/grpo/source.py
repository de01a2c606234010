"""The `prompts` source: prompts to sample from, with the other columns of their rows for the rewards."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.raw_table import TYPED_ROW, RawTable
from trainer_cli.domains.language.chat.base_source import hash_row
from trainer_cli.domains.language.chat.conversations import (
    ChatColumns,
    Conversation,
    detect_chat_columns,
    parse_row,
    resolve_chat_columns,
)
from trainer_cli.domains.language.chat.rows import pad_sequences
from trainer_cli.domains.language.chat.source import ConversationSource
from trainer_cli.domains.language.chat.template import ChatTemplate, build_chat_template
from trainer_cli.domains.language.example_rows import ExampleRows
from trainer_cli.domains.language.prompt_lines import read_prompt_lines
from trainer_cli.domains.language.rewards.records import PromptRecord, get_raw_prompt, parse_typed_row
from trainer_cli.domains.language.table_rows import Row, open_text_table
from trainer_cli.domains.language.token_cache import EncodedRow, EncodedRows, RowEncoder
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import log

RECORD_KEY = "record"  # The batch field that lists each row's `PromptRecord`.
_CACHE_VERSION = 3  # Increase it when the same rows produce other cached arrays.
_PROMPT_COLUMNS = ("question", "problem", "query")  # These apply if there is no standard chat column.
_REWARD_SETTINGS_COLUMN = "reward_model"  # In verl's layout, a mapping whose `ground_truth` is the reference.
_REFERENCE_COLUMNS = (
    *("answer", "ground_truth", "reference", "solution", _REWARD_SETTINGS_COLUMN, "completion", "response", "output"),
)
_STATUSES = ("complete", "too_long")
_RECORDS_PER_CHUNK = 1024

_RecordFields = dict[str, Any]  # The JSON values of a `PromptRecord`, without its location and tokens.


@declare_capabilities(Capability.BUILT_IN)
@dataclass(eq=False)
class PromptSource(ConversationSource):
    """Prompts for the task `grpo`: a table in any format, or a .txt file with one for each line.

    `prompt` names the column of strings or messages, and `reference` that of the expected answers, if they are not
    the standard ones. The rewards receive all columns. A prompt of `max_length` tokens or more is skipped.
    """

    reference: str | None = None

    def list_column_options(self) -> list[str]:
        return [self.prompt] if self.prompt else []

    def open_table(self, max_rows: int | None = None) -> closing[RawTable]:
        if self.path.suffix.lower() != ".txt":
            return open_text_table(self.path, self.read_options, max_rows, keeps_types=True)
        lines = read_prompt_lines(self.path, self.read_options.encoding)
        table = RawTable(str(self.path), max_rows=max_rows, keeps_types=True)
        return closing(table.read_records([{self.prompt or "prompt": line} for line in lines]))

    def resolve_columns(self, table: RawTable, requires_responses: bool = False) -> ChatColumns:
        """Return the columns of the prompt. A response is never required."""
        prompt = self.prompt
        if not (prompt or detect_chat_columns(table.column_names, requires_responses=False)):
            prompt = table.column_names[0] if len(table.column_names) == 1 else _find_column(table, _PROMPT_COLUMNS)
            if prompt is None:
                raise InputError(
                    f"{table.name} has the columns {format_truncated_list(table.column_names)}. Set the source's "
                    "`prompt` to the one that contains the prompts."
                )
        return resolve_chat_columns(table, prompt, None, False, self.ignored_names)

    def resolve_reference_column(self, table: RawTable) -> str | None:
        """Return the column of the expected answers. Without one, a final assistant message is the reference."""
        return table.resolve_column_name(self.reference) if self.reference else _find_column(table, _REFERENCE_COLUMNS)

    def _prepare_records(self, table: RawTable, encode: Callable[[_RecordFields], EncodedRow]) -> RowEncoder:
        columns = self.resolve_columns(table)
        column_names = table.column_names
        reference_column = self.resolve_reference_column(table)
        if normalize_name(reference_column or "") == normalize_name(columns.response or ""):
            reference_column = None  # It may contain messages, which the conversation has parsed.

        def encode_row(row: Row) -> EncodedRow:
            labelled_conversation = parse_row(row, columns)
            conversation = labelled_conversation.drop_last_response()
            if not conversation.messages:
                raise InputError(f"`{columns.prompt}` has no message before the response.")
            values = parse_typed_row(row, column_names)
            response = None if labelled_conversation is conversation else labelled_conversation.messages[-1]["content"]
            fields = {
                "conversation": conversation,
                "prompt": get_raw_prompt(row, columns, conversation),
                "columns": values,
                "reference": _get_reference(values, reference_column) if reference_column else response,
            }
            return encode(fields)

        prompt_names = set(map(normalize_name, columns.columns))
        metadata = {"reward_columns": [name for name in column_names if normalize_name(name) not in prompt_names]}
        return RowEncoder([*columns.columns, TYPED_ROW], encode_row, metadata)

    def population(self, target_kind: TargetKind) -> Population:
        """Return the rows to split. Their hashes equal those of the `chat` source with the reference as response."""
        return self.build_population(
            ("prompt hashes", _CACHE_VERSION, self.prompt, self.reference),
            partial(self._prepare_records, encode=_hash_record),
        )

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind != "tokens":
            raise InputError(
                f"The prompts source has no targets, but the task expects {target_kind}. Set task.type: grpo."
            )
        return DataSpec(targets={"target": self.build_encoder()})

    def load(self, spec: DataSpec) -> "PromptRows":
        encoder = self.get_encoder(spec)
        if encoder.decoder_start is not None:
            raise InputError(
                f"The prompts source needs a decoder-only model, but {self.tokenizer} is an encoder-decoder."
            )
        max_length = self.get_max_length(encoder)
        arrays = self.encode_table(
            ("prompts", _CACHE_VERSION, self.prompt, self.reference, max_length, encoder.model_dump()),
            {"tokens": np.int32, "fields": np.uint8, "status": np.uint8},
            lambda table: self._prepare_records(
                table, partial(_tokenize_record, build_chat_template(encoder), max_length)
            ),
        )
        skip_reasons = {"too_long": f"of {max_length:,} tokens or more"}
        self.report_dropped_data(arrays, _STATUSES, skip_reasons, "prompt", max_length)
        if reward_columns := arrays.metadata["reward_columns"]:
            log.info(f"{self.path}: columns that only the rewards receive: {', '.join(reward_columns)}.")
        return PromptRows(str(self.path), arrays, np.flatnonzero(arrays["tokens"].lengths))


class PromptRows(ExampleRows):
    """A batch has the right-padded prompts as `input`, and their records under `RECORD_KEY`."""

    def __init__(self, table_name: str, arrays: EncodedRows, source_rows: np.ndarray) -> None:
        super().__init__(source_rows)
        self._table_name = table_name
        self._arrays = arrays

    def read_example(self, index: int) -> PromptRecord:
        row = int(self.source_rows[index])
        fields = json.loads(self._arrays["fields"][row].tobytes())
        fields["conversation"] = Conversation(*fields["conversation"])
        return PromptRecord(f"{self._table_name}, row {row + 1}", self._arrays["tokens"][row].tolist(), **fields)

    @staticmethod
    def collate_examples(examples: Sequence[PromptRecord]) -> Batch:
        return {"input": pad_sequences([record.tokens for record in examples]), RECORD_KEY: list(examples)}

    def read_prompt_records(self, indices: Tensor) -> list[PromptRecord]:
        return [self.read_example(index) for index in indices.tolist()]


def iterate_record_chunks(loader: Loader) -> Iterator[list[PromptRecord]]:
    """Yield all records of `loader`, in chunks. Raise `InputError` if its source is not `prompts`."""
    if not (isinstance(loader, IndexedLoader) and RECORD_KEY in loader.get_first_batch(1)):
        raise InputError("task.type=grpo samples its own completions, so each source in `data` needs `type: prompts`.")
    return (batch[RECORD_KEY] for batch in loader.create_sequential_loader(_RECORDS_PER_CHUNK))


def _find_column(table: RawTable, candidates: Sequence[str]) -> str | None:
    names = {normalize_name(name): name for name in table.column_names}
    return next((names[candidate] for candidate in candidates if candidate in names), None)


def _get_reference(values: dict[str, Any], column: str) -> Any:
    value = values[column]
    has_reward_settings = normalize_name(column) == _REWARD_SETTINGS_COLUMN and isinstance(value, dict)
    return value.get("ground_truth") if has_reward_settings else value


def _hash_record(fields: _RecordFields) -> EncodedRow:
    messages = fields["conversation"].messages
    responses = [] if fields["reference"] is None else [{"role": "assistant", "content": str(fields["reference"])}]
    return hash_row(messages, [*messages, *responses])


def _tokenize_record(template: ChatTemplate, max_length: int, fields: _RecordFields) -> EncodedRow:
    tokens = template.encode_prompt(fields["conversation"])
    if len(tokens) >= max_length:
        return {"status": [_STATUSES.index("too_long")]}
    return {"tokens": tokens, "fields": json.dumps(fields).encode(), "status": [_STATUSES.index("complete")]}
