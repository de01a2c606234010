"""Bug fixes in this domain that change how a run stored in an earlier format version resumes."""

from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.storage.paths import to_path
from trainer_cli.storage.transfers import download_if_remote

_MAX_THIN_CLASSES_IN_FORMAT_2 = 4


def list_behavior_changes(format_version: int, config: TrainerConfig, process_count: int) -> list[str]:
    """Describe the fixes since `format_version` that affect a run with `config`."""
    changes = []
    if format_version == 1:
        changes += _list_bit_depth_changes(config)
    if format_version <= 2 and config.data.train and config.data.train.type == "masks":
        changes += _list_mask_changes(config.data.train)
    return changes


def _list_mask_changes(source_config: Component) -> list[str]:
    from trainer_cli.domains.vision.segmentation.mask_files import compute_mask_statistics
    from trainer_cli.domains.vision.segmentation.mask_labels import MaskLabels
    from trainer_cli.domains.vision.segmentation.source import MaskSource
    from trainer_cli.domains.vision.segmentation.value_detection import count_thin_gray_levels

    options = source_config.options
    paths: dict[str, Any] = {
        name: download_if_remote(to_path(options[name])) for name in MaskSource.path_options if options.get(name)
    }
    files = MaskSource(**paths).mask_files
    try:
        labels = MaskLabels.from_files(files, np.arange(0), options.get("ignore", "auto"))
    except InputError as error:
        return [f"the run keeps its stored classes, which may be incorrect. {error}"]
    thin_level_count = count_thin_gray_levels(list(map(compute_mask_statistics, files)))
    if labels.is_blurred or thin_level_count <= _MAX_THIN_CLASSES_IN_FORMAT_2:
        return []
    return [f"the masks have {len(labels.classes)} classes, but the run rounded them to two. Train it again"]


def _list_bit_depth_changes(config: TrainerConfig) -> list[str]:
    sources = [source for source in config.data.get_sources().values() if source.type == "image_folder"]
    if not sources:
        return []
    from trainer_cli.domains.vision.encoders.images import has_high_bit_depth
    from trainer_cli.domains.vision.image_folder import find_images

    paths = [path for source in sources for path in find_images(Path(source.options["path"]))]
    names = [path.name for path in paths if has_high_bit_depth(path)]
    if not names:
        return []
    return [f"{format_truncated_list(names, 3)}: images were truncated to 8 bits, and now keep their full bit depth"]
