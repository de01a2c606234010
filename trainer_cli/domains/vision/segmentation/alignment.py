"""Aligning a mask with its image, which may have an EXIF orientation that is missing from the mask."""

from pathlib import Path
from typing import Literal

from trainer_cli.domains.vision.encoders.images import (
    ImageItem,
    apply_exif_orientation,
    open_image,
    read_exif_orientation,
)
from trainer_cli.errors import InputError

MaskOrientation = Literal["stored", "upright"]

_MAX_ASPECT_RATIO_DIFFERENCE = 0.02
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def read_image_size(item: ImageItem) -> tuple[int, int]:
    """Return the height and width of the upright image."""
    with open_image(item) as image:
        width, height = apply_exif_orientation(image).size
    return height, width


def resolve_mask_orientation(image_file: Path, mask_file: Path, configured_orientation: MaskOrientation | None) -> int:
    """Return the EXIF orientation that aligns the mask with the upright image, which is 1 if they are aligned.

    Annotation tools differ in whether they draw on the stored pixels or on the upright image. Raise `InputError` if
    neither `configured_orientation` nor the aspect ratios determine it, or if the aspect ratios differ.
    """
    image_size = read_image_size(image_file)
    mask_size = read_image_size(mask_file)
    image_orientation = read_exif_orientation(image_file)
    candidates = [1]
    if image_orientation != 1 and read_exif_orientation(mask_file) == 1:
        candidates_by_option = {None: [1, image_orientation], "stored": [image_orientation], "upright": [1]}
        candidates = candidates_by_option[configured_orientation]
    orientations = [orientation for orientation in candidates if _has_aspect_ratio(mask_size, orientation, image_size)]
    if not orientations:
        exif_detail = f" after its EXIF orientation {image_orientation}" if image_orientation != 1 else ""
        raise InputError(
            f"{mask_file} has {mask_size[0]}x{mask_size[1]} pixels, but its image has {image_size[0]}x{image_size[1]}"
            f"{exif_detail}. A mask must have the aspect ratio of its image."
        )
    if len(orientations) > 1:
        raise InputError(
            f"{image_file} has the EXIF orientation {image_orientation} and {mask_file} has none, so their alignment "
            "is ambiguous. Set the source's `mask_orientation: upright` if the masks match the images as a viewer "
            "shows them, or `mask_orientation: stored` if they match the stored pixels. `trainer inspect --output "
            "grid.png` renders the result."
        )
    return orientations[0]


def _has_aspect_ratio(mask_size: tuple[int, int], orientation: int, image_size: tuple[int, int]) -> bool:
    mask_height, mask_width = mask_size[::-1] if orientation in _TRANSPOSING_ORIENTATIONS else mask_size
    return abs(image_size[0] * mask_width / (image_size[1] * mask_height) - 1) <= _MAX_ASPECT_RATIO_DIFFERENCE
