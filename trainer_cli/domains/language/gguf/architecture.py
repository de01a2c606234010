"""The mapping from a transformers decoder to an architecture of llama.cpp, for the settings that all families share."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from trainer_cli.errors import InputError
from trainer_cli.utils.log import log

Metadata = dict[str, Any]
"""GGUF values, by their keys without the architecture's prefix."""

EMBEDDING_NAME = "model.embed_tokens.weight"
HEAD_NAME = "lm_head.weight"
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_UNROTATED_FREQUENCY_DIVISOR = 1e30


class Architecture:
    """Converts the config and the weights of a decoder. Tensors keep the names of transformers."""

    name: str
    """The value of `general.architecture`."""
    fixed_settings: ClassVar[Mapping[str, tuple[Any, ...]]] = {"attention_bias": (False,), "hidden_act": ("silu",)}
    """The config's keys that llama.cpp does not read, with the values that its implementation matches."""
    # Within `max_position_embeddings`, `dynamic` equals `default`.
    rope_types: ClassVar[tuple[str, ...]] = ("default", "dynamic", "linear", "yarn")
    supports_untied_head: ClassVar[bool] = True
    supports_sliding_window: ClassVar[bool] = False

    def __init__(self, decoder: Any) -> None:
        """Raise `InputError` if `decoder` has a setting that llama.cpp cannot reproduce."""
        self.decoder = decoder
        self.config = decoder.config
        for key, supported_values in self.fixed_settings.items():
            value = getattr(self.config, key, None)
            if value is not None and value not in supported_values:
                raise self.build_setting_error(key, value, " or ".join(map(str, supported_values)))
        self.metadata = self.build_metadata()

    def build_setting_error(self, key: str, value: object, supported_values: str) -> InputError:
        return InputError(
            f"--format gguf cannot store this {self.config.model_type} model: it has {key}={value}, and llama.cpp's "
            f"{self.name} architecture supports only {supported_values}. Use --format huggingface."
        )

    @property
    def head_dim(self) -> int:
        """The size of a head in the last layer."""
        return self.decoder.layers[-1].self_attn.head_dim

    @property
    def rope_parameters(self) -> Mapping[str, Any]:
        """The RoPE settings of the layers with full attention."""
        return self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    def build_metadata(self) -> Metadata:
        config = self.config
        return {
            "block_count": config.num_hidden_layers,
            "context_length": self._get_context_length(),
            "embedding_length": config.hidden_size,
            "attention.head_count": config.num_attention_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            **self.build_layer_size_metadata(),
            **self._build_rope_metadata(),
        }

    def build_layer_size_metadata(self) -> Metadata:
        config = self.config
        return {
            "attention.head_count_kv": config.num_key_value_heads,
            "feed_forward_length": getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
        }

    def _get_context_length(self) -> int:
        """Return the longest sequence on which llama.cpp computes the model's outputs."""
        length = self.config.max_position_embeddings
        window = getattr(self.config, "sliding_window", None)
        layer_types = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        if self.supports_sliding_window or not window or window >= length or "sliding_attention" not in layer_types:
            return length
        log.warning(
            f"llama.cpp's {self.name} architecture has no sliding window, so the file's context length is "
            f"sliding_window={window:,} instead of {length:,}. Up to that length, the outputs are the same."
        )
        return window

    def _build_rope_metadata(self) -> Metadata:
        parameters = self.rope_parameters
        rope_type = parameters["rope_type"]
        if rope_type not in self.rope_types:
            raise self.build_setting_error("rope_type", rope_type, ", ".join(self.rope_types))
        metadata: Metadata = {
            "rope.freq_base": float(parameters["rope_theta"]),
            "rope.dimension_count": 2 * len(self._get_rotary_attribute("inv_freq")),
        }
        if rope_type == "linear":
            return metadata | {"rope.scaling.type": "linear", "rope.scaling.factor": float(parameters["factor"])}
        return metadata | self._build_yarn_metadata() if rope_type == "yarn" else metadata

    def _build_yarn_metadata(self) -> Metadata:
        parameters = self.rope_parameters
        for key, default in _YARN_DEFAULTS.items():
            if parameters.get(key) not in (None, default):
                raise self.build_setting_error(key, parameters[key], str(default))
        original_length = parameters["original_max_position_embeddings"]
        factor = float(parameters["factor"] or self.config.max_position_embeddings / original_length)
        return {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original_length,
            # llama.cpp multiplies this by YaRN's default attention factor.
            "rope.scaling.attn_factor": self._get_rotary_attribute("attention_scaling") / (1 + 0.1 * math.log(factor)),
        }

    def _get_rotary_attribute(self, name: str) -> Any:
        prefix = "full_attention_" if "full_attention" in self.config.rope_parameters else ""
        return getattr(self.decoder.rotary_emb, f"{prefix}{name}")

    def compute_frequency_divisors(self) -> Tensor | None:
        """Return the divisor of each default RoPE frequency, for the types of scaling that GGUF stores as a tensor."""
        if self.rope_parameters["rope_type"] not in ("llama3", "proportional"):
            return None
        frequencies = self._get_rotary_attribute("inv_freq").double().cpu()
        exponents = torch.arange(len(frequencies), dtype=torch.float64) / len(frequencies)
        divisors = self.rope_parameters["rope_theta"] ** -exponents / frequencies
        return divisors.clamp(max=_UNROTATED_FREQUENCY_DIVISOR).float()

    def convert_weight(self, name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that llama.cpp expects for one weight, under names that `gguf.TensorNameMap` accepts."""
        if name.endswith("experts.gate_up_proj"):
            layer_name = ".".join(name.split(".")[:3])
            for projection, projection_weight in zip(("gate_proj", "up_proj"), weight.chunk(2, dim=1), strict=True):
                yield f"{layer_name}.mlp.experts.{projection}.weight", projection_weight
        elif name.endswith("experts.down_proj"):
            yield f"{name}.weight", weight
        else:
            yield name, weight

    def find_full_attention_period(self) -> int:
        """Return n such that exactly every n-th layer has full attention. Raise `InputError` if there is none."""
        is_full = [layer_type == "full_attention" for layer_type in self.config.layer_types]
        period = [*is_full, True].index(True) + 1
        if is_full != [(index + 1) % period == 0 for index in range(len(is_full))]:
            raise self.build_setting_error("layer_types", self.config.layer_types, "full attention in every n-th layer")
        return period
