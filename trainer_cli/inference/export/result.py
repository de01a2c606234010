"""The result type of exporters."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ExportResult:
    distance: str | None = None
    """A description of the numerical difference between the export and the live model."""
    description: dict[str, Any] | None = None
    """The content of a `.json` file beside the exported file."""


IDENTICAL_WEIGHTS = ExportResult(distance="none, since the weights are identical")


def format_output_distance(max_difference: float) -> str:
    return f"outputs differ by at most {max_difference:.2g}"
