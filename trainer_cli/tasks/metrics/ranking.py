"""Ranking metrics for binary labels, and threshold selection."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from trainer_cli.tasks.metrics.postprocessing import ThresholdGoal

_MAX_CURVE_POINTS = 200


@dataclass(frozen=True)
class Ranking:
    """Weighted true and false positive counts at every possible threshold."""

    scores: np.ndarray  # The distinct scores, in descending order.
    true_positives: np.ndarray  # For each score, the weight of the positive samples that score at least as high.
    false_positives: np.ndarray  # The same for the negative samples.

    @classmethod
    def from_scores(cls, scores: Tensor, is_positive: Tensor, weights: Tensor) -> Self:
        """Rank the samples by `scores`. Samples of zero weight are excluded."""
        indices = np.flatnonzero(weights.numpy() > 0)
        indices = indices[np.argsort(-scores.numpy()[indices])]
        sorted_scores = scores.numpy()[indices]
        sorted_labels = is_positive.numpy()[indices]
        sorted_weights = weights.numpy()[indices]
        is_last_of_tie = np.append(sorted_scores[1:] != sorted_scores[:-1], True)[: len(indices)]
        return cls(
            sorted_scores[is_last_of_tie],
            np.cumsum(sorted_weights * sorted_labels)[is_last_of_tie],
            np.cumsum(sorted_weights * ~sorted_labels)[is_last_of_tie],
        )

    @property
    def has_both_classes(self) -> bool:
        return bool(len(self.scores) and self.true_positives[-1] and self.false_positives[-1])

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives)

    def compute_auc(self) -> float:
        """Return the area under the ROC curve, or NaN unless both classes occur."""
        if not self.has_both_classes:
            return math.nan
        trapezoid_heights = self.recall - np.diff(self.recall, prepend=0) / 2
        return float(np.diff(self.false_positives, prepend=0) @ trapezoid_heights / self.false_positives[-1])

    def compute_average_precision(self) -> float:
        """Return the average precision, or NaN if there is no positive sample."""
        if not self.true_positives[-1:].any():
            return math.nan
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def find_threshold(self, goal: str | ThresholdGoal) -> float:
        """Return the probability threshold for `goal`. An unattainable precision is replaced by the highest one."""
        if not self.has_both_classes:
            return 0.5
        if isinstance(goal, str):
            f1 = 2 * self.true_positives / (self.true_positives + self.false_positives + self.true_positives[-1])
            index = f1.argmax()
        elif "recall" in goal:
            index = (self.recall >= goal["recall"]).argmax()
        else:
            min_precision = min(goal["precision"], self.precision.max())
            index = np.where(self.precision >= min_precision, self.true_positives, -1).argmax()
        # At the midpoint to the next score, rounding differences cannot change a held-out row's prediction.
        return float(self.scores[index] + np.append(self.scores, 0)[index + 1]) / 2

    def compute_curves(self) -> dict[str, list[list[float]]]:
        """Return points of the ROC curve and of the precision-recall curve, or no curves unless both classes occur."""
        if not self.has_both_classes:
            return {}
        false_positive_rate = self.false_positives / self.false_positives[-1]
        curve_positions = np.linspace(0, 2 - 1e-9, _MAX_CURVE_POINTS)
        indices = np.unique(np.searchsorted(self.recall + false_positive_rate, curve_positions))
        roc = np.stack([np.append(0, false_positive_rate[indices]), np.append(0, self.recall[indices])], 1)
        precision_recall = np.stack([self.recall[indices], self.precision[indices]], 1)
        return {"roc": roc.round(4).tolist(), "precision_recall": precision_recall.round(4).tolist()}
