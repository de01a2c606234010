"""Checks of user programs on a CPU. Each raises an error on a difference, and returns the paths that the run used."""

import itertools
import os
import random
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import plain_loops
import torch
from comparisons import assert_matches_plain_loop, compute_distance, isolate_program
from execution_helpers import get_speedup
from helpers import wait_until
from programs import Program

from trainer_cli import Hook, TrainerConfigHelper, build_runner
from trainer_cli.execution.cpu import cpu_contention

_EXECUTION = "trainer_cli.execution"
_CHECKPOINTING = {"train.activation_checkpointing": True}


class Observer(Hook):
    """Records a run's code paths, RNG state and validation loss, and stops it after `stop_step`."""

    observes_only = True

    def __init__(self, stop_step=None):
        self.stop_step = stop_step
        self.used_paths = set()

    def before_train(self, runner):
        self.rng_state = torch.get_rng_state()

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.used_paths |= runner.plan.speedups.keys()
        if runner.plan.checkpoints_activations:
            self.used_paths.add("activation_checkpointing")
        compiler = getattr(get_speedup(runner, "compile"), "compiler", None)
        if runner.iter and "compile" in runner.plan.speedups and getattr(compiler, "compiled_call_count", 0):
            self.used_paths.add("compiled_modules")
        self.validation_loss = 0.0
        if runner.iter + 1 == self.stop_step:
            runner.request_stop(finished=False)

    def after_val(self, runner):
        self.validation_loss = runner.metrics["val/loss"]


class ContentionSimulator(Hook):
    """Reports contention before random steps, and waits until the monitor has reacted."""

    observes_only = True

    def __init__(self, seed):
        self.contended_step_count = 0
        self._rng = random.Random(f"contention {seed}")
        self._is_contended = False
        self._delays = itertools.count()

    def read_delays(self):
        return {"thread": next(self._delays)} if self._is_contended else {}

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if "share_cores" in runner.plan.speedups:
            self._is_contended = self._rng.random() < 0.5
            self.contended_step_count += self._is_contended
            wait_until(lambda: _has_idle_team() == self._is_contended, 30)


def _has_idle_team():
    return any(thread.name == cpu_contention.IDLE_TEAM_THREAD_NAME for thread in threading.enumerate())


def _build_config(program):
    seed_option = {"seed": program.seed}
    source = {"type": "arrays", "path": "data.npz"}
    custom_task = {"type": "program_components.CustomTask", **seed_option}
    return {
        "train": {
            "allow": ["unsaved_forward_hooks"],  # A program may register one, and no model is loaded.
            "num_passes": plain_loops.EPOCH_COUNT,
            "seed": program.seed,
            "device": "cpu",
            "compile": program.compiles_step,
            "threads": 1,
        },
        "model": {"type": "program_components.Net", **seed_option},
        "task": "classification" if program.task == "built_in" else custom_task,
        "optimizer": plain_loops.build_optimizer_config(program),
        "data": {"train": source, "val": source, "batch_size": plain_loops.BATCH_SIZE, "shuffle": False},
        "hooks": {
            "progress": None,
            "checkpoint": {"every_passes": None, "monitor": "train/loss"},
            "mutate": {"type": "program_components.MutatingHook", **seed_option} if program.hook_features else None,
        },
    }


def _run_trainer(program, overrides, hooks, save_dir, stop_step=None, max_steps=None):
    overrides = overrides | {"train.max_steps": max_steps}
    config = TrainerConfigHelper.from_flags(_build_config(program), save_dir, overrides=overrides).config
    observer = Observer(stop_step)
    runner = build_runner(config, hooks={"observer": observer, **hooks})
    runner.train()
    return plain_loops.collect_results(runner.model, runner.task, observer.validation_loss), observer


def _patch_for_small_models(program, is_compiled):
    """Lower the speed-ups' size thresholds, and run traced graphs without the slow C++ compiler."""
    is_overhead_bound = program.compiles_step and program.seed % 2
    replacements = {
        "trainer_cli.builders.planning._OVERHEAD_BOUND_MULTIPLY_COUNT": 10**9 if is_overhead_bound else 0,
        f"{_EXECUTION}.cpu.onednn_linear.MIN_MULTIPLY_COUNT": 0,
        f"{_EXECUTION}.cpu.onednn_linear.is_onednn_faster": torch.backends.mkldnn.is_available,
    }
    if is_compiled:
        for scope in ("step", "modules"):
            replacements[f"{_EXECUTION}.compile.{scope}.compile_graph"] = lambda graph, *_, **__: graph.forward
    stack = ExitStack()
    for target, replacement in replacements.items():
        stack.enter_context(mock.patch(target, replacement))
    return stack


def check_program(seed, overrides=None, hooks=None):
    """Compare a run with the plain loop, and with a run that stops and resumes."""
    program = Program.from_seed(seed)
    overrides = overrides or {}
    run_trainer = partial(_run_trainer, program, overrides, hooks or {})
    with isolate_program(), _patch_for_small_models(program, overrides.get("train.compile", program.compiles_step)):
        np.savez("data.npz", **plain_loops.generate_samples())
        results, observer = run_trainer("uninterrupted")
        run_plain_loop = partial(plain_loops.train_user_program, program, observer.rng_state)
        assert_matches_plain_loop(results, run_plain_loop, program)
        for index, stop_step in enumerate(program.stop_steps):
            if (seed + index) % 2:
                run_trainer("resumed", max_steps=stop_step)
            else:
                run_trainer("resumed", stop_step=stop_step)
        resumed_results, _ = run_trainer("resumed")
        assert compute_distance(resumed_results, results) == 0, f"The resumed run's weights differ: {program}"
        has_same_metrics = Path("resumed/metrics.jsonl").read_text() == Path("uninterrupted/metrics.jsonl").read_text()
        assert has_same_metrics, f"The resumed run's metrics differ: {program}"
    return observer.used_paths


def has_blocks(seed):
    """Return whether activation checkpointing applies to the program."""
    return Program.from_seed(seed).has_nested_blocks


def check_checkpointing(seed):
    return check_program(seed, _CHECKPOINTING)


def check_module_compile(seed):
    """Activation checkpointing and `micro_batch_size=auto` each select the compile scope `modules` on a CPU."""
    is_checkpointed = has_blocks(seed) and random.Random(f"module_compile {seed}").random() < 0.5
    overrides = _CHECKPOINTING if is_checkpointed else {"train.micro_batch_size": "auto"}
    return check_program(seed, overrides | {"train.compile": True, "train.speedups": {"feature_cache": False}})


def check_contention(seed):
    """Run on two threads, with contention at different steps in the resumed and the uninterrupted run."""
    simulator = ContentionSimulator(seed)
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(cpu_contention, "_POLL_INTERVAL_SECONDS", 0.002),
        mock.patch.object(cpu_contention, "_read_run_queue_delays", simulator.read_delays),
    ):
        for variable in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
            os.environ.pop(variable, None)
        used_paths = check_program(seed, {"train.threads": 2}, {"contention": simulator})
    return used_paths | {"idle_team"} if simulator.contended_step_count else used_paths
