"""What each supported family of models adds to `Architecture`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.domains.language.gguf.architecture import Architecture, Metadata
from trainer_cli.domains.language.models.families import get_text_config, is_transformers_model
from trainer_cli.errors import InputError

_GELU_NAMES = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_UNBOUNDED_SOFT_CAP = 1e4  # llama.cpp always applies Gemma 2's soft caps.


def _build_expert_metadata(config: Any) -> Metadata:
    metadata = {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
    sizes = {
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
    }
    return metadata | {key: size for key, size in sizes.items() if size}


class _MixtureOfExperts(Architecture):
    def build_metadata(self) -> Metadata:
        return super().build_metadata() | _build_expert_metadata(self.config)

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        return super().convert_weight(name, weight[0] if name.endswith("shared_expert_gate.weight") else weight)


class _Llama(Architecture):
    name = "llama"
    fixed_settings = {"hidden_act": ("silu",)}
    rope_types = (*Architecture.rope_types, "llama3")

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        # transformers rotates a head's first half with its second half, and llama.cpp rotates adjacent pairs.
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            weight = weight.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        return super().convert_weight(name, weight)


class _Mixtral(_MixtureOfExperts, _Llama):
    pass


class _Ministral3(_Llama):
    name = "mistral3"

    def build_metadata(self) -> Metadata:
        return super().build_metadata() | {
            "attention.temperature_scale": float(self.rope_parameters["llama_4_scaling_beta"]),
            "rope.scaling.original_context_length": self.rope_parameters["original_max_position_embeddings"],
        }


class _Qwen2(Architecture):
    name = "qwen2"


class _Qwen3(Architecture):
    name = "qwen3"


_EXPERTS_IN_EVERY_LAYER = {**Architecture.fixed_settings, "decoder_sparse_step": (1,), "mlp_only_layers": ([],)}


class _Qwen2Moe(_MixtureOfExperts):
    name = "qwen2moe"
    fixed_settings = _EXPERTS_IN_EVERY_LAYER | {"norm_topk_prob": (False,)}


class _Qwen3Moe(_MixtureOfExperts):
    name = "qwen3moe"
    fixed_settings = _EXPERTS_IN_EVERY_LAYER | {"norm_topk_prob": (True,)}


class _Qwen35(Architecture):
    name = "qwen35"

    @property
    def head_dim(self) -> int:
        return self.config.head_dim

    def build_metadata(self) -> Metadata:
        config = self.config
        if config.linear_key_head_dim != config.linear_value_head_dim:
            raise self.build_setting_error("linear_value_head_dim", config.linear_value_head_dim, "linear_key_head_dim")
        metadata = super().build_metadata()
        pair_count = metadata["rope.dimension_count"] // 2
        return metadata | {
            # The pairs alternate between three position axes, which are equal in text.
            "rope.dimension_sections": [*(len(range(axis, pair_count, 3)) for axis in range(3)), 0],
            "full_attention_interval": self.find_full_attention_period(),
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        }

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        layer_name, _, linear_attention_name = name.partition(".linear_attn.")
        if not linear_attention_name:
            return super().convert_weight(name, weight + 1 if name.endswith("norm.weight") else weight)
        match linear_attention_name.removesuffix(".weight"):
            case "A_log":
                weight = -self._reorder_value_heads(weight).exp()
            case "dt_bias":
                name = f"{layer_name}.linear_attn.dt_proj.bias"
                weight = self._reorder_value_heads(weight)
            case "in_proj_a" | "in_proj_b" | "in_proj_z":
                weight = self._reorder_value_heads(weight)
            case "out_proj":
                weight = self._reorder_value_heads(weight.T).T
            case "in_proj_qkv" | "conv1d":
                value_start = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
                weight = torch.cat([weight[:value_start], self._reorder_value_heads(weight[value_start:])]).flatten(1)
        return super().convert_weight(name, weight)

    def _reorder_value_heads(self, weight: Tensor) -> Tensor:
        """Reorder the first axis. In transformers a key head's value heads are adjacent, and in llama.cpp strided."""
        key_head_count = self.config.linear_num_key_heads
        group_size = self.config.linear_num_value_heads // key_head_count
        return weight.unflatten(0, (key_head_count, group_size, -1)).transpose(0, 1).flatten(0, 2)


class _Qwen35Moe(_MixtureOfExperts, _Qwen35):
    name = "qwen35moe"


class _Gemma(Architecture):
    name = "gemma"
    fixed_settings = {
        "attention_bias": (False,),
        "hidden_act": _GELU_NAMES,
        "hidden_activation": _GELU_NAMES,
        "use_bidirectional_attention": (False, "vision"),
    }
    rope_types = ("default", "dynamic", "linear")
    supports_untied_head = False

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        return super().convert_weight(name, weight + 1 if name.endswith("norm.weight") else weight)


