"""Rendering a conversation, with its messages converted to the conventions that the template expects."""

import datetime
import itertools
import json
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.messages import REASONING_KEYS, Message
from trainer_cli.domains.language.chat.sandbox import render_template
from trainer_cli.errors import InputError

# These are rendered once, to find a template's conventions and the delimiters that it adds to a message.
PROBE_PROMPT = "Question7"
PROBE_RESPONSE = "Answer7"
PROBE_ARGUMENT = "Argument7"
PROBE_RESULT = "Result7"
_PROBE_DESCRIPTION = "Description7"


class _ToolCallFormat(NamedTuple):
    has_generated_ids: bool = False  # Mistral's templates require IDs of exactly 9 alphanumeric characters.
    has_string_arguments: bool = False
    has_null_content: bool = False  # Instead of an empty string.


def build_tool_probe(call_count: int = 1) -> Conversation:
    """Return a prompt, a response with `call_count` tool calls, and one tool result."""
    function = {"name": "probe", "arguments": {"key": PROBE_ARGUMENT}}
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    messages: list[Message] = [
        {"role": "user", "content": PROBE_PROMPT},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}] * call_count},
        {"role": "tool", "content": PROBE_RESULT},
    ]
    tool = {"name": "probe", "description": _PROBE_DESCRIPTION, "parameters": parameters}
    return Conversation(messages, [{"type": "function", "function": tool}])


