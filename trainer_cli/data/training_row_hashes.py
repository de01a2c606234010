"""A record of the rows that a model has trained on, so that a run initialized from it does not validate on them."""

import base64
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict

from trainer_cli.data import row_signatures
from trainer_cli.data.splits import NO_FOLD, Population
from trainer_cli.errors import InputError
from trainer_cli.utils.arrays import count_previous_occurrences
from trainer_cli.utils.digests import digest_values

UNSEEN = -2  # The fold of a row that no previous model has trained on, which may be assigned to any split.
_RECORD_DTYPE = np.dtype([("key", "<u4"), ("fold", "<i2")])
_KEY_DTYPE = np.dtype("<u4")
OVERLAP_TOLERANCE = 0.02  # Published data sets have about this fraction of test rows among their training rows.
_MIN_IDENTIFYING_ROWS = 20
_MIN_DISTINCT_FRACTION = 0.95  # If at least this fraction of the rows differ, equal rows are treated as duplicates.


def encode_array(array: np.ndarray) -> str:
    """Return the array's bytes in base64."""
    return base64.b64encode(array.tobytes()).decode()


def decode_array(text: str, dtype: np.dtype) -> np.ndarray:
    """Return the 1-D array that `encode_array` encoded."""
    return np.frombuffer(base64.b64decode(text), dtype)


class RowHashInfo(BaseModel):
    """The definition and coverage of a model's training row hashes. The field names are stored keys."""

    model_config = ConfigDict(extra="forbid")

    columns: dict[str, str] | None = None  # For a table, the type of each hashed column.
    position_digest: str | None = None  # Identifies data without content hashes, whose rows are recorded by index.
    is_complete: bool = True  # Whether the record has the training rows of every ancestor.
    group_hashes: str | None = None  # Under a group split, the groups that were trained on.
    row_count: int = 0  # The number of leading records that are the rows of this model's source, in order.
    target_digest: str | None = None  # `_digest_targets` of those rows.
    signatures: str | None = None  # For each record, the secondary hashes of `row_signatures`.

    def has_same_definition(self, other_hash_info: "RowHashInfo") -> bool:
        """Return whether `other_hash_info` defines the same row hash function."""
        return self.columns == other_hash_info.columns and self.position_digest == other_hash_info.position_digest

    def has_same_leading_targets(self, population: Population) -> bool:
        """Return whether `population` starts with the recorded targets, which identifies the rows despite any edits."""
        return self.target_digest is not None and self.target_digest == _digest_targets(population, self.row_count)

    def hash_recorded_columns(self, population: Population) -> np.ndarray | None:
        """Return each row's hash over `columns`, or None if `population` is not a table in which they can be read."""
        return _hash_columns(population, self.columns) if self.columns else None

    def compute_signatures(self, population: Population) -> np.ndarray | None:
        """Return the signatures of `population` over `columns`, or None if it has none or too many rows."""
        if not population.signatures or population.count > row_signatures.MAX_SIGNED_ROWS:
            return None
        try:
            return row_signatures.to_signatures(population.signatures(self.columns or {}))
        except InputError:
            return None

    def decode_signatures(self, record_count: int) -> np.ndarray | None:
        """Return the stored signatures with a row for each of `record_count` records, or None if there are none."""
        if not self.signatures:
            return None
        return decode_array(self.signatures, row_signatures.SIGNATURE_DTYPE).reshape(record_count, -1)

    def match_changed_rows(self, population: Population, is_candidate: np.ndarray) -> np.ndarray:
        """Return the index of the record in the mask `is_candidate` that each row is a changed version of, or -1."""
        recorded_signatures = self.decode_signatures(len(is_candidate))
        requested = (
            self.compute_signatures(population) if recorded_signatures is not None and is_candidate.any() else None
        )
        if recorded_signatures is None or requested is None or recorded_signatures.shape[1] != requested.shape[1]:
            return np.full(population.count, -1)
        return row_signatures.match_signatures(
            recorded_signatures, requested, is_candidate, is_exact=bool(population.files)
        )

    def count_rows_in_trained_groups(self, population: Population, group_column: str) -> int:
        """Return how many rows of `population` have a value in `group_column` that `group_hashes` contains."""
        hashes = _hash_columns(population, {group_column: "category"})
        if hashes is None or not self.group_hashes:
            return 0
        return int(np.isin(hashes >> np.uint64(32), decode_array(self.group_hashes, _KEY_DTYPE)).sum())


