"""The details that accompany validation metrics under a split by time."""

from collections.abc import Mapping
from typing import Any

import torch

from trainer_cli.data.time_split_summary import TimeSplitSummary
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.metrics.regression import compute_regression_metrics
from trainer_cli.utils.log import format_metric_value


def describe_time_split(summary: TimeSplitSummary, metrics: Mapping[str, float], is_refitted: bool) -> dict[str, Any]:
    """Return the last-value baseline, if there is one, and a warning about the limits of the model's `metrics`."""
    condition = "" if is_refitted else "with train.refit: true, "
    remark = (
        f"The validated model has not trained on the newest {summary.untrained_row_count:,} rows, which were held out; "
        f"{condition}the final model trains on all rows. On later rows the errors may be larger, and "
        "interval coverage may be lower."
    )
    forecast = summary.forecast
    if forecast is None:
        return {"time_split_remark": remark}
    predictions = torch.from_numpy(forecast.predictions)
    rows = Predictions([], predictions, torch.from_numpy(forecast.targets), torch.from_numpy(forecast.weights))
    baseline = compute_regression_metrics(rows, predictions, ("mae", "rmse", "r2"))
    if metrics.get("mae", 0) >= baseline["mae"]:
        remark = (
            f"The model's mae ({format_metric_value(metrics.get('mae', 0))}) is not lower than that of the baseline "
            f"that repeats {forecast.name} ({format_metric_value(baseline['mae'])}). {remark}"
        )
    return {"last_value_baseline": baseline, "last_value_name": forecast.name, "time_split_remark": remark}
