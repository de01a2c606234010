"""Rendering masks over their images."""

import colorsys

import torch
from torch import Tensor

_OPACITY = 0.45
_HUE_STEP = 0.618  # Multiples of the golden ratio stay distinct for any number of classes.
_IGNORED_COLOR = (0.5, 0.5, 0.5)


def overlay_masks(images: Tensor, masks: Tensor) -> Tensor:
    """Return RGB images in [0, 1] on the host, with `masks` of shape (samples, height, width) blended over them.

    Class 0 is transparent, and negative (ignored) values are gray.
    """
    masks = masks.cpu().long()
    images = images.detach().cpu().float().nan_to_num().reshape(len(masks), -1, *masks.shape[1:])
    min_value = images.amin((1, 2, 3), keepdim=True)
    max_value = images.amax((1, 2, 3), keepdim=True)
    images = (images - min_value) / (max_value - min_value).clamp(min=1e-9)
    if images.shape[1] != 3:
        images = images[:, :1].expand(-1, 3, -1, -1)
    class_colors = [colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 1, 1) for index in range(max(1, int(masks.max())))]
    palette = torch.tensor([_IGNORED_COLOR, (0, 0, 0), *class_colors])
    pixel_colors = palette[masks.clamp(min=-1) + 1].movedim(3, 1)
    return torch.lerp(images, pixel_colors, (masks != 0)[:, None] * _OPACITY)
