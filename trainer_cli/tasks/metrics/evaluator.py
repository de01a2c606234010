"""The `SplitEvaluator` interface: split-level metrics, their baseline and their standard deviation over folds."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from torch import Tensor

from trainer_cli.config.schema import Direction
from trainer_cli.data.time_split_summary import TimeSplitSummary
from trainer_cli.tasks.metrics.postprocessing import PostprocessedOutputs, PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions

_CROSS_FITTING_FOLD_COUNT = 5
_MAX_HIGHEST_LOSS_ROWS = 10
_SIGNIFICANCE_Z_SCORE = 1.645  # A one-sided test at the 5% level.


@dataclass
class SplitMetrics:
    """The metrics of one split, with JSON-serializable details and plot data."""

    metrics: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    plots: dict[str, Any] = field(default_factory=dict)
    postprocessing: PostprocessingParameters | None = None


class SplitEvaluator(ABC):
    """Evaluates one type of prediction. Unlike a `Metric`, it receives all rows at once and has no state."""

    directions: Mapping[str, Direction | None]
    needs_cross_fitting = False  # Whether a metric depends on the result of `fit_postprocessing`.
    # The task sets these if it can recompute its loss and its extra metrics from collected rows.
    compute_loss: Callable[[Predictions], float] | None = None
    compute_extra_metrics: Callable[[Predictions], dict[str, float]] | None = None
    # The logarithms of the loss's class weights. Added to the baseline's logits, they minimize its loss.
    log_loss_weights: Tensor | None = None

    @abstractmethod
    def fit_postprocessing(self, rows: Predictions) -> PostprocessingParameters:
        """Return the calibration, threshold or interval margins, fitted on `rows`."""

    @abstractmethod
    def postprocess_outputs(self, outputs: Tensor, postprocessing: PostprocessingParameters) -> PostprocessedOutputs:
        """Return the predictions for the model's `outputs`."""

    @abstractmethod
    def compute_metrics(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, float]:
        """Return a value for each name in `directions`. An undefined value is NaN."""

    @abstractmethod
    def compute_baseline_outputs(self, rows: Predictions) -> tuple[Tensor, str]:
        """Return one row of outputs of a model that ignores its input, and the display name of its prediction."""

    @abstractmethod
    def compute_row_errors(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        """Return each row's error, which is 0 for a correct prediction."""

    @abstractmethod
    def decode_values(self, values: Tensor) -> list[Any]:
        """Return targets or predictions as the labels or numbers of the original data."""

    def compute_details(
        self, rows: Predictions, postprocessed: PostprocessedOutputs, postprocessing: PostprocessingParameters
    ) -> dict[str, Any]:
        """Return results that are not scalar metrics, such as a confusion matrix."""
        return {}

    def compute_plots(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, Any]:
        """Return the points of the report's charts, by chart name."""
        return {}

    def compute_row_losses(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        """Return each row's loss. The rows with the highest loss are reported as the worst errors."""
        return self.compute_row_errors(rows, postprocessed)

    def format_baseline_warning(
        self, rows: Predictions, postprocessed: PostprocessedOutputs, baseline: PostprocessedOutputs, baseline_name: str
    ) -> str | None:
        """Return a warning unless the model is significantly better than the baseline."""
        improvements = self.compute_row_errors(rows, baseline) - self.compute_row_errors(rows, postprocessed)
        mean_improvement, is_significant = compute_mean_improvement(rows, improvements)
        if mean_improvement <= 0:
            return format_no_improvement_warning(baseline_name)
        if not is_significant:
            return f"The model does not significantly outperform the constant baseline ({baseline_name})."
        return None

    def evaluate_predictions(self, rows: Predictions, postprocessing: PostprocessingParameters | None) -> SplitMetrics:
        """Evaluate `rows`. If `postprocessing` is None it is fitted on them, and the metrics are cross-fitted."""
        fitted_postprocessing = postprocessing or self.fit_postprocessing(rows)
        if postprocessing is None and self.needs_cross_fitting:
            postprocessed = self._cross_fit_outputs(rows)
        else:
            postprocessed = self.postprocess_outputs(rows.outputs, fitted_postprocessing)
        details = self.compute_details(rows, postprocessed, fitted_postprocessing)
        details |= self._compare_with_baseline(rows, postprocessed)
        if rows.folds is not None:
            details["spread"] = self._compute_fold_deviations(rows, rows.folds, postprocessed)
        plots = self.compute_plots(rows, postprocessed) | {"worst": self._find_highest_loss_rows(rows, postprocessed)}
        return SplitMetrics(self.compute_metrics(rows, postprocessed), details, plots, fitted_postprocessing)

    def postprocess_baseline(self, outputs: Tensor) -> PostprocessedOutputs:
        """Return the baseline's predictions for its `outputs`."""
        return self.postprocess_outputs(outputs, PostprocessingParameters())

    def predict_baseline(self, rows: Predictions) -> tuple[Predictions, PostprocessedOutputs, str]:
        """Return `rows` with the baseline's outputs, its predictions, and the display name of its prediction."""
        outputs, baseline_name = self.compute_baseline_outputs(rows)
        single_row = self.postprocess_baseline(outputs[None])
        postprocessed = single_row.map_tensors(lambda tensor: tensor.expand(len(rows), *tensor.shape[1:]))
        return replace(rows, outputs=outputs.expand(len(rows), -1)), postprocessed, baseline_name

    def adapt_to_later_rows(
        self, postprocessing: PostprocessingParameters, time_split: TimeSplitSummary
    ) -> PostprocessingParameters:
        """Return the parameters for a refitted model, given those that were fitted on the latest rows."""
        return postprocessing

    def is_threshold_missing(self, postprocessing: PostprocessingParameters) -> bool:
        """Return whether the task needs a fitted threshold that `postprocessing` does not have."""
        return False

    def _cross_fit_outputs(self, rows: Predictions) -> PostprocessedOutputs:
        """Postprocess each fold with parameters that were fitted on the other folds."""
        result = self.postprocess_outputs(rows.outputs, PostprocessingParameters())
        if len(rows) < 2:
            return result
        # Assigning rows round-robin in the order of their targets stratifies the folds.
        fold_count = min(_CROSS_FITTING_FOLD_COUNT, len(rows))
        order = rows.targets.reshape(len(rows), -1)[:, 0].argsort(stable=True)
        row_folds = order.argsort() % fold_count
        for fold in range(fold_count):
            is_in_fold = row_folds == fold
            fold_result = self.postprocess_outputs(rows.outputs[is_in_fold], self.fit_postprocessing(rows[~is_in_fold]))
            for all_values, fold_values in zip(result, fold_result, strict=True):
                if all_values is not None and fold_values is not None:
                    all_values[is_in_fold] = fold_values
        return result

    def _compare_with_baseline(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, Any]:
        baseline_rows, baseline, baseline_name = self.predict_baseline(rows)
        metrics = self._compute_loss_and_metrics(baseline_rows, baseline)
        if self.compute_loss and self.log_loss_weights is not None:
            weighted_outputs = baseline_rows.outputs + self.log_loss_weights.to(baseline_rows.outputs)
            metrics["loss"] = self.compute_loss(replace(baseline_rows, outputs=weighted_outputs))
        if self.compute_extra_metrics:
            metrics |= self.compute_extra_metrics(baseline_rows)
        details = {"baseline": metrics, "baseline_answer": baseline_name}
        if warning := self.format_baseline_warning(rows, postprocessed, baseline, baseline_name):
            details["remark"] = warning
        return details

    def _compute_loss_and_metrics(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, float]:
        losses = {"loss": self.compute_loss(rows)} if self.compute_loss else {}
        return losses | self.compute_metrics(rows, postprocessed)

    def _compute_fold_deviations(
        self, rows: Predictions, folds: Tensor, postprocessed: PostprocessedOutputs
    ) -> dict[str, float]:
        """Return each metric's standard deviation over the folds in which it is defined."""
        fold_metrics = []
        for fold in folds.unique():
            is_in_fold = folds == fold
            fold_outputs = postprocessed.map_tensors(itemgetter(is_in_fold))
            fold_metrics.append(self._compute_loss_and_metrics(rows[is_in_fold], fold_outputs))
        deviations = {}
        for name in fold_metrics[0]:
            values = [metrics[name] for metrics in fold_metrics if math.isfinite(metrics[name])]
            deviations[name] = statistics.stdev(values) if len(values) > 1 else math.nan
        return deviations

    def _find_highest_loss_rows(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> list[dict[str, Any]]:
        has_error = self.compute_row_errors(rows, postprocessed) > 0
        losses = self.compute_row_losses(rows, postprocessed).where(has_error, -math.inf)
        indices = losses.topk(min(_MAX_HIGHEST_LOSS_ROWS, int(has_error.sum()))).indices
        columns = {
            "id": [sample_id if isinstance(sample_id, int) else str(sample_id) for sample_id in rows[indices].ids],
            "actual": self.decode_values(rows.targets[indices]),
            "predicted": self.decode_values(postprocessed.prediction[indices]),
        }
        if postprocessed.probabilities is not None:
            columns["confidence"] = _compute_confidences(postprocessed.map_tensors(itemgetter(indices))).tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _compute_confidences(postprocessed: PostprocessedOutputs) -> Tensor:
    """Return the probability of each row's predicted class or, with several labels, of its least certain decision."""
    prediction, probabilities = postprocessed
    assert probabilities is not None
    if prediction.ndim == 1:
        return probabilities.gather(1, prediction[:, None])[:, 0]
    return probabilities.where(prediction, 1 - probabilities).amin(1)


def compute_mean_improvement(rows: Predictions, improvements: Tensor) -> tuple[float, bool]:
    """Return the weighted mean of the per-row `improvements`, and whether it is significantly above zero."""
    mean = rows.compute_weighted_mean(improvements)
    standard_error = (rows.weights * (improvements - mean)).norm() / rows.weights.sum()
    return mean.item(), bool(mean > _SIGNIFICANCE_Z_SCORE * standard_error)


def format_no_improvement_warning(baseline_name: str) -> str:
    return f"The model does not outperform the constant baseline ({baseline_name})."
