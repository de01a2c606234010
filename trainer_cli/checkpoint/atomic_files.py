"""Atomic writes: a killed process leaves either the old file or the complete new one."""

import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_cli.storage.scratch import create_scratch_directory
from trainer_cli.storage.transfers import upload_path
from trainer_cli.utils.urls import is_url

PARTIAL_PREFIX = ".partial-"
_NO_SYMLINK_ERRNOS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EIO)


def fsync_path(path: Path, drop_cache: bool = False) -> None:
    """Flush a file or directory to disk. With `drop_cache`, also release its pages from the page cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if drop_cache and sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, which may be a URL, unless the block raises."""
    if is_url(path):
        with create_staging_directory(path) as directory:
            yield directory / path.name
            publish_staged_path(directory / path.name, path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield partial_path
        fsync_path(partial_path)
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory from which `publish_staged_path` can move files to `path` or its siblings."""
    parent = create_scratch_directory() if is_url(path) else path.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent) as directory:
        yield Path(directory)


def publish_staged_path(staged_path: Path, target: Path) -> None:
    """Move a complete file or directory to `target`, or upload it if `target` is a URL."""
    if is_url(target):
        upload_path(staged_path, str(target))
        return
    for path in (staged_path, *staged_path.rglob("*")):
        if path.is_file():
            fsync_path(path)
    staged_path.replace(target)


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path`, in UTF-8."""
    with replace_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8")


def update_symlink(path: Path, target: str) -> None:
    """Atomically point the symlink `path` at its sibling `target`. It does nothing where symlinks are not supported."""
    if path.is_symlink() and str(path.readlink()) == target:
        return
    partial_path = path.with_name(PARTIAL_PREFIX + path.name)
    partial_path.unlink(missing_ok=True)
    try:
        partial_path.symlink_to(target)
    except OSError as error:
        if error.errno in _NO_SYMLINK_ERRNOS:  # The manifests have the same information.
            return
        raise
    partial_path.replace(path)
