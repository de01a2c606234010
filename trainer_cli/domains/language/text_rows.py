"""A stream of tokens, divided into blocks."""

import math

import numpy as np
import torch
import xxhash
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.rows import Rows, release_mapped_pages
from trainer_cli.domains.language.chat.rows import NextTokenExample, NextTokenRows
from trainer_cli.domains.language.token_cache import compute_offsets


class TokenRows(NextTokenRows):
    """Consecutive blocks of a token array. The last block is padded with ignored targets."""

    def __init__(self, tokens: np.ndarray, block_size: int, token_count: int | None = None) -> None:
        """Divide the first `token_count` positions into blocks. By default those are all of `tokens`."""
        self.tokens = tokens
        self.block_size = block_size
        self.token_count = len(tokens) if token_count is None else token_count
        super().__init__(np.arange(math.ceil((self.token_count - 1) / block_size)))

    def compute_row_hashes(self) -> np.ndarray:
        """Return a uint64 hash of each block of `tokens`."""
        starts = range(0, len(self) * self.block_size, self.block_size)
        blocks = (self.tokens[start : start + self.block_size].tobytes() for start in starts)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, blocks), np.uint64)
        release_mapped_pages(self.tokens)
        return hashes

    def read_batch(self, indices: Tensor) -> Batch:
        positions = indices.numpy()[:, None] * self.block_size + np.arange(self.block_size + 1)
        blocks = np.asarray(self.tokens.take(self._locate_tokens(positions.clip(max=self.token_count - 1))), np.int64)
        release_mapped_pages(self.tokens)
        targets = np.where(positions[:, 1:] < self.token_count, blocks[:, 1:], IGNORED_TARGET)
        return {
            "id": indices.clone(),
            "input": torch.from_numpy(blocks[:, :-1].copy()),
            "target": torch.from_numpy(targets),
        }

    def read_example(self, index: int) -> NextTokenExample:
        sample = self.read_sample(index)
        return NextTokenExample(sample["input"], sample["target"])

    def _locate_tokens(self, positions: np.ndarray) -> np.ndarray:
        """Return the index in `tokens` of each of `positions` in the stream."""
        return positions


class DocumentRows(TokenRows):
    """The blocks of concatenated documents, which are the samples that a split selects."""

    def __init__(self, tokens: np.ndarray, block_size: int, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Concatenate the documents of `lengths` tokens that begin at the indices `starts` in `tokens`."""
        self._starts = starts
        self._offsets = compute_offsets(lengths)
        super().__init__(tokens, block_size, int(self._offsets[-1]))

    def select_samples(self, sample_indices: Tensor) -> tuple[Rows, Tensor]:
        """Return the blocks of only these documents, so that no block has tokens of another split."""
        documents = sample_indices.numpy()
        rows = DocumentRows(self.tokens, self.block_size, self._starts[documents], np.diff(self._offsets)[documents])
        return rows, torch.arange(len(rows))

    def _locate_tokens(self, positions: np.ndarray) -> np.ndarray:
        documents = np.searchsorted(self._offsets, positions, side="right") - 1
        return self._starts[documents] + positions - self._offsets[documents]
