"""Finding the codes for missing values in numeric features, which `trainer init` writes as `missing_values`."""

from typing import Any

import numpy as np

from trainer_cli.domains.tabular.encoders.sentinel_values import (
    compute_plausible_range,
    find_feature_codes,
    is_conventional_sentinel,
    is_out_of_bounds,
)
from trainer_cli.domains.tabular.labelled_table import LabelledTable


def find_missing_value_markers(table: LabelledTable) -> dict[str, list[Any]]:
    """Return the markers of each numeric feature that has such codes, and that `missing_values` does not name."""
    markers = {}
    for name, column_type in table.column_types.items():
        column = table.columns[name]
        if column_type != "number" or column.has_declared_missing_values or column.get_unit():
            continue
        values = column.numbers()
        is_marker = np.isin(values, find_feature_codes(values[table.rows]))
        if not is_marker.any():
            continue
        # Naming a column disables the encoder's own detection, so its other sentinels must be listed too.
        is_outlier = is_out_of_bounds(values, compute_plausible_range(values[~is_marker])) & ~is_marker
        if is_conventional_sentinel(values[is_outlier]).all():
            texts = sorted({text.strip() for text in column.read_strings()[is_marker | is_outlier]})
            markers[name] = list(dict.fromkeys(map(_parse_marker, texts)))
    return markers


def _parse_marker(text: str) -> int | str:
    integer_text = text.removesuffix(".0")
    return int(integer_text) if integer_text.removeprefix("-").isdecimal() else text
