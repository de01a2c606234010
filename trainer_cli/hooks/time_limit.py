"""The hook that pauses a run before a deadline."""

import time
from typing import Any

from trainer_cli.config.schema import NonNegative
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.utils import system
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.SKIPPED_IN_TRIAL_RUNS, Capability.REQUIRES_RUN_DIRECTORY)
class TimeLimit(Hook):
    """Save and pause (exit code 75) before this much time has elapsed since the command started."""

    observes_only = True

    def __init__(self, hours: NonNegative = 0, minutes: NonNegative = 0, seconds: NonNegative = 0) -> None:
        limit_seconds = 3600 * hours + 60 * minutes + seconds
        if not limit_seconds:
            raise InputError(
                "the time limit is 0 (hours=0, minutes=0, seconds=0). Set one of them to a positive value."
            )
        self._deadline = (system.get_job_start_time() or time.monotonic()) + limit_seconds
        self._last_step_time: float | None = None
        self._max_step_interval = 0.0  # It includes any validation and save between two steps.

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        now = time.monotonic()
        self._max_step_interval = max(self._max_step_interval, now - (self._last_step_time or now))
        self._last_step_time = now
        if now + self._max_step_interval >= self._deadline:
            runner.request_stop(finished=False)
