"""Casting the weights once for a full generation, where autocast would cast them for each token."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.engine.forward import ForwardPass
from trainer_cli.execution import allowlist
from trainer_cli.utils.tensors import is_sharded


@contextmanager
def cache_weight_casts(forward_pass: ForwardPass) -> Iterator[None]:
    """Run the linear layers on copies of their weights in the autocast dtype. The outputs do not change.

    The weights must not change during the block. It applies only on a CPU, since a CUDA graph outlives the block.
    """
    dtype = forward_pass.autocast_dtype
    calls = {}
    if dtype and forward_pass.group.device.type == "cpu" and _can_override_layers(forward_pass.model):
        for layer in forward_pass.model.modules():
            weight = _get_linear_weight(layer)
            if weight is not None and weight.dtype == torch.float32:
                calls[layer] = partial(_compute_linear, layer, weight.detach().to(dtype))
    with allowlist.override_calls(calls):
        yield


def _can_override_layers(model: nn.Module) -> bool:
    is_supported = not allowlist.check_override_support() and allowlist.has_pure_modules(model)
    return is_supported and not any(map(is_sharded, model.parameters()))


def _get_linear_weight(layer: Any) -> Tensor | None:
    """Return the (outputs, inputs) weight of a linear layer, or None for any other module."""
    if type(layer) is nn.Linear:
        return layer.weight
    return layer.weight.T if type(layer).__name__ == "Conv1D" else None  # GPT-2's linear layer.


def _compute_linear(layer: Any, weight: Tensor, inputs: Tensor) -> Tensor:
    if not torch.is_autocast_enabled("cpu"):  # A model may disable autocast for a layer, such as a router.
        return layer.forward(inputs)
    return functional.linear(inputs, weight, layer.bias)
