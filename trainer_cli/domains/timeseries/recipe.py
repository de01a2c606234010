"""The recipe for a table of time series, which `--horizon` selects."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.yaml_io import dump_yaml, format_inline_key, format_inline_value
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.totals import check_last_row_label
from trainer_cli.domains.timeseries import detection
from trainer_cli.domains.timeseries.encoder import get_series_encoder
from trainer_cli.domains.timeseries.history_checks import (
    check_covariates_do_not_reveal_rows,
    warn_about_partial_last_step,
)
from trainer_cli.domains.timeseries.schema import RowIndex
from trainer_cli.domains.timeseries.source import TimeSeriesSource
from trainer_cli.domains.timeseries.time_columns import TimeFormat
from trainer_cli.domains.timeseries.time_fields import infer_time_fields
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.base import Match, Recipe, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source, explain_option_syntax
from trainer_cli.utils.terminal_format import format_table

_TEMPLATE = Path(__file__).with_name("recipe.yaml")
_SMALL_TABLE_ROWS = 20_000  # A model may overfit a smaller table, so validation also selects the length of training.
_BACKTEST_HORIZON_COUNT = 200  # Over all series.
_MAX_BACKTEST_HORIZONS = 26  # For one series.
_MAX_HELD_OUT_FRACTION = 0.25
_TIME_COMMENTS = {
    "integer": "a step counter or a year, with no calendar",
    "unix_seconds": "Unix time in seconds",
    "unix_milliseconds": "Unix time in milliseconds",
    "hour_ending": "the end of the hour, from 1 to 24",
    **dict.fromkeys(["week", "year_week", "week_label"], "an ISO 8601 week"),
}
_GAP_COMMENTS = {
    "missing": "an absent row is an unknown value; `zero` if rows with a target of 0 are omitted",
    "zero": "the target is a count whose zeros have no rows, so an absent row is read as 0; otherwise `missing`",
}


class ForecastingRecipe(Recipe):
    """Writes the forecaster, with backtests at the end of each series and a refit on all rows."""

    description = "a table of time series"
    option_names = ("target", "task", "horizon", "time", "series", "known")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        is_requested = request.task == "forecasting" or "horizon" in request.options
        return Match.EXPLICIT if is_requested and request.is_table else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        if "horizon" not in request.options:
            raise InputError("--task forecasting needs --horizon, the number of time steps to forecast.")
        if request.task not in (None, "forecasting"):
            raise InputError(f"--horizon cannot be combined with --task {request.task}.")
        if len(request.targets) > 1:
            raise InputError(
                f"A forecast has one --target; got {list(request.targets)}. Stack those columns into one, with a "
                "series column that names each."
            )
        location = {"path": str(request.local_path), "horizon": request.options["horizon"]}
        names = {"target": "", "time": request.options.get("time") or list(request.targets) or ""}
        initial_source, user_options = build_source("time_series", location | names, request.source_options)
        with explain_option_syntax("encoding=cp1252 or day_first=true"), initial_source.open_columns() as columns:
            inferred_options, reasons = _infer_options(columns, request, initial_source)
            options = location | inferred_options | user_options | {"columns": inferred_options["columns"]}
            source, _ = build_source("time_series", options, {})
            schema, panel = source.infer_training_data(columns)
        if "gaps" not in user_options and detection.omits_zero_rows(panel):
            options["gaps"] = "zero"
            schema = schema.model_copy(update={"gaps": "zero"})
            check_covariates_do_not_reveal_rows(schema, panel)
            panel = panel.fill_gaps_with_zeros()
        warn_about_partial_last_step(schema, panel)
        source.training_data = (schema, panel)
        encoder = get_series_encoder(source.fit(np.arange(panel.has_target.sum()), "numbers"), "This recipe")
        options |= {"gaps": schema.gaps, "season_lengths": encoder.season_lengths}
        _print_summary(source, reasons, encoder.format_summary())
        values = _compute_training_values(source) | {"source": _format_source(options, "gaps" in user_options)}
        return render_template(_TEMPLATE, request, values)


def _infer_options(
    columns: Columns, request: InitRequest, initial_source: TimeSeriesSource
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the source options that name columns, and the reason for each covariate's role."""
    table = columns.profile.table
    check_last_row_label(table)
    detection.check_table_is_long(table)

    def resolve_names(option_name: str) -> list[str]:
        names = request.options.get(option_name) or np.atleast_1d(request.source_options.get(option_name, [])).tolist()
        is_list = len(names) == 1 and names[0] not in table.column_names
        return list(map(table.resolve_column_name, names[0].split(",") if is_list else names))

    roles = {table.resolve_column_name(name): role for name, role in initial_source.roles.items()}
    roles |= dict.fromkeys(resolve_names("known"), "known")
    targets = list(map(table.resolve_column_name, request.targets))
    series_columns = resolve_names("series")
    names = [name for name in table.column_names if name not in (*targets, *series_columns, *roles)]
    time_columns = resolve_names("time") or detection.find_time_columns(columns, names)
    names = [name for name in names if name not in time_columns]
    targets = targets or [name for name in names if columns.profile.infer_column_type(name) == "number"]
    if len(targets) != 1:
        raise InputError(
            f"Specify the column to forecast with --target. The candidates are {format_truncated_list(names, 40)}."
        )
    names = [name for name in names if name not in targets]
    time_fields = infer_time_fields(columns, time_columns, initial_source.time_type)
    series_columns = series_columns or detection.find_series_columns(columns, names, time_fields)
    timezone = initial_source.timezone or detection.find_timezone(columns, time_fields, series_columns)
    index = RowIndex.from_columns(columns, series_columns, TimeFormat.from_columns(columns, time_fields, timezone))
    future_rows = detection.find_future_rows(
        columns[targets[0]].get_presence_mask("number"), index, initial_source.horizon
    )
    reasons = dict.fromkeys(roles, "as specified")
    for name in names:
        if name not in series_columns:
            roles[name], reasons[name] = detection.infer_role(columns, name, index, future_rows)  # type: ignore[assignment]
    categorical_names = [
        name
        for name, role in roles.items()
        if role != "ignore" and columns.profile.is_numeric(name) and columns.profile.infer_column_type(name) != "number"
    ]
    options = {
        "target": targets[0],
        "time": time_columns if len(time_columns) > 1 else time_columns[0],
        "series": series_columns,
        "timezone": timezone,
        "categorical": categorical_names or None,
        "columns": roles,
    }
    return options, reasons


