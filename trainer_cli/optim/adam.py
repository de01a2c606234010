"""The `adam` and `adamw` optimizers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from trainer_cli.config.schema import BelowOne, NonNegative
from trainer_cli.optim.fused import FusedOptimizer, KernelBucket, ParameterGroup, get_group_parameters
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN)
class Adam(FusedOptimizer):
    """Adam. `weight_decay` is an L2 penalty, added to the gradient."""

    moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 0.001,
        betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _run_fused_step(
        self, group: ParameterGroup, gradients: Any, bucket: KernelBucket, skip_flag: Tensor | None
    ) -> None:
        parameters, steps, first_moments, second_moments = bucket.tensors
        bucket.step_counts.add_(bucket.step_increment if skip_flag is None else 1 - skip_flag)
        kernel: Any = torch._fused_adamw_ if isinstance(self, AdamW) else torch._fused_adam_
        kernel(
            parameters,
            gradients,
            first_moments,
            second_moments,
            [],
            steps,
            found_inf=skip_flag,
            **self._get_kernel_options(group),
        )

    def _run_functional_step(
        self,
        group: ParameterGroup,
        gradients: Any,
        parameters: Any,
        steps: Any,
        first_moments: Any,
        second_moments: Any,
    ) -> None:
        variant_options: ParameterGroup = {
            "has_complex": parameters[0].is_complex(),
            "decoupled_weight_decay": isinstance(self, AdamW),
        }
        adam(
            parameters,
            gradients,
            first_moments,
            second_moments,
            [],
            steps,
            **variant_options,
            **self._get_kernel_options(group),
        )

    def _get_kernel_options(self, group: ParameterGroup) -> ParameterGroup:
        return {
            "lr": group["lr"],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "weight_decay": group["weight_decay"],
            "eps": group["eps"],
            "amsgrad": False,
            "maximize": False,
        }


@declare_capabilities(Capability.BUILT_IN)
class AdamW(Adam):
    """Adam with decoupled weight decay, on parameters of two or more dimensions only."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 0.001,
        betas: tuple[BelowOne, BelowOne] = (0.9, 0.999),
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.01,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

    def add_param_group(self, param_group: ParameterGroup) -> None:
        parameters = get_group_parameters(param_group)
        vectors = [parameter for parameter in parameters if parameter.ndim < 2]
        matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
        if matrices:
            super().add_param_group(param_group | {"params": matrices})
        if vectors or not matrices:
            # A group that contains only vectors and sets `weight_decay` explicitly keeps it.
            decay = 0.0 if matrices else param_group.get("weight_decay", 0.0)
            super().add_param_group(param_group | {"params": vectors, "weight_decay": decay})
