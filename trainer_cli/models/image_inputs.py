"""The input conventions that image models share."""

import torch
from torch import Tensor

from trainer_cli.data.ops.base import validate_channels_first
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError


def get_image_shape(spec: DataSpec) -> tuple[int, ...]:
    """Return the (channels, height, width) of the input. Raise `InputError` if the input is not an image."""
    shape = spec.input_shape
    if len(shape) not in (2, 3):
        raise InputError(
            "the model requires images of shape (channels, height, width) or (height, width), but the input has "
            f"shape {shape}."
        )
    validate_channels_first(shape)
    return shape if len(shape) == 3 else (1, *shape)


def convert_to_images(inputs: Tensor) -> Tensor:
    """Return a batch as floats of shape (samples, channels, height, width), without rescaling its values."""
    images = inputs.unsqueeze(1) if inputs.ndim == 3 else inputs
    return images if images.is_floating_point() else images.to(torch.get_default_dtype())
