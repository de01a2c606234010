"""Rendering an image with its mask for `trainer inspect --output`."""

from torch import Tensor

from trainer_cli.data.batch import Sample
from trainer_cli.domains.vision.segmentation.overlays import overlay_masks


def render_mask_overlay(sample: Sample) -> Tensor | None:
    """Return the sample's image with its mask drawn over it, or None if its target is not a mask."""
    image = sample.get("input")
    mask = sample.get("target")
    if not (isinstance(image, Tensor) and isinstance(mask, Tensor)):
        return None
    if mask.is_floating_point() or mask.ndim != 2 or mask.shape != image.shape[-2:]:
        return None
    return overlay_masks(image[None], mask[None])[0]