def _print_summary(source: TimeSeriesSource, reasons: dict[str, str], encoder_summary: str) -> None:
    schema, panel = source.training_data
    rows = [["column", "role", ""], [schema.target, "target", ""]]
    rows += [[name, "time", _TIME_COMMENTS.get(field, "")] for name, field in schema.time_format.fields.items()]
    rows += [[name, "series", ""] for name in schema.series_columns]
    rows += [[name, role, reasons[name]] for name, role in source.roles.items()]
    lengths = panel.history_lengths
    missing_fraction = 1 - panel.has_target.sum() / lengths.sum()
    print(f"{format_table(rows)}\n\n{encoder_summary}.")
    length_range = " to ".join(f"{length:,}" for length in sorted({lengths.min(), lengths.max()}))
    earliest_series = int(panel.first_steps.argmin())
    print(f"The history runs from {schema.format_position(panel, earliest_series, 0)} to {schema.format_end(panel)}.")
    print(f"Each series has {length_range} steps, and {missing_fraction:.1%} of the targets are missing.")
    if schema.gaps == "zero":
        print("An absent row is read as a target of 0 (`gaps: zero`).")
    elif gap_count := panel.count_gaps().sum():
        print(f"Absent rows ({gap_count:,}) are read as unknown. If their target is 0, pass gaps=zero to `init`.")
    if schema.get_covariates("past"):
        print("If a column is known in advance, as a promotion is, name it with --known COLUMN.")


def _compute_training_values(source: TimeSeriesSource) -> dict[str, Any]:
    """Return the template's values for the length of training and of the backtests."""
    _, panel = source.training_data
    horizon = source.horizon
    horizon_count = np.clip(_BACKTEST_HORIZON_COUNT / len(panel.keys), 4 / 3, _MAX_BACKTEST_HORIZONS)
    held_out_steps = int(
        max(horizon, min(horizon_count * horizon, _MAX_HELD_OUT_FRACTION * np.median(panel.history_lengths)))
    )
    times = source.compute_split_times()
    held_out_count = int((times >= -held_out_steps).sum())
    window_count = max(1, len(times) - held_out_count - len(panel.keys))
    is_small = len(times) < _SMALL_TABLE_ROWS
    step_count = (100 if is_small else 80) * math.ceil(len(times) ** 0.2)
    batch_size = 128 if is_small else 256
    fraction = held_out_count / len(times)
    decimals = 3 - math.floor(math.log10(fraction))
    return {
        "step_count": step_count,
        "validation_interval": step_count // 4 if is_small else "null",
        "val_fraction": f"{math.floor(fraction * 10**decimals) / 10**decimals:.{decimals}f}",
        "held_out_steps": held_out_steps,
        "batch_size": batch_size,
        "learning_rate": 0.002 if is_small else 0.0008,
        "repeat": math.ceil(step_count * batch_size / window_count),
    }


def _format_source(options: dict[str, Any], has_configured_gaps: bool) -> str:
    comments = {
        "horizon": "the steps to forecast",
        "gaps": "" if has_configured_gaps else _GAP_COMMENTS[options["gaps"]],
        "timezone": "an hour repeats when daylight saving time ends",
    }
    lines = ["type: time_series"]
    for name, value in options.items():
        if name != "columns" and value is not None:
            text = dump_yaml(value, inline=True) if isinstance(value, dict) else format_inline_value(value)
            lines.append(f"{name}: {text}  # {comments[name]}" if comments.get(name) else f"{name}: {text}")
    if options["columns"]:
        lines.append("columns:  # each covariate is past, known (in advance), static, or ignore")
        lines += [f"  {format_inline_key(name)}: {role}" for name, role in options["columns"].items()]
    return "\n    ".join(lines)
