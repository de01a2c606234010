"""The `sgd` optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from trainer_cli.config.schema import BelowOne, NonNegative
from trainer_cli.errors import InputError
from trainer_cli.optim.fused import FusedOptimizer, KernelBucket, ParameterGroup
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN)
class Sgd(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum."""

    moments = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 0.01,
        momentum: BelowOne = 0.0,
        weight_decay: NonNegative = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and not momentum:
            raise InputError(f"nesterov=true needs a momentum above 0, but momentum={momentum}.")
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov})

    def _run_fused_step(
        self, group: ParameterGroup, gradients: Any, bucket: KernelBucket, skip_flag: Tensor | None
    ) -> None:
        parameters, _, buffers = bucket.tensors
        bucket.step_counts.add_(bucket.step_increment if skip_flag is None else 1 - skip_flag)
        buffers = buffers if group["momentum"] else []
        torch._fused_sgd_(
            parameters, gradients, buffers, **self._get_kernel_options(group), is_first_step=False, found_inf=skip_flag
        )

    def _run_functional_step(
        self, group: ParameterGroup, gradients: Any, parameters: Any, steps: Any, buffers: Any
    ) -> None:
        sgd(parameters, gradients, buffers, **self._get_kernel_options(group))

    def _get_kernel_options(self, group: ParameterGroup) -> ParameterGroup:
        options = {name: group[name] for name in ("lr", "momentum", "weight_decay", "nesterov")}
        return options | {"dampening": 0.0, "maximize": False}
