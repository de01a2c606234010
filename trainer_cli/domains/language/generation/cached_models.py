"""Adapters that run a model on a preallocated key-value cache."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.models.gpt import Gpt
from trainer_cli.domains.language.models.kv_cache import CachedAttention, CacheGeometry
from trainer_cli.domains.language.task import has_custom_forward
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.execution import allowlist
from trainer_cli.utils.capabilities import Capability, has_capability

_ATTENTION_IMPLEMENTATION = "trainer_cached"
# cuDNN is excluded: it builds an execution plan for each new shape, which takes longer than many decode steps.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# These classes compute `torch.nn.functional.rms_norm`, in eight kernels instead of one.
_RMS_NORM_CLASS_NAMES = frozenset(
    f"{prefix}RMSNorm" for prefix in ("Granite", "Llama", "Mistral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "SmolLM3")
)


class CachedModel(ABC):
    """A decoder-only model whose attention reads and writes a `KeyValueCache`."""

    def __init__(self, forward_pass: ForwardPass) -> None:
        self.forward_pass = forward_pass
        self.module = forward_pass.model

    @abstractmethod
    def get_cache_geometry(self) -> CacheGeometry: ...

    @abstractmethod
    def is_capturable(self) -> bool:
        """Return whether the forward pass is known to have no Python side effects, so a CUDA graph may replace it."""

    @abstractmethod
    def _call_module(self, tokens: Tensor, attention: CachedAttention) -> Tensor: ...

    def compute_next_logits(self, tokens: Tensor, attention: CachedAttention) -> Tensor:
        """Cache `tokens`, of shape (rows, count), and return the logits that follow each row's last token."""
        # A CUDA graph must recompute the autocast copies of the weights, which change between training steps.
        with self.forward_pass.autocast(cache_enabled=False), self.forward_pass.enter_wrappers():
            return self._call_module(tokens, attention)[:, -1]

    @contextmanager
    def enable_cached_attention(self) -> Iterator[None]:
        """Prepare the model and the process for `compute_next_logits`, and restore both afterwards."""
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
            if "torch._dynamo" in sys.modules:  # Blocks that were compiled for training must not be recompiled.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if torch.are_deterministic_algorithms_enabled():
                # Deterministic mode replaces each scatter with a sort. Cache indices are unique, so none is needed.
                warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
                stack.callback(torch.use_deterministic_algorithms, True, warn_only=warn_only)
                torch.use_deterministic_algorithms(False)
            yield

    def compute_graph_key(self) -> Hashable:
        """Return a value that changes whenever a captured graph would no longer compute the model's forward pass."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        tensor_layouts = tuple((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors)
        adapter_states = tuple(_get_adapter_state(module) for module in self.module.modules())
        return tensor_layouts, adapter_states, self.forward_pass.autocast_dtype

    def _get_cache_dtype(self) -> torch.dtype:
        return self.forward_pass.autocast_dtype or next(self.module.parameters()).dtype


def _get_adapter_state(module: Any) -> Hashable:
    if "_disable_adapters" not in vars(module):
        return id(module)
    return id(module), module.disable_adapters, module.merged, repr(module.active_adapters), repr(module.scaling)


class CachedGpt(CachedModel):
    module: Gpt

    def get_cache_geometry(self) -> CacheGeometry:
        head_count = self.module.tokens.embedding_dim // self.module.head_size
        return CacheGeometry(len(self.module.blocks), head_count, self.module.head_size, self._get_cache_dtype())

    def is_capturable(self) -> bool:
        return all(_is_pure_layer(module) and allowlist.has_no_hooks(module) for module in self.module.modules())

    def _call_module(self, tokens: Tensor, attention: CachedAttention) -> Tensor:
        return self.module(tokens, cache=attention)


def _is_pure_layer(module: nn.Module) -> bool:
    is_library_layer = type(module).__module__.startswith(("torch.nn.modules.", "peft.tuners.lora."))
    return is_library_layer or has_capability(type(module), Capability.PURE_FORWARD)


class CachedTransformersModel(CachedModel):
    def get_cache_geometry(self) -> CacheGeometry:
        config = families.get_transformers_config(self.module)
        return CacheGeometry(
            layer_count=config.num_hidden_layers,
            key_value_head_count=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            dtype=self._get_cache_dtype(),
        )

    def is_capturable(self) -> bool:
        return allowlist.is_allowlisted_transformer(self.module)

    @contextmanager
    def enable_cached_attention(self) -> Iterator[None]:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _compute_transformers_attention)
        config = families.get_transformers_config(self.module)
        with super().enable_cached_attention(), ExitStack() as stack:
            if not allowlist.check_override_support():
                stack.enter_context(allowlist.override_calls(self._build_fused_norm_calls()))
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _ATTENTION_IMPLEMENTATION
            yield

    def _build_fused_norm_calls(self) -> dict[nn.Module, Any]:
        if not self.is_capturable():
            return {}
        norms = (module for module in self.module.modules() if type(module).__name__ in _RMS_NORM_CLASS_NAMES)
        return {norm: partial(_compute_fused_rms_norm, norm) for norm in norms}

    def _call_module(self, tokens: Tensor, attention: CachedAttention) -> Tensor:
        outputs = self.module(
            input_ids=tokens,
            position_ids=attention.position_ids.expand_as(tokens),
            attention_mask=tokens.new_ones((1, 1, 1, 1), dtype=torch.bool),  # A 4D mask suppresses mask construction.
            use_cache=False,
            logits_to_keep=1,
            cached_attention=attention,  # transformers forwards unknown keywords to the attention function.
        )
        return outputs.logits


def _compute_fused_rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:
        return norm.forward(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _compute_transformers_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cached_attention: CachedAttention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused_options: Any,
) -> tuple[Tensor, None]:
    attention_output = cached_attention.compute_attention(module.layer_idx, query, key, value, scaling, sliding_window)
    return attention_output.transpose(1, 2), None


def build_cached_model(forward_pass: ForwardPass) -> CachedModel | None:
    """Return the adapter for the model, or None if the model or its task needs the general decoder."""
    model = forward_pass.model
    if has_custom_forward(forward_pass.task) or "forward" in vars(model):
        return None
    if isinstance(model, Gpt) and type(model).forward is Gpt.forward:
        return CachedGpt(forward_pass)
    if families.has_causal_sdpa_attention(model) and not families.has_length_dependent_rope(model):
        return CachedTransformersModel(forward_pass)
    return None
