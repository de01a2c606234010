"""The recipes for a table in memory, and for one that is streamed from shards."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.schema import TimeSplit
from trainer_cli.config.yaml_io import dump_yaml, format_inline_key, format_inline_value
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.time_split_summary import TimeSeries, find_time_series
from trainer_cli.domains.tabular.labelled_table import LabelledTable
from trainer_cli.domains.tabular.recipes.hyperparameters import compute_hyperparameters
from trainer_cli.domains.tabular.recipes.table_analysis import TableAnalysis, analyze_table, format_analysis
from trainer_cli.domains.tabular.recipes.time_clipping import choose_time_clipping
from trainer_cli.recipes.base import Match, Recipe, render_template
from trainer_cli.recipes.image_service import load_image_service
from trainer_cli.recipes.request import TASK_NAMES, InitRequest
from trainer_cli.recipes.sources import build_source, explain_option_syntax, format_stream_val_fraction
from trainer_cli.utils.log import escape_unprintable

_TEMPLATE = Path(__file__).with_name("table.yaml")
_STREAM_EPOCH_COUNT = 2
_MIN_REGULAR_FRACTION = 0.75  # Of the intervals between times. Business days have 0.8.
_MIN_GRID_DENSITY = 0.5
_REFIT_LINE = "  refit: true  # after validation, train again on all rows, so that the final model has the newest ones"
_CLIP_LINE = "\n  clip_quantiles: {}  # the target's level is short-lived, so later rows get that of a long period"
_FORECASTING_HINT = (
    "\nThe rows look like time series. This config predicts each row from its other columns. To forecast the next N "
    "steps from the target's history instead, run `init` with --horizon N."
)


class TableRecipe(Recipe):
    """Writes the tabular model, or an image model if the only input is a column of image files."""

    description = "a table"
    option_names = ("target", "task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        return Match.FORMAT if request.is_table else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        with explain_option_syntax("header=false or columns.age=category"):
            analysis = analyze_table(request.local_path, request)
        print(format_analysis(analysis))
        if _has_time_series(analysis):
            print(_FORECASTING_HINT)
        config = _render_config(request, analysis, {"type": "table", "path": str(request.local_path)})
        if isinstance(analysis.split.method, TimeSplit):
            return re.sub(r"^  num_passes: .*\n", rf"\g<0>{_REFIT_LINE}\n", config, count=1, flags=re.MULTILINE)
        return config


class TableShardsRecipe(Recipe):
    """Writes the `TableRecipe` config for a sample of the rows, with a streaming source."""

    description = "Parquet or JSON Lines shards too large for memory"
    option_names = TableRecipe.option_names
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        return Match.NONE if request.streamed_format in (None, "tar") else Match.FORMAT

    def build_config(self, request: InitRequest) -> str:
        location = {"type": "shards", "path": str(request.path)}
        source, _ = build_source("shards", location | {"target": request.targets or "label"}, {})
        sample, row_count = source.fitting_sample
        analysis = analyze_table(sample.path, request)
        analysis = replace(analysis, split=analysis.split.stream_choice or analysis.split)
        print(format_analysis(analysis))
        return _render_config(request, analysis, location, streamed_row_count=row_count)


def _has_time_series(analysis: TableAnalysis) -> bool:
    """Return whether one numeric target has nearly unique times within each series."""
    method = analysis.split.method
    table = analysis.labelled_table
    if analysis.target_type != "numbers" or len(analysis.target_names) != 1:
        return False
    if not isinstance(method, TimeSplit):
        return _has_regular_dates(table)
    series = find_time_series(table.get_population(), np.atleast_1d(method.time).tolist(), table.column_types)
    return _has_unique_times(series)


def _has_unique_times(series: TimeSeries) -> bool:
    return bool(series.columns) or len(np.unique(series.times)) >= 0.95 * len(series.times)


def _has_regular_dates(table: LabelledTable) -> bool:
    """Return whether the table has one date column, and its series have rows at many steps of a regular grid."""
    date_names = [name for name, column_type in table.column_types.items() if column_type == "date"]
    if len(date_names) != 1:
        return False
    days = np.unique(table.columns[date_names[0]].read_dates())
    intervals = np.diff(days[np.isfinite(days)])
    if len(intervals) < 2 or np.mean(intervals < 1.2 * intervals.min()) < _MIN_REGULAR_FRACTION:
        return False
    key_types = {name: column_type for name, column_type in table.column_types.items() if column_type != "number"}
    series = find_time_series(table.get_population(), date_names, key_types)
    grid_size = len(days) * len(np.unique(series.keys))
    return _has_unique_times(series) and len(series.times) >= _MIN_GRID_DENSITY * grid_size


def _render_config(
    request: InitRequest, analysis: TableAnalysis, location: Mapping[str, str], streamed_row_count: int | None = None
) -> str:
    spec = analysis.spec
    row_count = len(analysis.labelled_table.rows)
    task = TASK_NAMES[analysis.target_type] + _format_task_hint(spec)
    stream_validation = None if streamed_row_count is None else format_stream_val_fraction(streamed_row_count)
    image_encoder: Any = next(iter(spec.inputs.values())) if spec.is_single_image_input else None
    if image_encoder and image_encoder.size:
        images = load_image_service()
        size = image_encoder.size[0]
        validation_line = stream_validation or images.format_val_fraction(row_count)
        sources_yaml = _format_source(analysis, location, validation_line, image_size=size)
        return images.render_config(request, sources_yaml, task, row_count, size, image_encoder.pretrained)
    values = compute_hyperparameters(spec, row_count, _count_independent_groups(analysis))
    validation_line = values.pop("validation")
    if stream_validation:
        validation_line = stream_validation
        values |= {"epoch_count": _STREAM_EPOCH_COUNT, "repeat": 1}
    elif clip_quantiles := choose_time_clipping(analysis):
        values["model_options"] += _CLIP_LINE.format(dump_yaml(clip_quantiles, inline=True))
    values |= {"sources": _format_source(analysis, location, validation_line), "task": task}
    return render_template(_TEMPLATE, request, values)


def _format_source(
    analysis: TableAnalysis, location: Mapping[str, str], validation_line: str, image_size: int | None = None
) -> str:
    """Return the lines of the `data` section that describe the table, its columns and its split."""
    targets = analysis.target_names
    options = {**location, "target": targets if len(targets) > 1 else targets[0], **analysis.source_options}
    lines = ["train:"]
    for name, value in options.items():
        if name != "columns" and value is not None:
            text = dump_yaml(value, inline=True) if isinstance(value, dict) else format_inline_value(value)
            lines.append(f"  {name}: {text}")
    lines.append("  # The inferred type of each column. One that is just id, text or ignore is excluded.")
    lines.append("  columns:")
    column_values = dict(analysis.column_types)
    # With a single image column, the pretrained encoder is the model itself.
    excluded_fields = {"encoder"} if analysis.spec.is_single_image_input else set()
    for name, column in analysis.multimodal_columns.items():
        sized_column = column.model_copy(update={"size": image_size}) if image_size else column
        column_options = sized_column.model_dump(mode="json", exclude_unset=True, exclude=excluded_fields)
        column_values[name] = dump_yaml(column_options, inline=True)
    lines += [f"    {format_inline_key(name)}: {value}" for name, value in column_values.items()]
    split = analysis.split
    split_comment = f"  # {escape_unprintable(split.reason)}" if split.reason else ""
    return "\n  ".join([*lines, validation_line, f"split: {split.yaml_value}{split_comment}"])


def _count_independent_groups(analysis: TableAnalysis) -> int:
    """Return the number of groups that can be assigned to folds, or 0 for a time split, which allows no folds."""
    method = analysis.split.method
    if isinstance(method, TimeSplit):
        return 0
    group_keys = analysis.labelled_table.compute_split_keys(method)
    return len(analysis.labelled_table.rows if group_keys is None else np.unique(group_keys))


def _format_task_hint(spec: DataSpec) -> str:
    """Return a commented-out task option for an imbalanced or skewed target in `spec`, or an empty string."""
    target_encoder: Any = next(iter(spec.targets.values()))
    if spec.classes and len(spec.classes) == 2 and min(target_encoder.counts) < 0.2 * sum(target_encoder.counts):
        return "\n  # threshold: f1  # raises the rare class's recall; also a number, {recall: 0.9} or {precision: 0.9}"
    log_scale = getattr(target_encoder, "log_scale", None)
    if log_scale and np.max(log_scale.std) > 0.7:
        return "\n  # target_transform: log  # if an error of 10% matters as much for small values as for large ones"
    return ""
