"""Temporary directories that are deleted when the process exits."""

import atexit
import shutil
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from trainer_cli.utils.cache import get_cache_directory


def create_scratch_directory() -> Path:
    """Return a new, empty directory.

    It is on the cache's file system, so that it can contain hard links to cache entries, and because /tmp may be a
    RAM disk.
    """
    process_directory = _reserve_process_directory(get_cache_directory().resolve() / "scratch")
    process_directory.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=process_directory))


@cache
def _reserve_process_directory(scratch_root: Path) -> Path:
    """Lock a directory name for this process, and delete the stale, unlocked directories of killed processes."""
    scratch_root.mkdir(parents=True, exist_ok=True, mode=0o700)
    for path in scratch_root.iterdir():
        if path.suffix != ".lock":
            with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
                _remove_process_directory(path)
    process_directory = scratch_root / uuid.uuid4().hex
    lock = FileLock(process_directory.with_suffix(".lock"), thread_local=False)
    lock.acquire()
    atexit.register(lock.release)
    atexit.register(_remove_process_directory, process_directory)
    return process_directory


def _remove_process_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.with_suffix(".lock").unlink(missing_ok=True)
