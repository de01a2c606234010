"""The `time_series` source: a long table with a time column, any series columns, a target and covariates."""

import zoneinfo
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import AfterValidator, Field

from trainer_cli.config.schema import SplitChoice, SplitMethod, TimeSplit
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.sources.paths import find_table_files, list_partition_directories
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.frames import is_frame
from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.data.tables.missing_values import MissingValues
from trainer_cli.data.tables.options import MissingValuesOption
from trainer_cli.data.tables.raw_table import IN_MEMORY_TABLE_NAME, RawTable
from trainer_cli.data.tables.record_columns import RecordColumns, RecordRow
from trainer_cli.data.tables.record_table import RecordTable
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.data.tables.totals import check_last_row_label
from trainer_cli.domains.timeseries.continuation import read_continued_panel, warn_about_absent_series
from trainer_cli.domains.timeseries.encoder import SeriesEncoder, get_series_encoder
from trainer_cli.domains.timeseries.frequency import Frequency
from trainer_cli.domains.timeseries.history_checks import (
    check_covariates_do_not_reveal_rows,
    warn_about_partial_last_step,
)
from trainer_cli.domains.timeseries.panel import Panel
from trainer_cli.domains.timeseries.schema import Covariate, Role, RowIndex, SeriesSchema, check_no_duplicates
from trainer_cli.domains.timeseries.seasonality import select_season_lengths
from trainer_cli.domains.timeseries.time_columns import TimeFormat
from trainer_cli.domains.timeseries.time_fields import TimeType, infer_time_fields
from trainer_cli.domains.timeseries.windows import WindowRows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files, digest_values, hash_strings
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import mix_bits

StepCount = Annotated[int, Field(ge=1, le=5000)]


def _validate_timezone(name: str) -> str:
    if name not in zoneinfo.available_timezones():
        raise ValueError("Input should be an IANA time zone, such as Europe/Berlin")
    return name


