"""Splitters, which select the validation rows or the cross-validation folds of the training source."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer_cli.errors import InputError
from trainer_cli.utils.arrays import factorize_values
from trainer_cli.utils.randomness import generate_permutation

NO_FOLD = -1
MAX_UNDATED_FRACTION = 0.1


@dataclass(frozen=True)
class Population:
    """The attributes of a source's samples that a splitter may use. A function is called only if the split needs it.

    Attributes:
        count: The number of samples.
        labels: Returns each sample's class, as any sortable dtype.
        groups: Returns a key for each value of the named column, equal where the values are equivalent.
        times: Returns the named columns as one number per sample that increases with time.
        duplicate_keys: Returns keys that are equal for samples with the same input. Stored runs recompute their
            split from them, so their definition must not change.
        near_duplicate_keys: Returns keys that are also equal for edited copies of a sample.
        row_hashes: Returns a uint64 hash of each sample that does not depend on the file that contains it.
        feature_columns: For a table, returns the type of each column that `row_hashes` covers, by name.
        hash_columns: For a table, returns a uint64 hash of each sample's values in the given columns, read as the
            given types. Raises `InputError` if a column is missing or cannot be read as its type.
        signatures: Returns uint64 hashes of shape (count, kinds), of which some survive an edit or a rename of the
            sample. For a table, it takes the result of `feature_columns`, and raises as `hash_columns` does.
        target_values: For a table, returns a number for each sample's target.
        files: Each sample's file, if it is one.
        compute_file_keys: Returns keys that are equal for those of the given files that are duplicates.
    """

    count: int
    labels: Callable[[], np.ndarray] | None = None
    groups: Callable[[str], np.ndarray] | None = None
    times: Callable[[list[str]], np.ndarray] | None = None
    duplicate_keys: Callable[[], np.ndarray] | None = None
    row_hashes: Callable[[], np.ndarray] | None = None
    feature_columns: Callable[[], dict[str, str]] | None = None
    hash_columns: Callable[[dict[str, str]], np.ndarray] | None = None
    target_values: Callable[[], np.ndarray] | None = None
    files: list[Path] | None = None
    compute_file_keys: Callable[[list[Path]], np.ndarray] | None = None
    signatures: Callable[[dict[str, str]], np.ndarray] | None = None
    near_duplicate_keys: Callable[[], np.ndarray] | None = None

    def get_class_indices(self) -> np.ndarray | None:
        """Return each sample's class index, or None unless every sample has exactly one label."""
        labels = self.labels() if self.labels else None
        if labels is None or labels.size != self.count:
            return None
        return factorize_values(labels.ravel())[0]


class Split(NamedTuple):
    """The sorted row indices of a training and validation split."""

    training: np.ndarray
    held_out: np.ndarray


class Folds(NamedTuple):
    """A cross-validation assignment."""

    row_folds: np.ndarray  # For each row, the fold model that holds it out, or `NO_FOLD`.
    training_indices: list[np.ndarray]  # For each fold model, the rows that it trains on.


@dataclass(frozen=True)
class Splitter(ABC):
    """The base class of split methods. Results depend only on `seed` and the population."""

    seed: int

    def split(self, population: Population, fraction: float) -> Split:
        """Hold out about `fraction` of the rows. Raises `InputError` if either split would be empty."""
        if population.count < 2:
            raise InputError(f"data.val_fraction={fraction} requires at least two samples; got {population.count}.")
        is_held_out = np.zeros(population.count, bool)
        is_held_out[self.select_held_out_rows(population, fraction)] = True
        if is_held_out.all() or not is_held_out.any():
            raise InputError(
                f"data.val_fraction={fraction} produces an empty training or validation split, because too many of "
                f"the {population.count:,} rows belong to one group or timestamp. Change data.split, or set data.val."
            )
        return Split(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))

    def build_folds(self, population: Population, fold_count: int) -> Folds:
        """Partition the rows into `fold_count` folds."""
        return self.build_folds_from_assignment(self.assign_folds(population, fold_count), fold_count)

    def build_folds_from_assignment(self, row_folds: np.ndarray, fold_count: int) -> Folds:
        """Return the folds for `row_folds`. Raise `InputError` if a fold has no training or no validation rows."""
        training_indices = [np.flatnonzero(self.get_training_mask(row_folds, fold)) for fold in range(fold_count)]
        if len(np.unique(row_folds[row_folds != NO_FOLD])) < fold_count or not all(map(len, training_indices)):
            raise InputError(
                f"data.folds={fold_count} produces an empty training or validation split: data.train has "
                f"too few rows, groups or timestamps ({len(row_folds):,} rows)."
            )
        return Folds(row_folds, training_indices)

    @abstractmethod
    def select_held_out_rows(self, population: Population, fraction: float) -> np.ndarray:
        """Return the validation rows, as indices or as a boolean mask."""

    @abstractmethod
    def assign_folds(self, population: Population, fold_count: int) -> np.ndarray:
        """Return each row's fold."""

    def get_group_keys(self, population: Population) -> np.ndarray:
        """Return keys that are equal for rows that must be in the same split."""
        return np.arange(population.count)

    def get_training_mask(self, row_folds: np.ndarray, fold: int) -> np.ndarray:
        """Return a boolean mask of the rows that the fold model that holds out `fold` trains on."""
        return row_folds != fold

    def get_permutation(self, count: int) -> np.ndarray:
        """Return this splitter's seeded permutation of `range(count)`."""
        return generate_permutation(count, self.seed, "held out").numpy()


def _count_held_out_rows(row_count: int, fraction: float) -> int:
    return min(max(1, round(fraction * row_count)), row_count - 1)


