"""Statistical forecasts of a batch of histories, as tensor operations that have no parameters.

A history has the shape (samples, steps), with NaN for a missing value, and ends at the forecast's origin.
"""

from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer_cli.domains.timeseries.encoder import QUANTILE_LEVELS, SeriesEncoder

MEDIAN_INDEX = QUANTILE_LEVELS.index(0.5)
NORMAL_QUANTILES = tuple(map(NormalDist().inv_cdf, QUANTILE_LEVELS))
SMOOTHING_RATE_COUNT = 7

_MIN_MAGNITUDE = 1e-20
_MAX_SMOOTHED_STEPS = 192
_MAX_SCORED_STEPS = 36  # The latest steps, on whose errors the smoothing rates are weighted.
_CYCLE_DECAY = 0.78  # The weight of a seasonal cycle, relative to the next one.
_TREND_FRACTION = 0.55  # The Theta method extrapolates about half of the linear trend.
_TREND_PENALTY = 50  # It shrinks the slope of a very short history.
_NEGATIVE_SHIFT = 10  # After this shift, multiplicative seasonality is nearly additive.
_DEVIATION_PER_ABSOLUTE_ERROR = 1.25


class Decomposition(NamedTuple):
    """The Theta method's state. All values but `magnitude` are divided by it, and each tensor has two axes.

    Attributes:
        magnitude: The history's mean absolute value.
        values: The history, with 0 for a missing value.
        mask: 1 where the history has a value.
        level: The deseasonalized level at the origin.
        candidate_levels: That level for each smoothing rate.
        seasonal_path: The level times the seasonal indices, over the history.
        forecast: The point forecast.
        step_error: The mean absolute error of one-step forecasts.
        smoothing_rate: The weighted mean of the smoothing rates.
        deviations: The standard deviation of the forecast's error at each step.
    """

    magnitude: Tensor
    values: Tensor
    mask: Tensor
    level: Tensor
    candidate_levels: Tensor
    seasonal_path: Tensor
    forecast: Tensor
    step_error: Tensor
    smoothing_rate: Tensor
    deviations: Tensor


