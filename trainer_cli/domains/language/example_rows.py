"""Rows of variable length, which are read one by one and then padded to a batch. A mixture can combine them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, get_field
from trainer_cli.data.rows import Rows


class ExampleRows(Rows):
    """Examples that come from the samples of a source's population. A sample may have several examples, or none.

    Attributes:
        source_rows: The `id` of each example, which is the index of its sample.
    """

    def __init__(self, source_rows: np.ndarray) -> None:
        self.source_rows = torch.from_numpy(np.require(source_rows, np.int64, "W"))

    def __len__(self) -> int:
        return len(self.source_rows)

    @abstractmethod
    def read_example(self, index: int) -> Any:
        """Return everything that `collate_examples` needs of the example at `index`."""

    @staticmethod
    @abstractmethod
    def collate_examples(examples: Sequence[Any]) -> Batch:
        """Return the batch of `examples`, without `id`. Rows that share this function can be in one mixture."""

    def read_batch(self, indices: Tensor) -> Batch:
        examples = [self.read_example(index) for index in indices.tolist()]
        return {"id": self.source_rows[indices], **self.collate_examples(examples)}

    def get_row_indices(self, sample_indices: Tensor) -> Tensor:
        return torch.from_numpy(np.flatnonzero(np.isin(self.source_rows.numpy(), sample_indices.numpy(), kind="table")))

    def read_field_values(
        self, key: str, indices: Tensor, transform: Callable[[Any], Any] = lambda value: value
    ) -> list[Any]:
        """Return the transformed, unpadded value of field `key` for each row in `indices`."""
        return [transform(get_field(self.read_sample(index), key)) for index in indices.tolist()]
