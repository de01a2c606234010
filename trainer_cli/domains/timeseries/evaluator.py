"""Backtest metrics, and the combination weights and interval calibration that are fitted on the backtests.

A row's outputs have the shape (candidates, horizon, levels). Its targets are the horizon's values, with NaN for a
missing one, followed by the denominator of its MASE.
"""

import itertools
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from trainer_cli.domains.timeseries.encoder import QUANTILE_LEVELS, SeriesEncoder
from trainer_cli.domains.timeseries.statistical import MEDIAN_INDEX, NORMAL_QUANTILES
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator, SplitMetrics
from trainer_cli.tasks.metrics.postprocessing import PostprocessedOutputs, PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions

CANDIDATE_NAMES = ("network", "Theta", "seasonal naive", "naive")
_COMBINED_COUNT = 3  # The naive forecast is only a baseline.
_SEASONAL_NAIVE_INDEX = 2
_NAIVE_INDEX = 3
_DECILES = tuple(index / 10 for index in range(1, 10))
_REPORTED_LEVELS = (0.1, 0.9)
_WEIGHT_GRID_SIZE = 10
_MAX_FITTED_VALUES = 100_000
_MAX_EFFECTIVE_SAMPLE_SIZE = 300  # The backtests share one period, so their errors are correlated.
_MIN_POOLED_SCORES = 1000
_MIN_FACTOR = 0.25
_MAX_FACTOR = 20.0


