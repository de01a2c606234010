"""Hashes of a table's rows that do not depend on its column order or formatting."""

from collections.abc import Iterable, Mapping

import numpy as np

from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.layout import normalize_name

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # An odd constant that mixes every bit into the high bits.
_SIGNATURE_GROUP_COUNT = 4


def hash_columns(columns: Columns, column_types: Mapping[str, str]) -> np.ndarray:
    """Return a uint64 hash of each row. Raises InputError if a column is missing, or cannot be read as its type."""
    names = sorted(column_types, key=normalize_name)
    return _combine_hashes((columns[name].compute_digests(column_types[name]) for name in names), len(columns.rows))


def compute_signatures(columns: Columns, column_types: Mapping[str, str]) -> list[np.ndarray]:
    """Return hashes of each row, of which one survives an edit of any one cell, and the last survives most rounding.

    The columns are dealt into groups, and each of the former hashes omits one group.
    """
    names = sorted(column_types, key=normalize_name)
    group_count = min(len(names), _SIGNATURE_GROUP_COUNT)
    group_hashes = [
        hash_columns(columns, {name: column_types[name] for name in names[start::group_count]})
        for start in range(group_count)
    ]
    row_count = len(columns.rows)
    signatures = [
        _combine_hashes(group_hashes[:index] + group_hashes[index + 1 :], row_count) for index in range(group_count)
    ]
    rounded_hashes = (_hash_rounded_cells(columns, name, column_types[name]) for name in names)
    return [*signatures, _combine_hashes(rounded_hashes, row_count)]


def _hash_rounded_cells(columns: Columns, name: str, column_type: str) -> np.ndarray:
    """Return the cells' hashes, with numbers in bins of 0.1 whose edges are not round numbers."""
    if column_type != "number":
        return columns[name].compute_digests(column_type)
    values = np.nan_to_num(columns[name].numbers().astype(np.float64), nan=-1e30).clip(-1e38, 1e38)
    return (np.floor(values * 10 + 0.445) + 0).view(np.uint64) >> np.uint64(20)


def _combine_hashes(hash_arrays: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    digests = np.zeros(row_count, np.uint64)
    for hashes in hash_arrays:
        digests ^= digests >> np.uint64(29)
        digests ^= hashes
        digests *= _HASH_MULTIPLIER
    return digests
