"""An on-disk LRU cache of reproducible files. An entry's key must cover all of its inputs."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import platformdirs
import xxhash
from filelock import FileLock, Timeout

T = TypeVar("T")

# Only the size of a larger entry is verified, because hashing it would delay every start.
_MAX_CHECKSUM_BYTES = 2**28


def get_cache_directory() -> Path:
    """Return `TRAINER_CACHE_DIR`, or the platform's user cache directory."""
    return Path(os.environ.get("TRAINER_CACHE_DIR") or platformdirs.user_cache_dir("trainer"))


def get_cache_size_limit() -> int:
    """Return `TRAINER_CACHE_GB` in bytes."""
    return int(float(os.environ.get("TRAINER_CACHE_GB", 20)) * 2**30)


def load_or_create_entry(key: str, write_entry: Callable[[BinaryIO], object], load_entry: Callable[[Path], T]) -> T:
    """Return `load_entry(path)` for `key`. A missing or corrupt entry is first created with `write_entry(file)`.

    A file lock ensures that only one of several concurrent processes calls `write_entry`.
    """
    directory = get_cache_directory() / "data"
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    with _get_entry_lock(directory / key):
        candidates = list(directory.glob(f"{key}.*.bin"))
        entry = next((path for path in candidates if path.name == _compute_entry_name(key, path)), None)
        if entry is None:
            for corrupt_entry in candidates:
                corrupt_entry.unlink()
            entry = _write_atomically(directory, key, write_entry)
            _evict_entries(directory, protected_entry=entry)
        entry.touch()
        # Another process may evict the entry once the lock is released, but a file that is already mapped stays valid.
        return load_entry(entry)


def _compute_entry_name(key: str, path: Path) -> str:
    """Return a file name that contains the size and checksum of `path`, so that corruption is detectable."""
    size = path.stat().st_size
    checksum = ""
    if size <= _MAX_CHECKSUM_BYTES:
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    return f"{key}.{size}-{checksum}.bin"


def _get_entry_lock(entry: Path, timeout: float = -1) -> FileLock:
    return FileLock(entry.with_name(f"{entry.name.partition('.')[0]}.lock"), timeout=timeout)


def _write_atomically(directory: Path, key: str, write_entry: Callable[[BinaryIO], object]) -> Path:
    temporary_path = directory / f"{key}.partial"
    try:
        with temporary_path.open("wb") as file:
            write_entry(file)
            file.flush()
            os.fsync(file.fileno())
        return temporary_path.rename(directory / _compute_entry_name(key, temporary_path))
    finally:
        temporary_path.unlink(missing_ok=True)


def _evict_entries(directory: Path, protected_entry: Path) -> None:
    """Delete partial files of killed processes, and the least recently used entries that exceed the size limit."""
    available_bytes = get_cache_size_limit() - protected_entry.stat().st_size
    stats = {}
    for path in directory.iterdir():
        if path.suffix != ".lock" and path != protected_entry:
            with suppress(FileNotFoundError):
                stats[path] = path.stat()
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        if path.suffix == ".bin" and stats[path].st_size <= available_bytes:
            available_bytes -= stats[path].st_size
        else:
            with suppress(Timeout), _get_entry_lock(path, timeout=0):
                path.unlink(missing_ok=True)
