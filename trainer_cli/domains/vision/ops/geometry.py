"""Geometric transforms of images. Random values are drawn on the host, and no op reads from the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from trainer_cli.config.schema import NonNegativeInt, Positive, Probability
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.ops.base import ImageOp, Size, get_height_and_width
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import SampleRng


def _resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return functional.interpolate(images.float(), size, mode="bilinear", antialias=True)


def _compute_crop_margins(images: Tensor, size: Size) -> tuple[int, int]:
    """Return the numbers of rows and columns that a crop of `size` removes from `images`."""
    height, width = get_height_and_width(size)
    image_height, image_width = images.shape[2:]
    if height > image_height or width > image_width:
        raise InputError(
            f"a crop of size={height}x{width} does not fit in images of {image_height}x{image_width} pixels. "
            "Lower `size`, or resize the images first."
        )
    return image_height - height, image_width - width


def sample_boxes(
    shape: tuple[int, ...], scale: tuple[float, float], ratio: tuple[float, float], rng: SampleRng
) -> Tensor:
    """Sample a box in each image of a batch of `shape`, with an area in `scale` and an aspect ratio in `ratio`.

    Returns a host tensor of shape (4, samples): the top, left, height and width, as fractions of the image's sides.
    """
    area_values, aspect_values, top_values, left_values = rng.draw_uniform(4).double()
    area = scale[0] + (scale[1] - scale[0]) * area_values
    aspect = (math.log(ratio[0]) + math.log(ratio[1] / ratio[0]) * aspect_values).exp() * shape[2] / shape[3]
    height = (area / aspect).sqrt().clamp(max=1)
    width = (area * aspect).sqrt().clamp(max=1)
    return torch.stack([(1 - height) * top_values, (1 - width) * left_values, height, width]).float()


def compute_pixel_centers(pixel_count: int, device: torch.device) -> Tensor:
    """Return the center of each pixel along one axis, as a fraction of the axis."""
    return (torch.arange(pixel_count, device=device) + 0.5) / pixel_count


@declare_capabilities(Capability.BUILT_IN)
class Resize(ImageOp):
    """Resize images to `size`: one number for a square, or a height and a width."""

    sets_size = True
    moves_pixels = True

    def __init__(self, size: Size, key: str = "input", keys: list[str] | None = None) -> None:
        self.size = size
        self.set_keys(key, keys)

    def transform_images(self, images: Tensor) -> Tensor:
        return _resize_images(images, get_height_and_width(self.size))

    def transform_masks(self, masks: Tensor) -> Tensor:
        resized_masks = functional.interpolate(masks.float(), get_height_and_width(self.size), mode="nearest-exact")
        return resized_masks.to(masks.dtype)


@declare_capabilities(Capability.BUILT_IN)
class CenterCrop(Resize):
    """Crop `size` pixels from the center."""

    needs_equal_sizes = True

    def transform_images(self, images: Tensor) -> Tensor:
        height, width = get_height_and_width(self.size)
        row_margin, column_margin = _compute_crop_margins(images, self.size)
        return images.narrow(2, row_margin // 2, height).narrow(3, column_margin // 2, width).contiguous()

    def transform_masks(self, masks: Tensor) -> Tensor:
        return self.transform_images(masks)


@declare_capabilities(Capability.BUILT_IN)
class RandomCrop(ImageOp):
    """Pad with `padding` zeros on each side, then crop `size` pixels at a random offset."""

    random = True
    sets_size = True
    moves_pixels = True
    needs_equal_sizes = True

    def __init__(
        self, size: Size, padding: NonNegativeInt = 0, key: str = "input", keys: list[str] | None = None
    ) -> None:
        self.size = size
        self.padding = padding
        self.set_keys(key, keys)

    def transform_images(self, images: Tensor, rng: SampleRng) -> Tensor:
        height, width = get_height_and_width(self.size)
        padded_images = functional.pad(images, [self.padding] * 4)
        row_margin, column_margin = _compute_crop_margins(padded_images, self.size)
        top_values, left_values = rng.draw_uniform(2)
        top_offsets = (top_values * (row_margin + 1)).long()
        left_offsets = (left_values * (column_margin + 1)).long()
        indices = copy_to_device(torch.stack([torch.arange(len(images)), top_offsets, left_offsets]), images.device)
        windows = padded_images.unfold(2, height, 1).unfold(3, width, 1)
        return windows[indices[0], :, indices[1], indices[2]]


@declare_capabilities(Capability.BUILT_IN)
class RandomResizedCrop(ImageOp):
    """Crop a box of random area (`scale`) and aspect ratio (`ratio`), and resize it to `size`."""

    random = True
    sets_size = True
    moves_pixels = True
    needs_equal_sizes = True

    def __init__(
        self,
        size: Size,
        scale: tuple[Probability, Probability] = (0.35, 1.0),
        ratio: tuple[Positive, Positive] = (0.75, 1.333),
        key: str = "input",
        keys: list[str] | None = None,
    ) -> None:
        self.size = size
        self.scale = scale
        self.ratio = ratio
        self.set_keys(key, keys)

    def transform_images(self, images: Tensor, rng: SampleRng) -> Tensor:
        grid = self._sample_grid(images, rng)
        height, width = get_height_and_width(self.size)
        # grid_sample does not antialias, so a much larger image is downscaled first.
        images = _resize_images(images, (min(images.shape[2], 2 * height), min(images.shape[3], 2 * width)))
        return functional.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)

    def transform_masks(self, masks: Tensor, rng: SampleRng) -> Tensor:
        grid = self._sample_grid(masks, rng)
        return functional.grid_sample(masks.float(), grid, "nearest", "border", align_corners=False).to(masks.dtype)

    def _sample_grid(self, images: Tensor, rng: SampleRng) -> Tensor:
        """Return the input coordinates of each output pixel, in the range [-1, 1] that grid_sample expects."""
        boxes = copy_to_device(sample_boxes(images.shape, self.scale, self.ratio, rng), images.device)
        top, left, box_height, box_width = boxes[:, :, None]
        height, width = get_height_and_width(self.size)
        x = (left + box_width * compute_pixel_centers(width, images.device)) * 2 - 1
        y = (top + box_height * compute_pixel_centers(height, images.device)) * 2 - 1
        return torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)


@declare_capabilities(Capability.BUILT_IN)
class RandomFlip(ImageOp):
    """Flip each image horizontally, or vertically if `vertical` is set, with probability `p`."""

    random = True
    moves_pixels = True

    def __init__(
        self, p: Probability = 0.5, vertical: bool = False, key: str = "input", keys: list[str] | None = None
    ) -> None:
        self.p = p
        self.vertical = vertical
        self.set_keys(key, keys)

    def transform_images(self, images: Tensor, rng: SampleRng) -> Tensor:
        is_flipped = copy_to_device(rng.draw_uniform(1) < self.p, images.device).view(-1, 1, 1, 1)
        return torch.where(is_flipped, images.flip(2 if self.vertical else 3), images)
