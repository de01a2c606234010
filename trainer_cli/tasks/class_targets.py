"""Conversions of classification targets between class indices and class probabilities."""

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import Batch
from trainer_cli.errors import InputError
from trainer_cli.utils.tensors import reshape_for_row_broadcast


def blend_targets(targets: Tensor, mix: Batch, class_count: int) -> Tensor:
    """Return the class probabilities of samples that the `mixup` op has blended."""
    probabilities = to_class_probabilities(targets, class_count)
    partner_probabilities = to_class_probabilities(to_class_targets(mix["target"]), class_count)
    return torch.lerp(probabilities, partner_probabilities, reshape_for_row_broadcast(mix["share"], probabilities))


def to_class_probabilities(targets: Tensor, class_count: int) -> Tensor:
    if targets.is_floating_point():
        return targets
    return nn.functional.one_hot(targets, class_count).movedim(-1, 1).float()


def to_class_targets(targets: Tensor) -> Tensor:
    """Return int64 class indices, or `targets` unchanged if they are class probabilities."""
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    if targets.dtype == torch.int64 or (targets.is_floating_point() and targets.ndim > 1):
        return targets
    if targets.is_floating_point() and (targets % 1).any():
        invalid_target = targets[targets % 1 != 0][0].item()
        raise InputError(
            f"The target {invalid_target:g} is not an integer, so it is not a class index. Set task.type=regression."
        )
    return targets.long()