class ConversationRenderer:
    """Renders conversations with an encoder's template, as transformers' `apply_chat_template` does."""

    def __init__(self, encoder: ChatTokens) -> None:
        self._sources = encoder.template if isinstance(encoder.template, dict) else {"default": encoder.template}
        self._special_tokens = encoder.special_tokens
        self._date = datetime.date.fromisoformat(encoder.date) if encoder.date else None

    def render_conversation(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        """Return the text of `conversation`. Raises `InputError` if the template fails."""
        messages = list(map(self._convert_message, conversation.messages))
        if any("tool_calls" in message for message in messages):
            messages = _convert_tool_calls(messages, self._tool_call_format)
        if conversation.tools and self._expects_tools_in_system_message:
            messages = _add_tools_to_system_message(messages, conversation.tools)
        if messages and messages[0]["role"] == "system" and self._expects_system_text_in_last_prompt:
            messages = _move_system_text_to_last_prompt(messages)
        try:
            return self._render_messages(Conversation(messages, conversation.tools), add_generation_prompt)
        except InputError as error:
            if not messages or messages[0]["role"] != "system" or self._can_render_role("system"):
                raise
            raise InputError(
                f"{str(error).rstrip('.')}. It has no system role, so move that text into the first prompt, or set the "
                "source's `template`. If it is in a column, `ignore: [system]` trains without it."
            ) from None

    def _render_messages(self, conversation: Conversation, add_generation_prompt: bool) -> str:
        name = "tool_use" if conversation.tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InputError(f"the tokenizer has no default chat template, only {', '.join(self._sources)}.")
        variables = {
            "messages": conversation.messages,
            "tools": conversation.tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        return render_template(self._sources[name], self._special_tokens | variables, self._date)

    def _convert_message(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._renders_developer_role:
            return message | {"role": "system"}  # `developer` is OpenAI's newer name for the same role.
        if reasoning := next((message[key] for key in REASONING_KEYS if key in message), None):
            return {"reasoning_content": reasoning, "thinking": reasoning} | message
        return message

    @cached_property
    def _renders_developer_role(self) -> bool:
        return self._can_render_role("developer")

    def _can_render_role(self, role: str) -> bool:
        messages = [{"role": role, "content": PROBE_RESPONSE}, {"role": "user", "content": PROBE_PROMPT}]
        return self._is_text_rendered(Conversation(messages), PROBE_RESPONSE)

    @cached_property
    def _expects_tools_in_system_message(self) -> bool:
        """Whether the template renders calls but has no variable for the tools, as in DeepSeek-V3 and R1."""
        probe = build_tool_probe().truncate_before(2)
        probe = Conversation(_convert_tool_calls(probe.messages, self._tool_call_format), probe.tools)
        return self._is_text_rendered(probe, PROBE_ARGUMENT) and not self._is_text_rendered(probe, _PROBE_DESCRIPTION)

    @cached_property
    def _expects_system_text_in_last_prompt(self) -> bool:
        """Whether the template puts the system text in the last prompt, and drops it if any message follows that.

        Mistral's older templates do, so they would lose it after a tool result.
        """
        messages = [{"role": "system", "content": _PROBE_DESCRIPTION}, {"role": "user", "content": PROBE_PROMPT}]
        probe_with_response = Conversation([*messages, {"role": "assistant", "content": PROBE_RESPONSE}])
        moved_text = _move_system_text_to_last_prompt(messages)[0]["content"]
        is_moved = self._is_text_rendered(Conversation(messages), moved_text)
        return is_moved and not self._is_text_rendered(probe_with_response, _PROBE_DESCRIPTION)

    @cached_property
    def _tool_call_format(self) -> _ToolCallFormat:
        """The first format in which the template renders a call, or else the standard one."""
        probe = build_tool_probe().truncate_before(2)
        for flags in sorted(itertools.product((False, True), repeat=len(_ToolCallFormat._fields)), key=sum):
            call_format = _ToolCallFormat(*flags)
            messages = _convert_tool_calls(probe.messages, call_format)
            if self._is_text_rendered(Conversation(messages, probe.tools), PROBE_ARGUMENT):
                return call_format
        return _ToolCallFormat()

    def _is_text_rendered(self, conversation: Conversation, text: str) -> bool:
        with suppress(InputError):
            return text in self._render_messages(conversation, add_generation_prompt=False)
        return False


def _add_tools_to_system_message(messages: list[Message], tools: list[Message]) -> list[Message]:
    definitions = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = "\n".join(["You can call these tools:", *definitions])
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _move_system_text_to_last_prompt(messages: list[Message]) -> list[Message]:
    system_message, *converted_messages = messages
    index = max((index for index, message in enumerate(converted_messages) if message["role"] == "user"), default=None)
    if index is None:
        return messages
    converted_messages[index] = converted_messages[index] | {
        "content": f"{system_message['content']}\n\n{converted_messages[index]['content']}"
    }
    return converted_messages


def _convert_tool_calls(messages: list[Message], call_format: _ToolCallFormat) -> list[Message]:
    converted_messages = []
    for message in _assign_call_ids(messages) if call_format.has_generated_ids else messages:
        changes: Message = {}
        if "tool_calls" in message and call_format.has_string_arguments:
            changes["tool_calls"] = list(map(_encode_arguments, message["tool_calls"]))
        if "tool_calls" in message and call_format.has_null_content:
            changes["content"] = message["content"] or None
        converted_messages.append(message | changes)
    return converted_messages


def _encode_arguments(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _assign_call_ids(messages: list[Message]) -> list[Message]:
    """Return `messages` with a 9-character ID on each tool call and its result.

    A result without an ID is matched to the oldest pending call.
    """
    converted_messages = []
    new_ids = (f"call{call_number:05d}" for call_number in itertools.count(1))
    pending_ids: list[tuple[object, str]] = []  # The original and the new ID of each call that has no result.
    for message in messages:
        changes: Message = {}
        if "tool_calls" in message:
            original_ids = [call.get("id") for call in message["tool_calls"]]
            pending_ids = [(call_id, call_id if _is_short_id(call_id) else next(new_ids)) for call_id in original_ids]
            calls = zip(message["tool_calls"], pending_ids, strict=True)
            changes["tool_calls"] = [call | {"id": new_id} for call, (_, new_id) in calls]
        elif message["role"] == "tool":
            id_pair = next(
                (id_pair for id_pair in pending_ids if message.get("tool_call_id") in (None, id_pair[0])), None
            )
            if id_pair:
                pending_ids.remove(id_pair)
                changes["tool_call_id"] = id_pair[1]
        converted_messages.append(message | changes)
    return converted_messages


def _is_short_id(call_id: object) -> bool:
    return isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum()
