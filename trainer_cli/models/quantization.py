"""Linear layers whose frozen weights are stored in 4 or 8 bits, and dequantized for each matrix multiplication.

The values are those of bitsandbytes: NF4 in blocks of 64, or int8 with a scale for each output feature. Activations are
not quantized, so a sample's result does not depend on its batch, and the step reads nothing back from the device.
"""

import logging
import sys
from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional

Quantization = Literal["nf4", "int8"]

_NF4_BLOCK_SIZE = 64
_MAX_INT8 = 127


def _register_nf4_operators() -> None:
    """Import bitsandbytes. `kernels` is blocked during the import, since it downloads code on some CPUs."""
    modules: dict[str, Any] = sys.modules
    kernels_module = modules.get("kernels")
    modules["kernels"] = None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import_optional("bitsandbytes", "model.quantization=nf4")
    finally:
        del modules["kernels"]
        if kernels_module:
            modules["kernels"] = kernels_module


def _quantize_matrix(weight: Tensor, quantization: Quantization) -> tuple[Tensor, Tensor]:
    """Return the integer codes of `weight`, and the largest magnitude of each block or row, in its own dtype."""
    if quantization == "int8":
        scales = weight.abs().amax(dim=1, keepdim=True)
        codes = weight.float() * (_MAX_INT8 / scales.float().where(scales > 0, 1))
        return codes.round().to(torch.int8), scales
    _register_nf4_operators()
    blocks = nn.functional.pad(weight.flatten(), (0, -weight.numel() % _NF4_BLOCK_SIZE)).view(-1, _NF4_BLOCK_SIZE)
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(blocks, _NF4_BLOCK_SIZE, "nf4", torch.uint8)
    return codes, scales.to(weight.dtype)


def _dequantize_matrix(codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    if codes.dtype == torch.int8:
        return (codes * (scales.float() / _MAX_INT8)).to(dtype)
    block_shape = (len(scales), _NF4_BLOCK_SIZE)
    blocks = torch.ops.bitsandbytes.dequantize_4bit(codes, scales.float(), _NF4_BLOCK_SIZE, "nf4", block_shape, dtype)
    return blocks.flatten()[: shape[0] * shape[1]].view(shape)


class _QuantizedMatmul(torch.autograd.Function):
    """Dequantizes the weight again in the backward pass, so that autograd does not store it."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, codes: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
        context.save_for_backward(codes, scales)
        context.shape = shape
        return nn.functional.linear(inputs, _dequantize_matrix(codes, scales, shape, inputs.dtype))

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales = context.saved_tensors
        return (
            output_gradients[0] @ _dequantize_matrix(codes, scales, context.shape, output_gradients[0].dtype),
            None,
            None,
            None,
        )


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class QuantizedLinear(nn.Linear):
    """The replacement of a frozen `nn.Linear`, or of transformers' `Conv1D`, which stores its weight transposed."""

    def __init__(self, layer: Any, quantization: Quantization, device: torch.device) -> None:
        nn.Module.__init__(self)
        self.is_transposed = not isinstance(layer, nn.Linear)
        weight = layer.weight.detach().to(device)
        weight = weight.T.contiguous() if self.is_transposed else weight
        self.out_features, self.in_features = weight.shape
        codes, scales = _quantize_matrix(weight, quantization)
        self.weight_codes = nn.Parameter(codes, requires_grad=False)
        self.weight_scales = nn.Parameter(scales, requires_grad=False)
        self.register_parameter("bias", layer.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dequantized copy of the weight."""
        shape = (self.out_features, self.in_features)
        return _dequantize_matrix(self.weight_codes, self.weight_scales, shape, self.weight_scales.dtype)

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        shape = (self.out_features, self.in_features)
        outputs = _QuantizedMatmul.apply(input, self.weight_codes, self.weight_scales, shape)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


def count_parameters(module: nn.Module, recurse: bool = True) -> int:
    """Return the number of values in the parameters of `module`, as if no layer were quantized."""
    parameter_count = sum(parameter.numel() for parameter in module.parameters(recurse))
    for layer in module.modules() if recurse else [module]:
        if isinstance(layer, QuantizedLinear):
            parameter_count += (
                layer.in_features * layer.out_features - layer.weight_codes.numel() - layer.weight_scales.numel()
            )
    return parameter_count


def quantize_layers(
    model: Any, quantization: Quantization, trained_names: Collection[str], device: torch.device
) -> None:
    """Replace the linear layers of a transformers `model`, one at a time, by quantized ones on `device`.

    Heads, tied weights, the weights in `trained_names` and layers that the model keeps in fp32 are not quantized.
    """
    excluded_ids = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    excluded_ids |= {id(model.get_parameter(name)) for name in trained_names}
    body_modules = set(getattr(model, "base_model", model).modules())
    body_modules.discard(model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None)
    fp32_names = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    layer_names = [
        name
        for name, layer in model.named_modules()
        if (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D")
        and layer in body_modules
        and id(layer.weight) not in excluded_ids
        and fp32_names.isdisjoint(name.split("."))
    ]
    del body_modules  # It would keep the original weights in memory.
    for name in layer_names:
        model.set_submodule(name, QuantizedLinear(model.get_submodule(name), quantization, device))


def dequantize_layers(model: nn.Module) -> list[nn.Linear]:
    """Replace each quantized layer by an `nn.Linear`. Return the new layers that need `restore_transposed_layers`."""
    transposed_layers = []
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            linear = nn.Linear(layer.in_features, layer.out_features, device="meta")
            linear.weight = nn.Parameter(layer.weight, requires_grad=False)
            linear.bias = layer.bias
            model.set_submodule(name, linear)
            transposed_layers += [linear] if layer.is_transposed else []
    return transposed_layers


def restore_transposed_layers(model: nn.Module, layers: Collection[nn.Linear]) -> None:
    """Replace each of `layers` in `model` by the equivalent `Conv1D` of transformers."""
    for name, layer in list(model.named_modules()):
        if layer in layers:
            with torch.device("meta"):
                conv1d_layer = import_optional("transformers", "Conv1D").Conv1D(layer.out_features, layer.in_features)
            conv1d_layer.weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            conv1d_layer.bias = layer.bias
            model.set_submodule(name, conv1d_layer)


def dequantize_weights(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Return `weights` with those of quantized layers converted for the same layers of the unquantized `model`."""
    converted_weights = dict(weights)
    for name, layer in model.named_modules():
        if f"{name}.weight_codes" not in weights:
            continue
        codes = converted_weights.pop(f"{name}.weight_codes")
        scales = converted_weights.pop(f"{name}.weight_scales")
        if codes.dtype != torch.int8:
            _register_nf4_operators()
        row_count, column_count = layer.get_parameter("weight").shape
        if isinstance(layer, nn.Linear):
            converted_weights[f"{name}.weight"] = _dequantize_matrix(
                codes, scales, (row_count, column_count), torch.float32
            )
        else:
            converted_weights[f"{name}.weight"] = _dequantize_matrix(
                codes, scales, (column_count, row_count), torch.float32
            ).T
    return converted_weights
