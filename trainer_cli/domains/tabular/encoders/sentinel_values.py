"""Detection of sentinel values such as 9.97e36 or -9999, which programs write in place of a missing measurement."""

import numpy as np

_MIN_ROWS = 30
_SAMPLE_ROWS = 100_000
_DEFAULT_MARGIN = 1000.0  # In multiples of the largest training distance from the median.
_VALID_DAY_RANGE = (-354_285.0, 376_200.0)  # The years 1000 to 3000, in days since 1970.
_MIN_SENTINEL_GAP_YEARS = 10
_MAX_DISTINCT_SENTINELS = 3
_MAX_OUTLIER_FRACTION = 0.01
_INTEGER_LIMITS = [2.0**exponent - offset for exponent in (15, 16, 31, 32, 63) for offset in (0, 1)]
_MIN_FILL_VALUE = 1e20
_SURVEY_CODES = [sign * (10**exponent - offset) for sign in (-1, 1) for exponent in (2, 3, 4) for offset in (1, 2, 3)]
_SURVEY_CODES += [-9, -8, -7, *(sign * code for sign in (-1, 1) for code in (77, 88, 777, 888))]
_MIN_SURVEY_CODE_COUNT = 3
_FEATURE_CODES = [*_SURVEY_CODES, *(sign * (10**exponent - 1) for sign in (-1, 1) for exponent in range(5, 10))]
_FEATURE_CODES += [-99.9, -99.99, -999.9, -999.25, 999.9, 9999.9]
_MIN_FEATURE_LEVELS = 4


def compute_plausible_range(values: np.ndarray, gap_ratio: float = 50.0) -> tuple[float, float] | None:
    """Return the bounds outside which a value is treated as missing, or None if `values` are constant or all NaN.

    Values are excluded if they are `gap_ratio` times farther from the median than all closer values, and are either
    rare or have few distinct values. A long tail has no such gap, so it stays inside the bounds.
    """
    values = values[~np.isnan(values)]
    if not len(values):
        return None
    stride = max(1, len(values) // _SAMPLE_ROWS)
    median = float(np.median(values[::stride]))
    distances = np.abs(values - median)
    max_distance = distances.max()
    if not max_distance:
        return None
    sample = np.sort(distances[::stride])
    sample = sample[sample > 0]
    median_distance = sample[(len(sample) - 1) // 2] if len(sample) else max_distance
    if max_distance > gap_ratio * median_distance and len(values) >= _MIN_ROWS:
        tail_distances, counts = np.unique(distances[distances >= median_distance], return_counts=True)
        for gap_index in np.flatnonzero(tail_distances[1:] > gap_ratio * tail_distances[:-1]) + 1:
            is_rare = counts[gap_index:].sum() <= _MAX_OUTLIER_FRACTION * len(values)
            # In a column with few levels, such as doses of 0, 1 and 2, several distant values are extra levels.
            max_distinct_count = _MAX_DISTINCT_SENTINELS if gap_index >= 5 else 1
            if is_rare or len(tail_distances) - gap_index <= max_distinct_count:
                radius = gap_ratio * tail_distances[gap_index - 1]
                return median - radius, median + radius
    return median - _DEFAULT_MARGIN * max_distance, median + _DEFAULT_MARGIN * max_distance


def compute_plausible_day_range(days: np.ndarray) -> tuple[float, float]:
    """Return the plausible range of `days`. Future dates are valid, so sentinels only raise the lower bound."""
    valid_days = days[~is_out_of_bounds(days, _VALID_DAY_RANGE)]
    bounds = compute_plausible_range(valid_days)
    if bounds and (valid_days < bounds[0]).any() and bounds[0] - valid_days.min() > _MIN_SENTINEL_GAP_YEARS * 365:
        return bounds[0], _VALID_DAY_RANGE[1]
    return _VALID_DAY_RANGE


def is_all_nines(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values whose magnitude is 999, 9999 and so on."""
    return np.isin(np.abs(values), 10.0 ** np.arange(3, 12) - 1)


def find_survey_codes(values: np.ndarray) -> list[float]:
    """Return the codes for "no answer", such as -99 or 98, that recur in `values` and are outliers."""
    is_code = np.isin(values, _SURVEY_CODES)
    other_values = values[~is_code & ~np.isnan(values)]
    if not len(other_values) or not np.ptp(other_values):
        return []
    codes = values[is_code]
    is_outlier = (codes > other_values.max() + 2 * np.ptp(other_values)) | ((codes < 0) & (other_values.min() >= 0))
    return np.unique(codes[is_outlier]).tolist() if is_outlier.sum() >= _MIN_SURVEY_CODE_COUNT else []


def find_feature_codes(values: np.ndarray) -> list[float]:
    """Return the codes for a missing value, such as -99 or 9999, that recur in a feature apart from its other values.

    A code is separated from them by more than their range, or is the only kind of negative value.
    """
    if len(values) < _MIN_ROWS or {np.fmin.reduce(values), np.fmax.reduce(values)}.isdisjoint(_FEATURE_CODES):
        return []  # If a code is outside the range of the other values, the minimum or the maximum is a code.
    is_code = np.isin(values, _FEATURE_CODES)
    if is_code.sum() < _MIN_SURVEY_CODE_COUNT:
        return []
    levels = np.unique(values[~is_code & ~np.isnan(values)])
    if len(levels) < _MIN_FEATURE_LEVELS:
        return []
    if np.mean(levels % 10 == 9) > 0.5:  # Among prices such as 9, 19 and 49, 99 is another price.
        is_code &= values < 0
    codes, counts = np.unique(values[is_code], return_counts=True)
    margin = levels[-1] - levels[0]
    is_outside_range = (
        (codes > levels[-1] + margin) | (codes < levels[0] - margin) | ((codes <= -77) & (levels[0] >= 0))
    )
    is_outside_range |= (codes < 0) & (levels[0] >= 0) & (counts >= _MIN_SURVEY_CODE_COUNT)
    return codes[is_outside_range].tolist() if counts[is_outside_range].max(initial=0) >= _MIN_SURVEY_CODE_COUNT else []


def exclude_feature_codes(values: np.ndarray, bounds: tuple[float, float]) -> tuple[float, float]:
    """Return `bounds`, narrowed to exclude the result of `find_feature_codes`."""
    codes = find_feature_codes(values)
    if not codes:
        return bounds
    lowest_value = np.nanmin(values[~np.isin(values, codes)])
    lower_bounds = [code + 0.5 for code in codes if code < lowest_value]
    upper_bounds = [code - 0.5 for code in codes if code > lowest_value]
    return max([bounds[0], *lower_bounds]), min([bounds[1], *upper_bounds])


def is_conventional_sentinel(values: np.ndarray) -> np.ndarray:
    """Return a mask of the values that programs write for a missing one, such as -999.25, 32767 or 9.97e36."""
    magnitudes = np.abs(values)
    return is_all_nines(np.floor(magnitudes)) | np.isin(magnitudes, _INTEGER_LIMITS) | (magnitudes >= _MIN_FILL_VALUE)


def is_out_of_bounds(values: np.ndarray, bounds: tuple[float, float] | None) -> np.ndarray:
    """Return a mask of the values outside `bounds`. It is false for NaN, and everywhere if `bounds` is None."""
    if not bounds:
        return np.zeros(len(values), bool)
    return (values < bounds[0]) | (values > bounds[1])
