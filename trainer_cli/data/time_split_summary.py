"""The summary of a time split's held-out rows, and the last-value baseline forecast for each series."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from trainer_cli.data.splits import Population

_SAMPLE_ROW_COUNT = 20_000
_MAX_CANDIDATE_COLUMNS = 8
_MIN_UNIQUE_FRACTION = 0.95  # The minimum fraction of (series, time) pairs that are distinct.
_MIN_MEAN_SERIES_LENGTH = 3


@dataclass(frozen=True)
class TimeSeries:
    """Each row's time and series. `columns` identify the series, and are empty if the table is one series."""

    times: np.ndarray
    keys: np.ndarray
    columns: list[str]

    def compute_last_values(self, targets: np.ndarray, training_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return, for each of `rows`, the mean of the 2-D `targets` at its series' latest time in `training_rows`.

        A series without training rows gets the mean of the others' values.
        """
        distinct_keys, row_series = np.unique(self.keys, return_inverse=True)
        latest_times = np.full(len(distinct_keys), -np.inf)
        np.maximum.at(latest_times, row_series[training_rows], self.times[training_rows])
        latest_rows = training_rows[self.times[training_rows] == latest_times[row_series[training_rows]]]
        sums = np.zeros((len(distinct_keys), targets.shape[1]))
        np.add.at(sums, row_series[latest_rows], targets[latest_rows])
        counts = np.bincount(row_series[latest_rows], minlength=len(distinct_keys))
        last_values = sums / np.maximum(counts, 1)[:, None]
        last_values[counts == 0] = last_values[counts > 0].mean(0)
        return last_values[row_series[rows]]


@dataclass(frozen=True)
class LastValueForecast:
    """The last-value predictions for the validation rows, with their targets and sample weights."""

    name: str
    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class TimeSplitSummary:
    """Describes validation rows that a time split has held out. `forecast` is set if the targets are numbers."""

    untrained_row_count: int  # The newest rows, on which no weights train.
    forecast: LastValueForecast | None = None
    # If one period of numeric targets is held out: the series of all rows, and their targets as a 2-D array.
    history: tuple[TimeSeries, np.ndarray] | None = None


def find_time_series(population: Population, time_columns: list[str], column_types: dict[str, str]) -> TimeSeries:
    """Return the series keyed by the fewest columns (at most two) that make nearly all timestamps unique."""
    assert population.times is not None
    assert population.hash_columns is not None
    times = np.nan_to_num(population.times(time_columns), nan=-np.inf)
    sample_indices = np.argsort(times, kind="stable")[-_SAMPLE_ROW_COUNT:]
    time_ranks = np.unique(times[sample_indices], return_inverse=True)[1].astype(np.uint64)
    single_series = TimeSeries(times, np.zeros(len(times), np.uint64), [])
    min_unique_count = _MIN_UNIQUE_FRACTION * len(sample_indices)
    if time_ranks.max() + 1 >= min_unique_count:
        return single_series
    candidates = {
        name: "number" if column_type == "number" else "category"
        for name, column_type in column_types.items()
        if column_type in ("number", "category", "id") and name not in time_columns
    }
    max_series_count = len(sample_indices) / _MIN_MEAN_SERIES_LENGTH
    value_counts = {
        name: len(np.unique(population.hash_columns({name: candidates[name]})[sample_indices])) for name in candidates
    }
    names = sorted(
        (name for name in candidates if 1 < value_counts[name] <= max_series_count), key=value_counts.__getitem__
    )
    for columns in [*combinations(names, 1), *combinations(names[:_MAX_CANDIDATE_COLUMNS], 2)]:
        keys = population.hash_columns({name: candidates[name] for name in columns})
        sample_keys = keys[sample_indices]
        repeat_count = _count_repeats(sample_keys + time_ranks)
        if len(sample_keys) - repeat_count < min_unique_count or len(np.unique(sample_keys)) > max_series_count:
            continue
        # Any feature with many values makes sparse times nearly unique, as it also does in a random order.
        shuffled_repeat_count = _count_repeats(np.random.default_rng(0).permutation(sample_keys) + time_ranks)
        if 2 * repeat_count <= shuffled_repeat_count or any(column_types[name] == "id" for name in columns):
            return TimeSeries(times, keys, list(columns))
    return single_series


def _count_repeats(values: np.ndarray) -> int:
    return len(values) - len(np.unique(values))
