"""Array operations, against their numpy equivalents."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli.utils.arrays import factorize_values


@given(st.lists(st.integers(-1, 8), max_size=30), st.sampled_from(["int8", "int64", "float32"]))
def test_factorize_values_equals_unique(values, dtype):
    array = np.array(values, dtype)
    _, expected_indices, expected_counts = np.unique(array, return_inverse=True, return_counts=True)
    indices, counts = factorize_values(array)
    assert indices.tolist() == expected_indices.tolist()
    assert counts.tolist() == expected_counts.tolist()
