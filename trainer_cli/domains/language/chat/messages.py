"""Parsing chat messages and tools from the formats that datasets use."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.chat.anthropic import expand_blocks
from trainer_cli.errors import InputError, format_truncated_list

# It has a canonical `role`, a string `content`, and may have `weight: 0`. The template must render its other keys.
Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TRAINING_FLAG_KEYS = ("weight", "loss_weight", "loss", "train")  # False or 0 excludes a response from the loss.
_CALL_ROLE_ALIASES = ("function_call", "tool_call")  # The content of such a message is a call in JSON.
_ROLE_ALIASES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALL_ROLE_ALIASES),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
}
_ROLE_BY_ALIAS = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}
_CONTENT_KEYS = ("content", "value")
_PAYLOAD_KEYS = frozenset({*_CONTENT_KEYS, "tool_calls", "function_call"})
_TEXT_SEGMENT_TYPES = ("text", "input_text", "output_text")
# The names of a tool's `parameters` in Anthropic's API, MCP and Gemini's API. Most templates would omit these keys.
_SCHEMA_ALIASES = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_MESSAGE_LIST_PATTERN = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)

# A string or a closing brace, and the whitespace by which NumPy separates it from the next item. The closing quotes are
# optional, so that matching takes linear time.
_ITEM_END_PATTERN = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s+(?=['"{]))?""")


def format_excerpt(value: object) -> str:
    """Return the quoted start of `value`, for an error message."""
    return repr(str(value)[:40])


def format_ignore_hint(keys: Iterable[str]) -> str:
    """Return an error hint with the `ignore` option that excludes `keys`."""
    return f"To train without it, set the source's `ignore: [{', '.join(dict.fromkeys(keys))}]`."


