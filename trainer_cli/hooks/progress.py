"""The hook that reports progress on the terminal."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from trainer_cli.config.schema import Positive
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.run_length import UNKNOWN_STEP_COUNT
from trainer_cli.engine.runner import Runner
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_metrics
from trainer_cli.utils.progress import create_progress_bar

if TYPE_CHECKING:
    import rich.progress

_REDRAW_SECONDS = 0.2


@declare_capabilities(Capability.BUILT_IN, Capability.SKIPPED_WHEN_OVERFITTING, Capability.REQUIRES_RUN_DIRECTORY)
class Progress(Hook):
    """Print a line for each pass, and show a progress bar. Without a terminal, print a line every `every_seconds`."""

    priority = "BELOW_NORMAL"
    observes_only = True
    main_process_only = True

    def __init__(self, every_seconds: Positive = 30) -> None:
        self.every_seconds = every_seconds
        self._bar: rich.progress.Progress | None = None

    def before_train(self, runner: Runner) -> None:
        if sys.stderr.isatty():
            self._bar = create_progress_bar()
            self._task_id = self._bar.add_task("", total=_get_total_steps(runner), completed=runner.iter)
            self._bar.start()
        self._interval_seconds = _REDRAW_SECONDS if self._bar else self.every_seconds
        self._start_time = time.monotonic()
        self._start_step = runner.iter
        self._next_update_time = self._start_time + self._interval_seconds

    def before_train_epoch(self, runner: Runner) -> None:
        self._epoch_start_time = time.monotonic()

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        now = time.monotonic()
        if now < self._next_update_time:
            return
        self._next_update_time = now + self._interval_seconds
        step = runner.iter + 1
        steps_per_second = (step - self._start_step) / (now - self._start_time)
        total_steps = _get_total_steps(runner)
        fields = [f"pass {runner.epoch}", f"step {step:,}/{total_steps:,}" if total_steps else f"step {step:,}"]
        metric_name = runner.task.default_monitor.removeprefix("val/")
        if (value := runner.metrics.get(f"train/{metric_name}")) is not None:
            fields.append(f"{metric_name} {value:.4g}")
        throughput = steps_per_second * runner.train_dataloader.batch_size
        fields.append(f"{throughput:,.0f} samples/s" if throughput >= 10 else f"{throughput:.2f} samples/s")
        if total_steps:
            fields.append(f"{timedelta(seconds=round(max(0, total_steps - step) / steps_per_second))} left")
        line = "  ".join(fields)
        if self._bar:
            self._bar.update(self._task_id, completed=step, total=total_steps, description=line, refresh=True)
        else:
            runner.logger.info(line)

    def after_train_epoch(self, runner: Runner) -> None:
        if not runner.val_dataloader:
            self._log_summary(runner, runner.epoch, {})

    def after_val(self, runner: Runner) -> None:
        if runner.status == "running" and not runner.has_final_weights:
            epoch = runner.epoch - 1 if runner.batch_idx == 0 else runner.epoch
            self._log_summary(runner, epoch, runner.evaluation_results["val"].metrics)

    def after_train(self, runner: Runner) -> None:
        if self._bar:
            self._bar.stop()

    after_run = after_train

    def _log_summary(self, runner: Runner, epoch: int, validation_metrics: dict[str, float]) -> None:
        loss_names = sorted(runner.plan.loss_names, key=lambda name: name != "loss")
        metrics = {name: runner.metrics[f"train/{name}"] for name in loss_names if f"train/{name}" in runner.metrics}
        metrics |= {f"val/{name}": value for name, value in validation_metrics.items()}
        now = time.monotonic()
        if not self._bar:
            self._next_update_time = max(self._next_update_time, now + self._interval_seconds)
        elapsed_seconds = now - self._epoch_start_time
        runner.logger.info(f"pass {epoch}  step {runner.iter:,}  {format_metrics(metrics)}  {elapsed_seconds:.1f} s")


def _get_total_steps(runner: Runner) -> int | None:
    return runner.max_iters if runner.max_iters < UNKNOWN_STEP_COUNT // 2 else None
