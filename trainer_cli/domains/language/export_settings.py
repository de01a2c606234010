"""The dtype, the tokenizer and the generation config of an exported transformers model."""

import copy
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from trainer_cli.data.encoders.tokenizer_settings import apply_tokenizer_settings, get_tokenizer_settings
from trainer_cli.data.encoders.tokens import Tokens, build_transformers_tokenizer, load_tokenizer
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.entities.tokens import get_window_tokens
from trainer_cli.domains.language.generation.text_generator import TextGenerator
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.models.pretrained import GENERATION_CONFIG_KEY, import_transformers
from trainer_cli.utils.log import log

_DTYPE_ALIASES = {"fp32": "f32", "float32": "f32", "fp16": "f16", "float16": "f16", "bfloat16": "bf16"}


def parse_dtype(dtype: str, supported_names: Collection[str], format: str) -> str:
    """Return the canonical name of `dtype`. Raises `InputError` if it is not in `supported_names`."""
    name = _DTYPE_ALIASES.get(dtype.lower(), dtype.lower())
    if name not in supported_names:
        raise InputError(f"--dtype must be one of {', '.join(supported_names)} for --format {format}; got '{dtype}'.")
    return name


def build_export_tokenizer(model: LoadedModel) -> Any:
    """Return the model's tokenizer with its base's settings and the template it was trained with, or None."""
    context = model.model_context
    encoder = context.data.spec.get_target_encoder(Tokens) or get_window_tokens(context.data.spec)
    if encoder and encoder.definition:
        tokenizer = build_transformers_tokenizer(encoder.definition)
        source_options = context.config.data.train.options if context.config.data.train else {}
        name = source_options.get("tokenizer") or context.config.model.options.get("name")
        apply_tokenizer_settings(tokenizer, encoder.tokenizer_settings or _load_tokenizer_settings(name, tokenizer))
        if isinstance(encoder, ChatTokens):
            apply_tokenizer_settings(tokenizer, encoder.special_tokens | {"chat_template": encoder.template})
        return tokenizer
    for stage in context.data.pipeline.ops:
        if definition := getattr(stage.op, "definition", None):
            tokenizer = build_transformers_tokenizer(definition)
            settings = _load_tokenizer_settings(getattr(stage.op, "tokenizer", None), tokenizer)
            # The op applied no chat template, and sentence-transformers would apply any that the tokenizer has.
            apply_tokenizer_settings(tokenizer, settings | {"chat_template": None})
            return tokenizer
    return None


def _load_tokenizer_settings(name: str | None, saved_tokenizer: Any) -> dict[str, Any]:
    """Return the settings of tokenizer `name` if it has the vocabulary of `saved_tokenizer`, or else `{}`."""
    with suppress(InputError):
        tokenizer = load_tokenizer(name) if isinstance(name, str) else None
        if tokenizer is not None and tokenizer.get_vocab() == saved_tokenizer.get_vocab():
            return get_tokenizer_settings(tokenizer)
    log.warning(
        f"The tokenizer '{name}' is missing or has changed, and its settings were not saved, so the export has "
        "no model_max_length and may have no eos_token. Copy tokenizer_config.json from the original tokenizer."
    )
    return {}


def build_generation_config(model: LoadedModel) -> Any:
    """Return the base's generation config, extended by any end token that the model was trained to stop at."""
    context = model.model_context
    module: Any = context.forward_pass.model
    generation_config = copy.deepcopy(_load_unsaved_generation_config(model) or module.generation_config)
    generation_config.use_cache = True
    encoder = context.data.spec.get_target_encoder(Tokens)
    if encoder and encoder.is_text:
        configured_end_tokens = generation_config.eos_token_id
        configured_tokens = (
            [configured_end_tokens] if isinstance(configured_end_tokens, int) else list(configured_end_tokens or ())
        )
        missing_tokens = TextGenerator(context.forward_pass, context.data.spec).end_tokens - set(configured_tokens)
        if missing_tokens:
            generation_config.eos_token_id = [*sorted(missing_tokens), *configured_tokens]
    return generation_config


def _load_unsaved_generation_config(model: LoadedModel) -> Any:
    """Return the base's generation config if an earlier release saved the model without it, and otherwise None."""
    if not model.saved_model or GENERATION_CONFIG_KEY in (
        model.saved_model.read_preprocessing().get("architecture") or {}
    ):
        return None
    options = model.model_context.config.model.options
    try:
        return import_transformers().GenerationConfig.from_pretrained(options["name"], revision=options.get("revision"))
    except (KeyError, OSError, ValueError):
        return None
