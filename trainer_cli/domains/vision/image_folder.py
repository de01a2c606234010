"""The `image_folder` source, and helpers for directories of images."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from trainer_cli.data.encoders.targets import ClassLabels, build_unknown_labels_error
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.images import IMAGE_SUFFIXES, FitMode
from trainer_cli.data.item_formats import ItemFormat, build_image_format
from trainer_cli.data.ops.base import Size, get_height_and_width
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.sources.paths import find_files, get_root_directory
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.data.splits import Population
from trainer_cli.domains.vision.encoders.images import ImageEncoder
from trainer_cli.domains.vision.image_rows import ImageRows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_file, digest_files, digest_values, hash_file_samples, hash_strings
from trainer_cli.utils.log import format_count, log

_ROBOFLOW_COPY_STEM = re.compile(r"(?P<original>.+)\.rf\.[0-9a-zA-Z]+")
_RECORDING_PART_STEM = re.compile(r"(?i)(?P<recording>.+)[_-](frame|slice|tile|patch)[_-]?\d+")
_MIN_RECORDING_COUNT = 5
_AUGMENTATION = r"(aug(mented)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?)?|blur(red)?|nois[ey]|zoom(ed)?|resized)"
_AUGMENTATION_AFFIXES = re.compile(rf"(?i)^{_AUGMENTATION}\d*[_-]|([_-]{_AUGMENTATION}[_-]?\d*)+$")


def find_images(path: Path) -> list[Path]:
    """Return the image files at `path`, and log any other files. Raise `InputError` if there are no images."""
    files = find_files(path)
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    if not images:
        raise InputError(f"{path} contains no images. Supported suffixes: {' '.join(sorted(IMAGE_SUFFIXES))}")
    skipped_files = [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
    log_skipped_files(skipped_files, path, "with no supported image suffix")
    return images


def log_skipped_files(files: list[Path], path: Path, reason: str) -> None:
    """Log the count and the first names of `files`, which are at `path` and are not used."""
    if files:
        names = format_truncated_list(get_relative_ids(path, files), 3)
        log.info(f"Skipped {format_count(len(files), 'file')} in {path} {reason}: {names}.")


def exclude_directories(files: list[Path], directories: Iterable[Path]) -> list[Path]:
    """Return the `files` that are in none of `directories`."""
    prefixes = tuple(f"{directory.absolute()}{os.sep}" for directory in directories)
    return [file for file in files if not str(file.absolute()).startswith(prefixes)]


def get_relative_ids(path: Path, files: list[Path]) -> list[str]:
    """Return the sample id of each file, which is its path relative to the root directory of `path`."""
    root_depth = len(get_root_directory(path).parts)
    return ["/".join(file.parts[root_depth:]) for file in files]


def compute_duplicate_keys(files: list[Path]) -> np.ndarray:
    """Return keys that are equal for identical files. Only files that have the same size as another are read."""
    sizes = [file.stat().st_size for file in files]
    size_counts = Counter(sizes)
    return np.array(
        [digest_file(file) if size_counts[size] > 1 else str(size) for file, size in zip(files, sizes, strict=True)]
    )


def compute_content_keys(files: list[Path]) -> np.ndarray:
    """Return keys that are equal for identical files, and for the converted or augmented copies of a photo.

    A copy has a name from Roboflow, or is beside its original with another extension or an affix such as `_flip`. The
    frames of one recording count as copies.
    """
    keys = compute_duplicate_keys(files).tolist()
    for index, file in enumerate(files):
        if copy_match := _ROBOFLOW_COPY_STEM.fullmatch(file.stem):
            keys[index] = f"{file.parent.name}/{copy_match['original']}"
    keys_by_stem = {(file.parent, file.stem): key for file, key in zip(files, keys, strict=True)}
    shared_keys = {}
    for file, key in zip(files, keys, strict=True):
        original_key = keys_by_stem.get((file.parent, _AUGMENTATION_AFFIXES.sub("", file.stem)))
        if (shared_key := original_key or keys_by_stem[file.parent, file.stem]) != key:
            shared_keys[key] = shared_key
    recording_keys = _find_recording_keys(files)
    shared_keys |= {key: recording_keys[file] for file, key in zip(files, keys, strict=True) if file in recording_keys}
    return np.array([shared_keys.get(key, key) for key in keys])


def _find_recording_keys(files: list[Path]) -> dict[Path, str]:
    """Return a key for each file named as a frame or a tile of a recording, in directories with several recordings."""
    recordings = {file: match["recording"] for file in files if (match := _RECORDING_PART_STEM.fullmatch(file.stem))}
    recording_counts = Counter(directory for directory, _ in {(file.parent, name) for file, name in recordings.items()})
    return {
        file: f"{file.parent}/{name}"
        for file, name in recordings.items()
        if recording_counts[file.parent] >= _MIN_RECORDING_COUNT
    }


def build_file_population(files: list[Path], get_labels: Callable[[], np.ndarray] | None = None) -> Population:
    """Return the population in which each of `files` is a sample."""

    def compute_row_hashes() -> np.ndarray:
        return hash_strings(f"{file.name} {file.stat().st_size}" for file in files)

    return Population(
        len(files),
        get_labels,
        duplicate_keys=lambda: compute_duplicate_keys(files),
        near_duplicate_keys=lambda: compute_content_keys(files),
        row_hashes=compute_row_hashes,
        files=files,
        compute_file_keys=compute_content_keys,
        signatures=lambda _: hash_file_samples(files)[:, None],
    )


@declare_capabilities(Capability.BUILT_IN)
class ImageFolder(Source):
    """A directory with a subdirectory for each class. Images are RGB or grayscale, resized to `size` by `fit`."""

    path_options = ("path",)

    def __init__(
        self, path: Path, size: Size | None = None, fit: FitMode = "crop", channels: Literal[1, 3] = 3
    ) -> None:
        self.path = path
        self.encoder = ImageEncoder(size=get_height_and_width(size) if size else None, fit=fit, channels=channels)
        self._fitted_classes: Sequence[Any] = ()

    @cached_property
    def files(self) -> list[Path]:
        return find_images(self.path)

    @cached_property
    def ids(self) -> list[str]:
        return get_relative_ids(self.path, self.files)

    @cached_property
    def class_names(self) -> list[str]:
        """The class of each image. A directory that only wraps all class directories, as in an archive, is skipped."""
        unlabelled_ids = [image_id for image_id in self.ids if "/" not in image_id]
        if unlabelled_ids:
            raise InputError(
                f"{self.path} must have a subdirectory for each class. Move these images into one: "
                f"{format_truncated_list(unlabelled_ids, 3)}."
            )
        directories = [image_id.split("/")[:-1] for image_id in self.ids]
        while self._has_wrapper_directory(directories):
            directories = [names[1:] for names in directories]
        return [names[0] for names in directories]

    @cached_property
    def _digest(self) -> str:
        return digest_values(self.ids, digest_files(self.files))

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        return {"input": FieldSpec(role="image")}

    def fingerprint(self) -> str:
        return self._digest

    def population(self, target_kind: TargetKind) -> Population:
        return build_file_population(self.files, lambda: np.array(self.class_names))

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind not in ("classes", "raw"):
            raise InputError(
                f"The source image_folder provides classes, but the task has target_kind={target_kind}. "
                "Set task.type=classification."
            )
        classes = sorted(set(self.class_names))
        if len(classes) < 2 or _are_split_names(classes):
            raise InputError(
                f"{self.path} must have a subdirectory for each class, but has: {format_truncated_list(classes)}. "
                "If these are splits, `trainer init` writes a config that uses them."
            )
        encoder = self.encoder.fit_levels([self.files[row] for row in training_rows])
        labels = ClassLabels(classes=[*classes]).count_classes(np.array(self.class_names)[training_rows])
        return DataSpec(inputs={"input": encoder}, targets={"target": labels})

    def load(self, spec: DataSpec) -> Rows:
        classes = spec.classes or []
        self._fitted_classes = classes
        index_by_folded_name = {str(name).casefold(): index for index, name in enumerate(classes)}
        index_by_name: dict[Any, int] = {name: index for index, name in enumerate(classes)}
        for name in set(self.class_names):
            if name.casefold() in index_by_folded_name:
                index_by_name.setdefault(name, index_by_folded_name[name.casefold()])
        unknown_names = set(self.class_names) - set(index_by_name)
        if unknown_names:
            raise build_unknown_labels_error(str(self.path), [*sorted(unknown_names)], classes)
        targets = np.array([index_by_name[name] for name in self.class_names])
        labels = {"id": np.array(self.ids, object), "target": targets}
        encoder = self._get_fitted_encoder(spec)
        return ImageRows(self.files, labels, encoder, digest_values(self._digest, encoder, Image.__version__))

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        yield ImageRows(self.files, {"id": np.array(self.ids, object)}, self._get_fitted_encoder(spec), None)

    def get_item_format(self, spec: DataSpec) -> ItemFormat:
        return build_image_format(self.encoder)

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        return ImageRows(items, {"id": np.arange(len(items))}, self._get_fitted_encoder(spec), None)

    def _get_fitted_encoder(self, spec: DataSpec) -> ImageEncoder:
        return self.encoder.copy_levels_from(next(iter(spec.inputs.values()), None))

    def _has_wrapper_directory(self, directories: list[list[str]]) -> bool:
        root_names = {names[0] for names in directories}
        return len(root_names) == 1 and min(map(len, directories)) > 1 and root_names.pop() not in self._fitted_classes


def _are_split_names(names: list[str]) -> bool:
    """Return whether most of `names` identify splits, such as `train` and `val`, rather than classes."""
    splits = [split for split in map(parse_split_name, names) if split is not None]
    return len(splits) > len(names) / 2 and (len(set(splits)) > 1 or "train" in splits)
