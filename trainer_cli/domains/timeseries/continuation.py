"""Joining new rows to the history that a model stores, and checking that a panel can be forecast."""

from dataclasses import replace

import numpy as np

from trainer_cli.data.tables.column import Columns
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.timeseries.encoder import SeriesEncoder
from trainer_cli.domains.timeseries.history_checks import check_no_skipped_steps
from trainer_cli.domains.timeseries.panel import Panel
from trainer_cli.domains.timeseries.schema import Covariate, SeriesSchema, has_column, read_series_keys
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log

_MAX_CLOSED_CATEGORIES = 10  # A covariate with more, such as the name of a campaign, is expected to get new ones.


def read_continued_panel(encoder: SeriesEncoder, columns: Columns) -> Panel:
    """Return the series in `columns`, each preceded by the stored history that is earlier than its first target.

    A table that has only the series columns selects stored series. Raise `InputError` for a series with no history.
    """
    schema = encoder.table_schema
    stored_panel = encoder.stored_panel
    table = columns.profile.table
    if len(table.column_names) == len(schema.series_columns):
        keys, _ = read_series_keys(columns, schema.series_columns)
        matches = stored_panel.find_series(stored_panel.match_keys(keys))
        if (matches < 0).any():
            raise InputError(
                f"{table.name}: {schema.format_series(keys[matches.argmin()])} is not in the training data. "
                f"Add its history, as rows with {[*schema.time_format.fields, schema.target]}."
            )
        return stored_panel.select_series(matches)
    # Rows without the target column only supply known covariates. Any other column may be the misnamed target.
    if not schema.get_covariates("known") or list_unused_columns(schema, columns, schema.covariates):
        columns[schema.target].numbers(schema.decimal_mark)
    later_panel = schema.read_panel(columns)
    later_panel = replace(later_panel, keys=stored_panel.match_keys(later_panel.keys))
    panel = _join_panels(schema, stored_panel, later_panel, encoder.history_length, table.name)
    if not panel.history_lengths.all():
        raise InputError(
            f"{table.name}: {schema.format_series(panel.keys[panel.history_lengths.argmin()])} has no value in "
            f"'{schema.target}', and does not continue a training series. Add at least one target value."
        )
    is_new = stored_panel.find_series(panel.keys) < 0
    for covariate in schema.get_covariates("static"):
        if is_new.any() and not has_column(columns, covariate.name):
            raise InputError(
                f"{table.name} has no column '{covariate.name}', which is needed because "
                f"{schema.format_series(panel.keys[is_new.argmax()])} is not in the training data."
            )
    if schema.gaps == "missing":
        return panel
    check_no_skipped_steps(encoder, later_panel, table.name)
    return panel.fill_gaps_with_zeros()


def warn_about_absent_series(encoder: SeriesEncoder, panel: Panel, table_name: str) -> None:
    """With `gaps: zero`, warn about the training series that `panel` lacks, since their targets may all be 0."""
    schema = encoder.table_schema
    absent_series = np.flatnonzero(panel.find_series(encoder.keys) < 0)
    if schema.gaps == "zero" and len(absent_series):
        log.warning(
            f"{len(absent_series):,} training series have no row in {table_name} and are skipped, such as "
            f"{schema.format_series(encoder.keys[absent_series[0]])}. To include one, add a row in which "
            f"'{schema.target}' is 0."
        )


def add_future_covariates(encoder: SeriesEncoder, panel: Panel, columns: Columns) -> Panel:
    """Return `panel` with the known covariates of `columns` after the history of each series that it lists."""
    schema = encoder.table_schema
    name = columns.profile.table.name
    if not schema.get_covariates("known"):
        raise InputError(
            f"--future {name} has no effect, because the model has no covariate that is known in advance. Set such a "
            "column to `known` under the source's `columns`, and train again."
        )
    if unused_names := list_unused_columns(schema, columns, schema.get_covariates("known")):
        log.info(f"Unused columns of {name}, which are not `known`: {format_truncated_list(unused_names, 20)}.")
    future = schema.read_panel(columns, is_future=True)
    future = replace(future, keys=panel.match_keys(future.keys))
    is_listed = panel.find_series(future.keys) >= 0
    is_unknown = ~is_listed & (encoder.stored_panel.find_series(encoder.stored_panel.match_keys(future.keys)) < 0)
    if is_unknown.any():
        example = schema.format_series(future.keys[is_unknown.argmax()])
        log.warning(f"Skipped {is_unknown.sum():,} series of {name} that have no history, such as {example}.")
    if not is_listed.any():
        return panel
    future = future.select_series(np.flatnonzero(is_listed))
    future = replace(future, static_values=np.full_like(future.static_values, np.nan))
    joined_panel = _join_panels(schema, panel, future, encoder.horizon, name)
    matches = joined_panel.find_series(panel.keys)
    is_joined = np.isin(matches, np.flatnonzero(joined_panel.history_lengths))
    series_count = len(panel.keys)
    return panel.append_series(joined_panel).select_series(
        np.where(is_joined, series_count + matches, range(series_count))
    )


