"""The recipe for tar files of images."""

from typing import Any

import numpy as np

from trainer_cli.data.pretrained import load_image_settings
from trainer_cli.domains.vision.encoders.images import ImageEncoder
from trainer_cli.domains.vision.recipes.image_settings import (
    DEFAULT_IMAGE_MODEL,
    MAX_SIZE_FROM_SCRATCH,
    format_sources,
    render_image_config,
)
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import Match, Recipe
from trainer_cli.recipes.request import TASK_NAMES, InitRequest
from trainer_cli.recipes.sources import build_source, format_stream_val_fraction
from trainer_cli.utils.log import escape_unprintable, format_count


class ImageShardsRecipe(Recipe):
    """Writes an image model that streams its data."""

    description = "tar files of images"
    option_names = ("target", "task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        return Match.FORMAT if request.streamed_format == "tar" else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        model = request.get_pretrained_model(DEFAULT_IMAGE_MODEL)
        target_type = request.target_type or "classes"
        size = load_image_settings(model).size if model else MAX_SIZE_FROM_SCRATCH
        options: dict[str, Any] = {"path": str(request.path), "size": size}
        if request.targets:
            options["target"] = request.targets[0]
        source, user_options = build_source("shards", options, request.source_options)
        spec = source.fit(np.arange(source.population(target_type).count), target_type)
        if not isinstance(spec.inputs["input"], ImageEncoder):
            raise InputError(
                f"`init` supports tar files of images, and {request.path} contains none. "
                "Write a config with the `shards` source."
            )
        target_summary = escape_unprintable(spec.targets["target"].format_summary())
        print(f"About {format_count(spec.sample_count, 'image')} with {target_summary}")
        options |= user_options
        val_fraction_line = format_stream_val_fraction(spec.sample_count)
        sources_yaml = format_sources({"train": {"type": "shards"} | options}, val_fraction_line)
        task = TASK_NAMES[target_type]
        return render_image_config(request, sources_yaml, task, spec.sample_count, options["size"], model)
