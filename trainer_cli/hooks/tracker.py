"""The base class of hooks that send logged values to a server. A failing server never blocks or ends a run."""

import json
import threading
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

from trainer_cli.checkpoint.run_directory import METRICS_FILE
from trainer_cli.config.diff import flatten_tree
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.metric_logger import LogRow
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.media_files import read_stored_media
from trainer_cli.utils.log import log
from trainer_cli.utils.urls import replace_local_paths_with_urls

_SEND_INTERVAL_SECONDS = 2.0
_SHUTDOWN_TIMEOUT_SECONDS = 20.0
_MAX_ENTRIES_PER_REQUEST = 500


class Media(NamedTuple):
    """A logged string or Pillow image."""

    name: str
    content: Any
    step: int


class Tracker(Hook):
    """Sends log entries from a background thread.

    Each start queues the entire log again, so a server that was unavailable receives the entries that it missed.
    """

    priority = "LOW"  # It runs after the logger, which removes the rows that a resumed run will write again.
    observes_only = True
    main_process_only = True
    _thread: threading.Thread | None = None

    def connect_to_server(self, runner: Runner) -> None:
        """Find or create the run on the server, and query its logged steps. This is retried after an error."""
        raise NotImplementedError

    def send_entries(self, entries: list[LogRow | Media]) -> None:
        """Send the `entries` that are not yet logged on the server."""
        raise NotImplementedError

    def send_summary(self, metrics: dict[str, float], step: int) -> None:
        """Send the validation and test `metrics` of the best checkpoint, for a run that has finished at `step`."""

    def close(self, status: str) -> None:
        """Mark the run as terminated on the server. `status` is the value of `runner.status`."""
        raise NotImplementedError

    def before_train(self, runner: Runner) -> None:
        self._queue: deque[LogRow | Media] = deque(_read_logged_entries(runner.work_dir))
        self._stop_event = threading.Event()
        self._request_count = 0  # Only successful requests count.
        runner.journal.listeners.append(self._queue.append)
        runner.journal.media_listeners.append(lambda *fields: self._queue.append(Media(*fields)))
        self._get_backlog_marker_path(runner).touch()
        self._thread = threading.Thread(target=self._run_send_loop, args=(runner,), name="tracker", daemon=True)
        self._thread.start()

    def after_run(self, runner: Runner) -> None:
        if self._thread is None:
            return
        self._stop_event.set()
        previous_count = -1
        while self._thread.is_alive() and previous_count < self._request_count:  # Wait while the server responds.
            previous_count = self._request_count
            self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        if self._get_backlog_marker_path(runner).exists():
            log.warning(
                f"{type(self).__name__} has not received all logged values of {runner.work_dir}: "
                f"{len(self._queue):,} entries are still queued. Run the same command to send them."
            )

    def send_backlog(self, runner: Runner) -> None:
        """Send the entries that a finished run could not send."""
        if self._get_backlog_marker_path(runner).exists():
            self.before_train(runner)
            self.after_run(runner)

    def _get_backlog_marker_path(self, runner: Runner) -> Path:
        return runner.work_dir / f".unsent-to-{type(self).__name__.lower()}"

    def _run_send_loop(self, runner: Runner) -> None:
        is_connected = False
        has_warned = False
        while True:
            is_last_iteration = self._stop_event.is_set()
            try:
                if not is_connected:
                    self.connect_to_server(runner)
                    is_connected = True
                    self._request_count += 1
                self._drain_queue()
                if is_last_iteration:
                    if runner.status == "finished":
                        self.send_summary(_get_best_metrics(runner), runner.iter)
                    self.close(runner.status)
                    self._get_backlog_marker_path(runner).unlink(missing_ok=True)
            except Exception as error:  # The clients' network errors have no common base class.
                if not has_warned:
                    cause = str(error).partition("\n")[0][:200]
                    log.warning(f"Sending to {type(self).__name__} failed, and training continues: {cause}")
                is_connected = False
                has_warned = True
            if is_last_iteration:
                return
            self._stop_event.wait(_SEND_INTERVAL_SECONDS)

    def _drain_queue(self) -> None:
        while self._queue:
            entry_count = min(len(self._queue), _MAX_ENTRIES_PER_REQUEST)
            self.send_entries([self._queue[index] for index in range(entry_count)])
            for _ in range(entry_count):  # Entries stay queued until they have been sent.
                self._queue.popleft()
            self._request_count += 1


def send_tracker_backlogs(runner: Runner) -> None:
    """If the run of `runner` was already finished, send the entries that its trackers have not received."""
    for hook in runner.hooks.by_name.values():
        if runner.status == "finished" and isinstance(hook, Tracker):
            hook.send_backlog(runner)


def get_entry_step(entry: LogRow | Media) -> int:
    """Return the step at which `entry` was logged."""
    return entry.step if isinstance(entry, Media) else entry["step"]


def get_tracked_run_name(runner: Runner, configured_name: str | None) -> str:
    """Return `configured_name`, or the name of the run directory. A refit is a second run, with the suffix -refit."""
    if runner.saver and runner.saver.setup.refit_source:
        return f"{configured_name or Path(replace_local_paths_with_urls(str(runner.work_dir))).parent.name}-refit"
    return configured_name or runner.work_dir.name


def get_tracked_config(runner: Runner) -> dict[str, Any]:
    """Return the run's config by dotted key, without `tracking_uri`, which may contain a password."""
    return {key: value for key, value in flatten_tree(runner.config.to_dict()).items() if "tracking_uri" not in key}


def _get_best_metrics(runner: Runner) -> dict[str, float]:
    return {name: value for name, value in runner.metrics.items() if name.startswith(("val/", "test/"))}


def _read_logged_entries(run_directory: Path) -> list[LogRow | Media]:
    metrics_path = run_directory / METRICS_FILE
    lines = metrics_path.read_bytes().splitlines() if metrics_path.exists() else []
    entries: list[LogRow | Media] = [
        {key: value for key, value in json.loads(line).items() if value is not None} for line in lines
    ]
    entries += [Media(*fields) for fields in read_stored_media(run_directory)]
    return sorted(entries, key=get_entry_step)
