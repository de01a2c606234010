"""Logging the start of a run, and adding it to the run's record."""

import os
import platform
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_cli import __version__, registry
from trainer_cli.builders.optimizers import depends_on_run_length
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.checkpoint.reader import Checkpoint
from trainer_cli.checkpoint.run_directory import RunRecord, RunResult
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.engine.plan import Plan
from trainer_cli.engine.run_length import UNKNOWN_STEP_COUNT
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError, format_indented_list
from trainer_cli.models.ensemble import get_ensemble_members
from trainer_cli.models.quantization import count_parameters
from trainer_cli.utils.log import format_count, log


def log_run_start(runner: Runner, start: StartPoint, record: RunRecord) -> None:
    """Log the run summary and append a start entry to `record`. If the run is complete, only mark it finished.

    Raise `InputError` if the config has changes but the run has no steps left to apply them to.
    """
    checkpoint = start.checkpoint
    if record.ending and _is_finished(runner, checkpoint, record.ending):
        _report_finished_run(runner, record.ending)
        return
    training_changes = [change for change in start.changes if not change.startswith("data.test")]
    if training_changes and not runner.has_steps_left:
        error_message = format_indented_list(
            "The run has no steps left that these changes could apply to:", training_changes
        )
        raise InputError(f"{error_message}\nIncrease --num-passes to resume with them, or set another --save-dir.")
    start_record = _build_start_record(runner.plan, runner.iter)
    if checkpoint:
        log.info(f"Resuming from {checkpoint.name}, at step {runner.iter:,}.")
        if changes := [*start.changes, *start.inexact_reasons]:
            log.info(format_indented_list("Applying these changes:", changes))
        if not checkpoint.manifest.refit_source:  # A refit keeps the schedule of its validated checkpoint.
            _log_reshaped_schedules(runner.config, checkpoint)
        if record.starts:
            _log_environment_changes(record.starts[-1], start_record)
    elif runner.saver and runner.saver.setup.refit_source:
        log.info("Refitting on all rows, for the length that validation has selected.")
    record.ending = None
    record.starts = [*record.starts, start_record]
    log.info(f"Training {_format_model(runner)} {_format_workload(runner)}: {runner.plan.format_summary()}.")
    if runner.max_iters >= UNKNOWN_STEP_COUNT // 2:
        log.info("If the stream is infinite, set train.num_steps, and train.val_every_steps to validate periodically.")


def get_model_display_name(config: TrainerConfig, model: nn.Module) -> str:
    """Return a pretrained model's published name, a built-in model's type, or the name of a user's class."""
    if registry.is_built_in("model", config.model.type):
        return str(config.model.options.get("name") or config.model.type)
    first_model = get_ensemble_members(model)[0]
    # FSDP replaces a module's class with a subclass, which it defines in torch.
    model_class = next((base for base in type(first_model).__mro__ if not base.__module__.startswith("torch.")), object)
    # For one of torch's containers, the factory that the config names is more informative.
    return model_class.__name__ if issubclass(model_class, nn.Module) else config.model.type


def _format_model(runner: Runner) -> str:
    parameters = list(runner.model.parameters())
    size_description = format_count(count_parameters(runner.model), "parameter")
    if runner.config.train.lora or runner.config.train.freeze:
        trainable_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        size_description = f"{trainable_count:,} of {size_description}"
    return f"{get_model_display_name(runner.config, runner.model)} ({size_description})"


def _format_workload(runner: Runner) -> str:
    config = runner.config
    fold_count = config.data.folds
    sample_count = (runner.train_dataloader.sample_count or 0) // (fold_count or 1) // config.data.repeat
    data_size = format_count(sample_count, "sample")
    duration = format_count(runner.max_iters, "step")
    if isinstance(runner.train_dataloader, StreamLoader):
        data_size = f"a stream of about {data_size}" if sample_count else "a stream"
        if runner.max_iters != runner.length.max_steps:
            duration = format_count(config.train.num_passes, "pass")
    if fold_count:
        return f"as {fold_count} fold models on {data_size} each for {duration}"
    return f"on {data_size} for {duration}"


def _is_finished(runner: Runner, checkpoint: Checkpoint | None, result: RunResult) -> bool:
    if checkpoint:
        return checkpoint.manifest.step >= result.step and (result.stopped_early or not runner.has_steps_left)
    return not runner.config.hooks.get("checkpoint") and (result.stopped_early or result.step >= runner.max_iters)


def _report_finished_run(runner: Runner, result: RunResult) -> None:
    runner.mark_finished(result)
    if runner.config.train.refit and runner.val_dataloader:  # The refit, which follows, reports the run's status.
        return
    if runner.config.train.refit:
        hint = "A refit is repeated only if its run is extended and saves a new best checkpoint."
    elif runner.train_dataloader.has_fixed_epoch_length and result.step > runner.length.scheduled_steps:
        hint = (
            f"That exceeds the {runner.length.scheduled_steps:,} steps of "
            f"train.num_passes={runner.config.train.num_passes}. "
            "For a shorter run, set another --save-dir."
        )
    elif result.stopped_early:
        hint = "It stopped early."
    else:
        hint = "To resume it, increase train.num_passes, train.num_steps or train.max_steps."
    log.info(f"The run in {runner.work_dir} is already finished, at step {result.step:,}. {hint}")


def _log_reshaped_schedules(config: TrainerConfig, checkpoint: Checkpoint) -> None:
    saved_settings = checkpoint.read_config_dict()["train"]
    key = "num_steps" if config.train.num_steps or saved_settings.get("num_steps") else "num_passes"
    saved_length = saved_settings.get(key)
    length = getattr(config.train, key)
    if saved_length == length:
        return
    schedules = {section.schedule.type: section.schedule for section in config.get_optimizer_configs().values()}
    for name, schedule_config in schedules.items():
        if depends_on_run_length(schedule_config):
            log.info(f"train.{key} changes from {saved_length} to {length}, which reshapes the {name} schedule.")


def _log_environment_changes(previous_record: dict[str, Any], record: dict[str, Any]) -> None:
    changed_keys = [
        key for key in ("versions", "device", "threads", "processes") if previous_record[key] != record[key]
    ]
    if changed_keys:
        log.info(
            f"The {' and '.join(changed_keys)} changed since the previous start, so results will not be bit for bit "
            "those of an uninterrupted run."
        )


def _read_git_commit() -> str | None:
    """Return the commit of the working directory's repository. Outside a repository, git is not started."""
    try:
        directories = (Path.cwd(), *Path.cwd().parents)
        if "GIT_DIR" not in os.environ and not any((directory / ".git").exists() for directory in directories):
            return None
        process = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return process.stdout.strip() if process.returncode == 0 else None


def _build_start_record(plan: Plan, step: int) -> dict[str, Any]:
    """Return the entry for run.json that records the command and its environment."""
    processor = f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return {
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "step": step,
        "command": sys.argv,
        "git_commit": _read_git_commit(),
        "versions": {
            "trainer": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "device": torch.cuda.get_device_name() if plan.device == "cuda" else processor,
        "threads": plan.thread_count,
        "processes": plan.process_count,
    }
