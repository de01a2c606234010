"""The requests and responses of OpenAI's completion APIs."""

import json
import secrets
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from trainer_cli.domains.language.chat.messages import Message
from trainer_cli.domains.language.chat.tool_calls import ToolCall
from trainer_cli.domains.language.serving.engine import Generation
from trainer_cli.serving.routes import RequestBody

_MAX_SAMPLE_COUNT = 128
_FUNCTION_SCHEMA = {"type": "object", "required": ["name"], "properties": {"name": {"type": "string"}}}
_TOOL_SCHEMA = {
    "type": "object",
    "required": ["type", "function"],
    "properties": {"type": {"const": "function"}, "function": _FUNCTION_SCHEMA},
}
_TEXT_PART_SCHEMA = {
    "type": "object",
    "required": ["type", "text"],
    "properties": {"type": {"const": "text"}, "text": {"type": "string"}},
    "additionalProperties": False,
}
MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"enum": ["system", "developer", "user", "assistant", "tool"]},
        "content": {"type": ["string", "array", "null"], "items": _TEXT_PART_SCHEMA},
        "tool_calls": {"type": ["array", "null"], "items": _TOOL_SCHEMA},
        "tool_call_id": {"type": "string"},
    },
}
RESPONSE_SCHEMA = {
    "type": "object",
    "required": ["id", "object", "created", "model", "choices", "usage"],
    "properties": {"choices": {"type": "array", "items": {"type": "object", "required": ["index", "finish_reason"]}}},
}


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _build_strings_type(strings_type: Any) -> Any:
    """Return a list annotation that also accepts one string. A union would report an error for each alternative."""
    return Annotated[strings_type, BeforeValidator(_wrap_string, json_schema_input_type=str | strings_type)]


def _build_neutral_type(*neutral_values: Any) -> Any:
    """Return the annotation of a parameter that is not supported, and therefore accepted only if it has no effect."""

    def check_value(value: Any) -> None:
        if value is not None and value not in neutral_values:
            raise ValueError(
                f"the value {value!r:.80} is not supported: the parameter must be omitted or "
                f"{json.dumps(neutral_values[0])}"
            )

    return Annotated[None, BeforeValidator(check_value), WithJsonSchema({"enum": [*neutral_values, None]})]


StopStrings: Any = _build_strings_type(list[Annotated[str, Field(min_length=1)]])
Prompts: Any = _build_strings_type(Annotated[list[str], Field(min_length=1)])
NeutralZero: Any = _build_neutral_type(0)
NeutralFalse: Any = _build_neutral_type(False)
NeutralBias: Any = _build_neutral_type({})
NeutralFormat: Any = _build_neutral_type({"type": "text"})
NeutralText: Any = _build_neutral_type("")
NeutralOne: Any = _build_neutral_type(1)
_TOOL_CHOICE_SCHEMA = {"anyOf": [{"enum": ["auto", "none", "required", None]}, _TOOL_SCHEMA]}


class StreamOptions(RequestBody):
    include_usage: bool | None = None


class SamplingRequest(RequestBody):
    """The parameters that both APIs share."""

    model: str | None = Field(None, description="Any name, since the server has one model.")
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(
        None, ge=0, le=2, description="By default 0, or 1 with top_p, top_k or n above 1."
    )
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=_MAX_SAMPLE_COUNT)
    seed: int | None = Field(None, description="By default, a random one.")
    stop: StopStrings | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = Field(None, description="Not used.")
    frequency_penalty: NeutralZero = None
    presence_penalty: NeutralZero = None
    logit_bias: NeutralBias = None
    logprobs: NeutralFalse = None

    @property
    def token_limit(self) -> tuple[str, int | None]:
        """The name and the value of the limit on new tokens."""
        return "max_tokens", self.max_tokens


class CompletionRequest(SamplingRequest):
    """Continue each prompt, without a chat template."""

    prompt: Prompts = Field(examples=["Once upon a time"])
    echo: NeutralFalse = None
    suffix: NeutralText = None
    best_of: NeutralOne = None


class ChatRequest(SamplingRequest):
    """Generate the next assistant message."""

    messages: list[Annotated[dict[str, Any], WithJsonSchema(MESSAGE_SCHEMA)]] = Field(
        min_length=1, examples=[[{"role": "user", "content": "Hello"}]]
    )
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[dict[str, Any], WithJsonSchema(_TOOL_SCHEMA)]] | None = None
    tool_choice: Annotated[Any, WithJsonSchema(_TOOL_CHOICE_SCHEMA)] = None
    parallel_tool_calls: bool | None = None
    metadata: dict[str, str] | None = Field(None, description="Not used.")
    response_format: NeutralFormat = None
    top_logprobs: NeutralZero = None
    store: NeutralFalse = None

    @property
    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens:
            return "max_completion_tokens", self.max_completion_tokens
        return super().token_limit


def format_tool_call(call: ToolCall) -> Message:
    """Return `call` in OpenAI's layout. Its ID has the 9 alphanumeric characters that some templates require."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"c{secrets.token_hex(4)}", "type": "function", "function": function}


def count_usage(generation: Generation) -> dict[str, int]:
    """Return the token counts. A prompt counts once for all its samples, and an end token counts as generated."""
    prompt_token_count = sum(len(prompt.tokens) for prompt in generation.prompts)
    completion_token_count = sum(len(completion.tokens) for completion in generation.completions)
    return {
        "prompt_tokens": prompt_token_count,
        "completion_tokens": completion_token_count,
        "total_tokens": prompt_token_count + completion_token_count,
    }
