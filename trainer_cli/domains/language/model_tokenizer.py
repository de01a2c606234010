"""The tokenizer that a source derives from the config's model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from trainer_cli import registry
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, has_capability


@dataclass(frozen=True)
class ModelTokenizer:
    """The settings of a model from transformers that determine its tokens. `name` is None for any other model."""

    name: str | None = None
    revision: str | None = None
    special_tokens: tuple[str, ...] = ()
    context_length: int | None = None  # Set if `model.options` overrides it.

    @classmethod
    def from_config(cls, config: TrainerConfig) -> Self:
        if not has_capability(registry.resolve_component("model", config.model.type), Capability.TRANSFORMERS_MODEL):
            return cls()
        return cls.from_model_options(config.model.options)

    @classmethod
    def from_model_options(cls, options: Mapping[str, Any]) -> Self:
        return cls(
            options["name"],
            options.get("revision"),
            tuple(options.get("special_tokens") or ()),
            (options.get("options") or {}).get("max_position_embeddings"),
        )

    @classmethod
    def from_encoder_config(cls, config: TrainerConfig) -> Self:
        """Return the settings of a model that generates no text. Raise `InputError` if the config adds tokens."""
        model_tokenizer = cls.from_config(config)
        if model_tokenizer.special_tokens:
            raise InputError(f"model.special_tokens={list(model_tokenizer.special_tokens)} requires a language model.")
        return model_tokenizer
