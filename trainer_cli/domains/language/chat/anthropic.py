"""Converting the content blocks of Anthropic's messages to OpenAI's layout."""

from collections.abc import Iterator, Mapping
from typing import Any

_BLOCK_TYPES = ("tool_use", "tool_result", "thinking")
_THINKING_KEYS = {"thinking", "signature"}  # The signature only authenticates the block to Anthropic's API.
_CONVERTED_KEYS = {"input": "arguments", "tool_use_id": "tool_call_id"}


def expand_blocks(raw_message: Any) -> Iterator[Any]:
    """Yield a message for each `tool_result` block, and then one with the other blocks, which are parsed later.

    A message without `tool_use`, `tool_result` or `thinking` blocks is yielded unchanged.
    """
    blocks = raw_message.get("content") if isinstance(raw_message, Mapping) else None
    if not (isinstance(blocks, list) and any(_get_block_type(block) in _BLOCK_TYPES for block in blocks)):
        yield raw_message
        return
    segments = []
    converted_fields: dict[str, Any] = {}
    for block in blocks:
        block_type = _get_block_type(block)
        if block_type == "tool_result":
            result = {"content": ""} | _convert_block(block)
            yield raw_message | result | {"role": "tool", "is_error": result.get("is_error") or None}
        elif block_type == "tool_use" and not raw_message.get("tool_calls"):
            converted_fields.setdefault("tool_calls", []).append(_convert_block(block))
        elif block_type == "thinking" and _is_convertible_thinking(block) and not raw_message.get("reasoning_content"):
            converted_fields["reasoning_content"] = converted_fields.get("reasoning_content", "") + block["thinking"]
        else:
            segments.append(block)
    if segments or converted_fields:
        yield raw_message | converted_fields | {"content": segments}


def _get_block_type(block: Any) -> Any:
    return block.get("type") if isinstance(block, Mapping) else None


def _is_convertible_thinking(block: Mapping[str, Any]) -> bool:
    return isinstance(block.get("thinking"), str) and _convert_block(block).keys() <= _THINKING_KEYS


def _convert_block(block: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields under OpenAI's names, without the nulls that Parquet adds for the keys of other blocks."""
    return {_CONVERTED_KEYS.get(key, key): value for key, value in block.items() if key != "type" and value is not None}
