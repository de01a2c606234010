"""Decide where a run starts: from scratch, from its latest checkpoint, or from an earlier epoch. It writes nothing."""

import re
import uuid
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trainer_cli.builders.resume.code_digests import (
    compute_code_digests,
    describe_code_changes,
    migrate_code_digests,
)
from trainer_cli.checkpoint import lookup
from trainer_cli.checkpoint.names import format_epoch_checkpoint_name, is_final_checkpoint_name
from trainer_cli.checkpoint.reader import Checkpoint, CorruptCheckpointError, SavedModel
from trainer_cli.checkpoint.remote.mirror import resolve_model_path
from trainer_cli.checkpoint.run_directory import RunDirectory, RunRecord
from trainer_cli.config.diff import diff_configs, list_observer_types
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.engine.saver import RunSetup
from trainer_cli.errors import InputError, format_indented_list
from trainer_cli.utils.log import log

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class StartPoint:
    """The checkpoint or initial model from which a run loads its initial state."""

    checkpoint: Checkpoint | None = None  # The run resumes from its full state.
    initial_model: SavedModel | None = None  # Without a checkpoint, it supplies the weights and the preprocessing.
    changes: list[str] = field(default_factory=list)  # The differences from the checkpoint's config, data and code.
    inexact_reasons: list[str] = field(default_factory=list)  # Any other reasons why the resume would not be exact.
    allows_changes: bool = False
    mesh: "DeviceMesh | None" = None  # Sharded state is distributed over it.


def find_start_point(
    config: TrainerConfig,
    run_directory: RunDirectory,
    data_fingerprints: dict[str, str],
    allow_changes: bool,
    key: bytes | None,
    restart: bool,
    refit_source: str | None = None,
) -> tuple[StartPoint, RunSetup]:
    """Return where the run starts, and the changes to make to `run_directory` when it does.

    `key` decrypts an initial bundle. Raises `InputError` if the directory has a run with another config, data or code,
    unless `allow_changes` or `restart` is set, or if the requested start does not exist. `refit_source` is set for
    a refit, and identifies its validated checkpoint. A refit of another checkpoint, config, data or code is restarted.
    """
    train = config.train
    record = _create_record(config, data_fingerprints)
    existing_checkpoints = lookup.list_checkpoint_directories(run_directory.path)
    restart_setup = RunSetup(record, existing_checkpoints, [], restarts=True, refit_source=refit_source)
    if restart:
        _validate_restart(config, run_directory)
        return StartPoint(initial_model=open_initial_model(config, key)), restart_setup

    latest_checkpoint, corrupt_paths = run_directory.find_latest_valid_checkpoint()
    if latest_checkpoint and latest_checkpoint.manifest.refit_source and not refit_source:
        raise InputError(
            f"{run_directory.path} contains a refit, which cannot be trained by itself. "
            "Set --save-dir to the run that it belongs to, which is its parent directory."
        )
    previous_record = run_directory.read_record() or (
        _read_checkpoint_record(latest_checkpoint) if latest_checkpoint else None
    )
    changes = []
    if previous_record:
        record.starts = previous_record.starts
        if config._from_run or train.start_pass:  # `init_model_path` then does not identify the run.
            _set_initial_path(record, _get_initial_path(previous_record))
        changes = _list_changes(previous_record, record, config)
    if refit_source and latest_checkpoint and (changes or latest_checkpoint.manifest.refit_source != refit_source):
        record.starts = []
        return StartPoint(initial_model=open_initial_model(config, key)), restart_setup
    start = StartPoint(allows_changes=allow_changes or bool(train.start_pass))
    setup = RunSetup(record, existing_checkpoints, corrupt_paths, refit_source=refit_source)

    branch = (train.start_pass, train.init_model_path) if train.start_pass else None
    resumes_branch = previous_record and previous_record.branch == branch and not changes and latest_checkpoint
    if branch and not resumes_branch:
        record.branch = branch
        _start_branch(start, setup, config, run_directory, key)
    else:
        has_progress = latest_checkpoint or (previous_record and previous_record.ending)
        if changes and has_progress and not allow_changes:
            raise _create_changed_run_error(run_directory, changes)
        if previous_record and not changes:
            record.id = previous_record.id
            record.branch = previous_record.branch
            record.ending = previous_record.ending
        if corrupt_paths:
            log.warning(
                f"Skipping corrupt or incomplete checkpoints: {', '.join(path.name for path in corrupt_paths)}."
            )
        start.checkpoint = latest_checkpoint
        if not latest_checkpoint:
            _check_initial_path_specified(config, record, run_directory)
            start.initial_model = open_initial_model(config, key)
    if start.checkpoint:
        start.changes = _list_changes(_read_checkpoint_record(start.checkpoint), record, config)
        _set_link_targets(setup, start.checkpoint, run_directory)
    return start, setup


def open_initial_model(config: TrainerConfig, key: bytes | None) -> SavedModel | None:
    """Open `train.init_model_path`. Returns None if it is not set or contains only weights."""
    location = config.train.init_model_path
    return lookup.open_saved_model(location, key) if location and lookup.contains_config(location) else None


def _create_record(config: TrainerConfig, data_fingerprints: dict[str, str]) -> RunRecord:
    config_dict = config.to_dict()
    return RunRecord(
        id=uuid.uuid4().hex,
        config=config_dict,
        data=data_fingerprints,
        code=compute_code_digests(config),
        observers=list_observer_types(config_dict),
    )


def _read_checkpoint_record(checkpoint: Checkpoint) -> RunRecord:
    shared_fields = checkpoint.manifest.model_dump(include={"format_version", "data", "code", "observers"})
    return RunRecord(id=uuid.uuid4().hex, config=checkpoint.read_config_dict(), **shared_fields)


