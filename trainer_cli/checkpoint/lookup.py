"""Locate a saved model: a checkpoint directory, a run's final model, or a bundle. It imports no torch."""

import json
import zipfile
from pathlib import Path

from trainer_cli.checkpoint import encryption
from trainer_cli.checkpoint.names import MANIFEST_FILE, RUN_RECORD_FILE, is_checkpoint_name, is_final_checkpoint_name
from trainer_cli.checkpoint.reader import Bundle, Checkpoint, CorruptCheckpointError, SavedModel
from trainer_cli.checkpoint.remote.mirror import (
    resolve_model_path,
    resolve_refit_path,
)
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log
from trainer_cli.utils.urls import replace_local_paths_with_urls


def list_checkpoint_directories(run_path: Path) -> list[Path]:
    return sorted(path for path in run_path.glob("*-*") if is_checkpoint_name(path.name) and path.is_dir())


def list_checkpoints(run_path: Path) -> tuple[list[Checkpoint], list[Path]]:
    """Return a run's checkpoints, oldest first, and the directories whose manifest is corrupt."""
    checkpoints = []
    corrupt_paths = []
    for path in list_checkpoint_directories(run_path):
        try:
            checkpoints.append(Checkpoint(path))
        except CorruptCheckpointError:
            corrupt_paths.append(path)
    # At equal steps the order is `step`, `pass`, `final`, which is the reverse of the names' order.
    checkpoints.sort(key=lambda checkpoint: checkpoint.path.name, reverse=True)
    checkpoints.sort(key=lambda checkpoint: checkpoint.manifest.step)
    return checkpoints, corrupt_paths


def find_best_checkpoint(run_path: Path) -> Checkpoint:
    """Return the checkpoint that the latest manifest names as best, or else the latest. Raises `InputError` if none.

    The `best` symlink is not used, because it may be stale after the run was copied or its process was killed.
    """
    checkpoints, corrupt_paths = list_checkpoints(run_path)
    if corrupt_paths:
        names = format_truncated_list(path.name for path in corrupt_paths)
        log.warning(f"Skipping corrupt checkpoints in {run_path}: {names}.")
    if not checkpoints:
        is_transformers_model = (run_path / "config.json").is_file()
        hint = " To load a transformers model directory, set model.name." if is_transformers_model else ""
        raise InputError(f"{run_path} contains no checkpoint.{hint}")
    latest_checkpoint = checkpoints[-1]
    return (
        Checkpoint(run_path / latest_checkpoint.manifest.best) if latest_checkpoint.manifest.best else latest_checkpoint
    )


def find_refit_checkpoint(validated_checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the model that was refitted from `validated_checkpoint`, or None if no such refit has finished."""
    refit_path = resolve_refit_path(validated_checkpoint.path.parent)
    try:
        is_finished = json.loads((refit_path / RUN_RECORD_FILE).read_bytes())["ending"]
    except (OSError, ValueError, KeyError):
        return None
    checkpoints, corrupt_paths = list_checkpoints(refit_path)
    if not (is_finished and checkpoints) or corrupt_paths:
        return None
    latest_checkpoint = checkpoints[-1]
    return (
        latest_checkpoint
        if latest_checkpoint.manifest.refit_source == validated_checkpoint.manifest.compute_content_digest()
        else None
    )


def find_final_checkpoint(run_path: Path) -> Checkpoint:
    """Return a run's final model: its refitted model, or else its best checkpoint."""
    best_checkpoint = find_best_checkpoint(run_path)
    refitted_checkpoint = find_refit_checkpoint(best_checkpoint)
    is_refitted = refitted_checkpoint or best_checkpoint.manifest.refit_source
    if not is_refitted and best_checkpoint.read_config_dict()["train"].get("refit"):
        log.warning(
            f"The refit has not finished, so this is the validated model, {best_checkpoint.name}, which has not "
            "trained on the held-out rows. Run `trainer train` again to finish it."
        )
    return refitted_checkpoint or best_checkpoint


def is_weights_only(location: str) -> bool:
    """Return whether `location` is named like a file of weights or a hub repository."""
    return location.startswith("hf://") or location.endswith((".safetensors", ".pt", ".pth", ".bin"))


def open_saved_model(location: str | Path | bytes, key: bytes | None = None) -> SavedModel:
    """Open a checkpoint, a run's final model or a bundle, from a path, a URL or a bundle's bytes.

    `key` decrypts an encrypted bundle. Raises `InputError` if `location` is none of these.
    """
    if isinstance(location, bytes):
        return Bundle(location, "the bundle", key)
    if not contains_config(str(location)):
        raise InputError(f"{location} contains only weights, with no config or preprocessing. Also specify --config.")
    path = resolve_model_path(location).expanduser()
    display_name = replace_local_paths_with_urls(str(path))
    if path.is_file():
        return Bundle(path.read_bytes(), display_name, key)
    if not path.exists() and path.name in ("best", "last"):  # The file system may not support symlinks.
        checkpoints, _ = list_checkpoints(path.parent)
        checkpoints = [checkpoint for checkpoint in checkpoints if not is_final_checkpoint_name(checkpoint.path.name)]
        if checkpoints:
            return find_best_checkpoint(path.parent) if path.name == "best" else checkpoints[-1]
    if not path.is_dir():
        raise InputError(f"There is no saved model at {display_name}. Check --init-model-path.")
    if (path / MANIFEST_FILE).exists() or is_checkpoint_name(path.resolve().name):
        return Checkpoint(path.resolve())
    return find_final_checkpoint(path.resolve())


def contains_config(location: str) -> bool:
    """Return whether `location` is a run, checkpoint or bundle, as opposed to a weights-only file."""
    return not is_weights_only(location) or _is_bundle_file(resolve_model_path(location))


def _is_bundle_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return encryption.is_encrypted_file(path)
    with zipfile.ZipFile(path) as archive:
        return MANIFEST_FILE in archive.namelist()
