"""Measures of whether rows are related: by the similarity of their targets, or by being duplicates."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

_MIN_DUPLICATE_FRACTION = 0.02  # Fewer duplicates bias a metric by less than its sampling error.


@dataclass(frozen=True)
class TargetValues:
    """Each row's target as one number: a class index if `is_categorical`, and otherwise a continuous value."""

    values: np.ndarray
    is_categorical: bool

    def __getitem__(self, rows: np.ndarray) -> "TargetValues":
        return TargetValues(self.values[rows], self.is_categorical)

    @cached_property
    def _ranks(self) -> np.ndarray:
        _, value_indices, counts = np.unique(self.values, return_inverse=True, return_counts=True)
        return value_indices if self.is_categorical else (counts.cumsum() - counts / 2)[value_indices]

    def compute_pair_similarity(self, first_rows: np.ndarray, second_rows: np.ndarray) -> float:
        """Return 1 if the paired rows have equal targets, and about 0 if they are as similar as random pairs."""
        ranks = self._ranks
        if self.is_categorical:
            distances = ranks[first_rows] != ranks[second_rows]
            expected_distance = 1 - np.square(np.bincount(ranks) / len(ranks)).sum()
        else:
            distances = np.square(ranks[first_rows] - ranks[second_rows])
            expected_distance = 2 * ranks.var()
        return 1 - distances.mean() / expected_distance if len(first_rows) and expected_distance else 0.0

    def compute_neighbor_similarity(self, keys: np.ndarray, only_equal: bool = False) -> float:
        """Return the pair similarity of rows that are adjacent when sorted by `keys`.

        Ties are shuffled, so the file's row order has no effect. With `only_equal`, only pairs of equal keys count.
        """
        permutation = _get_fixed_permutation(len(keys))
        order = permutation[np.argsort(keys[permutation], kind="stable")]
        first_rows = order[:-1]
        second_rows = order[1:]
        selection = keys[first_rows] == keys[second_rows] if only_equal else slice(None)
        return self.compute_pair_similarity(first_rows[selection], second_rows[selection])


@lru_cache(1)  # Every column of a table needs the same permutation.
def _get_fixed_permutation(row_count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(row_count)


def compute_duplicate_fraction(keys: np.ndarray) -> float:
    """Return the fraction of `keys` that equal an earlier one."""
    sorted_keys = np.sort(keys)
    return float((sorted_keys[1:] == sorted_keys[:-1]).sum() / len(keys))


def has_many_duplicates(keys: np.ndarray) -> bool:
    """Return whether `keys` have enough duplicates to bias validation under a random split."""
    return compute_duplicate_fraction(keys) >= max(_MIN_DUPLICATE_FRACTION, 5 / len(keys))