def _get_initial_path(record: RunRecord) -> str | None:
    return record.config["train"]["init_model_path"]


def _set_initial_path(record: RunRecord, location: str | None) -> None:
    record.config["train"]["init_model_path"] = location


def _create_changed_run_error(run_directory: RunDirectory, changes: list[str]) -> InputError:
    message = format_indented_list(f"{run_directory.path} contains a run that differs from this one:", changes)
    return InputError(
        f"{message}\nTo start from scratch, add --restart or choose another --save-dir. "
        "To resume with these changes, add --allow-changes."
    )


def _check_initial_path_specified(config: TrainerConfig, record: RunRecord, run_directory: RunDirectory) -> None:
    initial_path = _get_initial_path(record)
    if initial_path and not config.train.init_model_path:
        raise InputError(
            f"{run_directory.path} has no checkpoint yet, and was started from {initial_path}. "
            f"Specify --init-model-path {initial_path} again."
        )


def _validate_restart(config: TrainerConfig, run_directory: RunDirectory) -> None:
    train = config.train
    run_path = run_directory.path
    previous_record = run_directory.read_record()
    conflict = None
    if train.start_pass:
        conflict = f"train.start_pass={train.start_pass}"
    elif train.init_model_path and resolve_model_path(train.init_model_path).resolve().is_relative_to(
        run_path.resolve()
    ):
        conflict = f"train.init_model_path={train.init_model_path!r}"
    if conflict:
        raise InputError(f"--restart cannot be combined with {conflict}: it archives every checkpoint in {run_path}.")
    initial_path = _get_initial_path(previous_record) if previous_record else None
    if config._from_run and initial_path:
        raise InputError(
            f"{run_path} was started from {initial_path}. To restart, specify --init-model-path {initial_path}."
        )


def _start_branch(
    start: StartPoint, setup: RunSetup, config: TrainerConfig, run_directory: RunDirectory, key: bytes | None
) -> None:
    """Start after the epoch before `train.start_pass`, and schedule all later checkpoints for archiving."""
    origin = _open_branch_origin(setup, config, run_directory, key)
    checkpoints, _ = lookup.list_checkpoints(run_directory.path)
    kept_paths = []
    if (
        isinstance(origin, Checkpoint)
        and not origin.manifest.refit_source  # Its state is that of a run on other rows.
        and not is_final_checkpoint_name(origin.path.name)
        and origin.manifest.ends_pass
        and origin.manifest.passes == config.train.start_pass
    ):
        origin.verify_files()
        start.checkpoint = origin
        _set_initial_path(setup.record, _get_initial_path(_read_checkpoint_record(origin)))
        if origin.path.parent == run_directory.path.resolve():
            kept_paths = [
                checkpoint.path for checkpoint in checkpoints if checkpoint.manifest.step <= origin.manifest.step
            ]
    else:
        start.initial_model = origin
    all_paths = dict.fromkeys([*(checkpoint.path for checkpoint in checkpoints), *setup.existing_checkpoints])
    setup.paths_to_archive = [path for path in all_paths if path not in kept_paths]


def _open_branch_origin(
    setup: RunSetup, config: TrainerConfig, run_directory: RunDirectory, key: bytes | None
) -> SavedModel | None:
    train = config.train
    if train.start_pass > train.num_passes:
        raise InputError(
            f"train.start_pass={train.start_pass} exceeds train.num_passes={train.num_passes}, "
            "the total number of epochs. Increase --num-passes."
        )
    if train.init_model_path:
        return open_initial_model(config, key)
    origin_path = run_directory.path / format_epoch_checkpoint_name(train.start_pass - 1)
    if not origin_path.is_dir():
        available_names = ", ".join(path.name for path in setup.existing_checkpoints if path.name.startswith("pass"))
        raise InputError(
            f"--start-pass {train.start_pass} requires {origin_path}, which does not exist. "
            f"Available epoch checkpoints: {available_names or 'none'}."
        )
    return lookup.open_saved_model(origin_path)


def _set_link_targets(setup: RunSetup, checkpoint: Checkpoint, run_directory: RunDirectory) -> None:
    if checkpoint.path.parent.resolve() != run_directory.path.resolve():
        return
    setup.last = checkpoint.path.name
    best_name = checkpoint.manifest.confirmed_best
    if checkpoint.manifest.best != best_name:
        setup.provisional_best = checkpoint.path.name
    try:
        if best_name and best_name != checkpoint.path.name:
            Checkpoint(run_directory.path / best_name).verify_files()
        setup.best = best_name
    except CorruptCheckpointError:
        log.warning(
            f"The best checkpoint, {best_name}, is corrupt or missing. The best later checkpoint will replace it."
        )


def _list_changes(old_record: RunRecord, new_record: RunRecord, config: TrainerConfig) -> list[str]:
    """Describe the result-affecting differences. `new_record.starts` must already list the run's previous starts."""
    changes = diff_configs(old_record.config, new_record.config, old_record.observers)
    for name in sorted(old_record.data.keys() & new_record.data.keys()):
        if old_record.data[name] != new_record.data[name] and name.partition(".")[0] in config.data.get_sources():
            changes.append(f"data.{re.sub(r'^val/', 'val.', name)}: the contents have changed")
    launchers = [start["command"][0] for start in new_record.starts if start.get("command")]
    old_digests = migrate_code_digests(old_record.code, old_record.format_version, config, launchers)
    return changes + describe_code_changes(old_digests, new_record.code)
