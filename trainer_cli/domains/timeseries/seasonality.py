"""Selecting the season lengths of a panel."""

import numpy as np

from trainer_cli.domains.timeseries.frequency import Frequency
from trainer_cli.domains.timeseries.panel import Panel

_MAX_DETECTED_LENGTH = 400
_MAX_SAMPLED_SERIES = 200
_MAX_SAMPLED_STEPS = 4000
_MIN_CYCLES = 3
_MIN_CORRELATION = 0.1
_MIN_Z_SCORE = 4
_MIN_PEAK_FRACTION = 0.75  # A multiple of the season correlates about as much as the season itself.


def select_season_lengths(frequency: Frequency, panel: Panel) -> list[int]:
    """Return the calendar's cycles that the longest series repeats. For an integer time, detect one cycle."""
    if frequency.unit == "integer":
        return _detect_season_length(panel)
    return [length for length in frequency.list_season_lengths() if length + 1 < panel.history_lengths.max()]


def _detect_season_length(panel: Panel) -> list[int]:
    """Return the shortest lag at which the series' differences have a high autocorrelation, if there is one."""
    sums = np.zeros(_MAX_DETECTED_LENGTH + 1)
    counts = np.zeros(_MAX_DETECTED_LENGTH + 1)
    for series in np.unique(np.linspace(0, len(panel.keys) - 1, _MAX_SAMPLED_SERIES).astype(int)):
        start = panel.offsets[series]
        targets = panel.values[start : start + panel.history_lengths[series], 0][-_MAX_SAMPLED_STEPS:]
        differences = np.nan_to_num(np.diff(targets.astype(float)))
        lag_count = min(len(differences) // _MIN_CYCLES + 1, len(sums))
        if lag_count > 2 and differences.std() > 0:
            standardized_differences = (differences - differences.mean()) / differences.std()
            sums[:lag_count] += np.correlate(
                np.pad(standardized_differences, (0, lag_count - 1)), standardized_differences
            )
            counts[:lag_count] += len(differences)
    correlations = sums / counts.clip(min=1)
    is_peak = np.pad((correlations[1:-1] > correlations[:-2]) & (correlations[1:-1] >= correlations[2:]), 1)
    is_peak &= (correlations > _MIN_CORRELATION) & (correlations * np.sqrt(counts) > _MIN_Z_SCORE)
    is_peak &= correlations >= _MIN_PEAK_FRACTION * correlations[is_peak].max(initial=0)
    return np.flatnonzero(is_peak)[:1].tolist()
