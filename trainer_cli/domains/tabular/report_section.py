"""The report's column importance and the inputs of its worst errors. Both need the original table."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from trainer_cli.config.schema import GroupSplit
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.tabular.source import TableSource
from trainer_cli.errors import InputError
from trainer_cli.inference.held_out import build_split_loaders, has_data_changed
from trainer_cli.inference.importance import compute_column_importance
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.charts import create_axes, render_svg
from trainer_cli.reports.runs import RunData
from trainer_cli.reports.sections import ReportContent, ReportContext
from trainer_cli.utils.log import log, set_terminal_log_level

_MAX_WORST_ERROR_COLUMNS = 6
_MAX_ID_COLUMNS = 3
_MAX_CELL_LENGTH = 300  # A cell may contain a long text or an embedded image file.
_MAX_BAR_COUNT = 20


def build_importance_section(run: RunData, context: ReportContext) -> ReportContent | None:
    """Return the importance chart, and the worst rows' ids and most important columns, for a run on a table."""
    train_source = run.record.config["data"].get("train") or {}
    if train_source.get("type") != "table" or "plots" not in run.final_metrics:
        return None
    content = ReportContent()
    try:
        with set_terminal_log_level(logging.ERROR):
            model = context.load_model()
            split_name, loader = next(iter(build_split_loaders(model, run.final_split).items()))
            source = _get_unchanged_source(model, split_name)
            if source:
                content.worst_error_ids = _read_worst_rows(source, run, _find_id_columns(source, model))
            importance = compute_column_importance(model, loader)
            if source:
                content.worst_error_columns = _read_worst_rows(source, run, list(importance)[:_MAX_WORST_ERROR_COLUMNS])
    except InputError as error:
        log.info(f"The report has no column importance for {run.name}. {error}")
        return content
    content.charts = {"Predictions": [_draw_importance(importance, context.title_prefix)]}
    return content


def _get_unchanged_source(model: LoadedModel, split_name: str) -> TableSource | None:
    """Return the table that contains the split, or None if the saved row ids would now refer to other rows."""
    data = model.model_context.data
    if model.saved_model and has_data_changed(data, model.saved_model, split_name):
        return None
    source = data.sources.get(split_name) or data.sources["train"]
    return source if isinstance(source, TableSource) else None


def _find_id_columns(source: TableSource, model: LoadedModel) -> list[str]:
    """Return the columns of the type `id`, the group column, and those that name image files."""
    method = model.model_context.data.validation_split.method
    group_key = normalize_name(method.group) if isinstance(method, GroupSplit) else None
    column_types = replace(source.roles, features=None).get_column_types(source.profile)
    names = [
        name
        for name, column_type in column_types.items()
        if column_type in ("id", "image") or normalize_name(name) == group_key
    ]
    return names[:_MAX_ID_COLUMNS]


def _read_worst_rows(source: TableSource, run: RunData, column_names: list[str]) -> dict[str, list[str]]:
    row_ranges = [range(row["id"], row["id"] + 1) for row in run.final_metrics["plots"]["worst"]]
    read_strings = source.profile.table.read_strings
    return {name: [read_strings(name, rows)[0][:_MAX_CELL_LENGTH] for rows in row_ranges] for name in column_names}


def _draw_importance(importance: Mapping[str, float], title_prefix: str) -> str:
    names = list(importance)[:_MAX_BAR_COUNT]
    axes = create_axes(f"{title_prefix}Importance", 4)
    axes.barh(range(len(names)), [importance[name] for name in names], tick_label=[name[:28] for name in names])
    axes.invert_yaxis()
    axes.set_xlabel("increase in loss when shuffled, relative to the baseline's loss")
    return render_svg(axes)
