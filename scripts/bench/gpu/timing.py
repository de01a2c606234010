"""The measurement that every contender shares."""

import json
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch

from trainer_cli import Hook, Runner

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # On a CPU only `--smoke` is practical.
_AVERAGED_LOSS_COUNT = 10


def read_clock() -> float:
    """Return the time at which the device has finished its queued work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def write_result(**values: float) -> None:
    """Write `values` and the peak GPU memory to the file that the benchmark's driver reads."""
    memory = {"allocated_gb": 0.0, "reserved_gb": 0.0}
    if DEVICE == "cuda":
        memory["allocated_gb"] = torch.cuda.max_memory_allocated() / 1e9
        memory["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    Path(os.environ["BENCH_RESULT"]).write_text(json.dumps(values | memory))


class StepTimer:
    """Measures the mean step of a run's second half, with any logging and checkpoints between its steps."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count
        self.completed_count = 0
        self.losses: list[Any] = []

    def record_step(self, loss: Any) -> None:
        self.completed_count += 1
        if self.completed_count == self.step_count // 2:
            self.start_time = read_clock()
        if self.completed_count > self.step_count - _AVERAGED_LOSS_COUNT:
            self.losses.append(loss.detach())
        if self.completed_count == self.step_count:
            seconds = (read_clock() - self.start_time) / (self.step_count - self.step_count // 2)
            write_result(ms=1000 * seconds, loss=statistics.mean(map(float, self.losses)))


class TimerHook(Hook):
    observes_only = True

    def __init__(self, step_count: int) -> None:
        self.timer = StepTimer(step_count)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.timer.record_step(outputs["loss"])
