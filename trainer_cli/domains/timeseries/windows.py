"""The samples of a panel. Each is a window: the history before a forecast's origin, and the horizon from it."""

import math
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, cast_model_input
from trainer_cli.data.rows import Rows
from trainer_cli.data.samplers import Sampler, WeightedSampler
from trainer_cli.domains.timeseries.calendar_features import CALENDAR_FEATURES
from trainer_cli.domains.timeseries.encoder import SeriesEncoder
from trainer_cli.domains.timeseries.panel import Panel, concatenate_ranges
from trainer_cli.utils.capabilities import Capability, declare_capabilities

ERROR_SCALE_KEY = "error_scale"

_MAX_BACKTEST_WINDOWS = 4000  # Each series has at least one.
_RECENT_HORIZON_COUNT = 5
_MIN_RECENT_WINDOWS = 40_000


class WindowRows(Rows):
    """The windows whose origins are at the positions `origins` of `series`.

    A batch's `input` has `history`, and each of `past`, `known` and `static` that has columns. Only `known` has values
    from the origin on. `target` is NaN except at the cells that `is_target` marks. `error_scales` has one MASE
    denominator for each series of `panel`.
    """

    def __init__(
        self,
        encoder: SeriesEncoder,
        panel: Panel,
        series: np.ndarray,
        origins: np.ndarray,
        is_target: np.ndarray,
        error_scales: np.ndarray,
    ) -> None:
        self.encoder = encoder
        self.panel = panel
        self.series = series
        self.origins = origins
        self._is_target = is_target
        self.error_scales = error_scales

    @classmethod
    def build_training_windows(cls, encoder: SeriesEncoder, panel: Panel, is_target: np.ndarray) -> Self:
        """Return a window from each target that has an earlier value in its history."""
        cells = np.flatnonzero(is_target)
        series, positions = panel.locate_cells(cells)
        stops = np.zeros(len(panel.keys), np.int64)
        np.maximum.at(stops, series, positions + 1)
        has_history = np.append(False, (np.diff(series) == 0) & (np.diff(cells) <= encoder.context_length))
        error_scales = panel.compute_error_scales(stops, encoder.baseline_season_length)
        return cls(encoder, panel, series[has_history], positions[has_history], is_target, error_scales)

    @classmethod
    def build_backtest_windows(cls, encoder: SeriesEncoder, panel: Panel, is_target: np.ndarray) -> Self:
        """Return windows with rolling origins, from each series' first target to its last complete horizon."""
        target_series, target_positions = panel.locate_cells(np.flatnonzero(is_target))
        cutoffs = panel.lengths.copy()
        np.minimum.at(cutoffs, target_series, target_positions)
        tested_series = np.unique(target_series)
        spans = (panel.history_lengths - encoder.horizon - cutoffs)[tested_series].clip(min=0)
        stride = max(1, math.ceil(spans.sum() / max(1, _MAX_BACKTEST_WINDOWS - len(spans))))
        while math.gcd(stride, math.prod(encoder.season_lengths)) > 1:  # Origins must cover each season's phases.
            stride += 1
        counts = spans // stride + 1
        series = np.repeat(tested_series, counts)
        origins = np.repeat(cutoffs[tested_series] + spans % stride, counts) + stride * concatenate_ranges(
            0 * counts, counts
        )
        has_targets = _count_cells(panel, is_target, series, origins, origins + encoder.horizon) > 0
        has_history = _count_cells(panel, panel.has_target, series, origins - encoder.history_length, origins) > 0
        is_usable = has_targets & has_history
        error_scales = panel.compute_error_scales(cutoffs, encoder.baseline_season_length)
        return cls(encoder, panel, series[is_usable], origins[is_usable], is_target, error_scales)

    @classmethod
    def build_newer_history_windows(cls, encoder: SeriesEncoder, panel: Panel, max_count: int) -> Self:
        """Return the last `max_count` adjacent horizons of each training series that follow its training data.

        They are sorted by their distance from the end of the series, in descending order.
        """
        newer_counts = panel.history_lengths - encoder.find_training_ends(panel, panel.history_lengths)
        ages = np.arange(max_count, 0, -1) * encoder.horizon
        age_indices, series = np.nonzero(ages[:, None] <= newer_counts)
        origins = panel.history_lengths[series] - ages[age_indices]
        has_history = _count_cells(panel, panel.has_target, series, origins - encoder.history_length, origins) > 0
        error_scales = np.ones(len(panel.keys), np.float32)
        return cls(encoder, panel, series[has_history], origins[has_history], panel.has_target, error_scales)

    @classmethod
    def build_forecast_windows(cls, encoder: SeriesEncoder, panel: Panel) -> Self:
        """Return the window that follows each series' last target."""
        series = np.arange(len(panel.keys))
        return cls(encoder, panel, series, panel.history_lengths, panel.has_target, np.ones(len(series), np.float32))

    def __len__(self) -> int:
        return len(self.series)

    def select_samples(self, sample_indices: Tensor) -> tuple[Rows, Tensor]:
        rows = self.build_training_windows(self.encoder, self.panel, self._mark_observations(sample_indices))
        return rows, torch.arange(len(rows))

    def select_held_out_samples(self, sample_indices: Tensor) -> tuple[Rows, Tensor]:
        rows = self.build_backtest_windows(self.encoder, self.panel, self._mark_observations(sample_indices))
        return rows, torch.arange(len(rows))

    def _mark_observations(self, sample_indices: Tensor) -> np.ndarray:
        """Return a mask of the cells at `sample_indices` among those that have a target."""
        is_marked = np.zeros(len(self.panel.values), bool)
        is_marked[np.flatnonzero(self.panel.has_target)[sample_indices.numpy()]] = True
        return is_marked

    def build_sampler(self) -> Sampler:
        return RecentWindowSampler()

    def compute_sampling_weights(self) -> np.ndarray:
        """Return weights that favour recent origins, and whose sum is about equal for all but the shortest series."""
        series_count = len(self.panel.keys)
        latest_origins = np.zeros(series_count, np.int64)
        np.maximum.at(latest_origins, self.series, self.origins)
        half_weight_age = max(_RECENT_HORIZON_COUNT * self.encoder.horizon, _MIN_RECENT_WINDOWS / series_count)
        weights = 1 / (1 + np.square((latest_origins[self.series] - self.origins) / half_weight_age))
        # A window with a shorter history than its horizon is unlike those that are forecast later.
        weights *= np.minimum(1, self.origins / self.encoder.horizon) ** 2
        totals = np.bincount(self.series, weights, series_count)
        return weights / np.maximum(totals, np.median(totals[totals > 0]) / 4)[self.series]

    def read_batch(self, indices: Tensor) -> Batch:
        encoder = self.encoder
        panel = self.panel
        schema = encoder.table_schema
        window_indices = indices.numpy()
        series = self.series[window_indices]
        history_length = encoder.history_length
        positions = self.origins[window_indices, None] + np.arange(-history_length, encoder.horizon)
        is_inside = (positions >= 0) & (positions < panel.lengths[series, None])
        cells = (panel.offsets[series, None] + positions) * is_inside

        def gather_values(steps: slice, columns: slice) -> np.ndarray:
            return np.where(is_inside[:, steps, None], panel.values[cells[:, steps], columns], np.float32("nan"))

        context_start = history_length - encoder.context_length
        targets = gather_values(slice(None), slice(1))[..., 0]
        inputs = {
            "history": targets[:, :history_length].copy(),
            "past": gather_values(slice(context_start, history_length), schema.get_value_slice("past")),
            "known": gather_values(slice(context_start, None), schema.get_value_slice("known")),
            "static": panel.static_values[series],
        }
        if encoder.calendar_features:
            codes, starts = self._calendar_table
            window_codes = codes[starts[window_indices, None] + np.arange(encoder.context_length + encoder.horizon)]
            inputs["known"] = np.concatenate([inputs["known"], window_codes], 2)
        tensors = {name: torch.from_numpy(values) for name, values in inputs.items() if values.shape[-1]}
        is_target = self._is_target[cells[:, history_length:]]
        return {
            "id": indices.clone(),
            "input": cast_model_input(tensors, self.float_dtype),
            "target": torch.from_numpy(np.where(is_target, targets[:, history_length:], np.float32("nan"))),
            ERROR_SCALE_KEY: torch.from_numpy(self.error_scales[series]),
        }

    @cached_property
    def _calendar_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The calendar codes of the steps that any window covers, and the index at which each window starts."""
        encoder = self.encoder
        schema = encoder.table_schema
        origin_steps, indices = np.unique(self.panel.first_steps[self.series] + self.origins, return_inverse=True)
        window_length = encoder.context_length + encoder.horizon
        counts = np.append(np.diff(origin_steps).clip(max=window_length), window_length)
        times = schema.frequency.to_times(concatenate_ranges(origin_steps - encoder.context_length, counts))
        local_times = times + schema.time_format.compute_utc_offsets(times)
        codes = [CALENDAR_FEATURES[name].compute_codes(local_times) for name in encoder.calendar_features]
        return np.stack(codes, 1).astype(np.float32), (counts.cumsum() - counts)[indices]


@declare_capabilities(Capability.BUILT_IN)
class RecentWindowSampler(WeightedSampler):
    """Draws windows with replacement, by `WindowRows.compute_sampling_weights`."""

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        assert isinstance(source, WindowRows)
        self._cumulative_weights = source.compute_sampling_weights()[indices.numpy()].cumsum()


def _count_cells(
    panel: Panel, mask: np.ndarray, series: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Return how many cells `mask` marks in each of `series`, between the positions `starts` and `stops`."""
    totals = np.append(0, mask.cumsum())
    start_cells, stop_cells = (
        panel.offsets[series] + positions.clip(0, panel.lengths[series]) for positions in (starts, stops)
    )
    return totals[stop_cells] - totals[start_cells]
