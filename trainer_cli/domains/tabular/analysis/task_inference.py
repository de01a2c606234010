"""Inference of the type of a table's target, for `trainer init`."""

import numpy as np

from trainer_cli.data.schema import TargetKind
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.column_names import split_name_into_words
from trainer_cli.domains.tabular.label_lists import find_list_lengths, split_labels
from trainer_cli.domains.tabular.labels import LabelColumn
from trainer_cli.domains.tabular.multi_label_targets import is_boolean_column

_CLASS_WORDS = {"label", "class", "category", "type", "code", "digit", "letter", "cluster", "species", "group", "id"}
_MULTI_LABEL_WORDS = {"tags", "labels", "genres", "topics", "attributes", "keywords", "categories"}
_QUANTITY_WORDS = {
    *("rating", "stars", "score", "count", "number", "num"),
    *("age", "days", "years", "price", "amount", "quantity"),
}
_MAX_DEFAULT_CLASSES = 10  # Up to this many integer values are classes, unless the name suggests a quantity.
_MAX_INFERRED_CLASSES = 100
_MAX_SAMPLE_COLUMNS = 100


def infer_target_type(columns: Columns, names: list[str]) -> TargetKind:
    """Return whether the target columns `names` contain "classes", "numbers" or "tags"."""
    profile = columns.profile
    if len(names) > 1:
        return "tags" if all(is_boolean_column(profile, name) for name in names) else "numbers"
    (name,) = names
    labels = LabelColumn(profile, name, keep_case=False)
    if not labels.is_numeric or profile.infer_column_type(name) == "category":
        return "classes"
    if labels.is_continuous():
        return "numbers"
    values = profile.parse_values(name, "number", None, columns.rows, is_target=True)
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    words = set(split_name_into_words(name))
    if len(levels) <= 2:
        return "classes"
    if (levels % 1).any() or (words & _QUANTITY_WORDS and not words & _CLASS_WORDS):
        return "numbers"
    if words & _CLASS_WORDS or len(levels) <= _MAX_DEFAULT_CLASSES:
        return "classes"
    # Class indices are consecutive and have similar frequencies, whereas a quantity is rare at the ends of its range.
    is_consecutive = levels[0] in (0, 1) and levels[-1] - levels[0] == len(levels) - 1
    is_balanced = counts.min() >= np.median(counts) / 4
    if is_consecutive and is_balanced and len(levels) <= _MAX_INFERRED_CLASSES:
        return "numbers" if _is_ordinal(columns, name, values) else "classes"
    return "numbers"


def _is_ordinal(columns: Columns, target_name: str, targets: np.ndarray) -> bool:
    """Return whether adjacent target values have more similar feature means than arbitrary pairs of them."""
    has_target = ~np.isnan(targets)
    _, level_indices = np.unique(targets[has_target], return_inverse=True)
    feature_names = [name for name in columns.profile.table.column_names if name != target_name]
    adjacent_distance = 0.0
    expected_distance = 0.0
    for name in feature_names[:_MAX_SAMPLE_COLUMNS]:
        if columns.profile.infer_column_type(name) == "number":
            values = columns[name].numbers()[has_target]
            values = np.nan_to_num(values - np.nanmedian(values))
            means = np.bincount(level_indices, values / (values.std() or 1)) / np.bincount(level_indices)
            adjacent_distance += np.square(np.diff(means)).mean()
            expected_distance += 2 * means.var()
    return adjacent_distance <= 0.6 * expected_distance


def infer_label_separator(columns: Columns, name: str, is_multi_label: bool = False) -> str | None:
    """Return the separator that splits the column's values into combinations of fewer labels, if there is one."""
    if columns.profile.is_numeric(name):
        return None
    values, _ = columns.profile.table.factorize_column(name, range(1))
    separators = ["\n", ";", "|", ","]
    if is_multi_label or _MULTI_LABEL_WORDS & set(split_name_into_words(name)):
        separators.append(" ")  # Class names contain spaces too, so this needs other evidence.
    for separator in separators:
        label_lists = [split_labels(value, separator) for value in values]
        # In a class name such as "Paris, France", a component never occurs both first and later.
        first_labels = {labels[0] for labels in label_lists if labels}
        later_labels = {label for labels in label_lists for label in labels[1:]}
        if len(first_labels | later_labels) < len(values) and first_labels & later_labels:
            return separator
    list_lengths = find_list_lengths(values)
    # Lists of one length are classes: a single label, or an interval such as [0, 10].
    return "," if len(list_lengths) > 1 or (list_lengths and is_multi_label) else None
