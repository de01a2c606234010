"""Hooks that time a phase of a run. This module imports no peer, so using one adds nothing to a command's time."""

import math
import os
import statistics
import time
from typing import Any

import numpy as np

from scripts.bench.running import write_elapsed_seconds, write_result
from trainer_cli import Hook, Runner


class FirstStepTimer(Hook):
    observes_only = True

    def __init__(self) -> None:
        self.start_time = time.perf_counter()

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        write_elapsed_seconds(self.start_time)


class ExitAtFirstStep(Hook):
    observes_only = True

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        os._exit(0)


class LastEpochTimer(Hook):
    """Times the last epoch, including its checkpoint, and reports its loss."""

    observes_only = True
    main_process_only = True

    def before_train_epoch(self, runner: Runner) -> None:
        self.start_time = time.perf_counter()

    def after_train(self, runner: Runner) -> None:
        write_result(seconds=time.perf_counter() - self.start_time, loss=runner.metrics.get("train/loss", math.nan))


class EpochDriftTimer(Hook):
    """Reports the mean milliseconds of the first and of the last 500 epochs."""

    observes_only = True
    not_saved = ("start_times",)

    def __init__(self) -> None:
        self.start_times: list[float] = []

    def before_train_epoch(self, runner: Runner) -> None:
        self.start_times.append(time.perf_counter())

    def after_train(self, runner: Runner) -> None:
        milliseconds = 1000 * np.diff(self.start_times)
        write_result(first=statistics.mean(milliseconds[:500]), last=statistics.mean(milliseconds[-500:]))


class ValidationTimer(Hook):
    observes_only = True

    def before_val(self, runner: Runner) -> None:
        self.start_time = time.perf_counter()

    def after_val(self, runner: Runner) -> None:
        write_elapsed_seconds(self.start_time)
