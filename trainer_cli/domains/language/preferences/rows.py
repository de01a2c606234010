"""Tokenized preferences, and their batches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.chat.rows import pad_sequences
from trainer_cli.domains.language.example_rows import ExampleRows
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.domains.language.token_cache import EncodedRows
from trainer_cli.errors import InputError

LABEL_KEY = "is_desirable"


class CandidateExample(NamedTuple):
    inputs: Tensor
    targets: Tensor
    is_desirable: bool


class PreferenceRows(ExampleRows):
    """A batch has `input` and `target` of shape (rows, candidates, tokens), and `is_desirable` for each candidate.

    A pair's first candidate is the chosen one. For a reward model, `target` only marks the last token of `input`.
    """

    def __init__(
        self, arrays: EncodedRows, is_for_reward_model: bool, read_records: Callable[[set[int]], list[PromptRecord]]
    ) -> None:
        """Wrap the rows of `arrays` that have tokens. Each row concatenates its candidates.

        `read_records` reads the prompts of the table rows with the given indices.
        """
        super().__init__(np.flatnonzero(arrays["tokens"].lengths))
        self._arrays = arrays
        self._is_for_reward_model = is_for_reward_model
        self._read_records = read_records

    @property
    def token_count(self) -> int:
        return len(self._arrays["tokens"].values)

    @property
    def labels(self) -> np.ndarray:
        """Whether each candidate is desirable, for all rows."""
        return self._arrays[LABEL_KEY].values

    def read_prompt_records(self, indices: Tensor) -> list[PromptRecord]:
        return self._read_records(set(self.source_rows[indices].tolist()))

    def read_example(self, index: int) -> list[CandidateExample]:
        row = int(self.source_rows[index])
        lengths = self._arrays["lengths"][row].tolist()
        sequences = torch.from_numpy(self._arrays["tokens"][row]).long().split(lengths)
        masks = torch.from_numpy(self._arrays["is_trained"][row]).split(lengths)
        candidates = []
        for tokens, is_trained, is_desirable in zip(sequences, masks, self._arrays[LABEL_KEY][row], strict=True):
            targets = tokens.where(is_trained, IGNORED_TARGET)
            fields = (tokens, targets) if self._is_for_reward_model else (tokens[:-1], targets[1:])
            candidates.append(CandidateExample(*fields, bool(is_desirable)))
        return candidates

    @staticmethod
    def collate_examples(examples: Sequence[list[CandidateExample]]) -> Batch:
        if len(set(map(len, examples))) > 1:
            raise InputError(
                "A mixture cannot combine pairs with labelled completions: its rows have "
                f"{sorted(set(map(len, examples)))} candidates. Convert one of its `sources`."
            )
        inputs, targets, labels = zip(*(candidate for candidates in examples for candidate in candidates), strict=True)
        fields = {
            "input": pad_sequences(inputs),
            "target": pad_sequences(targets, IGNORED_TARGET),
            LABEL_KEY: torch.tensor(labels),
        }
        return {name: values.unflatten(0, (len(examples), -1)) for name, values in fields.items()}
