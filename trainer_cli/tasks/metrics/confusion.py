"""Classification metrics that are computed from confusion counts."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trainer_cli.tasks.metrics.base import AllReduceSum, Metric
from trainer_cli.tasks.metrics.evaluator import format_no_improvement_warning

MAX_CLASSES_IN_MATRIX = 1000
PER_CLASS_METRIC_NAMES = ("precision", "recall", "f1")


@dataclass(frozen=True)
class ConfusionCounts:
    """For each class or label, the total sample weight of its true positives, its predictions and its targets."""

    true_positives: Tensor
    predicted: Tensor
    actual: Tensor

    @classmethod
    def from_predictions(cls, predictions: Tensor, targets: Tensor, weights: Tensor, class_count: int) -> Self:
        true_positives = targets.bincount(weights * (predictions == targets), class_count)
        return cls(true_positives, predictions.bincount(weights, class_count), targets.bincount(weights, class_count))

    def compute_per_class_metrics(self) -> dict[str, Tensor]:
        """Return precision, recall and F1. An undefined value, such as precision with no predictions, is NaN."""
        f1 = 2 * self.true_positives / (self.predicted + self.actual)
        return {
            "precision": self.true_positives / self.predicted,
            "recall": self.true_positives / self.actual,
            "f1": f1.where(self.actual > 0, math.nan),
        }

    def compute_iou(self) -> Tensor:
        return self.true_positives / (self.predicted + self.actual - self.true_positives)

    def compute_metrics(self, positive_index: int | None = None) -> dict[str, float]:
        """Return macro averages over the classes that occur, micro averages, and the positive class's values."""
        is_present = self.predicted + self.actual > 0
        pooled_counts = ConfusionCounts(self.true_positives.sum(), self.predicted.sum(), self.actual.sum())
        micro_averages = pooled_counts.compute_per_class_metrics()
        metrics = {}
        for name, values in self.compute_per_class_metrics().items():
            metrics[f"{name}_macro"] = values[is_present].nan_to_num().mean().item()
            metrics[f"{name}_micro"] = micro_averages[name].item()
            if positive_index is not None:
                metrics[name] = values[positive_index].item()
        return metrics

    def build_class_table(self, labels: list[Any], support: Tensor) -> list[dict[str, Any]]:
        """Return one record for each class, with its label, its metrics and its sample count from `support`."""
        columns = {"label": labels}
        columns |= {name: values.tolist() for name, values in self.compute_per_class_metrics().items()}
        columns["support"] = support.long().tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def qualify_metric_names(names: list[str], has_positive: bool) -> list[str]:
    """Remove duplicates from `names`. Without a positive class, a name such as `f1` becomes `f1_macro`."""
    averaged_names = () if has_positive else (*PER_CLASS_METRIC_NAMES, "auc", "average_precision")
    return list(dict.fromkeys(f"{name}_macro" if name in averaged_names else name for name in names))


class StreamingClassificationMetric(Metric):
    """Accumulates only counts, for outputs that are too large to collect, such as a class for each pixel."""

    def __init__(
        self,
        labels: list[Any],
        metric_names: list[str],
        positive_index: int | None,
        majority_index: int | None,
        ignore_index: int,
    ) -> None:
        """Create the metric. Its baseline predicts `majority_index`, or the most frequent class if that is None."""
        self.labels = labels
        self.positive_index = positive_index
        self.majority_index = majority_index
        self.ignore_index = ignore_index
        self.directions = dict.fromkeys(metric_names, "max")
        self.has_matrix = len(labels) <= MAX_CLASSES_IN_MATRIX
        # Without a confusion matrix there are three rows: true positives, predictions and targets.
        row_count = len(labels) if self.has_matrix else 3
        self.counts = torch.zeros(row_count * len(labels), dtype=torch.int64)

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        predicted_classes = predictions.argmax(1)
        class_count = len(self.labels)
        is_counted = targets != self.ignore_index
        targets = targets.where(is_counted, 0)
        if self.has_matrix:
            indices = targets * class_count + predicted_classes
            increments = is_counted
        else:
            indices = torch.cat([targets, predicted_classes + class_count, targets + 2 * class_count])
            increments = torch.cat([is_counted & (predicted_classes == targets), is_counted, is_counted])
        self.counts = self.counts.to(indices.device).index_add_(0, indices, increments.long())

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        matrix = all_reduce_sum(self.counts).cpu().view(-1, len(self.labels))
        count_vectors = (matrix.diagonal(), matrix.sum(0), matrix.sum(1)) if self.has_matrix else matrix
        counts = ConfusionCounts(*(row.double() for row in count_vectors))
        metrics = self._compute_metrics(counts)
        majority_index = int(counts.actual.argmax()) if self.majority_index is None else self.majority_index
        is_majority = torch.arange(len(self.labels)) == majority_index
        baseline_counts = ConfusionCounts(counts.actual * is_majority, counts.actual.sum() * is_majority, counts.actual)
        baseline_metrics = self._compute_metrics(baseline_counts)
        baseline_name = repr(self.labels[majority_index])
        details: dict[str, Any] = {"classes": counts.build_class_table(self.labels, counts.actual)}
        if "iou" in self.directions:
            for record, iou in zip(details["classes"], counts.compute_iou().tolist(), strict=True):
                record["iou"] = iou
        if self.has_matrix:
            details["confusion_matrix"] = matrix.tolist()
        details |= {"baseline": baseline_metrics, "baseline_answer": baseline_name}
        primary_name = next(iter(self.directions))
        if not metrics[primary_name] > baseline_metrics[primary_name]:
            details["remark"] = format_no_improvement_warning(baseline_name)
        return metrics | details

    def _compute_metrics(self, counts: ConfusionCounts) -> dict[str, float]:
        metrics = counts.compute_metrics(self.positive_index)
        metrics["accuracy"] = metrics["recall_micro"]
        iou = counts.compute_iou()
        if self.positive_index is None:
            metrics["iou"] = iou.nanmean().item()
            metrics["dice"] = metrics["f1_macro"]
        else:
            positive_iou = iou[self.positive_index]
            metrics["iou"] = positive_iou.item()
            metrics["dice"] = (2 * positive_iou / (1 + positive_iou)).item()
        return {name: metrics[name] for name in self.directions}
