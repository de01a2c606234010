"""Detection of columns that leak the target."""

import math

import numpy as np

from trainer_cli.data.tables.column import Column, Columns
from trainer_cli.data.target_similarity import TargetValues

_MIN_EXPECTED_OVERLAP = 5  # Of two independent indicators, in rows.
MAX_SAMPLE_ROWS = 5000
_MIN_ROWS = 50
_MIN_PRESENT_ROWS = 10


def count_classes_with_values(column: Column, column_type: str, rows: np.ndarray, targets: TargetValues) -> int:
    """Return the number of classes that have values in most of their `rows` if no other class has any, or else 0.

    Such a column, like a cancellation or payment date, is written after the outcome is known.
    """
    present_targets = targets.values[column.get_presence_mask(column_type)[rows]]
    if not _MIN_PRESENT_ROWS <= len(present_targets) < len(rows):
        return 0
    present_classes = np.unique(present_targets)
    _, empty_class_sizes = np.unique(targets.values[~np.isin(targets.values, present_classes)], return_counts=True)
    if len(present_classes) > 1 and empty_class_sizes.max(initial=0) < _MIN_PRESENT_ROWS:
        return 0
    row_count = len(rows) - empty_class_sizes.sum()
    log_chance_probability = len(present_targets) * np.log(row_count / len(rows))
    is_leak = len(present_targets) >= 0.8 * row_count and log_chance_probability < np.log(1e-6)
    return len(present_classes) if is_leak else 0


def is_renamed_target(column: Column, rows: np.ndarray, targets: TargetValues) -> bool:
    """Return whether the column's values correspond one-to-one to the classes of `rows`, beyond chance."""
    _, class_indices, class_sizes = np.unique(targets.values, return_inverse=True, return_counts=True)
    categories, category_indices = column.read_categories()
    keys = np.unique(categories, return_inverse=True)[1][category_indices[rows]]
    class_keys = np.zeros(len(class_sizes), np.int64)
    class_keys[class_indices] = keys
    if (class_keys[class_indices] != keys).any() or len(np.unique(class_keys)) < len(class_sizes):
        return False
    log_chance_probability = math.lgamma(len(class_sizes) + 1) + (class_sizes * np.log(class_sizes / len(rows))).sum()
    return bool(log_chance_probability < np.log(1e-6) and len(rows) >= 2 * len(class_sizes))


def determines_target(column: Column, column_type: str, rows: np.ndarray, targets: TargetValues) -> bool:
    """Return whether `rows` that are adjacent when sorted by this column have nearly identical targets."""
    if len(rows) < _MIN_ROWS:
        return False
    if column_type == "category":
        _, sort_keys = column.read_categories()
    elif column_type == "number":
        sort_keys = column.numbers()
    elif column_type == "date":
        sort_keys = column.read_dates()
    else:
        return False
    return targets.compute_neighbor_similarity(sort_keys[rows]) >= (0.97 if targets.is_categorical else 0.998)


def are_indicators_of_one_variable(columns: Columns, name: str, target_name: str) -> bool:
    """Return whether both are one-hot columns such as `grade_a` and `grade_b`, which are never set in the same row."""
    prefix = target_name.rpartition("_")[0]
    if not (prefix and name.startswith(f"{prefix}_")):
        return False
    masks = []
    for column_name in (name, target_name):
        categories, category_indices = columns[column_name].read_categories()
        if set(categories) not in ({"0", "1"}, {"false", "true"}):
            return False
        masks.append(np.isin(categories, ("1", "true"))[category_indices])
    expected_overlap = masks[0].mean() * masks[1].sum()
    return bool(expected_overlap >= _MIN_EXPECTED_OVERLAP and not (masks[0] & masks[1]).any())
