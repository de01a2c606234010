"""The recipe for preference data."""

from pathlib import Path

import numpy as np

from trainer_cli import registry
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.preferences import columns
from trainer_cli.domains.language.preferences.source import PreferenceSource
from trainer_cli.domains.language.recipes.chat import build_templated_source, render_fine_tuning_config
from trainer_cli.domains.language.table_rows import iterate_row_chunks
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import Match, Recipe
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import format_count

_TEMPLATE = Path(__file__).with_name("preference.yaml")
_LEARNING_RATES = {"dpo": 0.00005, "kto": 0.00005, "reward_model": 0.0002}  # By task, for LoRA.
_FULL_FINE_TUNING_FACTOR = 0.05
_MAX_EPOCH_COUNT = 3
_BALANCED_RATIO = 4 / 3  # KTO's authors recommend weights within this ratio of balancing the labels.
_DPO_OPTIONS = "\n  loss: sigmoid  # or ipo; or simpo or orpo, which need no reference model"


class PreferenceRecipe(Recipe):
    """Writes DPO or a reward model for pairs, and KTO for labelled completions, with LoRA."""

    description = "a table of preferences"
    option_names = ("task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if not request.is_table or request.task not in (None, *_LEARNING_RATES):
            return Match.NONE
        if request.task or request.source_options.keys() & {"chosen", "rejected", "completion"}:
            return Match.EXPLICIT
        if request.targets or "response" in request.source_options:
            return Match.NONE
        try:
            source, _ = build_source("preference", {"path": str(request.local_path)}, request.source_options)
            ignored_names = set(map(normalize_name, source.ignored_names))
            column_names = request.read_column_names(source.read_options)
            names = [name for name in column_names if normalize_name(name) not in ignored_names]
        except InputError:  # The options or the file are not those of preferences. Other recipes report the cause.
            return Match.NONE
        if columns.find_pair_columns(names) or source.column_options.label:
            return Match.CONTENT
        if label := columns.find_label_column(names):
            return Match.CONTENT if _has_undesirable_labels(request, source, label) else Match.NONE
        if "prompt" not in request.source_options:
            columns.check_no_numbered_responses(str(request.path), names)
        return Match.NONE

    def build_config(self, request: InitRequest) -> str:
        source, options = build_templated_source("preference", request, request.source_options)
        source.task_class = registry.resolve_component("task", request.task or "dpo")
        rows = source.load(source.fit(np.arange(0), "tokens"))
        has_pairs = len(rows.labels) > len(rows)
        task = request.task or ("dpo" if has_pairs else "kto")
        if task != "kto" and not has_pairs:
            raise InputError(
                f"--task {task} requires pairs of `chosen` and `rejected`, but {request.path} has one labelled "
                "completion in each row. Use --task kto."
            )
        desirable_count = int(rows.labels.sum())
        if has_pairs:
            summary = format_count(len(rows), "preference pair")
        else:
            summary = f"{format_count(len(rows), 'completion')}, of which {desirable_count:,} are desirable"
        print(f"{summary}, with {format_count(rows.token_count, 'token')}. The task is {task}.")
        task_options = _DPO_OPTIONS if task == "dpo" else ""
        if task == "kto":
            task_options = _format_label_weights(desirable_count, len(rows.labels) - desirable_count)
        values = {
            "task": task,
            "task_options": task_options,
            "lr": f"{_LEARNING_RATES[task]:.5f}".rstrip("0"),
            "full_lr": f"{_LEARNING_RATES[task] * _FULL_FINE_TUNING_FACTOR:.7f}".rstrip("0"),
        }
        options = {"max_length": source.max_length} | options
        return render_fine_tuning_config(_TEMPLATE, request, options, len(rows), _MAX_EPOCH_COUNT, values)


def _has_undesirable_labels(request: InitRequest, source: PreferenceSource, column: str) -> bool:
    """Return whether any label is `false`. Raises `InputError` for the labels 0 and 1, which may be classes."""
    with source.open_table() as table:
        labels = {normalize_name(row[column]) for rows in iterate_row_chunks(table, [column]) for row in rows}
    if labels in ({"0", "1"}, {"0.0", "1.0"}):
        raise InputError(
            f"{request.path} has conversations whose `{column}` is 0 or 1. If 1 marks a desirable response, add --task "
            f"kto. To fine-tune on all responses, add 'ignore=[{column}]'. To predict it, add --target {column}."
        )
    return "false" in labels


def _format_label_weights(desirable_count: int, undesirable_count: int) -> str:
    """Return the YAML option that equalizes the total weight of both labels, or "" if their counts are similar."""
    min_count, max_count = sorted((desirable_count, undesirable_count))
    if not min_count or max_count <= _BALANCED_RATIO * min_count:
        return ""
    name = "desirable_weight" if desirable_count == min_count else "undesirable_weight"
    return f"\n  {name}: {max_count / min_count:.2f}  # balances the labels"
