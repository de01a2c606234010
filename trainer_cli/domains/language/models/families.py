"""Properties of the model families in transformers. Each entry is tested against the unoptimized model."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# In these families, tokens interact only in causal attention, and only `position_ids` encodes a token's position.
STANDARD_ATTENTION_FAMILIES = (
    "cohere",
    "gemma",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
)
LOGIT_TRANSFORM_FAMILIES = ("cohere", "gemma2", "gemma3_text", "granite")
_LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")


def is_transformers_model(model: nn.Module) -> bool:
    """Return whether the model's class is defined in transformers, ignoring the subclass that FSDP creates."""
    module_names = (model_class.__module__ for model_class in type(model).__mro__)
    defining_module = next(name for name in module_names if not name.startswith("torch.distributed."))
    return defining_module.startswith("transformers.models.")


def get_transformers_config(model: nn.Module) -> "PretrainedConfig":
    return model.config


def get_text_config(model: nn.Module) -> "PretrainedConfig":
    """Return the config of the language model inside a composite model, or else the model's config."""
    config = get_transformers_config(model)
    return config.get_text_config() if "text_config" in config.sub_configs else config


def get_context_length(model: nn.Module) -> int | None:
    """Return how many tokens a model from transformers can read, or None if its config states no limit."""
    config = get_text_config(model)
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return length if isinstance(length, int) and length > 0 else None


def set_cache_usage(model: nn.Module, use_cache: bool) -> None:
    """Set the default of `use_cache` in the text config of a transformers `model`."""
    get_text_config(model).use_cache = use_cache


def get_model_family(model: nn.Module) -> str | None:
    """Return the `model_type` of a model from transformers, or None for any other model."""
    return get_transformers_config(model).model_type if is_transformers_model(model) else None


def has_causal_sdpa_attention(model: nn.Module) -> bool:
    """Return whether the model is of a standard family and uses causal SDPA, with or without a sliding window."""
    if get_model_family(model) not in STANDARD_ATTENTION_FAMILIES:
        return False
    config = get_transformers_config(model)
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    return is_causal and config._attn_implementation == "sdpa"


def has_standard_attention(model: nn.Module, length: int | None = None) -> bool:
    """Return whether each token attends to all previous tokens and no others, in sequences of up to `length`."""
    if not has_causal_sdpa_attention(model):
        return False
    sliding_window = getattr(get_transformers_config(model), "sliding_window", None)
    return not sliding_window or (length is not None and length < sliding_window)


def has_length_dependent_rope(model: nn.Module) -> bool:
    """Return whether the rotary frequencies depend on the batch's largest position, which the host reads back."""
    rope_types: list[str] = []
    for module in model.modules():
        rope_type = vars(module).get("rope_type", {})
        rope_types += rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any(name in rope_type for rope_type in rope_types for name in _LENGTH_DEPENDENT_ROPE_TYPES)


def apply_logit_transform(model: nn.Module, logits: Tensor) -> Tensor:
    """Apply the scaling or soft-capping that the model applies after its output projection."""
    family = get_model_family(model)
    if family not in LOGIT_TRANSFORM_FAMILIES:
        return logits
    config = get_transformers_config(model)
    if family == "cohere":
        return logits * config.logit_scale
    if family == "granite":
        return logits / config.logits_scaling
    soft_cap = config.final_logit_softcapping
    return torch.tanh(logits / soft_cap) * soft_cap if soft_cap else logits
