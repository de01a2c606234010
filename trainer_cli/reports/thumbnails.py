"""The input images of the report's worst errors."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any

from torch import Tensor

from trainer_cli.checkpoint import lookup
from trainer_cli.data.batch import extract_sample
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.ops.normalize import Normalize
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.engine.media import create_thumbnail, encode_png_base64, get_input_image
from trainer_cli.errors import InputError
from trainer_cli.inference.held_out import build_split_loaders, has_data_changed
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.runs import RunData
from trainer_cli.reports.sections import ReportContext
from trainer_cli.utils.log import log, set_terminal_log_level

_THUMBNAIL_SIZE = 96
_IMAGE_CHANNEL_COUNTS = (1, 3)


def render_worst_error_thumbnails(run: RunData, context: ReportContext) -> list[str]:
    """Return a base64 PNG file for each of the run's worst errors, or none unless its inputs are available images."""
    sample_ids = [error["id"] for error in run.final_metrics.get("plots", {}).get("worst") or ()]
    if not (sample_ids and _has_image_input(run)):
        return []
    try:
        with set_terminal_log_level(logging.ERROR):
            images = _read_images(context.load_model(), run.final_split, sample_ids)
    except InputError as error:
        log.info(f"The report has no thumbnails for {run.name}. {error}")
        return []
    if len(images) < len(sample_ids):  # The ids are not unique, or are not those of the loader.
        return []
    return [encode_png_base64(create_thumbnail(images[str(sample_id)], _THUMBNAIL_SIZE)) for sample_id in sample_ids]


def _has_image_input(run: RunData) -> bool:
    if not lookup.list_checkpoints(run.path)[0]:
        return False
    tensors = lookup.find_best_checkpoint(run.path).read_preprocessing()["spec"]["tensors"]
    return any(len(tensor["shape"]) == 4 and tensor["shape"][1] in _IMAGE_CHANNEL_COUNTS for tensor in tensors)


def _read_images(model: LoadedModel, split: str, sample_ids: list[Any]) -> dict[str, Tensor]:
    data = model.model_context.data
    split_name, loader = next(iter(build_split_loaders(model, split).items()))
    if model.saved_model and has_data_changed(data, model.saved_model, split_name):
        raise InputError(f"data.{split_name} has changed, so the saved ids would refer to other samples.")
    remaining_ids = set(map(str, sample_ids))
    images = {}
    with closing(_remove_normalization(loader).read_epoch()) as loaded_batches:
        for batch, _, _ in loaded_batches:
            batch_ids = batch["id"].tolist() if isinstance(batch["id"], Tensor) else batch["id"]
            for index, sample_id in enumerate(map(str, batch_ids)):
                if sample_id in remaining_ids:
                    remaining_ids.remove(sample_id)
                    images[sample_id] = get_input_image(extract_sample(batch, index)).clone()
            if not remaining_ids:
                break
    return images


def _remove_normalization(loader: IndexedLoader | StreamLoader) -> IndexedLoader | StreamLoader:
    """Return `loader` without the `normalize` op, which would distort the colors."""
    return replace(
        loader, pipeline=Pipeline(stage for stage in loader.pipeline.ops if not isinstance(stage.op, Normalize))
    )
