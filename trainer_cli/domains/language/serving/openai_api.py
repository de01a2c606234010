"""The handlers of `/v1/completions` and `/v1/chat/completions`."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import cached_property, partial
from typing import Any

from trainer_cli.data.item_formats import FieldError
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.messages import Message, parse_message, parse_tools
from trainer_cli.domains.language.chat.tool_calls import ToolCallParser
from trainer_cli.domains.language.generation.completion import Completion
from trainer_cli.domains.language.generation.stop_strings import TextStreamer
from trainer_cli.domains.language.serving.engine import EncodedPrompt, Generation, GenerationEngine, format_prompt_error
from trainer_cli.domains.language.serving.protocol import (
    ChatRequest,
    CompletionRequest,
    SamplingRequest,
    count_usage,
    format_tool_call,
)
from trainer_cli.domains.language.text_prediction import build_sampling_options
from trainer_cli.errors import InputError
from trainer_cli.serving.routes import EventStream

Json = dict[str, Any]


class _ChoiceBuilder:
    """Splits one completion's text into content and, with a `parser`, tool calls."""

    def __init__(self, parser: ToolCallParser | None, tools: list[Message], max_call_count: int | None) -> None:
        self.tool_calls: list[Message] = []
        self._parser = parser
        self._tools = tools
        self._max_call_count = max_call_count
        self._text = ""
        self._content_streamer = TextStreamer(lambda _: self._text, [parser.start_marker] if parser else [])

    def add_text(self, text: str, is_final: bool) -> str:
        """Return the new content. A possible tool call is buffered, and becomes content if it does not parse."""
        if self._parser is None:
            return text
        self._text += text
        content = self._content_streamer.update([], is_final)
        if not (is_final and self._content_streamer.has_stopped):
            return content
        remaining_text = self._text[len(self._content_streamer.text) :]
        calls = self._parser.parse_calls(remaining_text, self._tools)
        self.tool_calls = list(map(format_tool_call, calls[: self._max_call_count]))
        return content if calls else content + remaining_text

    def get_finish_reason(self, completion: Completion) -> str:
        if completion.is_truncated:
            return "length"
        return "tool_calls" if self.tool_calls else "stop"


