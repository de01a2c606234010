"""Reading conversations from the rows of a table, in the common column layouts."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.chat import gemini
from trainer_cli.domains.language.chat.messages import (
    TRAINING_FLAG_KEYS,
    Message,
    format_excerpt,
    format_ignore_hint,
    parse_content,
    parse_list,
    parse_message,
    parse_messages,
    parse_tools,
    parse_turns,
)
from trainer_cli.domains.language.table_rows import iterate_row_chunks, raise_row_errors
from trainer_cli.errors import InputError, format_truncated_list

if TYPE_CHECKING:
    from trainer_cli.data.tables.raw_table import RawTable

_MESSAGE_LIST_COLUMNS = ("messages", "conversations", "conversation")
_COLUMN_PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("prompt", "response"),
    ("instruction", "response"),
)
STANDARD_COLUMN_NAMES = (*_MESSAGE_LIST_COLUMNS, *(name for pair in _COLUMN_PAIRS for name in pair))
_CHOICE_COLUMNS = ("choices", "options")
_TOOL_COLUMNS = ("tools", "functions")
_PREFERENCE_LABEL_COLUMNS = ("label", "kto_tag")  # False marks an undesirable response.
_FLAG_BY_TEXT = {"": True, "true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MIN_DEDUPLICATED_CONTEXT_LENGTH = 20  # A shorter context could occur in the prompt by chance.


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None

    def get_trained_turn_indices(self) -> list[int]:
        """Return the indices of the assistant messages that have a prompt, a nonzero weight and any content."""
        indices = []
        for index, message in enumerate(self.messages):
            is_weighted_response = index > 0 and message["role"] == "assistant" and message.get("weight", 1)
            if is_weighted_response and (message["content"].strip() or message.get("tool_calls")):
                indices.append(index)
        return indices

    @property
    def has_excluded_responses(self) -> bool:
        return any(message["role"] == "assistant" and "weight" in message for message in self.messages)

    def truncate_before(self, index: int) -> Conversation:
        return Conversation(self.messages[:index], self.tools)

    def drop_last_response(self) -> Conversation:
        """Remove a final assistant message, so that a labelled conversation can be used as a prompt."""
        return self.truncate_before(-1) if self.messages[-1]["role"] == "assistant" else self


@dataclass(frozen=True)
class ChatColumns:
    """The names of the columns that a conversation is built from."""

    prompt: str  # Without a `response`, this column may contain all the messages.
    response: str | None = None
    contexts: tuple[str, ...] = ()  # They are appended to the prompt, like Alpaca's `input`.
    system: str | None = None
    tools: tuple[str, ...] = ()
    history: str | None = None  # Previous pairs of a prompt and a response.
    flags: tuple[str, ...] = ()  # False in any of them excludes the row from the loss.
    ignored_keys: frozenset[str] = frozenset()  # The keys to remove from each message.

    @property
    def columns(self) -> list[str]:
        names = (self.prompt, self.response, self.system, self.history, *self.contexts, *self.tools, *self.flags)
        return [name for name in names if name]

    @property
    def is_message_list(self) -> bool:
        return not self.response and normalize_name(self.prompt) in (*_MESSAGE_LIST_COLUMNS, gemini.CONTENTS_COLUMN)


def detect_chat_columns(column_names: list[str], requires_responses: bool = True) -> ChatColumns | None:
    """Return the standard layout that `column_names` match, or None if there is none."""
    available_names = set(map(normalize_name, column_names))
    if message_list_column := _find_first_name(_MESSAGE_LIST_COLUMNS, available_names):
        return _add_optional_columns(message_list_column, None, available_names)
    if gemini.CONTENTS_COLUMN in available_names and available_names <= gemini.ROW_COLUMNS:  # It may also be a text.
        return _add_optional_columns(gemini.CONTENTS_COLUMN, None, available_names)
    for prompt, response in _COLUMN_PAIRS:
        if prompt in available_names and response in available_names:
            return _add_optional_columns(prompt, response, available_names)
    prompt_column = _find_first_name((prompt for prompt, _ in _COLUMN_PAIRS), available_names)
    if prompt_column and not requires_responses:
        return _add_optional_columns(prompt_column, None, available_names)
    return None


def detect_gemini_columns(table: RawTable, available_names: set[str]) -> ChatColumns | None:
    """Return Gemini's layout if the first row has messages with `parts` in `contents`, whatever the other columns."""
    if gemini.CONTENTS_COLUMN not in available_names:
        return None
    first_row = next(iterate_row_chunks(table, [gemini.CONTENTS_COLUMN]))[0]
    messages = parse_list(first_row[gemini.CONTENTS_COLUMN]) or []
    has_parts = any(isinstance(message, dict) and "parts" in message for message in messages)
    return _add_optional_columns(gemini.CONTENTS_COLUMN, None, available_names) if has_parts else None


