"""Listing the files of a sharded source, and making each one available as an uncompressed local file."""

import re
import shutil
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from trainer_cli.data import limits
from trainer_cli.data.sources.paths import (
    build_delta_table_error,
    find_table_files,
    get_format_suffix,
    get_root_directory,
    is_marker_file,
    is_system_file,
)
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.storage import transfers
from trainer_cli.storage.bucket import Bucket, RemoteFile
from trainer_cli.storage.scratch import create_scratch_directory
from trainer_cli.utils.digests import digest_file, digest_values
from trainer_cli.utils.log import format_count, log, set_terminal_log_level
from trainer_cli.utils.urls import is_url

T = TypeVar("T")

# The values are the names of `shard_reader` components.
SHARD_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".tar": "tar",
    ".tgz": "tar",
}
_UNSUPPORTED_COMPRESSION_SUFFIXES = (".zst", ".zstd", ".bz2", ".xz", ".lz4", ".zip")
_MAX_DIGESTED_BYTES = 2**28  # Local shards that are larger in total are compared by size and modification time.
_RANGE_PATTERN = re.compile(r"\{(\d+)\.\.(\d+)\}")
_background_semaphore = threading.Semaphore(4)


@dataclass(frozen=True)
class ShardFile:
    """The location and metadata of one shard."""

    name: str  # The path relative to the directory that contains all shards.
    location: str
    size: int
    version: str  # An ETag or modification time, which changes with the content.
    bucket: Bucket | None = None

    @property
    def format(self) -> str | None:
        """The file's entry in `SHARD_FORMATS`, or None if it is not a shard."""
        return SHARD_FORMATS.get(get_format_suffix(self.name))


class LocalShard:
    """A shard as an uncompressed local file at `path`. A temporary copy is deleted with this object."""

    def __init__(self, file: ShardFile) -> None:
        self.file = file
        self.path = Path(file.location)
        if file.bucket:
            self._download_file(file.bucket)
        self.check_unchanged()
        if file.name.lower().endswith((".gz", ".tgz")):
            self._decompress_file()

    def _create_temporary_path(self) -> Path:
        directory = create_scratch_directory()
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return directory / "shard"

    def _download_file(self, bucket: Bucket) -> None:
        self.path = self._create_temporary_path()
        remote_file = RemoteFile(self.file.size, self.file.version)
        try:
            transfers.fetch_file(bucket, self.file.name, remote_file, self.path, always_cache=True)
        except FileNotFoundError:
            raise InputError(f"The shard {self.file.location} no longer exists.") from None

    def _decompress_file(self) -> None:
        decompressed_path = self._create_temporary_path()
        try:
            with decompressed_path.open("wb") as decompressed_file:
                decompressed_file.writelines(limits.iterate_gzip_blocks(self.path, self.file.location))
        except limits.GZIP_ERRORS as error:
            raise self.build_corruption_error(error) from None
        self.path = decompressed_path

    def check_unchanged(self) -> None:
        """Raise `InputError` if a local shard has been modified or deleted since it was listed."""
        if self.file.bucket:
            return
        try:
            is_unchanged = _read_size_and_version(Path(self.file.location)) == (self.file.size, self.file.version)
        except FileNotFoundError:
            is_unchanged = False
        if not is_unchanged:
            raise InputError(f"The shard {self.file.location} has changed since this command started.")

    def build_corruption_error(self, cause: object) -> InputError:
        """Return an error that names this shard and the first line of `cause`."""
        return InputError(f"The shard {self.file.location} is corrupt: {str(cause).splitlines()[0].rstrip('.')}.")


def find_shards(path: Path) -> list[ShardFile]:
    """Return the shards at `path`: a file, a directory, a glob or a range such as {000..099}, local or at a URL.

    Other files are skipped with a log line. Raises `InputError` unless the shards have exactly one format.
    """
    pattern = _RANGE_PATTERN.sub("*", str(path))
    files = _list_remote_files(pattern, path) if is_url(path) else _list_local_files(Path(pattern))
    return _select_shard_files(_filter_by_range(files, str(path)), path)


