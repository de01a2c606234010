"""The run directory: its lock, its record, and the retention of its checkpoints."""

import fcntl
import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field

from trainer_cli.checkpoint import atomic_files, lookup, reader
from trainer_cli.checkpoint.names import (
    ARCHIVE_PREFIX,
    REFIT_DIRECTORY,
    filter_prunable,
    is_final_checkpoint_name,
    select_checkpoints_to_prune,
)
from trainer_cli.checkpoint.reader import CONFIG_FILE, RUN_RECORD_FILE, Checkpoint, CorruptCheckpointError, Manifest
from trainer_cli.config.migrations import add_missing_keys
from trainer_cli.errors import InputError
from trainer_cli.state.stored_keys import parse_stored_model
from trainer_cli.utils.log import log

METRICS_FILE = "metrics.jsonl"
TIMING_FILE = "timing.jsonl"
LOG_FILE = "train.log"
MEDIA_DIRECTORY = "media"
_LOCK_FILE = ".lock"
_CONFIG_AND_LOG_FILES = (CONFIG_FILE, METRICS_FILE, TIMING_FILE, LOG_FILE)


class RunResult(BaseModel):
    """The step at which a run ended, and its test metrics."""

    model_config = ConfigDict(extra="forbid")

    step: int
    stopped_early: bool
    test: dict[str, Any] | None = None


class RunRecord(BaseModel):
    """The contents of run.json: what identifies the run, and a record of each start."""

    model_config = ConfigDict(extra="forbid")

    format_version: int = reader.FORMAT_VERSION
    id: Annotated[str, Field(pattern="^[0-9a-f]+$")]  # It changes with a restart, a branch or a changed config.
    config: dict[str, Any]
    data: dict[str, str]
    code: dict[str, str]
    observers: list[str] = []  # The types of user-defined hooks and ops that set `observes_only`.
    branch: tuple[int, str | None] | None = None  # The `start_pass` and `init_model_path` that began this branch.
    ending: RunResult | None = None
    starts: list[dict[str, Any]] = []


