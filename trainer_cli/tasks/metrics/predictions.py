"""A model's outputs for the samples of a split, with their targets."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from trainer_cli.data.batch import MEMBER_KEY, SAMPLE_WEIGHT_KEY, Batch


@dataclass(frozen=True)
class Predictions:
    """CPU tensors with one row for each sample."""

    ids: list[Any]
    outputs: Tensor
    targets: Tensor
    weights: Tensor
    folds: Tensor | None = None  # In cross-validation, the index of the fold model that computed each row.

    @classmethod
    def from_batch(cls, outputs: Tensor, targets: Tensor, batch: Batch, first_id: int) -> Self:
        """Copy one batch's rows to the CPU. If its samples have no ids, they are numbered from `first_id`."""
        ids = batch.get("id")
        if ids is None or len(ids) != len(outputs):
            ids = range(first_id, first_id + len(outputs))
        weights = batch.get(SAMPLE_WEIGHT_KEY)
        folds = batch.get(MEMBER_KEY)
        return cls(
            ids.tolist() if isinstance(ids, Tensor) else list(ids),
            outputs.detach().to("cpu", copy=True),
            targets.to("cpu", copy=True),
            torch.ones(len(outputs), dtype=torch.float64) if weights is None else weights.cpu().double().flatten(),
            None if folds is None else folds.cpu(),
        )

    @classmethod
    def concatenate(cls, chunks: list[Self]) -> Self:
        folds = [chunk.folds for chunk in chunks if chunk.folds is not None]
        return cls(
            [sample_id for chunk in chunks for sample_id in chunk.ids],
            torch.cat([chunk.outputs for chunk in chunks]),
            torch.cat([chunk.targets for chunk in chunks]),
            torch.cat([chunk.weights for chunk in chunks]),
            torch.cat(folds) if folds else None,
        )

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, selection: Tensor) -> Self:
        """Select rows by their indices, or by a boolean mask."""
        indices = selection.nonzero().flatten() if selection.dtype == torch.bool else selection
        return type(self)(
            [self.ids[index] for index in indices.tolist()],
            self.outputs.index_select(0, indices),
            self.targets.index_select(0, indices),
            self.weights.index_select(0, indices),
            None if self.folds is None else self.folds.index_select(0, indices),
        )

    def compute_weighted_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over axis 0, weighted by the rows' sample weights."""
        return torch.tensordot(self.weights, values.double(), 1) / self.weights.sum()

    def subsample_rows(self, max_rows: int) -> Self:
        """Return at most `max_rows` evenly spaced rows."""
        if len(self) <= max_rows:
            return self
        return self[torch.linspace(0, len(self) - 1, max_rows, dtype=torch.float64).long()]
