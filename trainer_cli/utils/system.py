"""Operating-system services for a run's processes: signals, CPU affinity, start times and stderr."""

import ctypes
import os
import select
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_cli.utils.urls import replace_local_paths_with_urls

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))
# This environment variable names the directory for the rendezvous and the error files of the --nproc processes.
LAUNCH_DIRECTORY_VARIABLE = "TRAINER_LAUNCH_FOLDER"
command_start_time: float | None = None  # On the monotonic clock. It is None under the Python API.
_PR_SET_PDEATHSIG = 1
_START_TIME_FIELD_INDEX = 19  # In /proc/PID/stat, counted from the field after the command name.


def is_under_torchrun() -> bool:
    """Return whether torchrun started this process."""
    return "TORCHELASTIC_RESTART_COUNT" in os.environ


def get_job_start_time() -> float | None:
    """Return the job's start on the monotonic clock. Under torchrun, which restarts workers, it is torchrun's start."""
    if command_start_time is None or not is_under_torchrun() or sys.platform != "linux":
        return command_start_time
    stat_fields = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()
    seconds_after_boot = int(stat_fields[_START_TIME_FIELD_INDEX]) / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - seconds_after_boot)


@contextmanager
def open_sqlite_url(path: Path) -> Iterator[str]:
    """Yield a URL of the database at `path`.

    It goes through a temporary symlink, because libraries differ in how they parse `?` and `%` in a directory name.
    """
    with tempfile.TemporaryDirectory(prefix="trainer-") as directory:
        Path(directory, "run").symlink_to(path.parent.absolute())
        yield f"sqlite:///{directory}/run/{path.name}"


def set_parent_death_signal() -> None:
    """On Linux, make the kernel send SIGKILL to this process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def count_usable_cores() -> int:
    """Return the machine's core count divided by `LOCAL_WORLD_SIZE`, limited by this process's CPU affinity."""
    cores_per_process = max(1, (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return min(cores_per_process, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores_per_process


def set_rank_cpu_affinity(rank: int, process_count: int) -> None:
    """Pin this process to dedicated cores, so that its network threads never preempt another rank."""
    if sys.platform != "linux":
        return
    cores = sorted(os.sched_getaffinity(0))
    cores_per_process = len(cores) // process_count
    if cores_per_process:
        os.sched_setaffinity(0, cores[rank * cores_per_process : (rank + 1) * cores_per_process])


def write_to_terminal(text: str) -> None:
    """Write a line to stderr. A closed pipe, as in `trainer train 2>&1 | head`, does not stop the run."""
    try:
        print(replace_local_paths_with_urls(text), file=sys.stderr, flush=True)
    except BrokenPipeError:
        redirect_closed_pipes()


def redirect_closed_pipes() -> None:
    """Redirect stdout and stderr to the null device if their readers have exited."""
    for descriptor in (1, 2):
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT)
        if any(events & select.POLLERR for _, events in poll.poll(0)):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
