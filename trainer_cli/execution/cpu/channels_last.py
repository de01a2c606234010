"""Channels-last convolutions on a CPU, where that layout avoids copies inside oneDNN.

Only the activations between a convolution and the next operation that is not allowlisted are channels-last. Before
such an operation receives one, and at the end of the forward pass, it is made contiguous in place. User code therefore
sees the same strides as in eager PyTorch.
"""

import sys
import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu.norm_relu_pool import apply_norm_relu_pool


def _find_function_variants(*names: str) -> set[Any]:
    """Return the functions and tensor methods with these names, including the in-place ones."""
    variant_names = [*names, *(f"{name}_" for name in names)]
    namespaces = (torch, functional, Tensor)
    return {getattr(namespace, name) for name in variant_names for namespace in namespaces if hasattr(namespace, name)}


_CONVOLUTIONS = {torch.conv2d, torch.conv_transpose2d}
# These return the same values in either layout, and keep the layout of their first argument. Dropout does not.
_LAYOUT_PRESERVING_FUNCTIONS = {apply_norm_relu_pool} | _find_function_variants(
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "elu", "mish", "hardswish", "hardtanh", "sigmoid", "tanh"),
    *("batch_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "threshold"),
)
_ARITHMETIC_FUNCTIONS = _find_function_variants("add", "sub", "mul", "__add__", "__iadd__", "__mul__", "__rmul__")
_METADATA_FUNCTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}


class ChannelsLastMode(TorchFunctionMode):
    """Converts the inputs of convolutions to channels-last, and restores the layout before other code reads it."""

    def __init__(self) -> None:
        super().__init__()
        self._converted: dict[int, weakref.ref[Tensor]] = {}  # By id: tensors that eager mode would make contiguous.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _METADATA_FUNCTIONS:
            return function(*args, **kwargs)
        if args and "out" not in kwargs and _can_change_layout():
            if function in _CONVOLUTIONS and len(args) > 1 and self._can_convert_convolution(*args[:2]):
                images = args[0] if self._is_converted(args[0]) else _copy_to_channels_last(args[0])
                return self._track_result(function(images, _copy_to_channels_last(args[1]), *args[2:], **kwargs))
            if self._is_converted(args[0]) and self._preserves_layout(function, args[1:], kwargs):
                return self._track_result(function(*args, **kwargs))
        if self._converted:
            for value in tree_leaves((args, kwargs)):
                if self._is_converted(value):
                    self._restore_layout(value)
        return function(*args, **kwargs)

    def __exit__(self, *exception_info: Any) -> None:
        super().__exit__(*exception_info)
        for reference in list(self._converted.values()):
            # Most are referenced only by autograd, for the backward pass, and can stay channels-last.
            if reference() is not None and _count_python_references(reference) > _count_baseline_references():
                self._restore_layout(reference())

    def _can_convert_convolution(self, images: Any, weight: Any) -> bool:
        if not (type(images) is Tensor and type(weight) in (Tensor, nn.Parameter) and images.ndim == 4):
            return False
        return _has_default_layout(weight) and (self._is_converted(images) or _has_default_layout(images))

    def _preserves_layout(self, function: Any, other_args: Any, kwargs: dict[str, Any]) -> bool:
        if function in _ARITHMETIC_FUNCTIONS:
            operands = [value for value in (*other_args, *kwargs.values()) if isinstance(value, Tensor)]
            return all(self._is_converted(operand) or operand.shape[-2:].numel() == 1 for operand in operands)
        is_inactive_dropout = function is functional.dropout and not (kwargs["training"] and kwargs["p"])
        return (function in _LAYOUT_PRESERVING_FUNCTIONS or is_inactive_dropout) and not kwargs.get("return_indices")

    def _is_converted(self, value: Any) -> bool:
        reference = self._converted.get(id(value))
        return reference is not None and reference() is value

    def _track_result(self, result: Any) -> Any:
        tensors = result if isinstance(result, tuple) else (result,)
        for tensor in tensors:
            self._converted[id(tensor)] = weakref.ref(tensor)
        return result

    def _restore_layout(self, tensor: Any) -> None:
        """Convert `tensor` to the default layout in place, so that all references to it remain valid."""
        del self._converted[id(tensor)]
        tensor.data = _convert_to_default_layout(tensor.data)
        if tensor.grad_fn:
            tensor.register_hook(_convert_to_default_layout)


def _can_change_layout() -> bool:
    # Forward-mode gradients are disabled inside a custom autograd function, whose backward is not intercepted.
    return torch._C._is_fwd_grad_enabled() and allowlist.is_default_autograd_mode()


def _has_default_layout(tensor: Tensor) -> bool:
    # With one channel, both layouts are contiguous, and the strides decide which one the next operation chooses.
    return (
        tensor.layout == torch.strided
        and tensor.is_contiguous()
        and (tensor.stride(1) != 1 or tensor[0, 0].numel() == 1)
    )


def _convert_to_default_layout(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not tensor.numel() or _has_default_layout(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _copy_to_channels_last(tensor: Tensor) -> Tensor:
    """Return a channels-last copy, whose gradient is propagated in the default layout."""
    copy = tensor.clone(memory_format=torch.channels_last)
    if copy.requires_grad:
        copy.register_hook(_convert_to_default_layout)
    return copy


def _count_python_references(reference: Any) -> int:
    """Return the Python reference count of `reference()`, excluding the one that torch adds for C++ owners."""
    return sys.getrefcount(reference()) - (reference()._use_count() > 1)


@cache
def _count_baseline_references() -> int:
    """Count the references to a tensor that only autograd owns, which depends on the versions of Python and torch."""
    with torch.inference_mode(False), torch.enable_grad():
        saved_tensor = torch.ones(1, device="cpu", requires_grad=True).clone()
        result = saved_tensor.sin()
        reference = weakref.ref(saved_tensor)
        del saved_tensor
        return _count_python_references(reference) if reference() is not None and result.grad_fn else 0
