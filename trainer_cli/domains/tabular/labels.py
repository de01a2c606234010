"""Parsing of a target column as class labels."""

import itertools
import re
from contextlib import suppress

import numpy as np

from trainer_cli.data.encoders.targets import MAX_CLASSES, Label, build_unknown_labels_error
from trainer_cli.data.tables.column import NUMBER_PATTERN, normalize_value
from trainer_cli.data.tables.layout import INVISIBLE_CHARACTERS, normalize_name
from trainer_cli.data.tables.missing_values import format_missing_values_option
from trainer_cli.data.tables.schema_inference import TableProfile
from trainer_cli.data.tables.value_formats import BOOLEAN_SPELLINGS, ERROR_MARKERS, MISSING_MARKERS, PLACEHOLDER_MARKERS
from trainer_cli.domains.tabular.aliases import build_aliases
from trainer_cli.domains.tabular.encoders.sentinel_values import find_survey_codes
from trainer_cli.domains.tabular.label_lists import find_list_lengths, split_labels
from trainer_cli.errors import InputError

NO_LABEL = -1
_AMBIGUOUS_LABELS = {".", *PLACEHOLDER_MARKERS, *(marker for marker in ERROR_MARKERS if marker.startswith("#"))}
_MAX_UNLABELLED_FRACTION = 0.05


def _strip_label(value: str) -> str:
    return value.strip().strip(INVISIBLE_CHARACTERS).strip()