def parse_list(text: str) -> list[Any] | None:
    """Parse a list in JSON, or as pandas writes a list or an array to CSV. Return None if `text` is not a list."""
    if not text.lstrip().startswith("["):
        return None
    for parse_literal in (json.loads, _parse_python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse_literal(text.strip())
            return value if isinstance(value, list) else None
    return None


def _parse_python_literal(text: str) -> Any:
    """Parse `text`, in which commas may be absent. Python itself would concatenate adjacent strings."""
    return ast.literal_eval(_ITEM_END_PATTERN.sub(lambda match: match[1] + ("," if match[2] else ""), text))


def parse_turns(text: str, default_role: str, ignored_keys: Collection[str] = ()) -> list[Message]:
    """Parse `text` as a message or a list of messages. Any other text is one message of `default_role`."""
    is_single_object = text.lstrip().startswith("{")
    items = parse_list(f"[{text}]" if is_single_object else text)
    if items and all(_is_message(item, is_single_object) for item in items):
        return parse_messages(items, ignored_keys)
    if items is None and _MESSAGE_LIST_PATTERN.fullmatch(text):
        raise InputError(f"{format_excerpt(text)} resembles a list of messages, but is neither JSON nor Python.")
    return [{"role": default_role, "content": text}]


def _is_message(value: object, is_single_object: bool) -> bool:
    """Return whether `value` is a message dict.

    A JSON response may have the same keys, so a dict with an unknown `role` is a message only inside a list.
    """
    if not (isinstance(value, dict) and value.keys() & _PAYLOAD_KEYS):
        return False
    role = normalize_name(str(value.get("role", value.get("from"))))
    return role in _ROLE_BY_ALIAS or ("role" in value and not is_single_object)


def parse_messages(raw_messages: Iterable[object], ignored_keys: Collection[str] = ()) -> list[Message]:
    """Apply `parse_message` to each item. One of Anthropic's messages may expand to several."""
    return [parse_message(message, ignored_keys) for item in raw_messages for message in expand_blocks(item)]


def parse_message(raw_message: object, ignored_keys: Collection[str] = ()) -> Message:
    """Normalize a message in OpenAI's or ShareGPT's format, without `ignored_keys`. Raises `InputError` if invalid."""
    if not isinstance(raw_message, Mapping):
        raise InputError(f"a message must have a `role` and a `content`, but one is {format_excerpt(raw_message)}.")
    fields = {normalize_name(str(key)): value for key, value in raw_message.items()}
    message = _select_non_empty_fields(fields, ignored_keys)
    raw_role = _pop_aliased_value(message, ("role", "from"))
    role = _parse_role(raw_role)
    content = _pop_aliased_value(message, _CONTENT_KEYS)
    if normalize_name(str(raw_role)) in _CALL_ROLE_ALIASES and content is not None:
        raw_calls = _decode_json(content)
        content = None
    else:
        raw_calls = _pop_aliased_value(message, ("tool_calls", "function_call"))
    # Only an assistant's content may be null, as it is in a tool call.
    has_content_key = any(key in fields and (role == "assistant" or fields[key] is not None) for key in _CONTENT_KEYS)
    if raw_calls is None and not has_content_key:
        key_names = format_truncated_list(key for key, value in fields.items() if value is not None)
        raise InputError(f"a message with role={role} has no `content`, only {key_names}.")
    if raw_calls is not None:
        message["tool_calls"] = _parse_tool_calls(raw_calls, ignored_keys)
    if reasoning_key := next((key for key in REASONING_KEYS if key in message), None):
        message[reasoning_key] = _pop_aliased_value(message, REASONING_KEYS)
    if not _pop_training_flags(message, role):
        message["weight"] = 0
    return message | {"role": role, "content": "" if content is None else parse_content(content, ignored_keys)}


def _select_non_empty_fields(fields: Mapping[str, Any], ignored_keys: Collection[str]) -> dict[str, Any]:
    """Return the fields that are neither ignored nor empty, like `refusal: null` and `annotations: []`."""
    return {key: value for key, value in fields.items() if key not in ignored_keys and value not in (None, "", [])}


def _pop_aliased_value(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove `keys`, which are aliases of one field, and return their value or None.

    Raises `InputError` if their values differ.
    """
    values = {key: fields.pop(key) for key in keys if key in fields}
    first_value = next(iter(values.values()), None)
    if any(value != first_value for value in values.values()):
        conflict = " and ".join(f"`{key}`: {format_excerpt(value)}" for key, value in values.items())
        raise InputError(f"a message has both {conflict}. {format_ignore_hint(list(values)[1:])}")
    return first_value


def _reject_unknown_keys(fields: Mapping[str, Any], subject: str) -> None:
    if fields:
        key, value = next(iter(fields.items()))
        raise InputError(
            f"{subject} has the unknown key `{key}`: {format_excerpt(value)}. {format_ignore_hint(fields)}"
        )


def _pop_training_flags(message: Message, role: str) -> bool:
    """Remove the keys that include or exclude `message` from the loss, and return whether all of them include it."""
    flags = {key: message.pop(key) for key in TRAINING_FLAG_KEYS if key in message}
    for key, value in flags.items():
        if value not in (0, 1):
            raise InputError(f"a message's `{key}` must be the number 0 or 1, or a boolean, but is {value!r}.")
        if value and role != "assistant" and key != "weight":
            raise InputError(f"a message with role={role} has `{key}`: {value}, but only responses can be trained on.")
    return all(flags.values())


def _parse_role(raw_role: object) -> str:
    role = _ROLE_BY_ALIAS.get(normalize_name(str(raw_role)))
    if role is None:
        error_message = "a message has no `role`" if raw_role is None else f"the role '{raw_role}' is unknown"
        raise InputError(f"{error_message}. The roles are {', '.join(_ROLE_ALIASES)}.")
    return role


def parse_content(content: object, ignored_keys: Collection[str] = ()) -> str:
    """Return a string unchanged, a list of text segments concatenated, and any other value as JSON."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    texts = []
    for segment in content:
        is_text = isinstance(segment, Mapping) and segment.get("type", "text") in _TEXT_SEGMENT_TYPES
        if not (is_text and any(isinstance(segment.get(key), str) for key in ("text", "value"))):
            raise InputError(f"a message's `content` must contain only text, but has {format_excerpt(segment)}.")
        fields = _select_non_empty_fields(segment, {"type", *ignored_keys})
        texts.append(_pop_aliased_value(fields, ("text", "value")) or "")
        _reject_unknown_keys(fields, "a text segment")
    return "".join(texts)


def _decode_json(value: Any) -> Any:
    """Decode `value` repeatedly while it is a JSON string, since some files encode their arguments twice."""
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value)
    return value


def _parse_tool_calls(raw_calls: object, ignored_keys: Collection[str]) -> list[Message]:
    calls = (parse_list(raw_calls) or _decode_json(raw_calls)) if isinstance(raw_calls, str) else raw_calls
    calls = [calls] if isinstance(calls, Mapping) else calls
    if not calls or not isinstance(calls, list) or not all(isinstance(call, Mapping) for call in calls):
        raise InputError(f"`tool_calls` must be a list of calls, but is {format_excerpt(raw_calls)}.")
    return [_parse_tool_call(call, ignored_keys) for call in calls]


def _parse_tool_call(raw_call: Mapping[str, Any], ignored_keys: Collection[str]) -> Message:
    """Return a call in OpenAI's layout, but with a mapping as `arguments`. Templates would quote a string."""
    # `index` is redundant with the order of the list.
    fields = _select_non_empty_fields(raw_call, {"type", "index", *ignored_keys})
    call = {"id": fields.pop("id")} if "id" in fields else {}
    if isinstance(fields.get("function"), Mapping):
        function = _select_non_empty_fields(fields.pop("function"), ignored_keys)
        _reject_unknown_keys(fields, "a tool call")
        fields = function
    name = fields.pop("name", None)
    if not isinstance(name, str):
        raise InputError(f"a tool call must have a `name`, but one is {format_excerpt(raw_call)}.")
    raw_arguments = _pop_aliased_value(fields, ("arguments", "parameters", "args"))
    arguments = {} if raw_arguments is None else _decode_json(raw_arguments)
    if not isinstance(arguments, Mapping):
        raise InputError(f"the `arguments` of '{name}' must be a JSON object, but are {format_excerpt(raw_arguments)}.")
    _reject_unknown_keys(fields, "a tool call")
    return call | {"type": "function", "function": {"name": name, "arguments": arguments}}


def parse_tools(raw_tools: object, key: str) -> list[Message]:
    """Return tool definitions in OpenAI's layout, in which `function` wraps each. `key` is their name in errors."""
    items = parse_list(raw_tools) if isinstance(raw_tools, str) else raw_tools
    if not isinstance(items, list):
        raise InputError(f"`{key}` must be a list, but is {format_excerpt(raw_tools)}.")
    tools = []
    for tool in map(_decode_json, items):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise InputError(f"each of `{key}` must be a function with a `name`, but one is {format_excerpt(tool)}.")
        if function is tool:
            function = {name: value for name, value in tool.items() if (name, value) != ("type", "function")}
        wrapper = tool if "function" in tool else {"type": "function"}
        tools.append({**wrapper, "function": _normalize_schema_key(function)})
    return tools


def _normalize_schema_key(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `function` with its schema in `parameters`. Raises `InputError` if it has several schemas."""
    schema_keys = [key for key in ("parameters", *_SCHEMA_ALIASES) if function.get(key) is not None]
    if len(schema_keys) > 1:
        raise InputError(f"the tool '{function['name']}' has both `{schema_keys[0]}` and `{schema_keys[1]}`. Keep one.")
    if schema_keys in ([], ["parameters"]):
        return function
    other_fields = {key: value for key, value in function.items() if key not in _SCHEMA_ALIASES}
    return other_fields | {"parameters": function[schema_keys[0]]}
