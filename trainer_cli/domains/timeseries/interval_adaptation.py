"""Adaptive conformal inference (Gibbs and Candès, 2021) on the rows that follow a model's training data."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from trainer_cli.domains.timeseries.encoder import SeriesEncoder
from trainer_cli.domains.timeseries.panel import Panel
from trainer_cli.domains.timeseries.statistical import MEDIAN_INDEX
from trainer_cli.domains.timeseries.task import Forecasting
from trainer_cli.domains.timeseries.windows import WindowRows
from trainer_cli.inference.loaded_model import LoadedModel

_LEVEL = 0.8
_MAX_WINDOW_COUNT = 10
_STEP_SIZE = 0.4  # The change of a factor's logarithm per unit of a window's excess miss rate.
_MIN_TARGET_COUNT = 24  # A window with fewer targets makes a proportionally smaller update.


def compute_width_factors(model: LoadedModel, encoder: SeriesEncoder, panel: Panel) -> np.ndarray:
    """Return a factor for the interval widths of each series, which is 1 unless it has a horizon of newer rows.

    Its latest windows are forecast in time order, and each one's miss rate updates the factor for the next.
    """
    log_factors = np.zeros(len(panel.keys))
    rows = WindowRows.build_newer_history_windows(encoder, panel, _MAX_WINDOW_COUNT)
    if not len(rows):
        return np.exp(log_factors)
    task = cast(Forecasting, model.model_context.forward_pass.task)
    for batch, outputs in model.iterate_validated_outputs(rows):
        windows = np.array(batch["id"].tolist())
        ages = panel.history_lengths[rows.series[windows]] - rows.origins[windows]
        for age in np.unique(ages)[::-1]:
            indices = np.flatnonzero(ages == age)
            series = rows.series[windows[indices]]
            bounds = task.predict_interval(scale_widths(outputs[indices], np.exp(log_factors[series])), _LEVEL)
            lower_bounds = np.array(bounds["lower"])
            targets = np.array(batch["target"][indices].tolist())
            is_uncovered = (targets < lower_bounds) | (targets > np.array(bounds["upper"]))
            tail_counts = np.where(
                encoder.is_non_negative & (lower_bounds == 0), 1, 2
            )  # No target is below a bound of 0.
            excess_miscoverage = np.where(np.isnan(targets), 0, is_uncovered - tail_counts * (1 - _LEVEL) / 2).sum(1)
            log_factors[series] += _STEP_SIZE * excess_miscoverage / max(encoder.horizon, _MIN_TARGET_COUNT)
    return np.exp(log_factors)


def scale_widths(outputs: Tensor, factors: np.ndarray) -> Tensor:
    """Return `outputs` with each sample's distances from the medians multiplied by its value in `factors`."""
    offsets = outputs - outputs[..., MEDIAN_INDEX, None]
    return outputs + torch.as_tensor(factors - 1).to(outputs)[:, None, None, None] * offsets
