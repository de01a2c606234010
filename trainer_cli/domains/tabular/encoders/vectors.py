"""The encoder for columns of equally long lists of numbers, such as embeddings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from trainer_cli.config.yaml_io import dump_yaml
from trainer_cli.data.tables.layout import MAX_COLUMNS, normalize_name
from trainer_cli.data.tables.value_formats import MISSING_MARKERS
from trainer_cli.domains.tabular.encoders.numbers import ScaledEncoder
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.data.tables.column import Column


@declare_capabilities(Capability.BUILT_IN)
class VectorEncoder(ScaledEncoder):
    """Encodes a list such as [0.5, -1, 2] as `size` numbers, and a missing flag if a training cell was empty."""

    size: int

    def parts(self, column: Column) -> Iterator[tuple[str, np.ndarray]]:
        vectors = np.full((len(column.rows), self.size), np.nan)
        for index, cell in enumerate(column.read_strings()):
            if not _is_missing(cell):
                vectors[index] = self._parse_vector(cell, column, column.rows[index])
        vectors[np.isinf(vectors)] = np.nan
        for index, values in enumerate(vectors.T):
            yield str(index), values
        yield "missing", np.isnan(vectors).all(1)

    @classmethod
    def fit(cls, column: Column, training_rows: np.ndarray) -> Self:
        sizes = Counter(cell.count(",") + 1 for cell in column.read_strings()[training_rows] if not _is_missing(cell))
        size = max(sizes, key=sizes.__getitem__, default=1)
        if size > MAX_COLUMNS:
            raise InputError(
                f"{column.location} has lists of {size:,} numbers, and the limit is {MAX_COLUMNS:,}. "
                "Use the `arrays` source instead."
            )
        return cls(size=size).fit_scaling(column, training_rows)

    def format_summary(self) -> str:
        return f"{self.size:,} numbers"

    def _parse_vector(self, cell: str, column: Column, row: int) -> list[float]:
        text = cell.strip().lower().replace("null", "nan").replace("none", "nan")
        try:
            values = list(map(float, text[1:-1].split(",")))
        except ValueError:
            values = []
        if len(values) != self.size or text[0] + text[-1] != "[]" or "_" in text:
            raise InputError(
                f"{column.format_cell_location(row)}: '{cell[:60]}' is not a list of {self.size:,} numbers. Correct "
                f"it, or exclude the column: `columns: {dump_yaml({column.name: 'ignore'}, inline=True)}`."
            )
        return values


def _is_missing(cell: str) -> bool:
    return len(cell) < 10 and normalize_name(cell) in (*MISSING_MARKERS, "[]")
