"""Save a runner's checkpoints into its run directory."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from trainer_cli.checkpoint import lookup, reader
from trainer_cli.checkpoint.base_weights import BaseWeights, find_frozen_base_names, find_unchanged_base_names
from trainer_cli.checkpoint.names import (
    format_epoch_checkpoint_name,
    format_final_checkpoint_name,
    format_step_checkpoint_name,
    is_final_checkpoint_name,
)
from trainer_cli.checkpoint.reader import Checkpoint, Manifest
from trainer_cli.checkpoint.retained_base import retain_base
from trainer_cli.checkpoint.run_directory import RunDirectory, RunRecord, RunResult
from trainer_cli.checkpoint.weights import Weights, get_model_weights
from trainer_cli.checkpoint.writer import CheckpointWriter, PendingSave
from trainer_cli.config import yaml_io
from trainer_cli.data.sources.paths import OutputOptionMonitor
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log
from trainer_cli.utils.tensors import is_sharded

if TYPE_CHECKING:
    from trainer_cli.engine.runner import Runner


@dataclass
class RunSetup:
    """The state of the run directory when the runner was built, and the changes that starting the run makes to it."""

    record: RunRecord
    existing_checkpoints: list[Path]
    paths_to_archive: list[Path]
    last: str | None = None
    best: str | None = None
    provisional_best: str | None = None  # Chosen by a provisional validation, so it is discarded if a step follows.
    restarts: bool = False
    refit_source: str | None = None  # In a refit, the content digest of the validated checkpoint.


class CheckpointSaver:
    """Saves checkpoints and tracks the names of the last and the best. Every rank calls each method.

    Whenever one rank may wait for storage, the others wait in `wait_for_storage`, which has no timeout, and never in
    a collective operation.
    """

    def __init__(
        self, run_directory: RunDirectory, setup: RunSetup, preprocessing: dict[str, Any], group: ProcessGroup
    ) -> None:
        self.run_directory = run_directory
        self.setup = setup
        self.group = group
        self.record = setup.record
        self.last = setup.last
        self.best = setup.best
        self.provisional_best = setup.provisional_best
        self._final_paths = [path for path in setup.existing_checkpoints if is_final_checkpoint_name(path.name)]
        self.final = self._final_paths[-1].name if self._final_paths else None
        self.writer = CheckpointWriter(run_directory, group)
        # Only the ops change during a run, and serializing the rest takes a second for a wide table.
        constant_preprocessing = {key: value for key, value in preprocessing.items() if key != "ops"}
        self._constant_preprocessing_json = json.dumps(constant_preprocessing)[1:-1]
        self._base = BaseWeights(**preprocessing["base"]) if preprocessing.get("base") else None
        self._config_yaml = yaml_io.dump_yaml(self.record.config)
        self._output_monitor = OutputOptionMonitor(self.record.config["data"])
        self._reported_unserializable: set[str] = set()

    @contextmanager
    def open_run(self, has_steps_left: bool) -> Iterator[None]:
        """Lock the run directory and apply the setup. Raises `InputError` if it is locked or has changed."""
        self.final = None  # `after_train` will be called again.
        if has_steps_left:
            self.provisional_best = None
        with ExitStack() as stack:
            self.group.wait_for_storage()  # Every rank must have read the directory before rank zero modifies it.
            stack.enter_context(self.run_directory.open_for_writing(self.group.is_main))
            if self.group.is_main:
                self._apply_setup()
            self.group.wait_for_storage()
            stack.callback(self.writer.close)
            yield

    def preallocate_buffers(self, runner: Runner) -> None:
        """Allocate host memory for the first checkpoint's weights and optimizer moments."""
        moment_count = len(getattr(runner.optimizer, "moments", ()))
        trainable_parameters = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
        weights = get_model_weights(runner.model)
        base_names = find_frozen_base_names(runner.model, weights)
        tensors = [weight for name, weight in weights.items() if name not in base_names]
        tensors += trainable_parameters * moment_count
        self.writer.preallocate_buffers([tensor for tensor in tensors if not is_sharded(tensor)])

    def save_checkpoint(
        self, runner: Runner, is_epoch_checkpoint: bool = False, is_best: bool = False, is_final: bool = False
    ) -> None:
        """Call the hooks' `before_save_checkpoint`, capture the state, and start writing it in the background."""
        runner.journal.fetch_losses()
        self.group.broadcast_from_rank_zero(runner.model.buffers())
        runner.step.synchronize_parameters()
        live_weights = self._select_weights_to_save(runner.model)
        hook_entries: dict[str, Any] = {
            "meta": {"epoch": runner.epoch, "iter": runner.iter},
            "state_dict": live_weights | runner.get_evaluation_weights(),
        }
        runner.hooks.call_stage("before_save_checkpoint", runner, hook_entries)
        weights = hook_entries.pop("state_dict")

        if is_final:
            self.final = format_final_checkpoint_name(runner.iter)
        elif is_epoch_checkpoint:
            self.last = format_epoch_checkpoint_name(runner.epoch - 1)
        else:
            self.last = format_step_checkpoint_name(runner.iter)
        if is_best and runner.is_provisional:
            self.provisional_best = self.last
        elif is_best:
            self.best = self.last

        attributes, state = runner.state.capture_state()
        self._warn_about_unserializable(state["saved"]["unserializable"])
        state["live_weights"] = {
            name: weight for name, weight in live_weights.items() if weights.get(name) is not weight
        }
        state["hook_entries"] = hook_entries
        self._remove_output_fingerprints()
        name = self.final or self.last
        assert name
        pending_save = PendingSave(
            name=name,
            manifest=self._create_manifest(runner),
            weights=weights,
            attributes=attributes,
            state=state,
            text_files=self._serialize_text_files(runner),
            trainable_names={name for name, weight in live_weights.items() if weight.requires_grad},
        )
        self.writer.save_checkpoint(pending_save)

    def wait_for_saves(self) -> None:
        """Block until every rank's writes and uploads have finished. Raises `SaveError` if one has failed."""
        self.writer.wait_for_write()
        self.run_directory.wait_for_uploads()
        self.group.wait_for_storage()

    def open_best_checkpoint(self) -> Checkpoint | None:
        """Return the final checkpoint, or else the best or the last one, or None if there is none."""
        name = self.final or self.provisional_best or self.best or self.last
        return Checkpoint(self.run_directory.path / name) if name else None

    def record_run_result(self, result: RunResult) -> None:
        """Write `result` to run.json, which marks the run as finished."""
        self.record.ending = result
        if self.group.is_main:
            self.run_directory.write_record(self.record)

    def _apply_setup(self) -> None:
        path = self.run_directory.path
        if lookup.list_checkpoint_directories(path) != self.setup.existing_checkpoints:
            raise InputError(f"The run directory {path} has changed since this runner was built. Build it again.")
        if self.setup.restarts:
            self.run_directory.archive_run()
        if self._base:
            retain_base(path, self._base)
        best_name = self.provisional_best or self.best
        paths_to_archive = list(dict.fromkeys([*self.setup.paths_to_archive, *filter(Path.exists, self._final_paths)]))
        self.run_directory.begin_run(self.record, self._config_yaml, paths_to_archive, self.last, best_name)

    def _remove_output_fingerprints(self) -> None:
        """Stop tracking the files that the run itself writes, so that a resume does not report them as changed."""
        written_keys = self._output_monitor.find_written_options()
        output_keys = [key for key in self.record.data if key.replace("/", ".") in written_keys]
        for key in output_keys:
            del self.record.data[key]
        if output_keys and self.group.is_main:
            self.run_directory.write_record(self.record)

    def _create_manifest(self, runner: Runner) -> Manifest:
        return Manifest(
            step=runner.iter,
            passes=runner.epoch,
            ends_pass=runner.batch_idx == 0,
            best=self.final or self.provisional_best or self.best,
            confirmed_best=self.best,
            data=self.record.data,
            code=self.record.code,
            observers=self.record.observers,
            refit_source=self.setup.refit_source,
        )

    def _serialize_text_files(self, runner: Runner) -> dict[str, str]:
        ops_json = json.dumps(runner.train_dataloader.pipeline.state_dict())
        text_files = {
            reader.CONFIG_FILE: self._config_yaml,
            reader.CONFIG_POINTER_FILE: f"{reader.CONFIG_FILE}\n",
            reader.PREPROCESSING_FILE: f'{{"ops": {ops_json}, {self._constant_preprocessing_json}}}',
        }
        if runner.last_validation_step == runner.iter:
            text_files[reader.SCORES_FILE] = json.dumps(runner.evaluation_results["val"].to_dict())
        if runner.postprocessing:
            text_files[reader.POSTPROCESSING_FILE] = runner.postprocessing.model_dump_json()
        return text_files

    def _select_weights_to_save(self, model: nn.Module) -> Weights:
        """Return the model's weights, without LoRA base weights that are unchanged on every rank."""
        weights = get_model_weights(model)
        base_names = find_frozen_base_names(model, weights)
        if base_names:
            unchanged_names_by_rank = self.group.all_gather_object(find_unchanged_base_names(model, weights))
            base_names = base_names.intersection(*unchanged_names_by_rank)
        return {name: weight for name, weight in weights.items() if name not in base_names}

    def _warn_about_unserializable(self, unserializable: dict[str, str]) -> None:
        new_names = [name for name in unserializable if name not in self._reported_unserializable]
        if new_names:
            values = format_truncated_list(f"{name} ({unserializable[name]})" for name in new_names)
            log.warning(f"Cannot save {values}. Resuming from this checkpoint will require --allow-changes.")
        self._reported_unserializable.update(new_names)
