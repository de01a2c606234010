"""Inferring a table's targets, column types and split for `trainer init`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.options import resolve_constructor
from trainer_cli.config.schema import Component, SplitChoice
from trainer_cli.data.schema import DataSpec, TargetKind, check_class_count
from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.tabular.analysis.repeated_content import find_column_with_row_per_label
from trainer_cli.domains.tabular.analysis.task_inference import infer_label_separator, infer_target_type
from trainer_cli.domains.tabular.labelled_table import LabelledTable
from trainer_cli.domains.tabular.multimodal_columns import MultimodalColumn
from trainer_cli.domains.tabular.recipes.column_detection import configure_encoders, detect_multimodal_columns
from trainer_cli.domains.tabular.recipes.sentinel_detection import find_missing_value_markers
from trainer_cli.domains.tabular.recipes.unsupported_layouts import (
    check_no_split_column,
    check_no_text_pairs,
    check_no_token_labels,
)
from trainer_cli.domains.tabular.source import TableSource
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.request import InitRequest
from trainer_cli.utils.log import escape_unprintable, set_terminal_log_level
from trainer_cli.utils.terminal_format import format_table

_CONVENTIONAL_TARGET_NAMES = ("target", "label", "labels", "class", "y")
_INSPECTED_ROW_COUNT = 20_000
_EXCLUDED_TYPE_DESCRIPTIONS = {"id": "an id", "text": "free text"}


@dataclass(frozen=True)
class TableAnalysis:
    """The result of `analyze_table`."""

    labelled_table: LabelledTable
    spec: DataSpec
    split: SplitChoice
    target_names: list[str]
    target_type: TargetKind
    source_options: dict[str, Any]
    """The validated options of the user, and the inferred `label_separator`."""
    multimodal_columns: dict[str, MultimodalColumn]
    exclusion_reasons: dict[str, str]

    @property
    def column_types(self) -> dict[str, str]:
        """The type to write for each input column, including the excluded ones."""
        excluded_types = {
            name: reason if reason in _EXCLUDED_TYPE_DESCRIPTIONS else "ignore"
            for name, reason in self.exclusion_reasons.items()
        }
        return {**self.labelled_table.column_types, **excluded_types}


def analyze_table(path: Path, request: InitRequest) -> TableAnalysis:
    """Read the table at `path` with the arguments of `request`. Raise `InputError` if it cannot be trained on."""
    source_config = {"type": "table", "path": str(path), "target": request.targets or "", **request.source_options}
    _, arguments = resolve_constructor("source", Component.model_validate(source_config), "option")
    source = TableSource(**arguments)
    source_options = {name: arguments[name] for name in request.source_options}
    table = source.profile.table
    reserved_names = set(map(normalize_name, (*request.targets, *source.roles.columns)))
    candidate_names = source.roles.features or table.column_names
    check_no_text_pairs(
        source.profile, [name for name in candidate_names if normalize_name(name) not in reserved_names]
    )
    target_names = _resolve_target_names(source, request.targets)
    if len(target_names) == 1 and "label_separator" not in source_options:
        check_no_token_labels(source.profile, target_names[0])
    source.roles.targets = target_names
    columns = Columns(source.profile, range(table.row_count))
    requested_type = request.target_type
    if len(target_names) == 1 and "label_separator" not in source_options and requested_type in (None, "tags"):
        source.roles.label_separator = infer_label_separator(columns, target_names[0], requested_type == "tags")
        source_options["label_separator"] = source.roles.label_separator
    target_type: TargetKind = "tags"
    if not source.roles.label_separator:
        target_type = requested_type or infer_target_type(columns, target_names)
    _add_multimodal_columns(source, columns, path.parent, request)
    labelled_table = source.get_labelled_table(target_type)
    declared_markers = request.source_options.get("missing_values") or {}
    if isinstance(declared_markers, dict) and (markers := find_missing_value_markers(labelled_table)):
        for name, values in markers.items():
            print(
                escape_unprintable(f"In '{name}', `missing_values` marks {format_truncated_list(values)} as missing.")
            )
        print("Such codes lie apart from the column's other values. If they are real, replace the list with [].\n")
        table.close()
        options = {**request.source_options, "missing_values": declared_markers | markers}
        return analyze_table(path, replace(request, source_options=options))
    configured_names = set(map(normalize_name, (*source.roles.columns, *(source.roles.features or []))))
    for name, column_type in labelled_table.column_types.items():
        if column_type == "category" and normalize_name(name) not in configured_names:
            check_no_split_column(labelled_table.columns[name])
    if not request.task and (
        repeated_name := find_column_with_row_per_label(labelled_table.split_detector, labelled_table.column_types)
    ):
        raise InputError(
            f"{table.name} repeats values of '{repeated_name}' with another '{target_names[0]}' each time, as for "
            "several labels of one sample. Join them in one row, as in `red;big`. If each row is a sample with one "
            "class, pass --task classification."
        )
    split = labelled_table.choose_split()
    with set_terminal_log_level():
        spec = labelled_table.fit(np.arange(len(labelled_table.rows)), split.method, with_histograms=False)
    check_class_count(spec)
    return TableAnalysis(
        labelled_table=labelled_table,
        spec=spec,
        split=split,
        target_names=target_names,
        target_type=target_type,
        source_options=source_options,
        multimodal_columns={
            table.resolve_column_name(name): column for name, column in source.roles.multimodal.items()
        },
        exclusion_reasons=labelled_table.feature_selector.find_excluded_columns(split.method),
    )


def format_analysis(analysis: TableAnalysis) -> str:
    """Return a table of the columns with their inferred types, followed by the reason for the split."""
    rows = [["column", "type", ""]]
    for name, column_type in analysis.column_types.items():
        reason = analysis.exclusion_reasons.get(name)
        if reason is None:
            summary = analysis.spec.inputs[name].format_summary()
        else:
            summary = f"excluded: {_EXCLUDED_TYPE_DESCRIPTIONS.get(reason, reason)}"
        rows.append([name, "text" if column_type == "words" else column_type, summary])
    rows += [[name, "target", encoder.format_summary()] for name, encoder in analysis.spec.targets.items()]
    if not analysis.split.reason:
        return format_table(rows)
    split_summary = escape_unprintable(f"data.split is {analysis.split.yaml_value}, because {analysis.split.reason}.")
    return f"{format_table(rows)}\n\n{split_summary}"


def _resolve_target_names(source: TableSource, targets: Sequence[str]) -> list[str]:
    table = source.profile.table
    if not targets:
        targets = [name for name in table.column_names if name.lower() in _CONVENTIONAL_TARGET_NAMES]
        if len(targets) != 1:
            column_names = format_truncated_list(table.column_names, 40)
            raise InputError(f"Specify the column to predict with --target. The columns are {column_names}.")
    elif len(targets) == 1 and normalize_name(targets[0]) not in map(normalize_name, table.column_names):
        targets = targets[0].split(",")
    return [table.resolve_column_name(name) for name in targets]


def _add_multimodal_columns(source: TableSource, columns: Columns, directory: Path, request: InitRequest) -> None:
    roles = source.roles
    configured_names = set(map(normalize_name, roles.columns))
    inferred_types = {}
    for name, column_type in source.get_column_types().items():
        if normalize_name(name) in configured_names:
            continue
        # A line with an extra delimiter puts a few values in a column that has no header.
        if normalize_name(name).startswith("unnamed") and columns[name].get_presence_mask("text").mean() < 0.05:
            roles.columns[name] = "ignore"
        else:
            inferred_types[name] = column_type
    first_rows = Columns(columns.profile, columns.rows[:_INSPECTED_ROW_COUNT])
    multimodal_columns = roles.multimodal | detect_multimodal_columns(first_rows, inferred_types, directory)
    roles.add_multimodal_columns(configure_encoders(first_rows, multimodal_columns, list(roles.multimodal), request))
