"""The built-in optimizers on torch's fused kernels, which update all parameters in one call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from trainer_cli.engine.step import Step
from trainer_cli.execution.speedup import Speedup
from trainer_cli.optim.fused import FusedOptimizer


class FusedOptimizerSpeedup(Speedup):
    def why_not(self) -> str | None:
        if not _list_built_in_optimizers(self.workload.step):
            return "no optimizer is a built-in one"
        if not all(hasattr(torch, f"_fused_{name}_") for name in ("sgd", "adam", "adamw")):
            return f"torch {torch.__version__} does not provide the fused kernels"
        return None

    def around_run(self) -> AbstractContextManager[None]:
        return use_fused_kernels(self.workload.step)


@contextmanager
def use_fused_kernels(step: Step | None) -> Iterator[None]:
    """Switch the built-in optimizers of `step` to fused kernels for the duration of the block."""
    previous_settings = {optimizer: optimizer.is_fused for optimizer in _list_built_in_optimizers(step)}
    for optimizer in previous_settings:
        optimizer.set_fused(True)
    try:
        yield
    finally:
        for optimizer, was_fused in previous_settings.items():
            optimizer.set_fused(was_fused)


def _list_built_in_optimizers(step: Step | None) -> list[FusedOptimizer]:
    wrappers = step.optimizer_wrappers.values() if step else ()
    return [wrapper.optimizer for wrapper in wrappers if isinstance(wrapper.optimizer, FusedOptimizer)]
