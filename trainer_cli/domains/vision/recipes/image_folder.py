"""The recipes for a directory of images whose labels are its subdirectories, or are in a table."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trainer_cli.data.pretrained import load_image_settings
from trainer_cli.domains.vision.layouts import (
    find_split_directories,
    has_direct_images,
    list_image_directories,
    skip_wrapper_directories,
)
from trainer_cli.domains.vision.recipes.directory_detection import (
    find_label_table,
    is_image_directory,
    report_unused_files,
    select_labelled_splits,
)
from trainer_cli.domains.vision.recipes.image_settings import (
    DEFAULT_IMAGE_MODEL,
    MAX_SIZE_FROM_SCRATCH,
    format_image_val_fraction,
    format_sources,
    infer_image_options,
    render_image_config,
)
from trainer_cli.domains.vision.recipes.mask_detection import check_no_masks_among_images
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.base import Match, Recipe
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.selection import select_recipe
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import escape_unprintable, format_count


class ImageFolderRecipe(Recipe):
    """Writes an image classifier, with one class for each subdirectory."""

    description = "a directory of images with a subdirectory for each class"
    option_names = ("task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        return Match.LAYOUT if is_image_directory(request) else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        if request.task not in (None, "classification"):
            raise InputError(
                f"--task {request.task} does not apply to a directory of images, which provides classes or masks. "
                "List the images with their targets in a table."
            )
        root = skip_wrapper_directories(request.local_path)
        splits = select_labelled_splits(find_split_directories(root) or {"train": root}, _has_class_directories)
        source, user_options = build_source("image_folder", {"path": str(splits["train"])}, request.source_options)
        if not request.task:
            check_no_masks_among_images(splits["train"], source.files)
            _check_classes_are_unambiguous(splits["train"])
        classes = source.fit(np.arange(0), "classes").classes or []
        image_count = len(source.files)
        inferred_options = infer_image_options(source.files, MAX_SIZE_FROM_SCRATCH)
        class_names = escape_unprintable(format_truncated_list(classes, 20))
        print(f"{format_count(image_count, 'image')} in {format_count(len(classes), 'class')}: {class_names}")
        unused_comment = report_unused_files(request, splits.values())
        model = request.get_pretrained_model(DEFAULT_IMAGE_MODEL)
        options = ({"size": load_image_settings(model).size} if model else inferred_options) | user_options
        sources = {split: {"type": "image_folder", "path": str(path), **options} for split, path in splits.items()}
        sources_yaml = format_sources(sources, format_image_val_fraction(image_count))
        config = render_image_config(request, sources_yaml, "classification", image_count, options["size"], model)
        return unused_comment + config


class ImageLabelTableRecipe(Recipe):
    """Finds the table of labels in a directory of images, and delegates to the recipe for that table."""

    description = "a directory of images with a table of labels"
    option_names = ("target", "task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        return Match.CONTENT if is_image_directory(request) and find_label_table(request) else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        table_path = find_label_table(request)
        assert table_path
        print(f"The labels are read from {table_path}.")
        other_tables = [
            file for file in request.files if file.name == table_path.name and not file.samefile(table_path)
        ]
        if other_tables:
            print(f"Not used: {format_truncated_list(other_tables)}. Pass each to `trainer eval --input`.")
        table_request = replace(request, path=table_path)
        return select_recipe(table_request).build_config(table_request)


def _has_class_directories(directory: Path) -> bool:
    return bool(list_image_directories(directory)) and not has_direct_images(directory)


def _check_classes_are_unambiguous(directory: Path) -> None:
    """Raise `InputError` if all subdirectories have the same children, so either level could be the classes."""
    parents = list_image_directories(directory)
    child_name_sets = {frozenset(child.name for child in list_image_directories(parent)) for parent in parents}
    if len(parents) < 2 or len(child_name_sets) != 1:
        return
    child_names = sorted(child_name_sets.pop())
    if len(child_names) > 1:
        parent_names = format_truncated_list((parent.name for parent in parents), 3)
        raise InputError(
            f"In {directory}, the directories {parent_names} each contain {format_truncated_list(child_names, 3)}, "
            "so it is ambiguous which are the classes. If the subdirectories are, specify one parent directory. "
            "If the parent directories are, add --task classification. "
            "For segmentation, move the images and the masks into two directories."
        )
