"""The evaluator for a model that predicts any number of labels for each sample."""

from typing import Any

import torch
from torch import Tensor

from trainer_cli.tasks.metrics.calibration import compute_reliability_curve, fit_temperature_scaling
from trainer_cli.tasks.metrics.confusion import ConfusionCounts
from trainer_cli.tasks.metrics.postprocessing import PostprocessedOutputs, PostprocessingParameters, Threshold
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.metrics.probabilities import ProbabilityEvaluator
from trainer_cli.tasks.metrics.ranking import Ranking

_MIN_BASELINE_PROBABILITY = 1e-7
_MIN_PROBABILITY = 1e-15  # Probabilities are clamped to this in the log loss.


class MultiLabelEvaluator(ProbabilityEvaluator):
    """Evaluates multi-label logits. Labels share one calibration and threshold, as a rare label has too few rows."""

    def __init__(
        self,
        labels: list[Any],
        metric_names: list[str],
        *,
        training_frequencies: Tensor | None,
        log_prior_shift: Tensor | None,
        threshold: Threshold | None,
        calibrate: bool,
    ) -> None:
        super().__init__(labels, metric_names, log_prior_shift, threshold, calibrate)
        self.training_frequencies = training_frequencies

    def fit_calibration(self, rows: Predictions) -> PostprocessingParameters:
        def to_binary_logits(values: Tensor) -> Tensor:
            return torch.nn.functional.pad(values.expand_as(rows.outputs).reshape(-1, 1), (1, 0))

        direction = None if self.log_prior_shift is None else to_binary_logits(self.log_prior_shift)
        targets = _binarize_targets(rows).flatten().long()
        scale, shift = fit_temperature_scaling(
            to_binary_logits(rows.outputs), targets, _repeat_weights(rows), direction
        )
        return self._build_calibration(scale, shift)

    def compute_probabilities(self, logits: Tensor, postprocessing: PostprocessingParameters) -> Tensor:
        return self.calibrate_logits(logits, postprocessing).sigmoid()

    def build_ranking(self, rows: Predictions, probabilities: Tensor) -> Ranking:
        return Ranking.from_scores(probabilities.flatten(), _binarize_targets(rows).flatten(), _repeat_weights(rows))

    def postprocess_outputs(self, outputs: Tensor, postprocessing: PostprocessingParameters) -> PostprocessedOutputs:
        probabilities = self.compute_probabilities(outputs, postprocessing)
        threshold = self.get_threshold(postprocessing)
        return PostprocessedOutputs(outputs > 0 if threshold is None else probabilities >= threshold, probabilities)

    def postprocess_baseline(self, outputs: Tensor) -> PostprocessedOutputs:
        return PostprocessedOutputs(outputs > 0, outputs.double().sigmoid())

    def compute_metrics(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, float]:
        assert postprocessed.probabilities is not None
        targets = _binarize_targets(rows)
        metrics = self._count_confusions(rows, postprocessed).compute_metrics()
        metrics["accuracy"] = rows.compute_weighted_mean((postprocessed.prediction == targets).all(1)).item()
        if self.needs_per_class_rankings:
            metrics |= self.compute_macro_ranking_metrics(
                Ranking.from_scores(label_logits, label_targets, rows.weights)
                for label_logits, label_targets in zip(rows.outputs.T, targets.T, strict=True)
            )
        if "log_loss" in self.directions:
            metrics["log_loss"] = rows.compute_weighted_mean(self.compute_row_losses(rows, postprocessed)).item()
        if "brier" in self.directions:
            squared_errors = (targets.double() - postprocessed.probabilities).square()
            metrics["brier"] = rows.compute_weighted_mean(squared_errors).mean().item()
        return {name: metrics[name] for name in self.directions}

    def compute_baseline_outputs(self, rows: Predictions) -> tuple[Tensor, str]:
        frequencies = self.training_frequencies
        if frequencies is None:
            frequencies = rows.compute_weighted_mean(_binarize_targets(rows))
        (majority_labels,) = self.decode_values(frequencies[None] > 0.5)
        baseline_name = ", ".join(map(repr, majority_labels)) or "with no tag"
        return frequencies.logit(_MIN_BASELINE_PROBABILITY).to(rows.outputs.dtype), baseline_name

    def compute_row_errors(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        return (postprocessed.prediction != _binarize_targets(rows)).sum(1).double()

    def compute_row_losses(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        probabilities = postprocessed.probabilities
        assert probabilities is not None
        likelihoods = probabilities.where(_binarize_targets(rows), 1 - probabilities)
        return -likelihoods.clamp(min=_MIN_PROBABILITY).log().mean(1)

    def decode_values(self, values: Tensor) -> list[Any]:
        row_labels: list[list[Any]] = [[] for _ in range(len(values))]
        for row_index, label_index in (values > 0.5).nonzero().tolist():
            row_labels[row_index].append(self.labels[label_index])
        return row_labels

    def compute_details(
        self, rows: Predictions, postprocessed: PostprocessedOutputs, postprocessing: PostprocessingParameters
    ) -> dict[str, Any]:
        support = _binarize_targets(rows).sum(0)
        confusion_counts = self._count_confusions(rows, postprocessed)
        details: dict[str, Any] = {"classes": confusion_counts.build_class_table(self.labels, support)}
        return details | self.describe_decision_rule(postprocessing)

    def compute_plots(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, Any]:
        probabilities = postprocessed.probabilities
        assert probabilities is not None
        outcomes = _binarize_targets(rows).flatten()
        reliability_curve = compute_reliability_curve(probabilities.flatten(), outcomes, _repeat_weights(rows))
        return self.build_ranking(rows, probabilities).compute_curves() | {"calibration": reliability_curve}

    def _count_confusions(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> ConfusionCounts:
        predictions = postprocessed.prediction
        targets = _binarize_targets(rows)
        return ConfusionCounts(
            true_positives=rows.weights @ (predictions & targets).double(),
            predicted=rows.weights @ predictions.double(),
            actual=rows.weights @ targets.double(),
        )


def _binarize_targets(rows: Predictions) -> Tensor:
    return rows.targets > 0.5


def _repeat_weights(rows: Predictions) -> Tensor:
    """Return a weight for each (row, label) pair, in row-major order."""
    return rows.weights.repeat_interleave(rows.outputs.shape[1])
