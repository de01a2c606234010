"""A table's target columns: their interface, and its implementations for classes and for numbers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.targets import ClassLabels, NumberTarget
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.column import normalize_value
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.missing_values import format_missing_values_option
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.data.target_similarity import TargetValues
from trainer_cli.domains.tabular.encoders.sentinel_values import (
    compute_plausible_range,
    find_survey_codes,
    is_all_nines,
    is_out_of_bounds,
)
from trainer_cli.domains.tabular.labels import LabelColumn
from trainer_cli.errors import InputError, format_truncated_list

_MAX_LISTED_SENTINELS = 10
_TARGET_GAP_RATIO = 1e12  # A valid target, such as one large insurance claim, can be far more extreme than a feature.


class Targets(ABC):
    """The target columns `names` of a table. Every array has one entry for each of the table's rows."""

    def __init__(self, profile: TableProfile, names: list[str]) -> None:
        self.profile = profile
        self.names = names
        self.rows = range(profile.table.row_count)
        self.has_positive_weight = np.ones(len(self.rows), bool)

    @property
    def is_present(self) -> np.ndarray:
        """A mask of the rows that have all their targets."""
        return np.ones(len(self.rows), bool)

    def match_target_order(self, model_names: Sequence[str | int] | None) -> list[int]:
        """Return the index in `names` of each of a model's targets. A renamed target must keep its position."""
        table_keys = [normalize_name(name) for name in self.names]
        model_keys = [normalize_name(str(name)) for name in model_names or self.names]
        order = [table_keys.index(key) if key in table_keys else index for index, key in enumerate(model_keys)]
        if sorted(order) != list(range(len(table_keys))):
            raise InputError(
                f"The model's targets are {format_truncated_list(model_names or ())}, "
                f"but the source's `target` is {format_truncated_list(self.names)}."
            )
        return order

    def get_categorical_targets(self) -> list[TargetValues]:
        """Return each categorical target, for detecting columns that are filled for one class only."""
        return []

    @abstractmethod
    def get_target_values(self) -> TargetValues:
        """Return one number for each row, for comparing the targets of rows."""

    @abstractmethod
    def fit(self, rows: np.ndarray, weights: np.ndarray | None) -> Encoder:
        """Return the target encoder, with statistics from the training `rows` and their `weights`."""

    @abstractmethod
    def encode_targets(self, spec: DataSpec) -> np.ndarray:
        """Return the targets encoded according to `spec`. Raise InputError if they do not match it."""


class ClassTargets(Targets):
    """One column of class labels."""

    def __init__(self, profile: TableProfile, names: list[str], keep_case: bool | None) -> None:
        super().__init__(profile, names)
        if len(names) > 1:
            raise InputError(
                f"`target` lists {len(names)} columns. Several targets require task.type: regression for numbers, "
                "or multi_label for boolean columns."
            )
        self.labels = LabelColumn(profile, names[0], keep_case)

    @property
    def is_present(self) -> np.ndarray:
        return self.labels.is_present

    def get_target_values(self) -> TargetValues:
        normalized_labels = [normalize_value(value, bool(self.labels.keep_case)) for value in self.labels.values]
        _, class_indices = np.unique(normalized_labels, return_inverse=True)
        return TargetValues(class_indices[self.labels.value_indices], is_categorical=True)

    def get_categorical_targets(self) -> list[TargetValues]:
        return [self.get_target_values()]

    def fit(self, rows: np.ndarray, weights: np.ndarray | None) -> Encoder:
        classes = self.labels.infer_classes()
        counts = np.bincount(self.labels.encode_labels(classes)[rows], weights, len(classes))
        return ClassLabels(classes=classes, counts=counts.tolist())

    def encode_targets(self, spec: DataSpec) -> np.ndarray:
        return self.labels.encode_labels(spec.classes or [])


class NumberTargets(Targets):
    """One or more numeric columns. A possible sentinel value is an error until `missing_values` names its column."""

    @cached_property
    def values(self) -> np.ndarray:
        """An array of the shape (rows, targets), with NaN for a missing value."""
        return np.stack([self._read_column(name) for name in self.names], 1)

    def _read_column(self, name: str) -> np.ndarray:
        values = self.profile.parse_values(name, "number", None, self.rows, is_target=True)
        if self.profile.missing_values.is_declared(name):
            return values
        is_sentinel = is_out_of_bounds(values, compute_plausible_range(values, _TARGET_GAP_RATIO))
        is_sentinel |= np.isin(values, find_survey_codes(values))
        is_nines_marker = is_all_nines(values)
        if is_nines_marker.any():
            is_sentinel |= is_nines_marker & is_out_of_bounds(values, compute_plausible_range(values))
        if is_sentinel.any():
            raise self._build_sentinel_error(name, values, np.flatnonzero(is_sentinel))
        return values

    def _build_sentinel_error(self, name: str, values: np.ndarray, rows: np.ndarray) -> InputError:
        table = self.profile.table
        _, first_indices = np.unique(values[rows], return_index=True)
        first_rows = sorted(rows[first_indices].tolist())[:_MAX_LISTED_SENTINELS]
        raw_values = [table.read_strings(name, range(row, row + 1))[0].strip() for row in first_rows]
        return InputError(
            f"{table.format_cell_location(first_rows[0], name)}: the target {raw_values[0]} is far from the median, "
            f"{np.nanmedian(values):g}. If it marks a missing value, set the source's "
            f"{format_missing_values_option(name, raw_values)}. "
            f"If it is real, set {format_missing_values_option(name, [])}."
        )

    @property
    def is_present(self) -> np.ndarray:
        return ~np.isnan(self.values).any(1)

    def get_target_values(self) -> TargetValues:
        return TargetValues(self.values[:, 0], is_categorical=False)

    def fit(self, rows: np.ndarray, weights: np.ndarray | None) -> Encoder:
        names = self.names if len(self.names) > 1 else None
        # The minimum includes held-out rows, because a log transform must be defined for them too.
        minimum = float(np.nanmin(self.values[self.is_present & self.has_positive_weight]))
        encoder = NumberTarget.fit(self.values[rows], is_scaled=True, weights=weights, names=names, minimum=minimum)
        return encoder.model_copy(update={"in_percent": [self.profile.get_unit(name) == "%" for name in self.names]})

    def encode_targets(self, spec: DataSpec) -> np.ndarray:
        encoder = spec.get_target_encoder(NumberTarget) or NumberTarget()
        order = self.match_target_order(encoder.names)
        for index, was_percentage, mean in zip(
            order, encoder.in_percent or (), encoder.training_mean or (), strict=False
        ):
            self._check_percent_sign(index, was_percentage, mean)
        return self.values[:, order] if len(self.names) > 1 else self.values[:, 0]

    def _check_percent_sign(self, index: int, was_percentage: bool, training_mean: float) -> None:
        """Raise InputError if the target at `index` differs from training in both percent sign and magnitude."""
        name = self.names[index]
        if was_percentage == (self.profile.get_unit(name) == "%"):
            return
        min_magnitude, max_magnitude = sorted([abs(training_mean), float(np.nanmean(np.abs(self.values[:, index])))])
        if max_magnitude > max(1, 20 * min_magnitude):
            raise InputError(
                f"{self.profile.table.name}, column '{name}' {'had' if was_percentage else 'had no'} % in training. "
                "Use the unit of the training data."
            )
