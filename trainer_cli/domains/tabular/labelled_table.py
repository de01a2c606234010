"""A table with its targets: row and column selection, and encoding as samples."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from trainer_cli import registry
from trainer_cli.config.schema import GroupSplit, SplitChoice, SplitMethod, TimeSplit
from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY, validate_sample_weights
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.splits import Population
from trainer_cli.data.tables import header_rows, totals
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.domains.tabular import row_hashing
from trainer_cli.domains.tabular.analysis import leaks, repeated_content
from trainer_cli.domains.tabular.analysis.split_detection import SplitDetector
from trainer_cli.domains.tabular.column_roles import UNUSED_COLUMN_TYPES, ColumnRoles
from trainer_cli.domains.tabular.encoders.base import check_rows_are_independent
from trainer_cli.domains.tabular.encoders.numbers import NumberEncoder
from trainer_cli.domains.tabular.feature_selection import FeatureSelector
from trainer_cli.domains.tabular.histograms import fit_histograms
from trainer_cli.domains.tabular.labels import LabelColumn
from trainer_cli.domains.tabular.multi_label_targets import IndicatorTargets, LabelListTargets
from trainer_cli.domains.tabular.multimodal_columns import ImageColumn
from trainer_cli.domains.tabular.row_encoding import encode_rows
from trainer_cli.domains.tabular.targets import ClassTargets, NumberTargets, Targets
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.digests import hash_file_samples
from trainer_cli.utils.log import format_count, log


class LabelledTable:
    """A table whose targets are read as `target_kind`. `rows` are those with a target and a positive weight."""

    def __init__(self, profile: TableProfile, roles: ColumnRoles, target_kind: TargetKind) -> None:
        self.profile = profile
        self.roles = roles
        self.columns = Columns(profile, range(profile.table.row_count))
        self._has_checked_totals = False
        header_rows.check_no_extra_header_rows(profile.table)
        totals.check_last_row_label(profile.table)
        self.targets = self._build_targets(target_kind)
        self.rows = np.flatnonzero(self.targets.is_present)
        if not len(self.rows):
            raise InputError(f"{profile.table.name}: the target column '{roles.targets[0]}' is empty.")
        self.weights = self._read_weights()
        if self.weights is not None:  # A row of weight 0 must not affect the fitted statistics either.
            self.rows = self.rows[self.weights[self.rows] > 0]
            self.targets.has_positive_weight = self.weights > 0

    def _build_targets(self, target_kind: TargetKind) -> Targets:
        profile = self.profile
        roles = self.roles
        names = list(map(profile.table.resolve_column_name, roles.targets))
        if target_kind == "tokens":
            raise InputError(
                "The `table` source has no token targets, but the task has target_kind=tokens. For a language model, "
                "set data.train.type to `text`."
            )
        if roles.label_separator is not None:
            if target_kind == "numbers":
                raise InputError(
                    f"`label_separator` is {roles.label_separator!r}, which requires task.type: multi_label."
                )
            return LabelListTargets(profile, names, roles.label_separator, bool(roles.keep_case))
        if target_kind == "raw":
            is_numeric = len(names) > 1 or LabelColumn(profile, names[0], roles.keep_case).is_continuous()
            target_kind = "numbers" if is_numeric else "classes"
        if target_kind == "classes":
            return ClassTargets(profile, names, roles.keep_case)
        return IndicatorTargets(profile, names) if target_kind == "tags" else NumberTargets(profile, names)

    @cached_property
    def column_types(self) -> dict[str, str]:
        """The type of each candidate feature column."""
        return self.roles.get_column_types(self.profile)

    @cached_property
    def split_detector(self) -> SplitDetector:
        """The detector over `rows`, for which an image's file name counts as an id."""
        equivalent_types = {"words": "text", "image": "id"}
        return SplitDetector(
            self.columns,
            {name: equivalent_types.get(column_type, column_type) for name, column_type in self.column_types.items()},
            self.rows,
            self.targets.get_target_values()[self.rows],
            has_classes=isinstance(self.targets, ClassTargets),
        )

    @cached_property
    def feature_selector(self) -> FeatureSelector:
        """The selector of features among `column_types`."""
        return FeatureSelector(
            self.profile, self.columns, self.column_types, self.roles, self.targets, self.rows, self.split_detector
        )

    def choose_split(self) -> SplitChoice:
        """Return the split method for `data.split: auto`, with the reason for it."""
        choice = self.split_detector.choose_split()
        if isinstance(choice.method, GroupSplit | TimeSplit):
            return choice
        if name := repeated_content.find_repeated_content_column(self.split_detector, self.column_types):
            choice = SplitChoice(GroupSplit(group=name), f"several rows have the same {name}")
        if name := self._near_duplicates.find_column():
            return SplitChoice("near_duplicates", f"several rows have nearly the same {name}", stream_choice=choice)
        return choice

    def _read_weights(self) -> np.ndarray | None:
        name = self.roles.weight
        if name is None:
            return None
        if normalize_name(name) not in map(normalize_name, self.profile.table.column_names):
            raise InputError(
                f"{self.profile.table.name} has no column '{name}', which the source's `weight` names. "
                "To weight all rows equally, override data.train.weight=null."
            )
        column = self.columns[name]
        weights = np.zeros(len(self.columns.rows), np.float32)
        weights[self.rows] = validate_sample_weights(column.numbers()[self.rows], column.location)
        return weights

    def get_population(self) -> Population:
        """Return the attributes of `rows` that splitters use. Each is computed only when it is requested."""
        has_classes = isinstance(self.targets, ClassTargets)
        return Population(
            len(self.rows),
            labels=(lambda: self.split_detector.target_values.values) if has_classes else None,
            groups=lambda name: self.split_detector.compute_group_keys(name),
            times=lambda names: self.split_detector.compute_time_keys(names),
            duplicate_keys=lambda: self.split_detector.duplicate_keys,
            near_duplicate_keys=lambda: self._near_duplicates.row_keys,
            row_hashes=self.compute_row_digests,
            feature_columns=self.get_feature_columns,
            hash_columns=self.hash_columns,
            signatures=self.compute_signatures,
            target_values=lambda: self.split_detector.target_values.values,
        )

    def get_feature_columns(self) -> dict[str, str]:
        """Return the type of each column that may be a feature."""
        return {
            name: type_name for name, type_name in self.column_types.items() if type_name not in UNUSED_COLUMN_TYPES
        }

    def compute_row_digests(self) -> np.ndarray:
        """Return a uint64 hash of the features of each of `rows`."""
        return self.hash_columns(self.get_feature_columns())

    def hash_columns(self, column_types: dict[str, str]) -> np.ndarray:
        """Return a uint64 hash of the columns for each of `rows`, independent of column order and formatting.

        Raises InputError if a column is missing, or cannot be parsed as its type in `column_types`.
        """
        return row_hashing.hash_columns(self.columns, column_types)[self.rows]

    def compute_signatures(self, column_types: dict[str, str]) -> np.ndarray:
        """Return `row_hashing.compute_signatures` for each of `rows`, and a hash of each image column's files."""
        signatures = [hashes[self.rows] for hashes in row_hashing.compute_signatures(self.columns, column_types)]
        return np.stack([*signatures, *self._image_hashes.values()], axis=1)

    @cached_property
    def _image_hashes(self) -> dict[str, np.ndarray]:
        return {
            normalize_name(name): hash_file_samples(options.resolve_images(self.columns[name], self.rows))
            for name, options in sorted(self.roles.multimodal.items())
            if isinstance(options, ImageColumn)
        }

    @cached_property
    def _near_duplicates(self) -> repeated_content.NearDuplicateDetector:
        kept_names = set(map(self.profile.table.resolve_column_name, self.roles.keep))
        return repeated_content.NearDuplicateDetector(
            self.split_detector, self.column_types, kept_names, lambda name: self._image_hashes[normalize_name(name)]
        )

    def compute_split_keys(self, split_method: SplitMethod | None) -> np.ndarray | None:
        """Return keys that are equal for those of `rows` that `split_method` groups, or None if it groups none."""
        if isinstance(split_method, GroupSplit):
            return self.split_detector.compute_group_keys(split_method.group)
        if split_method == "near_duplicates":
            return self._near_duplicates.row_keys
        return self.split_detector.duplicate_keys if split_method == "copies" else None

    def find_leaking_columns(self, names: list[str], split_method: SplitMethod | None) -> list[str]:
        """Return the columns in `names` that each determine the target individually."""
        detector = self.split_detector
        indices = np.arange(len(self.rows))
        # Related rows and a slowly changing target would both resemble a leak.
        if (group_keys := self.compute_split_keys(split_method)) is not None:
            _, indices = np.unique(group_keys, return_index=True)
        elif isinstance(split_method, TimeSplit):
            time_columns = np.atleast_1d(split_method.time)
            names = [name for name in names if self.column_types[name] != "date" and name not in time_columns]
        indices = indices[:: math.ceil(len(indices) / leaks.MAX_SAMPLE_ROWS)]
        rows = self.rows[indices]
        targets = detector.target_values[indices]
        return [
            name
            for name in names
            if leaks.determines_target(self.columns[name], self.column_types[name], rows, targets)
        ]

    def fit(
        self, training_rows: np.ndarray, split_method: SplitMethod | None, with_histograms: bool = True
    ) -> DataSpec:
        """Return the encoders fitted on `rows[training_rows]`. Raise InputError if no column is usable."""
        rows = self.rows[training_rows]
        target_encoder = self.targets.fit(rows, None if self.weights is None else self.weights[rows])
        self._check_no_total_rows([name for name, column_type in self.column_types.items() if column_type == "number"])
        excluded_columns = self.feature_selector.find_excluded_columns(split_method)
        input_encoders = self._fit_encoders([name for name in self.column_types if name not in excluded_columns], rows)
        self.feature_selector.check_no_second_text_column(excluded_columns)
        self.feature_selector.log_excluded_columns(excluded_columns)
        if not input_encoders and not self.roles.keep:
            raise InputError(
                f"{self.profile.table.name} has no usable feature column. "
                "To use a text column, set it to {kind: text} under the source's `columns`. "
                "To forecast a time series, run `init` with --horizon."
            )
        for name in self.find_leaking_columns(list(input_encoders), split_method):
            log.warning(
                f"The column '{name}' alone determines the target. "
                "If it is not available at prediction time, set it to `ignore` under the source's `columns`."
            )
        histograms = {}
        if with_histograms:
            split_keys = self.compute_split_keys(split_method)
            group_keys = None if split_keys is None else split_keys[training_rows]
            histograms = fit_histograms(self.columns, input_encoders, rows, group_keys)
        target_encoders = {", ".join(self.roles.targets): target_encoder}
        return DataSpec(inputs=input_encoders, targets=target_encoders, histograms=histograms)

    def _fit_encoders(self, names: list[str], rows: np.ndarray) -> dict[str, Any]:
        resolve_name = self.profile.table.resolve_column_name
        multimodal_columns = {resolve_name(name): options for name, options in self.roles.multimodal.items()}
        encoders: dict[str, Any] = {}
        for name in names:
            column = self.columns[name]
            if name in multimodal_columns:
                encoders[name] = multimodal_columns[name].fit_encoder(column, rows)
            else:
                encoder_class: Any = registry.resolve_component("encoder", self.column_types[name])
                encoders[name] = encoder_class.fit(column, rows)
                column.fitted_encoder = encoders[name]
                if not has_capability(encoder_class, Capability.BUILT_IN):
                    check_rows_are_independent(encoders[name], column)
        return encoders

    def load(self, spec: DataSpec) -> Rows:
        """Return `rows` as samples with their targets, encoded according to `spec`."""
        table = self.profile.table
        target_arrays = {"target": self.targets.encode_targets(spec)}
        if self.weights is not None:
            target_arrays[SAMPLE_WEIGHT_KEY] = self.weights
        unlabelled_count = int((~self.targets.is_present).sum())
        if unlabelled_count:
            target_names = " or ".join(f"'{name}'" for name in self.roles.targets)
            log.info(f"Skipped {format_count(unlabelled_count, 'row')} of {table.name} with no {target_names}.")
        selected_rows = self.rows if len(self.rows) < table.row_count else slice(None)
        samples = encode_rows(self.columns, spec, self.roles.keep, self.roles.multimodal, target_arrays, selected_rows)
        self._check_no_total_rows(list(spec.get_input_encoders(NumberEncoder)))
        return samples

    def _check_no_total_rows(self, numeric_names: list[str]) -> None:
        if self._has_checked_totals:
            return
        numeric_columns = [self.columns[name].numbers() for name in numeric_names]
        if isinstance(self.targets, NumberTargets):
            numeric_columns += list(self.targets.values.T)
        totals.check_no_total_rows(self.profile.table, numeric_columns)
        self._has_checked_totals = True
