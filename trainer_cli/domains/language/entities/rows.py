"""The samples of a token classifier: overlapping windows of documents, with a tag for each token."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.rows import Rows
from trainer_cli.domains.language.entities.documents import AnnotationError, Document, format_span
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.entities.tokens import TokenizedDocument, WindowTokens
from trainer_cli.domains.language.table_rows import raise_row_errors

WORD_NUMBERS_FIELD = "word_numbers"  # In a batch: `TokenizedDocument.word_numbers`, or 0 outside a window's core.
HAS_ENTITIES_FIELD = "has_entities"  # In a batch with targets: whether a window's core has part of an entity.


class WindowRows(Rows):
    """A row is a window, and its `id` is the index of its document.

    The cores of a document's windows partition its tokens. Only a core has targets and predictions, and the rest of a
    window is context.
    """

    def __init__(self, documents: Sequence[Document], encoder: WindowTokens, tag_set: TagSet | None = None) -> None:
        """With `tag_set`, the rows have targets. Raise `InputError` if a span is not aligned with the words."""
        self.documents = documents
        self.tokenized_documents = list(encoder.tokenize_documents(documents))
        self._encoder = encoder
        self._targets = None if tag_set is None else self._encode_targets(tag_set)
        windows = [
            (index, *window)
            for index, tokens in enumerate(self.tokenized_documents)
            for window in iterate_windows(len(tokens.token_ids), encoder.capacity, encoder.overlap)
        ]
        self._windows = np.array(windows, np.int64).reshape(-1, 4)
        self.has_entities = np.zeros(len(windows), bool)
        if tag_set and self._targets:
            self.has_entities[:] = [
                (self._targets[index][start:end] != tag_set.outside_index).any() for index, _, start, end in windows
            ]

    def _encode_targets(self, tag_set: TagSet) -> list[np.ndarray]:
        targets = []
        errors = []
        for document, tokens in zip(self.documents, self.tokenized_documents, strict=True):
            try:
                targets.append(_tag_tokens(document, tokens, tag_set))
            except AnnotationError as error:
                errors.append(f"{document.location}: {error}")
        raise_row_errors("The data", errors)
        return targets

    def __len__(self) -> int:
        return len(self._windows)

    def get_row_indices(self, sample_indices: Tensor) -> Tensor:
        return torch.isin(torch.from_numpy(self._windows[:, 0]), sample_indices).nonzero().flatten()

    def select_documents(self, row_indices: Tensor) -> "WindowRows":
        """Return all windows of the documents that have one of the rows `row_indices`, without targets."""
        document_indices = np.unique(self._windows[row_indices.numpy(), 0])
        return WindowRows([self.documents[index] for index in document_indices], self._encoder)

    def read_batch(self, indices: Tensor) -> Batch:
        encoder = self._encoder
        windows = self._windows[indices.numpy()]
        sequences = []
        for index, start, _, _ in windows.tolist():
            token_ids = self.tokenized_documents[index].token_ids[start : start + encoder.capacity].tolist()
            sequences.append([*encoder.prefix_ids, *token_ids, *encoder.suffix_ids] or [encoder.pad_token_id])
        lengths = np.array([len(sequence) for sequence in sequences])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        input_ids = np.full(is_token.shape, encoder.pad_token_id)
        input_ids[is_token] = np.concatenate(sequences)
        word_numbers = np.zeros_like(input_ids)
        targets = np.full_like(input_ids, IGNORED_TARGET)
        for row, (index, start, core_start, core_end) in enumerate(windows.tolist()):
            shift = len(encoder.prefix_ids) - start
            columns = slice(core_start + shift, core_end + shift)
            word_numbers[row, columns] = self.tokenized_documents[index].word_numbers[core_start:core_end]
            if self._targets:
                targets[row, columns] = self._targets[index][core_start:core_end]
        batch = {
            "id": torch.tensor(windows[:, 0]),
            "input": {"input_ids": torch.from_numpy(input_ids), "attention_mask": torch.from_numpy(is_token).long()},
            WORD_NUMBERS_FIELD: torch.from_numpy(word_numbers),
        }
        if self._targets:
            batch["target"] = torch.from_numpy(targets)
            batch[HAS_ENTITIES_FIELD] = torch.from_numpy(self.has_entities[indices.numpy()])
        return batch


def iterate_windows(token_count: int, capacity: int, overlap: int) -> Iterator[tuple[int, int, int]]:
    """Yield each window's start, and the start and end of its core, which reaches the middle of each overlap."""
    last_start = max(0, token_count - capacity)
    starts = [*range(0, last_start, capacity - overlap), last_start]
    overlap_midpoints = [(start + capacity + next_start) // 2 for start, next_start in itertools.pairwise(starts)]
    return zip(starts, [0, *overlap_midpoints], [*overlap_midpoints, token_count], strict=True)


def _tag_tokens(document: Document, tokens: TokenizedDocument, tag_set: TagSet) -> np.ndarray:
    """Return each token's class. An entity's first token has its B- tag, and all others have its I- tag."""
    targets = np.full(len(tokens.token_ids), tag_set.outside_index, np.int32)
    if not document.spans:
        return targets
    word_starts, word_ends = np.ascontiguousarray(tokens.word_offsets.T)
    first_tokens = np.flatnonzero(tokens.word_numbers)
    first_token_words = tokens.word_numbers[first_tokens] - 1
    token_starts = np.ascontiguousarray(tokens.token_offsets[:, 0])
    starts, ends, _ = zip(*document.spans, strict=True)
    first_words = np.searchsorted(word_ends, starts, "right")
    end_words = np.searchsorted(word_starts, ends)
    first_indices = np.searchsorted(first_token_words, first_words)
    end_indices = np.searchsorted(first_token_words, end_words)
    end_tokens = np.searchsorted(token_starts, ends)
    for index, span in enumerate(document.spans):
        if first_indices[index] >= end_indices[index]:
            raise AnnotationError(f"the tokenizer has no token for the entity {format_span(document.text, span)}.")
        start = word_starts[first_words[index]]
        end = word_ends[end_words[index] - 1]
        if start < span.start or end > span.end:
            raise AnnotationError(
                f"the span {format_span(document.text, span)} starts or ends inside a word of "
                f"{document.text[start:end][:80]!r}. Offsets count code points from 0, and `end` is exclusive. If "
                "entities can be parts of words, set `unit: subword`, with a model whose tokenizer splits them there."
            )
        first_token = first_tokens[first_indices[index]]
        targets[first_token : end_tokens[index]] = tag_set.get_class_index("I", span.label)
        targets[first_token] = tag_set.get_class_index("B", span.label)
    return targets
