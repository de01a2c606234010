"""The `chat` source: conversations, or pairs of a prompt and a response."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.chat.base_source import TemplatedSource, hash_row
from trainer_cli.domains.language.chat.conversations import (
    ChatColumns,
    Conversation,
    list_unused_columns,
    parse_row,
    read_conversations,
    resolve_chat_columns,
)
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.messages import format_ignore_hint
from trainer_cli.domains.language.chat.rows import ChatRows
from trainer_cli.domains.language.chat.template import ChatTemplate, Example, build_chat_template
from trainer_cli.domains.language.feedback_columns import find_negative_feedback
from trainer_cli.domains.language.rewards.records import PromptRecord, read_chat_records
from trainer_cli.domains.language.table_rows import open_text_table
from trainer_cli.domains.language.token_cache import EncodedRow, EncodedRows, RaggedArray, RowEncoder
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count, log

_CACHE_VERSION = 6  # Increase it when the same conversations produce other tokens or other cached arrays.
_TOKEN_FIELDS = {
    "tokens": np.int32,
    "is_trained": bool,
    "example_lengths": np.uint32,
    "status": np.uint8,  # An index into `_STATUSES`.
    "unknown_tokens": np.int32,
}
_STATUSES = ("complete", "truncated", "unanswered", "excluded", "too_long")


@dataclass(eq=False)
class ConversationSource(TemplatedSource):
    """A source with one conversation in each row. `prompt` names its column, if that is not a standard one."""

    prompt: str | None = None

    @abstractmethod
    def resolve_columns(self, table: RawTable, requires_responses: bool) -> ChatColumns:
        """Return the columns of the conversation. Raises `InputError` if `table` has none."""

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        tokens = FieldSpec(role="tokens", padding_value=0, dynamic_axes=(1,))
        encoder = spec.get_target_encoder(ChatTokens)
        if encoder is None or encoder.decoder_start is None:
            return {"input": tokens}
        mask = FieldSpec(role="mask", padding_value=0, dynamic_axes=(1,))
        return {"input_ids": tokens, "attention_mask": mask, "decoder_input_ids": tokens}

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        raise InputError(f"Cannot predict on {self.path} in batches: conversations require task.type=language_model.")

    def read_prompts(self, kept_columns: list[str]) -> tuple[list[Conversation], dict[str, list[str]]]:
        """Return each row's conversation without its last response, and the values of `kept_columns`."""
        with self.open_table() as table:
            columns = self.resolve_columns(table, requires_responses=False)
            prompts = [conversation.drop_last_response() for conversation in read_conversations(table, columns)]
            return prompts, {name: table.read_strings(name, range(table.row_count)).tolist() for name in kept_columns}


