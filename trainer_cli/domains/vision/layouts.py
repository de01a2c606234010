"""Recognizing directory layouts of image data sets: splits, an archive's wrapper directories, and masks."""

import os
import re
from pathlib import Path

from trainer_cli.data.images import IMAGE_SUFFIXES
from trainer_cli.data.sources.paths import is_system_file, list_files_recursively
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.errors import InputError, format_truncated_list

_IMAGE_DIRECTORY_PATTERN = re.compile(r"(?i)(.*[\W_])?(images?|imgs?|jpegimages|photos|frames|scans)")
_MASK_DIRECTORY_PATTERN = re.compile(
    r"(?i)(.*[\W_])?(masks?|labels?|annotations?|segmentations?(class)?|gt|ground[\W_]?truths?|trimaps)"
)


def list_image_directories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory` that contain an image at any depth, sorted."""
    subdirectories = [path for path in sorted(directory.iterdir()) if path.is_dir() and not is_system_file(path.name)]
    return [subdirectory for subdirectory in subdirectories if _contains_image(subdirectory)]


def has_direct_images(directory: Path) -> bool:
    """Return whether `directory` itself contains an image, excluding its subdirectories."""
    return any(path.suffix.lower() in IMAGE_SUFFIXES and not is_system_file(path.name) for path in directory.iterdir())


def skip_wrapper_directories(directory: Path) -> Path:
    """Return `directory` without single-child wrapper levels. A child that directly contains images is a class."""
    while True:
        subdirectories = list_image_directories(directory)
        if len(subdirectories) != 1 or has_direct_images(directory) or has_direct_images(subdirectories[0]):
            return directory
        directory = subdirectories[0]


def strip_wrapper_directories(relative_ids: list[str]) -> list[str]:
    """Return `relative_ids` without their common directory, if it has only names such as `images` or `trimaps`."""
    common_directory = Path(os.path.commonpath([Path(relative_id).parent for relative_id in relative_ids] or [Path()]))
    patterns = (_IMAGE_DIRECTORY_PATTERN, _MASK_DIRECTORY_PATTERN)
    if not all(any(pattern.fullmatch(name) for pattern in patterns) for name in common_directory.parts):
        return relative_ids
    return [Path(relative_id).relative_to(common_directory).as_posix() for relative_id in relative_ids]


def find_image_and_mask_directories(directory: Path) -> tuple[Path, Path] | None:
    """Return the subdirectories for images and for masks, if their names identify exactly one of each."""
    subdirectories = list_image_directories(directory)
    image_directories = [path for path in subdirectories if _IMAGE_DIRECTORY_PATTERN.fullmatch(path.name)]
    mask_directories = [path for path in subdirectories if _MASK_DIRECTORY_PATTERN.fullmatch(path.name)]
    if len(image_directories) == len(mask_directories) == 1:
        return image_directories[0], mask_directories[0]
    return None


def find_split_directories(directory: Path) -> dict[str, Path] | None:
    """Return the directory of each labelled split, or None if the subdirectories of `directory` are classes.

    Raises `InputError` if they are splits, but not exactly one for training and at most one of each other split.
    """
    subdirectories = list_image_directories(directory)
    parsed_names = {path: parse_split_name(path.name) for path in subdirectories}
    split_by_path = {path: split for path, split in parsed_names.items() if split is not None}
    if not split_by_path or _are_class_directories(split_by_path, len(split_by_path) < len(subdirectories)):
        return None
    splits = [split for split in split_by_path.values() if split]
    if splits.count("train") != 1 or len(set(splits)) < len(splits):
        raise InputError(
            f"{directory} has the subdirectories {format_truncated_list(path.name for path in subdirectories)}, so "
            "the training and validation splits are ambiguous. Pass the training directory; set the others as data.val "
            "and data.test. For segmentation, specify two: images=DIRECTORY masks=DIRECTORY."
        )
    return {split: skip_wrapper_directories(path) for path, split in split_by_path.items() if split}


def _contains_image(directory: Path) -> bool:
    if has_direct_images(directory):
        return True
    return any(file.suffix.lower() in IMAGE_SUFFIXES for file in list_files_recursively(directory))


def _are_class_directories(split_by_path: dict[Path, str], has_other_siblings: bool) -> bool:
    """Return whether directories whose names parse as splits are class directories."""
    if has_other_siblings:
        # A class may be named "train". It then contains images directly, and its siblings are not splits.
        training_paths = [path for path, split in split_by_path.items() if split == "train"]
        if any(has_direct_images(path) or not list_image_directories(path) for path in training_paths):
            return True
        if not any(map(list_image_directories, split_by_path)):
            return True
    splits = set(split_by_path.values())  # For example, the classes `positive_test` and `negative_test`.
    return len(splits) == 1 and "train" not in splits and all(map(has_direct_images, split_by_path))
