"""The interface through which the `shards` source reads a file format. Domains register implementations."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from trainer_cli import registry
from trainer_cli.config.schema import Component
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.sources.base import Source
from trainer_cli.data.streams.shard_files import ShardFile
from trainer_cli.data.streams.shard_order import Shard, ShardSlice
from trainer_cli.errors import InputError


class ShardReader(ABC):
    """Opens shards, and presents slices of them as an ordinary source.

    A reader is registered as a `shard_reader` under each name in `SHARD_FORMATS` that it supports.

    Attributes:
        exclusive_options: The options of the `shards` source that apply only to this reader's formats.
        option_types: The annotations of those options whose types the reader's domain defines.
        is_table: Whether samples are rows with named columns.
    """

    exclusive_options: ClassVar[tuple[str, ...]] = ()
    option_types: ClassVar[Mapping[str, Any]] = {}
    is_table: ClassVar[bool] = False

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        """`path` and `options` are those of the `shards` source, with None for an option that is not set."""
        self.path = path
        self.options = options

    @classmethod
    @abstractmethod
    def get_file_source_config(cls, options: Mapping[str, Any], spec: DataSpec) -> Component | None:
        """Return the source that reads unsharded files for `spec`, or None if `spec` is not from this reader."""

    @abstractmethod
    def open_shard(self, file: ShardFile) -> Shard:
        """Download and index `file`. It is called from background threads."""

    @abstractmethod
    def build_source(self, slices: list[ShardSlice], display_name: str) -> Source:
        """Return a source of the samples in `slices`. Its error messages refer to them as `display_name`."""

    def parse_source(self, source: Source) -> None:  # noqa: B027
        """Read a lazy source from `build_source` now, so that an error can be attributed to its shard."""

    def check_slices(self, source: Source, slices: list[ShardSlice], spec: DataSpec) -> None:  # noqa: B027
        """Raise `InputError` if a shard in `slices` is missing a field that `spec` needs."""

    def count_unlabelled_rows(self, source: Source, spec: DataSpec) -> int:
        """Return the number of samples that `source.load` skips because they have no target."""
        return 0

    def compute_split_keys(self, source: Source, spec: DataSpec, columns: Sequence[str]) -> np.ndarray:
        """Return a uint64 hash of `columns` for each labelled row, which is independent of the row's shard.

        It is called only if `is_table` is set.
        """
        raise NotImplementedError

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        """Return whether the options imply multi-label targets."""
        return False

    def replace_temporary_paths(self, message: str, display_name: str) -> str:
        """Return `message` with `display_name` in place of the paths of any temporary copies of shards."""
        return message


def list_reader_types() -> list[type[ShardReader]]:
    """Return the distinct classes that are registered as a `shard_reader`."""
    return list(dict.fromkeys(map(_resolve_reader_type, registry.list_names("shard_reader"))))


def get_option_type(option_name: str) -> Any:
    """Return the annotation that a reader declares for the option `option_name` of the `shards` source."""
    option_types = ChainMap(*(dict(reader_type.option_types) for reader_type in list_reader_types()))
    return option_types[option_name]


def create_shard_reader(shard_format: str, path: Path, options: Mapping[str, Any]) -> ShardReader:
    """Return the reader for `shard_format`. Raises `InputError` if an option of another format is set."""
    reader_type = _resolve_reader_type(shard_format)
    for other_type in list_reader_types():
        for name in other_type.exclusive_options:
            if name not in reader_type.exclusive_options and options[name] is not None:
                raise InputError(
                    f"{path} contains {shard_format} files, which do not support the option `{name}`, "
                    f"but it is set to {options[name]!r}."
                )
    return reader_type(path, options)


def _resolve_reader_type(shard_format: str) -> type[ShardReader]:
    return cast(type[ShardReader], registry.resolve_component("shard_reader", shard_format))
