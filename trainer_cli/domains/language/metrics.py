"""The metrics of a language model. They count only the tokens that have a target."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.tasks.base import LossOnlyOutput
from trainer_cli.tasks.metrics.base import AllReduceSum, Metric

_SEQUENCE_LENGTH_ATTRIBUTE = "sequence_length"
_SEQUENCE_METRIC_CLASS_NAME = "MulticlassExactMatch"


def flatten_targets(targets: Tensor) -> Tensor:
    """Flatten `(samples, positions)` targets. The result records their length, for metrics of full sequences."""
    flat_targets = targets.flatten().long()
    if not torch.compiler.is_compiling():
        setattr(flat_targets, _SEQUENCE_LENGTH_ATTRIBUTE, targets.shape[-1])
    return flat_targets


class Perplexity(Metric):
    directions = {"perplexity": "min"}

    def __init__(self) -> None:
        self.sums: Tensor | None = None  # The negative log-likelihood and the token count, on the targets' device.

    def update(self, predictions: Tensor | LossOnlyOutput, targets: Tensor) -> None:
        token_count = (targets != IGNORED_TARGET).sum()
        if isinstance(predictions, LossOnlyOutput):
            negative_log_likelihood = (predictions.loss * token_count).where(token_count > 0, 0)
        else:  # The task's loss may include label smoothing.
            negative_log_likelihood = nn.functional.cross_entropy(predictions, targets, reduction="sum")
        sums = torch.stack([negative_log_likelihood.double(), token_count])
        self.sums = sums if self.sums is None else self.sums + sums

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        local_sums = torch.zeros(2, dtype=torch.float64) if self.sums is None else self.sums
        negative_log_likelihood, token_count = all_reduce_sum(local_sums)
        return {"perplexity": (negative_log_likelihood / token_count).exp().item()}


class MaskedTokenMetric(Metric):
    """Passes a configured metric only the tokens that have a target, whether or not it has an `ignore_index`.

    `exact_match` instead receives the samples that have a target, and counts those whose targets are all predicted.
    """

    def __init__(self, metric: Metric, vocab_size: int | None) -> None:
        """Wrap `metric`. Logits beyond `vocab_size` only pad the model's output projection, and are removed."""
        self.directions = metric.directions
        self._metric = metric
        self._vocab_size = vocab_size
        self.is_per_sequence = type(getattr(metric, "metric", None)).__name__ == _SEQUENCE_METRIC_CLASS_NAME

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        predictions = predictions[:, : self._vocab_size]
        has_target = targets != IGNORED_TARGET
        if self.is_per_sequence:
            shape = (-1, getattr(targets, _SEQUENCE_LENGTH_ATTRIBUTE, 1))
            predictions = predictions.argmax(1).view(shape)
            targets = targets.view(shape)
            has_target = has_target.view(shape).any(1)
        if has_target.any():
            self._metric.update(predictions[has_target], targets[has_target])

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        return self._metric.compute(all_reduce_sum)
