"""The `segmentation` task."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer_cli.config.schema import LossOption, MetricOption, NonNegative
from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.vision.segmentation.overlays import overlay_masks
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Losses
from trainer_cli.tasks.class_statistics import get_class_labels
from trainer_cli.tasks.classification import Classification
from trainer_cli.tasks.losses import compute_per_sample_loss
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor

_RENDERED_SAMPLE_COUNT = 4
_MAX_RENDERED_SIDE = 192


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Segmentation(Classification):
    """The model outputs logits of shape (classes, height, width). Metrics: `iou`, `dice` and pixel `accuracy`.

    With two classes, `iou` and `dice` are those of the foreground. With more, they are means over the classes.
    `dice_weight` times a soft Dice loss is added to the loss, which helps classes with few pixels.
    """

    def __init__(
        self,
        data_spec: DataSpec,
        loss: LossOption | None = None,
        metrics: list[MetricOption] | None = None,
        dice_weight: NonNegative = 1.0,
    ) -> None:
        super().__init__(data_spec, loss, metrics)
        self.dice_weight = dice_weight
        self._has_positions = True
        classes = data_spec.classes or []
        self.positive = str(classes[1]) if len(classes) == 2 else None

    def check_outputs(self, outputs: Any) -> None:
        super().check_outputs(outputs)
        if outputs.ndim < 4:
            raise InputError(
                "task.type=segmentation needs outputs of shape (samples, classes, height, width), but the model "
                f"returned {tuple(outputs.shape)}. Use a model such as unet."
            )

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        """Return the mean loss over images, weighted equally so that micro-batches match the full batch."""
        if "mix" in batch:
            raise InputError("mixup cannot interpolate the masks of task.type=segmentation. Remove it from data.ops.")
        targets = self._get_class_targets(batch)
        is_valid_pixel = targets != self._ignore_index
        image_losses = self._compute_criterion_losses(self._arrange_logits(outputs), targets, is_valid_pixel)
        if self.dice_weight:
            dice_losses = _compute_dice_losses(self.compute_logits(outputs), targets, is_valid_pixel)
            image_losses = image_losses + self.dice_weight * dice_losses
        return image_losses.mean()

    def weight(self, batch: Batch) -> float:
        return count_rows(batch)

    def is_weight_row_count(self, batch: Batch) -> bool:
        return type(self).weight is Segmentation.weight

    def get_count_metric_names(self, has_positive: bool) -> list[str]:
        return ["iou", "dice", *super().get_count_metric_names(has_positive)]

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.vision.mask_prediction import MaskPredictor  # It imports this module.

        return MaskPredictor(model)

    def render_images(self, outputs: Tensor, batch: Batch) -> dict[str, Tensor]:
        images = batch.get("input")
        targets = self._get_class_targets(batch)[:_RENDERED_SAMPLE_COUNT]
        if not isinstance(images, Tensor) or outputs.ndim != 4 or images.shape[-2:] != targets.shape[1:]:
            return {}
        images = images[:_RENDERED_SAMPLE_COUNT]
        targets = targets.where(targets != self._ignore_index, -1)
        predictions = self.compute_logits(outputs[:_RENDERED_SAMPLE_COUNT]).argmax(1)
        mask_rows = (torch.zeros_like(targets), targets, predictions)
        grid = torch.cat([torch.cat(list(overlay_masks(images, masks)), 2) for masks in mask_rows], 1)
        downscale_factor = math.ceil(max(targets.shape[1:]) / _MAX_RENDERED_SIDE)
        return {"Images, their masks, and the predicted ones": functional.avg_pool2d(grid, downscale_factor)}

    def predict_class_indices(self, outputs: Tensor, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return one sample's mask, resized to `size`, from `outputs` of shape (1, classes, height, width)."""
        logits = self.compute_logits(outputs)
        if size and tuple(size) != logits.shape[2:]:
            logits = functional.interpolate(logits, size, mode="bilinear")
        return logits[0].argmax(0).cpu().numpy()

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        return self.decode_at_sizes(outputs, [None] * len(outputs))

    def decode_at_sizes(self, outputs: Tensor, sizes: Sequence[tuple[int, int] | None]) -> dict[str, list[Any]]:
        """Return an array of labels for each sample, resized to its entry in `sizes` unless that is None."""
        labels = np.array(get_class_labels(self.spec, self._arrange_logits(outputs).shape[1]))
        predictions = [
            labels[self.predict_class_indices(sample_outputs[None], size)]
            for sample_outputs, size in zip(outputs, sizes, strict=True)
        ]
        return {"prediction": predictions}

    def _compute_criterion_losses(self, logits: Tensor, targets: Tensor, is_valid_pixel: Tensor) -> Tensor:
        """Return each image's loss. The unreduced cross-entropy, unlike its mean, is deterministic on CUDA."""
        if self.is_binary_loss:
            binary_targets = (targets * is_valid_pixel).to(logits.dtype)
            losses = compute_per_sample_loss(self.criterion, logits[:, 1] - logits[:, 0], binary_targets)
        else:
            losses = compute_per_sample_loss(self.criterion, logits, targets)
        if losses.shape[1] == 1:  # The criterion has reduced each image already.
            return losses[:, 0]
        is_valid_pixel = is_valid_pixel.flatten(1)
        return (losses * is_valid_pixel).sum(1) / is_valid_pixel.sum(1).clamp(min=1)


def _compute_dice_losses(logits: Tensor, targets: Tensor, is_valid_pixel: Tensor) -> Tensor:
    """Return the soft Dice loss of each image, averaged over the classes."""
    probabilities = (logits.softmax(1) * is_valid_pixel[:, None]).flatten(2)
    class_indices = (targets * is_valid_pixel).flatten(1)
    is_valid_pixel = is_valid_pixel.flatten(1)
    if probabilities.is_cpu:
        zeros = probabilities.new_zeros(probabilities.shape[:2])
        intersections = zeros.scatter_add(1, class_indices, probabilities.gather(1, class_indices[:, None])[:, 0])
        target_counts = zeros.scatter_add(1, class_indices, is_valid_pixel.to(probabilities.dtype))
    else:  # On CUDA, a deterministic scatter_add sorts all pixels and then sums each class serially.
        all_classes = torch.arange(probabilities.shape[1], device=probabilities.device)
        is_target = (class_indices[:, None] == all_classes[:, None]) & is_valid_pixel[:, None]
        intersections = (probabilities * is_target).sum(2)
        target_counts = is_target.sum(2)
    dice = (2 * intersections + 1) / (probabilities.sum(2) + target_counts + 1)
    return 1 - dice.mean(1)
