"""The built-in losses. A config can also name any loss class of torch.nn."""

import copy
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import BelowOne, NonNegative, Positive
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

ClassWeights = list[NonNegative] | Literal["balanced"]


@declare_capabilities(Capability.BUILT_IN)
def build_cross_entropy_loss(
    data_spec: DataSpec, label_smoothing: BelowOne = 0.0, weight: ClassWeights | None = None
) -> nn.Module:
    """Return a cross-entropy loss. `weight` lists class weights; `balanced` uses inverse class frequencies."""
    if weight == "balanced":
        encoder = data_spec.get_target_encoder(ClassLabels)
        if not (encoder and encoder.counts):
            raise InputError(
                "weight=balanced requires the class counts of the training data, and the source has none. "
                "Set `weight` to a number for each class."
            )
        present_class_count = sum(map(bool, encoder.counts))
        weight = [
            sum(encoder.counts) / (present_class_count * sample_count) if sample_count else 1.0
            for sample_count in encoder.counts
        ]
    return nn.CrossEntropyLoss(torch.tensor(weight) if weight else None, label_smoothing=label_smoothing)


@declare_capabilities(Capability.BUILT_IN)
def build_binary_cross_entropy_loss(data_spec: DataSpec, weight: ClassWeights | None = None) -> nn.Module:
    """Return a multi-label loss. `weight` lists positive weights; `balanced` uses negative-to-positive ratios."""
    if weight == "balanced":
        frequencies = _get_positive_frequencies(data_spec)
        if not frequencies:
            raise InputError(
                "weight=balanced requires the label frequencies of the training data, and the source has none. "
                "Set `weight` to a number for each label."
            )
        weight = [(1 - frequency) / frequency if 0 < frequency < 1 else 1.0 for frequency in frequencies]
    return nn.BCEWithLogitsLoss(pos_weight=torch.tensor(weight) if weight else None)


def _get_positive_frequencies(data_spec: DataSpec) -> list[float] | None:
    class_encoder = data_spec.get_target_encoder(ClassLabels)
    if class_encoder and class_encoder.counts and len(class_encoder.counts) == 2:
        return [class_encoder.counts[1] / sum(class_encoder.counts)]
    multi_label_encoder = data_spec.get_target_encoder(MultiLabelEncoder)
    return multi_label_encoder.frequencies if multi_label_encoder else None


@declare_capabilities(Capability.BUILT_IN)
def build_mse_loss() -> nn.Module:
    """Return the mean squared error loss."""
    return nn.MSELoss()


@declare_capabilities(Capability.BUILT_IN)
def build_l1_loss() -> nn.Module:
    """Return the mean absolute error loss."""
    return nn.L1Loss()


@declare_capabilities(Capability.BUILT_IN)
def build_huber_loss(delta: Positive = 1.0) -> nn.Module:
    """Return the Huber loss: quadratic for errors up to `delta`, and linear above it."""
    return nn.HuberLoss(delta=delta)


def compute_per_sample_loss(criterion: Callable[..., Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
    """Return unreduced losses of the shape (samples, values). A criterion without `reduction` yields one column."""
    if getattr(criterion, "reduction", None) == "mean":
        unreduced_criterion = copy.copy(criterion)
        unreduced_criterion.reduction = "none"  # type: ignore[attr-defined]
        return unreduced_criterion(outputs, targets).reshape(len(outputs), -1)
    return torch.vmap(lambda output, target: criterion(output[None], target[None]))(outputs, targets)[:, None]
