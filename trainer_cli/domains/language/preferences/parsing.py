"""Parsing one row of preference data into complete conversations."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.chat.conversations import (
    Conversation,
    exclude_responses,
    parse_row,
    parse_training_flag,
)
from trainer_cli.domains.language.chat.messages import Message, format_excerpt, format_ignore_hint, parse_turns
from trainer_cli.domains.language.preferences.columns import PreferenceColumns
from trainer_cli.domains.language.table_rows import Row
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.sequences import find_common_prefix

Candidate = Conversation | str  # A string is a full text, to which no template applies.

_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_TRANSCRIPT_PATTERN = re.compile(r"\s*Human:(.*\n\nAssistant:.*)", re.DOTALL)
_NEXT_TURNS = {"user": ("\n\nAssistant:", "assistant"), "assistant": ("\n\nHuman:", "user")}
_REQUEST_KEYS = {"messages", "tools", "parallel_tool_calls"}  # Of `input` in OpenAI's layout. The last is not text.
_MESSAGES_KEY = "messages"
_TOOLS_KEY = "(tools of the prompt)"


class Preference(NamedTuple):
    """A chosen and a rejected candidate, or one labelled candidate. Only the completions' messages have a weight."""

    candidates: list[Candidate]
    is_desirable: list[bool]
    prompt: Candidate  # What the candidates have in common.


def parse_preference(row: Row, columns: PreferenceColumns) -> Preference:
    """Return the preference in `row`. Raises `InputError` if it is malformed."""
    if columns.has_prompt:
        row, columns = _normalize_prompt(row, columns)
    if columns.pair:
        return _parse_pair(row, columns, columns.pair)
    conversation = parse_row(row, columns.chat)
    prompt = conversation.drop_last_response()
    if columns.chat.response:
        prompt = _parse_prompt(row, columns)
    is_desirable = _parse_label(row[columns.label], columns.label) if columns.label else True
    return Preference([_exclude_prompt(conversation, len(prompt.messages))], [is_desirable], prompt)


def _parse_prompt(row: Row, columns: PreferenceColumns) -> Conversation:
    """Return the conversation that the response column continues. Raises `InputError` if it ends with a response."""
    chat = columns.chat
    prompt = parse_row(row, replace(chat, response=None))
    if prompt.messages[-1]["role"] == "assistant":
        raise InputError(f"`{chat.prompt}` ends with an assistant message, so `{chat.response}` cannot respond to it.")
    return prompt


def _parse_label(raw_value: str, column: str) -> bool:
    if normalize_name(raw_value) not in _LABELS:
        raise InputError(f"`{column}` is {format_excerpt(raw_value)}, but must be true, false, 1 or 0.")
    return _LABELS[normalize_name(raw_value)]


def _normalize_prompt(row: Row, columns: PreferenceColumns) -> tuple[Row, PreferenceColumns]:
    """Convert a prompt that is a transcript or an OpenAI request to a list of messages."""
    name = columns.chat.prompt
    transcript = _parse_transcript(row[name])
    if transcript and transcript[-1] == {"role": "assistant", "content": ""}:
        # The space after `Assistant:` is part of the transcript's syntax.
        responses = {column: row[column].strip() for column in columns.pair or filter(None, [columns.chat.response])}
        return row | responses | {name: json.dumps(transcript[:-1])}, columns
    request = None
    if row[name].lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            request = json.loads(row[name])
    if not (request and isinstance(request.get(_MESSAGES_KEY), list)):
        return row, columns
    if unknown_keys := sorted(request.keys() - _REQUEST_KEYS - columns.chat.ignored_keys):
        raise InputError(f"`{name}` has the unknown key `{unknown_keys[0]}`. {format_ignore_hint(unknown_keys)}")
    tools = request.get("tools") if "tools" not in columns.chat.ignored_keys else None
    row = row | {name: json.dumps(request[_MESSAGES_KEY]), _TOOLS_KEY: json.dumps(tools) if tools else ""}
    return row, replace(columns, chat=replace(columns.chat, tools=(*columns.chat.tools, _TOOLS_KEY)))


def _parse_transcript(text: str) -> list[Message] | None:
    """Return the messages of a text in which `Human:` and `Assistant:` alternate, or None for any other text."""
    match = _TRANSCRIPT_PATTERN.fullmatch(text)
    if match is None:
        return None
    messages = []
    role = "user"
    start = match.start(1)
    while True:
        marker, next_role = _NEXT_TURNS[role]
        end = text.find(marker, start)
        messages.append({"role": role, "content": text[start : end if end >= 0 else None].strip()})
        if end < 0:
            return messages
        role = next_role
        start = end + len(marker)


