"""Running the same command in several local processes, through torch's elastic process launcher."""

import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import FrameType

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, ProcessFailure, start_processes

from trainer_cli.utils.system import LAUNCH_DIRECTORY_VARIABLE, STOP_SIGNALS, count_usable_cores


def launch_processes(process_count: int, arguments: list[str]) -> int:
    """Run `trainer` with `arguments` on `process_count` local ranks, forwarding signals to them.

    Return 0, or the exit code of the rank that failed first after printing its error.
    """
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="trainer-") as launch_directory:
        environment = _build_environment(process_count, launch_directory)
        forwarded_signals = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
        previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in forwarded_signals}
        processes = start_processes(
            "trainer",
            sys.executable,
            args=dict.fromkeys(range(process_count), ("-m", "trainer_cli", *arguments)),
            envs={rank: environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(process_count)},
            logs_specs=DefaultLogsSpecs(log_dir=launch_directory),
        )

        def forward_signal(signal_number: int, frame: FrameType | None) -> None:
            for process_id in processes.pids().values():
                with suppress(ProcessLookupError):
                    os.kill(process_id, signal_number)

        try:
            for signal_number in forwarded_signals:
                signal.signal(signal_number, forward_signal)
            result = processes.wait(period=0.05)
        finally:
            processes.close(signal.SIGKILL)
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
        return _report_first_failure(result.failures if result else {}, Path(launch_directory))


def _build_environment(process_count: int, launch_directory: str) -> dict[str, str]:
    """Return the environment variables that all ranks share.

    The ranks rendezvous through a file and connect over loopback, since torch's TCP store listens on every interface.
    """
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        LAUNCH_DIRECTORY_VARIABLE: launch_directory,
        "WORLD_SIZE": str(process_count),
        "LOCAL_WORLD_SIZE": str(process_count),
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, count_usable_cores() // process_count))),
    }


def _report_first_failure(failures: dict[int, ProcessFailure], launch_directory: Path) -> int:
    """Print the root cause and return its exit code. The other ranks fail later, on the broken connection."""
    for rank, failure in failures.items():
        if failure.exitcode < 0 and -failure.exitcode not in STOP_SIGNALS:
            print(
                f"Error: rank {rank} was killed by {signal.Signals(-failure.exitcode).name}. "
                "Run the same command to resume from the last checkpoint.",
                file=sys.stderr,
            )
            return 1
    first_report = min(launch_directory.glob("error-*"), default=None)
    if first_report:
        reported_code, _, message = first_report.read_text(encoding="utf-8").partition("\n")
        print(message, file=sys.stderr)
        return int(reported_code)
    exit_code = max((failure.exitcode for failure in failures.values()), default=0)
    return exit_code if exit_code >= 0 else 128 - exit_code
