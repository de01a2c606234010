"""The samples of the source `pairs`: tokens for an embedding model, and raw texts for a reranker."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.rows import Rows
from trainer_cli.domains.language.embedding.tokens import EmbeddingTokens
from trainer_cli.domains.language.pairs.columns import PairColumns
from trainer_cli.domains.language.pairs.table import PairTable
from trainer_cli.domains.language.pairs.text_keys import ABSENT_KEY, TEXT_KEYS_FIELD, find_foreign_negatives

Columns = Mapping[str, Sequence[str]]


class TextRows(Rows):
    """Samples with the tensors in `fields`, which include `id`, and with the strings in `columns`."""

    def __init__(
        self, fields: Mapping[str, np.ndarray], columns: Columns, sample_indices: np.ndarray | None = None
    ) -> None:
        """`sample_indices` has each row's index in the source's population, if they differ."""
        self._fields = {key: torch.from_numpy(array) for key, array in fields.items()}
        self._columns = columns
        self._sample_indices = sample_indices

    def __len__(self) -> int:
        return len(self._fields["id"])

    def get_row_indices(self, sample_indices: Tensor) -> Tensor:
        if self._sample_indices is None:
            return sample_indices
        return torch.isin(torch.from_numpy(self._sample_indices), sample_indices).nonzero().flatten()

    def read_batch(self, indices: Tensor) -> Batch:
        batch: Batch = {key: tensor[indices] for key, tensor in self._fields.items()}
        if self._columns:
            rows = indices.tolist()
            batch["columns"] = {name: [strings[row] for row in rows] for name, strings in self._columns.items()}
        return batch


class TokenizedRows(TextRows):
    """Samples whose `input` has the shape (samples, texts, tokens), or (samples, tokens) if each has one text."""

    def __init__(
        self,
        fields: Mapping[str, np.ndarray],
        columns: Columns,
        texts: Sequence[Sequence[str]],
        encoder: EmbeddingTokens,
        prompt_names: Sequence[str | None],
    ) -> None:
        """Tokenize each sample's `texts`. The first text uses `prompt_names[0]`, and the others `prompt_names[-1]`."""
        super().__init__(fields, columns)
        self._encoder = encoder
        # Each distinct text is stored once. Sequence 0 pads a sample that has fewer texts than others.
        self._sequences = [np.array([encoder.pad_token_id], np.int32)]
        self._sequence_indices = np.zeros((len(texts), max(map(len, texts))), np.int64)
        self._unpooled_counts = [0]
        for prompt_name, start, stop in ((prompt_names[0], 0, 1), (prompt_names[-1], 1, None)):
            prompt = encoder.get_prompt(prompt_name)
            first_index = len(self._sequences)
            indices: dict[str, int] = {}
            for row, sample_texts in enumerate(texts):
                for column, text in enumerate(sample_texts[start:stop], start):
                    self._sequence_indices[row, column] = indices.setdefault(text, first_index + len(indices))
            self._sequences += encoder.tokenize_texts(list(indices), prompt)
            self._unpooled_counts += [encoder.count_unpooled_tokens(prompt)] * len(indices)

    def select_samples(self, sample_indices: Tensor) -> tuple[Rows, Tensor]:
        """Return rows without the negatives that belong to the other split, and `sample_indices`."""
        keys = self._fields[TEXT_KEYS_FIELD].numpy()
        is_excluded = find_foreign_negatives(keys, sample_indices.numpy())
        if not is_excluded.any():
            return self, sample_indices
        rows = copy.copy(self)
        rows._fields = self._fields | {TEXT_KEYS_FIELD: torch.from_numpy(np.where(is_excluded, ABSENT_KEY, keys))}
        rows._sequence_indices = np.where(is_excluded, 0, self._sequence_indices)
        return rows, sample_indices

    def get_text_lengths(self) -> np.ndarray:
        """Return the number of tokens of each distinct text."""
        return np.array([len(sequence) for sequence in self._sequences[1:]])

    def read_batch(self, indices: Tensor) -> Batch:
        sequence_indices = self._sequence_indices[indices.numpy()]
        inputs = self._encoder.pad_sequences(
            [self._sequences[index] for index in sequence_indices.flat],
            [self._unpooled_counts[index] for index in sequence_indices.flat],
        )
        if sequence_indices.shape[1] > 1:
            inputs = {name: tensor.unflatten(0, sequence_indices.shape) for name, tensor in inputs.items()}
        return super().read_batch(indices) | {"input": inputs}


def build_reranker_rows(pairs: PairTable) -> TextRows:
    """Return a sample for each query and passage. A positive has the target 1, and a negative has 0."""
    samples: dict[tuple[object, ...], tuple[int, str, float]] = {}
    for index, (texts, keys) in enumerate(zip(pairs.texts, pairs.text_keys.tolist(), strict=True)):
        if pairs.scores is not None:
            samples[index,] = (index, texts[1], pairs.scores[index])
            continue
        samples[keys[0], keys[1]] = (index, texts[1], 1.0)  # It replaces a negative with the same text.
        for passage, key in zip(texts[2:], keys[2:], strict=False):
            samples.setdefault((keys[0], key), (index, passage, 0.0))
    indices, passages, targets = zip(*samples.values(), strict=True)
    sample_indices = np.array(indices)
    fields = {"id": pairs.row_ids[sample_indices], "target": np.array(targets, np.float32)}
    kept_columns = {name: [values[index] for index in indices] for name, values in pairs.kept_columns.items()}
    text_pairs = [(pairs.texts[index][0], passage) for index, passage in zip(indices, passages, strict=True)]
    return build_text_pair_rows(fields, kept_columns, text_pairs, pairs.columns, sample_indices)


def build_text_pair_rows(
    fields: Mapping[str, np.ndarray],
    kept_columns: Columns,
    text_pairs: Sequence[Sequence[str]],
    names: PairColumns,
    sample_indices: np.ndarray | None = None,
) -> TextRows:
    """Return samples with each pair as two raw columns, from which the `tokenize` op builds `input`."""
    pair_columns = dict(zip((str(names.anchor), str(names.positive)), zip(*text_pairs, strict=True), strict=True))
    empty_input = np.zeros((len(text_pairs), 0), np.float32)  # The op reads the device from it.
    return TextRows({**fields, "input": empty_input}, {**kept_columns, **pair_columns}, sample_indices)
