"""The metrics of one evaluation, and their stored form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters

_NON_METRIC_NAMES = ("threshold", "positive")


@dataclass
class EvaluationResult:
    sample_count: int
    metrics: dict[str, float]
    details: dict[str, Any]  # Results that are not scalars, such as the confusion matrix.
    plots: dict[str, Any] = field(default_factory=dict)  # Data for the report's figures.
    postprocessing: PostprocessingParameters | None = None

    def to_summary_dict(self) -> dict[str, Any]:
        """Return the results that commands print, which exclude `plots`."""
        return {"samples": self.sample_count, **self.metrics, **self.details}

    def to_dict(self) -> dict[str, Any]:
        """Return the results that a checkpoint stores."""
        return self.to_summary_dict() | ({"plots": self.plots} if self.plots else {})

    @classmethod
    def merge(cls, results_by_source: Mapping[str, Self]) -> Self:
        """Combine the results of several sources, with keys of the form "source/metric".

        A split with a single source uses the name "". The plots and the postprocessing are the first source's.
        """
        metrics: dict[str, float] = {}
        details: dict[str, Any] = {}
        for source_name, result in results_by_source.items():
            prefix = f"{source_name}/" if source_name else ""
            metrics |= {f"{prefix}{name}": value for name, value in result.metrics.items()}
            details |= {f"{prefix}{name}": value for name, value in result.details.items()}
        first_result = next(iter(results_by_source.values()))
        sample_count = sum(result.sample_count for result in results_by_source.values())
        return cls(sample_count, metrics, details, first_result.plots, first_result.postprocessing)


def extract_scalar_metrics(stored_metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the scalar metrics in a result of `to_dict`. An undefined one, stored as null, becomes NaN."""
    return {
        name: math.nan if value is None else value
        for name, value in stored_metrics.items()
        if isinstance(value, float | None) and name.rpartition("/")[2] not in _NON_METRIC_NAMES
    }
