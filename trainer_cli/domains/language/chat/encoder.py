"""The tokenizer and template of a chat model. They are saved with the model, so prediction does not need the hub."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.tokenizer_settings import get_tokenizer_settings
from trainer_cli.data.encoders.tokens import (
    Tokenizer,
    Tokens,
    build_transformers_tokenizer,
    load_tokenizer,
    serialize_tokenizer,
)
from trainer_cli.data.pretrained import load_model_config
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import log

# No space follows "Assistant:", since most tokenizers would merge it into the first word of the response.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] | capitalize + ': ' + message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


@declare_capabilities(Capability.BUILT_IN)
class ChatTokens(Tokens):
    template: str | dict[str, str]  # Jinja source. Some models have several named templates.
    special_tokens: dict[str, str]  # Keyed by names such as `eos_token`.
    max_length: int
    positions: int | None = None  # The model's context length.
    decoder_start: int | None = None  # The decoder's first token, for an encoder-decoder model only.
    date: str | None = None  # For templates that render the current date, which must stay fixed during a run.

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        revision: str | None,
        template: str | Path | None,
        max_length: int,
        added_tokens: Sequence[str] = (),
        context_length: int | None = None,
    ) -> Self:
        """Load the tokenizer of the model `name`. `template` is `plain`, a Jinja file, or None for the tokenizer's.

        The model's embeddings grow to cover `added_tokens`. `context_length` replaces the one in its config.
        """
        tokenizer = load_tokenizer(name, revision, added_tokens)
        model_config = load_model_config(name, revision)
        special_tokens = {key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)}
        template_source = _resolve_template(template, tokenizer)
        definition = serialize_tokenizer(tokenizer)
        vocab_size = Tokenizer(definition).vocab_size
        text_config = model_config.get_text_config() if hasattr(model_config, "get_text_config") else model_config
        context_length = context_length or getattr(text_config, "max_position_embeddings", None)
        embedding_count = max(
            [getattr(text_config, "vocab_size", vocab_size)]
            + [tokenizer.convert_tokens_to_ids(token) + 1 for token in added_tokens]
        )
        return cls(
            vocab_size=min(vocab_size, embedding_count),  # A model may omit unused IDs.
            definition=definition,
            tokenizer_settings=get_tokenizer_settings(tokenizer),
            template=template_source,
            special_tokens=special_tokens,
            max_length=max_length,
            positions=context_length if isinstance(context_length, int) and context_length > 0 else None,
            decoder_start=_get_decoder_start_token(model_config, name),
            date=datetime.date.today().isoformat() if "strftime_now" in str(template_source) else None,
        )

    def inherit_target(self, previous_encoder: Encoder, has_same_inputs: bool) -> Self:
        if isinstance(previous_encoder, ChatTokens) and previous_encoder.template != self.template:
            log.warning(
                "The model of train.init_model_path was trained with another chat template, "
                f"{previous_encoder.template!r:.60}. To keep that one, copy its data.train.template and tokenizer."
            )
        return self

    def build_tokenizer(self) -> Any:
        """Return a transformers tokenizer that has this encoder's template."""
        tokenizer = build_transformers_tokenizer(self.definition or "", self.special_tokens)
        tokenizer.chat_template = self.template
        return tokenizer

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        chat_metadata = {"chat_template": self.template, "special_tokens": self.special_tokens}
        return super().get_export_metadata(name) | chat_metadata


def _resolve_template(template: str | Path | None, tokenizer: Any) -> str | dict[str, str]:
    if template is None and tokenizer.chat_template:
        return tokenizer.chat_template
    if template is not None and template != "plain":
        return Path(template).read_text(encoding="utf-8-sig")
    adds_bos_token = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return "{{ bos_token }}" + _PLAIN_TEMPLATE if adds_bos_token else _PLAIN_TEMPLATE


def _get_decoder_start_token(model_config: Any, name: str) -> int | None:
    if not getattr(model_config, "is_encoder_decoder", False):
        return None
    start_token = getattr(model_config, "decoder_start_token_id", None)
    if start_token is None:
        raise InputError(f"'{name}' is an encoder-decoder model, but its config.json has no decoder_start_token_id.")
    return start_token
