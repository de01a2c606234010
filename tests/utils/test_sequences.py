"""Operations on strings and on lists of tokens."""

from hypothesis import given
from hypothesis import strategies as st

from trainer_cli.utils.sequences import find_common_prefix


@given(st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=4))
def test_common_prefix_is_the_longest_shared_one(sequences):
    prefixes = [sequences[0][:length] for length in range(len(sequences[0]) + 1)]
    shared_prefixes = [prefix for prefix in prefixes if all(other[: len(prefix)] == prefix for other in sequences)]
    assert find_common_prefix(sequences) == shared_prefixes[-1]