def hash_population(population: Population, fingerprint: str) -> tuple[np.ndarray, RowHashInfo]:
    """Return each row's uint64 hash, and the hash definition. `fingerprint` identifies the source's contents."""
    if population.row_hashes is None:
        hashes = np.arange(population.count, dtype=np.uint64) << np.uint64(32)
        return hashes, RowHashInfo(position_digest=digest_values(fingerprint, population.count))
    columns = population.feature_columns() if population.feature_columns else None
    target_digest = _digest_targets(population, population.count)
    return population.row_hashes(), RowHashInfo(
        columns=columns, row_count=population.count, target_digest=target_digest
    )


def _digest_targets(population: Population, row_count: int) -> str | None:
    """Return a digest of the first `row_count` targets, or None if they are too few, sorted or periodic."""
    if population.target_values is None or not _MIN_IDENTIFYING_ROWS <= row_count <= population.count:
        return None
    targets = population.target_values()[:row_count].astype(np.float32)
    is_sorted = np.count_nonzero(np.diff(targets)) < min(_MIN_IDENTIFYING_ROWS, row_count / 4)
    is_periodic = any(
        np.array_equal(targets[period:], targets[:-period]) for period in np.flatnonzero(targets == targets[0])[1:2]
    )
    return None if is_sorted or is_periodic else xxhash.xxh3_64_hexdigest(targets.tobytes())


def encode_group_hashes(population: Population, group_column: str, row_indices: np.ndarray) -> str | None:
    """Return the encoded hashes of the groups of the rows at `row_indices`, for `RowHashInfo.group_hashes`."""
    hashes = _hash_columns(population, {group_column: "category"})
    return None if hashes is None else encode_array(np.unique(hashes[row_indices] >> np.uint64(32)).astype(_KEY_DTYPE))


def _hash_columns(population: Population, columns: dict[str, str]) -> np.ndarray | None:
    try:
        return population.hash_columns(columns) if population.hash_columns else None
    except InputError:
        return None


