"""The hook that writes the run directory's log files."""

import json
import logging
import math
import mmap
import re
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.run_directory import LOG_FILE, METRICS_FILE, TIMING_FILE
from trainer_cli.config.schema import NonNegativeInt
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.metric_logger import LogRow
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.media_files import list_media_files, write_media
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import MessageFormatter, recent_records

_PROGRESS_LINE = re.compile(r"\S+ \S+ pass \d+  step ([\d,]+)")


@declare_capabilities(Capability.BUILT_IN, Capability.REQUIRES_RUN_DIRECTORY)
class Logger(Hook):
    """Log the mean loss every `every_steps` steps and after each pass, and write the run directory's log files."""

    priority = "BELOW_NORMAL"
    observes_only = True

    def __init__(self, every_steps: NonNegativeInt = 50) -> None:
        self.every_steps = every_steps
        self._exit_stack = ExitStack()
        self._file_handler: logging.Handler | None = None

    def before_train(self, runner: Runner) -> None:
        if not (runner.saver and runner.group.is_main):
            return
        run_directory = runner.work_dir
        _remove_later_progress_lines(run_directory / LOG_FILE, runner.iter)
        for _, path, step in list_media_files(run_directory):
            if step > runner.iter:
                path.unlink()
        self._metrics_file = self._open_json_lines(run_directory / METRICS_FILE, runner)
        self._timing_file = self._open_json_lines(run_directory / TIMING_FILE, runner)
        self._attach_file_handler(runner)
        runner.journal.listeners.append(partial(self._write_row, runner))
        runner.journal.media_listeners.append(partial(write_media, run_directory))
        self._interval_start_time = time.perf_counter()
        self._interval_start_samples = _count_trained_samples(runner)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if self.every_steps and (runner.iter + 1) % self.every_steps == 0:
            runner.log_losses()

    def after_run(self, runner: Runner) -> None:
        error = sys.exception()
        if self._file_handler and isinstance(error, Exception):  # The CLI prints the error to the terminal itself.
            self._file_handler.handle(logging.makeLogRecord({"msg": f"Failed: {error}"}))
        self._exit_stack.close()

    def _open_json_lines(self, path: Path, runner: Runner) -> BinaryIO:
        _truncate_to_checkpoint(path, runner)
        return self._exit_stack.enter_context(path.open("ab", buffering=0))

    def _attach_file_handler(self, runner: Runner) -> None:
        handler = logging.FileHandler(runner.work_dir / LOG_FILE, encoding="utf-8")
        handler.setFormatter(MessageFormatter("%(asctime)s %(prefix)s%(message)s", "%Y-%m-%d %H:%M:%S"))
        while recent_records:
            handler.handle(recent_records.popleft())
        runner.logger.addHandler(handler)
        self._file_handler = handler
        self._exit_stack.callback(recent_records.clear)
        self._exit_stack.callback(handler.close)
        self._exit_stack.callback(runner.logger.removeHandler, handler)

    def _write_row(self, runner: Runner, row: LogRow) -> None:
        serializable_row = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()
        }
        self._metrics_file.write(f"{json.dumps(serializable_row)}\n".encode())
        # Timings go to a separate file, so that two runs' metrics can be compared byte for byte.
        now = time.perf_counter()
        sample_count = _count_trained_samples(runner)
        new_sample_count = sample_count - self._interval_start_samples
        if "lr" in row and new_sample_count > 0:
            throughput = round(new_sample_count / (now - self._interval_start_time), 2)
            self._timing_file.write(f"{json.dumps({'step': row['step'], 'samples_per_second': throughput})}\n".encode())
        if "lr" in row or row["split"] != "train":
            self._interval_start_time = now
            self._interval_start_samples = sample_count


def _count_trained_samples(runner: Runner) -> int:
    loader = runner.train_dataloader
    if not runner.length.is_epoch_length_known:
        return runner.iter * loader.batch_size
    max_samples_per_epoch = runner.length.steps_per_epoch * loader.batch_size
    samples_per_epoch = min(loader.samples_per_epoch or max_samples_per_epoch, max_samples_per_epoch)
    return runner.epoch * samples_per_epoch + runner.batch_idx * loader.batch_size


def _truncate_to_checkpoint(path: Path, runner: Runner) -> None:
    """Remove the trailing rows of a JSON Lines file that the resumed run will write again."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                if _precedes_checkpoint(content[start:end], runner):
                    break
                end = start
        file.truncate(end)


def _precedes_checkpoint(line: bytes, runner: Runner) -> bool:
    try:
        row = json.loads(line)
    except ValueError:
        return False
    is_discarded = row.get("split") == "test" or (row.get("provisional") and runner.has_steps_left)
    return row["step"] <= runner.iter and not is_discarded


def _remove_later_progress_lines(path: Path, step: int) -> None:
    """Remove the progress lines after `step` from a text log, and keep all other messages."""
    if not path.exists():
        return
    retained_lines = []
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True):
        match = _PROGRESS_LINE.match(line)
        if not match or int(match[1].replace(",", "")) <= step:
            retained_lines.append(line)
    atomic_files.write_text(path, "".join(retained_lines))
