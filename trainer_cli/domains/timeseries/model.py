"""The `forecaster` model: an ensemble of residual MLPs that correct a statistical forecast."""

from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.config.schema import BelowOne, Count
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.timeseries.covariates import CovariateEmbedding, KnownEffects
from trainer_cli.domains.timeseries.encoder import QUANTILE_LEVELS, SeriesEncoder, get_series_encoder
from trainer_cli.domains.timeseries.statistical import (
    MEDIAN_INDEX,
    NORMAL_QUANTILES,
    SMOOTHING_RATE_COUNT,
    Decomposition,
    decompose_history,
)
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_PAST_CHANNEL_COUNT = 2
_STATIC_FEATURE_COUNT = 8
_SUMMARY_FEATURE_COUNT = 4
_INVERSE_SOFTPLUS_OF_ONE = 0.5413
_MIN_SCALE = 1e-5
_MIN_CONSTANT_LENGTH = 4
_MAX_INPUT = 20.0


class _Variant(NamedTuple):
    """The settings in which the networks differ, so that their errors are less correlated."""

    context_fraction: float
    scale_exponent: float  # 1 scales a window by its own deviation, and 0 by its magnitude.
    statistical_weight: float  # The weight of the statistical forecast's trend and seasonality in the median.


_VARIANTS = (_Variant(0.75, 0.5, 0.5), _Variant(1, 0, 0), _Variant(0.5, 0, 0), _Variant(0.3, 1, 1))


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Forecaster(nn.Module):
    """An ensemble of `nets` residual MLPs, shared by all series, with `depth` blocks of `width` units each.

    It returns quantiles that never cross, in the target's unit, with the shape (samples, nets, horizon, levels).
    """

    not_saved = ("encoder",)
    gap_weights: Tensor

    def __init__(
        self, data_spec: DataSpec, nets: Count = 4, width: Count = 128, depth: Count = 2, dropout: BelowOne = 0.0
    ) -> None:
        super().__init__()
        encoder = self.encoder = get_series_encoder(data_spec, "model.type: forecaster")
        has_inputs = {role: bool(encoder.list_category_counts(role)) for role in ("past", "known", "static")}
        self.known = KnownEffects(encoder) if has_inputs["known"] else None
        self.past = CovariateEmbedding(encoder, "past", _PAST_CHANNEL_COUNT) if has_inputs["past"] else None
        self.static = CovariateEmbedding(encoder, "static", _STATIC_FEATURE_COUNT) if has_inputs["static"] else None
        channel_count = 3 + _PAST_CHANNEL_COUNT * has_inputs["past"]
        feature_count = _SUMMARY_FEATURE_COUNT + _STATIC_FEATURE_COUNT * has_inputs["static"]
        self.nets = nn.ModuleList(
            _Network(encoder, variant, channel_count, feature_count, width, depth, dropout)
            for variant in islice(cycle(_VARIANTS), nets)
        )
        gaps = torch.tensor(NORMAL_QUANTILES).diff()
        gap_indices = torch.arange(len(gaps))[:, None]
        level_indices = torch.arange(len(QUANTILE_LEVELS))
        signs = (gap_indices < level_indices).float() - (gap_indices < MEDIAN_INDEX).float()
        self.register_buffer("gap_weights", gaps[:, None] * signs)  # It sums the gaps from the median to each level.

    def forward(
        self, history: Tensor, past: Tensor | None = None, known: Tensor | None = None, static: Tensor | None = None
    ) -> Tensor:
        encoder = self.encoder
        state = decompose_history(history, encoder)
        context = slice(-encoder.context_length, None)
        mask = state.mask[:, context]
        residuals = (state.values[:, context] - state.seasonal_path[:, context]) * mask
        deviations = (state.values[:, context] - state.level) * mask
        spread = deviations.abs().sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1)
        is_constant = (spread < _MIN_SCALE) & (mask.sum(1, keepdim=True) >= _MIN_CONSTANT_LENGTH)
        spread = spread + state.step_error + _MIN_SCALE
        features = [
            (state.step_error / spread).log(),
            (spread / encoder.variation).log() / 2,
            state.smoothing_rate,
            encoder.is_count / (1 + state.magnitude),  # Small counts have their own distributions.
        ]
        if self.static:
            features.append(self.static(static))
        effects = None
        log_widths: Tensor | float = 0.0
        if self.known:
            context_effects, effects, log_widths = self.known(known, residuals / spread, mask)
            residuals = residuals - spread * context_effects
            deviations = deviations - spread * context_effects
            effects = spread * effects
        channels = [mask, *(self.past(past).unbind(2) if self.past else ())]
        inputs = _NetworkInputs(state, spread, residuals, deviations, channels, torch.cat(features, 1), effects)
        medians, raw_gaps = (
            torch.stack(outputs, 1) for outputs in zip(*(net(inputs) for net in self.nets), strict=True)
        )
        # A constant series has a narrow interval, which even a small correction would move off its value.
        medians = torch.where(is_constant[..., None], state.level[..., None], medians)
        widths = state.deviations * (log_widths.exp() if isinstance(log_widths, Tensor) else 1)
        gaps = functional.softplus(raw_gaps + _INVERSE_SOFTPLUS_OF_ONE)
        offsets = (gaps @ self.gap_weights).to(history.dtype) * widths[:, None, :, None]
        return (medians[..., None] + offsets) * state.magnitude[:, None, None]


