"""The hook that lowers the learning rate when a metric stops improving."""

from trainer_cli.config.schema import BelowOne, Direction, NonNegative, NonNegativeInt, Probability
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.SKIPPED_WHEN_OVERFITTING)
class ReduceOnPlateau(MonitoringHook):
    """Multiply the learning rate by `factor` after `patience` evaluations with no improvement, down to `min_scale`."""

    def __init__(
        self,
        monitor: str = "val/loss",
        patience: NonNegativeInt = 2,
        factor: BelowOne = 0.5,
        min_scale: Probability = 0.001,
        min_delta: NonNegative = 0.0,
        mode: Direction | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = patience
        self.factor = factor
        self.min_scale = min_scale

    def on_metric(self, runner: Runner, improved: bool) -> None:
        if not improved and self.stale_count >= self.patience and runner.lr_scale > self.min_scale:
            runner.lr_scale = max(runner.lr_scale * self.factor, self.min_scale)
            self.stale_count = 0
            runner.logger.info(
                f"{self.monitor} has reached a plateau (patience={self.patience}). "
                f"The learning rate is now {runner.lr_scale:.3g} times the scheduled value."
            )
