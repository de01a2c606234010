"""What a forecasting model stores about its data: the schema, the window sizes, the scaling and the latest history."""

import math
from functools import cached_property
from typing import Any, Self

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.timeseries.calendar_features import CALENDAR_FEATURES, select_calendar_features
from trainer_cli.domains.timeseries.panel import Panel, SeriesKey
from trainer_cli.domains.timeseries.schema import Role, SeriesSchema
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count

QUANTILE_LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)

_MIN_CONTEXT = 16
_MAX_CONTEXT = 192
_CONTEXT_MULTIPLE = 4  # Of the horizon and of the shortest season.
_MIN_CYCLES = 4
_MAX_CYCLES = 12
_MIN_HISTORY = 64
_TYPICAL_HISTORY = 1400
_DEFAULT_VARIATION = 0.1


@declare_capabilities(Capability.BUILT_IN)
class SeriesEncoder(Encoder):
    """The fitted description of a table of time series.

    Attributes:
        context_length: The number of steps before the origin that the networks read.
        history_length: The number of steps that the statistical forecasts read, at least `context_length`.
        calendar_features: Names in `CALENDAR_FEATURES`, whose codes follow the known covariates.
        scaling: The training mean and standard deviation of each numeric covariate.
        variation: The median over the series of their mean absolute deviation, relative to their mean absolute value.
        is_count: Whether all targets are non-negative integers.
        keys: The training table's series.
        error_scales: Their MASE denominators over all rows, for backtests on later ones.
        history: Their last `history_length` steps and any rows after them, in the format of `Panel.to_base64`.
    """

    table_schema: SeriesSchema
    horizon: int
    context_length: int
    history_length: int
    season_lengths: list[int]
    calendar_features: list[str]
    scaling: dict[str, tuple[float, float]]
    variation: float
    is_non_negative: bool
    is_count: bool
    keys: list[SeriesKey]
    error_scales: list[float]
    history: str

    @classmethod
    def fit(
        cls,
        schema: SeriesSchema,
        panel: Panel,
        training_cells: np.ndarray,
        horizon: int,
        season_lengths: list[int],
        context_length: int | None,
    ) -> Self:
        """Compute the statistics from the cell indices `training_cells`, and store the end of each series."""
        max_length = int(panel.history_lengths.max())
        if context_length is None:
            context_length = min(_CONTEXT_MULTIPLE * max(horizon, *season_lengths[:1], 1), _MAX_CONTEXT, max_length)
            context_length = max(context_length, _MIN_CONTEXT)
        period = max(season_lengths, default=1)
        cycle_count = min(max(_TYPICAL_HISTORY // period, _MIN_CYCLES), _MAX_CYCLES)
        history_length = max(min(max(cycle_count * period, _MIN_HISTORY), max_length), context_length, 2 * period)
        history_length = math.ceil(history_length / period) * period
        targets = panel.values[training_cells, 0]
        is_non_negative = bool(targets.min() >= 0)
        return cls(
            table_schema=schema,
            horizon=horizon,
            context_length=context_length,
            history_length=history_length,
            season_lengths=season_lengths,
            calendar_features=select_calendar_features(schema.frequency, panel.history_lengths),
            scaling=_compute_scaling(schema, panel, training_cells),
            variation=_compute_variation(panel, training_cells, context_length),
            is_non_negative=is_non_negative,
            is_count=is_non_negative and not (targets % 1).any(),
            keys=panel.keys,
            error_scales=panel.compute_error_scales(panel.history_lengths, min(season_lengths, default=1)).tolist(),
            history=panel.slice_series(
                np.arange(len(panel.keys)),
                (panel.history_lengths - history_length).clip(min=0),
                np.minimum(panel.lengths, panel.history_lengths + horizon),
            ).to_base64(),
        )

    @cached_property
    def stored_panel(self) -> Panel:
        """The end of each training series."""
        return Panel.from_base64(self.keys, self.history)

    @property
    def baseline_season_length(self) -> int:
        """The period of the seasonal naive forecast, and so of MASE."""
        return min(self.season_lengths, default=1)

    def find_training_ends(self, panel: Panel, defaults: np.ndarray) -> np.ndarray:
        """Return the position after each series' last training target, or for a new series, its value in `defaults`."""
        stored_panel = self.stored_panel
        matches = stored_panel.find_series(panel.keys)
        positions = (stored_panel.first_steps + stored_panel.history_lengths)[matches] - panel.first_steps
        return np.where(matches >= 0, positions, defaults)

    def list_category_counts(self, role: Role) -> list[int | None]:
        """Return the number of codes of each column of the input named `role`, or None for a numeric column."""
        covariates = self.table_schema.get_covariates(role)
        counts = [None if covariate.categories is None else len(covariate.categories) + 1 for covariate in covariates]
        return counts + [CALENDAR_FEATURES[name].size for name in self.calendar_features if role == "known"]

    def inherit_target(self, previous_encoder: Encoder, has_same_inputs: bool) -> Self:
        """Keep the previous model's category codes, calendar features and window sizes, if it has the same columns."""
        if not (
            isinstance(previous_encoder, SeriesEncoder) and self._get_signature() == previous_encoder._get_signature()
        ):
            return self
        schema = self.table_schema
        panel = Panel.from_base64(self.keys, self.history)
        covariates = []
        value_columns = [*panel.values.T[1:], *panel.static_values.T]
        for covariate, previous_covariate, values in zip(
            schema.covariates, previous_encoder.table_schema.covariates, value_columns, strict=True
        ):
            covariates.append(covariate.model_copy(update={"categories": previous_covariate.categories}))
            if covariate.categories is not None:
                codes = {name: index + 1 for index, name in enumerate(previous_covariate.categories or [])}
                new_codes = np.array([0, *(codes.get(name, 0) for name in covariate.categories)])
                values[~np.isnan(values)] = new_codes[values[~np.isnan(values)].astype(int)]
        inherited_names = ("context_length", "history_length", "calendar_features", "scaling", "variation")
        fields: dict[str, Any] = {
            name: getattr(previous_encoder if name in inherited_names else self, name)
            for name in type(self).model_fields
        }
        fields["table_schema"] = schema.model_copy(update={"covariates": covariates})
        fields["history"] = panel.to_base64()
        return type(self)(**fields)

    def _get_signature(self) -> tuple[object, ...]:
        schema = self.table_schema
        columns = [(covariate.name, covariate.role, covariate.categories is None) for covariate in schema.covariates]
        return self.horizon, self.season_lengths, schema.frequency.unit, schema.frequency.size, columns

    def format_summary(self) -> str:
        seasons = " and ".join(map(str, self.season_lengths)) or "none"
        return (
            f"{len(self.keys):,} series; time step: {self.table_schema.frequency.format_step()}; season length: "
            f"{seasons}; horizon: {format_count(self.horizon, 'step')}"
        )

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"target": {"name": name, "quantile_levels": QUANTILE_LEVELS}}


def _compute_scaling(schema: SeriesSchema, panel: Panel, cells: np.ndarray) -> dict[str, tuple[float, float]]:
    value_columns = [*(values[cells] for values in panel.values.T[1:]), *panel.static_values.T]
    scaling = {}
    for covariate, values in zip(schema.covariates, value_columns, strict=True):
        if covariate.categories is None:
            present_values = values[~np.isnan(values)].astype(float)
            if not len(present_values):
                raise InputError(
                    f"The column '{covariate.name}' is empty in all training rows. Set it to `ignore` under the "
                    "source's `columns`."
                )
            scaling[covariate.name] = (float(present_values.mean()), float(present_values.std()) or 1.0)
    return scaling


def _compute_variation(panel: Panel, cells: np.ndarray, context_length: int) -> float:
    """Return the median relative deviation of the targets in blocks of `context_length` steps."""
    series, positions = panel.locate_cells(cells)
    blocks = np.cumsum((np.diff(series, prepend=-1) != 0) | (np.diff(positions // context_length, prepend=0) != 0)) - 1
    targets = panel.values[cells, 0]
    means = np.bincount(blocks, targets) / np.bincount(blocks)
    deviations = np.bincount(blocks, np.abs(targets - means[blocks]))
    ratios = deviations[deviations > 0] / np.bincount(blocks, np.abs(targets))[deviations > 0]
    return float(np.median(ratios)) if len(ratios) else _DEFAULT_VARIATION


def get_series_encoder(spec: DataSpec, component: str) -> SeriesEncoder:
    """Return the encoder of `spec`. Raise `InputError`, which names `component`, if the data is not time series."""
    encoder = spec.get_target_encoder(SeriesEncoder)
    if encoder is None:
        raise InputError(f"{component} requires data.train.type: time_series. `trainer init --horizon` writes one.")
    return encoder


def describe_series_preprocessing(spec: DataSpec) -> dict[str, Any]:
    """Return how to build an exported graph's inputs, or {} if `spec` does not describe time series."""
    encoder = spec.get_target_encoder(SeriesEncoder)
    if encoder is None:
        return {}
    schema = encoder.table_schema
    return {
        "time_step": schema.frequency.format_step(),
        "gaps": schema.gaps,
        "covariates": [covariate.model_dump(exclude={"decimal_mark"}) for covariate in schema.covariates],
        "calendar": {name: CALENDAR_FEATURES[name].description for name in encoder.calendar_features},
        "rules": {
            "history": "The target's latest values, oldest first. Missing values and any padding are NaN.",
            "past": "The past covariates at the latest steps of `history`, in the order of `covariates`.",
            "known": "The known covariates and then `calendar`, at the latest steps of `history` and of the horizon.",
            "static": "The static covariates.",
            "categories": "The 1-based index of the trimmed, case-folded string in `categories`, or 0 if it is absent.",
            "output": "For each step of the horizon, the target's `quantile_levels`, in its original unit.",
        },
    }
