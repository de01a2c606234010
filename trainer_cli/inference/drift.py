"""Testing whether the columns of new rows are distributed as in training.

Each range of bins, or each category, gets Fisher's exact test. Bonferroni's correction over all of those, in all
columns, bounds the probability of any false positive.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from trainer_cli.data.histograms import MISSING_BIN, UNSEEN_BIN, Histogram
from trainer_cli.data.schema import DataSpec

MIN_PSI = 0.02  # A smaller change is not reported, however significant. It is a shift by 0.15 standard deviations.
_MAX_EFFECTIVE_ROWS = 100_000
_TAIL_DEVIATIONS = 8  # A tail's terms are summed over this many standard deviations.


@dataclass(frozen=True)
class ColumnDrift:
    """The result for one column. `change` names the rows whose fraction has changed most significantly."""

    drifted: bool
    p_value: float  # It is adjusted for the number of tests in all columns.
    psi: float  # The population stability index.
    change: str
    training_fraction: float
    fraction: float


class _Events(NamedTuple):
    """The subsets of rows that are tested. Each array has the shape (2, events): the training rows, and the new."""

    descriptions: list[str]
    counts: np.ndarray
    totals: np.ndarray


def detect_drift(
    spec: DataSpec, bin_counts: Mapping[str, np.ndarray], false_alarm_rate: float
) -> dict[str, ColumnDrift]:
    """Compare each column's `bin_counts` with its histogram in `spec`. The results are in descending order of PSI.

    `false_alarm_rate` bounds the family-wise error rate: the probability that any column is wrongly `drifted`.
    """
    results = {}
    for name, new_counts in bin_counts.items():
        histogram = spec.histograms[name]
        counts = np.stack([histogram.counts, new_counts])
        events = _list_events(histogram, counts)
        p_values = _compute_fisher_p_values(events, histogram.design_effect)
        fractions = events.counts / events.totals.clip(min=1)
        test_count = len(p_values)
        if histogram.value_type == "category":
            # The binned categories were selected by frequency, so the correction counts all categories.
            test_count = max(test_count, spec.inputs[name].get_category_count() or 0)
            if fractions[1, UNSEEN_BIN] < fractions[0, UNSEEN_BIN]:  # A decrease in unseen categories is not drift.
                p_values[UNSEEN_BIN] = 1
        index = np.lexsort([-np.abs(fractions[1] - fractions[0]), p_values])[0]
        p_value = min(1.0, float(p_values[index]) * test_count * len(bin_counts))
        psi = _compute_psi(counts)
        is_drifted = p_value <= false_alarm_rate and psi >= MIN_PSI
        results[name] = ColumnDrift(is_drifted, p_value, psi, events.descriptions[index], *fractions[:, index].tolist())
    return dict(sorted(results.items(), key=lambda item: (not item[1].drifted, -item[1].psi)))


def _list_events(histogram: Histogram, counts: np.ndarray) -> _Events:
    """Return the events of a column. The last is a missing value, and the others are among the rows with a value."""
    present_counts = counts[:, :MISSING_BIN]
    if histogram.value_type == "category":
        descriptions = [*map(repr, histogram.categories), "a category that was not in training"]
        event_counts = counts[:, [*range(len(histogram.categories)), UNSEEN_BIN]]
    else:
        # A range that ends with the last bin is the complement of one that starts with the first.
        starts, stops = np.triu_indices(len(histogram.edges) + 1, 1)
        cumulative_counts = np.pad(present_counts.cumsum(1), ((0, 0), (1, 0)))
        event_counts = cumulative_counts[:, stops] - cumulative_counts[:, starts]
        lower_bounds = ["", *(f"{_format_bound(histogram, edge, '>=', '>')} and " for edge in histogram.edges)]
        upper_bounds = [_format_bound(histogram, edge, "<", "<=") for edge in histogram.edges]
        subject = "length" if histogram.value_type == "length" else "value"
        descriptions = [
            f"{subject} {lower_bounds[start]}{upper_bounds[stop - 1]}"
            for start, stop in zip(starts, stops, strict=True)
        ]
    present_totals = present_counts.sum(1, keepdims=True).repeat(len(descriptions), 1)
    return _Events(
        [*descriptions, "missing"],
        np.column_stack([event_counts, counts[:, MISSING_BIN]]),
        np.column_stack([present_totals, counts.sum(1)]),
    )


def _format_bound(histogram: Histogram, edge: float, operator: str, operator_if_rounded_down: str) -> str:
    if histogram.value_type == "date":
        return f"{operator} {np.datetime64(round(edge * 1440), 'm')}".removesuffix("T00:00")
    rounded_edge = float(f"{round(edge, 11):.5g}") + 0
    return f"{operator_if_rounded_down if rounded_edge < edge else operator} {rounded_edge:.10g}"


def _compute_fisher_p_values(events: _Events, design_effect: float) -> np.ndarray:
    """Return each event's two-sided p-value: twice the tail probability of the hypergeometric distribution."""
    scales = np.minimum(1 / design_effect, _MAX_EFFECTIVE_ROWS / events.totals.clip(min=1))
    training_counts, new_counts = torch.from_numpy((events.counts * scales).round())[:, :, None]
    training_totals, new_totals = torch.from_numpy((events.totals * scales).round())[:, :, None]
    pooled_counts = training_counts + new_counts
    directions = torch.where(new_counts * training_totals >= training_counts * new_totals, 1, -1)
    term_count = 10 + _TAIL_DEVIATIONS * math.sqrt(torch.minimum(training_totals, new_totals).max()) / 2
    tail_counts = new_counts + directions * torch.arange(int(term_count))
    log_probabilities = (
        _compute_log_binomials(new_totals, tail_counts)
        + _compute_log_binomials(training_totals, pooled_counts - tail_counts)
        - _compute_log_binomials(new_totals + training_totals, pooled_counts)
    )
    return (2 * log_probabilities.exp().sum(1)).clamp(max=1).numpy()


def _compute_log_binomials(totals: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Return the logarithm of `totals` choose `counts`, which is -inf for a count outside the range 0 to its total."""
    return (totals + 1).lgamma() - (counts + 1).lgamma() - (totals - counts + 1).lgamma()


def _compute_psi(counts: np.ndarray) -> float:
    """Return the population stability index of two rows of `counts`. Additive smoothing handles empty bins."""
    fractions = counts / counts.sum(1, keepdims=True)
    training_fractions, new_fractions = fractions + 0.5 / counts.sum(1).min()
    return float((new_fractions - training_fractions) @ np.log(new_fractions / training_fractions))