class RunDirectory:
    """A local run directory. Only rank zero calls the methods that modify it, apart from `add_shard`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.keep_last: int | None = None
        self._prunable_names: set[str] = set()  # Cached, since listing thousands of checkpoints would slow each save.

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an OS file lock, which is released if this process dies. Raises `InputError` if it is held."""
        lock = FileLock(self.path / _LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise create_run_in_use_error(str(self.path)) from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --save-dir.") from None
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Return whether a live process holds the lock. No file is created or modified."""
        try:
            with (self.path / _LOCK_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def open_for_writing(self, is_main: bool) -> AbstractContextManager[Any]:
        """Return the context manager that every rank holds during the run."""
        return self.acquire_lock() if is_main else nullcontext()

    def raise_if_failed(self) -> None:
        """Raise `SaveError` if the upload of a committed checkpoint has failed. A local directory has no uploads."""

    def wait_for_uploads(self) -> None:
        """Block until all committed checkpoints are uploaded. A local directory has no uploads."""

    def add_shard(self, name: str, path: Path, manifest: Manifest) -> None:
        """Make this rank's shard of the uncommitted checkpoint `name` durable."""
        atomic_files.fsync_path(path, drop_cache=True)

    def check_available(self) -> None:
        """Raise `InputError` if another command is training here, or if training would overwrite unrelated files."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"train.save_dir={self.path} is a file. Specify a directory.")
        if (self.path / RUN_RECORD_FILE).exists():
            with self.acquire_lock():
                return
        self._check_no_conflicting_files()

    def _check_no_conflicting_files(self) -> None:
        conflicting_names = [name for name in (*_CONFIG_AND_LOG_FILES, "last", "best") if (self.path / name).exists()]
        if not conflicting_names or lookup.list_checkpoint_directories(self.path):
            return
        if not (self.path / RUN_RECORD_FILE).exists():
            raise InputError(
                f"{self.path} is not a run directory, and training would overwrite its {conflicting_names[0]}. "
                "Choose another --save-dir."
            )

    def read_record(self) -> RunRecord | None:
        """Return the record, or None if it is missing or corrupt: each checkpoint has the same information.

        Raises `InputError` for a newer format version or an unknown key.
        """
        path = self.path / RUN_RECORD_FILE
        try:
            entries = json.loads(path.read_bytes())
            reader.check_format_version(str(self.path), entries["format_version"])
            entries["config"] = add_missing_keys(entries["config"])
            return parse_stored_model(RunRecord, entries, str(path))
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write_record(self, record: RunRecord) -> None:
        atomic_files.write_text(self.path / RUN_RECORD_FILE, record.model_dump_json(indent=1))

    def find_latest_valid_checkpoint(self) -> tuple[Checkpoint | None, list[Path]]:
        """Return the latest resumable checkpoint that passes verification, and the corrupt ones that were skipped."""
        checkpoints, corrupt_paths = lookup.list_checkpoints(self.path)
        for checkpoint in reversed(checkpoints):
            if is_final_checkpoint_name(checkpoint.path.name):
                continue
            try:
                checkpoint.verify_files()
                return checkpoint, corrupt_paths
            except CorruptCheckpointError:
                corrupt_paths.append(checkpoint.path)
        return None, corrupt_paths

    def begin_run(
        self,
        record: RunRecord,
        config_yaml: str,
        paths_to_archive: list[Path],
        last_name: str | None,
        best_name: str | None,
    ) -> None:
        """Remove partial files, archive `paths_to_archive`, and write the record, the config and the links."""
        self.remove_partial_files()
        if paths_to_archive:
            self._archive_paths(paths_to_archive)
        self._prunable_names = {path.name for path in lookup.list_checkpoint_directories(self.path)}
        self.write_record(record)
        atomic_files.write_text(self.path / CONFIG_FILE, config_yaml)
        self.update_links(last_name, best_name)

    def remove_partial_files(self) -> None:
        for path in self.path.glob(f"{atomic_files.PARTIAL_PREFIX}*"):
            _remove_path(path)

    def get_partial_path(self, name: str) -> Path:
        """Return the directory in which the checkpoint `name` is written before it is committed."""
        return self.path / f"{atomic_files.PARTIAL_PREFIX}{name}"

    def commit_checkpoint(self, name: str, manifest: Manifest) -> None:
        """Rename a completely written checkpoint to `name`, and only then prune old ones."""
        partial_path = self.get_partial_path(name)
        for path in (partial_path, self.path / METRICS_FILE):  # The metrics must be as durable as the checkpoint.
            if path.exists():
                atomic_files.fsync_path(path)
        partial_path.rename(self.path / name)
        if is_final_checkpoint_name(name):
            atomic_files.update_symlink(self.path / "best", name)
        else:
            self.update_links(name, manifest.best)
        atomic_files.fsync_path(self.path)
        self._prunable_names = filter_prunable({*self._prunable_names, name}, self.keep_last)
        protected_names = {name, manifest.best, manifest.confirmed_best}
        for old_name in select_checkpoints_to_prune(self._prunable_names, self.keep_last, protected_names):
            self._prunable_names.remove(old_name)
            old_path = self.path / old_name
            if old_path.exists():  # The user may have removed it.
                # It is renamed first, so that a killed process cannot leave an incomplete checkpoint.
                _remove_path(old_path.rename(self.get_partial_path(old_name)))

    def update_links(self, last_name: str | None, best_name: str | None) -> None:
        """Point the symlink `last` at `last_name`, and `best` at `best_name`, which defaults to `last_name`."""
        for link_name, target in (("last", last_name), ("best", best_name or last_name)):
            link_path = self.path / link_name
            if link_path.is_dir() and not link_path.is_symlink():  # The run was copied with its symlinks dereferenced.
                self._archive_paths([link_path])
            if target:
                atomic_files.update_symlink(link_path, target)
            else:
                link_path.unlink(missing_ok=True)

    def archive_run(self) -> None:
        """Move the run's files into a new subdirectory, where the run can still be opened. Other files remain."""
        checkpoints, corrupt_paths = lookup.list_checkpoints(self.path)
        other_names = (
            *(METRICS_FILE, TIMING_FILE, LOG_FILE, MEDIA_DIRECTORY, "tensorboard", REFIT_DIRECTORY),
            *("last", "best", CONFIG_FILE, RUN_RECORD_FILE),
        )
        paths = corrupt_paths + [checkpoint.path for checkpoint in reversed(checkpoints)]
        paths += [self.path / name for name in other_names]
        existing_paths = [path for path in paths if path.is_symlink() or path.exists()]
        if not existing_paths:
            return
        archive_directory = self._create_archive_directory()
        for path in existing_paths:
            self._move_to_archive(path, archive_directory)
        log.info(f"Archived the previous run in {archive_directory}.")

    def _archive_paths(self, paths: list[Path]) -> None:
        archive_directory = self._create_archive_directory()
        for filename in _CONFIG_AND_LOG_FILES:
            if (self.path / filename).exists():
                shutil.copy(self.path / filename, archive_directory)
        if (self.path / MEDIA_DIRECTORY).is_dir():
            shutil.copytree(self.path / MEDIA_DIRECTORY, archive_directory / MEDIA_DIRECTORY)
        for path in reversed(paths):  # The latest moves first, so that an interruption leaves no gap in the history.
            self._move_to_archive(path, archive_directory)
        log.info(f"Archived {', '.join(path.name for path in paths)} in {archive_directory}.")

    def _move_to_archive(self, path: Path, archive_directory: Path) -> None:
        path.rename(archive_directory / path.name)

    def _create_archive_directory(self) -> Path:
        candidates = (self.path / f"{ARCHIVE_PREFIX}{index}" for index in itertools.count(1))
        directory = next(path for path in candidates if not path.exists())
        directory.mkdir()
        return directory


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def create_run_in_use_error(location: str) -> InputError:
    return InputError(
        f"Another command is training in {location}. Wait for it to finish, or choose another --save-dir."
    )


def check_output_not_in_run(output: Path) -> None:
    """Raise `InputError` if writing `output` would overwrite a file of a run, a sweep or a checkpoint."""
    path = output.resolve()
    is_run_file = path.name in (*_CONFIG_AND_LOG_FILES, RUN_RECORD_FILE) and path.with_name(RUN_RECORD_FILE).exists()
    is_sweep_file = path.name == "results.csv" and path.with_name("sweep.db").exists()
    is_checkpoint_file = path.exists() and all(
        path.with_name(filename).exists() for filename in (reader.MANIFEST_FILE, reader.WEIGHTS_FILE)
    )
    if is_run_file or is_sweep_file or is_checkpoint_file:
        raise InputError(f"--output={output} belongs to a run, and would be overwritten. Choose another --output.")
