"""A prompt, with the other values of its row that a reward may read."""

import itertools
import json
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from trainer_cli.data.tables.raw_table import TYPED_ROW, RawTable
from trainer_cli.domains.language.chat.conversations import ChatColumns, Conversation, parse_row
from trainer_cli.domains.language.chat.messages import parse_turns
from trainer_cli.domains.language.chat.template import ChatTemplate
from trainer_cli.domains.language.table_rows import Row, iterate_row_chunks


@dataclass(frozen=True)
class PromptRecord:
    """One row of a table.

    Attributes:
        location: The file and the row, for error messages.
        tokens: The tokens after which the model generates its completion.
        conversation: The messages that `tokens` encode.
        prompt: The prompt as a reward function receives it: a string, or a list of messages if the row has one.
        columns: The row's values by column name.
        reference: The expected completion, or None if the row has none.
    """

    location: str
    tokens: list[int]
    conversation: Conversation
    prompt: str | list[dict[str, Any]]
    columns: dict[str, Any]
    reference: Any


@runtime_checkable
class PromptProvider(Protocol):
    """Rows from which completions can be generated and scored."""

    def read_prompt_records(self, indices: Tensor) -> list[PromptRecord]:
        """Return one record for each distinct table row among the rows at `indices`."""


def parse_typed_row(row: Row, column_names: Sequence[str]) -> dict[str, Any]:
    """Return the values of `row`, which includes `TYPED_ROW`, with the types that they have in the file."""
    values = [value.replace("\r\n", "\n") if isinstance(value, str) else value for value in json.loads(row[TYPED_ROW])]
    return dict(zip(column_names, values, strict=True))


def get_raw_prompt(row: Row, columns: ChatColumns, conversation: Conversation) -> str | list[dict[str, Any]]:
    """Return the last message's text if the prompt column of `row` contains plain text, and otherwise all messages."""
    text = row[columns.prompt]
    if not columns.is_message_list and parse_turns(text, "user", columns.ignored_keys)[0]["content"] == text:
        return conversation.messages[-1]["content"]
    return conversation.messages


def read_chat_records(
    table: RawTable,
    columns: ChatColumns,
    row_indices: Collection[int],
    template: ChatTemplate,
    max_length: int,
    parse_conversation: Callable[[Row], Conversation | None] | None = None,
    extra_columns: Sequence[str] = (),
) -> list[PromptRecord]:
    """Return a record for each of `row_indices`: its last trained response that starts within `max_length` tokens.

    `parse_conversation` replaces `parse_row`. It also receives `extra_columns`, and returns None to skip a row.
    """
    records = []
    rows = itertools.chain.from_iterable(iterate_row_chunks(table, [*columns.columns, *extra_columns, TYPED_ROW]))
    for row_index, row in enumerate(rows):
        if row_index not in row_indices:
            continue
        conversation = parse_conversation(row) if parse_conversation else parse_row(row, columns)
        if conversation is None:
            continue
        for turn_index in reversed(conversation.get_trained_turn_indices()):
            prompt = conversation.truncate_before(turn_index)
            tokens = template.encode_prompt(prompt)
            if len(tokens) < max_length:
                break
        record = PromptRecord(
            location=f"{table.name}, row {row_index + 1}",
            tokens=tokens,
            conversation=prompt,
            prompt=get_raw_prompt(row, columns, prompt),
            columns=parse_typed_row(row, table.column_names),
            reference=_get_response_text(conversation.truncate_before(turn_index + 1), template),
        )
        records.append(record)
    return records


def _get_response_text(conversation: Conversation, template: ChatTemplate) -> str:
    """Return the content of the last message or, if it has tool calls, the text that the model is trained to emit."""
    message = conversation.messages[-1]
    if "tool_calls" not in message:
        return message["content"]
    *_, example = template.build_examples(conversation, sys.maxsize)
    response_length = example.is_trained[::-1].index(False)
    return template.decode(example.tokens[-response_length:-1])
