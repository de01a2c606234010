"""Converting between mask files and a class index for each pixel."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from trainer_cli.data.encoders.targets import IGNORED_TARGET, ClassLabels, Label, infer_ignored_value
from trainer_cli.domains.vision.encoders.images import open_image
from trainer_cli.domains.vision.segmentation.mask_files import (
    COLOR_OFFSET,
    MASK_FORMAT_HINT,
    MAX_CLASS_COUNT,
    MaskStatistics,
    compute_mask_statistics,
    get_palette_color,
    read_mask_values,
)
from trainer_cli.domains.vision.segmentation.value_detection import (
    BLACK_AND_WHITE,
    check_values_are_not_instances,
    find_blurred_levels,
)
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.system import count_usable_cores

MaskValues = Literal["classes", "instances", "rounded"]


@declare_capabilities(Capability.BUILT_IN)
class MaskLabels(ClassLabels):
    """A class is a value in the mask files: a gray level, a palette index, or a color such as "#ff0000"."""

    is_blurred: bool = False  # Whether edges have values between the classes' gray levels, as in a JPEG.
    palette: list[int] | None = None
    by_colour: bool = False  # Whether the files' palettes differ, so that only colors identify classes.

    @classmethod
    def from_files(
        cls,
        files: Sequence[Path],
        training_rows: np.ndarray,
        ignore: int | Literal["auto"] | None,
        value_type: MaskValues | None = None,
        image_files: Sequence[Path] = (),
    ) -> Self:
        """Find the classes in all `files`, and count their pixels in `training_rows`.

        `ignore` and `value_type` are the source's `ignore` and `values`, and `image_files` has each mask's image.
        Raises `InputError` for ambiguous classes.
        """
        statistics = _compute_statistics_per_file(files, by_color=False)
        by_color = _have_different_palettes(statistics)
        if by_color:
            statistics = _compute_statistics_per_file(files, by_color=True)
        values = np.unique(np.concatenate([mask.values for mask in statistics]))
        training_counts: np.ndarray = np.zeros(len(values))
        for row in np.unique(training_rows):
            training_counts[np.searchsorted(values, statistics[row].values)] += statistics[row].counts
        levels = find_blurred_levels(values, statistics) if value_type is None else None
        if value_type == "rounded":
            levels = [*BLACK_AND_WHITE]
        if levels:
            counts = np.bincount(_find_nearest_levels(values, levels), training_counts, len(levels))
            return cls(classes=[*levels], counts=counts.tolist(), is_blurred=True, by_colour=by_color)
        ignored_value = _detect_ignored_value(values, files, statistics) if ignore == "auto" else ignore
        palette = _merge_palettes(statistics)
        if value_type is None:
            check_values_are_not_instances(values[values != ignored_value][1:], files, statistics, image_files)
        elif value_type == "instances":
            values, indices = np.unique(_merge_instances(values, ignored_value), return_inverse=True)
            training_counts = np.bincount(indices, training_counts)
            palette = None
        is_class = values != ignored_value
        if not 2 <= is_class.sum() <= MAX_CLASS_COUNT:
            description = f"only the value {values[0]}" if len(values) == 1 else f"{len(values):,} distinct values"
            raise InputError(
                f"The masks have {description}, but must have 2 to {MAX_CLASS_COUNT} classes. {MASK_FORMAT_HINT} "
                "If the values identify objects, set the source's `values: instances`."
            )
        return cls(
            classes=[_convert_to_label(value) for value in values[is_class].tolist()],
            counts=training_counts[is_class].tolist(),
            ignored_value=ignored_value,
            has_ignored=ignored_value is not None,
            palette=palette,
            by_colour=by_color,
        )

    def format_summary(self) -> str:
        ignored_summary = f". Pixels of value {self.ignored_value} are ignored" if self.has_ignored else ""
        return super().format_summary() + ignored_summary

    def read_class_indices(
        self, file: Path, size: tuple[int, int], orientation: int = 1, has_instances: bool = False
    ) -> np.ndarray:
        """Return the mask in `file` as int16 class indices of shape `size`. An unknown value raises `InputError`.

        `orientation` is an EXIF orientation to apply. With `has_instances`, all objects are the class 1.
        """
        values = read_mask_values(file, self.by_colour, orientation)
        if has_instances:
            values = _merge_instances(values, self.ignored_value)
        rows = _compute_nearest_indices(values.shape[0], size[0])
        columns = _compute_nearest_indices(values.shape[1], size[1])
        distinct_values = np.unique(values)
        value_indices = np.searchsorted(distinct_values, values[rows[:, None], columns])
        self._validate_palette(file, distinct_values.tolist())
        if self.is_blurred and distinct_values[-1] < COLOR_OFFSET:
            distinct_values = np.array(self.classes)[_find_nearest_levels(distinct_values, self.classes)]
        index_by_label: dict[Any, int] = {self.ignored_value: IGNORED_TARGET}
        index_by_label |= {label: index for index, label in enumerate(self.classes)}
        labels = [_convert_to_label(value) for value in distinct_values.tolist()]
        unknown_labels = [label for label in labels if label not in index_by_label]
        if unknown_labels:
            raise InputError(
                f"{file} has the values {format_truncated_list(unknown_labels)}, which are not classes of the "
                f"training masks: {format_truncated_list(self.classes)}."
            )
        return np.array([index_by_label[label] for label in labels], np.int16)[value_indices]

    def create_mask_image(self, class_indices: np.ndarray) -> Image.Image:
        """Return `class_indices` as an image with the values and the palette of the training masks."""
        class_values = [
            COLOR_OFFSET + int(label[1:], 16) if isinstance(label, str) else label for label in self.classes
        ]
        values = np.array(class_values)[class_indices]
        if any(isinstance(label, str) for label in self.classes):
            colors = np.where(values < COLOR_OFFSET, values * 0x010101, values)
            return Image.fromarray(np.stack([colors >> shift & 255 for shift in (16, 8, 0)], 2).astype(np.uint8))
        mask = Image.fromarray(values.astype(np.uint8 if int(self.classes[-1]) < 256 else np.uint16))
        if self.palette:
            mask.putpalette(self.palette)
        return mask

    def _validate_palette(self, file: Path, indices: list[int]) -> None:
        with open_image(file) as image:
            file_palette = image.getpalette() if image.mode == "P" else None
        if not (file_palette and self.palette):
            return
        for index in indices:
            actual_color = get_palette_color(file_palette, index)
            expected_color = get_palette_color(self.palette, index)
            if index in self.classes and actual_color != expected_color:
                raise InputError(
                    f"{file} has the color {actual_color} for the class {index}, but the training masks had "
                    f"{expected_color}. Save it with the training masks' palette."
                )


def _compute_statistics_per_file(files: Sequence[Path], by_color: bool) -> list[MaskStatistics]:
    with ThreadPoolExecutor(count_usable_cores()) as executor:
        return list(executor.map(partial(compute_mask_statistics, by_color=by_color), files))


def _have_different_palettes(statistics: list[MaskStatistics]) -> bool:
    """Return whether the masks have inconsistent palettes, as when an editor writes one per file or omits it."""
    entries = {entry for mask in statistics for entry in (mask.palette_colors or {}).items()}
    if not entries:
        return False
    indices = {index for index, _ in entries}
    has_rgb_mask = any(mask.values[-1] >= COLOR_OFFSET for mask in statistics)
    are_all_indices = all(mask.palette_colors or set(mask.values) <= indices for mask in statistics)
    return len(entries) > len(indices) or has_rgb_mask or not are_all_indices


def _merge_palettes(statistics: list[MaskStatistics]) -> list[int] | None:
    colors = {index: color for mask in statistics for index, color in (mask.palette_colors or {}).items()}
    if not colors:
        return None
    return [channel for index in range(max(colors) + 1) for channel in colors.get(index) or (0, 0, 0)]


def _merge_instances(values: np.ndarray, ignored_value: Label | None) -> np.ndarray:
    """Return 1 for each of `values` other than the background 0 and `ignored_value`."""
    return np.where(values == ignored_value, values, values != 0)


def _find_nearest_levels(values: np.ndarray, levels: Sequence[Any]) -> np.ndarray:
    """Return the index of the nearest entry of `levels` for each of `values`."""
    return abs(values[:, None] - np.array(levels)).argmin(1)


def _compute_nearest_indices(input_length: int, output_length: int) -> np.ndarray:
    """Return the input index for each output index of a nearest-neighbour resize."""
    return ((np.arange(output_length) + 0.5) * input_length / output_length).astype(int)


def _detect_ignored_value(values: np.ndarray, files: Sequence[Path], statistics: list[MaskStatistics]) -> int | None:
    """Return the conventional ignored value. Raise `InputError` if most masks may use it as their foreground."""
    ignored_value = infer_ignored_value(values)
    if ignored_value is None:
        return None
    values_by_file = {file: set(mask.values) for file, mask in zip(files, statistics, strict=True)}
    affected_files = [file for file in files if ignored_value in values_by_file[file]]
    binary_files = [file for file in affected_files if len(values_by_file[file]) == 2]
    if len(binary_files) > len(affected_files) / 2:
        other_file = next(file for file in files if values_by_file[file] - {values[0], ignored_value})
        raise InputError(
            f"Masks such as {binary_files[0]} have only {values[0]} and {ignored_value}, while {other_file} has other "
            f"values. If {ignored_value} is the foreground, save all masks with the same values. If it marks pixels to "
            f"exclude, set the source's `ignore` to {ignored_value}."
        )
    return ignored_value


def _convert_to_label(value: int) -> Label:
    return f"#{value - COLOR_OFFSET:06x}" if value >= COLOR_OFFSET else value
