"""Deciding whether a run reuses stored preprocessing, or splits its rows and fits it again."""

from trainer_cli import registry
from trainer_cli.builders.data.ancestor import Ancestor
from trainer_cli.builders.data.evaluation_overlap import check_evaluation_sources, open_enclosing_checkpoint
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.initial_weights import can_expand_categories
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.models.ensemble import Ensemble
from trainer_cli.utils.digests import digest_values

# A change to one of these config keys invalidates a checkpoint's preprocessing.
_PREPROCESSING_KEYS = ("data.train.", "data.ops", "data.folds", "task.type")


def prepare_preprocessing(data: DataModule, start: StartPoint, previous_preprocessing: Preprocessing | None) -> None:
    """Load `previous_preprocessing` into `data` if it is still valid. Otherwise, split the rows and fit again."""
    if start.checkpoint and previous_preprocessing and not start.changes:
        data.load_preprocessing(previous_preprocessing)
        return
    is_invalidated = any(change.startswith(_PREPROCESSING_KEYS) for change in start.changes)
    if start.checkpoint and previous_preprocessing and not is_invalidated:
        data.validation_split.inherit_method(previous_preprocessing)
        _split_training_rows(data, start, previous_preprocessing)
        data.load_preprocessing(data.validation_split.add_to_preprocessing(previous_preprocessing))
        return
    model_factory = registry.resolve_component("model", data.config.model.type)
    if start.initial_model and previous_preprocessing:
        _check_fold_count(data.config, model_factory, previous_preprocessing.spec)
    if "train" in data.sources:
        _split_training_rows(data, start, previous_preprocessing)
    data.fit_preprocessing(
        previous_preprocessing, allow_new_categories=not start.checkpoint and can_expand_categories(model_factory)
    )


def _split_training_rows(data: DataModule, start: StartPoint, previous_preprocessing: Preprocessing | None) -> None:
    """Select validation rows that the weights of `start` have not trained on."""
    saved_model = start.checkpoint or start.initial_model
    if not saved_model and (saved_model := open_enclosing_checkpoint(data.config.train.init_model_path)):
        previous_preprocessing = Preprocessing.from_saved_model(saved_model)
    fingerprints = data.get_training_fingerprints()
    ancestor = None
    if saved_model and previous_preprocessing:
        split_fingerprint = data.get_fingerprint("val") if data.config.data.holds_out else None
        ancestor = Ancestor.from_saved_model(
            saved_model,
            previous_preprocessing,
            data.config,
            fingerprints,
            split_fingerprint,
            is_resumed=bool(start.checkpoint),
        )
        # Extended data keeps the split method if the ancestor's row hashes depend on that method.
        keeps_method = ancestor.has_same_data or (
            data.sources["train"].split_defines_samples and _has_same_training_path(saved_model, data.config)
        )
        if keeps_method and (previous_preprocessing.split != "stratified" or data.target_kind == "classes"):
            data.validation_split.inherit_method(previous_preprocessing)
    data.validation_split.record_training_rows(ancestor, digest_values(fingerprints))
    check_evaluation_sources(
        data, saved_model, previous_preprocessing, has_started=bool(start.checkpoint) or data.is_refit
    )


def _has_same_training_path(saved_model: SavedModel, config: TrainerConfig) -> bool:
    saved_source = saved_model.read_config_dict()["data"]["train"] or {}
    return saved_source.get("path") == config.data.get_sources()["train"].options.get("path")


def _check_fold_count(config: TrainerConfig, model_factory: registry.Factory, previous_spec: DataSpec) -> None:
    """Raise `InputError` if `data.folds` has changed, unless a model without folds initializes each fold model."""
    is_stacked = isinstance(model_factory, type) and issubclass(model_factory, Ensemble)
    if previous_spec.fold_count != config.data.folds and (previous_spec.fold_count or is_stacked):
        raise InputError(
            f"train.init_model_path={config.train.init_model_path} was trained with "
            f"data.folds={previous_spec.fold_count or 'null'}, but the config has "
            f"data.folds={config.data.folds or 'null'}. Set the same value to initialize from it."
        )
