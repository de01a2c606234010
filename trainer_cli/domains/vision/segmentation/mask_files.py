"""Reading mask files. Each pixel has one value: a gray level, a palette index or a color."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer_cli.data.limits import MAX_MASK_PIXELS, check_mask_size
from trainer_cli.domains.vision.encoders.images import apply_exif_orientation, apply_orientation, open_image
from trainer_cli.errors import InputError

MAX_CLASS_COUNT = 256
MASK_FORMAT_HINT = "Save them as PNG, with one value for each class, and resize them only by nearest neighbour."
COLOR_OFFSET = 1 << 24  # The value of a color is this, plus its red, green and blue as three bytes.

_MAX_VALUE_COUNT = 64 * MAX_CLASS_COUNT
_JPEG_COLOR_TOLERANCE = 24  # A JPEG of a gray mask has slightly colored edges.
_MIN_PATCH_FRACTION = 0.4
_DOMINANT_VALUE_COUNT = 16
_MIN_DOMINANT_FRACTION = 0.85


class MaskStatistics(NamedTuple):
    values: np.ndarray  # The distinct values, sorted.
    counts: np.ndarray  # For each value, the number of pixels.
    patch_counts: np.ndarray  # For each value, the number of uniform squares of 2x2 pixels.
    ramp_counts: np.ndarray  # For each value, the number of pixels that have both a lower and a higher neighbour.
    palette_colors: dict[int, tuple[int, ...]] | None  # If the file has a palette, the color of each used index.
    is_lossy: bool


def read_mask_values(file: Path, by_color: bool = False, orientation: int = 1) -> np.ndarray:
    """Return the int32 value of each pixel. With `by_color`, palette indices are replaced by their colors.

    `orientation` is an EXIF orientation to apply after that of the file.
    """
    with open_image(file) as stored_image:
        check_mask_size(*stored_image.size, file)
        image = apply_orientation(apply_exif_orientation(stored_image), orientation)
        if image.mode == "1" and not image.has_transparency_data:
            image = image.convert("L")
        if image.mode == "L" or image.mode.startswith("I") or (image.mode == "P" and not by_color):
            return np.asarray(image).astype(np.int32)
        if image.mode == "F":
            return np.asarray(image).round().astype(np.int32)
        pixels = np.asarray(image.convert("RGBA"))
        color_tolerance = _JPEG_COLOR_TOLERANCE if stored_image.format == "JPEG" else 0
    channels = pixels[..., :3]
    is_transparent = pixels[..., 3] < 128
    if is_transparent.any():  # The mask has a transparent background, so opaque black is foreground too.
        channels = np.where(is_transparent[..., None], 0, np.where(channels.any(2, keepdims=True), channels, 255))
    is_gray = np.ptp(channels, axis=2) <= color_tolerance
    values = np.ones(is_gray.shape, np.int32)  # Three 8-bit shifts convert this to COLOR_OFFSET.
    for index in range(3):
        values <<= 8
        values |= channels[..., index]
    return np.where(is_gray, channels[..., 1], values)


def compute_mask_statistics(file: Path, by_color: bool = False) -> MaskStatistics:
    """Return the statistics of `file`. Raise `InputError` if it has more than `_MAX_VALUE_COUNT` distinct values."""
    pixels = read_mask_values(file, by_color)
    values, counts = np.unique(pixels, return_counts=True)
    if len(values) > _MAX_VALUE_COUNT:
        raise InputError(
            f"{file} has {len(values):,} colors, too many for a mask (limit: {_MAX_VALUE_COUNT:,}). "
            "Save masks as PNG, with one value for each class."
        )
    patch_values = pixels[1:, 1:][_find_uniform_patches(pixels)]
    patch_counts = np.bincount(np.searchsorted(values, patch_values), minlength=len(values))
    ramp_values = pixels[_find_ramp_pixels(pixels)] if len(values) > 2 else values[:0]
    ramp_counts = np.bincount(np.searchsorted(values, ramp_values), minlength=len(values))
    with open_image(file) as image:
        palette = image.getpalette() if image.mode == "P" and not by_color else None
        palette_colors = {index: get_palette_color(palette, index) for index in values.tolist()} if palette else None
        return MaskStatistics(values, counts, patch_counts, ramp_counts, palette_colors, image.format == "JPEG")


def get_palette_color(palette: list[int], index: int) -> tuple[int, ...]:
    return tuple(palette[3 * index : 3 * index + 3])


def is_likely_mask(file: Path) -> bool:
    """Return whether `file` consists mostly of uniform regions in a few values, unlike a photo."""
    with open_image(file) as image:
        if image.width * image.height > MAX_MASK_PIXELS:
            return False
    pixels = read_mask_values(file)
    counts = np.sort(np.unique(pixels, return_counts=True)[1])
    has_uniform_regions = _find_uniform_patches(pixels).sum() > _MIN_PATCH_FRACTION * pixels.size
    has_few_values = counts[-_DOMINANT_VALUE_COUNT:].sum() > _MIN_DOMINANT_FRACTION * pixels.size
    return bool(has_uniform_regions and has_few_values)


def _find_ramp_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return whether each pixel's value is strictly between those of two of its eight neighbours."""
    padded_pixels = np.pad(pixels, 1, mode="edge")

    def reduce_neighbourhoods(reduction: np.ufunc) -> np.ndarray:
        rows = reduction(reduction(padded_pixels[:-2], padded_pixels[1:-1]), padded_pixels[2:])
        return reduction(reduction(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])

    return (reduce_neighbourhoods(np.minimum) < pixels) & (pixels < reduce_neighbourhoods(np.maximum))


def _find_uniform_patches(pixels: np.ndarray) -> np.ndarray:
    """Return whether each square of 2x2 pixels has a single value."""
    corner_pixels = pixels[1:, 1:]
    return (corner_pixels == pixels[:-1, 1:]) & (corner_pixels == pixels[1:, :-1]) & (corner_pixels == pixels[:-1, :-1])
