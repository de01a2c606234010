"""Detecting the columns of a table that contain free text or the names of image files."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.data.images import IMAGE_SUFFIXES, select_evenly_spaced
from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.tables.column_names import split_name_into_words
from trainer_cli.data.tables.column_stats import UNSPACED_WORD_PATTERN
from trainer_cli.data.tables.embedded_files import parse_embedded_file
from trainer_cli.domains.tabular.multimodal_columns import (
    ImageColumn,
    MultimodalColumn,
    TextColumn,
    index_images_by_name,
)
from trainer_cli.errors import InputError
from trainer_cli.recipes.image_service import load_image_service
from trainer_cli.recipes.request import InitRequest

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_IMAGE_COLUMN_WORDS = {"image", "img", "photo", "picture", "file", "filename", "scan"}
_IMAGE_DIRECTORY_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "scans", "train", "training"}
_STRUCTURED_TYPES = ("number", "category", "date", "vector")
_MIN_MEAN_WORD_COUNT = 3  # In a table with structured columns, shorter strings are usually names.


def detect_multimodal_columns(
    columns: Columns, column_types: dict[str, str], table_directory: Path
) -> dict[str, MultimodalColumn]:
    """Return the text columns and then the image columns among `column_types`, which the user has not configured."""
    has_structured_columns = any(column_type in _STRUCTURED_TYPES for column_type in column_types.values())
    text_columns: dict[str, MultimodalColumn] = {}
    image_columns: dict[str, MultimodalColumn] = {}
    for name, column_type in column_types.items():
        if column_type in ("id", "text", "category") and _has_embedded_files(columns[name]):
            image_columns[name] = ImageColumn(kind="image")
            continue
        if columns.profile.table.has_mappings(name):  # The n-grams of their text would mostly be keys and digits.
            continue
        may_omit_suffix = _may_contain_image_stems(name, column_types)
        image_root = None
        if column_type in ("id", "text", "category") or (column_type == "number" and may_omit_suffix):
            image_root = _find_image_root(columns[name], table_directory, may_omit_suffix)
        if column_type == "id" and not (image_root or may_omit_suffix):
            image_root = _find_conventional_image_root(columns[name], table_directory)
        if image_root:
            image_columns[name] = ImageColumn(kind="image", root=image_root)
        elif column_type == "text" and (not has_structured_columns or _has_long_strings(columns[name])):
            text_columns[name] = TextColumn(kind="text", encoder="ngrams")
    return text_columns | image_columns


def configure_encoders(
    columns: Columns,
    multimodal_columns: dict[str, MultimodalColumn],
    user_column_names: Collection[str],
    request: InitRequest,
) -> dict[str, MultimodalColumn]:
    """Return the columns with the encoders that `--pretrained` and `--model` select, and with each image's size.

    Options that the user set on `user_column_names` are kept.
    """
    uses_pretrained = request.pretrained or bool(request.model)
    if uses_pretrained and not multimodal_columns:
        flag = f"--model={request.model}" if request.model else "--pretrained"
        raise InputError(f"{flag} requires a text or image column, but {columns.profile.table.name} has neither.")
    has_images = any(isinstance(column, ImageColumn) for column in multimodal_columns.values())
    text_model = request.model if request.model and not has_images else DEFAULT_TEXT_MODEL
    configured_columns = {}
    for name, column in multimodal_columns.items():
        user_fields = column.model_fields_set if name in user_column_names else set()
        options: dict[str, Any] = {}
        if isinstance(column, ImageColumn):
            options = _infer_image_options(column, columns[name], request)
        elif uses_pretrained and "encoder" not in user_fields:
            options = {"encoder": text_model, "ngrams": True}
        updates = {field: value for field, value in options.items() if field not in user_fields}
        configured_columns[name] = column.model_copy(update=updates)
    return configured_columns


def _infer_image_options(image_column: ImageColumn, column: Column, request: InitRequest) -> dict[str, Any]:
    images = load_image_service()
    model = request.get_pretrained_model(images.default_pretrained_model)
    if model:
        return {"encoder": model}
    if image_column.encoder:
        return {}
    row_indices = np.array(select_evenly_spaced(np.flatnonzero(column.get_presence_mask("text")).tolist()))
    sample_images: list[Any] = image_column.resolve_images(column, row_indices)
    size, channel_count = images.infer_size_and_channels(sample_images)
    return {"size": size, "channels": channel_count}


def _may_contain_image_stems(name: str, column_types: dict[str, str]) -> bool:
    """Return whether to search the image files for a column's values, although those have no suffix."""
    words = set(split_name_into_words(name))
    if _IMAGE_COLUMN_WORDS & words:
        return True
    other_types = (column_type for other_name, column_type in column_types.items() if other_name != name)
    is_only_input = not any(column_type in _STRUCTURED_TYPES for column_type in other_types)
    return is_only_input and (column_types[name] != "number" or "id" in words)