@declare_capabilities(Capability.BUILT_IN)
class TimeSeriesSource(Source):
    """A table with one row for each series and time, from which `horizon` steps of `target` are forecast.

    `columns` gives each covariate's role, and `categorical` lists the numeric ones that are codes. `gaps` states what
    an absent row means. `time_type`, `season_lengths` and `context`, the steps that the networks read, are inferred by
    default. The other options are those of `table`.
    """

    path_options = ("path",)
    file_options = ("separator",)
    supports_folds = False
    selects_unseen_rows = True

    def __init__(
        self,
        path: Path,
        target: str,
        time: str | Annotated[list[str], Field(min_length=1)],
        horizon: StepCount,
        series: str | list[str] | None = None,
        columns: dict[str, Literal["past", "known", "static", "ignore"]] | None = None,
        categorical: list[str] | None = None,
        gaps: Literal["missing", "zero"] = "missing",
        time_type: TimeType | None = None,
        timezone: Annotated[str, AfterValidator(_validate_timezone)] | None = None,
        season_lengths: list[Annotated[int, Field(ge=2, le=5000)]] | None = None,
        context: Annotated[int, Field(ge=2, le=5000)] | None = None,
        header: bool | list[str] | None = None,
        sheet: str | None = None,
        separator: str | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        encoding: str = "utf-8",
        quote: bool | None = None,
        skip_lines: list[Annotated[str, Field(min_length=1)]] | None = None,
        missing_values: MissingValuesOption | None = None,
    ) -> None:
        self.path = path
        self.target = target
        self.time_columns = [time] if isinstance(time, str) else time
        self.series_columns = [series] if isinstance(series, str) else series or []
        self.horizon = horizon
        self.roles = columns or {}
        self.categorical_columns = categorical or []
        self.gaps = gaps
        self.time_type = time_type
        self.timezone = timezone
        self._season_lengths = season_lengths and sorted(set(season_lengths))
        self._context_length = context
        self._read_options = ReadOptions(encoding, separator, header, sheet, (), (), quote, tuple(skip_lines or ()))
        self._missing_values = MissingValues(missing_values)
        date_order = None if day_first is None else "day_first" if day_first else "month_first"
        self._formats = {"number": decimal, "date": date_order}

    def fingerprint(self) -> str:
        files = find_table_files(self.path)
        return digest_values(digest_files(files), list_partition_directories(self.path, files))

    @contextmanager
    def open_columns(self, items: Any = None) -> Iterator[Columns]:
        """Yield the columns of the files, or of `items`, which is a data frame or a list of mappings."""
        if items is not None and not is_frame(items):
            records = RecordTable(items, self._formats, self._missing_values)
            yield RecordColumns([RecordRow(records, index) for index in range(records.row_count)], {})
            return
        with closing(RawTable(str(self.path) if items is None else IN_MEMORY_TABLE_NAME)) as table:
            if items is None:
                files = find_table_files(self.path)
                options = replace(self._read_options, expected=self.series_columns or self.time_columns)
                table.read_files(files, options, list_partition_directories(self.path, files))
            else:
                table.read_frame(items)
            profile = TableProfile(table, self._formats, self._missing_values, has_type_option=False)
            yield Columns(profile, range(table.row_count))

    @cached_property
    def training_data(self) -> tuple[SeriesSchema, Panel]:
        """The schema that is inferred from the files, and their series."""
        with self.open_columns() as columns:
            schema, panel = self.infer_training_data(columns)
        warn_about_partial_last_step(schema, panel)
        return schema, panel

    def infer_training_data(self, columns: Columns) -> tuple[SeriesSchema, Panel]:
        """Return the schema and the series of `columns`. Raise `InputError` if they are not regular series."""
        table = columns.profile.table
        check_last_row_label(table)
        target = table.resolve_column_name(self.target)
        time_columns = list(map(table.resolve_column_name, self.time_columns))
        series_columns = list(map(table.resolve_column_name, self.series_columns))
        covariates = self._describe_covariates(columns, [target, *time_columns], series_columns)
        time_fields = infer_time_fields(columns, time_columns, self.time_type)
        time_format = TimeFormat.from_columns(columns, time_fields, self.timezone)
        index = RowIndex.from_columns(columns, series_columns, time_format)
        check_no_duplicates(columns[time_columns[0]], index, time_format, series_columns)
        frequency = Frequency.from_times(index.times, index.series, time_format.is_integer)
        if frequency is None:
            raise InputError(
                f"{table.name} has only one row for each series, so it has no time step. "
                f"Check the source's `series`, which is {series_columns}."
            )
        schema = SeriesSchema(
            target=target,
            decimal_mark=columns[target].get_value_format("number"),
            series_columns=series_columns,
            time_format=time_format,
            frequency=frequency,
            gaps=self.gaps,
            covariates=covariates,
        )
        return schema, self._read_training_panel(schema, columns, index)

    def _describe_covariates(
        self, columns: Columns, reserved_names: list[str], series_columns: list[str]
    ) -> list[Covariate]:
        table = columns.profile.table
        roles = {table.resolve_column_name(name): role for name, role in self.roles.items()}
        names = [*reserved_names, *series_columns, *(name for name in roles if name not in series_columns)]
        if repeated_names := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"The column '{repeated_names[0]}' is in more than one of the source's `target`, `time`, `series` and "
                "`columns`. List it in only one of them."
            )
        if unused_names := [name for name in table.column_names if name not in names]:
            log.info(f"Unused columns, which the source's `columns` omits: {format_truncated_list(unused_names, 20)}.")
        categorical_names = {*map(table.resolve_column_name, self.categorical_columns), *series_columns}
        return [
            Covariate.from_column(
                columns[name], role, name in categorical_names or not columns.profile.is_numeric(name)
            )
            for role in get_args(Role)
            for name in roles
            if roles[name] == role
        ]

    def _read_training_panel(self, schema: SeriesSchema, columns: Columns, index: RowIndex | None = None) -> Panel:
        panel = schema.read_panel(columns, index)
        has_history = panel.history_lengths > 0
        if panel.history_lengths.max() < 2:
            raise InputError(f"{columns[schema.target].location} needs at least two values in one series.")
        if not has_history.all():
            example = schema.format_series(panel.keys[has_history.argmin()])
            log.info(f"Skipped {(~has_history).sum():,} series with no '{schema.target}', such as {example}.")
            panel = panel.select_series(np.flatnonzero(has_history))
        if schema.gaps == "missing":
            return panel
        check_covariates_do_not_reveal_rows(schema, panel)
        return panel.fill_gaps_with_zeros()

    def population(self, target_kind: TargetKind) -> Population:
        """Return the observed targets. A sample's time is relative to the end of its series."""
        _, panel = self.training_data
        return Population(
            int(panel.has_target.sum()), times=lambda _: self.compute_split_times(), row_hashes=self._hash_observations
        )

    def compute_split_times(self) -> np.ndarray:
        """Return each target's negated distance from the end of its series, clipped to at most `-horizon`.

        The first half of each series is earlier than all other targets, so that it is never held out.
        """
        _, panel = self.training_data
        series, positions = panel.locate_cells(np.flatnonzero(panel.has_target))
        lengths = panel.history_lengths[series]
        return np.where(2 * positions < lengths, -np.inf, -np.maximum(lengths - positions, self.horizon))

    def _hash_observations(self) -> np.ndarray:
        _, panel = self.training_data
        cells = np.flatnonzero(panel.has_target)
        series, positions = panel.locate_cells(cells)
        hashes = hash_strings("\x1f".join(key) for key in panel.keys)[series]
        times = self.training_data[0].frequency.to_times(panel.first_steps[series] + positions, panel.phases[series])
        return mix_bits(mix_bits(hashes ^ times.view(np.uint64)) ^ panel.values[cells, 0].view(np.uint32))

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        return SplitChoice(TimeSplit(time=self.time_columns))

    def set_split_method(self, method: SplitMethod) -> None:
        if not (isinstance(method, TimeSplit) and np.atleast_1d(method.time).tolist() == self.time_columns):
            raise InputError(
                f"data.split={SplitChoice(method).yaml_value} cannot split time series, whose validation rows are the "
                "end of each series. Set data.split: auto."
            )

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        schema, panel = self.training_data
        season_lengths = self._season_lengths
        if season_lengths is None:
            season_lengths = select_season_lengths(schema.frequency, panel)
        cells = np.flatnonzero(panel.has_target)[training_rows]
        encoder = SeriesEncoder.fit(schema, panel, cells, self.horizon, season_lengths, self._context_length)
        return DataSpec(targets={schema.target: encoder})

    def load(self, spec: DataSpec) -> Rows:
        """Return the training windows, or for any other split, a backtest on the rows after the training data."""
        encoder = get_series_encoder(spec, "A time series source")
        if self.split_name != "train":
            return self._load_backtest(encoder)
        schema, panel = self.training_data
        if schema != encoder.table_schema:  # The category codes are those of an initial model.
            with self.open_columns() as columns:
                panel = self._read_training_panel(encoder.table_schema, columns)
        return WindowRows.build_training_windows(encoder, panel, panel.has_target)

    def _load_backtest(self, encoder: SeriesEncoder) -> Rows:
        with self.open_columns() as columns:
            columns.profile.table.get_sql_name(encoder.table_schema.target)  # It raises InputError if there is none.
            panel = read_continued_panel(encoder, columns)
        warn_about_absent_series(encoder, panel, str(self.path))
        warn_about_partial_last_step(encoder.table_schema, panel)
        stored_panel = encoder.stored_panel
        last_horizons = np.maximum(panel.history_lengths - encoder.horizon, (panel.history_lengths + 1) // 2)
        cutoffs = encoder.find_training_ends(panel, last_horizons)
        series, positions = panel.locate_cells(np.arange(len(panel.values)))
        rows = WindowRows.build_backtest_windows(
            encoder, panel, panel.has_target & (positions >= cutoffs[series].clip(min=1))
        )
        if not len(rows):
            end = encoder.table_schema.format_position(stored_panel, 0, stored_panel.history_lengths[0] - 1)
            raise InputError(
                f"{self.path} has no rows to evaluate: they must be later than the training data, in which "
                f"{encoder.table_schema.format_series(stored_panel.keys[0])} ends at {end}."
            )
        matches = stored_panel.find_series(panel.keys)  # The stored history is too short for the MASE denominators.
        rows.error_scales[matches >= 0] = np.array(encoder.error_scales)[matches[matches >= 0]]
        return rows

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        """Return one window for each series in the rows `items`."""
        encoder = get_series_encoder(spec, "A time series source")
        with self.open_columns(items) as columns:
            return WindowRows.build_forecast_windows(encoder, read_continued_panel(encoder, columns))
