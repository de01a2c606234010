"""Converting the images that hooks and tasks log to Pillow images."""

import base64
import io
import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from trainer_cli.data.batch import Sample
from trainer_cli.errors import InputError


def to_pil_image(image: Any) -> Image.Image:
    """Convert a Pillow image, or a tensor or array of one image or a batch. A batch becomes a grid.

    uint8 values, and floats from 0 to 1, are shown unchanged. Any other range is rescaled to 0 to 1.
    Raise `InputError` if the shape is not that of an image.
    """
    if isinstance(image, Image.Image):
        return image.copy()
    values = torch.as_tensor(image.copy() if hasattr(image, "copy") else image).detach().cpu()
    pixels = values / 255 if values.dtype == torch.uint8 else values.float().nan_to_num()
    if pixels.ndim not in (2, 3, 4) or not pixels.numel():
        raise InputError(
            f"`image` has the shape {tuple(pixels.shape)}. Pass an image with 2 or 3 dimensions, or a batch with 4."
        )
    if pixels.min() < 0 or pixels.max() > 1:
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-9)
    grid = _tile_images(_to_channels_first_batch(pixels))
    return Image.fromarray((grid * 255).round().byte().permute(1, 2, 0).squeeze(2).contiguous().numpy())


def encode_png_base64(image: Any) -> str:
    """Return `image`, in any form that `to_pil_image` accepts, as a base64-encoded PNG file."""
    content = io.BytesIO()
    to_pil_image(image).save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def get_input_image(sample: Sample) -> Any:
    """Return the `input` of `sample` or, for a table, the first of its inputs that is an image."""
    inputs = sample.get("input")
    if isinstance(inputs, dict):
        return next((value for value in inputs.values() if getattr(value, "ndim", 0) == 3), None)
    return inputs


def create_thumbnail(pixels: Tensor, size: int) -> Image.Image:
    """Return a 2-D or channels-first image, scaled so that its longer side has `size` pixels."""
    channels = pixels.float().reshape(-1, *pixels.shape[-2:])
    rgb_channels = channels if len(channels) == 3 else channels[:1].expand(3, -1, -1)
    image = to_pil_image(rgb_channels[None])
    scale = size / max(image.size)
    scaled_size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(scaled_size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)


def _to_channels_first_batch(pixels: Tensor) -> Tensor:
    """Reshape to (images, channels, height, width)."""
    if pixels.ndim == 2:
        return pixels[None, None]
    batch = pixels if pixels.ndim == 4 else pixels[None]
    if batch.shape[1] in (1, 3, 4):
        return batch
    if batch.shape[3] in (1, 3, 4):
        return batch.movedim(3, 1)
    return batch.flatten(0, 1)[:, None]  # Without a channel dimension, each plane is a grayscale image.


def _tile_images(images: Tensor) -> Tensor:
    if len(images) == 1:
        return images[0]
    column_count = math.ceil(len(images) ** 0.5)
    padded_images = nn.functional.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % column_count), value=1)
    return padded_images.unflatten(0, (-1, column_count)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
