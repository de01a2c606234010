"""Aligning per-label values with the label order of a previous model."""

from collections.abc import Sequence


def align_label_values(
    labels: Sequence[object], values: Sequence[float], reference_labels: Sequence[object]
) -> list[float] | None:
    """Return the `values` of `labels` in the order of `reference_labels`, with 0 for one missing from `labels`.

    Labels are matched as strings, first exactly and then ignoring case. Returns None if a label has no unique match.
    """
    for normalize_label in (str, lambda label: str(label).casefold()):
        values_by_name = dict(zip(map(normalize_label, labels), values, strict=True))
        reference_names = list(map(normalize_label, reference_labels))
        are_names_unique = len(values_by_name) == len(labels) and len(set(reference_names)) == len(reference_names)
        if are_names_unique and values_by_name.keys() <= set(reference_names):
            return [values_by_name.get(name, 0.0) for name in reference_names]
    return None
