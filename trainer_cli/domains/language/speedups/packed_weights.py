"""The `packed_weights` speed-up: linear layers with merged adapters, in oneDNN's layout, for generation on a CPU.

With only a few rows, a matrix multiplication spends much of its time on converting the weights to that layout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.domains.language.rewards.generating_task import GeneratingTask
from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu.onednn_linear import compute_linear
from trainer_cli.execution.speedup import Speedup
from trainer_cli.models.quantization import QuantizedLinear
from trainer_cli.models.token_rows import HeadRowAdapter
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_LINEAR_CLASSES = (nn.Linear, QuantizedLinear)
_MIN_MODEL_BYTES = 2**22
_MAX_MODEL_BYTES = 2**31  # The packed weights are a copy.
_TYPICAL_ROW_COUNT = 32


@declare_capabilities(Capability.BUILT_IN)
class PackedWeights(Speedup):
    def why_not(self) -> str | None:
        task = self.workload.forward_pass.task
        if not (self.workload.is_generating or (isinstance(task, GeneratingTask) and task.generates_text)):
            return "it applies only to generation from several prompts"
        parameters = [parameter for parameter in self.model.parameters() if parameter.is_floating_point()]
        is_fp32 = self.plan.precision == "fp32" and all(parameter.dtype == torch.float32 for parameter in parameters)
        if self.plan.device != "cpu" or not is_fp32:
            return (
                f"it requires fp32 weights and precision on a CPU; got device={self.plan.device}, "
                f"precision={self.plan.precision}"
            )
        if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")):
            return "this build of torch does not provide oneDNN"
        if not allowlist.is_allowlisted_transformer(self.model):
            return "the model has hooks, or layers that are not allowlisted"
        quantized_layers = [layer for layer in self.model.modules() if type(layer) is QuantizedLinear]
        quantized_count = sum(layer.in_features * layer.out_features for layer in quantized_layers)
        model_bytes = sum(parameter.nbytes for parameter in parameters) + quantized_count * torch.float32.itemsize
        if not _MIN_MODEL_BYTES <= model_bytes <= _MAX_MODEL_BYTES:
            return f"the model has {model_bytes:,} bytes, outside {_MIN_MODEL_BYTES:,} to {_MAX_MODEL_BYTES:,}"
        return allowlist.check_override_support()

    @contextmanager
    def around_run(self) -> Iterator[None]:
        if self.workload.is_generating:
            with self._pack_current_weights():
                yield
            return
        task: Any = self.workload.forward_pass.task
        task.generation_context = self._pack_current_weights  # Training changes the weights between the calls.
        try:
            yield
        finally:
            del task.generation_context

    @contextmanager
    def _pack_current_weights(self) -> Iterator[None]:
        layers = _find_packable_layers(self.model) if allowlist.is_allowlisted_transformer(self.model) else ()
        with torch.no_grad():
            calls = {layer: partial(_compute_packed_linear, _pack_weight(layer), layer.bias) for layer in layers}
        with allowlist.override_calls(calls):
            yield


def _find_packable_layers(module: nn.Module) -> Iterator[Any]:
    for child in module.children():
        if type(child) in (*_LINEAR_CLASSES, HeadRowAdapter) or _has_mergeable_adapters(child):
            yield child
        elif not hasattr(child, "base_layer"):
            yield from _find_packable_layers(child)


def _has_mergeable_adapters(layer: Any) -> bool:
    if type(getattr(layer, "base_layer", None)) not in _LINEAR_CLASSES or layer.active_adapters != list(layer.lora_A):
        return False
    return not (layer.merged or layer.disable_adapters or layer.lora_variant or any(layer.lora_bias.values()))


def _pack_weight(layer: Any) -> Tensor:
    weight = layer.weight
    for name in getattr(layer, "active_adapters", ()):
        weight = torch.addmm(weight, layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name])
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROW_COUNT)


def _compute_packed_linear(packed_weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return compute_linear(inputs.contiguous(), packed_weight, bias)
