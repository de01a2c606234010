"""The evaluator for a model that predicts one class for each sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer_cli.tasks.metrics.calibration import compute_reliability_curve, fit_temperature_scaling
from trainer_cli.tasks.metrics.confusion import MAX_CLASSES_IN_MATRIX, ConfusionCounts
from trainer_cli.tasks.metrics.evaluator import compute_mean_improvement
from trainer_cli.tasks.metrics.postprocessing import PostprocessedOutputs, PostprocessingParameters, Threshold
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.metrics.probabilities import ProbabilityEvaluator
from trainer_cli.tasks.metrics.ranking import Ranking

_MIN_PROBABILITY = 1e-15  # Probabilities are clamped to this in the log loss.


@dataclass(frozen=True)
class BinaryClasses:
    """The class indices of a binary problem. The model may have outputs for classes absent from the data."""

    negative: int
    positive: int


class ClassificationEvaluator(ProbabilityEvaluator):
    """Evaluates rows whose outputs are logits of the shape (samples, classes), and whose targets are class indices."""

    def __init__(
        self,
        labels: list[Any],
        metric_names: list[str],
        *,
        binary_classes: BinaryClasses | None,
        training_counts: Tensor | None,
        log_prior_shift: Tensor | None,
        threshold: Threshold | None,
        calibrate: bool,
    ) -> None:
        super().__init__(labels, metric_names, log_prior_shift, threshold, calibrate)
        self.binary_classes = binary_classes
        self.training_counts = training_counts

    def get_threshold_key(self) -> str:
        key = super().get_threshold_key()
        classes = self.binary_classes
        # Checkpoints store this text, so its format must not change.
        suffix = f"Pair(negative={classes.negative}, positive={classes.positive})" if classes else "None"
        return key and f"{key} {suffix}"

    def fit_calibration(self, rows: Predictions) -> PostprocessingParameters:
        scale, shift = fit_temperature_scaling(rows.outputs, rows.targets, rows.weights, self.log_prior_shift)
        return self._build_calibration(scale, shift)

    def compute_probabilities(self, logits: Tensor, postprocessing: PostprocessingParameters) -> Tensor:
        return self.calibrate_logits(logits, postprocessing).softmax(1)

    def build_ranking(self, rows: Predictions, probabilities: Tensor) -> Ranking:
        assert self.binary_classes
        positive_index = self.binary_classes.positive
        return Ranking.from_scores(probabilities[:, positive_index], rows.targets == positive_index, rows.weights)

    def postprocess_outputs(self, outputs: Tensor, postprocessing: PostprocessingParameters) -> PostprocessedOutputs:
        probabilities = self.compute_probabilities(outputs, postprocessing)
        threshold = self.get_threshold(postprocessing)
        classes = self.binary_classes
        if threshold is None or classes is None:
            return PostprocessedOutputs(outputs.argmax(1), probabilities)
        is_positive = probabilities[:, classes.positive] >= threshold
        return PostprocessedOutputs(torch.where(is_positive, classes.positive, classes.negative), probabilities)

    def postprocess_baseline(self, outputs: Tensor) -> PostprocessedOutputs:
        return PostprocessedOutputs(outputs.argmax(1), outputs.double().softmax(1))

    def compute_metrics(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, float]:
        probabilities = postprocessed.probabilities
        assert probabilities is not None
        positive_index = self.binary_classes.positive if self.binary_classes else None
        metrics = self._count_confusions(rows, postprocessed).compute_metrics(positive_index)
        metrics["accuracy"] = metrics["recall_micro"]
        if self.binary_classes:
            ranking = self._rank_by_log_odds(rows)
            metrics |= {"auc": ranking.compute_auc(), "average_precision": ranking.compute_average_precision()}
        if self.needs_per_class_rankings:
            metrics |= self.compute_macro_ranking_metrics(
                Ranking.from_scores(probabilities[:, class_index], rows.targets == class_index, rows.weights)
                for class_index in rows.targets.unique().tolist()
            )
        if "log_loss" in self.directions:
            metrics["log_loss"] = rows.compute_weighted_mean(self.compute_row_losses(rows, postprocessed)).item()
        if "brier" in self.directions:
            target_probabilities = probabilities.gather(1, rows.targets[:, None])[:, 0]
            squared_errors = probabilities.square().sum(1) - 2 * target_probabilities + 1
            metrics["brier"] = rows.compute_weighted_mean(squared_errors).item() / (2 if self.binary_classes else 1)
        return {name: metrics[name] for name in self.directions}

    def compute_baseline_outputs(self, rows: Predictions) -> tuple[Tensor, str]:
        counts = self.training_counts
        if counts is None:
            counts = rows.targets.bincount(rows.weights, len(self.labels))
        priors = (counts / counts.sum()).clamp(min=_MIN_PROBABILITY)
        return priors.log().to(rows.outputs.dtype), repr(self.labels[int(counts.argmax())])

    def compute_row_errors(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        return (postprocessed.prediction != rows.targets).double()

    def compute_row_losses(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        assert postprocessed.probabilities is not None
        return -postprocessed.probabilities.gather(1, rows.targets[:, None])[:, 0].clamp(min=_MIN_PROBABILITY).log()

    def decode_values(self, values: Tensor) -> list[Any]:
        return [self.labels[class_index] for class_index in values.tolist()]

    def format_baseline_warning(
        self, rows: Predictions, postprocessed: PostprocessedOutputs, baseline: PostprocessedOutputs, baseline_name: str
    ) -> str | None:
        warning = super().format_baseline_warning(rows, postprocessed, baseline, baseline_name)
        if warning is None:
            return None
        loss_reductions = self.compute_row_losses(rows, baseline) - self.compute_row_losses(rows, postprocessed)
        _, has_lower_log_loss = compute_mean_improvement(rows, loss_reductions)
        if not has_lower_log_loss:
            return warning
        if self.threshold is not None or self.log_prior_shift is not None:  # These settings trade accuracy for recall.
            return None
        hint = ""
        if self.binary_classes and (rows.targets == self.binary_classes.positive).any():
            hint = f" To raise the recall of {self.labels[self.binary_classes.positive]!r}, set task.threshold=f1."
        accuracy_warning = warning.replace("The model", "The model's accuracy").removesuffix(".")
        return f"{accuracy_warning}, although its log loss is significantly lower.{hint}"

    def compute_details(
        self, rows: Predictions, postprocessed: PostprocessedOutputs, postprocessing: PostprocessingParameters
    ) -> dict[str, Any]:
        class_count = len(self.labels)
        support = rows.targets.bincount(minlength=class_count)
        confusion_counts = self._count_confusions(rows, postprocessed)
        details: dict[str, Any] = {"classes": confusion_counts.build_class_table(self.labels, support)}
        if class_count <= MAX_CLASSES_IN_MATRIX:
            flat_matrix = (rows.targets * class_count + postprocessed.prediction).bincount(minlength=class_count**2)
            details["confusion_matrix"] = flat_matrix.view(class_count, class_count).tolist()
        if self.binary_classes:
            details["positive"] = self.labels[self.binary_classes.positive]
        return details | self.describe_decision_rule(postprocessing)

    def describe_decision_rule(self, postprocessing: PostprocessingParameters) -> dict[str, Any]:
        details = super().describe_decision_rule(postprocessing)
        classes = self.binary_classes
        if not (details and classes):
            return details
        # Without a threshold, the prediction changes where the two logits are equal.
        tied_logits = self.calibrate_logits(torch.zeros(len(self.labels)), postprocessing)
        implied_threshold = (tied_logits[classes.positive] - tied_logits[classes.negative]).sigmoid().item()
        return {"positive": self.labels[classes.positive], "threshold": implied_threshold} | details

    def compute_plots(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, Any]:
        assert postprocessed.probabilities is not None
        if self.binary_classes is None:
            confidences, class_indices = postprocessed.probabilities.max(1)
            return {"calibration": compute_reliability_curve(confidences, class_indices == rows.targets, rows.weights)}
        positive_index = self.binary_classes.positive
        reliability_curve = compute_reliability_curve(
            postprocessed.probabilities[:, positive_index], rows.targets == positive_index, rows.weights
        )
        return self._rank_by_log_odds(rows).compute_curves() | {"calibration": reliability_curve}

    def _count_confusions(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> ConfusionCounts:
        return ConfusionCounts.from_predictions(postprocessed.prediction, rows.targets, rows.weights, len(self.labels))

    def _rank_by_log_odds(self, rows: Predictions) -> Ranking:
        """Return the ranking of `rows` by log odds, which avoids the ties of probabilities rounded to 0 or 1."""
        classes = self.binary_classes
        assert classes
        logits = rows.outputs.double()
        log_odds = logits[:, classes.positive] - logits[:, classes.negative]
        return Ranking.from_scores(log_odds, rows.targets == classes.positive, rows.weights)
