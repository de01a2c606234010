"""The hook that finishes a run when a metric stops improving."""

from trainer_cli.config.schema import Direction, NonNegative, NonNegativeInt
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_DEGRADATION_EVALUATION_COUNT = 3


@declare_capabilities(Capability.BUILT_IN, Capability.SKIPPED_WHEN_OVERFITTING)
class EarlyStopping(MonitoringHook):
    """Finish the run after `patience` consecutive evaluations that do not improve `monitor` by over `min_delta`.

    With `max_degradation`, three are enough if the latest value is worse than the best by over that fraction of it.
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        patience: NonNegativeInt = 3,
        min_delta: NonNegative = 0.0,
        mode: Direction | None = None,
        max_degradation: NonNegative | None = None,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = patience
        self.max_degradation = max_degradation

    def on_metric(self, runner: Runner, improved: bool) -> None:
        if improved:
            return
        if self.stale_count >= self.patience:
            setting = f"patience={self.patience}"
        elif self._has_degraded(runner):
            setting = f"max_degradation={self.max_degradation}"
        else:
            return
        runner.logger.info(
            f"Stopping early: {self.monitor} has not improved in the last {self.stale_count} evaluations ({setting})."
        )
        runner.request_stop()

    def _has_degraded(self, runner: Runner) -> bool:
        if self.max_degradation is None or self.best is None:
            return False
        difference = abs(runner.metrics.get(self.monitor, self.best) - self.best)
        is_degraded = difference > max(self.min_delta, self.max_degradation * abs(self.best))
        return is_degraded and self.stale_count >= _DEGRADATION_EVALUATION_COUNT
