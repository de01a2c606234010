"""`trainer sweep`: searching a config's `sweep:` space with Optuna. The study is on disk, so a sweep can resume."""

from __future__ import annotations

import errno
import math
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainer_cli.builders.config_helper import TrainerConfigHelper
from trainer_cli.builders.data.components import get_split_seed
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.resume.code_digests import (
    compute_code_digests,
    describe_code_changes,
    migrate_code_digests,
)
from trainer_cli.builders.runner import build_runner, build_unsaved_runner
from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.commands.sweep.pruning_hook import REPORTS_PER_SEED, PruningHook
from trainer_cli.commands.sweep.search_space import SearchSpace, get_trial_values
from trainer_cli.config import yaml_io
from trainer_cli.config.diff import diff_configs, diff_trees
from trainer_cli.config.migrations import add_missing_keys
from trainer_cli.config.schema import Direction, SweepConfig, TrainerConfig
from trainer_cli.config.validation import replace_train_settings
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.errors import InputError, Paused, RunError, SaveError, format_indented_list
from trainer_cli.hooks.monitoring import resolve_metric_direction
from trainer_cli.inference.prediction.writers import Columns, write_columns
from trainer_cli.state.user_globals import isolate_user_globals
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log, set_terminal_log_level
from trainer_cli.utils.system import open_sqlite_url
from trainer_cli.utils.terminal_format import format_path, format_table
from trainer_cli.utils.urls import is_url

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.trial import FrozenTrial

_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


