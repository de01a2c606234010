"""Muon (Jordan et al., 2024), with its update scaled to AdamW's as Liu et al. (2025) propose.

On a GPU, matrices of one shape are orthogonalized in one batch. Nothing is read back from the device, and `lr` may be
a tensor, so an update can be captured in a CUDA graph.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainer_cli.config.schema import BelowOne, NonNegative
from trainer_cli.optim.adam import AdamW
from trainer_cli.optim.fused import FusedOptimizer, KernelBucket, ParameterGroup
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.tensors import copy_into, gather_full_tensor, get_local_shard

_ITERATION_COUNT = 5
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ADAMW_UPDATE_RMS = 0.2  # The typical root mean square of AdamW's update, before the learning rate.
_MAX_BATCH_ELEMENTS = 2**26  # This bounds the temporary memory of one batch of matrices.


@declare_capabilities(Capability.BUILT_IN)
class Muon(AdamW):
    """Muon for matrices and convolutions, and AdamW for other parameters and for groups with `muon: false`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 0.001,
        momentum: BelowOne = 0.95,
        betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.01,
        muon: bool = True,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        FusedOptimizer.__init__(self, params, defaults | {"muon": muon})

    def get_buckets(self, index: int, gradients: list[Any]) -> list[KernelBucket]:
        return [] if _uses_muon(self.param_groups[index]) else super().get_buckets(index, gradients)

    def update(self, skip_flag: Tensor | None = None) -> None:
        device_skip = None if skip_flag is None or skip_flag.is_cpu else skip_flag
        is_skipped_on_host = skip_flag is not None and skip_flag.is_cpu and skip_flag.item()
        if not is_skipped_on_host:
            with torch.no_grad():
                for group in filter(_uses_muon, self.param_groups):
                    for parameters in _batch_equal_shapes(group["params"]):
                        self._update_matrices(parameters, group, device_skip)
        super().update(skip_flag)

    def _update_matrices(self, parameters: list[Any], group: ParameterGroup, skip_flag: Tensor | None) -> None:
        learning_rate = group["lr"]
        gradients = [get_local_shard(parameter.grad).to_dense() for parameter in parameters]
        momentum_buffers = [get_local_shard(self._get_momentum_buffer(parameter)) for parameter in parameters]
        if skip_flag is not None:
            # A gradient equal to the buffer leaves the buffer unchanged, and keeps NaN out of the update.
            is_skipped = skip_flag.bool()
            gradients = [torch.where(is_skipped, *pair) for pair in zip(momentum_buffers, gradients, strict=True)]
            learning_rate = learning_rate * (1 - skip_flag)
        updates = [torch.empty_like(parameter) for parameter in parameters]
        local_updates = [get_local_shard(update) for update in updates]
        torch._foreach_lerp_(momentum_buffers, gradients, 1 - group["momentum"])
        torch._foreach_copy_(local_updates, gradients)
        torch._foreach_lerp_(local_updates, momentum_buffers, group["momentum"])
        matrices = [gather_full_tensor(update).flatten(1) for update in updates]
        directions = (
            [orthogonalize_matrices(matrices[0])]
            if len(matrices) == 1
            else orthogonalize_matrices(torch.stack(matrices))
        )
        for update, direction in zip(updates, directions, strict=True):
            copy_into(update, direction.view(update.shape))
        local_parameters = [get_local_shard(parameter) for parameter in parameters]
        torch._foreach_mul_(local_parameters, 1 - learning_rate * group["weight_decay"])
        torch._foreach_mul_(local_updates, learning_rate * (_ADAMW_UPDATE_RMS * max(matrices[0].shape) ** 0.5))
        torch._foreach_sub_(local_parameters, local_updates)

    def _get_momentum_buffer(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return state["momentum_buffer"]


def _uses_muon(group: ParameterGroup) -> bool:
    return group["muon"] and bool(group["params"]) and group["params"][0].ndim >= 2


def _batch_equal_shapes(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the parameters that have a gradient, in batches of equal shape. On a CPU the batch size is 1."""
    parameters_by_signature = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            parameters_by_signature[parameter.shape, parameter.dtype, parameter.device].append(parameter)
    for (shape, _, device), matching_parameters in parameters_by_signature.items():
        batch_size = 1 if device.type == "cpu" else max(1, _MAX_BATCH_ELEMENTS // max(1, math.prod(shape)))
        for start in range(0, len(matching_parameters), batch_size):
            yield matching_parameters[start : start + batch_size]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return a matrix, or a batch of them, with all singular values moved near 1 by Newton-Schulz iteration."""
    row_count, column_count = matrices.shape[-2:]
    if row_count > column_count:
        return orthogonalize_matrices(matrices.mT).mT.contiguous()
    values = matrices.float() if matrices.is_cpu else matrices.bfloat16()  # Few CPUs are fast in bf16.
    norms = values.norm() if values.ndim == 2 else torch.linalg.matrix_norm(values, keepdim=True)
    values = values / norms.clamp(min=1e-7)
    cpu_precision = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    is_full_precision = matrices.is_cpu and cpu_precision in ("none", "ieee")
    if is_full_precision and column_count >= 2 * row_count:
        return _multiply_iteration_factors(values @ values.mT) @ values
    for _ in range(_ITERATION_COUNT):
        values = _compute_iteration_factor(values @ values.mT) @ values
    return values


def _compute_iteration_factor(gram: Tensor) -> Tensor:
    """Return the matrix by which one iteration multiplies X, given the Gram matrix X @ X.T."""
    linear, cubic, quintic = _COEFFICIENTS
    add_matmul = torch.addmm if gram.ndim == 2 else torch.baddbmm
    factor = add_matmul(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=-2, dim2=-1).add_(linear)
    return factor


def _multiply_iteration_factors(gram: Tensor) -> Tensor:
    """Return the product of all iteration factors, computed from the Gram matrix `gram`.

    This halves the work for a wide matrix, but would diverge in bf16.
    """
    factor = _compute_iteration_factor(gram)
    product = factor
    for _ in range(_ITERATION_COUNT - 1):
        gram = factor @ gram @ factor
        factor = _compute_iteration_factor(gram)
        product = factor @ product
    return product
