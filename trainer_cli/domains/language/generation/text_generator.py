"""Text generation with a language model: continuations of plain text, or responses in a conversation."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer_cli.data.encoders.tokens import Tokenizer, Tokens
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.conversations import Conversation, parse_prompt
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.messages import format_excerpt
from trainer_cli.domains.language.chat.template import ChatTemplate, build_chat_template
from trainer_cli.domains.language.generation.completion import Completion, ProgressCallback
from trainer_cli.domains.language.generation.sampling import SamplingOptions
from trainer_cli.domains.language.generation.stop_strings import TextStreamer
from trainer_cli.domains.language.generation.token_generator import TokenGenerator, derive_prompt_seeds
from trainer_cli.domains.language.models.families import get_context_length, is_transformers_model
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.errors import InputError

Prompt = str | Sequence[Mapping[str, Any]] | Conversation

_DEFAULT_CONTINUATION_TOKENS = 100
_DEFAULT_RESPONSE_TOKENS = 512


class TextGenerator:
    """Encodes prompts, samples completions from the current weights, and decodes them. It is not thread-safe."""

    def __init__(self, forward_pass: ForwardPass, spec: DataSpec, uncached_batch_size: int = 1) -> None:
        """Build the tokenizer and token generator for `spec`. Raises `InputError` if it has no tokenizer.

        `uncached_batch_size` applies to a model without a key-value cache, which recomputes full sequences.
        """
        encoder = spec.get_target_encoder(Tokens)
        if encoder is None or not encoder.is_text:
            raise InputError(
                "Cannot generate text: the model was trained on token IDs and has no tokenizer. "
                "Pass token IDs to `Model.predict`, or train with data.train.type=text."
            )
        self._model = forward_pass.model
        self.template: ChatTemplate | None = None
        self._tokenizer: ChatTemplate | Tokenizer
        if isinstance(encoder, ChatTokens):
            self._tokenizer = self.template = build_chat_template(encoder)
            self.default_max_new_tokens = _DEFAULT_RESPONSE_TOKENS
            self._max_length = encoder.positions if is_transformers_model(forward_pass.model) else encoder.max_length
            window_length = None
            decoder_start_token = encoder.decoder_start
        else:
            self._tokenizer = encoder.build_text_tokenizer()
            self.default_max_new_tokens = _DEFAULT_CONTINUATION_TOKENS
            # A pretrained model has its own context length. Other models are limited to their block size.
            is_pretrained = is_transformers_model(forward_pass.model)
            self._max_length = get_context_length(forward_pass.model) if is_pretrained else None
            window_length = None if is_pretrained else spec.input_shape[0]
            decoder_start_token = None
        self.window_length = window_length  # Of a longer sequence, the model reads only this many of the last tokens.
        self.token_generator = TokenGenerator(
            forward_pass,
            encoder.vocab_size,
            max_length=self._max_length,
            window_length=window_length,
            decoder_start_token=decoder_start_token,
            uncached_batch_size=uncached_batch_size,
        )

    @property
    def end_tokens(self) -> set[int]:
        """The tokens that end a completion: those of the model's generation config, the template and the tokenizer."""
        model: Any = self._model
        configured_end_tokens = model.generation_config.eos_token_id if is_transformers_model(model) else None
        tokens = list(configured_end_tokens) if isinstance(configured_end_tokens, list) else [configured_end_tokens]
        if isinstance(self._tokenizer, Tokenizer):
            tokens.append(self._tokenizer.eos_token_id)
        else:
            tokens += [*self._tokenizer.end_tokens, self._tokenizer.tokenizer.eos_token_id]
        return {token for token in tokens if token is not None}

    def encode_prompt(self, prompt: Prompt, system: str | None = None) -> list[int]:
        """Return the tokens that the model reads. `system` is a system message to prepend to a conversation.

        Raises `InputError` if the prompt is malformed or too long, or has another system message.
        """
        if isinstance(self._tokenizer, Tokenizer):
            if not isinstance(prompt, str):
                raise InputError(f"with data.train.type=text, the prompt must be a str, not {type(prompt).__name__}.")
            if system is not None:
                raise InputError(f"system={system!r} requires a chat model, but this one has data.train.type=text.")
            tokens = self._tokenizer.encode(prompt or "\n").tolist()
        else:
            conversation = prompt if isinstance(prompt, Conversation) else parse_prompt(prompt)
            tokens = self._tokenizer.encode_prompt(_add_system_message(conversation, system))
        return self.validate_prompt_length(tokens)

    def validate_prompt_length(self, tokens: list[int]) -> list[int]:
        """Return `tokens`. Raises `InputError` if they exceed the model's context length."""
        if self._max_length and len(tokens) > self._max_length:
            raise InputError(
                f"it has {len(tokens):,} tokens, but the model's context length is {self._max_length:,}. Shorten it."
            )
        return tokens

    def decode_tokens(self, tokens: list[int]) -> str:
        """Return the text of generated `tokens`, which must not include the end token."""
        return self._tokenizer.decode(tokens)

    def is_partial_prefix(self, text: str) -> bool:
        """Return whether `text`, from `decode_tokens`, may be the start of text that the template adds."""
        return self.template is not None and self.template.is_partial_prefix(text)

    def decode_completion(self, completion: Completion) -> str:
        """Return the text of `completion`, without its end token or stop string."""
        if completion.text_before_stop is not None:
            return completion.text_before_stop
        return self.decode_tokens(completion.content_tokens)

    def generate_completions(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        samples_per_prompt: int = 1,
        options: SamplingOptions | None = None,
        seeds: int | Sequence[int] = 0,
        on_text: Callable[[str], None] | None = None,
        stop_strings: Sequence[str] = (),
    ) -> list[Completion]:
        """Return `samples_per_prompt` consecutive completions for each prompt from `encode_prompt`.

        `seeds` has one seed per prompt, or is a single seed from which `derive_prompt_seeds` derives those. A sample
        does not depend on the other prompts, except through floating-point rounding. `on_text` streams the text of a
        single completion in fragments, as it is generated. A completion finishes at the first of `stop_strings`.
        """
        completion_count = len(prompts) * samples_per_prompt
        if on_text and completion_count > 1:
            raise InputError(
                f"on_text streams one completion, but there are {len(prompts)} prompts with "
                f"samples_per_prompt={samples_per_prompt}."
            )
        return self.token_generator.generate_completions(
            prompts,
            derive_prompt_seeds(prompts, seeds) if isinstance(seeds, int) else seeds,
            self.default_max_new_tokens if max_new_tokens is None else max_new_tokens,
            samples_per_prompt,
            options,
            self.end_tokens,
            self._build_progress_callback(on_text, stop_strings) if on_text or stop_strings else None,
        )

    def _build_progress_callback(
        self, on_text: Callable[[str], None] | None, stop_strings: Sequence[str]
    ) -> ProgressCallback:
        streamer_by_id: dict[int, TextStreamer] = defaultdict(
            lambda: TextStreamer(self.decode_tokens, stop_strings, self.is_partial_prefix)
        )

        def process_new_token(completion: Completion) -> None:
            streamer = streamer_by_id[id(completion)]
            fragment = streamer.update(completion.content_tokens, completion.is_finished)
            if streamer.has_stopped:
                completion.text_before_stop = streamer.text
            if on_text and fragment:
                on_text(fragment)

        return process_new_token


def _add_system_message(conversation: Conversation, system: str | None) -> Conversation:
    if system is None:
        return conversation
    if not isinstance(system, str):
        raise InputError(f"system={system!r} must be a string.")
    first_message = conversation.messages[0] if conversation.messages else {}
    if first_message.get("role") not in ("system", "developer"):
        return conversation._replace(messages=[{"role": "system", "content": system}, *conversation.messages])
    if first_message["content"] != system:
        raise InputError(
            f"it has the system message {format_excerpt(first_message['content'])}, which conflicts with "
            f"system={format_excerpt(system)}. Remove one of them."
        )
    return conversation
