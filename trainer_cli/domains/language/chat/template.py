"""Tokenizing conversations, and marking the tokens that are trained on.

A response is trained after exactly the tokens that the model receives when it generates that response. Each prompt is
therefore rendered and tokenized as for generation, and a template needs no assistant markers.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.messages import REASONING_KEYS, Message
from trainer_cli.domains.language.chat.rendering import (
    PROBE_ARGUMENT,
    PROBE_PROMPT,
    PROBE_RESPONSE,
    ConversationRenderer,
    build_tool_probe,
)
from trainer_cli.domains.language.chat.verification import REASONING_TAG_PATTERN, VerifiedRenderer
from trainer_cli.errors import InputError
from trainer_cli.utils.sequences import find_common_prefix


class Example(NamedTuple):
    tokens: list[int]
    is_trained: list[bool]


class ChatTemplate:
    """The template of a decoder-only model, whose response continues the prompt.

    Attributes:
        end_token: The ID of the token that ends a response without tool calls.
    """

    def __init__(self, encoder: ChatTokens) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.build_tokenizer()
        self._render_conversation = ConversationRenderer(encoder).render_conversation
        self._verified_renderer = VerifiedRenderer(self._render_turn)
        self._response_prefix, self._response_suffix, self.end_token = self._detect_response_delimiters()

    @property
    def end_tokens(self) -> set[int]:
        """The IDs of the tokens that end a response, with or without tool calls."""
        return {self.end_token, self._tool_call_end_token}

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        """Return the tokens after which the model generates its response to `conversation`."""
        prompt_text, _ = self._verified_renderer.render_turn(conversation, has_response=False)
        return self._encode_text(prompt_text)

    def render_response(self, conversation: Conversation) -> str:
        """Return the last message as the model would generate it, without the token that ends a tool call."""
        _, response_text = self._verified_renderer.render_turn(conversation, has_response=True)
        return response_text.removesuffix(self.tokenizer.convert_ids_to_tokens(self._tool_call_end_token))

    def decode(self, response_tokens: list[int]) -> str:
        """Return the text of a response, without the text that the template adds. Special tokens are kept."""
        return self.remove_response_prefix(self.tokenizer.decode(response_tokens, clean_up_tokenization_spaces=False))

    def remove_response_prefix(self, text: str) -> str:
        """Return `text` without the text with which the template starts every response."""
        return re.sub(f"^</{REASONING_TAG_PATTERN}>", "", text.removeprefix(self._response_prefix))

    def decode_continuation(self, tokens: list[int]) -> str:
        """Return the text of `tokens` that follow other text, including a leading space.

        Some tokenizers drop the space before a text's first word, so `tokens` are decoded after a dummy word. The
        prompt is unsuitable: with byte fallback, an incomplete character corrupts the bytes that precede it.
        """
        decode_tokens = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        return decode_tokens(self._dummy_word_tokens + tokens).removeprefix(decode_tokens(self._dummy_word_tokens))

    @cached_property
    def _dummy_word_tokens(self) -> list[int]:
        return self._encode_text("a")

    def is_partial_prefix(self, text: str) -> bool:
        """Return whether `text`, from `decode`, may be the start of a prefix that it removes once that is complete."""
        is_partial_tag = re.fullmatch(r"<(/[\w:]*)?", text) is not None
        return is_partial_tag or (text != self._response_prefix and self._response_prefix.startswith(text))

    def extract_prompt_text(self, prompt_tokens: list[int]) -> str:
        """Return the text of a prompt, without the text that the template adds to every prompt."""
        probe_tokens = self.encode_prompt(Conversation([{"role": "user", "content": PROBE_PROMPT}]))
        probe_text, prompt_text = (
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for tokens in (probe_tokens, prompt_tokens)
        )
        prefix, _, suffix = probe_text.partition(PROBE_PROMPT)
        return prompt_text.removeprefix(prefix).removesuffix(suffix)

    def build_examples(self, conversation: Conversation, max_length: int) -> Iterator[Example]:
        """Yield the conversation's examples, untruncated. There is usually one.

        A template may render a previous response differently from the last one, such as without its reasoning. The
        next response then starts a new example.
        """
        tokens: list[int] = []
        is_trained: list[bool] = []
        conversation = Conversation(list(map(self._strip_end_token, conversation.messages)), conversation.tools)
        for index in conversation.get_trained_turn_indices():
            turn = conversation.truncate_before(index + 1)
            prompt_text, response_text = self._verified_renderer.render_turn(turn, has_response=True)
            prompt = self._encode_text(prompt_text)
            response = self._encode_response(prompt_text, prompt, response_text)
            if prompt[: len(tokens)] != tokens:
                yield Example(tokens, is_trained)
                is_trained = []
            is_trained = is_trained + [False] * (len(prompt) - len(is_trained)) + [True] * len(response)
            tokens = prompt + response
            if len(prompt) > max_length:  # All later responses would be truncated.
                break
        if tokens:
            yield Example(tokens, is_trained)

    def truncate_example(self, example: Example, max_length: int) -> Example:
        """Return the first `max_length` tokens of `example`.

        A truncated response gets no end token, since the model must not learn to stop there.
        """
        return Example(example.tokens[:max_length], example.is_trained[:max_length])

    def _encode_text(self, text: str) -> list[int]:
        """Return the token IDs of `text` without adding special tokens; the template renders any BOS token."""
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _detect_response_delimiters(self) -> tuple[str, str, int]:
        """Return the text between a prompt and its response, the text that ends a response, and its last token."""
        probe = Conversation(
            [{"role": "user", "content": PROBE_PROMPT}, {"role": "assistant", "content": PROBE_RESPONSE}]
        )
        try:
            text_before, response, text_after = self._render_conversation(probe).partition(PROBE_RESPONSE)
            prompt_text = self._render_conversation(probe.truncate_before(1), add_generation_prompt=True)
        except InputError as error:
            raise InputError(
                f"The source's `template` cannot render a user message with its response: {error}"
            ) from None
        if not response or PROBE_PROMPT not in text_before:
            raise InputError(
                "The chat template does not render the messages: a probe conversation renders as "
                f"{text_before + response + text_after!r:.80}. Set the source's `template: plain`."
            )
        prefix = text_before.removeprefix(prompt_text) if text_before.startswith(prompt_text) else ""
        added_tokens = self.tokenizer.added_tokens_decoder.items()
        special_token_ids = {token.content: token_id for token_id, token in added_tokens if token.special}
        end_text = min((text for text in special_token_ids if text in text_after), key=text_after.index, default=None)
        if end_text:
            return prefix, text_after[: text_after.index(end_text) + len(end_text)], special_token_ids[end_text]
        if self.tokenizer.eos_token is None:
            raise InputError(
                f"The chat template renders no special token after a response, only {text_after!r:.80}, and the "
                "tokenizer has no eos_token. Set the source's `template` or `tokenizer`."
            )
        return prefix, self.tokenizer.eos_token, self.tokenizer.eos_token_id

    @cached_property
    def _tool_call_end_token(self) -> int:
        """The ID of the token that ends a response with tool calls. In most templates it is `end_token`."""
        added_token_ids = self.tokenizer.added_tokens_encoder
        end_text = self.tokenizer.convert_ids_to_tokens(self.end_token)
        with suppress(InputError):  # The template may reject tool calls, or several in one response.
            probe = build_tool_probe(call_count=2)
            call_text = self._render_conversation(probe.truncate_before(2)).partition(PROBE_ARGUMENT)[2].rstrip()
            if not call_text or end_text in call_text:
                return self.end_token
            result_text = self._render_conversation(probe).partition(PROBE_ARGUMENT)[2].removeprefix(call_text).lstrip()
            # In GLM, no token ends a turn. The model then stops at the first token of the tool result.
            text_response_probe = Conversation([probe.messages[0], {"role": "assistant", "content": PROBE_RESPONSE}])
            if end_text not in self._render_conversation(text_response_probe).partition(PROBE_RESPONSE)[2]:
                candidates = [text for text in added_token_ids if result_text.startswith(text)]
            else:  # A token that follows each of the calls cannot end the response.
                candidates = [
                    text for text in added_token_ids if call_text.endswith(text) and call_text.count(text) == 1
                ]
            if candidates:
                return added_token_ids[max(candidates, key=len)]
        return self.end_token

    def _strip_end_token(self, message: Message) -> Message:
        """Return `message` without a trailing end token, which some datasets include and the template adds again."""
        end_text = self.tokenizer.convert_ids_to_tokens(self.end_token)
        content = message["content"].rstrip()
        if message["role"] == "assistant" and content.endswith(end_text):
            return message | {"content": content.removesuffix(end_text)}
        return message

    def _render_turn(self, conversation: Conversation, has_response: bool) -> tuple[str, str]:
        """Return the prompt text and the response text, which is empty unless `has_response` is true."""
        if not has_response:
            return self._render_conversation(conversation, add_generation_prompt=True), ""
        prompt_text = self._render_conversation(conversation.truncate_before(-1), add_generation_prompt=True)
        return prompt_text, self._render_response(conversation, prompt_text)

    def _render_response(self, conversation: Conversation, prompt_text: str) -> str:
        """Return the text of the last message that must follow `prompt_text`, including the end token."""
        message = conversation.messages[-1]
        has_calls = "tool_calls" in message
        full_text = self._render_conversation(conversation)
        if full_text.startswith(prompt_text):
            return self._terminate_response(full_text.removeprefix(prompt_text), has_calls)
        # The generation prompt may itself open the response, as with `<think>`.
        response_prefix = prompt_text[len(find_common_prefix([prompt_text, full_text])) :]
        content = (
            self._render_tool_calls(conversation) if has_calls else message["content"].removeprefix(response_prefix)
        )
        if open_tag_match := re.search(rf"<{REASONING_TAG_PATTERN}>\s*$", prompt_text):
            tag = open_tag_match[1]
            content = content.removeprefix(f"<{tag}>")
            if f"</{tag}>" not in content:  # Otherwise the entire response would count as reasoning.
                content = f"</{tag}>{content}"
        if has_calls:
            return self._terminate_response(content, has_calls)
        return self._response_prefix + content + self._response_suffix

    def _render_tool_calls(self, conversation: Conversation) -> str:
        """Return the rendered tool calls of the last message, from the offset at which text content would start."""
        *history, message = conversation.messages
        text_response = {"role": "assistant", "content": PROBE_RESPONSE}
        tool_call_response = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        rendered_text_response, rendered_tool_calls = (
            self._render_conversation(Conversation([*history, response], conversation.tools))
            for response in (text_response, tool_call_response)
        )
        preceding_text = rendered_text_response.rpartition(PROBE_RESPONSE)[0].rstrip(" ")
        if not rendered_tool_calls.startswith(preceding_text):
            raise InputError(
                f"message {len(history) + 1} has `tool_calls`, which the chat template renders after a prefix other "
                "than its generation prompt. Set the source's `template` to a Jinja file."
            )
        return rendered_tool_calls.removeprefix(preceding_text)

    def _terminate_response(self, text: str, has_calls: bool) -> str:
        """Return `text` truncated after its last end token, or with an end token appended."""
        end_text = self.tokenizer.convert_ids_to_tokens(self._tool_call_end_token if has_calls else self.end_token)
        if end_text in text:
            return text[: text.rindex(end_text) + len(end_text)]
        return text.rstrip() + end_text

    def _encode_response(self, prompt_text: str, prompt: list[int], response_text: str) -> list[int]:
        """Tokenize a response so that no token spans the boundary to the prompt."""
        joint_tokens = self._encode_text(prompt_text + response_text)
        if joint_tokens[: len(prompt)] == prompt:
            return joint_tokens[len(prompt) :]
        # Some tokenizers prepend a space to a text's first word, so the response is tokenized after a dummy prefix.
        for dummy_prefix in ("\n", "0", "a"):
            prefix_tokens = self._encode_text(dummy_prefix)
            joint_tokens = self._encode_text(dummy_prefix + response_text)
            if joint_tokens[: len(prefix_tokens)] == prefix_tokens:
                return joint_tokens[len(prefix_tokens) :]
        return self._encode_text(response_text)


class Seq2SeqTemplate(ChatTemplate):
    """The template of an encoder-decoder model. A prompt of one message is encoded without any role label."""

    def __init__(self, encoder: ChatTokens) -> None:
        self.encoder = encoder
        self.tokenizer = encoder.build_tokenizer()
        self.end_token = self._tool_call_end_token = self.tokenizer.eos_token_id
        self._verified_renderer = VerifiedRenderer(self._render_turn)
        # A tokenizer such as BART's starts each target with a special token.
        target_tokens = self.tokenizer(text_target=PROBE_RESPONSE)["input_ids"]
        starts_with_special_token = target_tokens[0] in self.tokenizer.all_special_ids
        self._response_prefix = self.tokenizer.decode(target_tokens[:1]) if starts_with_special_token else ""

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        prompt_text, _ = self._verified_renderer.render_turn(conversation, has_response=False)
        return self.tokenizer.encode(prompt_text)

    def _render_turn(self, conversation: Conversation, has_response: bool) -> tuple[str, str]:
        messages = conversation.messages[:-1] if has_response else conversation.messages
        lines = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
        prompt_text = messages[0]["content"] if len(messages) == 1 else "\n".join(lines)
        return prompt_text, conversation.messages[-1]["content"] if has_response else ""

    def build_examples(self, conversation: Conversation, max_length: int) -> Iterator[Example]:
        for index in conversation.get_trained_turn_indices():
            if conversation.messages[index].get("tool_calls"):
                raise InputError(f"message {index + 1} has `tool_calls`, which encoder-decoder models do not support.")
            turn = conversation.truncate_before(index + 1)
            prompt_text, response_text = self._verified_renderer.render_turn(turn, has_response=True)
            prompt = self.tokenizer.encode(prompt_text)
            response = self.tokenizer(text_target=response_text)["input_ids"]
            if response[-1:] != [self.end_token]:
                response.append(self.end_token)
            yield _join_example(prompt, response)

    def truncate_example(self, example: Example, max_length: int) -> Example:
        """Truncate the prompt and the response separately. The prompt keeps its last token, which marks its end."""
        response_start = example.is_trained.index(True)
        prompt = example.tokens[:response_start]
        response = example.tokens[response_start : response_start + max_length]
        return _join_example(prompt[:-1][: max_length - 1] + prompt[-1:], response)


def _join_example(prompt: list[int], response: list[int]) -> Example:
    return Example(prompt + response, [False] * len(prompt) + [True] * len(response))


def build_chat_template(encoder: ChatTokens) -> ChatTemplate:
    return ChatTemplate(encoder) if encoder.decoder_start is None else Seq2SeqTemplate(encoder)
