"""The training distribution of a table's columns, as counts in bins. It contains no value of an individual row."""

import itertools
import math
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict

MIN_BIN_ROWS = 10  # A value is stored only if this many rows have it, and an edge has this many rows on each side.
MISSING_BIN = -1
UNSEEN_BIN = -2  # The bin of categories that the model's encoder does not have.
RARE_BIN = -3  # The bin of the encoder's categories that are not in `Histogram.categories`.
_EDGE_QUANTILES = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.98)
_MIN_POINT_MASS_FRACTION = 0.2
_RELATIVE_TOLERANCE = 1e-6  # A value that was stored as float32 stays in its bin.
_MIN_DESIGN_EFFECT_FRACTION = 0.05  # The design effect of a smaller bin cannot be estimated reliably.


class Histogram(BaseModel):
    """One column's counts over the training rows. The field names are stored keys.

    Attributes:
        value_type: A `date` is in days since 1970, and a `length` is a text's number of characters.
        edges: For all types but `category`, the boundaries between the bins. A bin includes its lower edge.
        categories: For the type `category`, the value of each leading bin, most frequent first.
        counts: The number of rows in each bin. The constants `*_BIN` index the last ones.
        design_effect: The factor by which rows that are related in groups increase the variance of a count.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    value_type: Literal["number", "date", "length", "category"]
    edges: list[float] = []
    categories: list[str] = []
    counts: list[int] = []
    design_effect: float = 1.0

    @property
    def bin_count(self) -> int:
        return len(self.categories) + 3 if self.value_type == "category" else len(self.edges) + 2

    def find_numeric_bins(self, values: np.ndarray) -> np.ndarray:
        """Return the bin index of each of `values`, in which NaN is a missing value."""
        return np.where(np.isnan(values), MISSING_BIN, np.searchsorted(self.edges, values, side="right"))

    def count_bins(self, bin_indices: np.ndarray) -> np.ndarray:
        """Return the number of `bin_indices` in each bin. A negative index counts from the end."""
        return np.bincount(bin_indices % self.bin_count, minlength=self.bin_count)

    def fit_counts(self, bin_indices: np.ndarray, group_indices: np.ndarray | None) -> "Histogram":
        """Return a copy with the training rows' counts. `group_indices` is each row's zero-based group, or None."""
        design_effect = 1.0
        if group_indices is not None:
            group_bin_indices = group_indices * self.bin_count + bin_indices % self.bin_count
            group_counts = np.bincount(group_bin_indices, minlength=(group_indices.max() + 1) * self.bin_count)
            design_effect = _estimate_design_effect(group_counts.reshape(-1, self.bin_count))
        return self.model_copy(update={"counts": self.count_bins(bin_indices).tolist(), "design_effect": design_effect})


def _estimate_design_effect(group_counts: np.ndarray) -> float:
    """Return the maximum ratio, over bins and cumulative bins, of a count's variance to that of independent rows."""
    group_sizes = group_counts.sum(1)
    row_count = group_sizes.sum()
    event_counts = np.hstack([group_counts, group_counts.cumsum(1)])
    fractions = event_counts.sum(0) / row_count
    is_reliable = np.minimum(fractions, 1 - fractions) >= _MIN_DESIGN_EFFECT_FRACTION
    if not is_reliable.any():  # This is the upper bound, for rows that are identical within each group.
        return round(float(np.square(group_sizes).sum() / row_count), 3)
    fractions = fractions[is_reliable]
    variances = np.square(event_counts[:, is_reliable] - group_sizes[:, None] * fractions).sum(0)
    return round(max(1.0, float((variances / (row_count * fractions * (1 - fractions))).max())), 3)


def select_edges(values: np.ndarray) -> list[float]:
    """Return bin edges for `values`: round numbers near their deciles, and a pair around each very frequent value."""
    distinct_values, value_counts = np.unique(values[~np.isnan(values)], return_counts=True)
    row_count = value_counts.sum()
    is_point_mass = value_counts >= max(MIN_BIN_ROWS, _MIN_POINT_MASS_FRACTION * row_count)
    edges = set()
    for value in distinct_values[is_point_mass].tolist():
        margin = max(abs(value) * _RELATIVE_TOLERANCE, 1e-12)
        edges |= {value - margin, value + margin}
    counts_below = value_counts.cumsum()[:-1]  # For the gap after each distinct value.
    if not len(counts_below):
        return sorted(edges)
    previous_count = 0
    for index in np.searchsorted(counts_below[:-1], np.multiply(_EDGE_QUANTILES, row_count)).tolist():
        has_enough_rows = previous_count + MIN_BIN_ROWS <= counts_below[index] <= row_count - MIN_BIN_ROWS
        if has_enough_rows and not (is_point_mass[index] or is_point_mass[index + 1]):
            edges.add(_find_round_number_between(*distinct_values[index : index + 2].tolist()))
            previous_count = counts_below[index]
    return sorted(edges)


def _find_round_number_between(lower_bound: float, upper_bound: float) -> float:
    """Return a number with few significant digits in the middle half between `lower_bound` and `upper_bound`."""
    center = lower_bound / 2 + upper_bound / 2
    half_width = upper_bound / 2 - lower_bound / 2
    for digit_count in itertools.count(-math.floor(math.log10(max(half_width, 1e-300))) - 1):
        if abs(round(center, digit_count) - center) <= half_width / 2:
            break
    return round(center, digit_count)
