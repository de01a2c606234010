"""Detecting runs whose metrics were computed on different rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.data.training_row_hashes import TrainingRowHashes
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import format_count

if TYPE_CHECKING:
    from trainer_cli.reports.runs import RunData

_SPLIT_NAMES = {"val": "validation", "test": "test"}


def digest_split_fingerprints(fingerprints: dict[str, str], split: str) -> str:
    """Return a digest of the entries `split`, `split/NAME` and `split.OPTION` of a run's data `fingerprints`."""
    return digest_values({key: value for key, value in fingerprints.items() if key.startswith(split)})


def digest_validation_rows(saved_model: SavedModel) -> str:
    """Return a digest that is equal for models that were validated on the same rows."""
    fingerprints = saved_model.manifest.data
    if saved_model.read_config_dict()["data"].get("val"):
        return digest_split_fingerprints(fingerprints, "val")
    encoded_hashes = saved_model.read_preprocessing().get("training_row_hashes")
    if not encoded_hashes:
        return digest_split_fingerprints(fingerprints, "val")
    held_out_indices = np.flatnonzero(TrainingRowHashes.from_base64(encoded_hashes).records["fold"] >= 0)
    return digest_values(digest_split_fingerprints(fingerprints, "train"), held_out_indices.tolist())


def format_comparability_warnings(runs: "list[RunData]") -> Iterator[str]:
    """Yield a sentence for each split whose rows differ between `runs`."""
    for split, split_name in _SPLIT_NAMES.items():
        evaluated_runs = [run for run in runs if split in run.best_metrics]
        row_counts = [run.best_metrics[split].get("samples") for run in evaluated_runs]
        if len({run.row_digests[split] for run in evaluated_runs}) > 1 or len(set(row_counts) - {None}) > 1:
            descriptions = [
                run.name if row_count is None else f"{run.name}: {format_count(row_count, 'row')}"
                for run, row_count in zip(evaluated_runs, row_counts, strict=True)
            ]
            yield (
                f"These runs were evaluated on different {split_name} rows ({'; '.join(descriptions)}), so their "
                f"{split_name} metrics are not directly comparable. Run `trainer eval` on each with the same --input."
            )
