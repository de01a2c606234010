"""Weighted means of the values that steps report, fetched from the device in batches."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from trainer_cli.utils.tensors import fetch_scalars


def fetch_columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Return a column of Python numbers for each key, in one transfer each. A missing entry becomes None."""
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = fetch_scalars([row[name] for row in rows if name in row])
        if len(values) < len(rows):
            present_values = iter(values)
            values = [next(present_values) if name in row else None for row in rows]
        columns[name] = values
    return columns


class RunningMeans:
    def __init__(self, sums: dict[str, list[float]] | None = None) -> None:
        self.sums = sums or {}  # By name: the weighted sum of the values, and the sum of the weights.

    def add(self, columns: Mapping[str, list[Any]], weights: list[float]) -> None:
        """Add a result of `fetch_columns`, with one weight for each row. Rows of weight 0 are ignored."""
        for name, values in columns.items():
            weighted_sum, total_weight = self.sums.get(name, (0.0, 0.0))
            for value, weight in zip(values, weights, strict=True):
                if weight and value is not None:
                    weighted_sum += value * weight
                    total_weight += weight
            if total_weight:
                self.sums[name] = [weighted_sum, total_weight]

    def merge(self, other_means: "RunningMeans") -> None:
        """Add the sums of `other_means`."""
        for name, (other_sum, other_weight) in other_means.sums.items():
            weighted_sum, total_weight = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = [weighted_sum + other_sum, total_weight + other_weight]

    def compute_means(self) -> dict[str, float]:
        """Return each mean, with `loss` first. It is NaN if the total weight is 0."""
        means = {
            name: weighted_sum / weight if weight else math.nan for name, (weighted_sum, weight) in self.sums.items()
        }
        return dict(sorted(means.items(), key=lambda item: item[0] != "loss"))