def _parse_pair(row: Row, columns: PreferenceColumns, pair: tuple[str, str]) -> Preference:
    transcripts = [_parse_transcript(row[name]) for name in pair]
    if all(transcripts):
        row = row | dict(zip(pair, map(json.dumps, transcripts), strict=True))
    turns = [parse_turns(row[name], "assistant", columns.chat.ignored_keys) for name in pair]
    if not columns.has_prompt and all(
        messages[0]["content"] == row[name] for messages, name in zip(turns, pair, strict=True)
    ):
        return _parse_texts(row, columns, pair)
    if all(messages[0]["role"] == "assistant" for messages in turns):
        conversations = _append_to_prompt(row, columns, pair)
    else:
        conversations = _parse_full_conversations(row, columns, pair)
    prompt_length = _count_prompt_messages(conversations, pair)
    candidates: list[Candidate] = [_exclude_prompt(conversation, prompt_length) for conversation in conversations]
    return Preference(candidates, [True, False], conversations[0].truncate_before(prompt_length))


def _parse_texts(row: Row, columns: PreferenceColumns, pair: tuple[str, str]) -> Preference:
    """Return two plain texts, whose prompt is their common prefix."""
    texts = [row[name] for name in pair]
    for name in columns.names:
        if name not in (*pair, *columns.chat.flags) and row[name].strip():
            raise InputError(
                f"`{name}` requires a prompt, but `{pair[0]}` and `{pair[1]}` are plain texts and there is no prompt "
                f"column. Set the option prompt=COLUMN. {format_ignore_hint([name])}"
            )
    prefix = find_common_prefix(texts)
    if columns.unused and not any(map(str.isspace, prefix.lstrip())) and all(texts):
        raise InputError(
            f"`{pair[0]}` and `{pair[1]}` do not begin with a common prompt. If one of the columns "
            f"{format_truncated_list(columns.unused)} is the prompt, set the option prompt=COLUMN. If there is no "
            f"prompt, set the source's `ignore: [{', '.join(columns.unused)}]`."
        )
    is_included = all(parse_training_flag(row[name], name) for name in columns.chat.flags)
    return Preference([text if is_included else "" for text in texts], [True, False], prefix)


def _append_to_prompt(row: Row, columns: PreferenceColumns, pair: tuple[str, str]) -> list[Conversation]:
    if not columns.has_prompt:
        raise InputError(f"`{pair[0]}` and `{pair[1]}` are responses, but there is no prompt. Set prompt=COLUMN.")
    _parse_prompt(row, columns)
    return [parse_row(row, replace(columns.chat, response=name)) for name in pair]


def _parse_full_conversations(row: Row, columns: PreferenceColumns, pair: tuple[str, str]) -> list[Conversation]:
    """Return candidates that include their prompt. A prompt column must repeat a part of them, or precede them."""
    chat = columns.chat
    message_columns = replace(chat, prompt=_MESSAGES_KEY, response=None)
    conversations = [parse_row(row | {_MESSAGES_KEY: row[name]}, message_columns) for name in pair]
    contents = [message["content"] for conversation in conversations for message in conversation.messages]
    prompt_names = [chat.prompt] if columns.has_prompt else []
    for name in filter(None, [*prompt_names, *chat.contexts, chat.history]):
        messages = parse_turns(row[name], "user", chat.ignored_keys) if row[name].strip() != "[]" else []
        if all(any(message["content"].strip() in content for content in contents) for message in messages):
            continue
        if name == chat.prompt and messages[-1]["role"] in ("system", "developer", "assistant"):
            return [parse_row(row, replace(chat, response=name)) for name in pair]
        raise InputError(
            f"`{pair[0]}` is a complete conversation, which does not contain the text of `{name}`, "
            f"{format_excerpt(row[name])}. {format_ignore_hint([name])}"
        )
    return conversations


def _count_prompt_messages(conversations: list[Conversation], pair: tuple[str, str]) -> int:
    """Return the number of messages before the first difference. Raises `InputError` unless responses differ there."""
    chosen_messages, rejected_messages = (conversation.messages for conversation in conversations)
    if conversations[0].tools != conversations[1].tools:
        raise InputError(f"`{pair[0]}` and `{pair[1]}` must have the same prompt, but their tools differ.")
    for index, messages in enumerate(zip(chosen_messages, rejected_messages, strict=False)):
        if messages[0] == messages[1]:
            continue
        if index == 0 or any(message["role"] != "assistant" for message in messages):
            excerpts = [f"{message['role']}: {format_excerpt(message['content'])}" for message in messages]
            raise InputError(
                f"`{pair[0]}` and `{pair[1]}` must have the same prompt, but message {index + 1} is {excerpts[0]} in "
                f"one and {excerpts[1]} in the other."
            )
        return index
    return (
        len(conversations[0].drop_last_response().messages)
        if chosen_messages == rejected_messages
        else min(len(chosen_messages), len(rejected_messages))
    )


def _exclude_prompt(conversation: Conversation, prompt_length: int) -> Conversation:
    messages = conversation.messages
    return conversation._replace(messages=[*exclude_responses(messages[:prompt_length]), *messages[prompt_length:]])
