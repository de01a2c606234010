"""Detection of a text or an image that several rows share, as when each annotator of it has a row."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainer_cli.data.near_duplicates import compute_near_duplicate_keys
from trainer_cli.data.target_similarity import has_many_duplicates
from trainer_cli.domains.tabular.analysis.split_detection import SplitDetector
from trainer_cli.utils.arrays import find_connected_rows

_MIN_DISTINCT_VALUES = 30
_MAX_GROUP_FRACTION = 0.2
_MIN_TARGET_SIMILARITY = 0.3
_MIN_REPEAT_COUNT = 15
_MIN_REPEAT_FRACTION = 0.1
_MIN_DISTINCT_ROW_RATIO = 1.02  # Distinct rows for each distinct text. Below it, `copies` forms the same groups.


def find_repeated_content_column(detector: SplitDetector, column_types: Mapping[str, str]) -> str | None:
    """Return a text or image feature whose repeated values a model could memorize, if there is one.

    A text counts only if its rows have similar targets, and are not duplicates in their other features.
    """
    for name, column_type in column_types.items():
        if column_type not in ("words", "image"):
            continue
        keys = detector.compute_group_keys(name)
        group_sizes = np.unique(keys, return_counts=True)[1]
        has_small_groups = len(group_sizes) >= _MIN_DISTINCT_VALUES and max(group_sizes) <= _MAX_GROUP_FRACTION * len(
            keys
        )
        if not (has_small_groups and has_many_duplicates(keys)):
            continue
        if column_type == "image":
            return name
        has_other_differences = len(np.unique(detector.duplicate_keys)) > _MIN_DISTINCT_ROW_RATIO * len(group_sizes)
        similarity = detector.target_values.compute_neighbor_similarity(keys, only_equal=True)
        if has_other_differences and similarity >= _MIN_TARGET_SIMILARITY:
            return name
    return None


def find_column_with_row_per_label(detector: SplitDetector, column_types: Mapping[str, str]) -> str | None:
    """Return the only feature, if it is a text or an image that often repeats, and never with the same class."""
    feature_types = {name: kind for name, kind in column_types.items() if kind not in ("id", "text", "ignore")}
    if not detector.has_classes or list(feature_types.values()) not in (["words"], ["image"]):
        return None
    name = next(iter(feature_types))
    keys = detector.compute_group_keys(name)
    repeat_count = len(keys) - len(np.unique(keys))
    if repeat_count < max(_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION * len(keys)):
        return None
    pair_count = len(np.unique(np.column_stack([keys, detector.target_values.values]), axis=0))
    return name if pair_count == len(keys) else None


@dataclass
class NearDuplicateDetector:
    """Finds the rows that have nearly the same text, or identical images under different names."""

    detector: SplitDetector
    column_types: Mapping[str, str]
    kept_names: Collection[str]  # A text in the source's `keep` is a feature too, since an op may tokenize it.
    hash_images: Callable[[str], np.ndarray]

    def find_column(self) -> str | None:
        """Return a feature with many near duplicates whose cells differ. A text must have similar targets in them."""
        for name, keys in self._column_keys.items():
            distinct_rows = np.unique(self.detector.compute_group_keys(name), return_index=True)[1]
            if len(distinct_rows) < _MIN_DISTINCT_VALUES or not has_many_duplicates(keys[distinct_rows]):
                continue
            targets = self.detector.target_values[distinct_rows]
            similarity = targets.compute_neighbor_similarity(keys[distinct_rows], only_equal=True)
            if self.column_types[name] == "image" or similarity >= _MIN_TARGET_SIMILARITY:
                return name
        return None

    @cached_property
    def row_keys(self) -> np.ndarray:
        """A key for each row that connects duplicate rows, and the near duplicates in each text or image feature.

        A feature is omitted if it would connect a large fraction of the rows, as one with few distinct values does.
        """
        groups = np.arange(len(self.detector.rows))
        if "image" not in self.column_types.values():  # `duplicate_keys` do not cover an image column.
            groups = np.unique(self.detector.duplicate_keys, return_inverse=True)[1]
        max_group_size = max(np.bincount(groups).max(), _MAX_GROUP_FRACTION * len(groups))
        for keys in self._column_keys.values():
            key_indices = np.unique(keys, return_inverse=True)[1]
            merged_groups = find_connected_rows(np.column_stack([groups + 1, -1 - key_indices]))
            if np.bincount(merged_groups).max() <= max_group_size:
                groups = merged_groups
        return groups

    @cached_property
    def _column_keys(self) -> dict[str, np.ndarray]:
        return {
            name: self.hash_images(name) if column_type == "image" else self._compute_text_keys(name)
            for name, column_type in self.column_types.items()
            if column_type in ("words", "image") or (column_type == "text" and name in self.kept_names)
        }

    def _compute_text_keys(self, name: str) -> np.ndarray:
        """Return an integer for each row that is equal for near duplicates. A blank text has a unique one."""
        texts, text_indices = self.detector.columns[name].factorize_strings()
        text_indices = text_indices[self.detector.rows]
        is_blank = np.array([not text.strip() for text in texts])[text_indices]
        return np.where(is_blank, -1 - np.arange(len(text_indices)), compute_near_duplicate_keys(texts)[text_indices])
