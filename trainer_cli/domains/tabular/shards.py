"""Parquet and JSON Lines shards. The selected rows are copied to temporary files, which the `table` source reads."""

import glob
import mmap
import re
import shutil
import weakref
from abc import abstractmethod
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, cast

import duckdb
import numpy as np

from trainer_cli.config.schema import Component
from trainer_cli.data import limits
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.sources.base import Source
from trainer_cli.data.streams.shard_files import ShardFile
from trainer_cli.data.streams.shard_order import Shard, ShardSlice
from trainer_cli.data.streams.shard_reader import ShardReader
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.tabular.source import AnyColumn, TableSource
from trainer_cli.errors import InputError
from trainer_cli.storage.scratch import create_scratch_directory

_READ_BLOCK_BYTES = 2**24
_TEMPORARY_COPY_PATH = re.compile(r"/\S*/rows\.(jsonl|parquet)")
_TABLE_ONLY_OPTIONS = (
    "features",
    "columns",
    "weight",
    "label_separator",
    "decimal",
    "day_first",
    "label_case",
    "missing_values",
)
_TABLE_OPTIONS = (*_TABLE_ONLY_OPTIONS, "target", "keep")


class TableShard(Shard):
    """A shard whose rows can be copied to a file of the same format."""

    _checked_column_names: list[str] | None = None

    @abstractmethod
    def copy_rows(self, rows: np.ndarray, output_stem: Path) -> None:
        """Write the rows at the sorted indices `rows` to `output_stem` plus the format's suffix."""

    @abstractmethod
    def _list_reader_calls(self) -> list[str]:
        """Return SQL table functions that read `$file`. Later ones are slower, and may find more columns."""

    @property
    def partition_directories(self) -> list[str]:
        """The parent directories that define a column's value, such as `year=2024`."""
        return [directory for directory in Path(self.file.name).parent.parts if "=" in directory]

    def check_columns(self, required_names: list[str]) -> None:
        """Raise InputError if a column is missing. Merged with other shards, it would read as empty cells."""
        if required_names == self._checked_column_names:  # A shard has several slices in each round.
            return
        available_names = {normalize_name(directory.partition("=")[0]) for directory in self.partition_directories}
        for reader_call in self._list_reader_calls():
            description = self._execute_query(f"DESCRIBE FROM {reader_call}").fetchall()
            available_names |= {normalize_name(row[0]) for row in description}
            missing_names = [name for name in required_names if normalize_name(name) not in available_names]
            if not missing_names:
                self._checked_column_names = required_names
                return
        raise InputError(f"The shard {self.file.location} has no column '{missing_names[0]}'.")

    def _execute_query(self, query: str, **parameters: Any) -> duckdb.DuckDBPyConnection:
        try:
            return _get_connection().cursor().execute(query, parameters | {"file": glob.escape(str(self.path))})
        except (duckdb.Error, UnicodeDecodeError) as error:
            raise self.build_corruption_error(str(error).replace(str(self.path), self.file.name)) from None


class ParquetShard(TableShard):
    """One Parquet file."""

    def __init__(self, file: ShardFile) -> None:
        super().__init__(file)
        limits.check_parquet_file(self.path)
        self._row_count: int = self._execute_query("SELECT count(*) FROM read_parquet($file)").fetchall()[0][0]

    def __len__(self) -> int:
        return self._row_count

    def copy_rows(self, rows: np.ndarray, output_stem: Path) -> None:
        parameters = {"target": f"{output_stem}.parquet"}
        condition = f"file_row_number BETWEEN {rows[0]} AND {rows[-1]}"
        is_selected = np.zeros(rows[-1] - rows[0] + 1, np.uint8)
        is_selected[rows - rows[0]] = 1
        if not is_selected.all():  # Filtering by a bitmap preserves the row order, which a join would not.
            parameters["bitmap"] = (is_selected + ord("0")).tobytes().decode()
            condition += f" AND get_bit($bitmap::BIT, (file_row_number - {rows[0]})::INTEGER) = 1"
        reader_call = "read_parquet($file, file_row_number = true, hive_partitioning = false)"
        select_sql = f"SELECT * EXCLUDE (file_row_number) FROM {reader_call} WHERE {condition}"
        self._execute_query(f"COPY ({select_sql}) TO $target (COMPRESSION uncompressed)", **parameters)

    def _list_reader_calls(self) -> list[str]:
        return ["read_parquet($file, hive_partitioning = false)"]