@declare_capabilities(Capability.BUILT_IN)
@dataclass(eq=False)
class ChatSource(ConversationSource):
    """Conversations in any table format. `prompt` and `response` name the columns, if they are not the standard ones.

    `tokenizer` defaults to the model's. `template` defaults to the tokenizer's, and may be `plain` or a Jinja file.
    `ignore` names the columns and message keys to skip.
    """

    response: str | None = None

    def list_column_options(self) -> list[str]:
        return [name for name in (self.prompt, self.response) if name]

    def resolve_columns(self, table: RawTable, requires_responses: bool = True) -> ChatColumns:
        return resolve_chat_columns(table, self.prompt, self.response, requires_responses, self.ignored_names)

    def _prepare_table(self, table: RawTable, encode_row: Callable[[Conversation], EncodedRow]) -> RowEncoder:
        columns = self.resolve_columns(table)
        unused_names = list_unused_columns(table, columns)
        if feedback := find_negative_feedback(table, unused_names):
            name, value = feedback
            raise InputError(
                f"{table.name} has rows whose `{name}` is '{value}', but their responses would be trained on. Remove "
                f"them, or replace the column with `label`, as true or false. {format_ignore_hint([name])}"
            )
        metadata = {"unused_columns": unused_names}
        return RowEncoder(columns.columns, lambda row: encode_row(parse_row(row, columns)), metadata)

    def population(self, target_kind: TargetKind) -> Population:
        return self.build_population(
            ("chat hashes", _CACHE_VERSION, self.prompt, self.response),
            partial(
                self._prepare_table,
                encode_row=lambda conversation: hash_row(conversation.messages, conversation.messages),
            ),
        )

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind in ("numbers", "tags"):
            raise InputError(
                f"The chat source has tokens as targets, but the task expects {target_kind}. "
                "Set task.type: language_model."
            )
        return DataSpec(targets={"target": self.build_encoder()})

    def load(self, spec: DataSpec) -> Rows:
        encoder = self.get_encoder(spec)
        max_length = self.get_max_length(encoder)
        arrays = self.encode_table(
            ("chat", _CACHE_VERSION, self.prompt, self.response, max_length, encoder.model_dump()),
            _TOKEN_FIELDS,
            lambda table: self._prepare_table(
                table, partial(_tokenize_conversation, build_chat_template(encoder), max_length)
            ),
        )
        self._report_statuses(arrays, max_length)
        example_lengths = arrays["example_lengths"]
        return ChatRows(
            RaggedArray(arrays["tokens"].values, example_lengths.values),
            RaggedArray(arrays["is_trained"].values, example_lengths.values),
            np.repeat(np.arange(len(example_lengths)), example_lengths.lengths),
            encoder.decoder_start,
            partial(self._read_prompt_records, encoder),
        )

    def _read_prompt_records(self, encoder: ChatTokens, table_rows: Collection[int]) -> list[PromptRecord]:
        with open_text_table(self.path, self.read_options, keeps_types=True) as table:
            template = build_chat_template(encoder)
            return read_chat_records(
                table, self.resolve_columns(table), table_rows, template, self.get_max_length(encoder)
            )

    def _report_statuses(self, arrays: EncodedRows, max_length: int) -> None:
        skip_reasons = {
            "unanswered": "with no response",
            "excluded": "whose responses are all marked as excluded",
            "too_long": f"with no response in the first {max_length:,} tokens",
        }
        self.report_dropped_data(arrays, _STATUSES, skip_reasons, "conversation", max_length)
        if unknown_token_count := len(arrays["unknown_tokens"].values):
            count_text = format_count(unknown_token_count, "unknown token")
            log.warning(
                f"{self.path}: the responses contain {count_text}. The model cannot learn to generate text that its "
                "tokenizer cannot encode."
            )


def _tokenize_conversation(template: ChatTemplate, max_length: int, conversation: Conversation) -> EncodedRow:
    """Return the `_TOKEN_FIELDS` of the concatenated examples of `conversation`."""
    full_examples = list(template.build_examples(conversation, max_length))
    examples = [template.truncate_example(example, max_length) for example in full_examples]
    validate_vocabulary(examples, template.encoder)
    tokens: list[int] = []
    is_trained: list[bool] = []
    example_lengths = []
    for example in examples:
        if any(example.is_trained):
            length = len(example.tokens) - example.is_trained[::-1].index(True)  # Later tokens affect no loss.
            tokens += example.tokens[:length]
            is_trained += example.is_trained[:length]
            example_lengths.append(length)
    if tokens:
        status = "complete" if examples == full_examples else "truncated"
    elif full_examples:
        status = "too_long"
    else:
        status = "excluded" if conversation.has_excluded_responses else "unanswered"
    unknown_ids = {template.tokenizer.unk_token_id} - {template.end_token}
    return {
        "tokens": tokens,
        "is_trained": is_trained,
        "example_lengths": example_lengths,
        "status": [_STATUSES.index(status)],
        "unknown_tokens": [token for token in itertools.compress(tokens, is_trained) if token in unknown_ids],
    }


def validate_vocabulary(examples: list[Example], encoder: ChatTokens) -> None:
    """Raise `InputError` if `examples` contain a token that the model has no embedding for."""
    max_token = max((max(example.tokens) for example in examples), default=0)
    if max_token >= encoder.vocab_size:
        raise InputError(
            f"the token {encoder.build_tokenizer().decode([max_token])!r} has ID {max_token}, but the model's "
            f"vocabulary size is {encoder.vocab_size}."
        )
