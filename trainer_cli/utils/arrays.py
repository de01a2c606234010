"""Array operations that numpy does not provide."""

import numpy as np


def count_previous_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each element of the 1-D array `values`, how many equal elements precede it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def factorize_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's index among the sorted distinct values of the 1-D array `values`, and their counts.

    The results are those of `np.unique`, but small integers are counted instead of sorted.
    """
    if values.dtype.kind != "i" or not len(values) or values.min() < 0 or values.max() >= len(values):
        return np.unique(values, return_inverse=True, return_counts=True)[1:]
    counts = np.bincount(values)
    return ((counts > 0).cumsum() - 1)[values], counts[counts > 0]


def find_connected_rows(keys: np.ndarray) -> np.ndarray:
    """Return a group index for each row of `keys`. Rows that share a nonzero key, even transitively, get one."""
    parents = list(range(len(keys)))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    rows, columns = np.nonzero(keys)
    _, first_indices, key_indices = np.unique(keys[rows, columns], return_index=True, return_inverse=True)
    first_rows = rows[first_indices[key_indices]]
    is_shared = rows != first_rows
    for row, first_row in zip(rows[is_shared].tolist(), first_rows[is_shared].tolist(), strict=True):
        parents[find_root(row)] = find_root(first_row)
    return np.array([find_root(row) for row in range(len(keys))])
