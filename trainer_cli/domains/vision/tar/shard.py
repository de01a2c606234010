"""Indexing a WebDataset tar file. A sample consists of the members whose names are equal up to the first dot."""

import os
import tarfile
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trainer_cli.data.process_pool import WorkerError, get_shared_pool
from trainer_cli.data.sources.paths import is_system_file
from trainer_cli.data.streams.shard_files import ShardFile
from trainer_cli.data.streams.shard_order import Shard
from trainer_cli.errors import InputError

MemberRanges = dict[str, tuple[int, int]]  # For each suffix of a sample: the offset and size of its content.

_END_MARKER = bytes(2 * tarfile.BLOCKSIZE)


class _TarIndex(NamedTuple):
    samples: dict[str, MemberRanges]
    unsuffixed_names: list[str]


class TarShard(Shard):
    """An indexed tar file. `keys` and `member_ranges` have an entry for each sample.

    `unsuffixed_names` lists the members that belong to no sample, because their names have no dot.
    """

    is_read_into_memory = False

    def __init__(self, file: ShardFile) -> None:
        super().__init__(file)
        self._descriptor = os.open(self.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.inode = os.fstat(self._descriptor).st_ino
        try:
            samples, self.unsuffixed_names = self._load_index()
        except tarfile.TarError as error:
            raise self.build_corruption_error(error) from None
        self.keys = list(samples)
        self.member_ranges = list(samples.values())

    def __len__(self) -> int:
        return len(self.keys)

    def read_member(self, row: int, suffix: str) -> bytes:
        offset, size = self.member_ranges[row][suffix]
        return os.pread(self._descriptor, size, offset)

    def _load_index(self) -> _TarIndex:
        # Parsing headers holds the GIL for about as long as a GPU takes to train on the samples, so prefer a worker.
        index_samples = partial(_index_samples, self.path, self.file.location)
        pool = get_shared_pool()
        if pool:
            with suppress(WorkerError):
                return pool.run_call(index_samples, _TarIndex._make)
        return index_samples()


def read_byte_range(path: str, inode: int, offset: int, size: int) -> bytes:
    """Read a member in a process that has no `TarShard`. Raise `OSError` if `path` no longer has this `inode`."""
    with Path(path).open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise OSError(f"{path} was replaced after it was indexed: its inode is no longer {inode}.")
        return os.pread(file.fileno(), size, offset)


def _index_samples(path: Path, location: str) -> _TarIndex:
    unsuffixed_names = []
    samples: dict[str, MemberRanges] = {}
    contents_by_name: dict[str, tarfile.TarInfo] = {}
    for member in _read_headers(path):
        directory, separator, name = member.name.rpartition("/")
        stem, _, suffix = name.partition(".")
        # tar stores a repeated file as a hard link to its first occurrence.
        content = contents_by_name.get(member.linkname, member) if member.islnk() else member
        contents_by_name[member.name] = content
        if member.isdir() or is_system_file(name):
            continue
        if not suffix:
            unsuffixed_names.append(member.name)
            continue
        if not content.isfile():
            raise InputError(f"In the shard {location}, {member.name} is a link. Create the shard with `tar -h`.")
        member_ranges = samples.setdefault(directory + separator + stem, {})
        if suffix.lower() in member_ranges:
            raise InputError(f"The shard {location} contains {member.name} twice. Sample names must be unique.")
        member_ranges[suffix.lower()] = (content.offset_data, content.size)
    return _TarIndex(samples, unsuffixed_names)


def _read_headers(path: Path) -> list[tarfile.TarInfo]:
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        members = archive.getmembers()
        # tarfile treats a corrupt header, or truncation between two members, as the end of the archive.
        if os.pread(file.fileno(), len(_END_MARKER), archive.offset) != _END_MARKER:
            raise tarfile.ReadError(f"it is truncated after {len(members):,} files")
    return members
