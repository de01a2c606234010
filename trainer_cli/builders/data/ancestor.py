"""The model from which a run loads its initial weights, and the record of that model's training rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.config.diff import diff_configs
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.splits import Population
from trainer_cli.data.training_row_hashes import UNSEEN, RowHashInfo, TrainingRowHashes
from trainer_cli.errors import InputError

# These config keys select the rows of the training source, or the classes by which a split is stratified.
_ROW_SELECTION_KEYS = ("data.train.", "task.type")


@dataclass(frozen=True)
class Ancestor:
    """The checkpoint that a run resumes from, or the model in `train.init_model_path`."""

    name: str
    preprocessing: Preprocessing
    is_resumed: bool
    has_same_data: bool  # Whether the training source has the same contents as in this run.
    has_same_split: bool  # Whether the same rows are also split with the same settings.

    @classmethod
    def from_saved_model(
        cls,
        saved_model: SavedModel,
        preprocessing: Preprocessing,
        config: TrainerConfig,
        training_fingerprints: dict[str, str],
        split_fingerprint: str | None,
        is_resumed: bool,
    ) -> Self:
        """Compare `saved_model` with a run that has `config`. `split_fingerprint` is None if it holds out no rows."""
        saved_fingerprints = saved_model.manifest.data
        has_same_data = "train" in saved_fingerprints and all(
            saved_fingerprints.get(key, digest) == digest for key, digest in training_fingerprints.items()
        )
        changes = diff_configs(saved_model.read_config_dict(), config.to_dict(), saved_model.manifest.observers)
        has_same_split = (
            has_same_data
            and saved_fingerprints.get("val") == split_fingerprint
            and not any(change.startswith(_ROW_SELECTION_KEYS) for change in changes)
        )
        return cls(saved_model.name, preprocessing, is_resumed, has_same_data, has_same_split)

    @cached_property
    def training_rows(self) -> TrainingRowHashes | None:
        """The ancestor's training row hashes, or None for a bundle or a run on a stream."""
        encoded_hashes = self.preprocessing.training_row_hashes
        return TrainingRowHashes.from_base64(encoded_hashes) if encoded_hashes else None

    def compute_comparable_hashes(
        self, population: Population, hash_info: RowHashInfo, row_hashes: np.ndarray
    ) -> np.ndarray | None:
        """Return the hashes of `population` as this model's record defines them, or None if that is impossible.

        `row_hashes` are those that `hash_info` describes.
        """
        training_rows = self.training_rows
        hashes = self._rehash_rows(population, hash_info, row_hashes) if training_rows else None
        if training_rows and hashes is not None and self.has_same_data:
            # If most rows of unchanged files match no recorded hash, their parsing has changed.
            return hashes if (training_rows.get_folds(hashes) == UNSEEN).mean() <= 0.5 else None
        return hashes

    def _rehash_rows(self, population: Population, hash_info: RowHashInfo, row_hashes: np.ndarray) -> np.ndarray | None:
        previous_info = self.preprocessing.row_hash_info
        if previous_info is None:  # Formats 1 and 2 recorded only content hashes.
            return None if hash_info.position_digest else row_hashes
        if previous_info.has_same_definition(hash_info):
            return row_hashes
        return previous_info.hash_recorded_columns(population)

    def create_unverified_split_error(self, config: TrainerConfig, can_declare_unseen: bool) -> InputError:
        """Return the error for validation rows that may overlap this model's training rows."""
        key = "folds" if config.data.folds else "val_fraction"
        hint = ""
        if can_declare_unseen:
            hint = " If it has not trained on data.train, set train.data_is_unseen: true."
        return InputError(
            f"data.{key}={getattr(config.data, key)} may select rows that {self.name} has trained on, because that "
            "model has no record of its training rows that can be compared with this data. To validate on new rows, "
            f"set data.{key}: null and data.val: {{type: {config.data.get_sources()['train'].type}, ...}}.{hint}"
        )