def contains_shards(path: Path) -> bool:
    """Return whether `find_shards(path)` succeeds."""
    try:
        with set_terminal_log_level():
            return bool(find_shards(path))
    except InputError:
        return False


def _list_remote_files(pattern: str, path: Path) -> list[ShardFile]:
    bucket, files, _ = transfers.find_remote_files(pattern)
    if any(name.startswith("_delta_log/") for name in files):
        raise build_delta_table_error(path)
    return [
        ShardFile(name, f"{bucket.url}/{name}", file.size, file.version, bucket)
        for name, file in files.items()
        if not any(is_system_file(segment) or is_marker_file(segment) for segment in name.split("/"))
    ]


def _list_local_files(pattern: Path) -> list[ShardFile]:
    root = get_root_directory(pattern)
    return [
        ShardFile(str(path.relative_to(root)), str(path), *_read_size_and_version(path))
        for path in find_table_files(pattern)
    ]


def _filter_by_range(files: list[ShardFile], path: str) -> list[ShardFile]:
    match = _RANGE_PATTERN.search(path)
    if not match:
        return files
    first_number, last_number = match.groups()
    shard_numbers = range(int(first_number), int(last_number) + 1)
    expected_locations = [
        path.replace(match[0], str(shard_number).zfill(len(first_number))) for shard_number in shard_numbers
    ]
    files_by_location = {file.location: file for file in files}
    if missing_locations := [location for location in expected_locations if location not in files_by_location]:
        raise InputError(f"These shards do not exist: {format_truncated_list(missing_locations, 3)}.")
    return [files_by_location[location] for location in expected_locations]


def _select_shard_files(files: list[ShardFile], path: Path) -> list[ShardFile]:
    shards = [file for file in files if file.format]
    # Tools write metadata such as sizes.json next to the shards.
    shards = [file for file in shards if not file.name.endswith(".json")] or shards
    formats = sorted({str(file.format) for file in shards})
    if not formats:
        raise InputError(f"Shards are Parquet, JSON Lines or tar files, and {path} has none.")
    if len(formats) > 1:
        raise InputError(f"{path} has both {' and '.join(formats)} files. Select one shard format with a glob.")
    shard_names = {file.name for file in shards}
    skipped_names = [file.name for file in files if file.name not in shard_names]
    if compressed_names := list(filter(_is_unsupported_compressed_shard, skipped_names)):
        raise InputError(
            f"Shards may only be compressed with gzip, and {path} has {format_truncated_list(compressed_names, 3)}."
        )
    if skipped_names:
        file_count = format_count(len(skipped_names), "file")
        log.info(f"Skipped {file_count} in {path}: {format_truncated_list(skipped_names, 3)}.")
    return shards


def _is_unsupported_compressed_shard(name: str) -> bool:
    return name.lower().endswith(_UNSUPPORTED_COMPRESSION_SUFFIXES) and Path(Path(name).stem).suffix in SHARD_FORMATS


def _read_size_and_version(path: Path) -> tuple[int, str]:
    stat = path.stat()
    return stat.st_size, str(stat.st_mtime_ns)


def compute_shard_fingerprints(files: list[ShardFile]) -> list[str]:
    """Return a digest of each shard's size and version or, for small local data that may be copied, its contents."""
    if not files[0].bucket and sum(file.size for file in files) <= _MAX_DIGESTED_BYTES:
        return [digest_file(file.location)[:16] for file in files]
    return [digest_values(file.size, file.version)[:16] for file in files]


def run_in_background(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run `function(*arguments)` in a daemon thread, with at most four running at once.

    A thread pool would block the process's exit while a download is retrying during an outage.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        with _background_semaphore:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

    threading.Thread(target=run_function, name="shard", daemon=True).start()
    return future
