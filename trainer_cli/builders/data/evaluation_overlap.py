"""Comparing the rows of `data.val` and `data.test` with the training rows of this run and of its ancestor."""

from pathlib import Path

import numpy as np

from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.checkpoint import lookup, reader
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.data.training_row_hashes import OVERLAP_TOLERANCE, count_trained_rows
from trainer_cli.errors import InputError
from trainer_cli.utils.log import log


def open_enclosing_checkpoint(location: str | None) -> SavedModel | None:
    """Return the checkpoint whose local weights file is `location`, if any. It records the weights' training rows."""
    path = Path(location or "").absolute()
    is_in_checkpoint = path.name == reader.WEIGHTS_FILE and path.with_name(reader.MANIFEST_FILE).is_file()
    return lookup.open_saved_model(str(path.parent), None) if is_in_checkpoint else None


def check_evaluation_sources(
    data: DataModule, ancestor: SavedModel | None, previous_preprocessing: Preprocessing | None, has_started: bool
) -> None:
    """Raise `InputError` if `ancestor` has trained on rows of `data.val` or `data.test`.

    `previous_preprocessing` belongs to `ancestor`. An overlap with this run's `data.train` is an error too, unless
    `train.allow` accepts it, the sources are identical, or training has begun. It then logs a warning.
    """
    splits = [split for split in data.sources if split != "train"]
    initial_path = data.config.train.init_model_path
    has_unchecked_rows = bool(splits or (data.config.data.holds_out and not previous_preprocessing))
    if (
        initial_path
        and has_unchecked_rows
        and not (previous_preprocessing and previous_preprocessing.training_row_hashes)
    ):
        log.info(
            f"train.init_model_path={initial_path} has no record of its training rows, so the metrics are valid only "
            "if it has not trained on the validation and test rows."
        )
    run_preprocessing = data.validation_split.add_to_preprocessing(Preprocessing())
    for split in splits:
        config_path = f"data.{split.replace('/', '.')}"
        fingerprint = data.get_fingerprint(split)
        if ancestor and previous_preprocessing and ancestor.manifest.data.get(split) != fingerprint:
            is_training_source = ancestor.manifest.data.get("train") == fingerprint
            overlap = _describe_overlap(
                data, split, previous_preprocessing, bool(previous_preprocessing.spec.fold_count)
            )
            if overlap or (is_training_source and not previous_preprocessing.training_row_hashes):
                raise InputError(
                    f"{ancestor.name} has trained on {overlap or 'the rows'} of {config_path}, so their metrics "
                    f"would be inflated. Set {config_path} to other rows, or to null."
                )
        if data.sources[split].selects_unseen_rows:
            continue
        overlap = _describe_overlap(data, split, run_preprocessing, bool(data.config.data.folds))
        overlap = overlap or _describe_renamed_files(data, split)
        if not overlap:
            continue
        message = f"{overlap} of {config_path} are also training rows, so their metrics will be inflated."
        if has_started or "training_overlap" in data.config.train.allow or fingerprint == data.get_fingerprint("train"):
            log.warning(message)
        else:
            raise InputError(f"{message} Remove them from one of the sources, or set train.allow: [training_overlap].")


def _describe_renamed_files(data: DataModule, split: str) -> str | None:
    """Describe the files of `split` that are copies of training files, including augmented ones."""
    if data.sources["train"].is_stream or data.sources[split].is_stream:
        return None
    training_population = data.sources["train"].population(data.target_kind)
    if not (training_population.files and training_population.compute_file_keys):
        return None
    evaluation_population = data.sources[split].population(data.target_kind)
    if not evaluation_population.files:
        return None
    file_keys = training_population.compute_file_keys(evaluation_population.files + training_population.files)
    training_keys = file_keys[evaluation_population.count :][data.validation_split.split.training]
    overlap_count = np.isin(file_keys[: evaluation_population.count], training_keys).sum()
    return (
        f"{overlap_count:,} of the {evaluation_population.count:,} files"
        if overlap_count > 1 + OVERLAP_TOLERANCE * evaluation_population.count
        else None
    )


def _describe_overlap(data: DataModule, split: str, preprocessing: Preprocessing, has_folds: bool) -> str | None:
    source = data.sources[split]
    hash_info = preprocessing.row_hash_info
    if not preprocessing.training_row_hashes or source.is_stream or (hash_info and hash_info.position_digest):
        return None
    population = source.population(data.target_kind)
    overlap_count = count_trained_rows(preprocessing.training_row_hashes, hash_info, population, has_folds)
    return f"{overlap_count:,} of the {population.count:,} rows" if overlap_count else None
