"""The hook that records a trace with torch's profiler."""

from typing import Any

import torch

from trainer_cli.config.schema import Count, NonNegativeInt
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.SKIPPED_IN_TRIAL_RUNS, Capability.REQUIRES_RUN_DIRECTORY)
class Profiler(Hook):
    """Trace `steps` steps after the first `start_step` into the run directory's trace.json, for Perfetto or Chrome."""

    observes_only = True
    main_process_only = True

    def __init__(self, start_step: NonNegativeInt = 10, steps: Count = 5, record_shapes: bool = True) -> None:
        self.start_step = start_step
        self.steps = steps
        self.record_shapes = record_shapes
        self._profile: torch.profiler.profile | None = None

    def check_run(self, runner: Runner) -> None:
        if self.start_step >= runner.max_iters:
            raise InputError(f"start_step={self.start_step} must be less than the run's {runner.max_iters} steps.")

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if self._profile is None and 0 <= runner.iter - self.start_step < self.steps:
            self._profile = torch.profiler.profile(record_shapes=self.record_shapes)
            self._profile.start()

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if runner.iter + 1 == self.start_step + self.steps:
            self._write_trace(runner)

    def after_run(self, runner: Runner) -> None:
        self._write_trace(runner)

    def _write_trace(self, runner: Runner) -> None:
        profile = self._profile
        self._profile = None
        if profile:
            profile.stop()
            trace_path = runner.work_dir / "trace.json"
            profile.export_chrome_trace(str(trace_path))
            runner.logger.info(f"Wrote {trace_path}.")