class _NetworkInputs(NamedTuple):
    """What all networks read. Values are relative to the history's magnitude."""

    state: Decomposition
    spread: Tensor  # The context's mean absolute deviation from the level.
    residuals: Tensor  # The context minus its seasonal path and the known covariates' effects.
    deviations: Tensor  # The context minus its level and those effects.
    channels: list[Tensor]  # Unitless sequences over the context.
    features: Tensor
    effects: Tensor | None  # The known covariates' effects over the horizon.


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class _Network(nn.Module):
    def __init__(
        self,
        encoder: SeriesEncoder,
        variant: _Variant,
        channel_count: int,
        feature_count: int,
        width: int,
        depth: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.horizon = encoder.horizon
        self.context_length = max(1, round(variant.context_fraction * encoder.context_length))
        self.scale_exponent = variant.scale_exponent
        self.statistical_weight = variant.statistical_weight
        self.variation = encoder.variation
        input_size = channel_count * self.context_length + self.horizon + SMOOTHING_RATE_COUNT + feature_count
        self.input = nn.Linear(input_size, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width))
            for _ in range(depth)
        )
        self.output = nn.Linear(width, self.horizon * len(QUANTILE_LEVELS) + 1)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, inputs: _NetworkInputs) -> tuple[Tensor, Tensor]:
        """Return the median, and the gaps between adjacent quantiles before their activation."""
        state = inputs.state
        scale = inputs.spread**self.scale_exponent * (2 * self.variation) ** (1 - self.scale_exponent)
        context = slice(-self.context_length, None)
        path = state.forecast - state.level
        values = [
            inputs.residuals[:, context],
            inputs.deviations[:, context],
            path,
            state.candidate_levels - state.level,
        ]
        scaled_values = (torch.cat(values, 1) / scale).clamp(-_MAX_INPUT, _MAX_INPUT)
        hidden = self.input(
            torch.cat([scaled_values, *(channel[:, context] for channel in inputs.channels), inputs.features], 1)
        )
        for block in self.blocks:
            hidden = hidden + block(hidden)
        gap_count = len(QUANTILE_LEVELS) - 1
        outputs = self.output(hidden).to(scale.dtype)
        corrections, raw_gaps, effect_gain = outputs.split([self.horizon, self.horizon * gap_count, 1], 1)
        median = state.level + self.statistical_weight * path + scale * corrections
        if inputs.effects is not None:
            median = median + (1 + effect_gain) * inputs.effects
        return median, raw_gaps.unflatten(1, (self.horizon, gap_count))
