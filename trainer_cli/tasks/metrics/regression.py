"""Regression metrics and conformal prediction intervals."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.config.schema import Direction
from trainer_cli.data.time_split_summary import TimeSplitSummary
from trainer_cli.errors import InputError
from trainer_cli.tasks.metrics.base import AllReduceSum, Metric
from trainer_cli.tasks.metrics.error_scale import compute_error_scales, fit_error_scale
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator, format_no_improvement_warning
from trainer_cli.tasks.metrics.level_shifts import compute_unvalidated_shifts
from trainer_cli.tasks.metrics.postprocessing import PostprocessedOutputs, PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.target_transform import TargetTransform

_COVERAGE_LEVEL_COUNT = 1000  # Margins are stored for the coverage levels 1/1000, 2/1000, and so on.
_UNBOUNDED_MARGIN = 1e38  # Replaces the infinite log-scale error of a target of 0.
_MAX_PLOTTED_POINTS = 400
_MAX_PLOTTED_TARGETS = 6
_BASELINE_NAME = "the mean"


def _get_directions(metric_names: list[str]) -> dict[str, Direction | None]:
    return {name: "max" if name == "r2" else "min" for name in metric_names}


def _derive_column_metrics(mae: Tensor, mse: Tensor, variance: Tensor) -> dict[str, Tensor]:
    r2 = (1 - mse / variance).where(variance > 0, math.nan)
    return {"mae": mae, "mse": mse, "rmse": mse.sqrt(), "r2": r2}


def _average_column_metrics(column_metrics: dict[str, Tensor], metric_names: Iterable[str]) -> dict[str, float]:
    means = {name: values.nanmean() for name, values in column_metrics.items()}
    means["rmse"] = means["mse"].sqrt()
    return {name: means[name].item() for name in metric_names}


def _compute_column_metrics(rows: Predictions, predictions: Tensor) -> dict[str, Tensor]:
    errors = predictions - rows.targets
    is_varying = rows.targets.amin(0) < rows.targets.amax(0)
    deviations = rows.targets - rows.compute_weighted_mean(rows.targets)
    return _derive_column_metrics(
        mae=rows.compute_weighted_mean(errors.abs()),
        mse=rows.compute_weighted_mean(errors.square()),
        variance=rows.compute_weighted_mean(deviations.square()) * is_varying,
    )


def compute_regression_metrics(rows: Predictions, predictions: Tensor, metric_names: Iterable[str]) -> dict[str, float]:
    """Return the metrics of `predictions`, which are in the units of `rows.targets`, averaged over the targets."""
    return _average_column_metrics(_compute_column_metrics(rows, predictions), metric_names)


class RegressionEvaluator(SplitEvaluator):
    """Evaluates rows whose outputs are the model's raw outputs, and whose targets are in their original units."""

    def __init__(
        self,
        transform: TargetTransform,
        metric_names: list[str],
        target_names: list[str],
        training_mean: Tensor | None,
        is_non_negative: bool = False,
    ) -> None:
        """Create the evaluator. With `is_non_negative`, the lower bounds of intervals are clamped to 0."""
        self.is_non_negative = is_non_negative
        self.transform = transform
        self.target_names = target_names
        self.training_mean = training_mean
        self.directions = _get_directions(metric_names)

    def fit_postprocessing(self, rows: Predictions) -> PostprocessingParameters:
        """Fit split-conformal margins: for coverage c and n rows, the error of rank ceil(c * (n + 1)).

        If the size of the errors depends on the prediction, they are first divided by that size.
        """
        rows = rows[rows.weights > 0]
        ranks = -(-torch.arange(1, _COVERAGE_LEVEL_COUNT) * (len(rows) + 1) // _COVERAGE_LEVEL_COUNT)
        centers = self.transform.to_error_scale(self.transform.convert_to_targets(rows.outputs.double()))
        errors = (centers - self.transform.to_error_scale(rows.targets)).abs()
        error_scales = list(map(fit_error_scale, centers.T, errors.T))
        errors = errors / compute_error_scales(centers, error_scales)
        sorted_errors, order = errors.nan_to_num(_UNBOUNDED_MARGIN, _UNBOUNDED_MARGIN).T.sort(1)
        # A row with twice the mean weight occupies two ranks.
        cumulative_ranks = (rows.weights / rows.weights.mean())[order].cumsum(1) + 1e-6
        attainable_ranks = ranks[ranks <= len(rows)].double().repeat(len(cumulative_ranks), 1)
        indices = torch.searchsorted(cumulative_ranks, attainable_ranks).clamp(max=len(rows) - 1)
        return PostprocessingParameters(margins=sorted_errors.gather(1, indices).T.tolist(), error_scales=error_scales)

    def adapt_to_later_rows(
        self, postprocessing: PostprocessingParameters, time_split: TimeSplitSummary
    ) -> PostprocessingParameters:
        """Widen the margins by the excess of the targets' historical level shifts over the validation period's."""
        if time_split.history is None or not postprocessing.margins:
            return postprocessing
        series, targets = time_split.history
        levels = np.arange(1, len(postprocessing.margins) + 1) / _COVERAGE_LEVEL_COUNT
        increments = [
            compute_unvalidated_shifts(series, values, time_split.untrained_row_count, levels)
            for values in self.transform.to_error_scale(torch.from_numpy(targets)).numpy().T
        ]
        return postprocessing.model_copy(update={"margin_increments": np.transpose(increments).tolist()})

    def compute_interval(
        self, outputs: Tensor, postprocessing: PostprocessingParameters, level: float
    ) -> tuple[Tensor, Tensor]:
        """Return lower and upper bounds with coverage `level`. Raise `InputError` if no margin was fitted for it."""
        level_index = math.ceil(round(level * _COVERAGE_LEVEL_COUNT, 6)) - 1
        bounded_level_count = sum(max(margins) < _UNBOUNDED_MARGIN for margins in postprocessing.margins)
        if not 0 <= level_index < bounded_level_count:
            max_level = bounded_level_count / _COVERAGE_LEVEL_COUNT
            raise InputError(
                f"interval={level:g} is out of range: the held-out rows support intervals with a coverage above 0 "
                f"and up to {max_level:g}."
            )
        centers = self.transform.to_error_scale(self.transform.convert_to_targets(outputs.double()))
        margins = centers.new_tensor(postprocessing.margins[level_index])
        margins = margins * compute_error_scales(centers, postprocessing.error_scales)
        if postprocessing.margin_increments:
            margins = margins + centers.new_tensor(postprocessing.margin_increments[level_index])
        lower_bounds = self.transform.from_error_scale(centers - margins)
        upper_bounds = self.transform.from_error_scale(centers + margins)
        return (
            (lower_bounds.clamp(min=0), upper_bounds.clamp(min=0))
            if self.is_non_negative
            else (lower_bounds, upper_bounds)
        )

    def postprocess_outputs(self, outputs: Tensor, postprocessing: PostprocessingParameters) -> PostprocessedOutputs:
        return PostprocessedOutputs(self.transform.convert_to_targets(outputs.double()))

    def compute_metrics(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, float]:
        return compute_regression_metrics(rows, postprocessed.prediction, self.directions)

    def compute_baseline_outputs(self, rows: Predictions) -> tuple[Tensor, str]:
        mean = rows.compute_weighted_mean(rows.targets) if self.training_mean is None else self.training_mean
        return self.transform.convert_to_outputs(mean), _BASELINE_NAME

    def compute_row_errors(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        variance = rows.targets.var(0, correction=0)
        return ((postprocessed.prediction - rows.targets).square() / variance.where(variance > 0, 1.0)).mean(1)

    def decode_values(self, values: Tensor) -> list[Any]:
        return values.squeeze(1).tolist()

    def compute_details(
        self, rows: Predictions, postprocessed: PostprocessedOutputs, postprocessing: PostprocessingParameters
    ) -> dict[str, Any]:
        if len(self.target_names) == 1:
            return {}
        column_metrics = _compute_column_metrics(rows, postprocessed.prediction)
        records = []
        for index, target_name in enumerate(self.target_names):
            metrics = {name: column_metrics[name][index].item() for name in self.directions}
            records.append({"target": target_name, **metrics})
        return {"targets": records}

    def compute_plots(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, Any]:
        plotted_rows = rows.subsample_rows(_MAX_PLOTTED_POINTS)
        predictions = self.transform.convert_to_targets(plotted_rows.outputs.double())
        points = torch.stack([plotted_rows.targets, predictions], 2).transpose(0, 1)
        plotted_names = self.target_names[:_MAX_PLOTTED_TARGETS]
        return {"predicted_against_actual": dict(zip(plotted_names, points.tolist(), strict=False))}


class StreamingRegressionMetric(Metric):
    """Accumulates only sums, for outputs that are too large to collect, such as a number for each pixel."""

    def __init__(self, metric_names: list[str], training_mean: list[float]) -> None:
        self.directions = _get_directions(metric_names)
        self.training_mean = torch.tensor(training_mean, dtype=torch.float64)
        self.sums: Tensor | None = None

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        errors = predictions - targets
        # These are the baseline's errors. Centering also avoids cancellation in the variance.
        self.training_mean = self.training_mean.to(targets)
        deviations = targets - self.training_mean
        terms = [torch.ones_like(errors), errors.abs(), errors.square()]
        terms += [deviations, deviations.abs(), deviations.square()]
        batch_sums = torch.stack(terms).sum(1)
        self.sums = batch_sums if self.sums is None else self.sums + batch_sums

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        sums = all_reduce_sum(self.sums)
        _, mae, mse, mean_deviation, baseline_mae, baseline_mse = sums / sums[0]
        variance = baseline_mse - mean_deviation.square()
        metrics = _average_column_metrics(_derive_column_metrics(mae, mse, variance), self.directions)
        baseline_columns = _derive_column_metrics(baseline_mae, baseline_mse, variance)
        baseline_metrics = _average_column_metrics(baseline_columns, self.directions)
        details: dict[str, Any] = {"baseline": baseline_metrics, "baseline_answer": _BASELINE_NAME}
        if metrics["rmse"] >= baseline_metrics["rmse"]:
            details["remark"] = format_no_improvement_warning(_BASELINE_NAME)
        return metrics | details
