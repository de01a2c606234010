"""A run directory at a URL. The run writes to a local mirror, which is uploaded in the background."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainer_cli.checkpoint.names import is_checkpoint_name
from trainer_cli.checkpoint.reader import Manifest
from trainer_cli.checkpoint.remote.lease import Lease
from trainer_cli.checkpoint.remote.mirror import Mirror, is_manifest
from trainer_cli.checkpoint.remote.uploader import Uploader
from trainer_cli.checkpoint.run_directory import RunDirectory, RunRecord
from trainer_cli.errors import InputError, SaveError
from trainer_cli.storage.bucket import RemoteFile
from trainer_cli.utils.urls import is_url


def open_run_directory(location: Path, is_main: bool) -> RunDirectory:
    """Return the run directory at a path or URL. On rank zero, raises `InputError` if it is not available."""
    run_directory = RemoteRunDirectory(str(location), is_main) if is_url(location) else RunDirectory(location)
    if is_main:
        run_directory.check_available()
    return run_directory


class RemoteRunDirectory(RunDirectory):
    """A run directory in a bucket. Rank zero holds the lease and uploads all files except other ranks' shards."""

    def __init__(self, url: str, is_main: bool) -> None:
        self._mirror = Mirror.from_url(url)
        self._bucket = self._mirror.bucket
        super().__init__(self._mirror.path)
        self._lease = Lease(self._bucket) if is_main else None
        if self._lease:
            self._lease.wait_for_release()
            self._mirror.pull_files(lambda name: True)  # Hooks may append to their custom files.
        else:
            self._mirror.pull_files()
        self._initial_manifests = _filter_manifests(self._mirror.remote_files)

    def check_available(self) -> None:
        if self._bucket.call_with_retry(self._is_file):
            raise InputError(f"train.save_dir={self._bucket.url} is a file. Specify a directory.")
        self._check_no_conflicting_files()

    def _is_file(self) -> bool:
        with suppress(PermissionError):  # A policy for `run/*` does not cover the key `run`, which is never written.
            return self._bucket.stat_file() is not None
        return False

    @contextmanager
    def open_for_writing(self, is_main: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if self._lease:
                stack.enter_context(self._lease.acquire_lease())
                self._check_manifests_unchanged()
            stack.enter_context(self._mirror.suspend_pulls())
            self._uploader = Uploader(self._mirror, self._lease)
            stack.callback(self._uploader.close)
            try:
                yield
            except BaseException:
                with suppress(SaveError):  # The original error is more informative.
                    self._uploader.wait_for_uploads()
                raise
            self._uploader.wait_for_uploads()
            if self._lease:
                self._bucket.call_with_retry(self._lease.check_ownership)
                self._bucket.call_with_retry(self._uploader.remove_uncommitted_checkpoints)

    def begin_run(
        self,
        record: RunRecord,
        config_yaml: str,
        paths_to_archive: list[Path],
        last_name: str | None,
        best_name: str | None,
    ) -> None:
        self._bucket.call_with_retry(self._uploader.remove_uncommitted_checkpoints)
        super().begin_run(record, config_yaml, paths_to_archive, last_name, best_name)
        self.wait_for_uploads()

    def commit_checkpoint(self, name: str, manifest: Manifest) -> None:
        local_paths = list(self.get_partial_path(name).iterdir())
        other_rank_filenames = list(manifest.files.keys() - {path.name for path in local_paths})
        self._enqueue_upload(name, local_paths, manifest, other_rank_filenames)
        super().commit_checkpoint(name, manifest)

    def add_shard(self, name: str, path: Path, manifest: Manifest) -> None:
        if not self._lease:  # Rank zero uploads its shard together with its other files.
            self._enqueue_upload(name, [path], manifest, [])
            shutil.rmtree(path.parent)

    def raise_if_failed(self) -> None:
        self._uploader.raise_if_failed()

    def wait_for_uploads(self) -> None:
        self._uploader.wait_for_uploads()

    def _check_manifests_unchanged(self) -> None:
        if _filter_manifests(self._bucket.call_with_retry(self._bucket.list_files)) != self._initial_manifests:
            raise InputError(
                f"The run directory {self._bucket.url} has changed since this runner was built. Build it again."
            )

    def _enqueue_upload(
        self, name: str, paths: list[Path], manifest: Manifest, other_rank_filenames: list[str]
    ) -> None:
        self._uploader.keep_last = self.keep_last
        self._uploader.enqueue_checkpoint(name, paths, {manifest.best, manifest.confirmed_best}, other_rank_filenames)

    def _move_to_archive(self, path: Path, archive_directory: Path) -> None:
        if is_checkpoint_name(path.name):
            self._uploader.archive_checkpoint(path.name, archive_directory.name)
            shutil.rmtree(path)
        else:
            super()._move_to_archive(path, archive_directory)


def _filter_manifests(remote_files: dict[str, RemoteFile]) -> dict[str, RemoteFile]:
    return {name: remote_file for name, remote_file in remote_files.items() if is_manifest(name)}