def _sample_strings(column: Column) -> list[str]:
    return [string.strip() for string in select_evenly_spaced(column.read_strings().tolist()) if string.strip()]


def _has_embedded_files(column: Column) -> bool:
    return any(parse_embedded_file(string) is not None for string in _sample_strings(column))


def _has_long_strings(column: Column) -> bool:
    word_counts = [len(text.split()) + len(re.findall(UNSPACED_WORD_PATTERN, text)) for text in _sample_strings(column)]
    return bool(word_counts) and float(np.mean(word_counts)) >= _MIN_MEAN_WORD_COUNT


def _find_image_root(column: Column, table_directory: Path, may_omit_suffix: bool) -> Path | None:
    """Return the directory that the column's file names are relative to, or None if they name no images."""
    names = [string.replace("\\", "/") for string in _sample_strings(column)]
    if not names:
        return None
    has_image_suffixes = all(Path(name).suffix.lower() in IMAGE_SUFFIXES and "://" not in name for name in names)
    if not has_image_suffixes and (not may_omit_suffix or any(" " in name for name in names)):
        return None
    subdirectories = load_image_service().list_directories(table_directory)
    if has_image_suffixes:
        for root in (table_directory, Path(), *subdirectories):
            file_count = sum((root / name).is_file() for name in names)
            if file_count > len(names) / 2:
                return root if file_count == len(names) else _find_common_root(names, subdirectories) or root
    image_root = _match_image_names(names, subdirectories)
    if has_image_suffixes and not image_root:
        print(
            f"The column '{column.name}' names images that are not in {table_directory}. To use them, "
            f"specify `columns.{column.name}={{kind: image, root: DIRECTORY}}`."
        )
    return image_root


def _find_conventional_image_root(column: Column, table_directory: Path) -> Path | None:
    """Return a directory with a name such as `train_images` whose files are named by the column's ids, or None."""
    subdirectories = load_image_service().list_directories(table_directory)
    candidates = [root for root in subdirectories if _IMAGE_DIRECTORY_WORDS & set(split_name_into_words(root.name))]
    return _match_image_names(_sample_strings(column), candidates) if candidates else None


def _match_image_names(names: list[str], directories: list[Path]) -> Path | None:
    """Return the first of `directories` that has an image for most of `names`, with or without a suffix.

    If the images are divided among several directories, return their parent.
    """
    for root in directories:
        match_count = np.count_nonzero(_count_images_by_name(names, root))
        if match_count > len(names) / 2:
            return root if match_count == len(names) else _find_common_root(names, directories) or root
    return _find_common_root(names, directories)


def _find_common_root(names: list[str], directories: list[Path]) -> Path | None:
    """Return the common parent of the `directories` that have images for `names`, if each name has exactly one."""
    roots = [root for root in directories if any(_count_images_by_name(names, root))]
    if len(roots) < 2:
        return None
    parent = Path(os.path.commonpath(roots))
    return parent if set(_count_images_by_name(names, parent)) == {1} else None


def _count_images_by_name(names: list[str], root: Path) -> list[int]:
    images_by_name = index_images_by_name(root)
    return [len(images_by_name.get(Path(name).name.casefold(), ())) for name in names]
