"""The hook that logs statistics of weights and gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import Count
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.tensors import fetch_scalars, gather_full_tensor


@declare_capabilities(Capability.BUILT_IN)
class ParameterStats(Hook):
    """Log each parameter's mean and maximum absolute weight and gradient. With `show`, also print them."""

    observes_only = True

    def __init__(self, every_steps: Count = 100, show: bool = False) -> None:
        self.every_steps = every_steps
        self.show = show

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not self.every_n_train_iters(runner, self.every_steps):
            return
        statistics = _compute_statistics(runner.model)
        values = dict(zip(statistics, fetch_scalars(list(statistics.values())), strict=True))
        runner.log({f"{statistic}/{name}": value for (statistic, name), value in values.items()})
        if not self.show:
            return
        for parameter_name, _ in runner.model.named_parameters():
            fields = [
                f"{statistic} {value:.3g}" for (statistic, name), value in values.items() if name == parameter_name
            ]
            runner.logger.info(f"pass {runner.epoch}  step {runner.iter + 1:,}  {parameter_name}  {'  '.join(fields)}")


@torch.no_grad()
def _compute_statistics(model: nn.Module) -> dict[tuple[str, str], Tensor]:
    """Return scalar tensors, keyed by `(statistic, parameter name)`."""
    statistics = {}
    for name, parameter in model.named_parameters():
        for prefix, tensor in (("weight", parameter), ("grad", parameter.grad)):
            if tensor is not None and tensor.numel():
                magnitudes = gather_full_tensor(tensor).to_dense().abs().float()
                statistics[f"{prefix}_mean", name] = magnitudes.mean()
                statistics[f"{prefix}_max", name] = magnitudes.max()
    return statistics
