"""The entry point, which turns exceptions into messages and exit codes."""

import atexit
import gc
import io
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import FrameType

from trainer_cli.cli.app import build_app
from trainer_cli.cli.flags import validate_arguments
from trainer_cli.errors import InputError, TrainerError
from trainer_cli.utils import system
from trainer_cli.utils.system import LAUNCH_DIRECTORY_VARIABLE, set_parent_death_signal
from trainer_cli.utils.urls import replace_local_paths_with_urls
from trainer_cli.utils.user_code import is_user_file

_PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)
_MMENGINE_REPLACEMENTS = {
    "cfg": "runner.config",
    "message_hub": "runner.log(values) and runner.metrics",
    "optim_wrapper": "runner.optimizer",
    "rank": "runner.group.rank",
    "world_size": "runner.group.size",
}


def main() -> None:
    """Set up the process, run the command in `sys.argv`, and exit with its code."""
    if sys.platform == "win32":
        sys.exit("Error: trainer needs Linux or macOS. On Windows, run it in WSL.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may have characters outside the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    system.command_start_time = time.monotonic()
    signal.signal(signal.SIGINT, _handle_interrupt)
    if LAUNCH_DIRECTORY_VARIABLE in os.environ:
        set_parent_death_signal()
    # Importing torch creates a million long-lived objects. Scanning them takes a tenth of the start-up time.
    gc.set_threshold(50_000)
    exit_code = 1
    if "RANK" in os.environ:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Each process would repeat torch's warnings.
        # Registered first, so it runs last. gloo's threads can abort the interpreter during its shutdown.
        atexit.register(lambda: _exit_immediately(exit_code))
    exit_code = run_cli()
    system.redirect_closed_pipes()
    sys.exit(exit_code)


def _handle_interrupt(signal_number: int, current_frame: FrameType | None) -> None:
    # During an import, a library may catch the exception, or remain partly initialized.
    if any("importlib" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(current_frame)):
        os._exit(128 + signal_number)
    raise KeyboardInterrupt


def _exit_immediately(exit_code: int) -> None:
    gc.collect()  # This closes files that user code left open.
    sys.stdout.flush()
    os._exit(exit_code)


def run_cli() -> int:
    """Run the command in `sys.argv`, report any error, and return the exit code."""
    try:
        validate_arguments(sys.argv[1:])
        build_app(*sys.argv[1:2])(prog_name="trainer")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    except BrokenPipeError:  # The consumer of stdout has closed it, as `head` does.
        system.redirect_closed_pipes()
    except Exception as error:
        if os.environ.get("TRAINER_DEBUG"):
            raise
        exit_code, message = _describe_error(error)
        _report_error(exit_code, message)
        return exit_code
    return 0


def _describe_error(error: Exception) -> tuple[int, str]:
    """Return the exit code and the message. A traceback is reduced to the frames of user code, if it has any."""
    if isinstance(error, TrainerError):
        return error.exit_code, f"Error: {error}"
    summary = traceback.TracebackException.from_exception(error)
    frames = summary.stack
    user_indices = [index for index, frame in enumerate(frames) if index and is_user_file(frame.filename)]
    if user_indices:
        frames[:] = [frame for frame in frames[user_indices[0] :] if not frame.filename.startswith(_PACKAGE_DIRECTORY)]
    elif isinstance(error, OSError) and error.strerror:
        is_invalid_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        exit_code = InputError.exit_code if is_invalid_path else 1
        location = f"{error.filename}: " if error.filename else ""
        return exit_code, f"Error: {location}{error.strerror}."
    elif isinstance(error, SyntaxError):
        frames.clear()
    return 1, "".join([*summary.format(), _get_porting_hint(error)]).rstrip()


def _get_porting_hint(error: Exception) -> str:
    is_runner_attribute = isinstance(error, AttributeError) and type(error.obj).__name__ == "Runner"
    name = getattr(error, "name", None)
    if is_runner_attribute and name in _MMENGINE_REPLACEMENTS:
        return f"Instead of mmengine's runner.{name}, use {_MMENGINE_REPLACEMENTS[name]}."
    return ""


def _report_error(exit_code: int, message: str) -> None:
    launch_directory = os.environ.get(LAUNCH_DIRECTORY_VARIABLE)
    if launch_directory:  # The launcher prints the earliest of its workers' errors.
        error_file = Path(launch_directory, f"error-{time.time_ns()}")
        error_file.write_text(f"{exit_code}\n{replace_local_paths_with_urls(message)}", encoding="utf-8")
    else:
        system.write_to_terminal(message)
