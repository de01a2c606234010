"""Formatting a split's metrics, with their baseline, their standard deviation over folds and any warning."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from trainer_cli.engine.evaluation_result import extract_scalar_metrics
from trainer_cli.utils.log import escape_unprintable, format_metric_value
from trainer_cli.utils.terminal_format import format_table

_MAX_LISTED_CLASS_COUNT = 50
_MAX_MATRIX_CLASS_COUNT = 20
_NOTE_KEYS = ("baseline", "baseline_answer", "baseline_name", "spread", "remark", "targets")
_DECISION_KEYS = ("positive", "threshold", "decision_remark")
_TIME_SPLIT_KEYS = ("last_value_baseline", "last_value_name", "time_split_remark")


def group_metrics_by_source(metrics: Mapping[str, Any], source_names: list[str]) -> dict[str, dict[str, Any]]:
    """Return each validation source's metrics, without the source's prefix. A single source has the name ""."""
    prefixes = {name: qualify_metric_name("", name) for name in source_names}
    return {
        name: {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
        for name, prefix in prefixes.items()
    }


def qualify_metric_name(name: str, source_name: str) -> str:
    """Return `source_name/name`, or just `name` if the source has no name."""
    return f"{source_name}/{name}" if source_name else name


def format_metric_notes(metrics: Mapping[str, Any], source_name: str = "") -> Iterator[str]:
    """Yield the lines for one source's fold standard deviations, baselines, per-target metrics and remarks."""
    fold_deviations = extract_scalar_metrics(metrics.get("spread", {}))
    if fold_deviations:
        yield f"spread over the folds  {_format_values(fold_deviations, source_name)}"
    baseline = extract_scalar_metrics(metrics.get("baseline", {}))
    if baseline:
        yield f"{escape_unprintable(format_baseline_title(metrics))}  {_format_values(baseline, source_name)}"
    last_value_baseline = extract_scalar_metrics(metrics.get("last_value_baseline", {}))
    if last_value_baseline:
        name = escape_unprintable(metrics["last_value_name"])
        yield f"baseline, {name}  {_format_values(last_value_baseline, source_name)}"
    target_rows = metrics.get("targets")
    if target_rows:
        yield from format_table([list(target_rows[0]), *(list(row.values()) for row in target_rows)]).splitlines()
    yield from format_metric_remarks(metrics)


def format_baseline_title(metrics: Mapping[str, Any]) -> str:
    """Return the title of one source's baseline, which is a named model or a constant prediction."""
    constant_name = f"always {metrics.get('baseline_answer')}"
    return f"baseline, {metrics.get('baseline_name', constant_name)}"


def format_metric_remarks(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yield sentences about the threshold, the positive class and the evaluator's remark."""
    if "threshold" in metrics:
        subject = escape_unprintable(repr(metrics["positive"])) if "positive" in metrics else "A label"
        yield f"{subject} is predicted if its probability is at least {metrics['threshold']:.4g}."
    elif "positive" in metrics:
        yield f"The positive class is {escape_unprintable(repr(metrics['positive']))}."
    for key in ("decision_remark", "remark", "time_split_remark"):
        if key in metrics:
            yield escape_unprintable(metrics[key])


def _format_values(metrics: Mapping[str, float], source_name: str) -> str:
    return "  ".join(
        f"{qualify_metric_name(name, source_name)} {format_metric_value(value)}" for name, value in metrics.items()
    )


def format_detail_tables(details: Mapping[str, Any]) -> Iterator[str]:
    """Yield the per-class table, the confusion matrix, and one line for each other detail that is not a note."""
    note_keys = (*_NOTE_KEYS, *_DECISION_KEYS, *_TIME_SPLIT_KEYS)
    other_details = {name: value for name, value in details.items() if name not in note_keys}
    class_rows = other_details.pop("classes", [])
    matrix = other_details.pop("confusion_matrix", None)
    if len(class_rows) > _MAX_LISTED_CLASS_COUNT:
        yield f"The {_MAX_LISTED_CLASS_COUNT} classes with the lowest F1; --json lists all {len(class_rows):,}."
        supported_rows = (row for row in class_rows if row["support"])
        class_rows = sorted(supported_rows, key=lambda row: row["f1"])[:_MAX_LISTED_CLASS_COUNT]
        matrix = None
    if class_rows:
        rows = [[str(row["label"]), *list(row.values())[1:]] for row in class_rows]
        yield format_table([list(class_rows[0]), *rows])
    if matrix and len(matrix) <= _MAX_MATRIX_CLASS_COUNT:
        labels = [escape_unprintable(row["label"])[:12] for row in class_rows]
        rows = [[label, *counts] for label, counts in zip(labels, matrix, strict=True)]
        yield format_table([["true \\ predicted", *labels], *rows])
    for name, value in other_details.items():
        yield f"{name}: {value}"


def replace_non_finite(value: Any) -> Any:
    """Return `value` with each NaN or infinity, at any depth, replaced by None. JSON cannot represent them."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
