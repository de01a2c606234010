"""`trainer runs`."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

from trainer_cli.checkpoint import lookup
from trainer_cli.checkpoint.names import ARCHIVE_PREFIX, REFIT_DIRECTORY, RUN_RECORD_FILE
from trainer_cli.checkpoint.remote.mirror import resolve_refit_path, resolve_run_path
from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.engine.evaluation_result import extract_scalar_metrics
from trainer_cli.errors import InputError
from trainer_cli.reports.comparability import digest_split_fingerprints, format_comparability_warnings
from trainer_cli.reports.metric_format import replace_non_finite
from trainer_cli.reports.runs import RunData, find_differing_settings, load_run_data
from trainer_cli.storage.bucket import Bucket
from trainer_cli.utils.log import log
from trainer_cli.utils.terminal_format import format_table
from trainer_cli.utils.urls import is_url

_MAX_DEPTH = 4  # A sweep's runs are at sweep/trial-000/seed-1.
_MAX_CELL_LENGTH = 32
_MAX_SETTING_COLUMNS = 8
_DATA_DIGEST_LENGTH = 6


def print_runs(directory: Path, as_json: bool) -> None:
    """Print each run in or below `directory`, oldest first, with its metrics and the settings that differ."""
    runs = []
    for name in _find_run_names(directory):
        try:
            runs.append(load_run_data(resolve_run_path(directory / name), name if name != "." else directory.name))
        except InputError as error:
            log.warning(f"Skipping {directory / name}. {error}")
    if not runs:
        raise InputError(f"{directory} contains no run. Specify the directory that contains the run directories.")
    runs.sort(key=lambda run: (_get_start_time(run) or "", run.name))
    settings = find_differing_settings(runs)
    data_digests = [digest_split_fingerprints(run.record.data, "train")[:_DATA_DIGEST_LENGTH] for run in runs]
    summaries = [
        _summarize_run(run, is_url(directory))
        | {"data": data_digests[index], "config": {key: values[index] for key, values in settings.items()}}
        for index, run in enumerate(runs)
    ]
    for warning in format_comparability_warnings(runs):
        log.warning(f"{warning}")
    if as_json:
        print(json.dumps(replace_non_finite({"runs": summaries})))
    else:
        _print_table(summaries, list(settings), shows_data=len(set(data_digests)) > 1)


def _find_run_names(directory: Path) -> list[str]:
    """Return the relative paths of the run directories, without refits and archived runs."""
    if is_url(directory):
        bucket = Bucket(str(directory))
        paths = map(PurePosixPath, bucket.call_with_retry(bucket.list_files))
        names = {str(path.parent) for path in paths if path.name == RUN_RECORD_FILE}
        return sorted(name for name in names if not _is_part_of_run(PurePosixPath(name), names))
    run_names = []
    for parent, directory_names, filenames in os.walk(directory, followlinks=True):
        relative_path = Path(parent).relative_to(directory)
        if RUN_RECORD_FILE in filenames:
            run_names.append(str(relative_path))
        is_leaf = RUN_RECORD_FILE in filenames or len(relative_path.parts) == _MAX_DEPTH
        directory_names[:] = [] if is_leaf else sorted(name for name in directory_names if not name.startswith("."))
    return run_names


def _is_part_of_run(path: PurePosixPath, run_names: set[str]) -> bool:
    return path.name.startswith((ARCHIVE_PREFIX, REFIT_DIRECTORY)) and str(path.parent) in run_names


def _get_start_time(run: RunData) -> str | None:
    return run.record.starts[0].get("time") if run.record.starts else None


def _summarize_run(run: RunData, is_remote: bool) -> dict[str, Any]:
    checkpoints, _ = lookup.list_checkpoints(run.path)
    is_refitted = bool(checkpoints and lookup.find_refit_checkpoint(lookup.find_best_checkpoint(run.path)))
    refit_directory = RunDirectory(resolve_refit_path(run.path))
    metrics_by_split = dict(run.best_metrics)
    refit_record = refit_directory.read_record() if is_refitted else None
    if refit_record and refit_record.ending and refit_record.ending.test:
        metrics_by_split["test"] = refit_record.ending.test
    run_result = run.record.ending
    if run_result and (is_refitted or not (run.record.config["train"].get("refit") or refit_directory.path.exists())):
        status = "finished"
    elif is_remote:
        status = "unfinished"
    else:
        status = "running" if RunDirectory(run.path).is_locked() else "interrupted"
    return {
        "name": run.name,
        "status": status,
        "refitted": is_refitted,
        "started": _get_start_time(run),
        "step": checkpoints[-1].manifest.step if checkpoints else run_result.step if run_result else 0,
        "metrics": {
            f"{split}/{name}": value
            for split, metrics in metrics_by_split.items()
            for name, value in extract_scalar_metrics(metrics).items()
        },
    }


def _print_table(summaries: list[dict[str, Any]], setting_keys: list[str], shows_data: bool) -> None:
    metric_names = list(dict.fromkeys(name for summary in summaries for name in summary["metrics"]))
    displayed_keys = setting_keys[:_MAX_SETTING_COLUMNS]
    rows: list[list[Any]] = [
        ["run", "status", "started", "step", *metric_names, *["data"] * shows_data, *displayed_keys]
    ]
    for summary in summaries:
        rows.append(
            [
                summary["name"],
                "refitted" if summary["refitted"] and summary["status"] == "finished" else summary["status"],
                (summary["started"] or "")[:16].replace("T", " "),
                summary["step"],
                *(summary["metrics"].get(name, "") for name in metric_names),
                *[summary["data"]] * shows_data,
                *(_format_setting(summary["config"][key]) for key in displayed_keys),
            ]
        )
    print(format_table(rows))
    if len(setting_keys) > len(displayed_keys):
        print(f"\n{len(setting_keys) - len(displayed_keys):,} more config keys differ. --json lists all of them.")


def _format_setting(value: Any) -> str:
    """Return a config value as text. A long one keeps its end, where two paths usually differ."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= _MAX_CELL_LENGTH else f"...{text[3 - _MAX_CELL_LENGTH :]}"
