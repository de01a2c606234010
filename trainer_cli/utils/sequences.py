"""Operations on strings and on lists of tokens."""

from collections.abc import Sequence
from typing import Any, TypeVar

_SequenceT = TypeVar("_SequenceT", str, list[Any], tuple[Any, ...])


def find_common_prefix(sequences: Sequence[_SequenceT]) -> _SequenceT:
    """Return the longest prefix of all `sequences`, of which there must be at least one."""
    first = min(sequences)
    last = max(sequences)  # In lexicographic order, all others are between these two.
    length = next((index for index, item in enumerate(first) if item != last[index]), len(first))
    return first[:length]
