"""Decoding image files to pixels."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.images import BaseImageEncoder, select_evenly_spaced
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

ImageItem = str | Path | bytes | Image.Image

# Pillow detects the format from the content, and some of its other decoders start external programs.
_ALLOWED_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_MAX_16_BIT_VALUE = 65535.0
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_EXIF_ORIENTATION_TAG = 0x0112
_TIFF_SAMPLES_PER_PIXEL_TAG = 277
_TIFF_EXTRA_SAMPLES_TAG = 338
_MIN_OPAQUE_ALPHA = 240
_MAX_TRANSLUCENT_FRACTION = 0.75
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@declare_capabilities(Capability.BUILT_IN)
class ImageEncoder(BaseImageEncoder):
    """Decodes images with Pillow. It applies the EXIF orientation, and composites transparency over white."""

    def fit_levels(self, items: Sequence[ImageItem]) -> Self:
        # A 12-bit or thermal camera uses only a small part of the 16-bit range.
        value_ranges = []
        eight_bit_items = []
        for item in select_evenly_spaced(items):
            with open_image(item) as image:
                planes = _read_high_bit_depth_planes(image, item)
            if planes is None:
                eight_bit_items.append(item)
            else:
                value_ranges.append((np.nanmin(planes), np.nanmax(planes)))
        if not value_ranges:
            return self
        min_value = float(np.min(value_ranges))
        max_value = float(np.max(value_ranges))
        if not eight_bit_items:
            return self.model_copy(
                update={"levels": (min_value, max_value if max_value > min_value else min_value + 1)}
            )
        # Mixed with 8-bit images, high-bit-depth images are scaled by their full range to match in brightness.
        if max_value > 1 and max_value - min_value < _MAX_16_BIT_VALUE / 4:
            raise InputError(
                f"Images such as {_get_display_name(eight_bit_items[0])} have 8 bits, and others have more, with "
                f"values from {min_value:g} to {max_value:g}. Their relative brightness is ambiguous. Save all at one "
                "bit depth."
            )
        return self

    def transform(self, item: ImageItem) -> np.ndarray:
        with open_image(item) as image:
            _validate_single_page(image)
            planes = _read_high_bit_depth_planes(image, item)
            _validate_bands(image)
            if planes is not None:
                return self._transform_planes(planes, image)
            if self.size and image is not item:
                image.draft("RGB", (max(self.size),) * 2)  # A JPEG decodes faster at a fraction of its size.
            image = apply_exif_orientation(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            mode = "RGB" if self.channels == 3 else "L"
            pixels = np.asarray(self._resize_image(image if image.mode == mode else image.convert(mode)))
            return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1))

    def count_pixels(self, item: ImageItem) -> int:
        with open_image(item) as image:
            return image.width * image.height

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        is_square = self.size and self.size[0] == self.size[1]
        metadata = {
            "colors": f"{'RGB' if self.channels == 3 else 'grey'}, from 0 to 1",
            "size": self.size[0] if self.size and is_square else self.size,
            "fit": self.fit,
        }
        return {"image": metadata | ({"levels_of_0_and_1": self.levels} if self.levels else {})}

    def _transform_planes(self, planes: np.ndarray, source_image: Image.Image) -> np.ndarray:
        if not np.isfinite(planes).all():
            raise ValueError(f"it has pixel values that are not finite: {np.count_nonzero(~np.isfinite(planes)):,}")
        min_value, max_value = self.levels or (0.0, 1.0 if source_image.mode == "F" else _MAX_16_BIT_VALUE)
        scaled_planes = ((planes - min_value) / (max_value - min_value)).astype(np.float32)
        if len(scaled_planes) > self.channels:
            scaled_planes = np.tensordot(_LUMA_WEIGHTS, scaled_planes, 1)[None]
        plane_images = [apply_exif_orientation(Image.fromarray(plane), source_image) for plane in scaled_planes]
        resized_planes = np.stack([np.asarray(self._resize_image(plane_image)) for plane_image in plane_images])
        return np.repeat(resized_planes, self.channels // len(resized_planes), 0)

    def _resize_image(self, image: Image.Image) -> Image.Image:
        if not self.size:
            return image
        resize: Any = {"crop": ImageOps.fit, "pad": ImageOps.pad, "stretch": Image.Image.resize}[self.fit]
        return resize(image, self.size[::-1], Image.Resampling.BILINEAR)


@declare_capabilities(Capability.BUILT_IN)
class ImageColumnEncoder(ImageEncoder):
    """The encoder for a table's column of image files. `pretrained` names the backbone that receives them."""

    pretrained: str | None = None

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"images": {name: super().get_export_metadata(name)["image"]}}

    def format_summary(self) -> str:
        return self.pretrained or ""

    def get_extra_tensor_specs(self) -> dict[str, FieldSpec]:
        return {"image": FieldSpec(role="image")}

    def get_configured_options(self) -> tuple[Any, ...]:
        return self.pretrained, self.size, self.fit, self.channels


@contextmanager
def open_image(item: ImageItem) -> Iterator[Image.Image]:
    """Open `item`. A decoding error inside the block is raised as an `InputError` that names the image."""
    if not isinstance(item, ImageItem):
        raise InputError(f"An image must be a path, a file's bytes or a Pillow image, not a {type(item).__name__}.")
    try:
        if isinstance(item, Image.Image):
            yield item
        else:
            with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item, formats=_ALLOWED_FORMATS) as image:
                yield image
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        formats = ", ".join(_ALLOWED_FORMATS)
        raise InputError(f"Cannot read the image {_get_display_name(item)}: it is not one of {formats}.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {_get_display_name(item)}: {error}") from None


