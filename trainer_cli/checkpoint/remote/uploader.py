"""Upload a run's mirror to its bucket in the background. A checkpoint is committed once its manifest is uploaded."""

import json
import os
import shutil
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from trainer_cli.checkpoint.atomic_files import PARTIAL_PREFIX
from trainer_cli.checkpoint.names import MANIFEST_FILE, RUN_RECORD_FILE, is_checkpoint_name, select_checkpoints_to_prune
from trainer_cli.checkpoint.remote.lease import Lease
from trainer_cli.checkpoint.remote.mirror import Mirror, get_top_level_name, is_manifest
from trainer_cli.errors import SaveError
from trainer_cli.storage import transfers
from trainer_cli.storage.errors import format_error_cause, get_outage_timeout, is_transient_error
from trainer_cli.storage.scratch import create_scratch_directory
from trainer_cli.utils.log import log

_TRAINING_TIMEOUT_MULTIPLIER = 6  # The outage timeout is this many times longer while no caller waits for an upload.
_PERMANENT_ERROR_TIMEOUT_SECONDS = 10  # A server that is starting may briefly reject requests.
_WARNING_DELAY_SECONDS = 2
_MAX_RETRY_DELAY_SECONDS = 5


class _MissingShardsError(Exception):
    """Another rank has not uploaded its shard yet."""


@dataclass(eq=False)
class _Upload:
    name: str
    directory: Path  # It has hard links to this rank's files, since the run may prune the checkpoint meanwhile.
    best_names: set[str | None]  # The checkpoints that its manifest refers to.
    other_rank_filenames: list[str]
    uploaded_filenames: set[str] = field(default_factory=set)


