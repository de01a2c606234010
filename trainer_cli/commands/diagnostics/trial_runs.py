"""`train --smoke` and `train --overfit`: short runs in a temporary directory, which verify a config."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer_cli.builders.components import resolve_task_class
from trainer_cli.builders.runner import Loaders, build_runner
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.commands.train import get_split_metrics
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.config.validation import replace_train_settings
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.samplers import Sampler
from trainer_cli.distributed.rendezvous import join_process_group
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import RunError, format_truncated_list
from trainer_cli.inference.hook_filter import exclude_hooks
from trainer_cli.state.user_globals import isolate_user_globals
from trainer_cli.utils.capabilities import Capability
from trainer_cli.utils.log import format_count, format_metrics, set_terminal_log_level
from trainer_cli.utils.tensors import gather_full_tensor

_SMOKE_STEP_COUNT = 5
_SMOKE_RESUME_STEP = 3
_SMOKE_VALIDATION_INTERVAL = 2
_SMOKE_EVALUATION_BATCH_COUNT = 2
_MIN_OVERFIT_EPOCH_COUNT = 100
_EXCLUDED_HOOK_CAPABILITIES = (Capability.USES_TRACKING_SERVER, Capability.SKIPPED_IN_TRIAL_RUNS)


def run_smoke_test(config: TrainerConfig, key: bytes | None) -> None:
    """Run `_SMOKE_STEP_COUNT` steps with validation and a resume, and compare the weights with an uninterrupted run.

    Raise `RunError` if they differ although the run is deterministic.
    """
    config = exclude_hooks(config, *_EXCLUDED_HOOK_CAPABILITIES)
    with _create_shared_directory(config) as directory:
        resume_step = _run_smoke_training(config, key, directory / "resumed", _SMOKE_RESUME_STEP).iter
        with set_terminal_log_level():
            resumed_runner = _run_smoke_training(config, key, directory / "resumed", _SMOKE_STEP_COUNT)
            resumed_weights = _gather_weights(resumed_runner)
            metrics = resumed_runner.metrics
            del resumed_runner
            uninterrupted_runner = _run_smoke_training(config, key, directory / "uninterrupted", _SMOKE_STEP_COUNT)
    differing_names = [
        name
        for name, tensor in _gather_weights(uninterrupted_runner).items()
        if not torch.equal(tensor, resumed_weights[name])
    ]
    is_deterministic = uninterrupted_runner.plan.device == "cpu" or uninterrupted_runner.plan.determinism == "strict"
    if differing_names and is_deterministic:
        raise RunError(
            "--smoke failed. A resumed run differs from an uninterrupted one, in "
            f"{format_truncated_list(differing_names, 3)}. Check for unsaved state, such as a dataset's, or for an "
            "unseeded random number generator."
        )
    if not uninterrupted_runner.group.is_main:
        return
    print(
        f"The smoke test passed: {format_count(uninterrupted_runner.iter, 'step')}, "
        f"with a save and a resume at step {resume_step}{'' if differing_names else ', bit for bit'}."
    )
    _print_metrics(metrics, "val", "test")


def _run_smoke_training(config: TrainerConfig, key: bytes | None, run_directory: Path, max_steps: int) -> Runner:
    config = replace_train_settings(
        config,
        save_dir=run_directory,
        refit=False,
        start_pass=0,
        max_steps=max_steps,
        val_every_steps=_SMOKE_VALIDATION_INTERVAL,
    )
    with isolate_user_globals():
        runner = build_runner(config, key=key, change_loaders=_truncate_evaluation_loaders)
        runner.train()
    return runner


def _truncate_evaluation_loaders(loaders: Loaders) -> Loaders:
    return {split: loader if split == "train" else _truncate_loader(loader) for split, loader in loaders.items()}


def _truncate_loader(loader: IndexedLoader | StreamLoader) -> IndexedLoader | StreamLoader:
    if isinstance(loader, StreamLoader):
        return replace(loader, max_batches=_SMOKE_EVALUATION_BATCH_COUNT)
    return replace(loader, rows=loader.get_row_indices()[: _SMOKE_EVALUATION_BATCH_COUNT * loader.batch_size])


def _gather_weights(runner: Runner) -> dict[str, torch.Tensor]:
    weights = get_model_weights(runner.model)
    return {name: gather_full_tensor(tensor.detach()).cpu() for name, tensor in weights.items()}


def run_overfit_test(config: TrainerConfig, key: bytes | None, batch_count: int, has_explicit_length: bool) -> None:
    """Train and validate on the first `batch_count` batches, without random ops. The loss should approach zero."""

    def select_first_batches(loaders: Loaders) -> Loaders:
        loader = loaders["train"]
        sample_count = batch_count * loader.batch_size
        if isinstance(loader, StreamLoader):
            loader = loader.create_prefix_loader(sample_count)
        rows = loader.sampler.get_epoch_order(loader.get_row_indices(), loader.seed, 0).indices[:sample_count]
        fixed_loader = replace(loader, rows=rows, sampler=Sampler(), training=False)
        return {"train": fixed_loader, "val": replace(fixed_loader, min_batch_size=1)}

    metric_name = resolve_task_class(config).default_monitor.removeprefix("val/")
    metric_values: list[float] = []

    def record_value(row: Mapping[str, Any]) -> None:
        if metric_name in row:
            metric_values.append(row[metric_name])

    if not has_explicit_length:
        epoch_count = max(config.train.num_passes, _MIN_OVERFIT_EPOCH_COUNT)
        config = replace_train_settings(config, num_passes=epoch_count, num_steps=None)
    config = exclude_hooks(config, *_EXCLUDED_HOOK_CAPABILITIES, Capability.SKIPPED_WHEN_OVERFITTING)
    with _create_shared_directory(config) as directory:
        config = replace_train_settings(config, save_dir=directory, refit=False, start_pass=0)
        runner = build_runner(config, key=key, change_loaders=select_first_batches)
        runner.journal.listeners.append(record_value)
        metrics = runner.train()
    if runner.group.is_main:
        sample_count_text = format_count(runner.train_dataloader.sample_count or 0, "sample")
        final_value = metrics[f"train/{metric_name}"]
        print(
            f"On {sample_count_text}, the training {metric_name} went from {metric_values[0]:.4g} to {final_value:.4g}."
        )
        _print_metrics(metrics, "val")


def _print_metrics(metrics: dict[str, float], *splits: str) -> None:
    for split in splits:
        split_metrics = get_split_metrics(metrics, split)
        if split_metrics:
            print(f"{split:5} {format_metrics(split_metrics)}")


@contextmanager
def _create_shared_directory(config: TrainerConfig) -> Iterator[Path]:
    """Yield rank 0's temporary directory on every rank."""
    group = join_process_group(config.train.device)
    with tempfile.TemporaryDirectory(prefix="trainer-") as local_directory:
        yield Path(group.all_gather_object(local_directory)[0])
        group.barrier()