def resolve_chat_columns(
    table: RawTable,
    prompt: str | None,
    response: str | None,
    requires_responses: bool = True,
    ignored_names: Collection[str] = (),
) -> ChatColumns:
    """Return the columns `prompt` and `response`, or a standard layout if the table has neither of them.

    `ignored_names` are the columns and message keys to skip.
    """
    ignored_keys = frozenset(map(normalize_name, ignored_names))
    if "tools" in ignored_keys:
        ignored_keys |= set(_TOOL_COLUMNS)
    available_names = set(map(normalize_name, table.column_names)) - ignored_keys
    columns = _resolve_message_columns(table, available_names, prompt, response, requires_responses)
    unused_names = available_names - set(map(normalize_name, columns.columns))
    if choice_column := columns.response and _find_first_name(_CHOICE_COLUMNS, unused_names):
        raise InputError(
            f"{table.name} has the column `{choice_column}`, which the model would not see. Write the choices into "
            f"`{columns.prompt}`. {format_ignore_hint([choice_column])}"
        )
    flags = [name for name in TRAINING_FLAG_KEYS if name in unused_names]
    flags += [name for name in _PREFERENCE_LABEL_COLUMNS if name in unused_names and _is_preference_label(table, name)]
    return replace(columns, flags=tuple(flags) if requires_responses else (), ignored_keys=ignored_keys)


def _is_preference_label(table: RawTable, name: str) -> bool:
    """Return whether column `name` contains boolean preference labels, as opposed to only category names."""
    flag_texts = {*_FLAG_BY_TEXT, "-1"} - {""}
    return any(normalize_name(row[name]) in flag_texts for rows in iterate_row_chunks(table, [name]) for row in rows)


def list_unused_columns(table: RawTable, columns: ChatColumns) -> list[str]:
    """Return the columns that are neither read nor ignored by name."""
    listed_names = {*map(normalize_name, columns.columns), *columns.ignored_keys}
    return [name for name in table.column_names if normalize_name(name) not in listed_names]


def _resolve_message_columns(
    table: RawTable, available_names: set[str], prompt: str | None, response: str | None, requires_responses: bool
) -> ChatColumns:
    standard_columns = detect_chat_columns(list(available_names), requires_responses)
    standard_columns = standard_columns or detect_gemini_columns(table, available_names)
    if standard_columns and not any(normalize_name(name) in available_names for name in (prompt, response) if name):
        return standard_columns
    prompt = prompt or _find_first_name((name for name, _ in _COLUMN_PAIRS), available_names)
    response = response or _find_first_name((name for _, name in _COLUMN_PAIRS), available_names)
    if not prompt or (requires_responses and not response):
        raise InputError(
            f"{table.name} has the columns {format_truncated_list(table.column_names)}. Conversations need `messages`, "
            "or `prompt` and `completion`, or `instruction` and `output`. To use other columns, set `prompt` and "
            "`response`."
        )
    response = table.resolve_column_name(response) if response and requires_responses else None
    return _add_optional_columns(table.resolve_column_name(prompt), response, available_names)


