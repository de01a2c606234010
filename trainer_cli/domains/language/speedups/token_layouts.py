"""Layouts that put a padded batch's tokens into one row. They are computed on the host.

Every layer except attention treats each token independently, so it can run on that row.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MIN_BUCKET_STEP = 64
_BUCKETS_PER_DOUBLING = 8
_ROW_FRACTION_COUNT = 4


class SharedPrefixLayout(NamedTuple):
    """A row without padding, in which a prefix that several sequences share occurs once."""

    source_indices: Tensor  # For each token of the row, its index in the flattened padded batch.
    row_indices: Tensor  # For each token of the padded batch, its index in the row. It has the batch's shape.


class BucketedLayout(NamedTuple):
    """The concatenated sequences, padded to a bucket length. The padding is an additional sequence."""

    is_kept: Tensor  # Which tokens of the padded batch are in the row.
    length: int
    sequence_offsets: Tensor  # Where each sequence starts, and where the last ends. Unused entries are empty sequences.

    def pack_values(self, values: Tensor, padding_value: int) -> Tensor:
        """Return a padded batch's `values` as a row of shape (1, length)."""
        kept_values = values[self.is_kept]
        return torch.nn.functional.pad(kept_values, (0, self.length - len(kept_values)), value=padding_value)[None]


def find_needed_tokens(is_trained: Tensor) -> Tensor:
    """Return the tokens up to each sequence's last target. Under causal attention the later ones have no effect."""
    return is_trained.flip(1).cumsum(1).flip(1) > 0


def round_up_to_bucket(token_count: int) -> int:
    """Return the length of the smallest bucket that fits. Above 512 tokens, at most a ninth of it is padding."""
    next_power_of_two = 1 << (token_count - 1).bit_length()
    step = max(_MIN_BUCKET_STEP, next_power_of_two // (2 * _BUCKETS_PER_DOUBLING))
    return math.ceil(token_count / step) * step


def build_bucketed_layout(is_kept: Tensor, max_sequence_count: int, length: int | None = None) -> BucketedLayout:
    """Return the layout of the tokens in `is_kept`, which must be a prefix of each sequence.

    `length` defaults to that of the smallest bucket that fits.
    """
    ends = is_kept.sum(1).cumsum(0)
    length = length or round_up_to_bucket(max(1, int(ends[-1])))
    offsets = torch.full((max(max_sequence_count, len(ends)) + 2,), length, dtype=torch.int32)
    offsets[0] = 0
    offsets[1 : len(ends) + 1] = ends
    return BucketedLayout(is_kept, length, offsets)


def select_target_bucket(is_trained: Tensor) -> Tensor:
    """Return the indices of a bucketed row's targets, padded with non-target indices to a multiple of 1/4 row."""
    return torch.argsort(~is_trained, stable=True)[: round_up_to_row_fraction(int(is_trained.sum()), len(is_trained))]


def round_up_to_row_fraction(min_size: int, row_length: int) -> int:
    """Return the smallest positive multiple of 1/4 of `row_length` that is at least `min_size`."""
    step = row_length // _ROW_FRACTION_COUNT
    return max(1, math.ceil(min_size / step)) * step


def build_shared_prefix_layout(tokens: Tensor, is_needed: Tensor, shares_prefixes: bool) -> SharedPrefixLayout:
    """Return the layout of the tokens in `is_needed`, which must be a prefix of each sequence."""
    indices = torch.arange(tokens.numel()).view(tokens.shape)
    representatives = _find_prefix_representatives(tokens.where(is_needed, -1), indices) if shares_prefixes else indices
    is_kept = is_needed & (representatives == indices)
    row_indices = (is_kept.flatten().cumsum(0) - 1)[representatives].where(is_needed, 0)
    return SharedPrefixLayout(indices[is_kept], row_indices)


def _find_prefix_representatives(tokens: Tensor, indices: Tensor) -> Tensor:
    """Return for each token a canonical index, shared by all sequences with the same prefix through that token."""
    sequences = tokens.tolist()
    order = torch.tensor(sorted(range(len(sequences)), key=sequences.__getitem__))
    sorted_tokens = tokens[order]
    matches_previous = (sorted_tokens[1:] == sorted_tokens[:-1]).cummin(1).values
    sequence_indices = torch.arange(len(order))[:, None].expand_as(tokens).clone()
    sequence_indices[1:][matches_previous] = 0
    return indices[order].gather(0, sequence_indices.cummax(0).values)[order.argsort()]