class RandomSplitter(Splitter):
    """Holds out rows uniformly at random."""

    def select_held_out_rows(self, population: Population, fraction: float) -> np.ndarray:
        return self.get_permutation(population.count)[: _count_held_out_rows(population.count, fraction)]

    def assign_folds(self, population: Population, fold_count: int) -> np.ndarray:
        return self.get_permutation(population.count).argsort() % fold_count


class _StratifiedGroupSplitter(Splitter):
    """Keeps groups intact, and splits each class proportionally. A group belongs to the rarest class in it."""

    def select_held_out_rows(self, population: Population, fraction: float) -> np.ndarray:
        row_groups, group_sizes, strata = self._build_strata(population)
        held_out_groups = [np.arange(0)]
        remaining_quota = 0.0
        # Rare classes are processed first, so that the rounding error is carried over to frequent classes.
        for groups in reversed(strata):
            remaining_quota += fraction * group_sizes[groups].sum()
            if len(groups) > 1:  # A class's only group is needed for training.
                group_count = abs(group_sizes[groups].cumsum()[:-1] - remaining_quota).argmin() + 1
                held_out_groups.append(groups[:group_count])
                remaining_quota = max(remaining_quota - group_sizes[groups[:group_count]].sum(), -1.0)
        is_held_out = np.zeros(len(group_sizes), bool)
        is_held_out[np.concatenate(held_out_groups)] = True
        return is_held_out[row_groups]

    def assign_folds(self, population: Population, fold_count: int) -> np.ndarray:
        row_groups, _, strata = self._build_strata(population)
        return (np.concatenate(strata).argsort() % fold_count)[row_groups]

    def _build_strata(self, population: Population) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return each row's group, the group sizes, and each class's shuffled groups (most frequent class first)."""
        row_groups, group_sizes = factorize_values(self.get_group_keys(population))
        group_strata = np.zeros(len(group_sizes), np.int64)
        class_indices = population.get_class_indices()
        if class_indices is not None:
            frequency_ranks = np.argsort(-np.bincount(class_indices), kind="stable").argsort()
            np.maximum.at(group_strata, row_groups, frequency_ranks[class_indices])
        shuffled_groups = self.get_permutation(len(group_sizes))
        stratum_sizes = factorize_values(group_strata)[1]
        if stratum_sizes.max() == 1:  # No class has two groups, so stratification is impossible.
            return row_groups, group_sizes, [shuffled_groups]
        group_strata = group_strata.astype(np.min_scalar_type(group_strata.max()))  # A narrow type is radix-sorted.
        sorted_groups = shuffled_groups[np.argsort(group_strata[shuffled_groups], kind="stable")]
        return row_groups, group_sizes, np.split(sorted_groups, stratum_sizes.cumsum()[:-1])


class StratifiedSplitter(_StratifiedGroupSplitter):
    """Splits each class proportionally. A class with at least two samples appears in both splits."""

    def get_group_keys(self, population: Population) -> np.ndarray:
        if population.get_class_indices() is None:
            raise InputError(
                f"data.split=stratified requires one class label for each of the {population.count:,} samples of "
                "data.train. Use data.split=random."
            )
        return np.arange(population.count)


@dataclass(frozen=True)
class GroupSplitter(_StratifiedGroupSplitter):
    """Keeps rows with the same value in `column` in one split."""

    column: str

    def get_group_keys(self, population: Population) -> np.ndarray:
        if population.groups is None:
            raise InputError(f"data.split.group='{self.column}' requires a table as data.train.")
        return population.groups(self.column)


class DuplicateSplitter(_StratifiedGroupSplitter):
    """Keeps samples with the same input in one split."""

    def get_group_keys(self, population: Population) -> np.ndarray:
        if population.duplicate_keys is None:
            raise InputError("data.split=copies requires a table, arrays or an image directory as data.train.")
        return population.duplicate_keys()


class NearDuplicateSplitter(_StratifiedGroupSplitter):
    """Keeps samples with the same input, and edited copies of them, in one split."""

    def get_group_keys(self, population: Population) -> np.ndarray:
        if population.near_duplicate_keys is None:
            raise InputError("data.split=near_duplicates requires a table or an image directory as data.train.")
        return population.near_duplicate_keys()


@dataclass(frozen=True)
class TimeSplitter(Splitter):
    """Holds out the latest rows. Rows with equal times stay together, and rows without a time are the earliest."""

    columns: list[str]

    def select_held_out_rows(self, population: Population, fraction: float) -> np.ndarray:
        times = self._read_times(population)
        cutoff = np.sort(times)[-_count_held_out_rows(population.count, fraction)]
        return times >= cutoff if cutoff > times.min() else times > cutoff

    def assign_folds(self, population: Population, fold_count: int) -> np.ndarray:
        """Divide the rows into `fold_count + 1` periods. The first gets `NO_FOLD`, because no data precedes it."""
        _, time_indices, row_counts = np.unique(self._read_times(population), return_inverse=True, return_counts=True)
        midpoint_quantiles = (row_counts.cumsum() - row_counts / 2) / population.count
        return (midpoint_quantiles * (fold_count + 1)).astype(np.int64)[time_indices] - 1

    def get_training_mask(self, row_folds: np.ndarray, fold: int) -> np.ndarray:
        return row_folds < fold

    def _read_times(self, population: Population) -> np.ndarray:
        if population.times is None:
            raise InputError(f"data.split.time={self.columns} requires a table as data.train.")
        times = population.times(self.columns)
        missing_count = int(np.isnan(times).sum())
        if missing_count > MAX_UNDATED_FRACTION * len(times):
            raise InputError(
                f"data.split.time: {missing_count:,} rows have no '{self.columns[0]}', which is more than "
                f"{MAX_UNDATED_FRACTION:.0%} of {len(times):,}. Add the missing values, or change data.split."
            )
        return np.nan_to_num(times, nan=-np.inf)