def _find_first_name(candidates: Iterable[str], available_names: set[str]) -> str | None:
    return next((name for name in candidates if name in available_names), None)


def _add_optional_columns(prompt: str, response: str | None, available_names: set[str]) -> ChatColumns:
    unused_names = available_names - {normalize_name(prompt), normalize_name(response or "")}
    system = _find_first_name(("system", "system_prompt", *gemini.SYSTEM_COLUMNS), unused_names)
    tools = tuple(name for name in _TOOL_COLUMNS if name in unused_names)
    if ChatColumns(prompt, response).is_message_list:
        return ChatColumns(prompt, system=system, tools=tools)
    contexts = tuple(name for name in ("input", "context") if name in unused_names)
    return ChatColumns(prompt, response, contexts, system, tools, _find_first_name(("history",), unused_names))


def read_conversations(table: RawTable, columns: ChatColumns) -> list[Conversation]:
    """Return one conversation for each row. Raises an `InputError` that lists the malformed rows."""
    conversations = []
    row_errors = []
    rows = itertools.chain.from_iterable(iterate_row_chunks(table, columns.columns))
    for row_number, row in enumerate(rows, 1):
        try:
            conversations.append(parse_row(row, columns))
        except InputError as error:
            row_errors.append(f"row {row_number}: {error}")
    raise_row_errors(table.name, row_errors)
    return conversations


def hash_messages(messages: Iterable[Message], *roles: str) -> int:
    """Return a 64-bit hash of the contents of the `messages` that have one of `roles`."""
    contents = [message["content"] for message in messages if message["role"] in roles]
    return xxhash.xxh3_64_intdigest(json.dumps(contents).encode())


def parse_row(row: Mapping[str, str], columns: ChatColumns) -> Conversation:
    """Return the conversation in the `columns` of `row`. Raises `InputError` if it is malformed."""
    if columns.is_message_list:
        raw_messages = parse_list(row[columns.prompt])
        if not raw_messages:
            raise InputError(
                f"`{columns.prompt}` must be a list of messages, but is {format_excerpt(row[columns.prompt])}."
            )
        expanded_messages = itertools.chain.from_iterable(map(gemini.expand_parts, raw_messages))
        messages = parse_messages(expanded_messages, columns.ignored_keys)
    else:
        messages = [*_parse_history(row, columns), *_parse_prompt_column(row, columns)]
        if columns.response:
            _check_is_single_answer(row[columns.response], columns.response)
            messages += parse_turns(row[columns.response], "assistant", columns.ignored_keys)
    if columns.system and row[columns.system].strip():
        messages = _prepend_system_message(messages, gemini.unwrap_system_instruction(row[columns.system]), columns)
    training_flags = [parse_training_flag(row[name], name) for name in columns.flags]
    if not all(training_flags):
        messages = exclude_responses(messages)
    raw_tools = {name: gemini.unwrap_declarations(row[name]) for name in columns.tools if row[name].strip()}
    tools = [tool for name, value in raw_tools.items() for tool in parse_tools(value, name)]
    return _build_conversation(messages, tools)


def _check_is_single_answer(text: str, column_name: str) -> None:
    """Raise `InputError` if a column named as in question-answering data sets lists alternative answers."""
    items = parse_list(text) if normalize_name(column_name) in ("answer", "answers") else None
    if items and all(isinstance(item, str) for item in items):
        raise InputError(
            f"`{column_name}` is the list {format_excerpt(text)}, which would be trained on with its brackets. "
            "Keep one answer in each row. To train on lists, rename the column to `completion`."
        )


def _build_conversation(messages: list[Message], tools: list[Message]) -> Conversation:
    """Return a `Conversation` whose tools include the `tools` of a leading system message (GLM's format)."""
    if messages[0]["role"] in ("system", "developer") and "tools" in messages[0]:
        tools = tools + [tool for tool in parse_tools(messages[0].pop("tools"), "tools") if tool not in tools]
        if messages[0].keys() == {"role", "content"} and not messages[0]["content"] and len(messages) > 1:
            messages = messages[1:]
    return Conversation(messages, tools or None)