class OpenAiApi:
    """Converts requests to generations of `engine`, and those to responses or streams of chunks."""

    def __init__(self, engine: GenerationEngine, model_name: str) -> None:
        self._engine = engine
        self._generator = engine.generator
        self._model_name = model_name

    async def complete_text(self, request: CompletionRequest) -> Json | EventStream:
        def prepare_generation() -> Generation:
            prompts = [
                self._engine.encode_prompt(partial(self._encode_text, text), text, "prompt", index)
                for index, text in enumerate(request.prompt)
            ]
            return self._create_generation(request, prompts)

        generation = await self._engine.run_encoding(prepare_generation)
        builders = [_ChoiceBuilder(None, [], None) for _ in generation.completions]
        header = self._build_header("cmpl", "text_completion")
        if request.stream:
            return self._stream_chunks(request, generation, builders, header, lambda text, *_: {"text": text})
        return await self._collect_response(generation, builders, header, lambda text, _: {"text": text})

    async def complete_chat(self, request: ChatRequest) -> Json | EventStream:
        generation, builders = await self._engine.run_encoding(partial(self._prepare_chat, request))
        if request.stream:
            header = self._build_header("chatcmpl", "chat.completion.chunk")
            return self._stream_chunks(request, generation, builders, header, _format_delta)
        header = self._build_header("chatcmpl", "chat.completion")
        return await self._collect_response(generation, builders, header, _format_message)

    def _encode_text(self, text: str) -> EncodedPrompt:
        template = self._generator.template
        if template is None:
            return EncodedPrompt(self._generator.encode_prompt(text), self._generator.decode_tokens)
        tokens = self._generator.validate_prompt_length(template.tokenizer.encode(text or "\n"))
        if template.encoder.decoder_start is not None:
            return EncodedPrompt(tokens, template.decode)
        return EncodedPrompt(tokens, template.decode_continuation)

    @cached_property
    def _tool_call_parser(self) -> ToolCallParser:
        assert self._generator.template
        try:
            return ToolCallParser(self._generator.template)
        except InputError as error:
            raise FieldError(f"This model cannot call tools: {format_prompt_error(error)}", "tools") from None

    def _prepare_chat(self, request: ChatRequest) -> tuple[Generation, list[_ChoiceBuilder]]:
        messages = [
            _parse_field(partial(parse_message, message), "messages", index)
            for index, message in enumerate(request.messages)
        ]
        tools = []
        if request.tool_choice != "none":
            tools = _parse_field(partial(parse_tools, request.tools or [], "tools"), "tools")
        parser = self._tool_call_parser if tools else None
        forced_text = _get_forced_text(request.tool_choice, tools, parser)
        conversation = Conversation(messages, tools or None)
        prompt = self._engine.encode_prompt(
            partial(self._encode_conversation, conversation, forced_text), conversation, "messages"
        )
        generation = self._create_generation(request, [prompt])
        max_call_count = 1 if request.parallel_tool_calls is False else None
        return generation, [_ChoiceBuilder(parser, tools, max_call_count) for _ in generation.completions]

    def _encode_conversation(self, conversation: Conversation, forced_text: str) -> EncodedPrompt:
        """Return the prompt of a response that starts with `forced_text`."""
        generator = self._generator
        assert generator.template
        forced_tokens = generator.template.tokenizer.encode(forced_text, add_special_tokens=False)
        tokens = generator.validate_prompt_length(generator.encode_prompt(conversation) + forced_tokens)
        return EncodedPrompt(tokens, lambda new_tokens: generator.decode_tokens(forced_tokens + new_tokens))

    def _create_generation(self, request: SamplingRequest, prompts: list[EncodedPrompt]) -> Generation:
        sample_count = request.n or 1
        sampling_parameters = request.model_dump(include={"temperature", "top_k", "top_p"}, exclude_none=True)
        if request.top_p == 0:  # The smallest set of candidates is the most likely token.
            sampling_parameters |= {"top_p": 1, "top_k": 1}
        options = build_sampling_options(sampling_parameters, sample_count)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        stop_strings = request.stop or []
        return self._engine.create_generation(prompts, request.token_limit, sample_count, options, seed, stop_strings)

    def _build_header(self, id_prefix: str, object_type: str) -> Json:
        response_id = f"{id_prefix}-{secrets.token_hex(12)}"
        return {"id": response_id, "object": object_type, "created": int(time.time()), "model": self._model_name}

    async def _collect_response(
        self,
        generation: Generation,
        builders: list[_ChoiceBuilder],
        header: Json,
        format_choice: Callable[[str, list[Message]], Json],
    ) -> Json:
        choices = []
        for index, text in enumerate(await self._engine.generate_texts(generation)):
            builder = builders[index]
            content = builder.add_text(text, is_final=True)
            finish_reason = builder.get_finish_reason(generation.completions[index])
            choices.append(_build_choice(index, format_choice(content, builder.tool_calls), finish_reason))
        return header | {"choices": choices, "usage": count_usage(generation)}

    async def _stream_chunks(
        self,
        request: SamplingRequest,
        generation: Generation,
        builders: list[_ChoiceBuilder],
        header: Json,
        format_choice: Callable[[str, list[Message], bool], Json],
    ) -> AsyncGenerator[Json, None]:
        started_indices = set()
        async with aclosing(self._engine.stream_fragments(generation, is_incremental=True)) as fragments:
            async for index, text, is_final in fragments:
                builder = builders[index]
                content = builder.add_text(text, is_final)
                if content or is_final:
                    fields = format_choice(content, builder.tool_calls, index not in started_indices)
                    started_indices.add(index)
                    finish_reason = builder.get_finish_reason(generation.completions[index]) if is_final else None
                    yield header | {"choices": [_build_choice(index, fields, finish_reason)]}
        if request.stream_options and request.stream_options.include_usage:
            yield header | {"choices": [], "usage": count_usage(generation)}


def _parse_field(parse_value: Callable[[], Any], *location: str | int) -> Any:
    try:
        return parse_value()
    except InputError as error:
        raise FieldError(format_prompt_error(error), *location) from None


def _get_forced_text(tool_choice: Any, tools: list[Message], parser: ToolCallParser | None) -> str:
    """Return the text with which the response must start, so that it makes the call that `tool_choice` demands."""
    if tool_choice in (None, "auto", "none"):
        return ""
    if parser is None:
        raise FieldError(
            f"Without `tools`, `tool_choice` must be 'auto' or 'none'; got {tool_choice!r:.80}.", "tool_choice"
        )
    if tool_choice == "required":
        return parser.get_forcing_prefix(None)
    with suppress(LookupError, TypeError):
        name = tool_choice["function"]["name"]
        if any(tool["function"]["name"] == name for tool in tools):
            return parser.get_forcing_prefix(name)
    raise FieldError(
        "`tool_choice` must be 'auto', 'none', 'required', or an object that names one of `tools`; got "
        f"{tool_choice!r:.80}.",
        "tool_choice",
    )


def _build_choice(index: int, fields: Json, finish_reason: str | None) -> Json:
    return {"index": index, **fields, "logprobs": None, "finish_reason": finish_reason}


def _format_message(content: str, tool_calls: list[Message]) -> Json:
    if tool_calls:
        return {"message": {"role": "assistant", "content": content.strip() or None, "tool_calls": tool_calls}}
    return {"message": {"role": "assistant", "content": content}}


def _format_delta(content: str, tool_calls: list[Message], is_first: bool) -> Json:
    delta: Json = {"role": "assistant", "content": content} if is_first else {"content": content}
    if tool_calls:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(tool_calls)]
    return {"delta": delta}