class Sweep:
    """The trials of one config's `sweep:` section. The constructor raises `InputError` if that is invalid."""

    def __init__(self, helper: TrainerConfigHelper, key: bytes | None) -> None:
        config = helper.config
        if config.sweep is None:
            raise InputError(
                "The config has no `sweep:` section. For example: sweep: {space: {optimizer.lr: [0.001, 0.01]}}"
            )
        self._optuna = import_optional("optuna", "trainer sweep")
        self._optuna.logging.set_verbosity(self._optuna.logging.ERROR)
        self._helper = helper
        self._key = key
        self._settings: SweepConfig = config.sweep
        self._directory = config.train.save_dir or Path()
        if is_url(self._directory):
            raise InputError(
                f"train.save_dir={self._directory} is a URL, and a sweep's database needs a local or mounted disk."
            )
        self._space = SearchSpace(self._settings, config.train.seed)
        self._direction = self._validate_settings()
        checkpoint_options = {"monitor": self._settings.monitor, "mode": self._direction}
        self._checkpoint_overrides = {"hooks.checkpoint": checkpoint_options} if config.hooks.get("checkpoint") else {}

    def run_trials(self) -> None:
        """Resume any unfinished trial, run the remaining ones, and write `results.csv` and `best.yaml`.

        Raise `InputError` if the directory contains a different sweep, and `RunError` if no trial completes.
        """
        with RunDirectory(self._directory).acquire_lock(), open_sqlite_url(self._directory / "sweep.db") as url:
            study = self._open_study(url)
            self._check_study_is_unchanged(study)
            for unfinished_trial in study.get_trials(states=[self._optuna.trial.TrialState.RUNNING]):
                self._run_trial(study, self._optuna.Trial(study, unfinished_trial._trial_id))
            while len(study.get_trials(deepcopy=False)) < self._space.trial_count:
                self._run_trial(study, study.ask())
            self._write_results(study)

    def _validate_settings(self) -> Direction:
        """Return the direction of `sweep.monitor`. Raise `InputError` for an invalid key or metric."""
        first_config = self._helper.with_overrides(self._space.get_first_point()).config
        monitor = self._settings.monitor
        if self._settings.seeds and "train.seed" in self._settings.space:
            raise InputError(f"sweep.seeds={self._settings.seeds} cannot be combined with train.seed in sweep.space.")
        if not monitor.startswith("val/"):
            raise InputError(f"sweep.monitor must be a validation metric, such as val/loss; got '{monitor}'.")
        with set_terminal_log_level(), isolate_user_globals():
            runner = build_unsaved_runner(self._helper.config if self._helper.has_data else first_config, self._key)
        return resolve_metric_direction(runner, monitor, self._settings.mode)

    def _open_study(self, storage_url: str) -> Study:
        pruners = self._optuna.pruners
        return self._optuna.create_study(
            storage=storage_url,
            study_name="sweep",
            direction="maximize" if self._direction == "max" else "minimize",
            pruner=pruners.MedianPruner(n_startup_trials=3) if self._settings.prune else pruners.NopPruner(),
            load_if_exists=True,
        )

    def _check_study_is_unchanged(self, study: Study) -> None:
        """Raise `InputError` if the config, data or code differ from those stored in `study`. Store them if new."""
        config = self._helper.config
        with isolate_user_globals():
            data = DataModule(config, ProcessGroup(torch.device("cpu")))
            fingerprints = {split: data.get_fingerprint(split) for split in data.sources if split != "test"}
        inputs = {
            "sweep": self._settings.model_dump(mode="json", exclude={"trials"}),
            "num_passes": config.train.num_passes,
            "num_steps": config.train.num_steps,
            "contents": fingerprints,
        }
        code_digests = {
            name: digest
            for name, digest in compute_code_digests(config).items()
            if ":" in name or not name.endswith(".py")
        }
        current_record = {"config": config.to_dict(), "inputs": inputs, "code": code_digests}
        original_record = study.user_attrs.get("started_with", current_record)
        original_inputs = {name: value for name, value in original_record["inputs"].items() if name != "code"}
        changes = [
            *diff_configs(add_missing_keys(original_record["config"]), config.to_dict()),
            *diff_trees(original_inputs, inputs),
            *describe_code_changes(self._get_original_code_digests(original_record), code_digests),
        ]
        if changes:
            message = format_indented_list(f"{self._directory} contains a sweep that differs from this one:", changes)
            raise InputError(f"{message}\nChoose another --save-dir.")
        study.set_user_attr("started_with", original_record)

    def _get_original_code_digests(self, original_record: dict[str, Any]) -> dict[str, str]:
        if "code" in original_record:
            # A study stores no format version. The migration from format 2 leaves later digests unchanged.
            return migrate_code_digests(original_record["code"], 2, self._helper.config)
        record = RunDirectory(self._get_trial_directory(0)).read_record()
        launcher_paths = [start["command"][0] for start in record.starts] if record else []
        return migrate_code_digests(original_record["inputs"]["code"], 1, self._helper.config, launcher_paths)

    def _run_trial(self, study: Study, trial: Trial) -> None:
        values = self._space.sample_point(study, trial)
        states = self._optuna.trial.TrialState
        assignments = "  ".join(f"{name}={_format_value(value)}" for name, value in values.items())
        heading = f"trial {trial.number}  {assignments}"
        seed_results = []
        try:
            for seed_index, seed in enumerate(self._settings.seeds or [None]):
                seed_results.append(self._train_with_seed(study, trial, values, seed_index, seed))
                if "pruned" in trial.user_attrs:
                    break
        except Exception as error:  # One invalid point must not end the search.
            if isinstance(error, SaveError) or getattr(error, "errno", None) in _DISK_ERRNOS:
                raise  # A disk error is not caused by the trial, which stays RUNNING so that it can be resumed.
            trial.set_user_attr("error", str(error))
            study.tell(trial, state=states.FAIL)
            log.info(f"{heading}  failed: {error}")
            return
        mean = statistics.fmean(seed_results)
        summary = f"{heading}  {self._settings.monitor} {mean:.4g}"
        if len(seed_results) > 1:
            summary += f" ± {statistics.stdev(seed_results):.2g}"
        trial.set_user_attr("scores", seed_results)
        if "pruned" in trial.user_attrs:
            study.tell(trial, state=states.PRUNED)
            summary += "  pruned"
        else:
            study.tell(trial, mean, states.COMPLETE)
        log.info(summary)

    def _train_with_seed(
        self, study: Study, trial: Trial, values: dict[str, Any], seed_index: int, seed: int | None
    ) -> float:
        """Run the trial with one seed, and return the monitored metric's value for the weights that it keeps."""
        config = replace_train_settings(self._build_trial_config(trial.number, values, seed), refit=False)
        pruning_hook = PruningHook(trial, self._settings.monitor, seed_index)
        with set_terminal_log_level(), isolate_user_globals():
            runner = build_runner(config, key=self._key, hooks={"sweep": pruning_hook})
            runner.train()
        if runner.status == "paused":
            raise Paused
        stored_trial = study.get_trials(deepcopy=False)[trial.number]
        reports = stored_trial.intermediate_values
        metric_values = [value for index, value in reports.items() if index // REPORTS_PER_SEED == seed_index]
        if pruning_hook.final_value_key in stored_trial.user_attrs:
            metric_values = [stored_trial.user_attrs[pruning_hook.final_value_key]]
        metric_values = list(filter(math.isfinite, metric_values))
        if not metric_values:
            raise RunError(f"The run ended without a finite value of {self._settings.monitor}.")
        return max(metric_values) if self._direction == "max" else min(metric_values)

    def _build_trial_config(self, trial_number: int, values: dict[str, Any], seed: int | None) -> TrainerConfig:
        # The test split must not influence the selection.
        overrides: dict[str, Any] = {"data.test": None, "hooks.progress": None, **self._checkpoint_overrides}
        if seed is not None:
            overrides |= {"train.seed": seed, "data.split_seed": get_split_seed(self._helper.config)}
        run_directory = self._get_trial_directory(trial_number, seed)
        return self._helper.with_overrides(values, overrides, save_dir=str(run_directory)).config

    def _refit_trial(self, config: TrainerConfig) -> None:
        """Add the refit to the finished run of a trial."""
        with set_terminal_log_level():
            runner = build_runner(config, key=self._key)
            runner.train()
        if runner.status == "paused":
            raise Paused

    def _get_trial_directory(self, trial_number: int, seed: int | None = None) -> Path:
        directory = self._directory / f"trial-{trial_number:03d}"
        return directory if seed is None else directory / f"seed-{seed}"

    def _write_results(self, study: Study) -> None:
        trials = sorted(study.trials, key=self._get_ranking_key)
        result_columns = self._build_result_columns(trials)
        value_columns = {
            name: [get_trial_values(trial).get(name, "") for trial in trials] for name in self._settings.space
        }
        write_columns([result_columns | value_columns], self._directory / "results.csv")
        columns = result_columns | {name: list(map(_format_value, values)) for name, values in value_columns.items()}
        print(format_table([list(columns), *zip(*columns.values(), strict=True)]))
        best_trial = trials[0]
        if best_trial.state.name != "COMPLETE":
            raise RunError(f"None of the {len(trials)} trials finished with a value of {self._settings.monitor}.")
        best_helper = self._helper.with_overrides(
            get_trial_values(best_trial), {"sweep": None}, self._checkpoint_overrides
        )
        best_config = best_helper.config.to_dict()
        best_config["train"]["save_dir"] = None
        config_path = self._directory / "best.yaml"
        atomic_files.write_text(config_path, yaml_io.dump_yaml(best_config))
        first_seed = self._settings.seeds[0] if self._settings.seeds else None
        trial_config = self._build_trial_config(best_trial.number, get_trial_values(best_trial), first_seed)
        if trial_config.train.refit:
            log.info(f"Refitting trial {best_trial.number} on all rows.")
            self._refit_trial(trial_config)
        run_directory = self._get_trial_directory(best_trial.number, first_seed)
        print(f"\nconfig {format_path(config_path)}\nmodel  {format_path(run_directory)}")

    def _get_ranking_key(self, trial: FrozenTrial) -> tuple[bool, bool, float]:
        sign = -1 if self._direction == "max" else 1
        return trial.state.name != "COMPLETE", trial.value is None, sign * (trial.value or 0)

    def _build_result_columns(self, trials: list[FrozenTrial]) -> Columns:
        columns: Columns = {
            "trial": [trial.number for trial in trials],
            "state": ["failed" if trial.state.name == "FAIL" else trial.state.name.lower() for trial in trials],
            self._settings.monitor: ["" if trial.value is None else trial.value for trial in trials],
        }
        if len(self._settings.seeds or ()) > 1:
            seed_results = [trial.user_attrs.get("scores", []) for trial in trials]
            columns["spread"] = [statistics.stdev(results) if len(results) > 1 else "" for results in seed_results]
        return columns


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
