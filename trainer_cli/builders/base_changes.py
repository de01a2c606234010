"""The changes that `model.special_tokens` and `model.quantization` make to a model once its weights are loaded."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer_cli import registry
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.encoders.tokens import Tokens, deserialize_tokenizer
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.models import pretrained, token_rows
from trainer_cli.models.lora import strip_adapter_weights
from trainer_cli.models.quantization import Quantization, dequantize_weights, quantize_layers
from trainer_cli.utils.capabilities import Capability, has_capability


def is_transformers_factory(config: TrainerConfig) -> bool:
    return has_capability(registry.resolve_component("model", config.model.type), Capability.TRANSFORMERS_MODEL)


def get_transformers_option(config: TrainerConfig, name: str) -> Any:
    """Return the option `name` of a model from transformers, or None for any other model."""
    return config.model.options.get(name) if is_transformers_factory(config) else None


@dataclass(frozen=True)
class BaseChanges:
    """The IDs of the special tokens, and the quantization of the frozen weights on the run's `device`."""

    token_ids: list[int]
    quantization: Quantization | None
    device: torch.device

    @classmethod
    def from_config(cls, config: TrainerConfig, spec: DataSpec, device: torch.device) -> Self:
        """Raises `InputError` if a special token is missing from the tokenizer, or if quantization is unsupported."""
        quantization = get_transformers_option(config, "quantization")
        if quantization and not config.train.lora:
            raise InputError(
                f"model.quantization={quantization} applies only to frozen weights and requires train.lora."
            )
        if quantization and config.train.strategy == "fsdp":
            raise InputError(f"model.quantization={quantization} cannot be sharded. Set train.strategy=ddp.")
        return cls(_find_token_ids(get_transformers_option(config, "special_tokens") or [], spec), quantization, device)

    def grow_vocabulary(self, model: nn.Module) -> None:
        if self.token_ids:
            token_rows.grow_vocabulary(model, self.token_ids)

    def apply_to_base(self, model: nn.Module, trained_names: Collection[str]) -> None:
        """Change the LoRA base `model`. A model that is to be quantized is on the host, and moves to the device."""
        self.grow_vocabulary(model)
        if self.quantization:
            quantize_layers(model, self.quantization, trained_names, self.device)
            pretrained.copy_memory_mapped_tensors(model.to(self.device))


def _find_token_ids(tokens: list[str], spec: DataSpec) -> list[int]:
    if not tokens:
        return []
    encoder = spec.get_target_encoder(Tokens)
    if encoder is None or encoder.definition is None:
        raise InputError(f"model.special_tokens={tokens} requires a text, chat, preference or prompts source.")
    token_ids = list(map(deserialize_tokenizer(encoder.definition).token_to_id, tokens))
    if None in token_ids:
        raise InputError(
            f"model.special_tokens has '{tokens[token_ids.index(None)]}', which is not in the saved model's tokenizer. "
            "To add it, start a new run from that model with --init-model-path."
        )
    return token_ids


def extract_base_weights(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return `weights` for the base `model`, without a bundle's adapters, quantization and added token rows."""
    base_weights = dequantize_weights(strip_adapter_weights(dict(weights)), model)
    has_added_tokens = any(name.endswith(token_rows.ROWS_KEY) for name in weights)
    return token_rows.match_token_rows(base_weights, model) if has_added_tokens else base_weights
