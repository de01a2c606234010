"""The `table` source: CSV, TSV, Parquet, JSON Lines, workbooks and in-memory data frames."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
from pydantic import AfterValidator, BaseModel, Discriminator, Field, Tag

from trainer_cli import registry
from trainer_cli.config.schema import SplitChoice, SplitMethod, TimeSplit, TrainerConfig
from trainer_cli.data.images import IMAGE_SUFFIXES, BaseImageEncoder
from trainer_cli.data.item_formats import ItemFormat
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source, list_op_columns
from trainer_cli.data.sources.paths import find_files, find_table_files, list_partition_directories
from trainer_cli.data.splits import Population
from trainer_cli.data.tables import totals
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.frames import is_frame
from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.data.tables.missing_values import MissingValues
from trainer_cli.data.tables.options import MissingValuesOption
from trainer_cli.data.tables.raw_table import IN_MEMORY_TABLE_NAME, TABLE_SUFFIXES, RawTable
from trainer_cli.data.tables.record_columns import RecordRow
from trainer_cli.data.tables.record_table import RecordTable
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.data.tables.workbooks import WORKBOOK_SUFFIXES, digest_sheet
from trainer_cli.domains.tabular.column_checks import ColumnChecker
from trainer_cli.domains.tabular.column_roles import UNUSED_COLUMN_TYPES, ColumnRoles
from trainer_cli.domains.tabular.encoders.numbers import NumberEncoder
from trainer_cli.domains.tabular.histograms import count_column_bins
from trainer_cli.domains.tabular.labelled_table import LabelledTable
from trainer_cli.domains.tabular.multimodal_columns import ImageColumn, MultimodalColumn, digest_images
from trainer_cli.domains.tabular.record_columns import build_record_columns
from trainer_cli.domains.tabular.row_encoding import encode_rows
from trainer_cli.domains.tabular.row_format import build_row_format
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files, digest_values

_CELLS_PER_CHUNK = 4_000_000
_MIN_ROWS_PER_CHUNK = 1024
_PREDICTION_MEMORY_LIMIT = "500MB"


def _validate_column_type(column_type: str) -> str:
    custom_encoders = [name for name in registry.list_names("encoder") if not registry.is_built_in("encoder", name)]
    valid_types = ["number", "category", "date", "vector", *UNUSED_COLUMN_TYPES, *custom_encoders]
    if column_type not in valid_types:
        raise ValueError(f"Input should be one of {', '.join(valid_types)}, not '{column_type}'")
    return column_type


ColumnType = Annotated[str, AfterValidator(_validate_column_type)]
AnyColumn = Annotated[
    Annotated[ColumnType, Tag("")] | Annotated[MultimodalColumn, Tag("options")],
    Discriminator(lambda value: "options" if isinstance(value, dict | BaseModel) else ""),
]


@declare_capabilities(Capability.BUILT_IN)
class TableSource(Source):
    """CSV, TSV, Parquet, JSON Lines or a workbook, or a glob of them. `columns` sets the type of each column.

    `keep` adds a column's raw text to the batch, and `weight` names a column of sample weights. `missing_values` lists
    cells to read as empty, for all columns or by column name. `allow_empty` lists the features that may be mostly
    empty in a file, and `allow_shift` those whose distribution may differ from the training data's. `skip_lines` lists
    the prefixes of lines to skip, and `quote: false` reads quotes literally.
    """

    path_options = ("path", "columns.*.root")
    file_options = ("separator",)  # Another file may have been written by another program.
    is_table = True

    def __init__(
        self,
        path: Path,
        target: str | Annotated[list[str], Field(min_length=1)],
        features: list[str] | None = None,
        columns: dict[str, AnyColumn] | None = None,
        keep: list[str] | None = None,
        weight: str | None = None,
        label_separator: Annotated[str, Field(min_length=1)] | None = None,
        header: bool | list[str] | None = None,
        sheet: str | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        label_case: Literal["keep", "ignore"] | None = None,
        encoding: str = "utf-8",
        quote: bool | None = None,
        skip_lines: list[Annotated[str, Field(min_length=1)]] | None = None,
        missing_values: MissingValuesOption | None = None,
        allow_empty: list[str] | None = None,
        allow_shift: list[str] | None = None,
    ) -> None:
        self.path = path
        self.name = str(path)
        self.items: Any = None  # A data frame or a list of mappings. If it is set, it is read instead of the files.
        columns = columns or {}
        self.roles = ColumnRoles(
            targets=[target] if isinstance(target, str) else target,
            features=features,
            columns={name: setting for name, setting in columns.items() if isinstance(setting, str)},
            keep=keep or [],
            weight=weight,
            label_separator=label_separator,
            keep_case=None if label_case is None else label_case == "keep",
        )
        self.roles.add_multimodal_columns(
            {name: setting for name, setting in columns.items() if not isinstance(setting, str)}
        )
        self.read_options = ReadOptions(
            encoding, separator, header, sheet, quote=quote, skip_lines=tuple(skip_lines or ())
        )
        self.missing_values = MissingValues(missing_values)
        self.is_entire_table = True  # It is false for a block of shards, in which any column may be empty.
        self._allow_empty = allow_empty or []
        self._allow_shift = allow_shift or []
        self._time_columns: list[str] = []  # Later rows are expected to have other values in them.
        date_order = {True: "day_first", False: "month_first", None: None}[day_first]
        self._configured_formats = {"number": decimal, "date": date_order}
        self._labelled_tables: dict[TargetKind, LabelledTable] = {}
        self._split_method: SplitMethod | None = None

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
        keep = [*(options.get("keep") or []), *list_op_columns(config)]
        return super().resolve_options(options, config) | {"keep": keep}

    @classmethod
    def normalizes_inputs(cls, options: Mapping[str, Any]) -> bool:
        """Return whether `options` have no image column. The encoders standardize all other columns."""
        settings = (options.get("columns") or {}).values()
        return not any(isinstance(setting, Mapping) and setting.get("kind") == "image" for setting in settings)

    def fingerprint(self) -> str:
        files = find_table_files(self.path)
        if not all(file.suffix.lower() in WORKBOOK_SUFFIXES for file in files):
            return digest_files(files)
        read_options = replace(self.read_options, expected=self.roles.targets)
        return digest_values([digest_sheet(file, read_options) for file in files])

    def compute_extra_fingerprints(self) -> dict[str, str]:
        partitions = list_partition_directories(self.path, find_table_files(self.path))
        fingerprints = {"partitions": digest_values(partitions)} if partitions else {}
        for name, options in self.roles.multimodal.items():
            if isinstance(options, ImageColumn):
                column = Columns(self.profile, range(self.profile.table.row_count))[name]
                images = options.resolve_images(column, column.get_presence_mask("text"))
                fingerprints[f"columns.{name}"] = digest_images(images)
        return fingerprints

    @cached_property
    def profile(self) -> TableProfile:
        """The labelled data's profile. The first access reads the files, and `load` releases them."""
        return self._read_profile(replace(self.read_options, expected=self.roles.targets))

    def _read_profile(self, read_options: ReadOptions, memory_limit: str | None = None) -> TableProfile:
        if self.items is None:
            files = find_table_files(self.path)
            partitions = list_partition_directories(self.path, files)
            table = RawTable(self.name, memory_limit).read_files(files, read_options, partitions)
        else:
            table = _read_items(self.items)
        return TableProfile(table, self._configured_formats, self.missing_values)

    def get_labelled_table(self, target_kind: TargetKind) -> LabelledTable:
        """Return the table with its target columns interpreted as `target_kind`. The result is cached."""
        if target_kind not in self._labelled_tables:
            self._labelled_tables[target_kind] = LabelledTable(self.profile, self.roles, target_kind)
        return self._labelled_tables[target_kind]

    def get_labelled_table_for_spec(self, spec: DataSpec) -> LabelledTable:
        """Return the table with its target columns interpreted as they were when `spec` was fitted."""
        if "raw" in self._labelled_tables:
            return self._labelled_tables["raw"]
        if spec.classes:
            return self.get_labelled_table("classes")
        return self.get_labelled_table("tags" if spec.tags else "numbers")

    def get_column_types(self) -> dict[str, str]:
        """Return the configured or inferred type of each candidate feature column."""
        return self.roles.get_column_types(self.profile)

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        return self.roles.label_separator is not None or (has_binary_loss and len(self.roles.targets) > 1)

    def population(self, target_kind: TargetKind) -> Population:
        return self.get_labelled_table(target_kind).get_population()

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        return self.get_labelled_table(target_kind).choose_split()

    def bind_config(self, config: TrainerConfig) -> None:
        if isinstance(config.data.split, TimeSplit):
            self._time_columns = config.data.split.columns

    def set_split_method(self, method: SplitMethod) -> None:
        self._split_method = method

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        for name in (*self.missing_values.column_names, *self._allow_empty, *self._allow_shift):
            self.profile.table.get_sql_name(name)  # It raises InputError for a misspelled name.
        spec = self.get_labelled_table(target_kind).fit(training_rows, self._split_method)
        if self.read_options.header is False:
            return spec.replace(table_columns=self.profile.table.column_names)
        return spec

    def load(self, spec: DataSpec) -> Rows:
        """Return the samples, and free the raw values, which can be several times larger than the tensors."""
        with closing(self.profile.table):
            labelled_table = self.get_labelled_table_for_spec(spec)
            rows = labelled_table.load(spec)
            self._build_column_checker(spec).check_columns(labelled_table.columns)
        del self.profile
        self._labelled_tables.clear()
        return rows

    def _build_column_checker(self, spec: DataSpec) -> ColumnChecker:
        allow_shift = [*self._allow_shift, *self._time_columns]
        return ColumnChecker(spec.inputs if self.is_entire_table else {}, self._allow_empty, allow_shift)

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        if spec.is_single_image_input and _contains_only_images(self.path):
            yield from _build_image_source(self.path, spec).load_unlabelled_rows(spec)
            return
        checker = self._build_column_checker(spec)
        for columns in self._iterate_unlabelled_chunks(spec):
            rows = encode_rows(columns, spec, self.roles.keep, self.roles.multimodal)
            _check_no_total_rows(columns, spec)
            checker.check_columns(columns)
            yield rows

    def count_histogram_bins(self, spec: DataSpec) -> dict[str, np.ndarray]:
        counts = {name: np.zeros(histogram.bin_count, np.int64) for name, histogram in spec.histograms.items()}
        for columns in self._iterate_unlabelled_chunks(spec):
            for name, histogram in spec.histograms.items():
                counts[name] += count_column_bins(columns[name], spec.inputs[name], histogram)
            _check_no_total_rows(columns, spec)
        return counts

    def _iterate_unlabelled_chunks(self, spec: DataSpec) -> Iterator[Columns]:
        header = self.read_options.header
        if header is False and spec.table_columns:
            header = spec.table_columns
        read_options = replace(
            self.read_options, header=header, expected=list(spec.inputs), optional=self.roles.targets
        )
        profile = self._read_profile(read_options, _PREDICTION_MEMORY_LIMIT)
        with closing(profile.table) as table:
            totals.check_last_prediction_row(table)
            chunk_size = max(_MIN_ROWS_PER_CHUNK, _CELLS_PER_CHUNK // len(table.column_names))
            for start in range(0, table.row_count, chunk_size):
                yield Columns(profile, range(start, min(start + chunk_size, table.row_count)))

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        if spec.is_single_image_input and not is_frame(items) and not isinstance(items[0], Mapping | RecordRow):
            return _build_image_source(self.path, spec).from_items(items, spec)
        record_columns = build_record_columns(items, spec, self._build_record_table)
        if record_columns is not None:
            return encode_rows(record_columns, spec, self.roles.keep, self.roles.multimodal)
        profile = TableProfile(_read_items(items), self._configured_formats, self.missing_values)
        with closing(profile.table) as table:
            return encode_rows(Columns(profile, range(table.row_count)), spec, self.roles.keep, self.roles.multimodal)

    def get_item_format(self, spec: DataSpec) -> ItemFormat:
        return build_row_format(spec, self.roles.keep, self._build_record_table)

    def _build_record_table(self, records: Sequence[Mapping[str, Any]]) -> RecordTable:
        return RecordTable(records, self._configured_formats, self.missing_values)


def _check_no_total_rows(columns: Columns, spec: DataSpec) -> None:
    """Raise InputError for a summary row, if `columns` span the table. Only parsed columns are searched."""
    table = columns.profile.table
    if len(columns.rows) == table.row_count:
        names = filter(columns.__contains__, spec.get_input_encoders(NumberEncoder))
        totals.check_no_total_rows(table, [columns[name].numbers() for name in names], needs_label=True)


def _read_items(items: Any) -> RawTable:
    table = RawTable(IN_MEMORY_TABLE_NAME)
    return table.read_frame(items) if is_frame(items) else table.read_records(items)


def _contains_only_images(path: Path) -> bool:
    if not path.is_dir() and path.suffix.lower() not in IMAGE_SUFFIXES:
        return False
    return not any(file.suffix.lower() in TABLE_SUFFIXES for file in find_files(path))


def _build_image_source(path: Path, spec: DataSpec) -> Source:
    """Return a source of image files, for a model whose only input is an image and so needs no table."""
    encoder = cast(BaseImageEncoder, next(iter(spec.inputs.values())))
    return registry.resolve_component("source", "image_folder")(path, encoder.size, encoder.fit, encoder.channels)
