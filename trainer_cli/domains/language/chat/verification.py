"""Verifying that a template renders every field of a conversation. Many published templates silently drop some."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.messages import REASONING_KEYS, format_excerpt, format_ignore_hint
from trainer_cli.errors import InputError

REASONING_TAG_PATTERN = r"((?:\w+:)?(?:think|thinking|thought|reasoning))"
_REASONING_END_PATTERN = re.compile(rf"</{REASONING_TAG_PATTERN}>|\[/THINK\]|<channel\|>")
_WORD_PATTERN = re.compile(r"\w+")
_TEMPLATE_HINT = "Use a model whose template supports it, or set the source's `template` to a Jinja file."
_TEXT_KEYS = ("content", *REASONING_KEYS)
_MAX_CACHED_STRUCTURES = 10_000

# Returns the texts of the prompt and of the response. With `has_response`, the response is the last message.
TurnRenderer = Callable[[Conversation, bool], tuple[str, str]]


class _Field(NamedTuple):
    message_index: int | None  # None for the conversation's `tools`.
    key: str
    value: Any


class VerifiedRenderer:
    """Wraps a `TurnRenderer`, and raises `InputError` for any field that is missing from its result.

    Two checks complement each other. Each value is searched for in the text, which finds losses that depend on the
    value. A short value can occur by chance, so each structure of roles and keys is also rendered once with a unique
    marker in every field.
    """

    def __init__(self, render_turn: TurnRenderer) -> None:
        self._render_turn = render_turn
        self._verified_structures: set[tuple[Any, ...]] = set()

    def render_turn(self, conversation: Conversation, has_response: bool) -> tuple[str, str]:
        """Return the texts of the prompt and of the response, which is empty without `has_response`."""
        prompt_text, response_text = self._render_turn(conversation, has_response)
        response_index = len(conversation.messages) - has_response
        fields = list(_iterate_fields(conversation, response_index))
        missing_fields = [
            field
            for field in fields
            if not _contains_value(response_text if field.message_index == response_index else prompt_text, field)
        ]
        roles = tuple(message["role"] for message in conversation.messages)
        structure = (has_response, roles, *((field.message_index, field.key) for field in fields))
        if structure not in self._verified_structures:
            missing_fields += self._find_dropped_markers(conversation, has_response, fields)
        if missing_fields:
            raise _build_missing_field_error(conversation, missing_fields)
        if len(self._verified_structures) < _MAX_CACHED_STRUCTURES:
            self._verified_structures.add(structure)
        return prompt_text, response_text

    def _find_dropped_markers(
        self, conversation: Conversation, has_response: bool, fields: list[_Field]
    ) -> list[_Field]:
        marked_conversation = conversation
        markers = [f"Marker{index}x" for index in range(len(fields))]
        for field, marker in zip(fields, markers, strict=True):
            marked_conversation = _replace_field(marked_conversation, field, _append_marker(field, marker))
        text = "".join(self._render_turn(marked_conversation, has_response))
        dropped_fields = []
        for field, marker in zip(fields, markers, strict=True):
            if _append_marker(field, marker) != field.value:
                is_rendered = marker in text
            else:  # A template may use a custom key without printing it, so the text must differ without it.
                is_rendered = text != "".join(
                    self._render_turn(_replace_field(marked_conversation, field, None), has_response)
                )
            if not is_rendered:
                dropped_fields.append(field)
        return dropped_fields


def _iterate_fields(conversation: Conversation, response_index: int) -> Iterator[_Field]:
    """Yield the fields that must be rendered.

    Templates intentionally remove the reasoning of previous responses, also in generation. The keys that link a tool
    result to its call are only for the template to use.
    """
    if conversation.tools:
        yield _Field(None, "tools", conversation.tools)
    for index, message in enumerate(conversation.messages):
        is_previous_response = message["role"] == "assistant" and index != response_index
        optional_keys = {"role", "weight"}
        if message["role"] == "tool":
            optional_keys |= {"tool_call_id", "name"}
        elif is_previous_response:
            optional_keys |= set(REASONING_KEYS)
        for key, value in message.items():
            if key not in optional_keys and not (isinstance(value, str) and not value.strip()):
                yield _Field(
                    index, key, _strip_reasoning(value) if is_previous_response and key == "content" else value
                )


def _strip_reasoning(content: str) -> str:
    return _REASONING_END_PATTERN.split(content)[-1]


def _append_marker(field: _Field, marker: str) -> Any:
    """Return the value of `field` with `marker` appended to its text or its last function's name.

    Other values are returned unchanged.
    """
    if _is_function_list(field):
        *previous_items, item = field.value
        return [*previous_items, item | {"function": item["function"] | {"name": item["function"]["name"] + marker}}]
    return field.value + marker if _is_text(field) else field.value


def _is_function_list(field: _Field) -> bool:
    return field.message_index is None or field.key == "tool_calls"


def _is_text(field: _Field) -> bool:
    return field.key in _TEXT_KEYS and isinstance(field.value, str)


def _replace_field(conversation: Conversation, field: _Field, value: Any) -> Conversation:
    """Return a copy of `conversation` in which `field` has `value`, or is absent if that is None."""
    if field.message_index is None:
        return Conversation(conversation.messages, value)
    messages = list(conversation.messages)
    message = messages[field.message_index] | {field.key: value}
    messages[field.message_index] = {key: entry for key, entry in message.items() if entry is not None}
    return Conversation(messages, conversation.tools)


def _contains_value(text: str, field: _Field) -> bool:
    if _is_function_list(field):
        strings = (string for item in field.value for string in _iterate_function_strings(item["function"]))
        return all(_contains_string(text, string) for string in strings)
    return not _is_text(field) or _contains_string(text, field.value)


def _iterate_function_strings(function: Mapping[str, Any]) -> Iterator[str]:
    """Yield the name, the description, and the keys, strings and integers of the arguments of a tool or a call.

    Other values and a tool's schema are skipped, since their serialization differs between templates.
    """
    pending_values = [function.get(key) for key in ("name", "description", "arguments")]
    while pending_values:
        value = pending_values.pop()
        if isinstance(value, Mapping):
            pending_values += [*value, *value.values()]
        elif isinstance(value, list):
            pending_values += value
        elif type(value) in (str, int):
            yield str(value)


def _contains_string(text: str, string: str) -> bool:
    """Return whether `text` contains `string`, or each of its words.

    A template may trim or escape a string, or move markup within it.
    """
    if string.strip() in text:
        return True
    words = _WORD_PATTERN.findall(re.sub(rf"</?{REASONING_TAG_PATTERN}>", " ", string))
    return all(word in text or json.dumps(word)[1:-1] in text for word in words)


def _build_missing_field_error(conversation: Conversation, fields: list[_Field]) -> InputError:
    message_index, key, value = fields[0]
    subject = "the conversation"
    if message_index is not None:
        subject = f"message {message_index + 1} (role={conversation.messages[message_index]['role']})"
    optional_keys = [field.key for field in fields if field.key not in ("content", "tool_calls")]
    hint = f" {format_ignore_hint(optional_keys)}" if key in optional_keys else ""
    description = f"{subject} has `{key}`: {format_excerpt(value)}, which the chat template does not render."
    return InputError(f"{description} {_TEMPLATE_HINT}{hint}")
