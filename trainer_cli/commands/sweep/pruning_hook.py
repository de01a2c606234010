"""The hook that connects a trial's run to Optuna."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING

from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.monitoring import resolve_metric_name
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from optuna import Trial

REPORTS_PER_SEED = 10**7  # Each seed reports to Optuna under a separate range of step numbers.


@declare_capabilities(Capability.BUILT_IN)
class PruningHook(Hook):
    """Reports the monitored metric at each validation, and stops the run if the pruner rejects the trial."""

    priority = "LOWEST"
    observes_only = True
    runs_in_provisional_validation = True
    state_keys = ("reports",)

    def __init__(self, trial: Trial, monitor: str, seed_index: int) -> None:
        self.trial = trial
        self.monitor = monitor
        self.report_index = seed_index * REPORTS_PER_SEED
        self.final_value_key = f"final_value_{seed_index}"  # For the weights that `after_train` writes, if any.

    def check_run(self, runner: Runner) -> None:
        self.monitor = resolve_metric_name(runner, self.monitor)

    def after_val(self, runner: Runner) -> None:
        if runner.has_final_weights:
            self.trial.set_user_attr(self.final_value_key, runner.metrics.get(self.monitor, math.nan))
            return
        with warnings.catch_warnings(action="ignore"):  # A resumed trial reports some steps again.
            self.trial.report(runner.metrics.get(self.monitor, math.nan), self.report_index)
        if not runner.is_provisional:
            self.report_index += 1
        if runner.has_steps_left and self.trial.should_prune():
            self.trial.set_user_attr("pruned", True)
            runner.request_stop()

    def state_dict(self) -> dict[str, int]:
        return {"reports": self.report_index}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.report_index = state["reports"]
