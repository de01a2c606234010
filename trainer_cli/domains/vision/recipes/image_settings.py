"""The settings and YAML that the image recipes share."""

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.data.images import select_evenly_spaced
from trainer_cli.data.ops.base import get_height_and_width
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.domains.vision.encoders.images import ImageEncoder, is_grayscale
from trainer_cli.domains.vision.layouts import list_image_directories
from trainer_cli.recipes.base import compute_epoch_count, format_val_fraction, render_template
from trainer_cli.recipes.request import InitRequest

DEFAULT_IMAGE_MODEL = "microsoft/resnet-50"
MAX_SIZE_FROM_SCRATCH = 64
_MEASURED_FILE_COUNT = 9
_OPTION_COMMENTS = {
    "size": "  # pixels per side; a larger size keeps more detail, and is slower",
    "channels": "  # the images are grayscale",
}


class VisionImageService:
    """Implements `ImageService` for the recipes of other domains."""

    default_pretrained_model = DEFAULT_IMAGE_MODEL

    def list_directories(self, parent: Path) -> list[Path]:
        return sorted(list_image_directories(parent), key=lambda path: parse_split_name(path.name) != "train")

    def infer_size_and_channels(self, files: Sequence[Path]) -> tuple[int, int]:
        options = infer_image_options(files, MAX_SIZE_FROM_SCRATCH)
        return options["size"], options["channels"]

    def format_val_fraction(self, image_count: int) -> str:
        return format_image_val_fraction(image_count)

    def render_config(
        self, request: InitRequest, sources_yaml: str, task: str, image_count: int, size: int, model: str | None
    ) -> str:
        return render_image_config(request, sources_yaml, task, image_count, size, model, crop_size=str(size))


def render_image_config(
    request: InitRequest,
    sources_yaml: str,
    task: str,
    image_count: int,
    size: int | tuple[int, int],
    model: str | None,
    crop_size: str = '"${data.train.size}"',
) -> str:
    """Return the config for a new head on the pretrained `model`, or for a small CNN if that is None.

    By default the crop is an interpolation, so that it tracks the source's `size`.
    """
    if model:
        batch_size = 32
        epoch_count = compute_epoch_count(image_count, batch_size, step_count=400, minimum=8, maximum=30)
    else:
        batch_size = 32 if image_count < 2000 else 64
        epoch_count = compute_epoch_count(image_count, batch_size, step_count=1000, minimum=5, maximum=60)
    values = {
        "sources": sources_yaml,
        "task": task,
        "crop_size": crop_size,
        "padding": min(get_height_and_width(size)) // 14,
        "epoch_count": epoch_count,
        "batch_size": batch_size,
        "model": format_inline_value(model),
    }
    return render_template(Path(__file__).with_name("pretrained.yaml" if model else "images.yaml"), request, values)


def format_image_val_fraction(image_count: int) -> str:
    """Return the `val_fraction` line for `image_count` images."""
    return format_val_fraction(0.2 if image_count < 5000 else 0.1)


def infer_image_options(files: Sequence[Path], max_size: int) -> dict[str, int]:
    """Return the source options `size`, the median shorter side of sampled files up to `max_size`, and `channels`."""
    encoder = ImageEncoder(size=None, fit="crop")
    measured_files = files[:: math.ceil(len(files) / _MEASURED_FILE_COUNT)]
    median_size = statistics.median_low(min(encoder.transform(file).shape[1:]) for file in measured_files)
    channel_count = 1 if all(map(is_grayscale, select_evenly_spaced(files))) else 3
    return {"size": min(median_size, max_size), "channels": channel_count}


def format_sources(options_by_split: Mapping[str, Mapping[str, Any]], val_fraction_line: str) -> str:
    """Return the sources as lines of the `data` section, followed by `val_fraction_line` if none is for validation."""
    lines = []
    for split, options in options_by_split.items():
        lines.append(f"{split}:")
        for name, value in options.items():
            if (name, value) == ("channels", 3):
                continue
            if split == "train":
                lines.append(f"  {name}: {format_inline_value(value)}{_OPTION_COMMENTS.get(name, '')}")
            elif name == "size":
                lines.append("  size: ${data.train.size}")
            else:
                lines.append(f"  {name}: {format_inline_value(value)}")
    if "val" not in options_by_split:
        lines.append(val_fraction_line)
    return "\n  ".join(lines)
