"""Reusing a saved model's held-out rows."""

from pathlib import Path

import numpy as np

from trainer_cli.builders.components import select_target_kind
from trainer_cli.builders.data.components import get_split_seed
from trainer_cli.builders.data.module import DataModule
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.config.schema import GroupSplit
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.sources.base import Source
from trainer_cli.data.splits import NO_FOLD, Population
from trainer_cli.data.training_row_hashes import UNSEEN, TrainingRowHashes, count_trained_rows, hash_comparable_rows
from trainer_cli.engine.evaluation import Evaluator
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.utils.log import log


def select_model_for_split(model: LoadedModel, split: str) -> LoadedModel:
    """Return `model`, or its validated model if it is a refitted one, which has trained on the rows of `split`.

    Raise `InputError` if the validated model is not available, as in a bundle.
    """
    if not (split == "val" and model.model_context.data.is_refit):
        return model
    if model.validated_model is None:
        raise InputError(
            f"{model.name} was refitted on all rows (train.refit=true), so it has no validation rows, and the "
            "validated model is not available. Specify other labelled data, or the run directory as the model."
        )
    return model.validated_model


def build_split_loaders(model: LoadedModel, split: str) -> dict[str, IndexedLoader | StreamLoader]:
    """Return the loaders of `split` by name. Raise `InputError` if its held-out rows differ from those in training."""
    data = model.model_context.data
    split_names = data.get_split_names(split)
    for name in split_names:
        if not (model.saved_model and has_data_changed(data, model.saved_model, name)):
            continue
        if name not in data.sources:
            raise InputError(
                f"data.train or a split setting (now {_format_split_settings(data)}) has changed since {model.name} "
                "was trained, so the validation split would now contain training samples. Specify other labelled "
                "data with --input."
            )
        log.info(f"data.{name.replace('/', '.')} has changed since {model.name} was trained.")
    return {name: data.build_evaluation_loader(name) for name in split_names or [split]}


def _format_split_settings(data: DataModule) -> str:
    """Return the config values that determine the held-out rows, for an error message."""
    data_config = data.config.data
    key = "folds" if data_config.folds else "val_fraction"
    return f"data.{key}={getattr(data_config, key)}, split seed {get_split_seed(data.config)}"


def has_data_changed(data: DataModule, saved_model: SavedModel, split: str) -> bool:
    """Return whether the samples of `split` differ from those that `saved_model` was trained or evaluated with."""
    saved_digests = saved_model.manifest.data
    if data.get_fingerprint(split) != saved_digests.get(split):
        return True
    source_name = split if split in data.sources else "train"
    source = data.sources[source_name]
    shard_digests = source.compute_extra_fingerprints() if source.is_stream else {}
    return any(saved_digests.get(f"{source_name}.{key}", digest) != digest for key, digest in shard_digests.items())


def build_file_loader(model: LoadedModel, path: Path) -> IndexedLoader | StreamLoader:
    """Return a loader of the labelled data at `path`. Warn about rows or groups that were trained on."""
    source = model.build_source_for_path(path)
    if not (source.is_stream or source.selects_unseen_rows):
        _warn_if_trained_on(model.model_context.data, source, path)
    return model.build_source_loader(source)


def _warn_if_trained_on(data: DataModule, source: Source, path: Path) -> None:
    if not data.validation_split.training_row_hashes:
        return
    population = source.population(select_target_kind(data.config, source))
    if warn_about_trained_groups(data, population, path):
        return
    if trained_row_count := count_overlapping_rows(data, population):
        log.warning(
            f"The model was trained on {trained_row_count:,} of the {population.count:,} rows in {path}, "
            "or on rows with the same feature values."
        )


def count_overlapping_rows(data: DataModule, population: Population) -> int:
    """Return how many rows of `population` equal training rows, or 0 if unknown or not above chance level."""
    split = data.validation_split
    record = split.training_row_hashes
    return count_trained_rows(record, split.row_hash_info, population, bool(data.spec.fold_count)) if record else 0


def warn_about_trained_groups(data: DataModule, population: Population, path: Path) -> bool:
    """Warn if most rows of `population` are in groups that the model was trained on, and return whether they are."""
    split = data.validation_split
    if not (isinstance(split.method, GroupSplit) and split.row_hash_info):
        return False
    overlapping_row_count = split.row_hash_info.count_rows_in_trained_groups(population, split.method.group)
    if overlapping_row_count <= population.count / 2:
        return False
    log.warning(
        f"{overlapping_row_count:,} of the {population.count:,} rows in {path} belong to groups of "
        f"'{split.method.group}' that the model was trained on, so the metrics do not describe new groups."
    )
    return True


def find_trained_rows(data: DataModule, population: Population) -> np.ndarray | None:
    """Return a mask of the rows that the model or an ancestor has trained on, or None if that is unknown."""
    split = data.validation_split
    if not split.training_row_hashes:
        return None
    row_hashes = hash_comparable_rows(split.row_hash_info, population)
    if row_hashes is None:
        return None
    folds = TrainingRowHashes.from_base64(split.training_row_hashes).get_folds(row_hashes)
    return folds != UNSEEN if data.spec.fold_count else folds == NO_FOLD


def ensure_postprocessing(model: LoadedModel, for_intervals: bool = False) -> None:
    """Fit the threshold, and with `for_intervals` the intervals, on the validation split if the checkpoint has none.

    Raise `InputError` if the task has no intervals, or if the validation rows are not available.
    """
    forward_pass = model.model_context.forward_pass
    data = model.model_context.data
    split_evaluator = forward_pass.task.build_evaluator()
    if for_intervals and not (split_evaluator and hasattr(forward_pass.task, "predict_interval")):
        raise InputError(
            "Intervals require task.type=regression, with at most 64 target values per sample; "
            f"the task is {type(forward_pass.task).__name__}."
        )
    if not split_evaluator:
        return
    postprocessing = forward_pass.context.postprocessing or PostprocessingParameters()
    is_missing_intervals = for_intervals and not (postprocessing.margins or postprocessing.interval_factors)
    if not (is_missing_intervals or split_evaluator.is_threshold_missing(postprocessing)):
        return
    subject = "Intervals are" if for_intervals else "task.threshold is"
    error_prefix = f"{subject} fitted on held-out rows, and {model.name} has no fitted postprocessing parameters."
    if not (data.get_split_names("val") or data.is_refit):
        raise InputError(f"{error_prefix} Train with data.val_fraction, data.folds or data.val.")
    try:
        validated_model = select_model_for_split(model, "val")
        loader = next(iter(build_split_loaders(validated_model, "val").values()))
    except InputError as error:
        raise InputError(f"{error_prefix} {error}") from None
    evaluator = Evaluator(validated_model.model_context.forward_pass, list(data.config.get_optimizer_configs()))
    forward_pass.context.postprocessing = evaluator.evaluate(loader, fit_postprocessing=True).postprocessing
