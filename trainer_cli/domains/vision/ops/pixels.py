"""Ops that change pixel values. Random values are drawn on the host, and no op reads from the device."""

import torch
from torch import Tensor

from trainer_cli.config.schema import Positive, Probability
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.ops.base import ImageOp
from trainer_cli.domains.vision.ops.geometry import compute_pixel_centers, sample_boxes
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import SampleRng


def _convert_to_grayscale(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


@declare_capabilities(Capability.BUILT_IN)
class ColorJitter(ImageOp):
    """Scale brightness, contrast and saturation by random factors, each within 1 plus or minus its option."""

    random = True

    def __init__(
        self,
        brightness: Probability = 0.2,
        contrast: Probability = 0.2,
        saturation: Probability = 0.2,
        key: str = "input",
        keys: list[str] | None = None,
    ) -> None:
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.set_keys(key, keys)

    def transform_images(self, images: Tensor, rng: SampleRng) -> Tensor:
        jitter_ranges = torch.tensor([[self.brightness], [self.contrast], [self.saturation]])
        factors = copy_to_device(1 + jitter_ranges * (2 * rng.draw_uniform(3) - 1), images.device)
        brightness, contrast, saturation = factors[:, :, None, None, None]
        images = images * brightness  # Values are not clipped, since the range of an array's values is unknown.
        images = torch.lerp(_convert_to_grayscale(images).mean((2, 3), keepdim=True), images, contrast)
        return torch.lerp(_convert_to_grayscale(images), images, saturation)


@declare_capabilities(Capability.BUILT_IN)
class RandomErasing(ImageOp):
    """With probability `p`, fill a box of random area (`scale`) and aspect ratio (`ratio`) with `value`."""

    random = True

    def __init__(
        self,
        p: Probability = 0.5,
        scale: tuple[Probability, Probability] = (0.02, 0.33),
        ratio: tuple[Positive, Positive] = (0.3, 3.3),
        value: float = 0.0,
        key: str = "input",
        keys: list[str] | None = None,
    ) -> None:
        self.p = p
        self.scale = scale
        self.ratio = ratio
        self.value = value
        self.set_keys(key, keys)

    def transform_images(self, images: Tensor, rng: SampleRng) -> Tensor:
        top, left, height, width = sample_boxes(images.shape, self.scale, self.ratio, rng)
        is_selected = self.p > rng.draw_uniform(1)[0]
        bottom = torch.where(is_selected, top + height, top)  # An empty box erases nothing.
        edges = copy_to_device(torch.stack([top, bottom, left, left + width]), images.device)
        top, bottom, left, right = edges[:, :, None]
        y = compute_pixel_centers(images.shape[2], images.device)
        x = compute_pixel_centers(images.shape[3], images.device)
        is_erased_row = (y >= top) & (y < bottom)
        is_erased_column = (x >= left) & (x < right)
        return images.masked_fill(is_erased_row[:, None, :, None] & is_erased_column[:, None, None, :], self.value)