class JsonLinesShard(TableShard):
    """One JSON Lines file, indexed by the byte offset of each row."""

    def __init__(self, file: ShardFile) -> None:
        super().__init__(file)
        line_offsets = [np.zeros(1, np.int64)]
        file_size = 0
        with self.path.open("rb") as stream:
            if stream.read(100).removeprefix(BOM_UTF8).lstrip().startswith(b"["):
                raise InputError(f"The shard {file.location} is one JSON array. Write one object on each line.")
            stream.seek(0)
            while block := stream.read(_READ_BLOCK_BYTES):
                line_offsets.append(file_size + 1 + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                file_size += len(block)
        offsets = np.concatenate([*line_offsets, [file_size]])
        # A blank line belongs to the preceding row.
        self._row_offsets = np.append(offsets[:-1][np.diff(offsets) > len("\r\n")], file_size)

    def __len__(self) -> int:
        return len(self._row_offsets) - 1

    def copy_rows(self, rows: np.ndarray, output_stem: Path) -> None:
        gap_indices = np.flatnonzero(np.diff(rows) > 1)
        starts = self._row_offsets[rows[[0, *gap_indices + 1]]].tolist()
        ends = self._row_offsets[rows[[*gap_indices, -1]] + 1].tolist()
        with self.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            lines = b"".join(content[start:end] for start, end in zip(starts, ends, strict=True))
        Path(f"{output_stem}.jsonl").write_bytes(lines.removeprefix(BOM_UTF8))

    def _list_reader_calls(self) -> list[str]:
        options = (
            "format = 'newline_delimited', ignore_errors = true, map_inference_threshold = -1, maximum_depth = 1, "
            "field_appearance_threshold = 0, hive_partitioning = false"
        )
        return [f"read_json($file, {options}, sample_size = {sample_size})" for sample_size in (10, -1)]


class TableShardReader(ShardReader):
    """Reads Parquet and JSON Lines shards with the options of the `table` source."""

    exclusive_options = _TABLE_ONLY_OPTIONS
    option_types: ClassVar[Mapping[str, Any]] = {"columns": dict[str, AnyColumn]}
    is_table = True

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        super().__init__(path, options)
        if not options.get("target"):
            raise InputError(f"{path} contains table shards, so `target` must name the column to predict.")
        self._table_options: dict[str, Any] = {name: options.get(name) for name in _TABLE_OPTIONS}

    @classmethod
    def get_file_source_config(cls, options: Mapping[str, Any], spec: DataSpec) -> Component:
        table_options = {name: value for name, value in options.items() if name in ("path", *_TABLE_OPTIONS)}
        return Component(type="table", **table_options)

    def open_shard(self, file: ShardFile) -> Shard:
        return ParquetShard(file) if file.format == "parquet" else JsonLinesShard(file)

    def build_source(self, slices: list[ShardSlice], display_name: str) -> Source:
        return build_table_source(slices, self._table_options, display_name)

    def parse_source(self, source: Source) -> None:
        cast(TableSource, source).profile  # noqa: B018  (The first access reads the files.)

    def check_slices(self, source: Source, slices: list[ShardSlice], spec: DataSpec) -> None:
        required_names = [*spec.get_used_columns(), *cast(TableSource, source).roles.targets]
        for shard, _ in slices:
            cast(TableShard, shard).check_columns(required_names)

    def count_unlabelled_rows(self, source: Source, spec: DataSpec) -> int:
        return int((~cast(TableSource, source).get_labelled_table_for_spec(spec).targets.is_present).sum())

    def compute_split_keys(self, source: Source, spec: DataSpec, columns: Sequence[str]) -> np.ndarray:
        labelled_table = cast(TableSource, source).get_labelled_table_for_spec(spec)
        return labelled_table.profile.table.hash_rows_stably(list(columns))[labelled_table.rows]

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        return TableSource(self.path, **self._table_options).has_multi_label_targets(has_binary_loss)

    def replace_temporary_paths(self, message: str, display_name: str) -> str:
        return _TEMPORARY_COPY_PATH.sub(lambda _: display_name, message)


@cache
def _get_connection() -> duckdb.DuckDBPyConnection:
    """Return the DuckDB connection that all shards share. Opening one is slower than reading a small shard."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "enable_external_file_cache": False})


def build_table_source(slices: list[ShardSlice], options: dict[str, Any], display_name: str) -> TableSource:
    """Copy `slices` to a temporary directory, and return a source over it. The directory is deleted with the source."""
    directory = create_scratch_directory()
    source = TableSource(directory, **options)
    weakref.finalize(source, shutil.rmtree, directory, ignore_errors=True)
    source.name = display_name
    source.is_entire_table = False
    for index, (shard, rows) in enumerate(cast(list[tuple[TableShard, np.ndarray]], slices)):
        output_stem = directory.joinpath(f"{index:05d}", *shard.partition_directories, "rows")
        output_stem.parent.mkdir(parents=True)
        shard.copy_rows(rows, output_stem)
    return source
