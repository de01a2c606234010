"""The conventional names of the arrays in an .npz file, such as `X` and `y`, or Keras' `x_train` and `y_test`."""

import re
from collections.abc import Iterable

import numpy as np

from trainer_cli.data.split_names import parse_split_name

GROUP_NAMES = ("groups", "group", "subject", "subjects", "subject_id", "patient_id")
_ROLE_PATTERNS = {"input": r"x|inputs?|images?|features|data", "target": r"y|targets?|labels?"}


def find_subsets(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return the array names of each subset by role. A subset is `train`, `val`, `test`, or "" if it is unnamed.

    The result is empty if two arrays have one role, and omits a subset without inputs.
    """
    subsets: dict[str, dict[str, str]] = {}
    for name in names:
        for role, pattern in _ROLE_PATTERNS.items():
            subset = _parse_subset(name, pattern)
            if subset is not None and subsets.setdefault(subset, {}).setdefault(role, name) != name:
                return {}
    subsets = {subset: roles for subset, roles in subsets.items() if "input" in roles}
    if len(subsets) > 1 and "train" not in subsets:  # As in `X`, `y` and `X_test`.
        return {subset or "train": roles for subset, roles in subsets.items()}
    return subsets


def name_positional_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the unnamed arrays of `np.savez` by role, if their shapes show the roles, and otherwise `arrays`."""
    if arrays.keys() == {"arr_0"}:
        return {"input": arrays["arr_0"]}
    if arrays.keys() == {"arr_0", "arr_1"}:
        targets, inputs = sorted(arrays.values(), key=np.size)
        if inputs.shape[:1] == (targets.size,) == targets.shape[:1] and inputs.size > targets.size:
            return {"input": inputs, "target": targets}
    return arrays


def remove_group_subset(name: str, subset: str) -> str:
    """Return `subject` for a name such as `subject_train`, if it has the groups of `subset`, and otherwise `name`."""
    return next((group for group in GROUP_NAMES if _parse_subset(name, group) == subset), name)


def _parse_subset(name: str, role_pattern: str) -> str | None:
    if re.fullmatch(role_pattern, name):
        return ""
    for pattern in (rf"(?:{role_pattern})_?([a-z]+)", rf"([a-z]+?)_?(?:{role_pattern})"):
        if (match := re.fullmatch(pattern, name)) and (subset := parse_split_name(match[1])):
            return subset
    return None
