"""The arguments of `trainer init`, and the properties of the data that several recipes use."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer_cli.data.schema import TargetKind
from trainer_cli.data.sources.paths import exclude_documentation, find_files, find_table_files, get_format_suffix
from trainer_cli.data.streams.shard_files import contains_shards, find_shards
from trainer_cli.data.tables.column_names import complete_column_names
from trainer_cli.data.tables.layout import ReadOptions, detect_csv_layout
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES, RawTable
from trainer_cli.recipes.stages import PreviousStage
from trainer_cli.storage.transfers import download_if_remote
from trainer_cli.utils.log import set_terminal_log_level

MAX_IN_MEMORY_TABLE_BYTES = 2**31  # The size on disk, above which a table is streamed.
TASK_NAMES: dict[TargetKind, str] = {"classes": "classification", "numbers": "regression", "tags": "multi_label"}


@dataclass(frozen=True)
class InitRequest:
    """The arguments of `trainer init`."""

    path: Path
    """The data argument as specified: a file, a directory, a glob or a URL."""
    run_directory: str
    """The value to write as `train.save_dir`."""
    targets: Sequence[str] = ()
    task: str | None = None
    pretrained: bool = False
    model: str | None = None
    source_options: Mapping[str, Any] = field(default_factory=dict)
    """The `OPTION=VALUE` arguments."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The domains' options that the user specified, by name."""
    previous_stage: PreviousStage | None = None
    """The saved model that `--model` names, in which case `model` is the name of its base."""
    _column_names_by_options: dict[str, list[str]] = field(default_factory=dict, init=False, compare=False)

    @property
    def target_type(self) -> TargetKind | None:
        """The type of target that `--task` implies, if it names a core task."""
        return next((target_type for target_type, name in TASK_NAMES.items() if name == self.task), None)

    @cached_property
    def streamed_format(self) -> str | None:
        """The format of the shards if the data is to be streamed, as tar files and very large tables are."""
        shards = find_shards(self.path) if contains_shards(self.path) else []
        if shards and (shards[0].format == "tar" or sum(shard.size for shard in shards) > MAX_IN_MEMORY_TABLE_BYTES):
            return shards[0].format
        return None

    @cached_property
    def local_path(self) -> Path:
        """The local copy of `path`. Reading this downloads remote data, so check that `files` is not empty first."""
        return download_if_remote(self.path)

    @cached_property
    def files(self) -> list[Path]:
        """The local files at `path`. It is empty for streamed data, which is never fully downloaded."""
        return [] if self.streamed_format else exclude_documentation(find_files(self.local_path))

    @cached_property
    def suffixes(self) -> list[str]:
        """The format suffix of each of `files`, such as `.csv` for `Sales.CSV.gz`."""
        return [get_format_suffix(file) for file in self.files]

    @property
    def is_array_archive(self) -> bool:
        """Whether the data is a single `.npz` file."""
        return self.suffixes == [".npz"]

    @property
    def is_table(self) -> bool:
        """Whether the data is to be read as an in-memory table, because of its suffix or because of `--target`."""
        if not self.files or self.is_array_archive:
            return False
        return bool(self.targets) or next(filter(None, self.suffixes), "") in TABLE_SUFFIXES

    def read_column_names(self, options: ReadOptions) -> list[str]:
        """Return the table's column names, which recipes share. Raises `InputError` if its header is unreadable."""
        key = repr(options)
        if key not in self._column_names_by_options:
            self._column_names_by_options[key] = self._read_header(find_table_files(self.local_path), options)
        return self._column_names_by_options[key]

    def _read_header(self, files: list[Path], options: ReadOptions) -> list[str]:
        if get_format_suffix(files[0]) in (".csv", ".tsv"):  # Loading even one row of a wide table takes a second.
            return complete_column_names(list(detect_csv_layout(files[0], options, files[0]).names))
        with set_terminal_log_level(), closing(RawTable(str(self.local_path), nested=True, max_rows=1)) as table:
            return table.read_files(files, options).column_names

    def get_pretrained_model(self, default_name: str) -> str | None:
        """Return the value of `--model`, else `default_name` if `--pretrained` is set, else None."""
        return self.model or (default_name if self.pretrained else None)
