"""Forecasts as a long table, with one row for each series and step of the horizon."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, cast

import numpy as np
from pydantic import PlainValidator, WithJsonSchema

from trainer_cli.data.item_formats import FieldError, ItemFormat, LimitError
from trainer_cli.data.tables.column import Columns as TableColumns
from trainer_cli.data.tables.layout import MAX_COLUMNS, normalize_name
from trainer_cli.domains.timeseries.continuation import (
    add_future_covariates,
    check_known_covariates,
    list_unused_columns,
    read_continued_panel,
    warn_about_absent_series,
)
from trainer_cli.domains.timeseries.encoder import get_series_encoder
from trainer_cli.domains.timeseries.history_checks import warn_about_partial_last_step
from trainer_cli.domains.timeseries.interval_adaptation import compute_width_factors, scale_widths
from trainer_cli.domains.timeseries.panel import Panel
from trainer_cli.domains.timeseries.source import TimeSeriesSource
from trainer_cli.domains.timeseries.windows import WindowRows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.inference.held_out import ensure_postprocessing
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.overwrite_check import check_output_is_not_data
from trainer_cli.inference.prediction.predictor import PredictionRequest, Predictor
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.utils.log import log

_INTEGER_KEY = re.compile(r"0|-?[1-9]\d{0,14}")


class ForecastPredictor(Predictor):
    """Continues the stored history, or newer rows. Items are rows with the training table's columns."""

    option_names = ("interval", "future")

    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model)
        self.encoder = get_series_encoder(model.model_context.data.spec, "task.type: forecasting")

    @cached_property
    def _has_integer_keys(self) -> list[bool]:
        """For each series column, whether all of its training values are integers."""
        return list(map(_are_integers, zip(*self.encoder.keys, strict=True)))

    def predict_items(self, items: Sequence[Any], **options: Any) -> Columns:
        """Return the forecast of each series in `items`. Rows with no target supply the known covariates."""
        options.pop("probabilities", None)  # `Model.predict_raw` sets it to request all columns.
        return super().predict_items(items, **options)

    def iterate_item_predictions(self, items: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Columns]:
        panel = cast(WindowRows, self.model.encode_items(items)).panel
        return self.iterate_forecasts(panel, options, "Add rows with those columns and a null target.")

    def iterate_file_predictions(self, request: PredictionRequest) -> Iterator[Columns]:
        if request.keep_columns:
            raise InputError(f"--keep {request.keep_columns[0]} does not apply, since a forecast's rows are new.")
        if request.output_path and request.options.get("future"):
            check_output_is_not_data(request.output_path, request.options["future"], self.model.model_context.config)
        schema = self.encoder.table_schema
        if request.input_path or request.split:
            with cast(TimeSeriesSource, self.build_input_source(request)).open_columns() as columns:
                panel = read_continued_panel(self.encoder, columns)
                self._log_input(panel, columns)
        else:
            panel = self.encoder.stored_panel
            end = schema.format_end(panel)
            log.info(f"Continuing the training data, which ends at {end}. For newer rows, use --input.")
        warn_about_partial_last_step(schema, panel)
        if ended_count := int((panel.end_steps < panel.end_steps.max()).sum()):
            log.info(f"{ended_count:,} series end before {schema.format_end(panel)}, so their forecasts start earlier.")
        return self.iterate_forecasts(panel, request.options, "Specify a table of them with --future.")

    def _log_input(self, panel: Panel, columns: TableColumns) -> None:
        schema = self.encoder.table_schema
        trained_count = int((self.encoder.stored_panel.find_series(panel.keys) >= 0).sum())
        log.info(
            f"{columns.profile.table.name} has {len(panel.keys):,} series, of which {trained_count:,} are in the "
            "training data. Their stored history is prepended."
        )
        warn_about_absent_series(self.encoder, panel, columns.profile.table.name)
        unused_names = list_unused_columns(schema, columns, schema.covariates)
        if unused_names := [name for name in unused_names if normalize_name(name) != normalize_name(schema.target)]:
            log.info(f"Unused columns: {format_truncated_list(unused_names, 20)}.")

    def iterate_forecasts(self, panel: Panel, options: Mapping[str, Any], future_hint: str) -> Iterator[Columns]:
        """Yield the rows for batches of series. `future_hint` ends the error about missing known covariates."""
        encoder = self.encoder
        schema = encoder.table_schema
        if options.get("future"):
            with cast(TimeSeriesSource, self.model.build_source_for_path(options["future"])).open_columns() as columns:
                panel = add_future_covariates(encoder, panel, columns)
        check_known_covariates(encoder, panel, future_hint)
        ensure_postprocessing(self.model, for_intervals="interval" in options)
        is_adapted = "interval" in options
        width_factors = compute_width_factors(self.model, encoder, panel) if is_adapted else np.ones(len(panel.keys))
        key_columns = [
            np.array(list(map(int, values)) if has_integers and _are_integers(values) else values, object)
            for values, has_integers in zip(zip(*panel.keys, strict=True), self._has_integer_keys, strict=True)
        ]
        for batch, outputs in self.model.iterate_validated_outputs(WindowRows.build_forecast_windows(encoder, panel)):
            window_series = np.array(batch["id"].tolist())
            series = window_series.repeat(encoder.horizon)
            steps = panel.end_steps[window_series, None] + np.arange(encoder.horizon)
            index_columns = {
                name: keys[series].tolist() for name, keys in zip(schema.series_columns, key_columns, strict=True)
            }
            index_columns |= schema.format_steps(steps.ravel(), panel.phases[series])
            forecasts = self.decode_batch(batch, scale_widths(outputs, width_factors[window_series]), options)
            yield {
                **{f"input_{name}" if name in forecasts else name: values for name, values in index_columns.items()},
                **{name: list(itertools.chain.from_iterable(values)) for name, values in forecasts.items()},
            }

    def get_item_format(self) -> ItemFormat:
        schema = self.encoder.table_schema
        names = [*schema.series_columns, *schema.time_format.fields, schema.target]
        names += [covariate.name for covariate in schema.covariates]
        row_schema = {
            "type": "object",
            "description": "A row of a series. One with only the series columns continues the training data.",
            "properties": {name: {"type": ["string", "number", "boolean", "null"]} for name in names},
            "required": schema.series_columns,
        }
        item_type: Any = Annotated[Any, PlainValidator(_validate_row), WithJsonSchema(row_schema)]
        example = dict(zip(schema.series_columns, self.encoder.keys[0], strict=True))
        return ItemFormat(item_type, None if schema.get_covariates("known") else example, _check_column_count)


def _are_integers(values: Sequence[str]) -> bool:
    """Return whether converting each of a series column's values to an integer is lossless."""
    return all(map(_INTEGER_KEY.fullmatch, values))


def _validate_row(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise FieldError(f"A row must be an object of values by column name, not of type {type(row).__name__}.")
    if len(set(map(normalize_name, row))) < len(row):
        raise FieldError(
            f"Two of the keys {list(row)!r:.120} name the same column, since letter case and spacing are ignored."
        )
    for name, value in row.items():
        if isinstance(value, dict | list):
            raise FieldError(
                f"A cell must be a string, a number or null; got a {type(value).__name__}. Send one row for each time.",
                name,
            )
    return row


def _check_column_count(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    column_count = len({name for row in rows for name in row})
    if column_count > MAX_COLUMNS:
        raise LimitError(f"The rows have {column_count:,} columns, and the limit is {MAX_COLUMNS:,}.")
    return rows
