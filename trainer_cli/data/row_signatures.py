"""Secondary hashes that identify a row after an edit or a rename has changed its own hash."""

import numpy as np

SIGNATURE_DTYPE = np.dtype("<u4")
NO_SIGNATURE = 0
MAX_SIGNED_ROWS = 200_000  # Each checkpoint stores the signatures.
_MIN_UNIQUE_FRACTION = 0.95  # A signature that repeats more often than this allows would match new rows by chance.


def to_signatures(hashes: np.ndarray) -> np.ndarray:
    """Return the stored form of uint64 `hashes`, which is never `NO_SIGNATURE`."""
    return (hashes >> np.uint64(32)).astype(SIGNATURE_DTYPE).clip(min=1)


def match_signatures(
    recorded_signatures: np.ndarray, requested_signatures: np.ndarray, is_candidate: np.ndarray, is_exact: bool
) -> np.ndarray:
    """Return the index of a recorded row that shares a signature with each requested row, or -1.

    Both arrays have a column for each type of signature. Only rows in the mask `is_candidate` are matched. Unless
    `is_exact` states that a signature covers a full row, that type's recorded values must be nearly unique.
    """
    matches = np.full(len(requested_signatures), -1)
    for recorded_keys, requested_keys in zip(recorded_signatures.T, requested_signatures.T, strict=True):
        is_signed = recorded_keys != NO_SIGNATURE
        if not is_exact and len(np.unique(recorded_keys[is_signed])) < _MIN_UNIQUE_FRACTION * is_signed.sum():
            continue
        candidate_indices = np.flatnonzero(is_candidate & is_signed)
        keys, first_indices = np.unique(recorded_keys[candidate_indices], return_index=True)
        is_match = (matches < 0) & np.isin(requested_keys, keys)
        matches[is_match] = candidate_indices[first_indices[np.searchsorted(keys, requested_keys[is_match])]]
    return matches
