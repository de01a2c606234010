"""Assigning the rows of the training source to validation, or to folds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from trainer_cli.builders.data import components
from trainer_cli.builders.data.ancestor import Ancestor
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.config.schema import GroupSplit, SplitChoice, SplitMethod, TimeSplit, TrainerConfig
from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY
from trainer_cli.data.row_signatures import NO_SIGNATURE
from trainer_cli.data.rows import ArrayRows, Rows
from trainer_cli.data.schema import TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.splits import NO_FOLD, Folds, Population, Split, Splitter, TimeSplitter
from trainer_cli.data.time_split_summary import LastValueForecast, TimeSeries, TimeSplitSummary, find_time_series
from trainer_cli.data.training_row_hashes import (
    UNSEEN,
    RowHashInfo,
    TrainingRowHashes,
    decode_array,
    encode_array,
    encode_group_hashes,
    hash_population,
    merge_fold_assignments,
)
from trainer_cli.errors import InputError
from trainer_cli.utils.log import log

_FOLD_DTYPE = np.dtype("<i2")  # The stored dtype of a fold assignment.


@dataclass(frozen=True)
class _InheritedRecords:
    """The records of the rows that only ancestors have, with their signatures if those were stored."""

    records: np.ndarray
    signatures: np.ndarray | None

    def append_signatures_to(self, signatures: np.ndarray) -> np.ndarray:
        shape = (len(self.records), signatures.shape[1])
        if self.signatures is None or self.signatures.shape != shape:
            return np.concatenate([signatures, np.full(shape, NO_SIGNATURE, signatures.dtype)])
        return np.concatenate([signatures, self.signatures])


class ValidationSplit:
    """Computes the split on first use, and excludes an ancestor model's training rows from validation."""

    def __init__(
        self,
        config: TrainerConfig,
        get_source: Callable[[], Source],
        get_target_kind: Callable[[], TargetKind],
        is_refit: bool,
    ) -> None:
        """Create a lazy split. `get_source` is called on first use, since inference often needs no source.

        With `is_refit`, no row is held out, and under cross-validation every fold model trains on every row.
        """
        self.holds_out = config.data.holds_out and not is_refit
        self._is_refit = is_refit
        self._config = config
        self._data_config = config.data
        self._seed = components.get_split_seed(config)
        self._get_source = get_source
        self._get_target_kind = get_target_kind
        self.method = None if config.data.split == "auto" else config.data.split
        self.training_row_hashes: str | None = None
        self.row_hash_info: RowHashInfo | None = None
        self.inherited_folds: str | None = None
        self._ancestor_name = "the initial model"
        self._unverified_split_error: InputError | None = None

    def inherit_method(self, previous_preprocessing: Preprocessing) -> None:
        """Use a previous model's split method, unless `data.split` names one."""
        self.method = self.method or previous_preprocessing.split

    def load_preprocessing(self, saved_model: Preprocessing) -> None:
        self.inherit_method(saved_model)
        self.training_row_hashes = saved_model.training_row_hashes
        self.row_hash_info = saved_model.row_hash_info
        self.inherited_folds = saved_model.initial_folds

    def add_to_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Return a copy of `preprocessing` with the fields that `load_preprocessing` reads set from this split."""
        return replace(
            preprocessing,
            split=self.method,
            training_row_hashes=self.training_row_hashes,
            row_hash_info=self.row_hash_info,
            initial_folds=self.inherited_folds,
        )

    def release_population(self) -> None:
        """Free the cached population, which may reference a table's raw values."""
        vars(self).pop("_population", None)

    @cached_property
    def split(self) -> Split:
        """The training and held-out row indices. Under cross-validation, and for a stream, no rows are held out."""
        row_indices = np.arange(self._population.count)
        fraction = self._data_config.val_fraction
        if self._is_refit:
            self._resolve_method()  # It determines which of a table's columns are features.
        elif fraction and self._get_source().is_stream:  # A stream's sample already excludes the held-out rows.
            self._check_method_for_stream()
        elif fraction:
            row_folds = np.full(len(row_indices), NO_FOLD)
            row_folds[self._splitter.split(self._population, fraction).held_out] = 0
            is_held_out = self._apply_inherited_folds(row_folds, 1) == 0
            return Split(row_indices[~is_held_out], row_indices[is_held_out])
        training_indices = row_indices[: len(self.folds.row_folds)] if self._data_config.folds else row_indices
        return Split(training_indices, row_indices[:0])

    @cached_property
    def folds(self) -> Folds:
        fold_count = self._data_config.folds or 0
        if self._is_refit:
            row_count = self._population.count
            return Folds(np.full(row_count, NO_FOLD), [np.arange(row_count)] * fold_count)
        row_folds = self._splitter.build_folds(self._population, fold_count).row_folds
        return self._splitter.build_folds_from_assignment(
            self._apply_inherited_folds(row_folds, fold_count), fold_count
        )

    @cached_property
    def time_series(self) -> TimeSeries | None:
        """The series of a table of numeric targets that is split by time. Read it before `release_population`."""
        if not (isinstance(self._splitter, TimeSplitter) and self._get_target_kind() == "numbers"):
            return None
        get_column_types = getattr(self._get_source(), "get_column_types", None)
        return get_column_types and find_time_series(self._population, self._splitter.columns, get_column_types())

    def summarize_time_split(self, rows: Rows) -> TimeSplitSummary | None:
        """Return the summary for the training source's `rows`, or None if they are not split by time."""
        if not isinstance(self._splitter, TimeSplitter):
            return None
        splits = [self.split]
        if self._data_config.folds:
            splits = [
                Split(training_rows, np.flatnonzero(self.folds.row_folds == fold))
                for fold, training_rows in enumerate(self.folds.training_indices)
            ]
        series = self.time_series
        if series is None or not isinstance(rows, ArrayRows):
            return TimeSplitSummary(len(splits[-1].held_out))
        targets = torch.as_tensor(rows.arrays["target"]).cpu().double().numpy().reshape(len(rows), -1)
        weights = torch.as_tensor(rows.arrays.get(SAMPLE_WEIGHT_KEY, np.ones(len(rows)))).cpu().double().numpy()
        held_out = np.concatenate([split.held_out for split in splits])
        predictions = np.concatenate([series.compute_last_values(targets, *split) for split in splits])
        name = f"the last value of each {' and '.join(series.columns)}" if series.columns else "the last value"
        forecast = LastValueForecast(name, predictions, targets[held_out], weights[held_out])
        return TimeSplitSummary(len(splits[-1].held_out), forecast, (series, targets) if len(splits) == 1 else None)

    def record_training_rows(self, ancestor: Ancestor | None, fingerprint: str) -> None:
        """Split the rows, excluding the training rows of `ancestor` from validation, and record their hashes.

        `fingerprint` identifies the contents of the training source. Call `check_no_leak` afterwards.
        """
        if self._get_source().is_stream:
            if ancestor:
                self._require_same_split_or_unseen_data(ancestor)
            return
        row_hashes, hash_info = hash_population(self._population, fingerprint)
        inherited = self._inherit_training_rows(ancestor, row_hashes, hash_info) if ancestor else None
        if self._data_config.folds:
            row_folds = self.folds.row_folds
        else:
            row_folds = np.full(len(row_hashes), NO_FOLD)
            row_folds[self.split.held_out] = 0
        if self._data_config.holds_out and isinstance(self.method, GroupSplit):
            hash_info.group_hashes = encode_group_hashes(self._population, self.method.group, self.split.training)
        records = TrainingRowHashes.from_hashes(row_hashes, row_folds).records
        self.training_row_hashes = encode_array(np.concatenate([records, inherited.records]) if inherited else records)
        signatures = hash_info.compute_signatures(self._population)
        if signatures is not None:
            hash_info.signatures = encode_array(inherited.append_signatures_to(signatures) if inherited else signatures)
        self.row_hash_info = hash_info

    def check_no_leak(self) -> None:
        """Raise `InputError` unless the validation rows are disjoint from every ancestor's training rows."""
        if self._unverified_split_error:
            raise self._unverified_split_error

    def _inherit_training_rows(
        self, ancestor: Ancestor, row_hashes: np.ndarray, hash_info: RowHashInfo
    ) -> _InheritedRecords | None:
        """Set `inherited_folds` and `info.is_complete`, and return the records of rows that only ancestors have."""
        self._ancestor_name = ancestor.name
        previous_preprocessing = ancestor.preprocessing
        previous_rows = ancestor.training_rows
        comparable_hashes = ancestor.compute_comparable_hashes(self._population, hash_info, row_hashes)
        if previous_rows is None or comparable_hashes is None:
            hash_info.is_complete = False
            self._require_same_split_or_unseen_data(ancestor)
            return None
        previous_info = previous_preprocessing.row_hash_info or RowHashInfo(columns=hash_info.columns)
        hash_info.is_complete = previous_info.is_complete
        previous_folds = previous_rows.get_folds(comparable_hashes)
        is_absent = previous_rows.find_absent_records(comparable_hashes)
        if ancestor.is_resumed or not self._config.train.data_is_unseen:
            # A file's signature overrides its name and size, which another file may have after a rename.
            has_files = bool(self._population.files)
            matches = previous_info.match_changed_rows(self._population, is_absent | has_files)
            is_only_match = np.bincount(matches + 1)[matches + 1] == 1
            is_changed = (matches >= 0) & ((previous_folds == UNSEEN) | (has_files & is_only_match))
            previous_folds[is_changed] = previous_rows.records["fold"][matches[is_changed]]
            has_same_order = previous_info.has_same_leading_targets(self._population)
            edited_folds = previous_rows.get_edited_row_folds(
                comparable_hashes, previous_info.row_count, has_same_order
            )
            previous_folds = np.where(previous_folds == UNSEEN, edited_folds, previous_folds)
        may_leak = not hash_info.is_complete and (previous_folds == UNSEEN).any()
        if may_leak and self.holds_out and not self._config.train.data_is_unseen:
            self._unverified_split_error = ancestor.create_unverified_split_error(self._config, can_declare_unseen=True)
        previous_folds = self._convert_folds(previous_folds, previous_preprocessing.spec.fold_count)
        if self.holds_out and (previous_folds != UNSEEN).any():
            self.inherited_folds = encode_array(previous_folds.astype(_FOLD_DTYPE))
        absent_records = previous_rows.records[is_absent]
        absent_records["fold"] = self._convert_folds(absent_records["fold"], previous_preprocessing.spec.fold_count)
        is_kept = absent_records["fold"] != UNSEEN
        if previous_info.has_same_definition(hash_info):
            signatures = previous_info.decode_signatures(len(is_absent))
            kept_signatures = None if signatures is None else signatures[is_absent][is_kept]
            return _InheritedRecords(absent_records[is_kept], kept_signatures)
        hash_info.is_complete = hash_info.is_complete and not is_kept.any()  # They cannot be hashed again.
        return None

    def _require_same_split_or_unseen_data(self, ancestor: Ancestor) -> None:
        """Record an error if `ancestor`, whose training rows are unknown, may have trained on validation rows."""
        if not self.holds_out:
            return
        if ancestor.has_same_split:
            self.inherited_folds = ancestor.preprocessing.initial_folds
            return
        can_declare_unseen = not (ancestor.is_resumed or ancestor.has_same_data)
        if not (can_declare_unseen and self._config.train.data_is_unseen):
            self._unverified_split_error = ancestor.create_unverified_split_error(self._config, can_declare_unseen)

    def _convert_folds(self, previous_folds: np.ndarray, previous_fold_count: int | None) -> np.ndarray:
        """Return an ancestor's `previous_folds`, converted to this run's fold count."""
        data = self._data_config
        if previous_fold_count:
            is_reusable = previous_fold_count == data.folds
        else:  # No weights have trained on the held-out rows, which a time split replaces with later ones.
            is_reusable = bool(data.val_fraction) and not isinstance(self._resolve_method(), TimeSplit)
        if is_reusable:
            return previous_folds
        return np.where(previous_folds >= 0, NO_FOLD if previous_fold_count else UNSEEN, previous_folds)

    @cached_property
    def _population(self) -> Population:
        if self._data_config.holds_out:
            self._resolve_method()  # The method may determine what a source's samples are.
        return self._get_source().population(self._get_target_kind())

    @cached_property
    def _splitter(self) -> Splitter:
        return components.build_splitter(self._resolve_method(), self._seed)

    def _resolve_method(self) -> SplitMethod:
        if self.method is None:
            choice = self._get_source().choose_split(self._get_target_kind())
            self.method = choice.method
            if choice.reason:
                log.info(f"data.split is {choice.yaml_value}, because {choice.reason}.")
        self._get_source().set_split_method(self.method)
        return self.method

    def _check_method_for_stream(self) -> None:
        method = self._resolve_method()
        is_supported = method in ("random", "stratified") or self._get_source().is_table
        if isinstance(method, TimeSplit) or method == "near_duplicates" or not is_supported:
            raise InputError(
                f"The shards of data.train cannot be split with data.split={SplitChoice(method).yaml_value}. "
                "Set data.val to the validation shards, or set data.split: random."
            )

    def _apply_inherited_folds(self, row_folds: np.ndarray, fold_count: int) -> np.ndarray:
        """Return `row_folds`, changed so that no row is validated by a model whose ancestor trained on it."""
        if not self.inherited_folds:
            return row_folds
        inherited_folds = decode_array(self.inherited_folds, _FOLD_DTYPE)
        if len(inherited_folds) != len(row_folds):
            raise InputError(
                f"data.train has {len(row_folds):,} rows, but this model's validation split was computed for "
                f"{len(inherited_folds):,}. Restore that data, or specify labelled data with --input."
            )
        merged_folds = merge_fold_assignments(
            inherited_folds, row_folds, self._splitter.get_group_keys(self._population)
        )
        has_empty_fold = not np.isin(np.arange(fold_count), merged_folds).all()
        has_no_training_rows = fold_count == 1 and not merged_folds.any()
        if has_empty_fold or has_no_training_rows:
            key = "folds" if self._data_config.folds else "val_fraction"
            raise InputError(
                f"Too few rows can be held out for data.{key}={getattr(self._data_config, key)}, because "
                f"{self._ancestor_name} has trained on {(inherited_folds == NO_FOLD).sum():,} of the "
                f"{len(row_folds):,} rows. Set data.{key}: null, and set data.val to new rows."
            )
        if (merged_folds != row_folds).any():
            log.info(
                f"Reassigned {(merged_folds != row_folds).sum():,} of the {len(row_folds):,} rows of data.train, to "
                f"exclude the training rows of {self._ancestor_name} from validation."
            )
        return merged_folds