class Uploader:
    """A queue of uploads with retries. Without a `lease`, it belongs to a rank that uploads only its shards."""

    def __init__(self, mirror: Mirror, lease: Lease | None) -> None:
        self.keep_last: int | None = None
        self._mirror = mirror
        self._bucket = mirror.bucket
        self._lease = lease
        self._committed_names = {get_top_level_name(name) for name in mirror.remote_files if is_manifest(name)}
        self._names_with_local_tensors = set(self._committed_names)
        self._manifest_filenames: dict[str, set[str]] = {}  # By checkpoint name.
        self._synced_files = self._stat_run_level_files()
        self._queue: list[_Upload] = []
        self._current_upload: _Upload | None = None
        self._condition = threading.Condition()
        self._is_sync_requested = False
        self._is_closed = False
        self._wait_start_time: float | None = None
        self._error: SaveError | None = None
        threading.Thread(target=self._process_queue, name="upload", daemon=True).start()

    def enqueue_checkpoint(
        self, name: str, paths: Iterable[Path], best_names: set[str | None], other_rank_filenames: list[str]
    ) -> None:
        """Queue this rank's `paths` of the checkpoint `name`. Its manifest waits for `other_rank_filenames`."""
        directory = create_scratch_directory()
        for path in paths:
            try:
                os.link(path, directory / path.name)
            except OSError:  # Some file systems do not support hard links.
                shutil.copy(path, directory)
        with self._condition:
            self._queue.append(_Upload(name, directory, best_names, other_rank_filenames))
            self._drop_superseded_uploads()
            self._condition.notify_all()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def wait_for_uploads(self) -> None:
        """Block until all files in the mirror are uploaded. Raises `SaveError` if an upload fails."""
        with self._condition:
            self._is_sync_requested = True
            self._wait_start_time = time.monotonic()
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._error or not (self._queue or self._is_sync_requested))
            self._wait_start_time = None
        self.raise_if_failed()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def archive_checkpoint(self, name: str, archive_name: str) -> None:
        """Move a checkpoint within the bucket. The copy is committed before the original is removed."""
        bucket = self._bucket
        for filename in sorted(bucket.call_with_retry(bucket.list_files, name), key=is_manifest):
            bucket.call_with_retry(bucket.copy_file, filename, f"{archive_name}/{filename}")
        bucket.call_with_retry(self._remove_checkpoint, name)

    def remove_uncommitted_checkpoints(self) -> None:
        """Remove the files of checkpoints that have no manifest, which remain after a writer is killed."""
        filenames = self._bucket.list_files()
        committed_names = {get_top_level_name(filename) for filename in filenames if is_manifest(filename)}
        checkpoint_names = set(filter(is_checkpoint_name, map(get_top_level_name, filenames)))
        uncommitted_names = checkpoint_names - committed_names
        self._bucket.remove_files(
            filename for filename in filenames if get_top_level_name(filename) in uncommitted_names
        )

    def _drop_superseded_uploads(self) -> None:
        """Drop queued checkpoints that would be pruned immediately, as after an outage, identically on all ranks."""
        pruned_names = select_checkpoints_to_prune((upload.name for upload in self._queue), self.keep_last, ())
        referenced_names: set[str | None] = set()
        for upload in self._queue[::-1]:
            if upload.name not in pruned_names or upload.name in referenced_names:
                referenced_names |= upload.best_names
                continue
            self._queue.remove(upload)
            if upload is not self._current_upload:
                shutil.rmtree(upload.directory)

    def _process_queue(self) -> None:
        first_failure_time: float | None = None
        has_warned = False
        while self._wait_for_request():
            try:
                self._process_request()
            except Exception as error:
                first_failure_time = first_failure_time or time.monotonic()
                failure_seconds = time.monotonic() - first_failure_time
                if self._is_fatal(error, first_failure_time):
                    self._record_failure(error)
                    return
                is_outage = failure_seconds > _WARNING_DELAY_SECONDS and not isinstance(error, _MissingShardsError)
                if is_outage and not has_warned:
                    log.warning(f"Cannot upload to {self._bucket.url}: {format_error_cause(error)}. Retrying.")
                    has_warned = True
                time.sleep(min(_MAX_RETRY_DELAY_SECONDS, 0.05 + failure_seconds / 4))
            else:
                if has_warned:
                    log.info(f"Uploads to {self._bucket.url} have recovered.")
                first_failure_time = None
                has_warned = False

    def _wait_for_request(self) -> bool:
        """Block until there is an upload or a sync to do. Returns False once the uploader is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_sync_requested or self._is_closed)
            self._current_upload = self._queue[0] if self._queue else None
            return not self._is_closed

    def _is_fatal(self, error: Exception, first_failure_time: float) -> bool:
        if isinstance(error, _MissingShardsError):  # That rank ends the run if its own upload fails.
            return False
        now = time.monotonic()
        timeout = get_outage_timeout()
        if not is_transient_error(error):
            return isinstance(error, SaveError) or now - first_failure_time > min(
                timeout, _PERMANENT_ERROR_TIMEOUT_SECONDS
            )
        wait_start_time = self._wait_start_time
        if wait_start_time is not None and now - max(first_failure_time, wait_start_time) > timeout:
            return True
        return now - first_failure_time > _TRAINING_TIMEOUT_MULTIPLIER * timeout

    def _record_failure(self, error: Exception) -> None:
        subject = f"checkpoint {self._current_upload.name}" if self._current_upload else "the run's logs"
        message = (
            f"Cannot save {subject} in {self._bucket.url}: {format_error_cause(error)}. "
            "Previous checkpoints are intact; run the same command to resume."
        )
        with self._condition:
            self._error = error if isinstance(error, SaveError) else SaveError(message)
            self._condition.notify_all()

    def _process_request(self) -> None:
        upload = self._current_upload
        if upload is None:
            self._sync_run_level_files()
        else:
            try:
                self._upload_checkpoint(upload)
            finally:
                with self._condition:
                    if upload not in self._queue:  # A newer checkpoint has superseded it.
                        shutil.rmtree(upload.directory)
                        self._current_upload = None
            shutil.rmtree(upload.directory, ignore_errors=True)
        with self._condition:
            self._queue = [queued_upload for queued_upload in self._queue if queued_upload is not upload]
            if upload is None:
                self._is_sync_requested = False
            self._condition.notify_all()

    def _upload_checkpoint(self, upload: _Upload) -> None:
        if self._lease:
            self._lease.check_ownership()
        skipped_filenames = {MANIFEST_FILE, *upload.uploaded_filenames}
        paths = [path for path in upload.directory.iterdir() if path.name not in skipped_filenames]
        with ThreadPoolExecutor(transfers.MAX_CONCURRENT_TRANSFERS) as executor:
            list(executor.map(partial(self._upload_file, upload), paths))
        if not self._lease:
            return
        # A shard's name contains its digest, so an existing one cannot be left over from another attempt at this step.
        expected_names = {f"{upload.name}/{filename}" for filename in upload.other_rank_filenames}
        if expected_names and expected_names - self._bucket.list_files(upload.name).keys():
            raise _MissingShardsError
        self._sync_run_level_files()  # The metrics must be as durable as the checkpoint.
        self._lease.check_ownership()
        self._upload_file(upload, upload.directory / MANIFEST_FILE)
        self._committed_names.add(upload.name)
        self._manifest_filenames[upload.name] = _read_manifest_filenames(upload.directory)
        self._prune_checkpoints(upload)

    def _upload_file(self, upload: _Upload, path: Path) -> None:
        self._bucket.upload_file(path, f"{upload.name}/{path.name}")
        upload.uploaded_filenames.add(path.name)

    def _prune_checkpoints(self, latest_upload: _Upload) -> None:
        protected_names = {latest_upload.name, *latest_upload.best_names}
        for name in sorted(select_checkpoints_to_prune(self._committed_names, self.keep_last, protected_names)):
            self._remove_checkpoint(name)
        # The local disk keeps only the tensors that the run may read again. Others can be downloaded.
        self._names_with_local_tensors.add(latest_upload.name)
        for name in self._names_with_local_tensors - protected_names:
            self._names_with_local_tensors.remove(name)
            for filename in self._get_manifest_filenames(name):
                if filename.endswith(".safetensors"):
                    (self._mirror.path / name / filename).unlink(missing_ok=True)

    def _remove_checkpoint(self, name: str) -> None:
        self._bucket.remove_files(sorted(self._bucket.list_files(name), key=is_manifest, reverse=True))
        self._committed_names.discard(name)

    def _sync_run_level_files(self) -> None:
        if not self._lease:
            return
        current_files = self._stat_run_level_files()
        if current_files != self._synced_files:
            self._lease.check_ownership()
        for name in sorted(current_files, key=RUN_RECORD_FILE.__eq__):
            if current_files[name] != self._synced_files.get(name):
                self._upload_run_level_file(name)
                self._synced_files[name] = current_files[name]
        # A checkpoint that is pruned locally stays complete in the bucket until it is pruned there.
        removed_names = self._synced_files.keys() - current_files.keys()
        self._bucket.remove_files(name for name in removed_names if not is_checkpoint_name(get_top_level_name(name)))
        self._synced_files = current_files

    def _upload_run_level_file(self, name: str) -> None:
        path = self._mirror.path / name
        if path.stat().st_size > transfers.MAX_IN_MEMORY_BYTES:
            self._bucket.upload_file(path, name)
        else:  # The bytes are read first, since a log may grow during the upload.
            self._bucket.write_bytes(name, path.read_bytes())

    def _get_manifest_filenames(self, name: str) -> set[str]:
        if name not in self._manifest_filenames:
            self._manifest_filenames[name] = _read_manifest_filenames(self._mirror.path / name)
        return self._manifest_filenames[name]

    def _list_added_checkpoint_files(self) -> list[Path]:
        """Return the files that hooks have written into committed checkpoints, as they do through `best`."""
        paths = []
        for name in self._committed_names:
            directory = self._mirror.path / name
            if manifest_filenames := self._get_manifest_filenames(name):
                paths += [
                    Path(parent, filename)
                    for parent, _, filenames in os.walk(directory)
                    for filename in filenames
                    if filename not in manifest_filenames or parent != str(directory)
                ]
        return paths

    def _stat_run_level_files(self) -> dict[str, tuple[int, int]]:
        """Return the size and modification time of each file that no checkpoint's manifest lists."""
        paths = self._list_added_checkpoint_files()
        for parent, directory_names, filenames in os.walk(self._mirror.path):
            directory_names[:] = [
                name for name in directory_names if not (is_checkpoint_name(name) or name.startswith(PARTIAL_PREFIX))
            ]
            paths += [Path(parent, filename) for filename in filenames]
        file_stats = {}
        for path in paths:
            if not path.name.startswith(PARTIAL_PREFIX) and not path.is_symlink():
                stat_result = path.stat()
                file_stats[str(path.relative_to(self._mirror.path))] = (stat_result.st_size, stat_result.st_mtime_ns)
        return file_stats


def _read_manifest_filenames(directory: Path) -> set[str]:
    """Return the names of a checkpoint's manifest and the files that it lists, or none if it is missing or corrupt."""
    try:
        return {MANIFEST_FILE, *json.loads((directory / MANIFEST_FILE).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        return set()
