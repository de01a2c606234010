"""OpenMP spin-waiting is disabled under CPU contention."""

import itertools
import os
import subprocess
import sys
import threading

import pytest
from helpers import assert_same_run, run_training, wait_until

from trainer_cli import Hook
from trainer_cli.execution.cpu import cpu_contention

pytestmark = pytest.mark.skipif(not cpu_contention._load_openmp(), reason="needs Linux and GNU OpenMP")
SETTINGS = ["train.threads=2", "model={type: cnn, channels: [8]}"]
# A thread that spins between parallel regions never blocks, and one that waits passively blocks once for each.
COUNT_BLOCKING_WAITS = """
import resource, threading, time, torch
from trainer_cli.execution.cpu import cpu_contention

def count_blocking_waits():
    values = torch.ones(100_000)
    previous_count = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        values.mul_(1)
        deadline = time.perf_counter() + 0.0005
        while time.perf_counter() < deadline:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - previous_count

torch.set_num_threads(2)
print(count_blocking_waits())
release_event = threading.Event()
arguments = [cpu_contention._load_openmp(), release_event]
threading.Thread(target=cpu_contention._run_idle_openmp_team, args=arguments).start()
time.sleep(0.3)
print(count_blocking_waits())
release_event.set()
"""


@pytest.fixture(autouse=True)
def default_wait_policy(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)


def has_idle_team():
    return any(thread.name == cpu_contention.IDLE_TEAM_THREAD_NAME for thread in threading.enumerate())


class AlternateContention(Hook):
    """Reports contention in odd epochs, and records whether an idle team exists once the monitor has reacted."""

    observes_only = True

    def __init__(self):
        self.is_contended = False
        self.observations = []
        self.delays = itertools.count()

    def read_delays(self):
        return {"thread": next(self.delays)} if self.is_contended else {}

    def before_train_epoch(self, runner):
        self.is_contended = runner.epoch % 2 == 1
        wait_until(lambda: has_idle_team() == self.is_contended, 10)
        self.observations.append(has_idle_team())


def test_idle_team_runs_only_under_contention_and_preserves_weights(image_array_config, monkeypatch):
    hook = AlternateContention()
    monkeypatch.setattr(cpu_contention, "_POLL_INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(cpu_contention, "_read_run_queue_delays", hook.read_delays)
    run_training(*SETTINGS, "train.num_passes=3", hooks={"contention": hook})
    assert hook.observations == [False, True, False]
    run_training(*SETTINGS, "train.num_passes=3", "train.speedups={share_cores: false}", save_dir="unmonitored")
    assert_same_run("run", "unmonitored")


def test_predict_command_monitors_contention(cli, image_array_config, monkeypatch):
    run_training(*SETTINGS, "train.num_steps=1")
    stop_events = []
    monkeypatch.setattr(cpu_contention, "_monitor_contention", lambda _, stop_event: stop_events.append(stop_event))
    cli("predict", "--split", "train", "--output", "predictions.csv")
    wait_until(lambda: stop_events, 10)
    assert [stop_event.is_set() for stop_event in stop_events] == [True]


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2 if sys.platform == "linux" else True, reason="needs two cores")
def test_idle_team_disables_spin_wait():
    output = subprocess.run([sys.executable, "-c", COUNT_BLOCKING_WAITS], capture_output=True, text=True, check=True)
    count_without_team, count_with_team = map(int, output.stdout.split())
    assert count_with_team > count_without_team + 30
