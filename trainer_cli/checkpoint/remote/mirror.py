"""The local mirror of a run at a URL. It has every checkpoint's manifest, and downloads other files on demand."""

import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer_cli.checkpoint.names import (
    ARCHIVE_PREFIX,
    MANIFEST_FILE,
    REFIT_DIRECTORY,
    RUN_RECORD_FILE,
    is_checkpoint_name,
)
from trainer_cli.errors import InputError
from trainer_cli.storage import transfers
from trainer_cli.storage.bucket import Bucket, RemoteFile
from trainer_cli.storage.scratch import create_scratch_directory
from trainer_cli.utils.cache import get_cache_directory
from trainer_cli.utils.urls import is_url, record_origin_url, replace_local_paths_with_urls

LEASE_DIRECTORY = ".writers"
_METADATA_FILES = (RUN_RECORD_FILE, "config.yaml")
_LOG_PREFIXES = ("metrics.", "timing.", "media/")
_mirror_cache: dict[tuple[Path, str], "Mirror"] = {}


class Mirror:
    """A scratch directory at `path` that mirrors `bucket`. File names are relative to the run, with forward slashes."""

    def __init__(self, url: str) -> None:
        self.bucket = Bucket(url)
        self.path = create_scratch_directory() / url.rpartition("/")[2]
        self.remote_files: dict[str, RemoteFile] = {}  # The bucket's listing at the last pull.
        self._are_pulls_suspended = False
        self._pulled_files: dict[str, RemoteFile] = {}
        record_origin_url(self.path, url)

    @classmethod
    def from_url(cls, url: str | Path) -> "Mirror":
        """Return this process's cached mirror of `url`."""
        normalized_url = str(url).rstrip("/")
        key = (get_cache_directory(), normalized_url)
        if key not in _mirror_cache:
            _mirror_cache[key] = cls(normalized_url)
        return _mirror_cache[key]

    def pull_files(self, should_pull: Callable[[str], bool] = _METADATA_FILES.__contains__) -> None:
        """Update the manifests, and the run-level files whose name satisfies `should_pull`. Stale files are removed."""
        if self._are_pulls_suspended:
            return
        self.remote_files = self.bucket.call_with_retry(self.bucket.list_files)
        self.path.mkdir(parents=True, exist_ok=True)
        up_to_date_names = {name for name, file in self._pulled_files.items() if self.remote_files.get(name) == file}
        self._remove_stale_paths(up_to_date_names)
        names = [
            name for name in self.remote_files if is_manifest(name) or (is_run_level_file(name) and should_pull(name))
        ]
        missing_names = [name for name in names if not (self.path / name).exists()]
        with ThreadPoolExecutor(transfers.MAX_CONCURRENT_TRANSFERS) as executor:
            list(executor.map(self._pull_file, missing_names))
        self._pulled_files = {name: self.remote_files[name] for name in (*names, *up_to_date_names)}
        for directory_name in {
            get_top_level_name(name) for name in self.remote_files if name.startswith(ARCHIVE_PREFIX)
        }:
            (self.path / directory_name).mkdir(exist_ok=True)

    @contextmanager
    def suspend_pulls(self) -> Iterator[None]:
        """Skip pulls during the block, in which a run writes to the mirror. The next pull downloads all files."""
        self._are_pulls_suspended = True
        try:
            yield
        finally:
            self._pulled_files = {}
            self._are_pulls_suspended = False

    def fetch_file(self, name: str) -> None:
        """Download a checkpoint's file through the cache, if it exists."""
        remote_file = self.bucket.call_with_retry(self.bucket.stat_file, name)
        if remote_file:
            with suppress(FileNotFoundError):
                transfers.fetch_file(self.bucket, name, remote_file, self.path / name)

    def _remove_stale_paths(self, up_to_date_names: set[str]) -> None:
        for path in self.path.iterdir():
            if path.is_symlink() or path.is_file():
                if path.name not in up_to_date_names:
                    path.unlink()
            elif f"{path.name}/{MANIFEST_FILE}" not in up_to_date_names:
                shutil.rmtree(path)

    def _pull_file(self, name: str) -> None:
        # A live run may prune or rewrite the file at any time, so its size is not compared with the listing.
        with suppress(FileNotFoundError):
            if self.remote_files[name].size > transfers.MAX_IN_MEMORY_BYTES:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                self.bucket.call_with_retry(self.bucket.download_file, name, self.path / name)
                return
            content = self.bucket.call_with_retry(self.bucket.read_bytes, name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)


