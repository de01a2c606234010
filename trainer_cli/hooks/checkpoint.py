"""The hook that decides when checkpoints are saved."""

import math
import shutil
import time
from typing import Any

import torch

from trainer_cli.checkpoint.base_weights import find_frozen_base_names
from trainer_cli.checkpoint.remote.remote_run_directory import RemoteRunDirectory
from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.config.schema import Count, Direction, NonNegativeInt, Positive
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.tasks.base import has_manual_step
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.SKIPPED_WHEN_OVERFITTING, Capability.REQUIRES_RUN_DIRECTORY)
class CheckpointHook(MonitoringHook):
    """Save every N passes, steps or minutes, at the end, and when `monitor` improves. `keep_last` prunes passes.

    `monitor` defaults to the task's `default_monitor`, usually val/loss. For a task with a manual training step there
    is no default, and `best` is `last`.
    """

    priority = "VERY_LOW"
    observes_only = True
    runs_in_provisional_validation = True

    def __init__(
        self,
        every_passes: NonNegativeInt | None = 1,
        every_steps: NonNegativeInt | None = None,
        every_minutes: Positive | None = 10,
        keep_last: Count | None = None,
        monitor: str | None = None,
        mode: Direction | None = None,
    ) -> None:
        super().__init__(monitor or "", mode)
        self.every_passes = every_passes or 0
        self.every_steps = every_steps or 0
        self.interval_seconds = every_minutes * 60 if every_minutes else math.inf
        self.keep_last = keep_last

    def check_run(self, runner: Runner) -> None:
        # A manual step's loss, such as a GAN generator's, need not measure quality.
        if not self.monitor and not has_manual_step(runner.task):
            self.monitor = runner.task.default_monitor
        if self.monitor and (runner.val_dataloader or self.monitor != runner.task.default_monitor):
            super().check_run(runner)

    def before_train(self, runner: Runner) -> None:
        self._last_save_time = time.monotonic()
        if runner.saver:
            runner.saver.run_directory.keep_last = self.keep_last
            if runner.group.is_main:
                self._check_disk_space(runner, runner.saver.run_directory)
            runner.saver.preallocate_buffers(runner)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        elapsed_seconds = time.monotonic() - self._last_save_time
        if self.every_n_train_iters(runner, self.every_steps) or elapsed_seconds > self.interval_seconds:
            runner.request_checkpoint(persistent=False)

    def after_train_epoch(self, runner: Runner) -> None:
        super().after_train_epoch(runner)
        if self.every_n_epochs(runner, self.every_passes) or self.is_last_train_epoch(runner):
            runner.request_checkpoint()

    def update_best(self, runner: Runner) -> None:
        if runner.saver and runner.saver.best is None:  # The best checkpoint no longer exists, so its value is reset.
            self.best = None
        super().update_best(runner)

    def on_metric(self, runner: Runner, improved: bool) -> None:
        if improved:
            runner.request_checkpoint(persistent=False, best=True)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._last_save_time = time.monotonic()

    def _check_disk_space(self, runner: Runner, run_directory: RunDirectory) -> None:
        """Raise `InputError` if the checkpoints that the run would keep cannot fit on the disk."""
        remaining_epochs = math.ceil((runner.max_iters - runner.iter) / runner.length.steps_per_epoch)
        save_count = math.ceil(remaining_epochs / self.every_passes) if self.every_passes else min(1, remaining_epochs)
        keep_count = 1 if isinstance(run_directory, RemoteRunDirectory) else self.keep_last
        if keep_count:  # A checkpoint is written before an old one is pruned.
            existing_count = len(list(run_directory.path.glob("pass-*"))) if self.keep_last else 0
            save_count = min(save_count, max(1, keep_count + 1 - existing_count))
        checkpoint_bytes = _estimate_checkpoint_bytes(runner)
        free_bytes = shutil.disk_usage(run_directory.path).free
        if save_count * checkpoint_bytes <= free_bytes:
            return
        can_prune = keep_count != 1 and 2 * checkpoint_bytes <= free_bytes
        hint = "Set hooks.checkpoint.keep_last=1" if can_prune else "Choose another --save-dir"
        raise InputError(
            f"{save_count} checkpoints of {checkpoint_bytes / 1e9:.2g} GB will not fit in the "
            f"{free_bytes / 1e9:.2g} GB of free disk space in {run_directory.path}. {hint}, or free disk space."
        )


def _estimate_checkpoint_bytes(runner: Runner) -> int:
    """Return a lower bound: the size of the saved parameters and of the optimizers' known moments."""
    parameters = dict(runner.model.named_parameters())
    saved_names = parameters.keys() - find_frozen_base_names(runner.model, parameters)
    byte_count = sum(parameters[name].nbytes for name in saved_names)
    for wrapper in runner.step.optimizer_wrappers.values():
        for group in wrapper.optimizer.param_groups:
            default_count = 2 if isinstance(wrapper.optimizer, torch.optim.Adam) else int(bool(group.get("momentum")))
            moments = getattr(wrapper.optimizer, "moments", None)
            trainable_bytes = sum(parameter.nbytes for parameter in group["params"] if parameter.requires_grad)
            byte_count += trainable_bytes * (default_count if moments is None else len(moments))
    return byte_count
