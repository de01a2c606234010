"""A table's multi-label targets: one boolean column for each label, or one column of label lists."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.column import normalize_value
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.data.tables.value_formats import BOOLEAN_SPELLINGS, MISSING_MARKERS
from trainer_cli.data.target_similarity import TargetValues
from trainer_cli.domains.tabular.label_lists import split_labels
from trainer_cli.domains.tabular.targets import Targets
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import format_count, log

MAX_LABELS = 10_000
_BOOLEAN_VALUES = {word: value for words in (*BOOLEAN_SPELLINGS, ("", "x")) for value, word in enumerate(words)}


class IndicatorTargets(Targets):
    """Multi-label targets with one boolean indicator column for each label."""

    @cached_property
    def indicators(self) -> np.ndarray:
        """An array of the shape (rows, labels) with 0, 1, or NaN for a missing value."""
        return np.stack([self._read_column(name) for name in self.names], 1)

    def _read_column(self, name: str) -> np.ndarray:
        values, value_indices = self.profile.table.factorize_column(name, self.rows)
        for value in values:
            if not _is_boolean_or_missing(value):
                raise InputError(
                    f"{self.profile.table.name}, column '{name}': '{value}' is not a boolean, such as yes or no. "
                    "For a column that lists labels, set the source's `label_separator`."
                )
        indicators = np.array([_BOOLEAN_VALUES.get(normalize_value(value), np.nan) for value in values], np.float32)
        # If the column has an explicit false value, a blank is missing. Otherwise a blank means false.
        is_blank = np.array([not value.strip() for value in values])
        if (indicators[~is_blank] == 0).any():
            indicators[is_blank] = np.nan
        return indicators[value_indices]

    @property
    def is_present(self) -> np.ndarray:
        return ~np.isnan(self.indicators).any(1)

    def get_target_values(self) -> TargetValues:
        _, combination_indices = np.unique(np.nan_to_num(self.indicators), axis=0, return_inverse=True)
        return TargetValues(combination_indices.ravel(), is_categorical=True)

    def get_categorical_targets(self) -> list[TargetValues]:
        return [TargetValues(column, is_categorical=True) for column in self.indicators.T]

    def fit(self, rows: np.ndarray, weights: np.ndarray | None) -> Encoder:
        return MultiLabelEncoder.fit(self.indicators[rows], weights, tags=self.names)

    def encode_targets(self, spec: DataSpec) -> np.ndarray:
        return self.indicators[:, self.match_target_order(spec.tags)]


class LabelListTargets(Targets):
    """One column lists each row's labels. An empty cell is a row with no labels."""

    def __init__(self, profile: TableProfile, names: list[str], separator: str, keep_case: bool) -> None:
        super().__init__(profile, names)
        if len(names) > 1:
            raise InputError(f"`label_separator` requires one `target` column, but `target` lists {len(names)}.")
        self.separator = separator
        self.keep_case = keep_case
        values, self.list_indices = profile.table.factorize_column(names[0], self.rows)
        self.label_lists = [split_labels(value, separator) for value in values]

    def get_target_values(self) -> TargetValues:
        return TargetValues(self.list_indices, is_categorical=True)

    def fit(self, rows: np.ndarray, weights: np.ndarray | None) -> Encoder:
        list_counts = np.bincount(self.list_indices, minlength=len(self.label_lists)).tolist()
        label_counts: Counter[str] = Counter()
        for labels, row_count in zip(self.label_lists, list_counts, strict=True):
            label_counts.update(dict.fromkeys(labels, row_count))
        # Each label is named by its most frequent variant, which comes last here.
        label_names = {self._normalize_label(label): label for label, _ in reversed(label_counts.most_common())}
        if not 0 < len(label_names) <= MAX_LABELS:
            raise InputError(
                f"The column '{self.names[0]}' must have from 1 to {MAX_LABELS:,} labels, not {len(label_names):,}."
            )
        labels = [label_names[key] for key in sorted(label_names)]
        list_weights = np.bincount(self.list_indices[rows], weights, len(self.label_lists))
        return MultiLabelEncoder.fit(self._encode_lists(labels), list_weights, tags=labels, separator=self.separator)

    def encode_targets(self, spec: DataSpec) -> np.ndarray:
        return self._encode_lists(spec.tags or [])[self.list_indices]

    def _encode_lists(self, vocabulary: Sequence[str | int]) -> np.ndarray:
        """Return a multi-hot row for each distinct label list."""
        label_indices = {self._normalize_label(str(label)): index for index, label in enumerate(vocabulary)}
        indicators = np.zeros((len(self.label_lists), len(vocabulary)), np.uint8)
        unknown_labels: dict[str, None] = {}
        for list_index, labels in enumerate(self.label_lists):
            for label in labels:
                label_index = label_indices.get(self._normalize_label(label))
                if label_index is None:
                    unknown_labels[label] = None
                else:
                    indicators[list_index, label_index] = 1
        if unknown_labels:
            log.warning(
                f"Column '{self.names[0]}': ignored {format_count(len(unknown_labels), 'label')} that the model was "
                f"not trained on: {format_truncated_list(unknown_labels)}."
            )
        return indicators

    def _normalize_label(self, label: str) -> str:
        return normalize_value(label, self.keep_case)


def is_boolean_column(profile: TableProfile, name: str) -> bool:
    """Return whether every cell of the column is a boolean or missing."""
    values, _ = profile.table.factorize_column(name, range(1))
    return all(map(_is_boolean_or_missing, values))


def _is_boolean_or_missing(value: str) -> bool:
    return normalize_value(value) in (*_BOOLEAN_VALUES, *MISSING_MARKERS)
