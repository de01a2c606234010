"""Finding directories of images with matching masks."""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

from trainer_cli.data.split_names import parse_split_name
from trainer_cli.domains.vision.image_folder import find_images, get_relative_ids
from trainer_cli.domains.vision.layouts import (
    find_image_and_mask_directories,
    find_split_directories,
    list_image_directories,
)
from trainer_cli.domains.vision.segmentation.mask_files import is_likely_mask
from trainer_cli.domains.vision.segmentation.source import has_mask_affix, match_masks
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import set_terminal_log_level

_INSPECTED_FILE_COUNT = 5
_MAX_DIRECTORIES_TO_PAIR = 12
_OPTIONS_HINT = "images=DIRECTORY masks=DIRECTORY"


class DirectoryPair(NamedTuple):
    images: Path
    masks: Path


def find_mask_splits(root: Path) -> dict[str, DirectoryPair | None]:
    """Return each split's images and masks, with None for a split without masks. It is empty if `root` has no masks.

    The splits may be in the two directories' names, in their subdirectories, or in their parent directories.
    Raise `InputError` if the pairing is ambiguous.
    """
    pairs = _find_directory_pairs(root)
    pairs_by_split = {parse_split_name(pair.images.name): pair for pair in pairs}
    if 1 < len(pairs) == len(pairs_by_split) and "train" in pairs_by_split and None not in pairs_by_split:
        return {split: pair for split, pair in pairs_by_split.items() if split}
    root_pair = _get_single_pair(pairs, root)
    if root_pair:
        return _find_splits_inside_pair(root_pair)
    split_directories = find_split_directories(root) or {}
    splits = {split: _get_single_pair(_find_directory_pairs(path), path) for split, path in split_directories.items()}
    return splits if splits.get("train") else {}


def _find_splits_inside_pair(pair: DirectoryPair) -> dict[str, DirectoryPair | None]:
    images = find_split_directories(pair.images) or {"train": pair.images}
    masks = find_split_directories(pair.masks) or {"train": pair.masks}
    if "train" not in masks or (len(images) > 1 and masks["train"] == pair.masks):
        raise InputError(
            f"{pair.images} and {pair.masks} must be divided into the same splits; "
            f"got {sorted(images)} and {sorted(masks)}."
        )
    return {split: DirectoryPair(path, masks[split]) if split in masks else None for split, path in images.items()}


def _get_single_pair(pairs: list[DirectoryPair], directory: Path) -> DirectoryPair | None:
    if len(pairs) > 1:
        pair_names = format_truncated_list(f"{pair.images.name} with {pair.masks.name}" for pair in pairs)
        raise InputError(
            f"{directory} has more than one set of images with masks: {pair_names}. Specify {_OPTIONS_HINT}. "
            "If the directories are classes, add --task classification."
        )
    return pairs[0] if pairs else None


def _find_directory_pairs(parent: Path) -> list[DirectoryPair]:
    """Return the image and mask directory pairs in `parent`, matched by content, with names as the fallback."""
    directories = list_image_directories(parent)
    named_directories = find_image_and_mask_directories(parent)
    if named_directories:  # Pascal VOC and CVAT also number the same objects in a second set of masks.
        directories = [directory for directory in directories if directory.name != "SegmentationObject"]
    named_pairs = [DirectoryPair(*named_directories)] if named_directories else []
    if len(directories) > _MAX_DIRECTORIES_TO_PAIR or (named_pairs and len(directories) == 2):
        return named_pairs
    with set_terminal_log_level():
        files = {directory: find_images(directory) for directory in directories}
    mask_directories = [directory for directory in directories if _are_likely_masks(files[directory])]
    image_directories = [directory for directory in directories if directory not in mask_directories]
    pairs = []
    for images, masks in itertools.product(image_directories, mask_directories):
        matches = match_masks(get_relative_ids(images, files[images]), masks, files[masks])
        if sum(map(bool, matches)) > len(files[images]) / 2:
            pairs.append(DirectoryPair(images, masks))
    return pairs or [pair for pair in named_pairs if pair.masks in mask_directories]


def _are_likely_masks(files: list[Path]) -> bool:
    return all(map(is_likely_mask, files[:: math.ceil(len(files) / _INSPECTED_FILE_COUNT)]))


def check_no_masks_among_images(directory: Path, files: list[Path]) -> None:
    """Raise `InputError` if more than a third of `files` are masks of the others."""
    mask_files = [file for file in files if has_mask_affix(file)]
    if len(files) / 3 < len(mask_files) < len(files) and _are_likely_masks(mask_files):
        raise InputError(
            f"{directory} has masks such as {mask_files[0].name} among its images. "
            f"Move them to a separate directory, and specify {_OPTIONS_HINT}."
        )
