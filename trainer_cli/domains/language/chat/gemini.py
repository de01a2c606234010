"""Converting Gemini's layout of conversations, with `contents`, `parts` and `functionDeclarations`, to OpenAI's."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from trainer_cli.domains.language.chat.messages import format_excerpt, parse_list
from trainer_cli.errors import InputError

CONTENTS_COLUMN = "contents"
SYSTEM_COLUMNS = ("systeminstruction", "system_instruction")
ROW_COLUMNS = frozenset({CONTENTS_COLUMN, *SYSTEM_COLUMNS, "tools", "generationconfig", "generation_config", "id"})
_CALL_KEYS = ("functionCall", "function_call")
_RESULT_KEYS = ("functionResponse", "function_response")
_DECLARATION_KEYS = ("functionDeclarations", "function_declarations")


def expand_parts(raw_message: Any) -> Iterator[Any]:
    """Yield a message for each tool result in `parts`, and then one with the other parts, which are parsed later.

    A message without `parts` is yielded unchanged.
    """
    if not (isinstance(raw_message, Mapping) and "parts" in raw_message and "content" not in raw_message):
        yield raw_message
        return
    fields = dict(raw_message)
    parts = fields.pop("parts")
    segments = []
    calls = []
    thoughts = []
    has_results = False
    for part in parts if isinstance(parts, list) else [parts]:
        if (call := _get_only_value(part, _CALL_KEYS)) is not None:
            calls.append(call)
        elif (result := _get_only_value(part, _RESULT_KEYS)) is not None:
            has_results = True
            yield fields | _convert_result(result)
        elif isinstance(part, Mapping) and part.keys() == {"text", "thought"}:
            if part["thought"]:
                thoughts.append(str(part["text"]))
            else:
                segments.append({"text": part["text"]})
        else:
            segments.append({"text": part} if isinstance(part, str) else part)
    if thoughts:
        fields["reasoning_content"] = "".join(thoughts)
    if segments or calls or thoughts or not has_results:
        yield fields | {"content": segments} | ({"tool_calls": calls} if calls else {})


def unwrap_system_instruction(text: str) -> str:
    """Return the JSON list of the parts in a `systemInstruction`, whose role has no meaning, or else `text`."""
    items = parse_list(f"[{text}]") if text.lstrip().startswith("{") else None
    if not (items and isinstance(items[0], dict) and "parts" in items[0]):
        return text
    if unknown_keys := items[0].keys() - {"role", "parts"}:
        raise InputError(f"the system instruction has the unknown key `{min(map(str, unknown_keys))}`. Remove it.")
    parts = items[0]["parts"]
    return json.dumps(parts if isinstance(parts, list) else [parts], default=str)


def unwrap_declarations(text: str) -> list[Any] | str:
    """Return a list of tools with each group of `functionDeclarations` flattened, or `text` if it is not a list."""
    items = parse_list(text)
    if items is None:
        return text
    groups = [_get_only_value(item, _DECLARATION_KEYS) for item in items]
    return [
        tool
        for item, group in zip(items, groups, strict=True)
        for tool in (group if isinstance(group, list) else [item])
    ]


def _get_only_value(value: Any, keys: tuple[str, ...]) -> Any:
    """Return the value of a mapping whose only key is one of `keys`, and otherwise None."""
    is_match = isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in keys
    return next(iter(value.values())) if is_match else None


def _convert_result(result: Any) -> dict[str, Any]:
    if not (isinstance(result, Mapping) and "response" in result):
        raise InputError(f"a `functionResponse` must have a `response`, but one is {format_excerpt(result)}.")
    names = {"response": "content", "id": "tool_call_id"}
    return {str(names.get(key, key)): value for key, value in result.items()} | {"role": "tool"}
