"""`trainer time`: the duration of each phase of a training step."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_cli.builders.dry_run import copy_and_prepare_batch
from trainer_cli.builders.runner import build_unsaved_runner
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.engine.runner import Runner
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.execution.trial_step import limit_rows
from trainer_cli.tasks.base import overrides_method
from trainer_cli.utils.terminal_format import format_table

_WARMUP_STEPS = 5
_HINTS = {
    "data": "Try more data.workers, ops on full batches, or a source that is cached or in memory.",
    "prepare": "That is the task's `prepare_batch`, which generates text or runs other models.",
    "forward": "Try train.precision=auto, or train.compile=true for a small model.",
    "backward": "Try train.precision=auto, train.freeze, or train.compile=true for a small model.",
    "update": "Try a larger data.batch_size, or a built-in optimizer.",
    "step": "Try train.precision=auto, or the profiler hook for a breakdown.",
}


def time_steps(config: TrainerConfig, key: bytes | None, step_count: int) -> None:
    """Print the mean duration of each phase over `step_count` steps, the throughput and the bottleneck."""
    runner = build_unsaved_runner(config, key)
    loader = runner.train_dataloader
    milliseconds = _measure_phases(runner, step_count)
    step_milliseconds = milliseconds["step"] + milliseconds["data"]
    if "forward" in milliseconds:
        del milliseconds["step"]
    total_milliseconds = sum(milliseconds.values())
    rows = [[phase, duration, f"{duration / total_milliseconds:4.0%}"] for phase, duration in milliseconds.items()]
    print(format_table([["phase", "ms", "fraction"], *rows]))
    throughput = 1000 * min(loader.batch_size, loader.sample_count or loader.batch_size) / step_milliseconds
    print(
        f"\nA full step takes {step_milliseconds:.3f} ms: {throughput:,.0f} samples/s ({runner.plan.format_summary()})."
    )
    bottleneck = max(milliseconds, key=milliseconds.__getitem__)
    print(f"The bottleneck is {bottleneck}. {_HINTS[bottleneck]}")


def _measure_phases(runner: Runner, step_count: int) -> dict[str, float]:
    """Return the mean milliseconds of `data` and `step`, and of a standard step's phases."""
    step = runner.step
    loader = runner.train_dataloader
    seconds_by_phase: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def time_phase(phase: str, multiplier: int = 1) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        if runner.plan.device == "cuda":
            torch.cuda.synchronize()
        seconds_by_phase[phase].append((time.perf_counter() - start_time) * multiplier)

    batches = itertools.chain.from_iterable(map(loader.read_epoch, itertools.count()))
    micro_batch_size = getattr(step, "micro_batch_size", None)
    micro_batch_count = math.ceil(loader.batch_size / (micro_batch_size or loader.batch_size))
    uses_closure = any(wrapper.takes_closure for wrapper in step.optimizer_wrappers.values())
    with runner.apply_execution_plan() as run_step:
        runner.forward_pass.train()
        for _ in range(_WARMUP_STEPS + step_count):
            with time_phase("data"):
                batch, batch_size, _ = next(batches)
            if type(step) is StandardStep and not uses_closure:
                step.zero_gradients()
                prepared_batch = batch
                if overrides_method(runner.task, "prepare_batch"):
                    with time_phase("prepare"):
                        prepared_batch = copy_and_prepare_batch(runner.forward_pass, batch)
                micro_batch = limit_rows(prepared_batch, micro_batch_size)
                with time_phase("forward", micro_batch_count):
                    loss, _, _ = runner.forward_pass.compute_losses(micro_batch, needs_outputs=False)
                with time_phase("backward", micro_batch_count):
                    loss.backward()
                with time_phase("update"):
                    for name in step.optimizer_wrappers:
                        step.update(name, loss.detach())
            with time_phase("step"):
                run_step(batch, batch_size)
    return {phase: 1000 * statistics.mean(durations[_WARMUP_STEPS:]) for phase, durations in seconds_by_phase.items()}