class _Gemma2(_Gemma):
    name = "gemma2"
    supports_sliding_window = True
    query_weight_name = "q_proj.weight"
    """The last weight that scales the queries."""
    layer_count_of_27b = 46

    def build_metadata(self) -> Metadata:
        return super().build_metadata() | {
            "attention.sliding_window": self.config.sliding_window,
            "attention.sliding_window_pattern": self.find_full_attention_period(),
            **self.build_version_metadata(),
        }

    def build_version_metadata(self) -> Metadata:
        names = ("attn_logit_softcapping", "final_logit_softcapping")
        return {name: float(getattr(self.config, name) or _UNBOUNDED_SOFT_CAP) for name in names}

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        for converted_name, tensor in super().convert_weight(name, weight):
            yield converted_name, tensor * self._query_scale if name.endswith(self.query_weight_name) else tensor

    @property
    def _query_scale(self) -> float:
        """The correction for `query_pre_attn_scalar`, which llama.cpp infers from the number of layers."""
        config = self.config
        is_27b = config.num_hidden_layers == self.layer_count_of_27b
        inferred_scalar = config.hidden_size // config.num_attention_heads if is_27b else self.head_dim
        return math.sqrt(inferred_scalar / config.query_pre_attn_scalar)


class _GemmaWithLocalRope(Architecture):
    """A model whose layers with a sliding window have their own RoPE settings."""

    supports_sliding_window = True
    supports_untied_head = True

    def build_version_metadata(self) -> Metadata:
        parameters = self.config.rope_parameters["sliding_attention"]
        if parameters["rope_type"] != "default":
            raise self.build_setting_error("sliding_attention.rope_type", parameters["rope_type"], "default")
        return {
            "rope.freq_base_swa": float(parameters["rope_theta"]),
            "final_logit_softcapping": float(self.config.final_logit_softcapping or 0),
        }


class _Gemma3(_GemmaWithLocalRope, _Gemma2):
    name = "gemma3"
    query_weight_name = "q_norm.weight"
    layer_count_of_27b = 62


class _Gemma4(_GemmaWithLocalRope):
    name = "gemma4"
    fixed_settings = _Gemma.fixed_settings
    rope_types = ("proportional",)

    def build_layer_size_metadata(self) -> Metadata:
        layers = self.decoder.layers
        head_count = self.config.num_attention_heads
        return {
            "attention.head_count_kv": [head_count // layer.self_attn.num_key_value_groups for layer in layers],
            "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        }

    def build_metadata(self) -> Metadata:
        config = self.config
        self.find_full_attention_period()
        unshared_layer_types = config.layer_types[: config.num_hidden_layers - config.num_kv_shared_layers]
        if unshared_layer_types[-2:] != ["sliding_attention", "full_attention"]:
            raise self.build_setting_error(
                "num_kv_shared_layers", config.num_kv_shared_layers, "sharing that starts after a full-attention layer"
            )
        local_head_dim = self.decoder.layers[0].self_attn.head_dim
        metadata = super().build_metadata() | self.build_version_metadata()
        if config.enable_moe_block:
            metadata["expert_count"] = config.num_experts
            metadata["expert_used_count"] = config.top_k_experts
            metadata["expert_feed_forward_length"] = config.moe_intermediate_size
        return metadata | {
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
            "attention.sliding_window": config.sliding_window,
            "attention.sliding_window_pattern": [name == "sliding_attention" for name in config.layer_types],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "attention.key_length_swa": local_head_dim,
            "attention.value_length_swa": local_head_dim,
            "rope.dimension_count_swa": local_head_dim,
        }

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        if name.endswith(("layer_scalar", "experts.gate_up_proj")):
            return iter([(f"{name}.weight", weight)])
        name = name.replace("router.scale", "router.proj.scale")
        return super().convert_weight(name.replace("router.per_expert_scale", "experts.down_proj.scale"), weight)


_ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": _Llama,
    "mistral": _Llama,
    "ministral": _Llama,
    "ministral3": _Ministral3,
    "mixtral": _Mixtral,
    "qwen2": _Qwen2,
    "qwen2_moe": _Qwen2Moe,
    "qwen3": _Qwen3,
    "qwen3_moe": _Qwen3Moe,
    "qwen3_5_text": _Qwen35,
    "qwen3_5_moe_text": _Qwen35Moe,
    "gemma": _Gemma,
    "gemma2": _Gemma2,
    "gemma3_text": _Gemma3,
    "gemma4_text": _Gemma4,
}


def build_architecture(module: nn.Module) -> Architecture:
    """Return the converter of a causal language model. Raises `InputError` for any other model or family."""
    if not is_transformers_model(module):
        raise InputError(
            "--format gguf requires a model of model.type=huggingface that generates text, but this is a "
            f"{type(module).__name__}."
        )
    model: Any = module
    family = get_text_config(model).model_type
    if family not in _ARCHITECTURES:
        raise InputError(
            f"--format gguf does not support the model type '{family}' ({type(model).__name__}). It supports "
            f"{', '.join(_ARCHITECTURES)}. Use --format huggingface."
        )
    if model.get_output_embeddings() is None:
        raise InputError(
            f"--format gguf requires a model that generates text, but this is a {type(model).__name__}. "
            "Use --format huggingface."
        )
    return _ARCHITECTURES[family](model.get_decoder())
