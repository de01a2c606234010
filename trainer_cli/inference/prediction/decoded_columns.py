"""Validating the columns that a task's `decode` returns, and converting their values to Python's types."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer_cli.errors import InputError
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.state.tree import are_scalars

_ARRAY_TYPES = (Tensor, np.ndarray, np.generic)


def convert_columns(columns: Any) -> Columns:
    """Return the result of a custom `decode` as lists, since the text of a tensor or an array omits digits and items.

    Raise `InputError` if it is not a mapping of sequences.
    """
    if not isinstance(columns, Mapping) or not columns:
        actual = "an empty mapping" if isinstance(columns, Mapping) else f"a {type(columns).__name__}"
        raise InputError(f'`decode` returned {actual}. Return columns by name, such as {{"prediction": values}}.')
    return {str(name): _convert_column(name, values) for name, values in columns.items()}


def _convert_column(name: str, values: Any) -> list[Any]:
    rows = values.tolist() if isinstance(values, _ARRAY_TYPES) else values
    if not isinstance(rows, list | tuple):
        raise InputError(
            f"`decode` returned a {type(rows).__name__} for the column `{name}`. "
            "Return a list, a tensor or an array with one row for each sample."
        )
    if rows is not values or (name == "prediction" and all(isinstance(row, np.ndarray) for row in rows)):
        return list(rows)  # An array for each sample, such as a mask, is written without a conversion.
    return tree_map_only(_ARRAY_TYPES, lambda array: array.tolist(), list(rows), is_leaf=_is_scalar_list)


def _is_scalar_list(value: Any) -> bool:
    return type(value) is list and are_scalars(value)


def align_columns(columns: Columns, names: list[str], sample_count: int) -> Columns:
    """Return `columns` in the order of `names`. Raise `InputError` if it has other names or row counts."""
    if columns.keys() != set(names):
        raise InputError(
            f"`decode` returned the columns {names} for one batch and {list(columns)} for another. "
            "Return the same columns for every batch, with None for a missing value."
        )
    for name, values in columns.items():
        if len(values) != sample_count:
            raise InputError(
                f"The column `{name}` has {len(values)} rows for {sample_count} samples. "
                "Define a `decode` method on the task that returns one row for each sample."
            )
    return {name: columns[name] for name in names}
