"""Helpers for drawing SVG charts, and the training curves."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer_cli.reports.runs import RunData
from trainer_cli.utils.extras import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MAX_POINT_COUNT = 600
_MAX_CHART_COUNT = 24
_TITLES = {"loss": "Loss", "lr": "Learning rate", "samples_per_second": "Samples per second"}
_TRAIN_ONLY_METRICS = ("lr", "samples_per_second")
_TICK_UNITS = ((1e12, 1e12, "T"), (1e9, 1e9, "B"), (1e6, 1e6, "M"), (1e4, 1e3, "k"))  # Threshold, divisor, suffix.
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def use_chart_style() -> Iterator[None]:
    """Apply the report's matplotlib style to the charts that are drawn in the block."""
    # matplotlib warns about glyphs missing from its fonts, although the browser renders the text.
    with import_optional("matplotlib", "trainer report").rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def create_axes(title: str, height: float) -> Axes:
    """Return the axes of a new figure, `height` inches high."""
    axes = import_optional("matplotlib.figure", "trainer report").Figure((5, height), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontweight="bold")
    return axes


def get_run_color(run_index: int) -> str:
    """Return the colour of a run, which is the same in all charts."""
    return f"C{run_index % 10}"


def format_axis_ticks(axis: Axis) -> None:
    """Label large ticks with a suffix, as in 1.5M, instead of with a shared exponent."""
    axis.set_major_formatter(_format_tick)


def _format_tick(value: float, _position: float) -> str:
    for threshold, divisor, suffix in _TICK_UNITS:
        if abs(value) >= threshold:
            return f"{value / divisor:,.6g}{suffix}"
    return f"{value:,.6g}"


def render_svg(axes: Axes) -> str:
    """Return the figure of `axes` as an `<svg>` element, without metadata."""
    buffer = io.StringIO()
    figure: Any = axes.figure
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def draw_training_curves(runs: list[RunData]) -> list[str]:
    """Return one chart for each logged metric, with the loss and the validation metrics first."""
    validation_names = [name for run in runs for name, split in run.curves if split == "val"]
    all_names = [name for run in runs for name, _ in run.curves]
    names = list(dict.fromkeys(["loss", *validation_names, *_TRAIN_ONLY_METRICS, *all_names]))
    with use_chart_style():
        return [_draw_metric_chart(name, runs) for name in names[:_MAX_CHART_COUNT] if name in all_names]


def _draw_metric_chart(name: str, runs: list[RunData]) -> str:
    axes = create_axes(_TITLES.get(name, name), 3.2)
    lines_by_label = {}
    for run_index, run in enumerate(runs):
        color = get_run_color(run_index)
        run_label = run.name if len(runs) > 1 else ""
        splits = [split for split in ("train", "val") if (name, split) in run.curves]
        for split in splits:
            label = run_label if name in _TRAIN_ONLY_METRICS else f"{run_label} {split}".strip()
            is_dashed = split == "val" and len(splits) > 1
            lines_by_label[label] = _plot_curve(axes, run.curves[name, split], color, is_dashed)
        if run.best_step and "val" in splits:
            points = run.curves[name, "val"]
            best_points = points[points[:, 0] == run.best_step]
            (marker,) = axes.plot(*best_points.T, "*", color=color, markersize=12, markeredgecolor="black")
            lines_by_label[f"{run_label} best, step {run.best_step:,}".strip()] = marker
    format_axis_ticks(axes.xaxis)
    format_axis_ticks(axes.yaxis)
    if any(lines_by_label):
        # The space prevents matplotlib from hiding a label that starts with an underscore.
        axes.legend(lines_by_label.values(), [f" {label}" for label in lines_by_label], frameon=False)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    return render_svg(axes)


def _plot_curve(axes: Axes, points: np.ndarray, color: str, is_dashed: bool) -> Any:
    if len(points) > _MAX_POINT_COUNT:  # Draw each bin's mean, inside a min-max band that keeps spikes visible.
        bins = np.array_split(points, _MAX_POINT_COUNT)
        points = np.array([np.nanmean(bin_points, 0) for bin_points in bins])
        minima = [np.nanmin(bin_points[:, 1]) for bin_points in bins]
        maxima = [np.nanmax(bin_points[:, 1]) for bin_points in bins]
        axes.fill_between(points[:, 0], minima, maxima, color=color, alpha=0.15, linewidth=0)
    line_style = "--" if is_dashed else "-"
    marker = "o" if len(points) < 30 else ""
    return axes.plot(*points.T, color=color, linewidth=1.3, markersize=3, linestyle=line_style, marker=marker)[0]
