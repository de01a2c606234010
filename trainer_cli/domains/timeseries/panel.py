"""Series on a regular grid, stored end to end, so that memory is proportional to their total length."""

import base64
import io
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

SeriesKey = tuple[str, ...]
_ARRAY_FIELDS = ("first_steps", "phases", "lengths", "values", "has_row", "static_values")
_MIN_ROWS_PER_SHARED_VALUE = 2


@dataclass(frozen=True, eq=False)
class Panel:
    """A cell is one step of one series.

    Attributes:
        keys: For each series, the values of the series columns.
        first_steps: The step of each series' first cell.
        phases: Each series' offset from the grid.
        lengths: Each series' number of cells, including those after its last target.
        values: For each cell, the target and then the covariates that are not static, with NaN for a missing value.
        has_row: For each cell, whether the table has a row for it.
        static_values: For each series, the static covariates.
    """

    keys: list[SeriesKey]
    first_steps: np.ndarray
    phases: np.ndarray
    lengths: np.ndarray
    values: np.ndarray
    has_row: np.ndarray
    static_values: np.ndarray

    @classmethod
    def from_base64(cls, keys: list[SeriesKey], text: str) -> Self:
        """Decode the result of `to_base64`."""
        with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as arrays:
            return cls(keys, *(arrays[name] for name in _ARRAY_FIELDS))

    def to_base64(self) -> str:
        """Return all fields but `keys` as a base64-encoded .npz file."""
        file = io.BytesIO()
        np.savez(file, **{name: getattr(self, name) for name in _ARRAY_FIELDS})
        return base64.b64encode(file.getbuffer()).decode()

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index of each series' first cell."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def has_target(self) -> np.ndarray:
        """For each cell, whether its target is present."""
        return ~np.isnan(self.values[:, 0])

    @cached_property
    def history_lengths(self) -> np.ndarray:
        """Each series' number of cells up to its last target. Its forecast starts at the next one."""
        series, positions = self.locate_cells(np.flatnonzero(self.has_target))
        lengths = np.zeros(len(self.keys), np.int64)
        np.maximum.at(lengths, series, positions + 1)
        return lengths

    @cached_property
    def end_steps(self) -> np.ndarray:
        """The step after each series' last target."""
        return self.first_steps + self.history_lengths

    @cached_property
    def _keys_by_normalized_key(self) -> dict[SeriesKey, SeriesKey]:
        """It is empty if letter case or leading zeros distinguish any two series."""
        keys = {normalize_key(key): key for key in self.keys}
        return keys if len(keys) == len(self.keys) else {}

    def match_keys(self, keys: list[SeriesKey]) -> list[SeriesKey]:
        """Return `keys`, spelled as in this panel where they differ only in letter case or leading zeros."""
        matched_keys = [
            key if key in self._indices_by_key else self._keys_by_normalized_key.get(normalize_key(key), key)
            for key in keys
        ]
        counts = Counter(matched_keys)
        return [match if counts[match] == 1 else key for key, match in zip(keys, matched_keys, strict=True)]

    @cached_property
    def _indices_by_key(self) -> dict[SeriesKey, int]:
        return {key: index for index, key in enumerate(self.keys)}

    def find_series(self, keys: list[SeriesKey]) -> np.ndarray:
        """Return the index of each of `keys`, or -1 if there is no such series."""
        return np.array([self._indices_by_key.get(key, -1) for key in keys], np.int64)

    def locate_cells(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the series of each of the cell indices `cells`, and its position in that series."""
        series = np.searchsorted(self.offsets, cells, side="right") - 1
        return series, cells - self.offsets[series]

    def get_steps(self, cells: np.ndarray) -> np.ndarray:
        """Return the step of each of the cell indices `cells`."""
        series, positions = self.locate_cells(cells)
        return self.first_steps[series] + positions

    def count_gaps(self) -> np.ndarray:
        """Return each series' number of cells that have no row and precede its last target."""
        series, positions = self.locate_cells(np.flatnonzero(~self.has_row))
        return np.bincount(series[positions < self.history_lengths[series]], minlength=len(self.keys))

    def find_shared_values(self, column: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the sorted steps that have a row and the values of `column` at them, if all series agree on those."""
        cells = np.flatnonzero(self.has_row)
        steps, first_rows, step_indices = np.unique(self.get_steps(cells), return_index=True, return_inverse=True)
        values = self.values[cells, column]
        is_shared = np.array_equal(values[first_rows][step_indices], values, equal_nan=True)
        return (
            (steps, values[first_rows]) if is_shared and len(cells) >= _MIN_ROWS_PER_SHARED_VALUE * len(steps) else None
        )

    def slice_series(self, series: np.ndarray, starts: np.ndarray | int, stops: np.ndarray) -> Self:
        """Return the given `series`, each from the position in `starts` up to the one in `stops`."""
        cells = concatenate_ranges(self.offsets[series] + starts, stops - starts)
        return type(self)(
            [self.keys[index] for index in series.tolist()],
            self.first_steps[series] + starts,
            self.phases[series],
            stops - starts,
            self.values[cells],
            self.has_row[cells],
            self.static_values[series],
        )

    def select_series(self, series: np.ndarray) -> Self:
        """Return the series at the indices `series`."""
        return self.slice_series(series, 0, self.lengths[series])

    def append_series(self, other_panel: Self) -> Self:
        """Return these series followed by those of `other_panel`."""
        arrays = (np.concatenate([getattr(self, name), getattr(other_panel, name)]) for name in _ARRAY_FIELDS)
        return type(self)(self.keys + other_panel.keys, *arrays)

    def extend_series(self, leading_counts: np.ndarray | int, trailing_counts: np.ndarray | int) -> Self:
        """Return a copy with `leading_counts` empty cells before each series, and `trailing_counts` after it."""
        lengths = self.lengths + leading_counts + trailing_counts
        cells = concatenate_ranges(lengths.cumsum() - lengths + leading_counts, self.lengths)
        values = np.full((lengths.sum(), self.values.shape[1]), np.nan, np.float32)
        values[cells] = self.values
        has_row = np.zeros(len(values), bool)
        has_row[cells] = self.has_row
        return replace(
            self, first_steps=self.first_steps - leading_counts, lengths=lengths, values=values, has_row=has_row
        )

    def prepend_history(self, previous_panel: Self, max_gap: int) -> Self:
        """Return these series, each preceded by the cells that `previous_panel` has for it before its first target.

        A series with no target continues all of the previous history. One whose first target is more than `max_gap`
        steps after that history is unchanged.
        """
        matches = previous_panel.find_series(self.keys)
        target_series, target_positions = self.locate_cells(np.flatnonzero(self.has_target))
        first_targets = self.lengths.copy()
        np.minimum.at(first_targets, target_series, target_positions)
        previous_starts = previous_panel.first_steps[matches]
        previous_ends = previous_starts + previous_panel.history_lengths[matches]
        cutoffs = np.where(self.history_lengths > 0, self.first_steps + first_targets, previous_ends)
        is_continued = (matches >= 0) & (cutoffs > previous_starts) & (cutoffs <= previous_ends + max_gap)
        is_continued &= self.first_steps <= previous_ends + max_gap
        leading_counts = np.where(is_continued, self.first_steps - previous_starts, 0).clip(min=0)
        trailing_counts = np.where(is_continued, cutoffs - self.first_steps - self.lengths, 0).clip(min=0)
        merged_panel = self.extend_series(leading_counts, trailing_counts)
        copied_counts = np.where(is_continued, np.minimum(cutoffs, previous_ends) - previous_starts, 0)
        sources = concatenate_ranges(previous_panel.offsets[matches], copied_counts)
        destinations = concatenate_ranges(
            merged_panel.offsets + previous_starts - merged_panel.first_steps, copied_counts
        )
        merged_panel.values[destinations] = previous_panel.values[sources]
        merged_panel.has_row[destinations] = previous_panel.has_row[sources]
        is_inherited = np.isnan(self.static_values) & (matches >= 0)[:, None]
        static_values = np.where(is_inherited, previous_panel.static_values[matches], self.static_values)
        return replace(merged_panel, static_values=static_values)

    def fill_gaps_with_zeros(self) -> Self:
        """Return a copy in which each cell without a row, up to the latest target of any series, has the target 0.

        Such a cell repeats the previous row's covariates, since missing ones would reveal its target. A covariate
        that all series share, such as a holiday, is instead copied from the latest row of any series.
        """
        has_history = self.history_lengths > 0
        if not has_history.any():
            return self
        end_step = self.end_steps[has_history].max()
        filled_panel = self.extend_series(0, ((end_step - self.first_steps - self.lengths) * has_history).clip(min=0))
        cells = np.arange(len(filled_panel.values))
        previous_rows = np.maximum.accumulate(np.where(filled_panel.has_row, cells, 0))
        series, positions = filled_panel.locate_cells(cells)
        is_gap = ~filled_panel.has_row & (filled_panel.first_steps[series] + positions < end_step) & has_history[series]
        filled_panel.values[is_gap] = filled_panel.values[previous_rows[is_gap]]
        filled_panel.values[is_gap, 0] = 0
        gap_steps = filled_panel.get_steps(cells[is_gap])
        for column in range(1, self.values.shape[1]):
            if shared_values := self.find_shared_values(column):
                steps, values = shared_values
                filled_panel.values[is_gap, column] = values[np.searchsorted(steps, gap_steps, side="right") - 1]
        return replace(filled_panel, has_row=filled_panel.has_row | is_gap)

    def compute_error_scales(self, stops: np.ndarray, season_length: int) -> np.ndarray:
        """Return the denominator of each series' MASE: the seasonal naive forecast's error before `stops`.

        It is the naive forecast's for a series that is shorter than a season, and 0 for one with a single value.
        """
        targets = self.values[:, 0]
        series, positions = self.locate_cells(np.arange(len(targets)))
        is_before_stop = positions < stops[series]
        scales = np.zeros(len(self.keys))
        for lag in sorted({1, season_length}):
            errors = np.abs(targets[lag:] - targets[:-lag])
            is_used = (is_before_stop & (positions >= lag))[lag:] & ~np.isnan(errors)
            counts = np.bincount(series[lag:][is_used], minlength=len(scales))
            sums = np.bincount(series[lag:][is_used], errors[is_used], len(scales))
            scales = np.where(sums > 0, sums / counts.clip(min=1), scales)
        return scales.astype(np.float32)


def normalize_key(key: SeriesKey) -> SeriesKey:
    """Return `key` in lower case and without the leading zeros of integers, which a spreadsheet removes."""
    return tuple(value.lstrip("0") if value.isdecimal() else value.casefold() for value in key)


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for each pair of `starts` and `counts`."""
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
