"""The report's charts of the series with the highest backtest errors."""

import logging
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.domains.timeseries.continuation import check_known_covariates
from trainer_cli.domains.timeseries.task import Forecasting
from trainer_cli.domains.timeseries.windows import WindowRows
from trainer_cli.errors import InputError
from trainer_cli.inference.held_out import build_split_loaders
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.charts import create_axes, format_axis_ticks, render_svg
from trainer_cli.reports.runs import RunData
from trainer_cli.reports.sections import ReportContent, ReportContext
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.utils.log import escape_unprintable, log, set_terminal_log_level

_MAX_SERIES_COUNT = 12
_MAX_PLOTTED_BACKTESTS = 4
_INTERVAL_LEVEL = 0.8


def build_forecast_section(run: RunData, context: ReportContext) -> ReportContent | None:
    """Return a chart of the history, the backtests and the forecast of each of the worst series."""
    coverages = run.final_metrics.get("coverage_by_step")
    if coverages is None:
        return None
    content = ReportContent(charts={"Predictions": [_draw_coverage(coverages, context.title_prefix)]})
    try:
        with set_terminal_log_level(logging.ERROR):
            model = context.load_model()
            loader = cast(IndexedLoader, next(iter(build_split_loaders(model, run.final_split).values())))
    except InputError as error:
        log.info(f"The report has no charts of the series of {run.name}. {error}")
        return content
    rows = cast(WindowRows, loader.source)
    errors = _compute_series_errors(model, loader)
    tested_series = np.unique(rows.series)
    worst_series = tested_series[np.argsort(-errors[tested_series], kind="stable")][:_MAX_SERIES_COUNT]
    content.charts["Forecasts, from the highest backtest error"] = [
        _draw_series(model, loader, series, f"{context.title_prefix}MASE {errors[series]:.2f}")
        for series in worst_series
    ]
    return content


def _compute_series_errors(model: LoadedModel, loader: IndexedLoader) -> np.ndarray:
    """Return each series' mean MASE over its backtests, or NaN if that is undefined."""
    forward_pass = model.model_context.forward_pass
    evaluator = cast(Forecasting, forward_pass.task).build_evaluator()
    chunks = [
        forward_pass.task.collect_predictions(outputs, batch, 0) for batch, outputs in model.iterate_outputs(loader)
    ]
    predictions = Predictions.concatenate(chunks)
    postprocessing = forward_pass.context.postprocessing or PostprocessingParameters()
    errors = evaluator.compute_row_errors(
        predictions, evaluator.postprocess_outputs(predictions.outputs, postprocessing)
    )
    series = cast(WindowRows, loader.source).series[predictions.ids]
    return np.bincount(series, errors.numpy()) / np.bincount(series).clip(min=1)


def _draw_series(model: LoadedModel, loader: IndexedLoader, series: int, title: str) -> str:
    rows = cast(WindowRows, loader.source)
    encoder = rows.encoder
    schema = encoder.table_schema
    panel = rows.panel.select_series(np.array([series]))
    windows: list[int] = []
    for window in reversed(np.flatnonzero(rows.series == series).tolist()):  # Select windows that do not overlap.
        if not windows or rows.origins[window] + encoder.horizon <= rows.origins[windows[-1]]:
            windows.append(window)
    windows = windows[:_MAX_PLOTTED_BACKTESTS]
    name = escape_unprintable(", ".join(panel.keys[0]) or schema.target)[:40]
    axes = create_axes(f"{title}: {name}", 3.2)

    def get_times(positions: np.ndarray) -> np.ndarray:
        times = schema.frequency.to_times(panel.first_steps[0] + positions, panel.phases[0])
        local_times = times + schema.time_format.compute_utc_offsets(times)
        return local_times if schema.time_format.is_integer else local_times.astype("datetime64[s]")

    def plot_forecasts(window_loader: IndexedLoader, label: str, color: str) -> None:
        task = cast(Forecasting, model.model_context.forward_pass.task)
        for batch, outputs in model.iterate_outputs(window_loader, unbatched=True):
            times = get_times(
                cast(WindowRows, window_loader.source).origins[int(batch["id"])] + np.arange(encoder.horizon)
            )
            bounds = task.predict_interval(outputs, _INTERVAL_LEVEL)
            axes.fill_between(times, bounds["lower"][0], bounds["upper"][0], color=color, alpha=0.2)
            axes.plot(times, task.decode(outputs)["prediction"][0], ".-", color=color, markersize=2, label=label)
            label = ""

    history = np.arange(max(0, rows.origins[windows[-1]] - encoder.context_length), panel.history_lengths[0])
    axes.plot(
        get_times(history), panel.values[history, 0], ".-", color="black", linewidth=0.8, markersize=1, label="actual"
    )
    plot_forecasts(replace(loader, rows=torch.tensor(windows)), "backtest", "C0")
    try:
        check_known_covariates(encoder, panel, "")
        plot_forecasts(model.build_rows_loader(WindowRows.build_forecast_windows(encoder, panel)), "forecast", "C1")
    except InputError:
        axes.set_xlabel("The forecast is omitted, because it needs the known covariates.")
    format_axis_ticks(axes.yaxis)
    axes.tick_params("x", labelrotation=30)
    axes.legend(frameon=False, ncols=3)
    return render_svg(axes)


def _draw_coverage(coverages: list[Any], title_prefix: str) -> str:
    axes = create_axes(f"{title_prefix}Coverage of the 80% interval", 3.2)
    axes.plot(np.arange(1, len(coverages) + 1), np.array(coverages, float), ".-")
    axes.axhline(_INTERVAL_LEVEL, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="step of the horizon", ylim=(0, 1.02))
    return render_svg(axes)
