"""Parsing the tool calls in a response. Their syntax is inferred from the chat template, by rendering probe calls.

A call is a name, followed either by a JSON object, or by keys and values between delimiters. The latter covers the
formats that resemble XML, Python or JavaScript.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.messages import Message
from trainer_cli.domains.language.chat.rendering import PROBE_ARGUMENT, PROBE_PROMPT
from trainer_cli.domains.language.chat.template import ChatTemplate
from trainer_cli.domains.language.chat.verification import REASONING_TAG_PATTERN
from trainer_cli.errors import InputError
from trainer_cli.utils.sequences import find_common_prefix

_NAMES = ("probe7", "probe8")
_NUMBERS = {"keyA": 7007, "keyB": 8008}
_NAME_PATTERN = r"[\w.-]+"
_KEY_PATTERN = r"""([^\s"'<>=:,(){}][^\n"'<>=:,(){}]*)"""
_DECODE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class ToolCallParser:
    """The tool-call syntax of one template. Raises `InputError` if it has none, or one that cannot be parsed.

    Attributes:
        start_marker: The text at which a response's tool calls begin.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        call_text = self._render_calls(_NUMBERS)
        self._prefix, _, call_text = call_text.partition(_NAMES[0])
        decoded_prefix = template.remove_response_prefix(self._prefix)
        start_delimiter = re.split(rf"</{REASONING_TAG_PATTERN}>", decoded_prefix)[-1].lstrip()
        self._name_suffix = _get_common_prefix(call_text, self._render_calls({}).partition(_NAMES[0])[2])
        if json_match := re.search(r'\{\s*"keyA":\s*7007,\s*"keyB":\s*8008\s*\}', call_text):
            self._name_suffix = call_text[: json_match.start()]
        if not start_delimiter:
            raise InputError(
                "the chat template renders a tool call without a start delimiter: "
                f"{self._render_calls(_NUMBERS)!r:.120}."
            )
        self.start_marker = start_delimiter.split()[0]
        self._first_call = re.compile(f"{_build_delimiter_pattern(start_delimiter)}({_NAME_PATTERN})")
        self._next_call = self._first_call
        end_delimiter = call_text.partition("8008")[2]
        with suppress(InputError):  # The template may allow only one call.
            separator = self._render_calls(_NUMBERS, _NUMBERS).partition("8008")[2].partition(_NAMES[1])[0]
            next_start_delimiter = _get_common_prefix(start_delimiter[::-1], separator[::-1])[::-1]
            end_delimiter = _get_common_prefix(end_delimiter, separator.removesuffix(next_start_delimiter))
            lookahead = _build_delimiter_pattern(self._name_suffix)
            self._next_call = re.compile(
                f"{_build_delimiter_pattern(next_start_delimiter)}({_NAME_PATTERN})(?={lookahead})"
            )
        self._json_start = (
            re.compile(_build_delimiter_pattern(self._name_suffix) + r"\s*(?=\{)") if json_match else None
        )
        if not json_match:
            self._infer_delimiters(call_text, end_delimiter)
        arguments = {"keyA": PROBE_ARGUMENT, "keyB": 8008}
        probe_text = self._render_calls(arguments)
        if self.parse_calls(probe_text, []) != [ToolCall(_NAMES[0], arguments)]:
            raise InputError(
                f"the chat template renders tool calls in a syntax that cannot be parsed: {probe_text!r:.120}."
            )

    def _infer_delimiters(self, call_text: str, end_delimiter: str) -> None:
        # The suffix follows only the last call.
        suffix_length = len(call_text.partition("8008")[2]) - len(end_delimiter)
        match = re.match("(.*)keyA(.*)7007(.*)keyB", call_text, re.DOTALL)
        string_match = re.search(f"keyA(.*){PROBE_ARGUMENT}", self._render_calls({"keyA": PROBE_ARGUMENT}), re.DOTALL)
        if not (match and string_match):
            raise InputError(
                f"the chat template renders the arguments of a tool call in an unknown order: {call_text!r:.120}."
            )
        first_key_prefix, assignment, separator = match.groups()
        string_assignment = string_match[1]
        # A string value is identified by quotes, as in Python, by a distinct delimiter, or only by the tool's schema.
        self._quote = string_assignment.removeprefix(assignment) if string_assignment.startswith(assignment) else ""
        self._marks_strings = string_assignment != assignment
        string_pattern = re.escape(string_assignment) if self._marks_strings and not self._quote else "(?!)"
        key_pattern = f"{_KEY_PATTERN}(?:({string_pattern})|{re.escape(assignment)})"
        self._first_key = re.compile(_build_delimiter_pattern(first_key_prefix) + key_pattern)
        empty_text = self._render_calls({}).partition(_NAMES[0])[2]
        self._empty_call = re.compile(_build_delimiter_pattern(empty_text[: len(empty_text) - suffix_length].rstrip()))
        self._value_end = re.compile(
            f"{_build_delimiter_pattern(separator)}{key_pattern}|{_build_delimiter_pattern(end_delimiter)}"
        )

    def _render_calls(self, *arguments: Mapping[str, Any]) -> str:
        schema = {"type": "object", "properties": {key: {"type": "integer", "description": "A"} for key in _NUMBERS}}
        tools = [
            {"type": "function", "function": {"name": name, "description": "A", "parameters": schema}}
            for name in _NAMES
        ]
        calls = [
            {"type": "function", "function": {"name": name, "arguments": dict(values)}}
            for name, values in zip(_NAMES, arguments, strict=False)
        ]
        messages: list[Message] = [
            {"role": "user", "content": PROBE_PROMPT},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        return self._template.render_response(Conversation(messages, tools))

    def get_forcing_prefix(self, name: str | None) -> str:
        """Return the start of a response that calls the tool `name`, or any tool if that is None."""
        return (
            self._prefix
            if name is None
            else self._prefix + name + self._name_suffix.replace(_NAMES[0], name).rstrip(" ")
        )

    def parse_calls(self, text: str, tools: Sequence[Message]) -> list[ToolCall]:
        """Return the calls in a response, up to the first malformed one. `tools` define the argument types."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        calls = []
        match = self._first_call.search(text)
        with suppress(*_DECODE_ERRORS):
            while match:
                arguments, end = self._parse_arguments(text, match.end(), schemas.get(match[1]))
                calls.append(ToolCall(match[1], arguments))
                match = self._next_call.search(text, end)
        return calls

    def _parse_arguments(self, text: str, start: int, schema: Any) -> tuple[dict[str, Any], int]:
        """Return the arguments that follow a name at `start`, and their end. Raises `ValueError` if malformed."""
        if self._json_start:
            json_match = self._json_start.match(text, start)
            if not json_match:
                raise ValueError(f"The tool call at offset {start} has no JSON object.")
            return json.JSONDecoder(strict=False).raw_decode(text, json_match.end())
        key_match = self._first_key.match(text, start)
        if not key_match:
            if not (empty_match := self._empty_call.match(text, start)):
                raise ValueError(f"The tool call at offset {start} has no end delimiter.")
            return {}, empty_match.end()
        arguments = {}
        while key_match[1]:
            key = key_match[1]
            arguments[key], key_match = self._parse_value(text, key_match, _is_string_parameter(schema, key))
        return arguments, key_match.end()

    def _parse_value(self, text: str, key_match: re.Match[str], expects_string: bool) -> tuple[Any, re.Match[str]]:
        """Return the value after `key_match`, and the match of the next key or of the call's end."""
        for end_match in self._value_end.finditer(text, key_match.end()):
            value_text = text[key_match.end() : end_match.start()]
            if key_match[2] or (expects_string and not self._marks_strings):
                return value_text, end_match
            try:
                return self._decode_value(value_text), end_match
            except _DECODE_ERRORS:
                if not self._quote:  # Otherwise the delimiter was inside the value.
                    return value_text, end_match
        raise ValueError(f"The argument {key_match[1]!r} has no end delimiter.")

    def _decode_value(self, text: str) -> Any:
        if len(self._quote) > 1:  # A special token quotes the strings, and keys have no quotes.
            segments = text.split(self._quote)
            if not len(segments) % 2:
                raise ValueError(f"The value {text!r:.80} has an unterminated string.")
            segments[::2] = [re.sub(r"([\w-]+):", r'"\1":', segment) for segment in segments[::2]]
            segments[1::2] = map(json.dumps, segments[1::2])
            text = "".join(segments)
        try:
            return json.loads(text, strict=False)
        except ValueError:
            return json.loads(json.dumps(ast.literal_eval(text.strip())))


def _get_common_prefix(first_text: str, second_text: str) -> str:
    return find_common_prefix([first_text, second_text])


def _build_delimiter_pattern(delimiter: str) -> str:
    """Return a regex for `delimiter` in which whitespace is optional, and the probe's name matches any tool name."""
    pattern = "".join(
        f"{re.escape(character)}?" if character.isspace() else re.escape(character) for character in delimiter
    )
    return pattern.replace(_NAMES[0], _NAME_PATTERN)


def _is_string_parameter(schema: Any, key: str) -> bool:
    """Return whether a tool's JSON schema, which comes from a request, allows a string for the argument `key`."""
    with suppress(LookupError, TypeError, AttributeError):
        parameter = schema["properties"][key]
        return any("string" in option.get("type", ()) for option in parameter.get("anyOf", [parameter]))
    return False
