"""A LoRA run's copy of a base that is another run's checkpoint, which that run may prune or archive."""

import os
import shutil
from pathlib import Path

from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.base_weights import BaseWeights
from trainer_cli.checkpoint.lookup import contains_config, open_saved_model
from trainer_cli.checkpoint.names import ARCHIVE_PREFIX, MANIFEST_FILE
from trainer_cli.checkpoint.reader import Checkpoint, SavedModel
from trainer_cli.checkpoint.remote.mirror import ensure_local_file
from trainer_cli.utils.digests import digest_values

_WEIGHT_FILE_PREFIXES = ("model.", "shard-")
_NAME_DIGEST_LENGTH = 12


def _get_copy_path(run_path: Path, base: BaseWeights) -> Path:
    """Return the directory in `run_path` for the copy of `base`.

    The name depends on the weights, since an archived run in the same directory may have another base.
    """
    return run_path / f"base-{digest_values(base.digest)[:_NAME_DIGEST_LENGTH]}"


def find_retained_base(saved_model: SavedModel, base: BaseWeights) -> Checkpoint | None:
    """Return the copy of `base` in the run of `saved_model`, or None if there is none."""
    if not isinstance(saved_model, Checkpoint):
        return None
    parent = saved_model.path.parent
    copy_path = _get_copy_path(parent.parent if parent.name.startswith(ARCHIVE_PREFIX) else parent, base)
    return Checkpoint(copy_path) if ensure_local_file(copy_path / MANIFEST_FILE).exists() else None


def retain_base(run_path: Path, base: BaseWeights) -> None:
    """Copy the weights of `base` into the run if they are a checkpoint's, as hard links where that is possible."""
    if not (base.path and contains_config(base.path)):
        return
    copy_path = _get_copy_path(run_path, base)
    has_copy = (copy_path / MANIFEST_FILE).exists()
    if has_copy and all((copy_path / name).exists() for name in _list_weight_files(Checkpoint(copy_path))):
        return
    source = open_saved_model(base.path)
    if not isinstance(source, Checkpoint):
        return
    for name in (*_list_weight_files(source), MANIFEST_FILE):  # The manifest marks the copy as complete.
        source_path = ensure_local_file(source.path / name).resolve()
        with atomic_files.replace_atomically(copy_path / name) as partial_path:
            try:
                os.link(source_path, partial_path)
            except OSError:
                shutil.copyfile(source_path, partial_path)


def _list_weight_files(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.manifest.files if name.startswith(_WEIGHT_FILE_PREFIXES)]
