"""The recipe for images with masks."""

from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.domains.vision.layouts import skip_wrapper_directories
from trainer_cli.domains.vision.recipes.directory_detection import (
    find_label_table,
    is_image_directory,
    report_unused_files,
    select_labelled_splits,
)
from trainer_cli.domains.vision.recipes.image_settings import (
    format_image_val_fraction,
    format_sources,
    infer_image_options,
)
from trainer_cli.domains.vision.recipes.mask_detection import DirectoryPair, find_mask_splits
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import escape_unprintable, format_count

_TEMPLATE = Path(__file__).with_name("masks.yaml")
_BATCH_SIZE = 8
_MAX_SIZE = 128


class SegmentationRecipe(Recipe):
    """Writes a U-Net, which is trained from scratch."""

    description = "a directory of images with masks"
    option_hints = dict.fromkeys(("pretrained", "model"), "Segmentation trains a U-Net from scratch.")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if request.task not in (None, "classification") or not is_image_directory(request) or find_label_table(request):
            return Match.NONE
        if request.source_options.keys() >= {"images", "masks"}:
            return Match.EXPLICIT
        return Match.CONTENT if _detect_splits(request) else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        sources: dict[str, dict[str, Any]] = {"train": {"type": "masks"}}
        for split, pair in select_labelled_splits(_detect_splits(request), bool).items():
            assert pair
            sources[split] = {"type": "masks", "images": str(pair.images), "masks": str(pair.masks)}
        source, user_options = build_source("masks", sources["train"], request.source_options)
        image_count = len(source.files)
        options = infer_image_options(source.files, _MAX_SIZE) | user_options
        (labels,) = source.fit(np.arange(image_count), "classes").targets.values()
        print(f"{format_count(image_count, 'image')} with masks of {escape_unprintable(labels.format_summary())}")
        sources = {split: source_options | options for split, source_options in sources.items()}
        values = {
            "sources": format_sources(sources, format_image_val_fraction(image_count)),
            "batch_size": _BATCH_SIZE,
            "epoch_count": compute_epoch_count(image_count, _BATCH_SIZE, step_count=600, minimum=8, maximum=60),
        }
        used_directories = [
            Path(split[name]) for split in sources.values() for name in ("images", "masks", "path") if split.get(name)
        ]
        return report_unused_files(request, used_directories) + render_template(_TEMPLATE, request, values)


def _detect_splits(request: InitRequest) -> dict[str, DirectoryPair | None]:
    if request.task or "masks" in request.source_options:
        return {}
    return find_mask_splits(skip_wrapper_directories(request.local_path))
