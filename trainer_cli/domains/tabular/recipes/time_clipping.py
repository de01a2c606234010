"""Deciding whether the model may learn the target's level at the very end of a table that is split by time.

For all later rows, the model repeats the level that it has learned for the latest time. That suits a trend. If the
level fluctuates, as the weather does, the mean of a longer period is a better forecast.
"""

import warnings

import numpy as np

from trainer_cli.config.schema import TimeSplit
from trainer_cli.data.time_split_summary import TimeSeries, find_time_series
from trainer_cli.domains.tabular.recipes.table_analysis import TableAnalysis
from trainer_cli.tasks.metrics.level_shifts import compute_period_means

_PERIOD_COUNT = 50
_HORIZON = 10  # In periods, as are the windows.
_WINDOWS = (5, 10, 20)
_MAX_ERROR_RATIO = 0.85  # The forecast error of a window's mean, relative to that of the last period's mean.
_MIN_FLUCTUATION_TO_NOISE = 2  # A ratio of variances.
_MAX_LATEST_DEVIATION = 2  # In multiples of the earlier deviations' 90th percentile.
_MIN_SEASONAL_DAYS = 540


def choose_time_clipping(analysis: TableAnalysis) -> dict[str, float]:
    """Return the tabular model's `clip_quantiles`. It is empty unless one numeric target has short-lived levels."""
    table = analysis.labelled_table
    method = analysis.split.method
    if not (isinstance(method, TimeSplit) and isinstance(method.time, str)):
        return {}
    column_type = analysis.column_types.get(method.time)
    if column_type not in ("date", "number") or analysis.target_type != "numbers" or len(analysis.target_names) > 1:
        return {}
    series = find_time_series(table.get_population(), [method.time], table.column_types)
    values = table.split_detector.target_values.values
    if column_type == "date":
        values = _subtract_monthly_means(values, series, table.columns[method.time].read_dates()[table.rows])
    window = _select_window(*compute_period_means(series, values, len(values), _PERIOD_COUNT))
    return {method.time: round(1 - window / _PERIOD_COUNT, 2)} if window else {}


def _subtract_monthly_means(values: np.ndarray, series: TimeSeries, days: np.ndarray) -> np.ndarray:
    """Remove each series' seasonality, which the model learns from the month, if the months repeat."""
    if np.nanmax(days) - np.nanmin(days) < _MIN_SEASONAL_DAYS:
        return values
    months = np.nan_to_num(days).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12
    group_indices = np.unique(series.keys, return_inverse=True)[1] * 12 + months
    return values - np.bincount(group_indices, values)[group_indices] / np.bincount(group_indices)[group_indices]


def _select_window(means: np.ndarray, variances: np.ndarray) -> int | None:
    """Return the window size, in periods, with the lowest forecast error, or None to keep the last level.

    The arguments are the result of `compute_period_means`.
    """
    means = means[:, _PERIOD_COUNT - 1 :: -1]
    origins = [origin for origin in range(max(_WINDOWS), _PERIOD_COUNT) if not np.isnan(means[:, origin - 1]).all()]
    if not origins:
        return None

    def compute_deviations(window: int, origin: int, horizon: int) -> np.ndarray:
        levels = np.nanmean(means[:, origin - window : origin], 1, keepdims=True)
        return np.abs(means[:, origin : origin + horizon] - levels)

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # The mean of no period is NaN.
        errors = {
            window: np.hstack([compute_deviations(window, origin, _HORIZON) for origin in origins])
            for window in (1, *_WINDOWS)
        }
        window = min(_WINDOWS, key=lambda window: np.nanmean(errors[window]))
        is_better = np.nanmean(errors[window]) < _MAX_ERROR_RATIO * np.nanmean(errors[1])
        # Sampling noise alone also lowers a window's error, but the model does not learn that noise.
        is_fluctuating = np.nanmean(errors[window] ** 2) > _MIN_FLUCTUATION_TO_NOISE * np.nanmean(variances)
        # A level shift in the last periods barely affects the mean errors, so it is detected separately.
        deviations = [np.nanmean(compute_deviations(window, origin, 1)) for origin in origins]
        has_level_shift = deviations[-1] > _MAX_LATEST_DEVIATION * np.nanquantile(deviations[:-1], 0.9)
    return window if is_better and is_fluctuating and not has_level_shift else None
