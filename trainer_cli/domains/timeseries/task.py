"""The `forecasting` task."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import Batch
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.timeseries.encoder import QUANTILE_LEVELS, get_series_encoder
from trainer_cli.domains.timeseries.evaluator import ForecastEvaluator, compute_pinball_losses
from trainer_cli.domains.timeseries.statistical import (
    MEDIAN_INDEX,
    build_normal_quantiles,
    decompose_history,
    forecast_seasonal_naive,
)
from trainer_cli.domains.timeseries.windows import ERROR_SCALE_KEY
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Task
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions
from trainer_cli.tasks.model_call import call_model
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Forecasting(Task):
    """The model returns quantiles for each step of the horizon. Metrics: `mase`, `wql`, `mae` and `coverage`.

    With `combine`, its forecast is averaged with the Theta and seasonal naive forecasts, with weights from backtests.
    """

    target_kind = "numbers"
    fixed_options = ("combine",)
    not_saved = ("encoder",)

    def __init__(self, data_spec: DataSpec, combine: bool = True) -> None:
        self.encoder = get_series_encoder(data_spec, "task.type: forecasting")
        self.combine = combine

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the quantiles of each network in training, and otherwise those of each of `CANDIDATE_NAMES`."""
        encoder = self.encoder
        quantiles = call_model(model, batch)
        expected_shape = (encoder.horizon, len(QUANTILE_LEVELS))
        if not isinstance(quantiles, Tensor) or quantiles.ndim not in (3, 4) or quantiles.shape[-2:] != expected_shape:
            raise InputError(
                f"A forecasting model must return the quantiles {QUANTILE_LEVELS} with the shape (samples, "
                f"{', '.join(map(str, expected_shape))}); got {getattr(quantiles, 'shape', type(quantiles).__name__)}."
            )
        history = batch["input"]["history"]
        quantiles = (quantiles if quantiles.ndim == 4 else quantiles[:, None]).to(history.dtype)
        if not self._context.is_evaluating:
            return quantiles
        state = decompose_history(history, encoder)
        candidates = [
            quantiles.mean(1),
            build_normal_quantiles(state.forecast * state.magnitude, state.deviations * state.magnitude),
            forecast_seasonal_naive(state, encoder.horizon, encoder.baseline_season_length),
            forecast_seasonal_naive(state, encoder.horizon, 1),
        ]
        return torch.stack(candidates, 1)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return the networks' pinball loss relative to each series' error scale. The median has half the weight."""
        quantiles = outputs[:, :1] if self._context.is_evaluating else outputs
        targets = batch["target"]
        scales = batch[ERROR_SCALE_KEY][:, None]
        is_scored = ~targets.isnan() & (scales > 0)
        weights = torch.where(is_scored, 1 / scales, 0)[:, None]
        errors = torch.where(is_scored, targets, 0)[:, None, :, None] - quantiles
        # The levels are built on the device, since a CUDA graph cannot capture a copy from the host.
        indices = torch.arange(len(QUANTILE_LEVELS), device=outputs.device)
        levels = sum((indices == index) * level for index, level in enumerate(QUANTILE_LEVELS))
        losses = compute_pinball_losses(errors, levels)  # type: ignore[arg-type]
        return ((losses.mean(3) + losses[..., MEDIAN_INDEX]) * weights).mean()

    def build_evaluator(self) -> ForecastEvaluator:
        return ForecastEvaluator(self.encoder, self.combine)

    def collect_predictions(self, outputs: Tensor, batch: Batch, first_id: int) -> Predictions:
        targets = torch.cat([batch["target"], batch[ERROR_SCALE_KEY][:, None]], 1).to(outputs.dtype)
        return Predictions.from_batch(outputs, targets, batch, first_id)

    def build_predictor(self, model: LoadedModel) -> Predictor:
        from trainer_cli.domains.timeseries.prediction import ForecastPredictor

        return ForecastPredictor(model)

    def get_exported_outputs(self, outputs: Tensor) -> Tensor:
        return self.build_evaluator().limit_to_domain(self._compute_quantiles(outputs))

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        return {"prediction": self.get_exported_outputs(outputs)[..., MEDIAN_INDEX].tolist()}

    def predict_interval(self, outputs: Tensor, level: float) -> dict[str, list[Any]]:
        """Return the columns `lower` and `upper` of intervals that cover the fraction `level` of targets."""
        if not 0 < level < 1:
            raise InputError(f"The interval's level must be between 0 and 1; got {level}.")
        levels = [(1 - level) / 2, (1 + level) / 2]
        bounds = self.build_evaluator().interpolate_quantiles(self._compute_quantiles(outputs), levels)
        return {"lower": bounds[..., 0].tolist(), "upper": bounds[..., 1].tolist()}

    def _compute_quantiles(self, outputs: Tensor) -> Tensor:
        postprocessing = self._context.postprocessing or PostprocessingParameters()
        return self.build_evaluator().compute_quantiles(outputs, postprocessing)
