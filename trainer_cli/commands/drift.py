"""`trainer drift`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.config.schema import TimeSplit
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.inference.drift import ColumnDrift, detect_drift
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.registry import resolve_component
from trainer_cli.utils.log import escape_unprintable, format_count
from trainer_cli.utils.terminal_format import format_path, format_table


def print_drift(flags: ModelFlags, input_path: Path, false_alarm_rate: float, as_json: bool) -> None:
    """Print how each feature column of the table at `input_path` differs from the model's training rows."""
    model = flags.load_model()
    spec = model.model_context.data.spec
    _check_has_histograms(model)
    source_config = model.get_source_config_for_path(input_path)
    source_class: Any = resolve_component("source", source_config.type)
    file_source_config = source_class.get_file_source_config(source_config, spec)  # Shards are read as one table.
    bin_counts = model.model_context.data.build_source(file_source_config, "input").count_histogram_bins(spec)
    row_count = int(next(iter(bin_counts.values())).sum())
    skipped_columns = _find_skipped_columns(model)
    tested_counts = {name: counts for name, counts in bin_counts.items() if name not in skipped_columns}
    results = detect_drift(spec, tested_counts, false_alarm_rate)
    drifted_names = [name for name, result in results.items() if result.drifted]
    if as_json:
        summary = {
            "drifted": drifted_names,
            "columns": {name: asdict(result) for name, result in results.items()},
            "skipped": skipped_columns,
            "samples": row_count,
            "false_alarm_rate": false_alarm_rate,
            "checkpoint": model.name,
        }
        print(json.dumps(summary))
        return
    print(f"{input_path} ({format_count(row_count, 'row')}) against the training rows of {format_path(model.name)}\n")
    if results:
        rows = [_format_row(name, result) for name, result in results.items()]
        print(format_table([["column", "drifted", "psi", "most significant change"], *rows]), end="\n\n")
    for name, reason in skipped_columns.items():
        print(f"Skipped {escape_unprintable(name)}: {reason}.")
    print(
        f"{len(drifted_names)} of {format_count(len(results), 'column')} drifted. If the distribution is unchanged, "
        f"the probability of a false alarm in any column is at most {100 * false_alarm_rate:g}%."
    )


def _check_has_histograms(model: LoadedModel) -> None:
    spec = model.model_context.data.spec
    if spec.histograms:
        return
    if not spec.get_used_columns():
        raise InputError(f"`drift` compares the columns of a table, and {model.name} has no table columns as inputs.")
    if model.saved_model and model.saved_model.manifest.format_version < 3:
        raise InputError(
            f"{model.name} has format version {model.saved_model.manifest.format_version}, and was saved without the "
            "training distributions that `drift` needs. Train it again with this release, in a new --save-dir."
        )
    raise InputError(
        f"{model.name} has no training distribution of its columns, {format_truncated_list(spec.get_used_columns())}. "
        "Only numbers, dates, categories and text have one, in a run that was started with release 0.4.0 or later."
    )


def _find_skipped_columns(model: LoadedModel) -> dict[str, str]:
    """Return the reason for each feature column that is not compared."""
    data = model.model_context.data
    method = data.validation_split.method
    time_columns = method.columns if isinstance(method, TimeSplit) else []
    reasons = {}
    for name in data.spec.get_used_columns():
        if name not in data.spec.histograms:
            reasons[name] = "a column of this type has no stored distribution"
        elif normalize_name(name) in map(normalize_name, time_columns):
            reasons[name] = "it is the time of data.split, which is expected to advance"
    return reasons


def _format_row(name: str, result: ColumnDrift) -> list[object]:
    change = f"{result.change}: {result.training_fraction:.1%} of rows in training, {result.fraction:.1%} now"
    return [name, "yes" if result.drifted else "", f"{result.psi:.3f}", change if result.drifted else ""]
