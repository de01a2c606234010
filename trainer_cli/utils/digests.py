"""Non-cryptographic digests for detecting changes in settings and files."""

import hashlib
import io
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer_cli.utils.cache import load_or_create_entry

_MIN_CACHED_DIGEST_BYTES = 256 * 2**20
_TIMESTAMP_RESOLUTION_SECONDS = 2
_SAMPLED_BLOCK_BYTES = 8192


def digest_bytes(content: Any) -> str:
    """Return the hex digest of `content`, which is any object that supports the buffer protocol."""
    return xxhash.xxh3_128_hexdigest(content)


def digest_values(*values: object) -> str:
    """Return the hex digest of `values` as JSON. An object that JSON cannot represent is converted with `str`."""
    return digest_bytes(json.dumps(values, sort_keys=True, default=str).encode())


def digest_file(path: Path | str) -> str:
    """Return the hex digest of a file's contents."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def digest_files(paths: Sequence[Path]) -> str:
    """Return one digest of the files' contents. For large files it is cached until their metadata changes."""

    def compute_digest() -> str:
        return digest_values([digest_file(path) for path in paths])

    stats = [path.stat() for path in paths]
    # A file that was modified within the timestamp resolution could change again and keep its timestamp.
    has_recent_change = any(time.time() - stat.st_ctime <= _TIMESTAMP_RESOLUTION_SECONDS for stat in stats)
    if has_recent_change or sum(stat.st_size for stat in stats) < _MIN_CACHED_DIGEST_BYTES:
        return compute_digest()
    key = digest_values(paths, [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    return load_or_create_entry(key, lambda file: file.write(compute_digest().encode()), Path.read_text)


def hash_file_samples(files: Iterable[Path | bytes]) -> np.ndarray:
    """Return a uint64 hash of each file's size and three blocks of its contents, which a rename does not change."""
    hashes = []
    for content in files:
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            hasher = xxhash.xxh3_64(seed=size)
            for offset in (0, size // 2, max(0, size - _SAMPLED_BLOCK_BYTES)):
                file.seek(offset)
                hasher.update(file.read(_SAMPLED_BLOCK_BYTES))
        hashes.append(hasher.intdigest())
    return np.array(hashes, np.uint64)


def hash_strings(strings: Iterable[str]) -> np.ndarray:
    """Return a uint64 hash of each string."""
    return np.fromiter((xxhash.xxh3_64_intdigest(string.encode(errors="replace")) for string in strings), np.uint64)
