"""Starting real processes from a fork server that has already imported torch, which takes seconds in a new interpreter.

A test of the program's start-up, or of what differs between interpreters, uses `helpers.run_cli_subprocess` instead.
"""

import atexit
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

# Python and OpenMP read these only at start-up. Without PYTHONHASHSEED, `trainer` re-executes itself.
_STARTUP_ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
# These processes compile so few kernels that probing the instruction set and precompiling a header would not amortize.
_STARTUP_ENVIRONMENT |= {"TORCHINDUCTOR_VEC_ISA_OK": "1", "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}


class ForkedProcess:
    """Runs `python -m MODULE ARGUMENT...` in its own session, with the interface of `subprocess.Popen`."""

    def __init__(self, module_arguments, environment=None, stdout_path=None, stderr_path=None, method="forkserver"):
        if method == "forkserver":
            _start_fork_server()
        environment = dict(environment or os.environ) | _STARTUP_ENVIRONMENT
        arguments = (list(map(str, module_arguments)), environment, stdout_path, stderr_path)
        self._process = multiprocessing.get_context(method).Process(target=_run_module, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run_cli_forked(*arguments, code=0):
    """Run `trainer` in a forked process, assert that it exits with `code`, and return its captured output."""
    with tempfile.TemporaryDirectory() as directory:
        output_paths = [Path(directory, "stdout"), Path(directory, "stderr")]
        process = ForkedProcess(["trainer_cli", *arguments], None, *output_paths)
        try:
            exit_code = process.wait(240)
        finally:
            process.kill()
        result = subprocess.CompletedProcess(arguments, exit_code, *(path.read_text() for path in output_paths))
    assert exit_code == code, result.stderr
    return result


def _start_fork_server():
    multiprocessing.set_forkserver_preload(["fork_server_preload"])
    tests_directory = Path(__file__).parent
    search_path = {"PYTHONPATH": f"{tests_directory}{os.pathsep}{tests_directory.parent}"}
    with mock.patch.dict(os.environ, _STARTUP_ENVIRONMENT | search_path):
        multiprocessing.forkserver.ensure_running()


def _fork_launcher_worker(handler, command, environment):
    return ForkedProcess(command[command.index("-m") + 1 :], environment, method="fork")


def _run_module(module_arguments, environment, stdout_path, stderr_path):
    os.setsid()
    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # A launcher has installed handlers.
        signal.signal(signal_number, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, stdout_path), (2, stderr_path)):
        if path:
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.fsync = lambda descriptor: None  # As in conftest.py.
    multiprocessing.set_start_method("fork", force=True)
    SubprocessHandler._popen = _fork_launcher_worker  # `--nproc` and torchrun start their workers through it.
    sys.path.insert(0, str(Path.cwd()))
    sys.argv = module_arguments
    try:
        runpy.run_module(module_arguments[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing exits without them.