def list_unused_columns(schema: SeriesSchema, columns: Columns, covariates: list[Covariate]) -> list[str]:
    """Return the table's columns other than the series columns, the time columns and `covariates`."""
    names = [*schema.series_columns, *schema.time_format.fields, *(covariate.name for covariate in covariates)]
    used_names = set(map(normalize_name, names))
    return [name for name in columns.profile.table.column_names if normalize_name(name) not in used_names]


def _join_panels(
    schema: SeriesSchema, previous_panel: Panel, later_panel: Panel, max_gap: int, table_name: str
) -> Panel:
    matches = previous_panel.find_series(later_panel.keys)
    phases = np.where(matches >= 0, previous_panel.phases[matches], later_panel.phases)
    is_irregular = schema.frequency.find_irregular_rows(later_panel.phases, phases)
    if is_irregular.any():
        series = int(is_irregular.argmax())
        previous_time = schema.format_position(previous_panel, matches[series], 0)
        raise InputError(
            f"{table_name}: {schema.format_position(later_panel, series, 0)} is not aligned with the previous times of "
            f"{schema.format_series(later_panel.keys[series])}, such as {previous_time} "
            f"with a time step of {schema.frequency.format_step()}."
        )
    return later_panel.prepend_history(previous_panel, max_gap)


def check_known_covariates(encoder: SeriesEncoder, panel: Panel, hint: str) -> None:
    """Raise `InputError`, which ends with `hint`, unless each series has a row for each step of its horizon.

    Those rows' values are checked too.
    """
    schema = encoder.table_schema
    names = [covariate.name for covariate in schema.get_covariates("known")]
    if not names:
        return
    positions = panel.history_lengths[:, None] + np.arange(encoder.horizon)
    is_inside = positions < panel.lengths[:, None]
    cells = (panel.offsets[:, None] + positions) * is_inside
    has_row = is_inside & panel.has_row[cells]
    if not has_row.all():
        series, step = np.argwhere(~has_row)[0]
        raise InputError(
            f"The forecast needs the known covariates {names} for the next {encoder.horizon} steps, but "
            f"{schema.format_series(panel.keys[series])} has no row for "
            f"{schema.format_position(panel, series, positions[series, step])}. {hint}"
        )
    _check_known_values(encoder, panel, cells.ravel())


def _check_known_values(encoder: SeriesEncoder, panel: Panel, cells: np.ndarray) -> None:
    """Raise `InputError` if one of `cells` has a missing number or a new category, and the stored history has none."""
    schema = encoder.table_schema
    stored_panel = encoder.stored_panel
    for column, covariate in enumerate(schema.get_covariates("known"), schema.get_value_slice("known").start):
        is_unknown = covariate.find_unknown_values(panel.values[cells, column])
        if (
            not is_unknown.any()
            or covariate.find_unknown_values(stored_panel.values[stored_panel.has_target, column]).any()
        ):
            continue
        (series,), (position,) = panel.locate_cells(cells[is_unknown][:1])
        location = (
            f"'{covariate.name}' in {is_unknown.sum():,} of the rows to forecast, such as that of "
            f"{schema.format_series(panel.keys[series])} for {schema.format_position(panel, series, position)}"
        )
        if covariate.categories is None:
            raise InputError(f"There is no value for {location}. The training data has one in each row, so add it.")
        if len(covariate.categories) <= _MAX_CLOSED_CATEGORIES:
            raise InputError(f"There is an unknown value for {location}. Use one of {covariate.categories}.")
        log.warning(f"There is an unknown value for {location}. The model has not learned its effect.")
