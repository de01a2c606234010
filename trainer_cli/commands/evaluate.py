"""`trainer eval`."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainer_cli import registry
from trainer_cli.builders import components
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.builders.runner import build_evaluation_runner
from trainer_cli.checkpoint import lookup, reader
from trainer_cli.checkpoint.remote.mirror import resolve_run_path
from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.engine.dispatch import HookDispatcher
from trainer_cli.engine.evaluation_result import EvaluationResult
from trainer_cli.errors import InputError
from trainer_cli.inference.held_out import (
    build_file_loader,
    build_split_loaders,
    ensure_postprocessing,
    select_model_for_split,
)
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.metric_format import (
    format_detail_tables,
    format_metric_notes,
    group_metrics_by_source,
    replace_non_finite,
)
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.log import format_count, format_metrics, log
from trainer_cli.utils.terminal_format import format_path
from trainer_cli.utils.urls import is_url, replace_local_paths_with_urls

_LOCAL_POLL_SECONDS = 0.5
_REMOTE_POLL_SECONDS = 5.0


def evaluate_model(flags: ModelFlags, split: str | None, input_path: Path | None, as_json: bool) -> None:
    """Print the metrics of one model on `split` or `input_path`, with their per-class details."""
    model, data_name, loaders = select_loaders(flags.load_model(), split, input_path, default_splits=("test", "val"))
    _evaluate_and_print(model, data_name, loaders, as_json, with_details=True)


def evaluate_epoch_checkpoints(
    flags: ModelFlags, split: str | None, input_path: Path | None, as_json: bool, watch: bool
) -> None:
    """Print one line of metrics for each epoch's checkpoint. With `watch`, wait for new ones until the run finishes."""
    run_directory = to_path(flags.resolve_location())
    if (run_directory / reader.MANIFEST_FILE).is_file():
        run_directory = run_directory.resolve().parent
    model = None
    loaded_settings = None
    for path in _iterate_epoch_checkpoints(run_directory, watch):
        try:
            checkpoint = reader.Checkpoint(path.resolve())
            settings = (checkpoint.read_file(reader.CONFIG_FILE), Preprocessing.from_saved_model(checkpoint))
            if model is None or settings != loaded_settings:  # The data is read again only if its settings differ.
                model = flags.load_model(replace_local_paths_with_urls(str(path)))
                loaded_settings = settings
                selected_model, data_name, loaders = select_loaders(model, split, input_path, ("val", "test"))
                if selected_model is not model:
                    raise InputError(
                        f"The checkpoints in {run_directory} were refitted on all rows, so they have no validation "
                        "rows. Specify other labelled data with --input."
                    )
            model.load_checkpoint(checkpoint)
        except (InputError, FileNotFoundError):
            if path.exists():
                raise
            continue  # The run has pruned this checkpoint.
        _evaluate_and_print(model, data_name, loaders, as_json, with_details=False)
    if model is None:
        raise InputError(f"{run_directory} contains no epoch checkpoints (pass-* directories).")


def _iterate_epoch_checkpoints(run_directory: Path, watch: bool) -> Iterator[Path]:
    if watch:
        has_run = RunDirectory(resolve_run_path(run_directory)).read_record()
        condition = "until its training finishes" if has_run else "for a run, since it contains none yet"
        log.info(f"Watching {run_directory} {condition}. Press Ctrl-C to stop.")
    seen_paths: set[Path] = set()
    while True:
        local_directory = resolve_run_path(run_directory)
        record = RunDirectory(local_directory).read_record()
        paths = lookup.list_checkpoint_directories(local_directory)
        new_paths = [path for path in paths if path.name.startswith("pass") and path not in seen_paths]
        yield from new_paths
        seen_paths.update(new_paths)
        if not watch or (record and record.ending):
            return
        time.sleep(_REMOTE_POLL_SECONDS if is_url(run_directory) else _LOCAL_POLL_SECONDS)


def select_loaders(
    model: LoadedModel, split: str | None, input_path: Path | None, default_splits: tuple[str, str]
) -> tuple[LoadedModel, str, dict[str, IndexedLoader | StreamLoader]]:
    """Return the model, the data's display name and its loaders: of `input_path`, `split`, or the first default.

    For the validation split, a refitted `model` is replaced by its validated model.
    """
    if input_path:
        if split:
            raise InputError(f"--split {split} cannot be combined with --input {input_path}.")
        return model, str(input_path), {"test": build_file_loader(model, input_path)}
    data = model.model_context.data
    split = split or next(
        (name for name in default_splits if data.get_split_names(name) or (name == "val" and data.is_refit)), None
    )
    if split is None:
        raise InputError(
            f"The config of {model.name} has no test or validation data. Specify labelled data with --input, "
            "or set data.test."
        )
    selected_model = select_model_for_split(model, split)
    if selected_model is not model:
        log.info("Using the validated model, because the refitted one has trained on the validation rows.")
    loaders = build_split_loaders(selected_model, split)
    return selected_model, split, {"test" if name == "train" else name: loader for name, loader in loaders.items()}


def _evaluate_and_print(
    model: LoadedModel, data_name: str, loaders: Mapping[str, Loader], as_json: bool, with_details: bool
) -> None:
    result = _evaluate_loaders(model, loaders)
    if not model.model_context.forward_pass.group.is_main:
        return
    if as_json:
        summary = {"checkpoint": model.name, "split": data_name, **result.to_summary_dict()}
        print(json.dumps(replace_non_finite(summary)), flush=True)
    elif with_details:
        print(f"{format_path(model.name)} on {data_name} ({format_count(result.sample_count, 'sample')})")
        print(format_metrics(result.metrics))
        _print_details(result, [name.partition("/")[2] for name in loaders])
    else:
        print(f"{format_path(model.name)}  {data_name}  {format_metrics(result.metrics)}", flush=True)


def _evaluate_loaders(model: LoadedModel, loaders: Mapping[str, Loader]) -> EvaluationResult:
    config = model.model_context.config
    forward_pass = model.model_context.forward_pass
    is_validation = "test" not in loaders
    if not is_validation:
        ensure_postprocessing(model)
    built_in_types = registry.BUILT_IN_COMPONENTS["hook"]
    user_hooks = HookDispatcher(
        components.build_hooks(config, forward_pass.group.is_main, excluded_types=built_in_types)
    )
    runner = build_evaluation_runner(config, forward_pass, loaders, user_hooks, is_validation)
    return runner.evaluate("val" if is_validation else "test")


def _print_details(result: EvaluationResult, source_names: list[str]) -> None:
    for source_name, details in group_metrics_by_source(result.details, source_names).items():
        for line in format_metric_notes(details, source_name):
            print(line)
        if details and source_name:
            print(f"\n{source_name}")
        for table in format_detail_tables(details):
            print(f"\n{table}")