@dataclass(frozen=True)
class TrainingRowHashes:
    """For each row, a 32-bit hash and the fold model that held it out, or `NO_FOLD` if all models trained on it."""

    records: np.ndarray

    @classmethod
    def from_hashes(cls, row_hashes: np.ndarray, folds: np.ndarray) -> Self:
        """Build the record from each row's uint64 hash and fold."""
        records = np.empty(len(row_hashes), _RECORD_DTYPE)
        records["key"] = row_hashes >> np.uint64(32)
        records["fold"] = folds
        return cls(records)

    @classmethod
    def from_base64(cls, text: str) -> Self:
        """Decode the result of `encode_array(records)`."""
        return cls(decode_array(text, _RECORD_DTYPE))

    def get_folds(self, row_hashes: np.ndarray) -> np.ndarray:
        """Return the recorded fold of each row, or `UNSEEN`. Duplicate rows are matched in order of occurrence.

        An additional duplicate of a recorded row gets its fold, unless duplicates are frequent in `records`.
        """
        keys = row_hashes >> np.uint64(32)
        recorded_indices, requested_indices = self._match_keys(keys)
        folds = np.full(len(row_hashes), UNSEEN, np.int16)
        distinct_keys, first_indices = np.unique(self.records["key"], return_index=True)
        if len(distinct_keys) >= _MIN_DISTINCT_FRACTION * len(self.records):
            is_duplicate = np.isin(keys, distinct_keys)
            original_indices = first_indices[np.searchsorted(distinct_keys, keys[is_duplicate])]
            folds[is_duplicate] = self.records["fold"][original_indices]
        folds[requested_indices] = self.records["fold"][recorded_indices]
        return folds

    def get_edited_row_folds(self, row_hashes: np.ndarray, row_count: int, has_same_order: bool) -> np.ndarray:
        """Return the fold of the record that each row replaces among the first `row_count`, or `UNSEEN`.

        An edit or a rounded export changes a row's hash. As in a diff, it then replaces the record at its offset from
        the surrounding unchanged rows, or with `has_same_order` the record at its own index.
        """
        recorded_indices, requested_indices = self._match_keys(row_hashes >> np.uint64(32))
        row_indices = np.arange(len(row_hashes))
        record_indices = row_indices
        is_replacement = np.full(len(row_hashes), has_same_order)
        if len(requested_indices) > 1 and not has_same_order:
            order = np.argsort(requested_indices)
            offsets = (recorded_indices - requested_indices)[order]
            # The two unchanged rows around each row must agree. At either end, those are the nearest two.
            next_anchors = np.searchsorted(requested_indices[order], row_indices).clip(1, len(offsets) - 1)
            record_indices = row_indices + offsets[next_anchors]
            is_replacement = offsets[next_anchors - 1] == offsets[next_anchors]
        is_replacement &= (record_indices >= 0) & (record_indices < row_count)
        folds = np.full(len(row_hashes), UNSEEN, np.int16)
        folds[is_replacement] = self.records["fold"][record_indices[is_replacement]]
        return folds

    def get_trained_keys(self, has_folds: bool) -> np.ndarray:
        """Return the keys of the rows that any weights have trained on."""
        return self.records["key"] if has_folds else self.records["key"][self.records["fold"] == NO_FOLD]

    def find_absent_records(self, row_hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the records that match none of `row_hashes`."""
        is_absent = np.ones(len(self.records), bool)
        is_absent[self._match_keys(row_hashes >> np.uint64(32))[0]] = False
        return is_absent

    def _match_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the matching pairs: in `records`, and in `keys`."""
        _, recorded_indices, requested_indices = np.intersect1d(
            _make_keys_unique(self.records["key"]), _make_keys_unique(keys), assume_unique=True, return_indices=True
        )
        return recorded_indices, requested_indices


def hash_comparable_rows(hash_info: RowHashInfo | None, population: Population) -> np.ndarray | None:
    """Return the row hashes of `population` under the hash definition in `hash_info`, or None if it does not apply."""
    if hash_info and hash_info.columns:
        return hash_info.hash_recorded_columns(population)
    return population.row_hashes() if population.row_hashes and not (hash_info and hash_info.position_digest) else None


def count_trained_rows(
    encoded_record: str, hash_info: RowHashInfo | None, population: Population, has_folds: bool
) -> int:
    """Return how many rows of `population` a model with this record trained on, or 0 if chance explains them.

    A new row equals a training row about as often as a training row equals another one.
    """
    row_hashes = hash_comparable_rows(hash_info, population)
    training_rows = TrainingRowHashes.from_base64(encoded_record)
    trained_keys = training_rows.get_trained_keys(has_folds)
    if row_hashes is None or not len(trained_keys):
        return 0
    if hash_info and hash_info.signatures and population.files:  # Files are not equal by chance.
        is_trained = has_folds | (training_rows.records["fold"] == NO_FOLD)
        copy_count = int((hash_info.match_changed_rows(population, is_trained) >= 0).sum())
        if copy_count > 1 + OVERLAP_TOLERANCE * population.count:
            return copy_count
    keys, key_counts = np.unique(trained_keys, return_counts=True)
    duplicate_rate = key_counts[key_counts > 1].sum() / len(trained_keys)
    standard_error = np.sqrt(duplicate_rate * (1 - duplicate_rate) * (1 / len(row_hashes) + 2 / len(trained_keys)))
    match_count = int(np.isin(row_hashes >> np.uint64(32), keys).sum())
    excess_count = match_count - (duplicate_rate + 3 * standard_error + OVERLAP_TOLERANCE) * len(row_hashes)
    return match_count if excess_count > 1 else 0


def _make_keys_unique(keys: np.ndarray) -> np.ndarray:
    """Combine each 32-bit key with the number of its previous occurrences."""
    return keys.astype(np.uint64) << np.uint64(32) | count_previous_occurrences(keys).astype(np.uint64)


def merge_fold_assignments(previous_folds: np.ndarray, new_folds: np.ndarray, group_keys: np.ndarray) -> np.ndarray:
    """Return each row's fold: its group's previous fold, or the one in `new_folds` if the entire group is `UNSEEN`.

    A group whose rows had different folds gets `NO_FOLD`.
    """
    group_indices = np.unique(group_keys, return_inverse=True)[1]
    group_count = group_indices.max() + 1
    is_seen = previous_folds != UNSEEN
    min_folds = np.full(group_count, 2**15)
    max_folds = np.full(group_count, UNSEEN)
    np.minimum.at(min_folds, group_indices[is_seen], previous_folds[is_seen])
    np.maximum.at(max_folds, group_indices[is_seen], previous_folds[is_seen])
    group_folds = np.where(min_folds == max_folds, min_folds, NO_FOLD)
    return np.where(max_folds[group_indices] == UNSEEN, new_folds, group_folds[group_indices])
