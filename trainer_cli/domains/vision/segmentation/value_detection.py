"""Detecting masks whose values are not classes: blended edges, JPEG noise, or the ids of instances."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainer_cli.data.encoders.targets import infer_ignored_value
from trainer_cli.domains.vision.segmentation.mask_files import COLOR_OFFSET, MASK_FORMAT_HINT, MaskStatistics
from trainer_cli.domains.vision.segmentation.object_comparison import are_values_interchangeable
from trainer_cli.errors import InputError

BLACK_AND_WHITE = (0, 255)

_MIN_UNIFORM_PATCH_FRACTION = 0.25
_MAX_OUTLINE_CLASSES = 2  # An outline between two classes resembles a blended edge, but has few values.
_MAX_THIN_CLASSES = 32
_JPEG_NOISE_LEVELS = 16
_EXTREME_LEVEL_TOLERANCE = 32
_MID_GRAY_RANGE = (64, 192)
_MAX_JPEG_MID_GRAY_FRACTION = 0.35
_MIN_DISTINCT_INSTANCE_COUNTS = 3
_MAX_NESTED_CLASSES = 5  # Up to this many classes, such as an organ and its lesions, often occur only in order.
_MIN_RANDOM_INSTANCE_IDS = 16


def find_blurred_levels(values: np.ndarray, statistics: Sequence[MaskStatistics]) -> list[int] | None:
    """Return the gray levels of the classes if the masks are blurred, and None if each of `values` is a class.

    Raise `InputError` if they are blurred, but their classes are ambiguous.
    """
    pixel_counts, ramp_counts, is_uniform = _sum_statistics(values, statistics)
    is_lossy = any(mask.is_lossy for mask in statistics)
    # A thin class's pixels are local extrema, whereas a blended pixel's value is between those of its neighbours.
    is_blended = ~is_uniform & (ramp_counts > pixel_counts / 2)
    if not is_lossy and (is_blended.sum() <= _MAX_OUTLINE_CLASSES or _are_class_indices(values)):
        return None
    levels: list[int] = []
    for index in np.argsort(-pixel_counts, kind="stable"):
        if is_uniform[index] and all(abs(values[index] - level) > _JPEG_NOISE_LEVELS for level in levels):
            levels.append(int(values[index]))
    if is_lossy:
        # JPEG preserves sharp edges, so few pixel values are far from the gray level of a class.
        if _spans_black_to_white(values, levels) and not _has_mid_gray_classes(values, pixel_counts):
            return [*BLACK_AND_WHITE]
        if len(levels) > 1 and values[-1] < COLOR_OFFSET:
            return sorted(levels)
    elif _spans_black_to_white(values, levels):
        are_all_edges = is_uniform[0] and is_uniform[-1] and is_blended[1:-1].all()
        if are_all_edges or len(values) > _MAX_THIN_CLASSES:
            return [*BLACK_AND_WHITE]
    cause = "were saved as JPEG" if is_lossy else "appear to have blended edges"
    raise InputError(
        f"The masks {cause}, so their {len(values):,} values cannot be mapped to classes. {MASK_FORMAT_HINT} "
        "If each value is a class, set the source's `values: classes`. "
        "To round them to black and white, set `values: rounded`."
    )


def count_thin_gray_levels(statistics: Sequence[MaskStatistics]) -> int:
    """Return the number of values that form no uniform regions. It is 0 if the values are class indices."""
    values = np.unique(np.concatenate([mask.values for mask in statistics]))
    *_, is_uniform = _sum_statistics(values, statistics)
    return 0 if _are_class_indices(values) else int((~is_uniform).sum())


def _sum_statistics(values: np.ndarray, statistics: Sequence[MaskStatistics]) -> tuple[np.ndarray, ...]:
    """Return for each of `values` its pixel count, its ramp pixel count, and whether it forms uniform regions."""
    totals = np.zeros((3, len(values)))
    for mask in statistics:
        totals[:, np.searchsorted(values, mask.values)] += mask.counts, mask.ramp_counts, mask.patch_counts
    pixel_counts, ramp_counts, patch_counts = totals
    return pixel_counts, ramp_counts, patch_counts > _MIN_UNIFORM_PATCH_FRACTION * pixel_counts


def _are_class_indices(values: np.ndarray) -> bool:
    return infer_ignored_value(values) is not None or bool(values[-1] < 2 * len(values) < 128)


def _spans_black_to_white(values: np.ndarray, uniform_levels: list[int]) -> bool:
    def is_close_to(level: int, extreme_level: int) -> bool:
        return abs(level - extreme_level) < _EXTREME_LEVEL_TOLERANCE

    has_only_extremes = all(is_close_to(level, 0) or is_close_to(level, 255) for level in uniform_levels)
    return has_only_extremes and is_close_to(values[0], 0) and is_close_to(values[-1], 255) and values[-1] <= 255


def _has_mid_gray_classes(values: np.ndarray, pixel_counts: np.ndarray) -> bool:
    lower_bound, upper_bound = _MID_GRAY_RANGE
    mid_gray_count = pixel_counts[(lower_bound <= values) & (values < upper_bound)].sum()
    minority_count = min(pixel_counts[values < lower_bound].sum(), pixel_counts[values >= upper_bound].sum())
    return bool(mid_gray_count > _MAX_JPEG_MID_GRAY_FRACTION * (mid_gray_count + minority_count))


def check_values_are_not_instances(
    object_values: np.ndarray, files: Sequence[Path], statistics: Sequence[MaskStatistics], image_files: Sequence[Path]
) -> None:
    """Raise `InputError` if `object_values`, the sorted values other than the background, identify single objects.

    `image_files` is empty, or has the image of each of the masks in `files`.
    """
    ranks_by_mask = [np.flatnonzero(np.isin(object_values, mask.values)) + 1 for mask in statistics]
    if _are_values_consecutive_per_mask(ranks_by_mask, len(object_values)):
        reason = "each mask numbers its regions consecutively"
    elif _are_values_unique_per_mask(ranks_by_mask, len(object_values)):
        reason = "most values occur in only one mask"
    elif image_files and _are_numbered_from_one(object_values) and are_values_interchangeable(image_files, files):
        reason = "the color, size, shape and position of a region do not depend on its value"
    else:
        return
    value_count, file = max(zip(map(len, ranks_by_mask), files, strict=True))
    raise InputError(
        f"The masks appear to identify instances, not classes: {reason}, and {file} has {value_count:,} besides the "
        "background. To merge all objects into one foreground class, set the source's `values: instances`. "
        "If each value is a class, set `values: classes`."
    )


def _are_numbered_from_one(values: np.ndarray) -> bool:
    return len(values) > 1 and np.array_equal(values, np.arange(1, len(values) + 1))


def _are_values_consecutive_per_mask(ranks_by_mask: list[np.ndarray], value_count: int) -> bool:
    """Return whether the masks have the values 1 to N for varying N, with up to 10% of ids missing if N is large."""
    tolerance = 0.1 if value_count > _MAX_NESTED_CLASSES else 0
    rank_lists = [ranks for ranks in ranks_by_mask if len(ranks)]
    max_ranks = [ranks[-1] for ranks in rank_lists if ranks[-1] <= (1 + tolerance) * len(ranks)]
    gapped_mask_count = len(rank_lists) - len(max_ranks)
    multi_value_count = sum(ranks[-1] > 1 for ranks in rank_lists)
    return len(set(max_ranks)) >= _MIN_DISTINCT_INSTANCE_COUNTS and gapped_mask_count <= tolerance * multi_value_count


def _are_values_unique_per_mask(ranks_by_mask: list[np.ndarray], value_count: int) -> bool:
    mask_counts = Counter(np.concatenate(ranks_by_mask).tolist())
    unique_count = sum(count == 1 for count in mask_counts.values())
    return len(ranks_by_mask) > 2 and value_count >= _MIN_RANDOM_INSTANCE_IDS and unique_count > 0.7 * value_count
