"""The interface of encoders that fill positions of a table's `input` vector."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.errors import InputError

if TYPE_CHECKING:
    from trainer_cli.data.tables.column import Column

_COMPARED_ROW_COUNT = 64


class ColumnEncoder(Encoder, ABC):
    """An encoder that maps each cell of one column to a fixed number of floats."""

    @classmethod
    @abstractmethod
    def fit(cls, column: Column, training_rows: np.ndarray) -> Self:
        """Return an encoder whose statistics come only from the row indices in `training_rows`."""

    @abstractmethod
    def transform(self, column: Column) -> Iterator[np.ndarray]:
        """Yield `get_input_width()` arrays, each with one value for each row of `column`."""

    def get_input_width(self) -> int:
        return 1


def check_rows_are_independent(encoder: ColumnEncoder, column: Column) -> None:
    """Raise `InputError` if the last rows of `column` get other features when they are encoded without the rest."""
    row_count = min(_COMPARED_ROW_COUNT, len(column.rows) // 2)
    feature_pairs = zip(encoder.transform(column), encoder.transform(column.select_last_rows(row_count)), strict=True)
    for all_values, last_values in feature_pairs:
        if not np.allclose(all_values[len(all_values) - row_count :], last_values, 1e-5, 1e-6, equal_nan=True):
            raise InputError(
                f"{column.location}: {type(encoder).__name__} computes a row's features from other rows, so a "
                "prediction would depend on the rest of its file. Compute statistics such as means, ranks and counts "
                "in `fit`, from `training_rows`, and store them in the encoder's fields."
            )
