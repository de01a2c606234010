"""Calibration and thresholds, shared by the classification and multi-label evaluators."""

import json
import math
import statistics
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters, Threshold
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.metrics.ranking import Ranking

LOSS_METRIC_NAMES = ("log_loss", "brier")
_MAX_CALIBRATION_VALUES = 2**16
_MIN_CALIBRATION_ROWS = 2000
_WEIGHTED_DECISION_REMARK = (
    "Predictions follow the weights of task.loss or data.sampler, and probabilities the real class frequencies, so a "
    "predicted class need not be the most probable one."
)


class ProbabilityEvaluator(SplitEvaluator):
    """An evaluator for outputs that are logits."""

    def __init__(
        self,
        labels: list[Any],
        metric_names: list[str],
        log_prior_shift: Tensor | None,
        threshold: Threshold | None,
        calibrate: bool,
    ) -> None:
        """Create the evaluator. `log_prior_shift` is each label's log training weight, which calibration removes."""
        self.labels = labels
        self.log_prior_shift = log_prior_shift
        self.threshold = threshold
        self.calibrate = calibrate
        self.directions = {name: "min" if name in LOSS_METRIC_NAMES else "max" for name in metric_names}
        self.needs_cross_fitting = threshold is not None or any(name in LOSS_METRIC_NAMES for name in metric_names)

    @abstractmethod
    def fit_calibration(self, rows: Predictions) -> PostprocessingParameters:
        """Return the scale and offsets that minimize the log loss of `rows`."""

    @abstractmethod
    def build_ranking(self, rows: Predictions, probabilities: Tensor) -> Ranking:
        """Return the ranking on which the threshold is fitted."""

    @abstractmethod
    def compute_probabilities(self, logits: Tensor, postprocessing: PostprocessingParameters) -> Tensor:
        """Return the calibrated probabilities."""

    def get_threshold_key(self) -> str:
        """Return the options that a stored threshold must have been fitted for, or "" if none needs fitting."""
        return json.dumps([self.threshold, self.calibrate]) if isinstance(self.threshold, str | dict) else ""

    def fit_postprocessing(self, rows: Predictions) -> PostprocessingParameters:
        postprocessing = PostprocessingParameters()
        if self.calibrate:
            max_rows = max(_MIN_CALIBRATION_ROWS, _MAX_CALIBRATION_VALUES // len(self.labels))
            postprocessing = self.fit_calibration(rows.subsample_rows(max_rows))
        if isinstance(self.threshold, str | dict):
            ranking = self.build_ranking(rows, self.compute_probabilities(rows.outputs, postprocessing))
            postprocessing.threshold = ranking.find_threshold(self.threshold)
            postprocessing.fitted_for = self.get_threshold_key()
        return postprocessing

    def _build_calibration(self, scale: float, shift: float) -> PostprocessingParameters:
        offsets = None if self.log_prior_shift is None else (shift * self.log_prior_shift).tolist()
        return PostprocessingParameters(scale=scale, offsets=offsets)

    def calibrate_logits(self, logits: Tensor, postprocessing: PostprocessingParameters) -> Tensor:
        """Return `logits` as float64, scaled and offset unless calibration is disabled."""
        logits = logits.double()
        if not self.calibrate:
            return logits
        logits = logits * postprocessing.scale
        return logits + logits.new_tensor(postprocessing.offsets) if postprocessing.offsets else logits

    def get_threshold(self, postprocessing: PostprocessingParameters) -> float | None:
        """Return the configured threshold, or the fitted one if it was fitted for the current options."""
        if isinstance(self.threshold, float | None):
            return self.threshold
        return postprocessing.threshold if postprocessing.fitted_for == self.get_threshold_key() else None

    def describe_decision_rule(self, postprocessing: PostprocessingParameters) -> dict[str, Any]:
        """Return the details that explain why a prediction may not be the most probable one, if there are any."""
        threshold = self.get_threshold(postprocessing)
        if threshold is not None:
            return {"threshold": threshold}
        if self.calibrate and any(postprocessing.offsets or ()):
            return {"decision_remark": _WEIGHTED_DECISION_REMARK}
        return {}

    def is_threshold_missing(self, postprocessing: PostprocessingParameters) -> bool:
        return self.threshold is not None and self.get_threshold(postprocessing) is None

    def compute_macro_ranking_metrics(self, rankings: Iterable[Ranking]) -> dict[str, float]:
        """Return the mean AUC and average precision over the per-label `rankings` for which each is defined."""
        aucs = []
        average_precisions = []
        for ranking in rankings:
            aucs.append(ranking.compute_auc())
            average_precisions.append(ranking.compute_average_precision())
        return {"auc_macro": _compute_nanmean(aucs), "average_precision_macro": _compute_nanmean(average_precisions)}

    @property
    def needs_per_class_rankings(self) -> bool:
        return not self.directions.keys().isdisjoint(("auc_macro", "average_precision_macro"))


def _compute_nanmean(values: list[float]) -> float:
    defined_values = [value for value in values if not math.isnan(value)]
    return statistics.fmean(defined_values) if defined_values else math.nan
