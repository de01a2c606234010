"""Integer keys that are equal for duplicate texts, and the groups of rows that share one."""

from collections.abc import Iterable

import numpy as np

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.utils.digests import hash_strings

TEXT_KEYS_FIELD = "text_keys"  # In a batch: the key of each of a sample's texts, with its anchor or query first.
ABSENT_KEY = 0  # Pads the keys of a sample that has fewer negatives than others.


def compute_text_keys(texts: Iterable[str]) -> np.ndarray:
    """Return an int64 key for each text. It ignores letter case and spacing, and is never `ABSENT_KEY`."""
    return hash_strings(map(normalize_name, texts)).view(np.int64) | 1


def find_foreign_negatives(keys: np.ndarray, split_rows: np.ndarray) -> np.ndarray:
    """Return a mask over `keys` of the negatives in `split_rows` whose text belongs to a row outside that split.

    A text belongs to the first row that has it as anchor or positive, or else to the first that has it as a negative.
    """
    negatives = keys[:, 2:]
    distinct_keys, first_indices = np.unique(np.concatenate([keys[:, :2], negatives], axis=None), return_index=True)
    rows = np.arange(len(keys))
    owner_rows = np.concatenate([rows.repeat(2), rows.repeat(negatives.shape[1])])[first_indices]
    is_in_split = np.isin(rows, split_rows)
    is_foreign = ~is_in_split[owner_rows[np.searchsorted(distinct_keys, negatives)]] & (negatives != ABSENT_KEY)
    return np.pad(is_foreign & is_in_split[:, None], ((0, 0), (2, 0)))