class ForecastEvaluator(SplitEvaluator):
    """Reports `mase`, `wql` over the deciles, `mae`, and the `coverage` of the 80% interval."""

    directions = {"mase": "min", "wql": "min", "mae": "min", "coverage": None}
    needs_cross_fitting = True

    def __init__(self, encoder: SeriesEncoder, combines_forecasts: bool) -> None:
        self._encoder = encoder
        self._combines_forecasts = combines_forecasts

    def fit_postprocessing(self, rows: Predictions) -> PostprocessingParameters:
        rows = rows.subsample_rows(max(1, _MAX_FITTED_VALUES // self._encoder.horizon))
        weights = self._fit_combination_weights(rows) if self._combines_forecasts else []
        quantiles = _combine_candidates(rows.outputs, weights)
        factors = [self._fit_interval_factors(quantiles, rows.targets[:, :-1], index) for index in range(MEDIAN_INDEX)]
        return PostprocessingParameters(combination_weights=weights, interval_factors=factors)

    def _fit_combination_weights(self, rows: Predictions) -> list[float]:
        """Return the mean of a grid of convex weights, each weighted by its likelihood for the scaled errors."""
        combinations = itertools.product(range(_WEIGHT_GRID_SIZE + 1), repeat=_COMBINED_COUNT)
        grid = torch.tensor([point for point in combinations if sum(point) == _WEIGHT_GRID_SIZE]) / _WEIGHT_GRID_SIZE
        targets = rows.targets[:, :-1]
        scales = rows.targets[:, -1:]
        is_scored = ~targets.isnan() & (scales > 0)
        errors = (rows.outputs[:, :_COMBINED_COUNT, :, MEDIAN_INDEX].transpose(0, 1) - targets) / scales
        losses = (grid.to(errors.dtype) @ errors[:, is_scored]).abs().sum(1).double() + 1e-9
        effective_sample_size = min(len(rows), _MAX_EFFECTIVE_SAMPLE_SIZE)
        return ((-effective_sample_size * losses.log()).softmax(0) @ grid.double()).tolist()

    def _fit_interval_factors(self, quantiles: Tensor, targets: Tensor, lower_index: int) -> list[float]:
        """Return, for each step, the conformal factor for the width of the interval from the level `lower_index`.

        With few windows, a step's factor is fitted on its neighbours too.
        """
        lower_bounds, median, upper_bounds = quantiles[..., [lower_index, MEDIAN_INDEX, -1 - lower_index]].unbind(-1)
        scores = torch.maximum(
            (median - targets) / (median - lower_bounds + 1e-30), (targets - median) / (upper_bounds - median + 1e-30)
        )
        if self._encoder.is_non_negative:  # A lower bound of 0 covers a zero target at any width, so its score is 1.
            scores = scores.where((targets != 0) | (self.limit_to_domain(lower_bounds) > 0), 1)
        window_count = len(scores)
        level = min(1.0, (1 - 2 * QUANTILE_LEVELS[lower_index]) * (1 + 1 / window_count))
        radius = _MIN_POOLED_SCORES // (2 * window_count)
        factors = [1.0]
        for step in range(scores.shape[1]):
            factor = scores[:, max(0, step - radius) : step + radius + 1].nanquantile(level)
            factors.append(factors[-1] if factor.isnan() else factor.clamp(_MIN_FACTOR, _MAX_FACTOR).item())
        return factors[1:]

    def compute_quantiles(self, outputs: Tensor, postprocessing: PostprocessingParameters) -> Tensor:
        """Return the combined and calibrated `QUANTILE_LEVELS`, which are sorted but not limited to the domain."""
        quantiles = _combine_candidates(outputs, postprocessing.combination_weights)
        median = quantiles[..., MEDIAN_INDEX : MEDIAN_INDEX + 1]
        offsets = quantiles - median
        if factors := postprocessing.interval_factors:
            offsets = offsets * offsets.new_tensor([*factors, factors[0], *reversed(factors)]).T
        columns = list(offsets.unbind(-1))
        for distance in range(1, MEDIAN_INDEX + 1):
            lower_index = MEDIAN_INDEX - distance
            upper_index = MEDIAN_INDEX + distance
            columns[lower_index] = torch.minimum(columns[lower_index], columns[lower_index + 1])
            columns[upper_index] = torch.maximum(columns[upper_index], columns[upper_index - 1])
        return median + torch.stack(columns, -1)

    def limit_to_domain(self, values: Tensor) -> Tensor:
        """Replace negative values with 0 if the target is never negative, and for counts, all values below 0.5."""
        if not self._encoder.is_non_negative:
            return values
        return torch.where(values < 0.5 * self._encoder.is_count, 0, values)

    def interpolate_quantiles(self, quantiles: Tensor, levels: Sequence[float]) -> Tensor:
        """Return the final forecasts at `levels`, which are linear in the normal quantile between the model's."""
        columns = []
        for z_score in map(NormalDist().inv_cdf, levels):
            index = sum(knot <= z_score for knot in NORMAL_QUANTILES[1:-1])
            fraction = (z_score - NORMAL_QUANTILES[index]) / (NORMAL_QUANTILES[index + 1] - NORMAL_QUANTILES[index])
            columns.append(quantiles[..., index].lerp(quantiles[..., index + 1], fraction))
        return self.limit_to_domain(torch.stack(columns, -1))

    def postprocess_outputs(self, outputs: Tensor, postprocessing: PostprocessingParameters) -> PostprocessedOutputs:
        return PostprocessedOutputs(self.compute_quantiles(outputs, postprocessing))

    def compute_metrics(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> dict[str, float]:
        targets = rows.targets[:, :-1].double()
        deciles = self.interpolate_quantiles(postprocessed.prediction, _DECILES)
        quantile_losses = compute_pinball_losses(targets[..., None] - deciles, targets.new_tensor(_DECILES)).mean(2)
        return {
            "mase": self.compute_row_errors(rows, postprocessed).nanmean().item(),
            "wql": (2 * quantile_losses.nansum() / targets.abs().nansum()).item(),
            "mae": self._compute_absolute_errors(rows, postprocessed).nanmean().item(),
            "coverage": self._mark_covered_targets(rows, postprocessed).nanmean().item(),
        }

    def _compute_absolute_errors(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        return (rows.targets[:, :-1].double() - self.limit_to_domain(postprocessed.prediction[..., MEDIAN_INDEX])).abs()

    def _mark_covered_targets(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        targets = rows.targets[:, :-1]
        lower_bounds, upper_bounds = self.interpolate_quantiles(postprocessed.prediction, _REPORTED_LEVELS).unbind(-1)
        return ((lower_bounds <= targets) & (targets <= upper_bounds)).double().where(~targets.isnan(), torch.nan)

    def compute_row_errors(self, rows: Predictions, postprocessed: PostprocessedOutputs) -> Tensor:
        """Return each window's MASE, which is NaN if its series was constant before the backtests."""
        scales = rows.targets[:, -1]
        return self._compute_absolute_errors(rows, postprocessed).nanmean(1) / scales.where(scales > 0, torch.nan)

    def compute_baseline_outputs(self, rows: Predictions) -> tuple[Tensor, str]:
        """Return the seasonal naive forecast's quantiles for each row."""
        return rows.outputs[:, _SEASONAL_NAIVE_INDEX], f"seasonal naive ({self._encoder.baseline_season_length} steps)"

    def decode_values(self, values: Tensor) -> list[Any]:
        return values.tolist()

    def evaluate_predictions(self, rows: Predictions, postprocessing: PostprocessingParameters | None) -> SplitMetrics:
        fitted_postprocessing = postprocessing or self.fit_postprocessing(rows)
        forecasts = (
            self.postprocess_outputs(rows.outputs, fitted_postprocessing)
            if postprocessing
            else self._cross_fit_outputs(rows)
        )
        metrics = self.compute_metrics(rows, forecasts)
        baseline_quantiles, baseline_name = self.compute_baseline_outputs(rows)
        baselines = {
            baseline_name: self.compute_metrics(rows, PostprocessedOutputs(baseline_quantiles)),
            "naive": self.compute_metrics(rows, PostprocessedOutputs(rows.outputs[:, _NAIVE_INDEX])),
        }
        coverages = self._mark_covered_targets(rows, forecasts).nanmean(0)
        details: dict[str, Any] = {
            "last_value_baseline": baselines["naive"],
            "last_value_name": "naive",
            "coverage_by_step": coverages.round(decimals=2).tolist(),
        }
        if self._encoder.season_lengths:
            details |= {"baseline": baselines[baseline_name], "baseline_name": baseline_name}
        remarks = [
            f"The model does not outperform the {name} forecast."
            for name in baselines
            if metrics["mase"] >= baselines[name]["mase"]
        ][-1:]
        if fitted_postprocessing.combination_weights:
            names = CANDIDATE_NAMES if self._encoder.season_lengths else (*CANDIDATE_NAMES[:2], "naive")
            weights = zip(fitted_postprocessing.combination_weights, names, strict=False)
            remarks.append(f"The forecast combines {', '.join(f'{weight:.0%} {name}' for weight, name in weights)}.")
        return SplitMetrics(
            metrics, details | ({"remark": " ".join(remarks)} if remarks else {}), {}, fitted_postprocessing
        )


def _combine_candidates(outputs: Tensor, weights: Sequence[float]) -> Tensor:
    """Return the weighted mean of the candidates' quantiles, or without `weights`, the network's."""
    terms = [weight * outputs[:, index] for index, weight in enumerate(weights or [1.0])]
    return sum(terms[1:], terms[0])


def compute_pinball_losses(errors: Tensor, levels: Tensor) -> Tensor:
    """Return the quantile loss of each of `errors`, which are targets minus forecasts, at `levels` on the last axis."""
    return errors * (levels - (errors < 0).to(errors.dtype))
