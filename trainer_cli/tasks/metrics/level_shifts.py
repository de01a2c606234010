"""Level shifts of a time series between periods, which widen the prediction intervals of a refitted model.

One validation period underestimates the errors if the level is stationary in it, as within one season.
"""

import numpy as np

from trainer_cli.data.time_split_summary import TimeSeries

_VALIDATION_PERIOD_COUNT = 4  # The held-out rows are divided into this many periods, and earlier rows likewise.
_MAX_PERIOD_COUNT = 100
_MAX_SERIES_COUNT = 2000
_NOISE_STANDARD_ERRORS = 2


def compute_unvalidated_shifts(
    series: TimeSeries, values: np.ndarray, held_out_count: int, levels: np.ndarray
) -> np.ndarray:
    """Return, for each quantile in `levels`, the level shift over all of `values` minus that in validation.

    A level shift is the change in a series' mean from one period to any of the next `_VALIDATION_PERIOD_COUNT`,
    minus its sampling noise. The latest `held_out_count` rows are the validation split. The result is non-decreasing.
    """
    means, variances = compute_period_means(series, values, held_out_count, _VALIDATION_PERIOD_COUNT)
    all_shifts = []
    validation_shifts = []
    for horizon in range(1, _VALIDATION_PERIOD_COUNT + 1):
        noise = _NOISE_STANDARD_ERRORS * np.sqrt(variances[:, horizon:] + variances[:, :-horizon])
        shifts = (np.abs(means[:, horizon:] - means[:, :-horizon]) - noise).clip(min=0)
        all_shifts.append(shifts.ravel())
        validation_shifts.append(shifts[:, _VALIDATION_PERIOD_COUNT - horizon])  # From the last training period.
    if np.isnan(validation_shifts).all():
        return np.zeros(len(levels))
    differences = np.nanquantile(np.concatenate(all_shifts), levels) - np.nanquantile(validation_shifts, levels)
    return np.maximum.accumulate(differences.clip(min=0))


def compute_period_means(
    series: TimeSeries, values: np.ndarray, row_count: int, period_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the means of `values` and their variances, with the shape (series, periods), or NaN where there is no row.

    Period 0 is the latest, and `period_count` periods span `row_count` rows.
    """
    later_row_counts = len(values) - np.searchsorted(np.sort(series.times), series.times, side="right")
    period_indices = later_row_counts * period_count // row_count
    series_indices = np.unique(series.keys, return_inverse=True)[1]
    is_used = np.isfinite(values) & (period_indices < _MAX_PERIOD_COUNT) & (series_indices < _MAX_SERIES_COUNT)
    values = values[is_used]
    series_indices = series_indices[is_used]
    period_indices = period_indices[is_used]
    shape = (series_indices.max(initial=0) + 1, period_indices.max(initial=period_count) + 1)
    flat_indices = series_indices * shape[1] + period_indices
    counts = np.bincount(flat_indices, minlength=shape[0] * shape[1])
    divisors = np.where(counts > 0, counts, np.nan)
    means = np.bincount(flat_indices, values, len(counts)) / divisors
    pooled_variance = np.square(values - means[flat_indices]).sum() / max(1, len(values) - np.count_nonzero(counts))
    return means.reshape(shape), (pooled_variance / divisors).reshape(shape)
