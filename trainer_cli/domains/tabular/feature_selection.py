"""Excluding the columns of a table that are unusable as features, or that leak the target."""

from dataclasses import dataclass

import numpy as np

from trainer_cli.config.schema import GroupSplit, SplitMethod
from trainer_cli.config.yaml_io import dump_yaml
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.domains.tabular.analysis import leaks
from trainer_cli.domains.tabular.analysis.split_detection import SplitDetector
from trainer_cli.domains.tabular.column_roles import UNUSED_COLUMN_TYPES, ColumnRoles
from trainer_cli.domains.tabular.targets import ClassTargets, Targets
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log


@dataclass
class FeatureSelector:
    """Selects features among the candidates in `column_types`. The attributes are those of a `LabelledTable`."""

    profile: TableProfile
    columns: Columns
    column_types: dict[str, str]
    roles: ColumnRoles
    targets: Targets
    rows: np.ndarray
    split_detector: SplitDetector

    def find_excluded_columns(self, split_method: SplitMethod | None) -> dict[str, str]:
        """Return the reason for each column that is not used as a feature. A configured column is never a leak."""
        resolve_name = self.profile.table.resolve_column_name
        features = self.roles.features or []
        configured_names = {resolve_name(name) for name in (*self.roles.columns, *features)}
        group_column = resolve_name(split_method.group) if isinstance(split_method, GroupSplit) else None
        if group_column in {resolve_name(name) for name in (*self.roles.multimodal, *features)}:
            group_column = None
        leaked_class_counts = self._count_leaked_classes(configured_names)
        reasons = {}
        for name, column_type in self.column_types.items():
            if name == group_column:
                reasons[name] = "id"
            elif column_type in ("id", "text") and self.profile.table.has_mappings(name):
                reasons[name] = "nested objects; to use their fields, save them as columns"
            elif column_type == "ignore":
                reasons[name] = "empty" if self.profile.is_empty(name) else "set to ignore"
            elif column_type in UNUSED_COLUMN_TYPES:
                reasons[name] = column_type
            elif class_count := leaked_class_counts.get(name):
                classes = "one class" if class_count == 1 else f"{class_count} classes"
                reasons[name] = f"filled for {classes} only, which leaks the target"
            elif name not in configured_names and self._is_indicator_of_target(name):
                reasons[name] = "another indicator of the target's variable, which leaks the target"
        feature_names = [name for name in self.column_types if name not in reasons]
        renamed_names = [
            name for name in feature_names if name not in configured_names and self._is_renamed_target(name)
        ]
        if len(renamed_names) < len(feature_names) or self.roles.keep:  # Otherwise, the task is that mapping.
            reasons |= dict.fromkeys(renamed_names, "one-to-one with the classes, which leaks the target")
        return reasons

    def _count_leaked_classes(self, configured_names: set[str]) -> dict[str, int]:
        """Return the result of `leaks.count_classes_with_values` for each column that the config does not name.

        If most columns are empty for some classes, those classes lack the measurements, which is not a leak.
        """
        class_targets = [targets[self.rows] for targets in self.targets.get_categorical_targets()]
        column_types = {
            name: type_name for name, type_name in self.column_types.items() if type_name not in UNUSED_COLUMN_TYPES
        }
        class_counts = {}
        for name in [name for name in column_types if name not in configured_names]:
            column = self.columns[name]
            counts = (
                leaks.count_classes_with_values(column, column_types[name], self.rows, targets)
                for targets in class_targets
            )
            class_counts[name] = max(counts, default=0)
        if sum(count > 1 for count in class_counts.values()) > len(column_types) / 2:
            return {name: count for name, count in class_counts.items() if count == 1}
        return class_counts

    def _is_renamed_target(self, name: str) -> bool:
        if not isinstance(self.targets, ClassTargets) or self.column_types[name] not in ("category", "number"):
            return False
        targets = self.split_detector.target_values
        if self.profile.count_distinct_in_sample(name) > 2 * (targets.values.max() + 1):
            return False
        return leaks.is_renamed_target(self.columns[name], self.rows, targets)

    def _is_indicator_of_target(self, name: str) -> bool:
        if not isinstance(self.targets, ClassTargets):
            return False
        target_name = self.profile.table.resolve_column_name(self.roles.targets[0])
        return leaks.are_indicators_of_one_variable(self.columns, name, target_name)

    def check_no_second_text_column(self, reasons: dict[str, str]) -> None:
        """Raise InputError if `keep` has a text column and `reasons` excludes another, as in a sentence pair."""
        resolve_name = self.profile.table.resolve_column_name
        kept_names = [resolve_name(name) for name in self.roles.keep if self.profile.has_sentences(name)]
        configured_names = {resolve_name(name) for name in (*self.roles.keep, *self.roles.columns)}
        for name, reason in reasons.items():
            if kept_names and reason == "text" and name not in configured_names:
                used_yaml, ignored_yaml = (
                    dump_yaml({name: value}, inline=True) for value in ({"kind": "text"}, "ignore")
                )
                raise InputError(
                    f"{self.profile.table.name}: the text of '{kept_names[0]}' is used, but the text column '{name}' "
                    f"would be excluded. Set the source's `columns: {used_yaml}` to use it too, or `columns: "
                    f"{ignored_yaml}`."
                )

    def log_excluded_columns(self, reasons: dict[str, str]) -> None:
        resolve_name = self.profile.table.resolve_column_name
        configured_names = {resolve_name(name) for name in (*self.roles.keep, *self.roles.columns)}
        descriptions = [f"{name} ({reason})" for name, reason in reasons.items() if name not in configured_names]
        if descriptions:
            log.info(f"Excluded columns: {format_truncated_list(descriptions, 20)}.")
