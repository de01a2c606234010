"""Disabling OpenMP's spin-waiting while other programs compete for the cores.

Under contention, spinning threads consume the time slices that the awaited thread needs. The wait policy cannot be
changed once torch is loaded. However, GNU OpenMP stops spinning while it manages more threads than there are cores,
so an idle thread team serves as the switch.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer_cli.execution.speedup import Speedup

IDLE_TEAM_THREAD_NAME = "idle OpenMP team"
_POLL_INTERVAL_SECONDS = 0.1
# Thresholds on the fraction of time that a runnable thread has waited for a core.
_CONTENDED_FRACTION = 0.2
_UNCONTENDED_FRACTION = 0.05
_UNCONTENDED_POLL_COUNT = 10  # Spinning resumes after this many consecutive polls without contention.


class CpuContentionMonitor(Speedup):
    """Disable OpenMP spin-waiting under CPU contention. Results do not change, so it may depend on timing."""

    changes_process = True

    def why_not(self) -> str | None:
        if self.plan.device != "cpu" or self.plan.thread_count == 1:
            return "the step does not run on several CPU threads"
        return _find_unsupported_reason()

    @contextmanager
    def around_run(self) -> Iterator[None]:
        with monitor_cpu_contention():
            yield


@contextmanager
def monitor_cpu_contention() -> Iterator[None]:
    """Disable spin-waiting whenever the cores are contended, until the block ends, if that is supported."""
    stop_event = threading.Event()
    if not _find_unsupported_reason():
        arguments = [_load_openmp(), stop_event]
        threading.Thread(target=_monitor_contention, args=arguments, name="CPU contention", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _find_unsupported_reason() -> str | None:
    for variable in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        if variable in os.environ:
            return f"{variable}={os.environ[variable]} is set"
    return None if _load_openmp() else "it requires Linux and GNU OpenMP"


def _load_openmp() -> ctypes.CDLL | None:
    """Return torch's copy of GNU OpenMP, or None if it or the scheduler's statistics are unavailable."""
    with suppress(OSError):
        Path("/proc/self/schedstat").read_text()
        for line in Path("/proc/self/maps").read_text().splitlines():
            path = line.split()[-1]
            if "libgomp" in path and "torch" in path:
                return ctypes.CDLL(path)
    return None


def _monitor_contention(openmp: ctypes.CDLL, stop_event: threading.Event) -> None:
    release_event = threading.Event()  # Unset while an idle team exists.
    release_event.set()
    uncontended_poll_count = _UNCONTENDED_POLL_COUNT
    previous_time = time.monotonic()
    previous_delays = _read_run_queue_delays()
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        current_time = time.monotonic()
        delays = _read_run_queue_delays()
        increases = [delay - previous_delays.get(thread_id, delay) for thread_id, delay in delays.items()]
        waiting_fraction = max(increases, default=0) / (current_time - previous_time)
        previous_time = current_time
        previous_delays = delays
        uncontended_poll_count = uncontended_poll_count + 1 if waiting_fraction < _UNCONTENDED_FRACTION else 0
        if waiting_fraction > _CONTENDED_FRACTION and release_event.is_set():
            release_event = threading.Event()
            arguments = [openmp, release_event]
            threading.Thread(
                target=_run_idle_openmp_team, args=arguments, name=IDLE_TEAM_THREAD_NAME, daemon=True
            ).start()
        elif uncontended_poll_count >= _UNCONTENDED_POLL_COUNT:
            release_event.set()
    release_event.set()


def _read_run_queue_delays() -> dict[str, float]:
    """Return, by thread id, the total seconds that each thread has been runnable without a core."""
    delays = {}
    for thread_directory in Path("/proc/self/task").iterdir():
        with suppress(OSError, IndexError):  # The thread may have exited.
            delays[thread_directory.name] = int((thread_directory / "schedstat").read_text().split()[1]) / 1e9
    return delays


def _run_idle_openmp_team(openmp: ctypes.CDLL, release_event: threading.Event) -> None:
    """Keep an idle OpenMP team alive until `release_event` is set. A team ends with the thread that started it."""
    openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, (os.cpu_count() or 1) + 1, 0)
    release_event.wait()
