"""The contents of preprocessing.json."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from pydantic import TypeAdapter

from trainer_cli.checkpoint.base_weights import BaseWeights
from trainer_cli.checkpoint.reader import PREPROCESSING_FILE, SavedModel
from trainer_cli.config.schema import SplitMethod
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.training_row_hashes import RowHashInfo
from trainer_cli.state.stored_keys import check_known_keys, parse_stored_model

_SPLIT_ADAPTER: TypeAdapter[SplitMethod | None] = TypeAdapter(SplitMethod | None)


@dataclass
class Preprocessing:
    """The state that is fitted on the training data and saved with the model. The field names are stored keys."""

    spec: DataSpec = field(default_factory=DataSpec)
    ops: dict[str, Any] = field(default_factory=dict)
    architecture: dict[str, Any] | None = None  # A pretrained model's config, so that loading needs no hub access.
    split: SplitMethod | None = None  # The resolved validation split, which `data.split: auto` must reuse.
    training_row_hashes: str | None = None  # They reveal which rows were trained on, so bundles omit them.
    row_hash_info: RowHashInfo | None = None  # It describes `training_row_hashes`, and bundles omit it too.
    initial_folds: str | None = None  # Each row's fold in the run that produced the initial model.
    base: BaseWeights | None = None  # With LoRA, the source of the frozen weights, which checkpoints omit.
    auxiliary_digests: dict[str, str] = field(default_factory=dict)  # The weights of the task's auxiliary models.

    @classmethod
    def from_saved_model(cls, model: SavedModel) -> Self:
        """Read the preprocessing of `model`. Raises `UnknownStoredKeyError` for a key that is not defined."""
        stored_preprocessing = model.read_preprocessing()
        location = f"{model.name}/{PREPROCESSING_FILE}"
        check_known_keys(stored_preprocessing, (stored_field.name for stored_field in fields(cls)), location)
        for op_name, op_state in stored_preprocessing["ops"].items():
            check_known_keys(op_state, ("options", "edits"), f"{location}: ops.{op_name}")
        stored_preprocessing["spec"] = parse_stored_model(DataSpec, stored_preprocessing["spec"], f"{location}: spec")
        stored_preprocessing["split"] = _SPLIT_ADAPTER.validate_python(stored_preprocessing.get("split"))
        if stored_preprocessing.get("base"):
            stored_preprocessing["base"] = parse_stored_model(
                BaseWeights, stored_preprocessing["base"], f"{location}: base"
            )
        if stored_preprocessing.get("row_hash_info"):
            stored_preprocessing["row_hash_info"] = parse_stored_model(
                RowHashInfo, stored_preprocessing["row_hash_info"], f"{location}: row_hash_info"
            )
        return cls(**stored_preprocessing)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable dict that `from_saved_model` reads."""
        return vars(self) | {
            "spec": self.spec.model_dump(),
            "split": _SPLIT_ADAPTER.dump_python(self.split),
            "row_hash_info": self.row_hash_info.model_dump() if self.row_hash_info else None,
            "base": self.base.model_dump() if self.base else None,
        }
