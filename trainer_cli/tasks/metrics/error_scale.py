"""The mean absolute error of a regression model as a function of its prediction, which scales intervals."""

import math

import numpy as np
import torch
from torch import Tensor

Knots = list[tuple[float, float]]  # Pairs of a prediction and its mean absolute error, by increasing prediction.

_MIN_ROWS_PER_BIN = 30
_MAX_BIN_COUNT = 10
_MIN_RELATIVE_SCALE = 0.02  # Of the largest scale. It keeps the scale of a bin without errors positive.
_SIGNIFICANCE_Z_SCORE = 2.326  # A one-sided test at the 1% level.


def fit_error_scale(predictions: Tensor, errors: Tensor) -> Knots:
    """Return the knots of equal-sized bins of `predictions`, or none unless the `errors` differ between the bins."""
    is_finite = predictions.isfinite() & errors.isfinite()
    sorted_predictions, order = predictions[is_finite].sort(stable=True)
    sorted_errors = errors[is_finite][order]
    # The bin size grows with the row count, so that each bin's mean stays much less noisy than a single error.
    bin_count = min(_MAX_BIN_COUNT, round(math.sqrt(len(order) / _MIN_ROWS_PER_BIN)))
    if bin_count < 2 or not _has_unequal_means(sorted_errors.tensor_split(bin_count)):
        return []
    centers = torch.stack([values.mean() for values in sorted_predictions.tensor_split(bin_count)])
    scales = torch.stack([values.mean() for values in sorted_errors.tensor_split(bin_count)])
    scales = scales.clamp(min=_MIN_RELATIVE_SCALE * scales.max().item())
    return list(dict(zip(centers.tolist(), scales.tolist(), strict=True)).items())


def _has_unequal_means(bins: tuple[Tensor, ...]) -> bool:
    """Return whether the means of `bins` differ significantly, by ANOVA with the Wilson-Hilferty approximation."""
    values = torch.cat(bins)
    sum_of_squares = sum(len(bin_values) * (bin_values.mean() - values.mean()).item() ** 2 for bin_values in bins)
    degrees_of_freedom = len(bins) - 1
    variance = 2 / (9 * degrees_of_freedom)
    critical_value = degrees_of_freedom * (1 - variance + _SIGNIFICANCE_Z_SCORE * math.sqrt(variance)) ** 3
    return sum_of_squares > critical_value * values.var().item()


def compute_error_scales(predictions: Tensor, knots_by_target: list[Knots]) -> Tensor:
    """Return the scale of each of `predictions`, which has a column for each target. Without knots it is 1.

    It is linear between knots. Outside them it is extrapolated if it increases, and is constant otherwise.
    """
    scales = torch.ones_like(predictions)
    for column, knots in enumerate(knots_by_target):
        if len(knots) < 2:
            continue
        centers, knot_scales = np.array(knots).T
        values = predictions[:, column].cpu().numpy()
        slopes = np.diff(knot_scales) / np.diff(centers)
        lower_extrapolation = min(slopes[0], 0) * np.minimum(values - centers[0], 0)
        upper_extrapolation = max(slopes[-1], 0) * np.maximum(values - centers[-1], 0)
        scales[:, column] = torch.from_numpy(
            np.interp(values, centers, knot_scales) + lower_extrapolation + upper_extrapolation
        )
    return scales
