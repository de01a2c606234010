"""Large fp32 linear layers on oneDNN. MKL, which torch uses by default, does not use AVX-512 on AMD processors."""

from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.execution import allowlist
from trainer_cli.execution.speedup import Speedup
from trainer_cli.utils.capabilities import Capability, declare_capabilities

MIN_MULTIPLY_COUNT = 6_000_000  # Below this, the overhead of the call exceeds the gain.


@declare_capabilities(Capability.BUILT_IN)
class OneDnnLinear(Speedup):
    def why_not(self) -> str | None:
        if self.plan.device != "cpu" or self.plan.precision != "fp32":
            return "it applies only to fp32 on a CPU"
        if not is_onednn_faster():
            return "it is faster only on AMD processors with AVX-512"
        if self.plan.is_tiny or not self._find_linear_layers():
            return "the model has no large linear layer"
        return allowlist.check_override_support()

    def create_forward_context(self) -> AbstractContextManager[None]:
        # The layers are found at each call, since a hook may add some.
        return allowlist.override_calls({layer: partial(_call_linear, layer) for layer in self._find_linear_layers()})

    def _find_linear_layers(self) -> list[nn.Module]:
        return [module for module in self.model.modules() if type(module) is nn.Linear]


@cache
def is_onednn_faster() -> bool:
    """Return whether torch has the oneDNN kernel, and this is an AMD processor with AVX-512."""
    cpu_info = Path("/proc/cpuinfo")
    has_kernel = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernel and has_avx512 and cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()


def compute_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `inputs @ weight.T + bias`, computed by oneDNN. The result is not differentiable."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def _call_linear(layer: Any, *arguments: Any, **keywords: Any) -> Tensor:
    if len(arguments) != 1 or keywords or not _is_supported_call(layer, arguments[0]):
        return layer._call_impl(*arguments, **keywords)
    inputs = arguments[0]
    apply_linear = _Linear.apply if torch.is_grad_enabled() else compute_linear
    if inputs.ndim == 2:
        return apply_linear(inputs.contiguous(), layer.weight, layer.bias)
    return apply_linear(inputs.flatten(0, -2).contiguous(), layer.weight, layer.bias).unflatten(0, inputs.shape[:-1])


def _is_supported_call(layer: Any, inputs: Any) -> bool:
    if type(inputs) is not Tensor or inputs.numel() * layer.out_features < MIN_MULTIPLY_COUNT:
        return False
    if not (type(layer) is nn.Linear and allowlist.has_no_hooks(layer) and allowlist.is_default_autograd_mode()):
        return False
    weight = layer.weight
    bias = layer.bias
    operands = [inputs, weight] if bias is None else [inputs, weight, bias]
    return (
        all(map(_is_dense_cpu_float32, operands))
        and not (inputs.is_nested or torch.is_autocast_enabled("cpu"))
        and inputs.ndim >= 2
        and inputs.shape[-1:] == weight.shape[1:]
        and weight.is_contiguous()
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _is_dense_cpu_float32(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.is_cpu


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Like torch, this saves only what the backward pass needs, so that user code may modify the rest in place.
        context.save_for_backward(inputs if weight.requires_grad else None, weight if inputs.requires_grad else None)
        return compute_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        gradient = output_gradients[0].contiguous()
        needs_input_gradient, needs_weight_gradient, needs_bias_gradient = context.needs_input_grad
        # The kernel has no derivative, which a second-order gradient needs.
        apply_linear: Any = nn.functional.linear if torch.is_grad_enabled() else compute_linear
        weight_gradient = None
        if needs_weight_gradient:
            # The kernel makes a contiguous copy of its first argument, so that should be the narrower one.
            if min(gradient.shape) > inputs.shape[1]:
                weight_gradient = apply_linear(inputs.T, gradient.T).T.contiguous()
            else:
                weight_gradient = apply_linear(gradient.T, inputs.T)
        input_gradient = apply_linear(gradient, weight.T) if needs_input_gradient else None
        bias_gradient = gradient.sum(0) if needs_bias_gradient else None
        return input_gradient, weight_gradient, bias_gradient