def get_top_level_name(name: str) -> str:
    return name.partition("/")[0]


def is_manifest(name: str) -> bool:
    directory_name, _, filename = name.partition("/")
    return is_checkpoint_name(directory_name) and filename == MANIFEST_FILE


def is_run_level_file(name: str) -> bool:
    """Return whether `name` is outside all checkpoints, archives, leases and the refit, as a log is."""
    top_level_name = get_top_level_name(name)
    return not (
        is_checkpoint_name(top_level_name)
        or top_level_name in (LEASE_DIRECTORY, REFIT_DIRECTORY)
        or name.startswith(ARCHIVE_PREFIX)
    )


def _find_mirror(path: Path) -> Mirror | None:
    path_text = f"{path}/"  # It is called for each file of a checkpoint, and `is_relative_to` is slow.
    return next((mirror for mirror in _mirror_cache.values() if path_text.startswith(f"{mirror.path}/")), None)


def ensure_local_file(path: Path) -> Path:
    """Download `path` if it is inside a mirror and does not exist yet. Returns `path`."""
    mirror = _find_mirror(path)
    if mirror and not path.exists():
        mirror.fetch_file(str(path.relative_to(mirror.path)))
    return path


def is_only_remote(path: Path) -> bool:
    """Return whether `path` is a mirrored file that has not been downloaded."""
    mirror = _find_mirror(path)
    return mirror is not None and not path.exists() and str(path.relative_to(mirror.path)) in mirror.remote_files


def resolve_run_path(location: str | Path, with_logs: bool = False) -> Path:
    """Return a run's local directory: for a URL, its updated mirror, which has the metrics and media if `with_logs`."""
    if not is_url(location):
        return Path(location)
    mirror = Mirror.from_url(location)
    mirror.pull_files(lambda name: name in _METADATA_FILES or (with_logs and name.startswith(_LOG_PREFIXES)))
    return mirror.path


def resolve_refit_path(run_path: Path) -> Path:
    """Return the local directory of the refit of the run, or of the run's mirror, at `run_path`. It may not exist."""
    mirror = _find_mirror(run_path)
    if mirror and any(get_top_level_name(name) == REFIT_DIRECTORY for name in mirror.remote_files):
        return resolve_run_path(f"{replace_local_paths_with_urls(str(run_path))}/{REFIT_DIRECTORY}")
    return run_path / REFIT_DIRECTORY


def resolve_parent_run_path(refit_path: Path) -> Path:
    """Return the local directory of the run whose refit, or its mirror, is at `refit_path`."""
    return resolve_run_path(replace_local_paths_with_urls(str(refit_path)).rpartition("/")[0])


def resolve_model_path(location: str | Path) -> Path:
    """Return a local path for a run, checkpoint, bundle or weights file. Raises `InputError` for an empty URL."""
    if not is_url(location):
        return Path(location)
    run_url, _, name = str(location).rstrip("/").rpartition("/")
    is_link = name in ("best", "last")
    if is_link or is_checkpoint_name(name):
        path = resolve_run_path(run_url) / name
        if path.exists() or (is_link and any(path.parent.glob("*-*"))):
            return path
        return transfers.download_if_remote(location)
    bucket = Bucket(str(location))
    if not bucket.call_with_retry(bucket.stat_file):
        path = resolve_run_path(location)
        remote_files = Mirror.from_url(location).remote_files
        if not remote_files:
            raise InputError(f"There is no saved model at {location}. Check --init-model-path.")
        if MANIFEST_FILE not in remote_files:
            return path
    return transfers.download_if_remote(location)
