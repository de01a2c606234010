"""Inspecting the speed-ups of a finished run."""

from contextlib import contextmanager
from unittest import mock

import replayed_code
from helpers import assert_same_run, run_training

from trainer_cli.execution.cuda_graph import cache


def get_speedup(runner, name):
    return next((speedup for speedup in runner.speedups if speedup.name == name), None)


@contextmanager
def prevent_capture():
    with mock.patch.object(cache, "_WARMUP_CALL_COUNT", 10**9):
        yield


def assert_replays_match_eager(*settings, resume_step=None):
    """Train with and without captures, assert bit-identical results, and return the graphed run's cache.

    With `resume_step`, a run that is stopped and resumed at that step must be identical too.
    """
    with prevent_capture(), mock.patch.dict(replayed_code.GLOBAL_STATE):
        run_training(*settings, save_dir="eager")
    with mock.patch.dict(replayed_code.GLOBAL_STATE):
        runner = run_training(*settings)
    assert_same_run("run", "eager")
    if resume_step:
        for max_steps in (resume_step, "null"):
            run_training(*settings, f"train.max_steps={max_steps}", save_dir="resumed")
        assert_same_run("resumed", "run")
    speedup = get_speedup(runner, "cuda_graph")
    return speedup and speedup.cache
