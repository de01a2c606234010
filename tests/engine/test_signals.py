"""Graceful stop signals and SIGKILL, sent to real processes."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from forked_processes import ForkedProcess
from helpers import REPOSITORY_ROOT, assert_same_run, list_checkpoint_names, wait_until

WORKER_SETTINGS = [
    "data.train={type: user_code.RandomData, count: 50}",
    "data.ops=[]",
    "model={type: mlp, dropout: 0.3}",
    "data.workers=2",
]


def start_training_process(*overrides):
    return ForkedProcess(["trainer_cli", "train", *WORKER_SETTINGS, *overrides])


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_signal_to_process_group_saves_at_that_step_and_resumes_exactly(cli, stochastic_cnn_config, signal_name):
    hook = f"hooks.signal={{type: user_code.SignalAt, step: 5, name: {signal_name}, signal_group: true}}"
    assert start_training_process(hook).wait(90) == 128 + getattr(signal, signal_name)
    assert list_checkpoint_names() == ["pass-00000", "step-000000005"]
    assert f"Received {signal_name}" in Path("run/train.log").read_text()
    cli("train", *WORKER_SETTINGS)
    cli("train", *WORKER_SETTINGS, "data.workers=0", "--save-dir=uninterrupted")
    assert_same_run("run", "uninterrupted")


@pytest.mark.parametrize(
    ("signal_numbers", "exit_code"), [([signal.SIGINT, signal.SIGINT], 130), ([signal.SIGKILL], -signal.SIGKILL)]
)
def test_immediate_exit_leaves_no_worker_and_no_lock(cli, stochastic_cnn_config, signal_numbers, exit_code):
    process = start_training_process("hooks.hang={type: user_code.HangAt, step: 5}")
    wait_until(Path("hanging").exists)
    workers = psutil.Process(process.pid).children()
    for signal_number in signal_numbers:
        time.sleep(0.3)
        process.send_signal(signal_number)
    assert process.wait(10) == exit_code
    assert len(workers) == 2
    wait_until(lambda: all(map(has_exited, workers)), 10)
    assert "at step 4" in cli("train", *WORKER_SETTINGS).err


@pytest.mark.slow
def test_run_killed_six_times_matches_uninterrupted_run():
    command = [sys.executable, REPOSITORY_ROOT / "scripts/soak.py", "--kills", "6"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "identical" in result.stdout
    assert "resumed from 1 different steps" not in result.stdout