def _prepend_system_message(messages: list[Message], raw_value: str, columns: ChatColumns) -> list[Message]:
    """Return `messages` preceded by the system message in `raw_value`.

    `raw_value` is a string, or a list of strings, text segments or messages. Raises `InputError` if `messages` starts
    with a different system message.
    """
    items = parse_list(raw_value)
    if items is not None and all(isinstance(item, str) for item in items):
        raw_value = "\n".join(items)
    elif items and all(isinstance(item, Mapping) and item.keys() & {"type", "text"} for item in items):
        raw_value = parse_content(items, columns.ignored_keys)
    system_messages = parse_turns(raw_value, "system", columns.ignored_keys) if raw_value else []
    if messages[0]["role"] != "system":
        return system_messages + messages
    if [message["content"].strip() for message in system_messages] not in ([], [messages[0]["content"].strip()]):
        raise InputError(
            f"`{columns.system}` is {format_excerpt(raw_value)}, but the first message is another system message, "
            f"{format_excerpt(messages[0]['content'])}. {format_ignore_hint([columns.system or ''])}"
        )
    return messages


def parse_training_flag(raw_value: str, column: str) -> bool:
    """Return whether the row is to be trained on. A label of 0 is ambiguous, since it may be a class."""
    normalized_value = normalize_name(raw_value)
    is_label = column in _PREFERENCE_LABEL_COLUMNS
    if normalized_value not in _FLAG_BY_TEXT or (is_label and normalized_value.startswith("0")):
        raise InputError(
            f"`{column}` is {format_excerpt(raw_value)}, but must be {'true or false' if is_label else '1 or 0'}, to "
            f"include or exclude the row. {format_ignore_hint([column])}"
        )
    return _FLAG_BY_TEXT[normalized_value]


def exclude_responses(messages: list[Message]) -> list[Message]:
    """Return `messages` with a weight of 0 on each response."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _parse_prompt_column(row: Mapping[str, str], columns: ChatColumns) -> list[Message]:
    """Return the prompt messages of `row`, with its context columns appended to the last message.

    Assistant messages in a prompt are few-shot examples, so their weight is 0.
    """
    messages = parse_turns(row[columns.prompt], "user", columns.ignored_keys)
    for context in (row[name] for name in columns.contexts):
        is_context_in_prompt = len(context) >= _MIN_DEDUPLICATED_CONTEXT_LENGTH and any(
            context in message["content"] for message in messages
        )
        if context.strip() and not is_context_in_prompt:
            messages[-1]["content"] += f"\n\n{context}"
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"`{columns.prompt}` is empty.")
    return exclude_responses(messages)


def _parse_history(row: Mapping[str, str], columns: ChatColumns) -> Iterator[Message]:
    for entry in _parse_list_column(row, columns.history):
        if isinstance(entry, list | tuple) and len(entry) == 2:
            yield parse_message({"role": "user", "content": entry[0]})
            yield parse_message({"role": "assistant", "content": entry[1]})
        else:
            yield from parse_messages([entry], columns.ignored_keys)


def _parse_list_column(row: Mapping[str, str], column: str | None) -> list[Any]:
    if not (column and row[column].strip()):
        return []
    items = parse_list(row[column])
    if items is None:
        raise InputError(f"`{column}` must be a list, but is {format_excerpt(row[column])}.")
    return items


def parse_prompt(prompt: object) -> Conversation:
    """Return a string as one user message, or a list of messages without its final response."""
    if isinstance(prompt, str):
        return Conversation([{"role": "user", "content": prompt}])
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(
            "a prompt must be a string, or a non-empty list of messages with `role` and `content`, but is "
            f"{format_excerpt(prompt)}."
        )
    return _build_conversation(parse_messages(prompt), []).drop_last_response()