def apply_exif_orientation(image: Image.Image, exif_source: Image.Image | None = None) -> Image.Image:
    """Return `image` transposed as the EXIF data of `exif_source` specifies. By default that is `image` itself."""
    image.load()  # Corrupt pixel data must raise here, since errors below are attributed to the EXIF data and ignored.
    with suppress(Exception):
        orientation = (exif_source or image).getexif()[_EXIF_ORIENTATION_TAG]
        return apply_orientation(image, orientation)
    return image


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` transposed as the EXIF `orientation` specifies."""
    transpose_method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if transpose_method is None else image.transpose(transpose_method)


def read_exif_orientation(item: ImageItem) -> int:
    """Return the EXIF orientation from 1 to 8. It is 1 if the image is stored upright or has no valid tag."""
    with open_image(item) as image, suppress(Exception):
        orientation = image.getexif()[_EXIF_ORIENTATION_TAG]
        if orientation in _TRANSPOSE_BY_ORIENTATION:
            return int(orientation)
    return 1


def has_high_bit_depth(item: ImageItem) -> bool:
    """Return whether the image has more than 8 bits for each channel."""
    with open_image(item) as image:
        return _read_high_bit_depth_planes(image, item) is not None


def is_grayscale(item: ImageItem) -> bool:
    """Return whether the image has one channel, or equal channels."""
    with open_image(item) as image:
        if image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I"):
            return True
        planes = _read_high_bit_depth_planes(image, item)
        if planes is not None:
            return not np.ptp(planes, axis=0).any()
        image.draft("RGB", (64, 64))
        return bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).max() <= 1)


def _get_display_name(item: ImageItem) -> str:
    return str(item) if isinstance(item, str | Path) else "in memory"


def _validate_single_page(image: Any) -> None:
    """Raise `ValueError` if `image` is a TIFF stack of equal-sized pages. Smaller pages are previews."""
    if image.format == "TIFF" and image.is_animated and not image.tell():
        first_page_size = image.size
        try:
            image.seek(1)
        except (TypeError, KeyError, EOFError) as error:
            raise ValueError(f"its second page is corrupt: {error}") from None
        is_stack = image.size == first_page_size
        image.seek(0)
        if is_stack:
            raise ValueError(f"it has {image.n_frames} pages. Save one page, or store them as channels in an .npz.")


def _validate_bands(image: Any) -> None:
    """Raise `ValueError` for a band of measurements, such as near infrared, which Pillow drops or reads as alpha."""
    tiff_tags = getattr(image, "tag_v2", {})
    band_count = tiff_tags.get(_TIFF_SAMPLES_PER_PIXEL_TAG, 0)
    if band_count > len(image.getbands()) or 0 in tiff_tags.get(_TIFF_EXTRA_SAMPLES_TAG, ()):
        cause = f"it has {band_count} bands, and the last is neither a color nor alpha"
    elif image.mode in ("RGBA", "LA") and _is_alpha_band_data(image):
        cause = "its alpha band makes nearly every pixel translucent, so it appears to be data such as near infrared"
    else:
        return
    raise ValueError(
        f"{cause}. Save it without that band. To train on all bands, store the images in an .npz file, and set "
        "data.train={type: arrays, path: FILE.npz}."
    )


def _is_alpha_band_data(image: Image.Image) -> bool:
    """Return whether the alpha band contains measurements: real alpha is uniform, or mostly opaque or transparent."""
    pixel_counts = np.array(image.getchannel("A").histogram())
    if image.format == "TIFF":
        pixel_counts[0] = 0  # Aerial images mark missing pixels with 0 in every band.
    translucent_counts = pixel_counts[1:_MIN_OPAQUE_ALPHA]
    is_translucent = translucent_counts.sum() > _MAX_TRANSLUCENT_FRACTION * pixel_counts.sum()
    return bool(is_translucent and np.count_nonzero(translucent_counts) > 2)


def _read_high_bit_depth_planes(image: Image.Image, item: ImageItem) -> np.ndarray | None:
    """Return the values of `image` with the shape (planes, height, width), or None if it has at most 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)[None].astype(np.float64)
    tiles = getattr(image, "tile", None)
    if not tiles or image is item or not re.search(r"RGB[AX]?;16[BLN]", str(tiles[0].args)):
        return None
    # Pillow keeps only the high byte of a 16-bit color. With the byte order swapped, it returns the low byte.
    with open_image(item) as swapped_image:
        swapped_image.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in tiles]  # type: ignore[attr-defined]
        low_bytes = np.asarray(swapped_image.convert("RGB"))
    return (np.asarray(image.convert("RGB")) * 256.0 + low_bytes).transpose(2, 0, 1)


def _swap_byte_order(decoder_arguments: Any) -> Any:
    if not isinstance(decoder_arguments, str):
        return (_swap_byte_order(decoder_arguments[0]), *decoder_arguments[1:])
    return decoder_arguments[:-1] + ("L" if decoder_arguments.endswith("B") else "B")
