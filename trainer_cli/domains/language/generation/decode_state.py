"""The per-row state of a batch that is being decoded."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class DecodeState:
    """Device tensors with one row per sequence. They are only updated in place, so that a CUDA graph can use them."""

    input_tokens: Tensor  # The token that the next step reads. It is not in the cache yet.
    positions: Tensor  # The position of that token.
    is_active: Tensor
    seeds: Tensor
    token_limits: Tensor
    generated_counts: Tensor
    generated_tokens: Tensor  # The first `generated_counts` columns of a row are valid.
    log_probabilities: Tensor

    @classmethod
    def allocate_buffers(cls, row_count: int, max_new_tokens: int, device: torch.device) -> Self:
        """Return a state whose rows are all inactive."""

        def allocate_zeros(dtype: torch.dtype, *trailing_shape: int) -> Tensor:
            return torch.zeros((row_count, *trailing_shape), dtype=dtype, device=device)

        column_count = max_new_tokens + 1  # An inactive row keeps writing to the column after its last token.
        return cls(
            input_tokens=allocate_zeros(torch.long),
            positions=allocate_zeros(torch.long),
            is_active=allocate_zeros(torch.bool),
            seeds=allocate_zeros(torch.int32, 2),
            token_limits=allocate_zeros(torch.long),
            generated_counts=allocate_zeros(torch.long),
            generated_tokens=allocate_zeros(torch.long, column_count),
            log_probabilities=allocate_zeros(torch.float32, column_count),
        )

    def __iter__(self) -> Iterator[Tensor]:
        return iter(vars(self).values())

    @property
    def row_count(self) -> int:
        return len(self.positions)

    def has_capacity(self, row_count: int, max_new_tokens: int) -> bool:
        return row_count <= self.row_count and max_new_tokens < self.generated_tokens.shape[1]

    def view_rows(self, row_count: int) -> Self:
        """Return a view of the first `row_count` rows."""
        return type(self)(*(tensor[:row_count] for tensor in self))

    def clone(self) -> Self:
        return type(self)(*(tensor.clone() for tensor in self))

    def copy_from(self, source: Self) -> None:
        for tensor, source_tensor in zip(self, source, strict=True):
            tensor.copy_(source_tensor)

    def select_rows(self, rows: list[int]) -> Self:
        """Return a copy that has only `rows`."""
        indices = torch.tensor(rows, device=self.positions.device)
        return type(self)(*(tensor.index_select(0, indices) for tensor in self))

    def append_tokens(self, tokens: Tensor, log_probabilities: Tensor, is_end_token: Tensor) -> None:
        """Record one token for each active row, and deactivate the rows that have ended or reached their limit."""
        columns = self.generated_counts[:, None]
        self.generated_tokens.scatter_(1, columns, tokens[:, None])
        self.log_probabilities.scatter_(1, columns, log_probabilities[:, None])
        self.generated_counts.add_(self.is_active)
        self.is_active.logical_and_(~is_end_token & (self.generated_counts < self.token_limits))
        self.positions.add_(self.is_active)
        self.input_tokens.copy_(tokens.where(self.is_active, self.input_tokens))
