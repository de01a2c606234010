"""Tokenized conversations, and their batches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.example_rows import ExampleRows
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.domains.language.token_cache import RaggedArray

TokenSequences = Sequence[Tensor | list[int]]


class NextTokenExample(NamedTuple):
    """The tokens that a decoder reads, and the target at each of their positions."""

    inputs: Tensor
    targets: Tensor
    encoder_inputs: Tensor | None = None  # For an encoder-decoder model only.


class NextTokenRows(ExampleRows):
    """Rows whose examples are of the type `NextTokenExample`."""

    @staticmethod
    def collate_examples(examples: Sequence[NextTokenExample]) -> Batch:
        inputs, targets, encoder_inputs = zip(*examples, strict=True)
        return {
            "input": pad_sequences(inputs)
            if encoder_inputs[0] is None
            else build_seq2seq_input(encoder_inputs, inputs),
            "target": pad_sequences(targets, IGNORED_TARGET),
        }


class ChatRows(NextTokenRows):
    """Tokenized conversations. A conversation may have several examples, or none."""

    def __init__(
        self,
        tokens: RaggedArray,
        is_trained: RaggedArray,
        source_rows: np.ndarray,
        decoder_start_token: int | None,
        read_records: Callable[[set[int]], list[PromptRecord]],
    ) -> None:
        """Wrap arrays that have a row for each example. An encoder-decoder model has a `decoder_start_token`.

        `read_records` reads the prompts of the table rows with the given indices.
        """
        super().__init__(source_rows)
        self._tokens = tokens
        self._is_trained = is_trained
        self._decoder_start_token = decoder_start_token
        self._read_records = read_records

    @property
    def token_count(self) -> int:
        return len(self._tokens.values)

    @property
    def trained_token_count(self) -> int:
        return int(np.count_nonzero(self._is_trained.values))

    def read_prompt_records(self, indices: Tensor) -> list[PromptRecord]:
        return self._read_records(set(self.source_rows[indices].tolist()))

    def read_example(self, index: int) -> NextTokenExample:
        tokens = torch.from_numpy(self._tokens[index]).long()
        is_trained = torch.from_numpy(self._is_trained[index])
        if self._decoder_start_token is None:
            return NextTokenExample(tokens[:-1], tokens.where(is_trained, IGNORED_TARGET)[1:])
        targets = tokens[is_trained]
        decoder_inputs = torch.cat([torch.tensor([self._decoder_start_token]), targets[:-1]])
        return NextTokenExample(decoder_inputs, targets, tokens[~is_trained])


def pad_sequences(sequences: TokenSequences, padding_value: int = 0, padding_side: str = "right") -> Tensor:
    """Stack `sequences`. A causal model needs no mask for right padding, since no real token attends to it."""
    return pad_sequence([torch.as_tensor(sequence) for sequence in sequences], True, padding_value, padding_side)


def build_seq2seq_input(encoder_inputs: TokenSequences, decoder_inputs: TokenSequences) -> dict[str, Tensor]:
    """Return the padded keyword arguments of an encoder-decoder model from transformers."""
    return {
        "input_ids": pad_sequences(encoder_inputs),
        "attention_mask": pad_sequences([[1] * len(sequence) for sequence in encoder_inputs]),
        "decoder_input_ids": pad_sequences(decoder_inputs),
    }
