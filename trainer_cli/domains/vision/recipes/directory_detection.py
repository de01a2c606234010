"""Detecting a directory of images and locating its labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from trainer_cli.data.images import IMAGE_SUFFIXES
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES
from trainer_cli.domains.vision.image_folder import exclude_directories
from trainer_cli.domains.vision.layouts import (
    has_direct_images,
    list_image_directories,
    skip_wrapper_directories,
)
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.request import InitRequest
from trainer_cli.utils.log import escape_unprintable

T = TypeVar("T")


def is_image_directory(request: InitRequest) -> bool:
    """Return whether the data is a directory in which more than a third of the files are images."""
    image_count = sum(suffix in IMAGE_SUFFIXES for suffix in request.suffixes)
    return image_count > len(request.suffixes) / 3 and request.local_path.is_dir()


def find_label_table(request: InitRequest) -> Path | None:
    """Return the table that labels a directory's images, unless its subdirectories are the classes.

    Raise `InputError` if there are several candidate tables.
    """
    root = skip_wrapper_directories(request.local_path)
    tables = _list_tables(root) or _list_training_split_tables(root)
    if not tables or not (request.targets or _is_missing_class_directories(root)):
        return None
    candidates = tables if len(tables) == 1 else [path for path in tables if parse_split_name(path.stem) == "train"]
    if len(candidates) != 1:
        raise InputError(
            f"{root} contains several tables: {format_truncated_list(map(str, tables))}. "
            "Specify the label table instead of the directory."
        )
    return candidates[0]


def _list_tables(directory: Path) -> list[Path]:
    paths = sorted(directory.iterdir())
    return [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES and path.suffix != ".json"]


def _list_training_split_tables(root: Path) -> list[Path]:
    """Return the tables beside the training images, such as Roboflow's `_classes.csv` or a `metadata.csv`."""
    directories = [path for path in list_image_directories(root) if parse_split_name(path.name) == "train"]
    return [table for directory in directories if has_direct_images(directory) for table in _list_tables(directory)]


def _is_missing_class_directories(root: Path) -> bool:
    subdirectories = list_image_directories(root)
    if has_direct_images(root) or len(subdirectories) == 1:
        return True
    return all(parse_split_name(path.name) is not None and has_direct_images(path) for path in subdirectories)


def select_labelled_splits(splits: Mapping[str, T], has_labels: Callable[[T], bool]) -> dict[str, T]:
    """Return the training split and the others that have labels. Print the names of the unlabelled splits."""
    labelled_splits = {
        split: splits[split]
        for split in ("train", "val", "test")
        if split in splits and (split == "train" or has_labels(splits[split]))
    }
    for split in splits.keys() - labelled_splits.keys():
        print(f"The {split} directory has no labels, so it is not used. Pass it to `trainer predict --input`.")
    return labelled_splits


def report_unused_files(request: InitRequest, used_directories: Iterable[Path]) -> str:
    """Print the files of `request` that are in none of `used_directories`, and return the message as a YAML comment.

    The source itself logs the files that it skips inside those directories.
    """
    unused_files = exclude_directories(request.files, used_directories)
    if not unused_files:
        return ""
    file_counts = Counter(file.parent for file in unused_files)
    descriptions = dict.fromkeys(
        f"{file_counts[file.parent]:,} files in {file.parent}" if file_counts[file.parent] > 3 else str(file)
        for file in unused_files
    )
    message = f"Not used: {escape_unprintable(format_truncated_list(descriptions))}."
    print(message)
    return f"# {message}\n"
