"""Checks for histories that are valid tables but would give wrong forecasts or backtests."""

import numpy as np

from trainer_cli.domains.timeseries.encoder import SeriesEncoder
from trainer_cli.domains.timeseries.panel import Panel
from trainer_cli.domains.timeseries.schema import SeriesSchema
from trainer_cli.errors import InputError
from trainer_cli.utils.log import log

_MAX_REVEALED_FRACTION = 0.02  # It approximates the relative reduction of the backtests' error.
_MIN_REVEALED_COUNT = 5
_REFERENCE_STEPS = 3
_MIN_PREVIOUS_RATIOS = 8
_MAX_PREVIOUS_RATIOS = 400
_MAX_PARTIAL_RATIO = 0.8


def check_covariates_do_not_reveal_rows(schema: SeriesSchema, panel: Panel) -> None:
    """Raise `InputError` if filling the gaps of `panel` with zeros would leak the target through a known covariate.

    A filled cell repeats the previous row's value, so each change of that value implies a target other than 0.
    """
    cells = np.flatnonzero(panel.has_target)
    series, _ = panel.locate_cells(cells)
    gap_fractions = panel.count_gaps() / panel.history_lengths
    weights = gap_fractions[series[1:]] * (np.diff(series) == 0)
    max_revealed_count = max(_MIN_REVEALED_COUNT, _MAX_REVEALED_FRACTION * panel.history_lengths.sum())
    for column, covariate in enumerate(schema.get_covariates("known"), schema.get_value_slice("known").start):
        values = np.nan_to_num(panel.values[cells, column], nan=np.inf)
        revealed_count = weights[values[1:] != values[:-1]].sum()
        if revealed_count > max_revealed_count and panel.find_shared_values(column) is None:
            raise InputError(
                f"The known covariate '{covariate.name}' would leak the target into the backtests. With `gaps: zero`, "
                f"it has values only where '{schema.target}' is not 0, so each of its changes reveals such a row. Add "
                f"the absent rows, with 0 in '{schema.target}' and the value that '{covariate.name}' had, or set it to "
                "`past` under the source's `columns`."
            )


def check_no_skipped_steps(encoder: SeriesEncoder, later_panel: Panel, table_name: str) -> None:
    """Raise `InputError` if `gaps: zero` would fill an implausibly long period before `later_panel`.

    The limit is twice the longest run of steps in which all of the same series are 0 in the stored history.
    """
    schema = encoder.table_schema
    stored_panel = encoder.stored_panel
    matches = stored_panel.find_series(later_panel.keys)
    if not ((matches >= 0) & (later_panel.history_lengths > 0)).any():
        return
    previous_panel = stored_panel.select_series(matches[matches >= 0])
    end_step = previous_panel.end_steps.max()
    skipped_count = later_panel.get_steps(np.flatnonzero(later_panel.has_target)).min() - end_step
    start_step = previous_panel.first_steps.min()
    nonzero_steps = previous_panel.get_steps(np.flatnonzero(np.abs(previous_panel.values[:, 0]) > 0))
    longest_run = np.diff(np.union1d(nonzero_steps, [start_step - 1, end_step])).max() - 1
    if 2 * longest_run < skipped_count <= encoder.history_length:  # After a longer period, nothing is prepended.
        series = int(previous_panel.end_steps.argmax())
        first_time, last_time = (
            schema.format_position(previous_panel, series, previous_panel.history_lengths[series] + offset)
            for offset in (0, skipped_count - 1)
        )
        raise InputError(
            f"{table_name} has no row from {first_time}, which follows the training data, to {last_time}. With "
            f"`gaps: zero`, '{schema.target}' would be 0 throughout that period. Add its rows. If it was 0, add one "
            f"row with 0 for {first_time}."
        )


def warn_about_partial_last_step(schema: SeriesSchema, panel: Panel) -> None:
    """Warn if the series' total drops at the last step by much more than at earlier ones, as in an unfinished month.

    It is compared with the previous steps and with the previous seasons. Trailing totals of 0 count as one step.
    """
    latest_series = np.flatnonzero(panel.end_steps == panel.end_steps.max())
    lengths = panel.history_lengths[latest_series]
    recent_panel = panel.slice_series(latest_series, (lengths - _MAX_PREVIOUS_RATIOS).clip(min=0), lengths)
    cells = np.flatnonzero(recent_panel.has_target)
    steps, step_indices = np.unique(recent_panel.get_steps(cells), return_inverse=True)
    totals = np.bincount(step_indices, recent_panel.values[cells, 0])
    totals = totals[: len(np.trim_zeros(totals, "b")) + 1]
    if len(totals) <= _REFERENCE_STEPS or totals.min() < 0:
        return
    medians = np.median(np.lib.stride_tricks.sliding_window_view(totals[:-1], _REFERENCE_STEPS), 1)
    steps = steps[: len(totals)]
    comparisons = [(totals[_REFERENCE_STEPS:], medians)]
    for length in schema.frequency.list_season_lengths():
        has_reference = np.isin(steps - length, steps)
        if has_reference[-1]:
            comparisons.append((totals[has_reference], totals[np.isin(steps + length, steps)]))
    for values, references in comparisons:
        if len(references) <= _MIN_PREVIOUS_RATIOS:
            continue
        ratios = np.divide(values, references, out=np.ones(len(references)), where=references > 0)
        if ratios[-1] < _MAX_PARTIAL_RATIO * min(1, np.quantile(ratios[:-1], 0.01)):
            time = schema.format_position(recent_panel, 0, steps[-1] - recent_panel.first_steps[0])
            log.warning(
                f"The total of '{schema.target}' drops to {ratios[-1]:.0%} of its usual level at {time}, at the end "
                "of the data. If that period is incomplete, remove the rows from then on, or the forecast will be "
                "too low."
            )
            return
