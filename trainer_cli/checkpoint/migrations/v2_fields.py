"""Convert the JSON records of format 2 to format 3, which renames and adds fields."""

from collections.abc import Mapping
from typing import Any

from trainer_cli.config.merging import Tree

_MANIFEST_FIELDS = {"settled_best": "confirmed_best"}
_PREPROCESSING_FIELDS = {"seen": "training_row_hashes", "earlier_folds": "initial_folds"}
_BASE_WEIGHTS_FIELDS = {"folder": "directory", "supplied_by_run": "new_parameters"}
_DATA_SPEC_FIELDS = {"told_in_text": "text_context_columns", "samples": "sample_count", "folds": "fold_count"}
_CLASS_LABEL_FIELDS = {"ignored": "ignored_value", "rarer": "minority_index"}
_NUMBER_TARGET_FIELDS = {"logs": "log_scale", "average": "training_mean"}
_ENCODER_FIELDS = {
    "class_labels": _CLASS_LABEL_FIELDS,
    "mask_labels": _CLASS_LABEL_FIELDS,
    "number_target": _NUMBER_TARGET_FIELDS,
    "tags": {"shares": "frequencies"},
    "free_text": {"pieces": "character_ngrams", "shares": "document_frequencies", "definition": "tokenizer_definition"},
    "date": {"spelling": "date_order"},
    "number": {"spelling": "decimal_mark"},
}
_PLAN_FIELDS = {"processes": "process_count", "threads": "thread_count", "reasons": "disabled_reasons"}


def rename_keys(mapping: Mapping[str, Any], new_names: Mapping[str, str]) -> Tree:
    """Return a copy of `mapping`, in the same order, in which the keys listed in `new_names` are replaced."""
    return {new_names.get(key, key): value for key, value in mapping.items()}


def migrate_manifest_v2(stored_fields: Tree) -> Tree:
    """Convert a manifest of format 1 or 2. Early manifests have only `best`, which is then also the confirmed one."""
    return {"confirmed_best": stored_fields["best"]} | rename_keys(stored_fields, _MANIFEST_FIELDS)


def migrate_preprocessing_v2(stored_fields: Tree) -> Tree:
    """Convert the contents of preprocessing.json."""
    preprocessing = rename_keys(stored_fields, _PREPROCESSING_FIELDS)
    spec = rename_keys(stored_fields["spec"], _DATA_SPEC_FIELDS)
    for section in ("inputs", "targets"):
        spec[section] = {name: _migrate_encoder(encoder) for name, encoder in spec[section].items()}
    preprocessing["spec"] = spec
    if stored_fields.get("base"):
        preprocessing["base"] = rename_keys(stored_fields["base"], _BASE_WEIGHTS_FIELDS)
    return preprocessing


def _migrate_encoder(encoder: Tree) -> Tree:
    return rename_keys(encoder, _ENCODER_FIELDS.get(encoder["type"], {}))


def migrate_plan_v2(stored_fields: Tree, config: Tree) -> Tree:
    """Convert the execution plan of a run whose stored config is `config`."""
    train_config = config["train"]
    return rename_keys(stored_fields, _PLAN_FIELDS) | {
        "determinism": "strict" if train_config["deterministic"] else "off",
        "checkpoints_activations": train_config["activation_checkpointing"],
    }
