"""Charts of the quality of the best checkpoint's predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer_cli.reports.charts import create_axes, format_axis_ticks, get_run_color, render_svg, use_chart_style
from trainer_cli.reports.runs import RunData

_CURVE_LABELS = {  # The title, the x label and the y label.
    "roc": ("ROC curve", "false positive rate", "recall"),
    "precision_recall": ("Precision and recall", "recall", "precision"),
    "calibration": ("Calibration", "predicted probability", "observed frequency"),
}
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "grey", "linestyle": ":", "linewidth": 1}
_FULL_SIZE_SAMPLE_COUNT = 50  # A calibration bin with fewer samples gets a smaller marker.
_MAX_LABELLED_CLASS_COUNT = 25


def get_title_prefix(run: RunData, runs: list[RunData]) -> str:
    """Return the text that identifies `run` in a title, which is empty if it is the only one."""
    return f"{run.name}: " if len(runs) > 1 else ""


def draw_prediction_charts(runs: list[RunData]) -> list[str]:
    """Return the curves that compare the runs, and then each run's scatter plots and confusion matrix."""
    with use_chart_style():
        charts = [_draw_curve(name, runs) for name in _CURVE_LABELS]
        for run in runs:
            charts += _draw_predicted_against_actual(run, get_title_prefix(run, runs))
            charts.append(_draw_confusion_matrix(run))
    return [chart for chart in charts if chart]


def _draw_curve(name: str, runs: list[RunData]) -> str | None:
    curves = [run.final_metrics.get("plots", {}).get(name) for run in runs]
    if not any(curves):
        return None
    title, x_label, y_label = _CURVE_LABELS[name]
    is_calibration = name == "calibration"
    axes = create_axes(title, 4)
    lines_by_label = {}
    reference_line = [0, 1]
    for run_index, (run, curve) in enumerate(zip(runs, curves, strict=True)):
        if not curve:
            continue
        points = np.array(curve)
        color = get_run_color(run_index)
        if is_calibration:
            marker_sizes = 4 + 40 * (points[:, 2] / _FULL_SIZE_SAMPLE_COUNT).clip(max=1)
            axes.scatter(points[:, 0], points[:, 1], marker_sizes, color)
        (line,) = axes.plot(points[:, 0], points[:, 1], color=color, linewidth=0.7 if is_calibration else 1.5)
        lines_by_label[f" {run.name} on {run.final_split}"] = line
        if name == "precision_recall":  # At full recall, the precision is the fraction of positives.
            reference_line = [points[-1, 1]] * 2
    (line,) = axes.plot([0, 1], reference_line, **_REFERENCE_LINE_STYLE)
    lines_by_label[" perfect" if is_calibration else " baseline"] = line
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.legend(lines_by_label.values(), lines_by_label, frameon=False)
    return render_svg(axes)


def _draw_predicted_against_actual(run: RunData, title_prefix: str) -> Iterator[str]:
    for target, pairs in run.final_metrics.get("plots", {}).get("predicted_against_actual", {}).items():
        points = np.array(pairs)
        axes = create_axes(f"{title_prefix}{target[:30]}, predicted against actual, on {run.final_split}", 4)
        axes.scatter(points[:, 0], points[:, 1], 9, alpha=0.5, linewidths=0)
        value_range = [points.min(), points.max()]
        axes.plot(value_range, value_range, **_REFERENCE_LINE_STYLE)
        axes.set(xlabel="actual", ylabel="predicted")
        format_axis_ticks(axes.xaxis)
        format_axis_ticks(axes.yaxis)
        yield render_svg(axes)


def _draw_confusion_matrix(run: RunData) -> str | None:
    if "confusion_matrix" not in run.final_metrics:
        return None
    counts = np.array(run.final_metrics["confusion_matrix"])
    labels = [str(class_metrics["label"])[:24] for class_metrics in run.final_metrics["classes"]]
    row_fractions = counts / counts.sum(1, keepdims=True).clip(1)
    axes = create_axes(f"{run.name} on {run.final_split}", 4.8)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="predicted", ylabel="true")
    if len(labels) <= _MAX_LABELLED_CLASS_COUNT:
        axes.set_xticks(range(len(labels)), labels, rotation=90 if max(map(len, labels)) > 3 else 0)
        axes.set_yticks(range(len(labels)), labels)
        font_size = min(9, 110 / len(labels))
        for row, column in np.argwhere(counts):
            color = "white" if row_fractions[row, column] > 0.5 else "black"
            axes.text(
                column, row, f"{counts[row, column]:,}", color=color, ha="center", va="center", fontsize=font_size
            )
    return render_svg(axes)