def decompose_history(history: Tensor, encoder: SeriesEncoder) -> Decomposition:
    """Apply the Theta method: seasonal indices, a damped linear trend, and exponential smoothing of the rest."""
    if torch.is_autocast_enabled(history.device.type):  # A level in 16 bits has only three significant digits.
        with torch.autocast(history.device.type, enabled=False):
            return decompose_history(history, encoder)
    horizon = encoder.horizon
    length = history.shape[1]
    is_present = ~history.isnan()
    mask = is_present.to(history.dtype)
    values = torch.where(is_present, history, 0)
    present_count = mask.sum(1, keepdim=True)
    min_magnitude = 1 / length if encoder.is_count else _MIN_MAGNITUDE
    magnitude = (values.abs().sum(1, keepdim=True) / present_count.clamp_min(1)).clamp_min(min_magnitude)
    values = values / magnitude
    minimum = values.amin(1, keepdim=True)
    shift = torch.where(minimum < 0, _NEGATIVE_SHIFT - minimum, 0)
    shifted_values = (values + shift) * mask
    indices = history.new_ones(history.shape[0], length + horizon)
    for season_length in encoder.season_lengths:
        indices = indices * _estimate_seasonal_indices(shifted_values, mask, indices, season_length)
    weights = indices[:, :length] * mask
    times = torch.arange(1 - length, horizon + 1, device=history.device, dtype=history.dtype)
    slope = _TREND_FRACTION * _estimate_slope(shifted_values, weights, times[:length])
    detrended = shifted_values - slope * times[:length] * weights
    recent_steps = slice(-_MAX_SMOOTHED_STEPS, None)
    levels, errors, probabilities, smoothing_rates = _smooth_levels(
        detrended[:, recent_steps], weights[:, recent_steps], mask[:, recent_steps], max(1, horizon // 3)
    )
    level = (probabilities * levels).sum(1, keepdim=True)
    # A very short history has too few errors, so it gets the typical variation, and for counts at least Poisson's.
    prior_error = (encoder.is_count * magnitude.clamp_min(1).rsqrt()).clamp_min(encoder.variation)
    step_error = (probabilities * errors).sum(1, keepdim=True) + prior_error / present_count.clamp_min(1).square()
    smoothing_rate = (probabilities * smoothing_rates).sum(1, keepdim=True)
    growth = (1 + smoothing_rate.square() * (times[length:] - 1)).sqrt()
    return Decomposition(
        magnitude=magnitude,
        values=values,
        mask=mask,
        level=level - shift,
        candidate_levels=levels - shift,
        seasonal_path=level * indices[:, :length] - shift,
        forecast=(level + slope * times[length:]) * indices[:, length:] - shift,
        step_error=step_error,
        smoothing_rate=smoothing_rate,
        deviations=_DEVIATION_PER_ABSOLUTE_ERROR * step_error * growth,
    )


def _compute_moving_average(values: Tensor, length: int) -> Tensor:
    """Return the centered mean of `length` steps, with zeros beyond both ends."""
    sums = functional.pad(values, (length + 1, length)).cumsum(1)
    step_count = values.shape[1]
    right_radius = length // 2
    left_radius = (length - 1) // 2
    starts = (length + right_radius + 1, length + left_radius + 1, length - left_radius, length - right_radius)
    first_end, second_end, first_start, second_start = (sums[:, start : start + step_count] for start in starts)
    return (first_end - first_start + second_end - second_start) / (2 * length)


def _estimate_seasonal_indices(values: Tensor, mask: Tensor, previous_indices: Tensor, season_length: int) -> Tensor:
    """Return factors for `previous_indices` with this period, shrunk toward 1 by their sampling variance."""
    length = values.shape[1]
    cycle_count = length // season_length
    start = length - cycle_count * season_length
    indices = previous_indices[:, :length] * mask
    coverage = _compute_moving_average(mask, season_length)
    trend = _compute_moving_average(values, season_length) / _compute_moving_average(indices, season_length).clamp(1e-3)
    actual, expected, weights = (
        tensor[:, start:].unflatten(1, (cycle_count, season_length))
        for tensor in (values, trend * indices, mask * coverage.square())
    )
    ages = torch.arange(cycle_count - 1, -1, -1, device=values.device, dtype=values.dtype)
    weights = weights * (_CYCLE_DECAY**ages)[:, None]
    expected_sums = (weights * expected).sum(1).clamp_min(0) + 1e-6
    factors = ((weights * actual).sum(1) + 1e-6) / expected_sums
    weight_sums = weights.sum(1)
    squared_weight_sums = weights.square().sum(1)
    degrees_of_freedom = (weight_sums - squared_weight_sums / weight_sums.clamp_min(1e-6)).sum(1, keepdim=True)
    squared_errors = (weights * (actual - expected * factors[:, None]).square()).sum(1).sum(1, keepdim=True)
    leverage = (squared_weight_sums / (expected_sums.square() + 1e-6)).mean(1, keepdim=True)
    sampling_variance = squared_errors / degrees_of_freedom.clamp_min(1e-3) * leverage
    effects = factors / factors.mean(1, keepdim=True) - 1
    reliability = (1 - sampling_variance / (effects.square().mean(1, keepdim=True) + 1e-9)).clamp(0, 1)
    factors = 1 + torch.where(degrees_of_freedom > 0.1, reliability * effects, 0)
    positions = torch.arange(previous_indices.shape[1], device=values.device) + season_length - start
    return factors.index_select(1, positions % season_length)


def _estimate_slope(values: Tensor, weights: Tensor, times: Tensor) -> Tensor:
    """Return the slope of `values / weights` over `times`, by weighted least squares."""
    centered_times = times - (weights * times).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp_min(1e-6)
    return (values * centered_times).sum(1, keepdim=True) / (
        (weights * centered_times.square()).sum(1, True) + _TREND_PENALTY
    )


def _smooth_levels(
    values: Tensor, weights: Tensor, mask: Tensor, lead_time: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Smooth `values / weights` at each rate. Return the last levels, one-step errors, probabilities, and the rates.

    A rate's probability is its likelihood for forecasts of one step and of `lead_time` steps.
    """
    length = values.shape[1]
    scored_count = min(length - 1, _MAX_SCORED_STEPS)
    smoothing_rates = torch.linspace(0.1, 0.98, SMOOTHING_RATE_COUNT, device=values.device, dtype=values.dtype) ** 1.7
    steps = torch.arange(length, device=values.device)
    ages = (steps[-scored_count - 1 :] - steps[:, None])[:, None]
    kernel = (((1 - smoothing_rates)[:, None] ** ages.clamp_min(0)).clamp_min(1e-12) * (ages >= 0)).flatten(1)
    sums, weight_sums = (torch.stack([values, weights]) @ kernel).unflatten(2, (SMOOTHING_RATE_COUNT, -1))
    levels = sums / (weight_sums + 1e-20)

    def compute_errors(step_count: int) -> tuple[Tensor, Tensor]:
        scored_steps = slice(length - scored_count + step_count - 1, None)
        is_scored = mask[:, None, scored_steps] * (weight_sums[:, :, :-step_count] > 0)
        errors = (values[:, None, scored_steps] - levels[:, :, :-step_count] * weights[:, None, scored_steps]).abs()
        counts = is_scored.sum(2)
        return (errors * is_scored).sum(2) / counts.clamp_min(1) + 1e-6, counts

    step_errors, counts = compute_errors(1)
    lead_errors, _ = compute_errors(min(lead_time, max(1, scored_count // 3)))
    probabilities = (-counts / 4 * (step_errors * lead_errors).log()).softmax(1)
    return levels[:, :, -1], step_errors, probabilities, smoothing_rates


def build_normal_quantiles(means: Tensor, deviations: Tensor) -> Tensor:
    """Return the `QUANTILE_LEVELS` of normal distributions, along a new last axis."""
    return torch.stack([means + deviations * quantile for quantile in NORMAL_QUANTILES], -1)


def forecast_seasonal_naive(decomposition: Decomposition, horizon: int, season_length: int) -> Tensor:
    """Return the quantiles of a forecast that repeats the last season, or with a length of 1, the last value.

    A missing value is replaced by the one a season earlier, or if there is none, by the last value.
    """
    values = decomposition.values
    mask = decomposition.mask
    last_values, _ = _select_latest_values(values, mask, 1)
    seasonal_values, is_present = _select_latest_values(values, mask, season_length)
    steps = torch.arange(horizon, device=values.device)
    means = torch.where(is_present, seasonal_values, last_values).index_select(1, steps % season_length)
    pair_mask = mask[:, season_length:] * mask[:, :-season_length]
    errors = ((values[:, season_length:] - values[:, :-season_length]).abs() * pair_mask).sum(1, keepdim=True)
    mean_error = (errors + decomposition.step_error) / (pair_mask.sum(1, keepdim=True) + 1)
    deviations = _DEVIATION_PER_ABSOLUTE_ERROR * mean_error * (steps // season_length + 1).sqrt()
    return build_normal_quantiles(means, deviations) * decomposition.magnitude[:, None]


def _select_latest_values(values: Tensor, mask: Tensor, season_length: int) -> tuple[Tensor, Tensor]:
    """Return the latest value at each position of the season, and whether there is one."""
    cycle_count = values.shape[1] // season_length
    values, mask = (
        tensor[:, -cycle_count * season_length :].unflatten(1, (cycle_count, season_length))
        for tensor in (values, mask)
    )
    is_latest = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (values * is_latest).sum(1), is_latest.sum(1) > 0