class LabelColumn:
    """A column of class labels. With `keep_case=None`, labels that differ only in letter case are an error."""

    def __init__(self, profile: TableProfile, name: str, keep_case: bool | None) -> None:
        table = profile.table
        self.location = f"{table.name}, column '{name}'"
        self.name = name
        self.has_declared_missing_values = profile.missing_values.is_declared(name)
        self.keep_case = keep_case
        self.is_boolean = table.get_sql_name(name) in table.boolean_columns
        raw_values, self.value_indices = table.factorize_column(name, range(table.row_count))
        # The test for digits avoids computing the statistics of all columns, which a stream would repeat in each round.
        self.is_numeric = any(re.search(r"\d", value) for value in raw_values) and profile.is_numeric(name)
        missing_markers = self._select_missing_markers(raw_values)
        self.values = ["" if normalize_name(value) in missing_markers else _strip_label(value) for value in raw_values]
        self._cell_values = self.values
        if find_list_lengths(self.values) == {1}:
            self.values = [split_labels(value, ",")[0] if value else "" for value in self.values]
        self.is_present = np.array([bool(value) for value in self.values])[self.value_indices]

    def _select_missing_markers(self, values: list[str]) -> set[str]:
        if self.is_numeric:
            return {*MISSING_MARKERS, *PLACEHOLDER_MARKERS, *ERROR_MARKERS}
        # "None" can be a class in a string column, and "NA" in a column of two-letter codes.
        markers = set(MISSING_MARKERS) - {"none", "nil", "-", "--", "."}
        if all(len(value.strip()) in (0, 2) for value in values):
            markers.remove("na")
        return markers

    def is_continuous(self) -> bool:
        """Return whether the column has too many distinct numbers to be class labels."""
        has_fractions = any(re.search(r"[.,]\d*[1-9]", value) for value in self.values)
        max_class_count = 10 if has_fractions else max(50, len(self.value_indices) / 2)
        return self.is_numeric and len(self.values) > max_class_count

    def infer_classes(self) -> list[Label]:
        """Return the sorted classes. Raise InputError if there are too many, or a label is ambiguous."""
        row_count = len(self.value_indices)
        if self.is_continuous() or len(self.values) > MAX_CLASSES:
            raise InputError(
                f"{self.location} has {len(self.values):,} distinct values, too many for classification. "
                "For numbers, set task.type: regression."
            )
        if len(self.values) > max(50, 0.8 * row_count):
            raise InputError(
                f"{self.location} has {len(self.values):,} distinct values in {row_count:,} rows, too many for "
                "classification. Set the source's `target` to another column."
            )
        self._check_no_ambiguous_labels()
        self._check_single_boolean_format()
        class_names = self._find_class_names()
        keys = sorted(class_names, key=lambda key: (float(key) if NUMBER_PATTERN.fullmatch(key) else float("inf"), key))
        if self.is_boolean:
            return [key.casefold() == "true" for key in keys]
        # Labels are returned as numbers if the conversion is lossless, which it is not for 007.
        for number_type in (int, float):
            with suppress(ValueError):
                if all(NUMBER_PATTERN.fullmatch(key) and normalize_value(str(number_type(key))) == key for key in keys):
                    return [number_type(key) for key in keys]
        return [class_names[key] for key in keys]

    def _check_no_ambiguous_labels(self) -> None:
        labels = [value for value in self.values if value.lower() in _AMBIGUOUS_LABELS]
        if self.is_numeric:
            keys = [normalize_value(value) for value in self.values]
            numbers = np.array([float(key) if NUMBER_PATTERN.fullmatch(key) else np.nan for key in keys])
            # Only negative codes are flagged: a positive one such as 99 often denotes the class "other".
            labels += [f"{code:g}" for code in find_survey_codes(numbers[self.value_indices]) if code < 0]
            is_minus_one = numbers[self.value_indices] == -1  # Among class indices, it marks an unlabelled row.
            has_class_indices = np.nanmin(numbers) == -1 and np.isin([0, 1], numbers).all()
            if has_class_indices and is_minus_one.mean() < _MAX_UNLABELLED_FRACTION:
                labels.append("-1")
        if labels and not self.has_declared_missing_values:
            raise InputError(
                f"{self.location} has the label '{labels[0]}'. If it marks a missing target, set the source's "
                f"{format_missing_values_option(self.name, labels)}. "
                f"If it is a class, set {format_missing_values_option(self.name, [])}."
            )

    def _check_single_boolean_format(self) -> None:
        keys = set(map(normalize_value, self.values))
        formats = ["/".join(pair) for pair in BOOLEAN_SPELLINGS if keys.issuperset(pair)]
        if len(formats) > 1 and keys <= {"", *itertools.chain(*BOOLEAN_SPELLINGS)} and not self.keep_case:
            raise InputError(
                f"{self.location} has several spellings of a boolean: {' and '.join(formats)}. Use one. "
                "If they are different classes, set the source's `label_case: keep`."
            )

    def _find_class_names(self) -> dict[str, str]:
        """Return the most frequent variant of each normalized label."""
        class_names: dict[str, str] = {}
        for index in np.argsort(-np.bincount(self.value_indices), kind="stable"):
            value = self.values[index]
            class_name = class_names.setdefault(normalize_value(value, bool(self.keep_case)), value)
            if self.keep_case is None and normalize_value(class_name, True) != normalize_value(value, True):
                raise InputError(
                    f"{self.location} has the labels '{class_name}' and '{value}'. "
                    "Set the source's `label_case` to `ignore` if they are one class, or to `keep` if they are two."
                )
        class_names.pop("", None)
        return class_names

    def encode_labels(self, classes: list[Label]) -> np.ndarray:
        """Return each row's index in `classes`, or NO_LABEL if it is blank. Raise InputError for any other label."""
        keep_case = bool(self.keep_case) and not self.is_boolean
        class_indices = {normalize_value(str(label), keep_case): index for index, label in enumerate(classes)}
        aliases = {} if self.keep_case else build_aliases(class_indices)
        class_indices = {alias: class_indices[label] for alias, label in aliases.items()} | class_indices
        class_indices[""] = NO_LABEL
        # A model's classes may have brackets, if only some of its training labels were lists or its format is older.
        values = [
            cell_value if normalize_value(cell_value, keep_case) in class_indices else value
            for cell_value, value in zip(self._cell_values, self.values, strict=True)
        ]
        unknown_labels = [value for value in values if normalize_value(value, keep_case) not in class_indices]
        if unknown_labels:
            raise build_unknown_labels_error(self.location, [*unknown_labels], classes)
        return np.array([class_indices[normalize_value(value, keep_case)] for value in values])[self.value_indices]
