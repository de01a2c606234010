"""Encoders that map a column to standardized numeric features."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from trainer_cli.data.histograms import Histogram
from trainer_cli.data.tables.missing_values import format_missing_values_option
from trainer_cli.data.tables.value_formats import DURATION_UNITS
from trainer_cli.domains.tabular.encoders.base import ColumnEncoder
from trainer_cli.domains.tabular.encoders.sentinel_values import (
    compute_plausible_range,
    exclude_feature_codes,
    is_conventional_sentinel,
    is_out_of_bounds,
)
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count, log

if TYPE_CHECKING:
    from trainer_cli.data.tables.column import Column

QUANTILE_COUNT = 257  # For each feature, including the minimum and the maximum.
_QUANTILE_LEVELS = np.linspace(0, 1, QUANTILE_COUNT)
_QUANTILE_SAMPLE_ROWS = 100_000
_MAX_LISTED_OUTLIERS = 10
_OUTLIER_DISTANCE = 4  # From the center of the training range, in multiples of its width.


class Feature(BaseModel):
    """One number in a table's `input`: `(value - mean) / std`, with `fill` in place of a missing value."""

    model_config = ConfigDict(extra="forbid")

    part: str  # The name that `ScaledEncoder.parts` yields.
    fill: float
    mean: float
    std: float
    quantiles: list[float]  # Of the standardized values.

    @classmethod
    def fit(cls, name: str, values: np.ndarray) -> Self:
        """Compute the statistics of training `values`, in which NaN means missing."""
        is_missing = np.isnan(values)
        has_missing = is_missing.any()
        present_values = values[~is_missing] if has_missing else values
        sample = np.zeros(1)
        if len(present_values):
            sample = np.sort(present_values[:: max(1, len(present_values) // _QUANTILE_SAMPLE_ROWS)])
        median = float(sample[(len(sample) - 1) // 2] + sample[len(sample) // 2]) / 2
        imputed_values = np.where(is_missing, median, values) if has_missing else values
        mean = float(imputed_values.mean())
        std = float(imputed_values.std()) if imputed_values.min() < imputed_values.max() else 1.0
        quantile_indices = (_QUANTILE_LEVELS * (len(sample) - 1)).round().astype(int)
        quantiles = ((sample[quantile_indices] - mean) / std).astype(np.float32)
        return cls(part=name, fill=median, mean=mean, std=std, quantiles=quantiles.tolist())

    def get_training_range(self) -> tuple[float, float]:
        """Return the minimum and maximum training value, in the column's units."""
        minimum = self.quantiles[0] * self.std + self.mean
        maximum = self.quantiles[-1] * self.std + self.mean
        if abs(minimum) <= 1e-6 * self.std:  # Undoing the standardization leaves a rounding error on a 0.
            minimum = 0.0
        return minimum, maximum

    def standardize_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` imputed and standardized, as float64."""
        centered_values = np.subtract(values, self.mean, dtype=np.float64)
        centered_values[np.isnan(values)] = self.fill - self.mean
        return np.divide(centered_values, self.std, out=centered_values)


class ScaledEncoder(ColumnEncoder):
    """A column encoder for numeric features. Subclasses override `parts`.

    Each feature is standardized with its training mean and standard deviation. Missing values get the training median.
    """

    features: list[Feature] = []

    @abstractmethod
    def parts(self, column: Column) -> Iterator[tuple[str, np.ndarray]]:
        """Yield `(name, values)` for each feature, with one value for each row and NaN for a missing one."""

    @classmethod
    def fit(cls, column: Column, training_rows: np.ndarray) -> Self:
        return cls().fit_scaling(column, training_rows)

    def fit_scaling(self, column: Column, training_rows: np.ndarray) -> Self:
        """Return a copy with `features` fitted. Features after the first are dropped if they are constant."""
        features: list[Feature] = []
        for name, values in self.parts(column):
            training_values = values[training_rows]
            if not features or np.fmin.reduce(training_values) < np.fmax.reduce(training_values):
                features.append(Feature.fit(name, training_values.astype(np.float64, copy=False)))
        return self.model_copy(update={"features": features})

    def transform(self, column: Column) -> Iterator[np.ndarray]:
        remaining_features = {feature.part: feature for feature in self.features}
        for name, values in self.parts(column):
            if name in remaining_features:
                yield remaining_features.pop(name).standardize_values(values)
            if not remaining_features:
                return

    def get_input_width(self) -> int:
        return len(self.features)

    def get_typical_features(self, histogram: Histogram | None) -> list[float]:
        return [(feature.fill - feature.mean) / feature.std for feature in self.features]

    def get_scaled_features(self) -> list[Feature]:
        return self.features

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"numbers": [{"column": name, **feature.model_dump(exclude={"quantiles"})} for feature in self.features]}

    def format_summary(self) -> str:
        return "some missing" if any(feature.part == "missing" for feature in self.features) else ""


@declare_capabilities(Capability.BUILT_IN)
class NumberEncoder(ScaledEncoder):
    """Encodes a number as its value, and a missing flag if the training rows had missing values."""

    decimal_mark: str | None = None  # The decimal mark in training, which resolves an ambiguous file.
    unit: str | None = None  # "%", a currency sign or a duration format, "" for no unit, and None if it is unknown.
    bounds: tuple[float, float] | None = None  # A value outside them is a sentinel, and is treated as missing.

    def parts(self, column: Column) -> Iterator[tuple[str, np.ndarray]]:
        values = column.numbers(self.decimal_mark)
        is_sentinel = is_out_of_bounds(values, self.bounds)
        if is_sentinel.any():
            values = np.where(is_sentinel, np.nan, values)
        yield "value", values
        yield "missing", np.isnan(values)

    @classmethod
    def fit(cls, column: Column, training_rows: np.ndarray) -> Self:
        bounds = None
        if not column.has_declared_missing_values:
            bounds = compute_plausible_range(column.numbers()[training_rows])
            _check_outliers_are_sentinels(column, training_rows, bounds)
            if bounds and not column.get_unit():
                bounds = exclude_feature_codes(column.numbers()[training_rows], bounds)
        encoder = cls(decimal_mark=column.get_value_format("number"), unit=column.get_unit(), bounds=bounds)
        return encoder.fit_scaling(column, training_rows)

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        features = super().get_export_metadata(name)["numbers"]
        return {"numbers": [feature | {"bounds": self.bounds, "unit": self.unit} for feature in features]}

    def transform(self, column: Column) -> Iterator[np.ndarray]:
        values = column.numbers(self.decimal_mark)
        if not warn_if_empty(column, values) and self.unit not in (None, column.get_unit()):
            self._check_unit_is_compatible(column, values)
        is_sentinel = is_out_of_bounds(values, self.bounds)
        if is_sentinel.any():
            log.warning(
                f"{column.location}: {format_count(int(is_sentinel.sum()), 'value')} such as "
                f"{values[is_sentinel.argmax()]:g} treated as missing (far outside the plausible range). "
                f"To train on such values, set the source's {format_missing_values_option(column.name, [])}."
            )
        if column.is_first_chunk and column.fitted_encoder is not self:
            self._warn_if_scale_differs(column, values[~is_sentinel & ~np.isnan(values)])
        return super().transform(column)

    def is_outlier(self, values: Any) -> Any:
        """Return whether a float, or each value of an array, is far outside a training range that is not a point."""
        minimum, maximum = self.features[0].get_training_range()
        return minimum < maximum and abs(values - (minimum + maximum) / 2) > _OUTLIER_DISTANCE * (maximum - minimum)

    def _warn_if_scale_differs(self, column: Column, values: np.ndarray) -> None:
        minimum, maximum = self.features[0].get_training_range()
        outlier_count = np.count_nonzero(self.is_outlier(values))
        if outlier_count > len(values) / 4:
            log.warning(
                f"{column.location}: {outlier_count:,} of {format_count(len(values), 'value')} lie far outside the "
                f"training range, {minimum:.4g} to {maximum:.4g}. Check the unit."
            )

    def _check_unit_is_compatible(self, column: Column, values: np.ndarray) -> None:
        max_magnitude = max(map(abs, self.features[0].get_training_range()))
        unit = column.get_unit()
        # 5% and 0.05 are the same fraction, but 5 is not.
        is_percent_sign_removed = self.unit == "%" and np.nanmax(abs(values)) > max(1, 2 * max_magnitude)
        is_percent_sign_added = unit == "%" and max_magnitude > 1.001
        if (unit and self.unit) or unit in DURATION_UNITS or is_percent_sign_removed or is_percent_sign_added:
            raise InputError(
                f"{column.location} has {unit or 'no unit'}, but had {self.unit or 'no unit'} in training. "
                "Use the unit of the training data."
            )


def _check_outliers_are_sentinels(column: Column, rows: np.ndarray, bounds: tuple[float, float] | None) -> None:
    """Raise InputError if the missing flag would merge several values outside `bounds` that may be real.

    With only one such value, the flag identifies it.
    """
    values = column.numbers()[rows]
    is_outlier = is_out_of_bounds(values, bounds)
    if not is_outlier.any():
        return
    is_outlier &= ~is_conventional_sentinel(values)
    outliers = np.unique(values[is_outlier]).tolist()
    if len(outliers) > 1:
        row = column.rows.start + int(rows[is_outlier][0])
        markers = [int(value) if value.is_integer() else value for value in outliers[:_MAX_LISTED_OUTLIERS]]
        raise InputError(
            f"{column.format_cell_location(row)}: {format_count(int(is_outlier.sum()), 'value')} such as "
            f"{values[is_outlier][0]:g} are far from the median, {np.nanmedian(values):g}. If they are errors, set the "
            f"source's {format_missing_values_option(column.name, markers)}. If they are real, set "
            f"{format_missing_values_option(column.name, [])}."
        )


def warn_if_empty(column: Column, values: np.ndarray) -> bool:
    """Return whether all `values` are missing, and log a warning once for each file if so."""
    is_empty = bool(np.isnan(values[0]) and np.isnan(values).all())
    if is_empty and column.is_first_chunk:
        log.warning(f"{column.location} is empty, so it is imputed with the median of the training rows.")
    return is_empty
