"""Image types and helpers for the core and the domains. The decoder is the registry's `image` encoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.encoders.base import Encoder

T = TypeVar("T")

FitMode = Literal["crop", "stretch", "pad"]
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_MAX_INSPECTED_IMAGES = 200


class BaseImageEncoder(Encoder, ABC):
    """Decodes images and resizes them to `size` as `fit` specifies. With no `size`, each keeps its original size.

    An item is a path, the bytes of a file, or a Pillow image.
    """

    size: tuple[int, int] | None
    fit: FitMode
    channels: Literal[1, 3] = 3
    levels: tuple[float, float] | None = None  # For images of more than 8 bits: the values that map to 0 and 1.

    @abstractmethod
    def fit_levels(self, items: Sequence[Any]) -> Self:
        """Return a copy whose `levels` span the values of `items`, if those have more than 8 bits."""

    @abstractmethod
    def transform(self, item: Any) -> np.ndarray:
        """Return pixels of shape (channels, height, width): uint8, or float32 for an image of more than 8 bits.

        Raises `InputError` if `item` cannot be decoded.
        """

    @abstractmethod
    def count_pixels(self, item: Any) -> int:
        """Return the number of pixels that the header of `item` declares. Raises `InputError` if it is invalid."""

    def copy_levels_from(self, fitted_encoder: Encoder | None) -> Self:
        """Return a copy with the `levels` of `fitted_encoder`, or with no `levels` if it is not an image encoder."""
        levels = fitted_encoder.levels if isinstance(fitted_encoder, BaseImageEncoder) else None
        return self.model_copy(update={"levels": levels})

    def inherit_value_range(self, previous_encoder: Encoder) -> Self:
        has_levels = isinstance(previous_encoder, BaseImageEncoder) and previous_encoder.levels is not None
        return self.copy_levels_from(previous_encoder) if has_levels else self


def select_evenly_spaced(items: Sequence[T]) -> Sequence[T]:
    """Return at most 200 of `items`, for inspecting a large collection of images."""
    return items[:: max(1, math.ceil(len(items) / _MAX_INSPECTED_IMAGES))]


def scale_to_unit_range(pixels: Tensor) -> Tensor:
    """Convert uint8 pixels to float32 in [0, 1], with the same result on every device. Other dtypes pass through."""
    if pixels.dtype != torch.uint8:
        return pixels
    if pixels.is_cpu:
        return pixels.float().div_(255)
    # CUDA replaces a division by a Python number with a multiplication, which rounds differently.
    return pixels / torch.full((), 255, dtype=torch.float32, device=pixels.device)
