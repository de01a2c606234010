"""The encoder for free-text columns. Each text becomes a row of ids, padded with `PADDING_ID` within a batch."""

import functools
import itertools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import PADDING_ID
from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.tokens import deserialize_tokenizer, fetch_tokenizer_definition
from trainer_cli.data.fields import FieldSpec
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_WORD_PATTERN = re.compile(r"\w+|[^\w\s]")
_MAX_VOCABULARY_SIZE = 15_000  # For word n-grams and character n-grams each.
_MAX_FITTING_TEXTS = 50_000
_CHARACTER_NGRAM_LENGTHS = range(2, 6)
_MAX_CHARACTERS = 10_000
_MAX_WORDS_FOR_CHARACTER_NGRAMS = 100
_TOKENIZER_BATCH_SIZE = 256
_NGRAM_RULE = (
    "Normalize the first 10,000 characters to Unicode NFKC, case-fold them, and tokenize with the pattern "
    r"\w+|[^\w\s]. The word n-grams are the unigrams and the space-joined bigrams. The character n-grams are all "
    "substrings of 2 to 5 characters of the first 100 words, each padded with one space on both sides. The ids are "
    "the indices of the distinct word n-grams in `words`, and then of the distinct character n-grams in `pieces`, "
    "offset by the length of `words`. "
    "Pad rows with -1."
)

_load_cached_tokenizer = functools.lru_cache(4)(deserialize_tokenizer)


class RaggedIds:
    """Variable-length rows of ids, stored in one flat array."""

    def __init__(self, rows: Iterable[Sequence[int]]) -> None:
        arrays = [np.asarray(row, np.int32) for row in rows]
        self.lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        self.offsets = self.lengths.cumsum() - self.lengths
        self.ids = np.concatenate([*arrays, np.array([PADDING_ID], np.int32)])  # Index -1 yields the padding.

    def select_rows(self, rows: Tensor) -> Tensor:
        """Return the rows at these indices as an int64 tensor, padded to the longest of them."""
        offsets = self.offsets[rows.numpy(), None]
        lengths = self.lengths[rows.numpy(), None]
        positions = np.arange(max(1, lengths.max()))
        return torch.from_numpy(self.ids[np.where(positions < lengths, offsets + positions, -1)]).long()


@declare_capabilities(Capability.BUILT_IN)
class TextEncoder(Encoder):
    """Encodes a text as n-gram ids, as a pretrained model's token ids, or as both."""

    words: list[str] = []  # Unigrams and bigrams.
    character_ngrams: list[str] = []  # They still match when a word is misspelled or inflected.
    document_frequencies: list[float] = []  # Of `words` and then `character_ngrams`, as fractions of the texts.
    pretrained: str | None = None
    tokenizer_definition: str | None = None
    max_length: int = 0

    @classmethod
    def fit(cls, texts: np.ndarray, has_ngrams: bool, pretrained: str | None, max_length: int) -> Self:
        """Build the n-gram vocabulary from `texts` if `has_ngrams`, and fetch the tokenizer of `pretrained` if set."""
        fields: dict[str, Any] = {}
        if has_ngrams:
            documents = [_split_into_words(text) for text in texts[:: math.ceil(len(texts) / _MAX_FITTING_TEXTS)]]
            extract_cached = functools.cache(_extract_character_ngrams)
            word_counts = _count_frequent_terms(set(_extract_word_ngrams(words)) for words in documents)
            character_counts = _count_frequent_terms(
                set().union(*map(extract_cached, words[:_MAX_WORDS_FOR_CHARACTER_NGRAMS])) for words in documents
            )
            fields["words"] = list(word_counts)
            fields["character_ngrams"] = list(character_counts)
            fields["document_frequencies"] = [
                round(document_count / len(documents), 7)
                for document_count in (*word_counts.values(), *character_counts.values())
            ]
        if pretrained:
            fields["pretrained"] = pretrained
            fields["tokenizer_definition"] = fetch_tokenizer_definition(pretrained)
            fields["max_length"] = max_length
        return cls(**fields)

    def get_tensor_encoders(self) -> dict[str, Callable[[Sequence[str]], RaggedIds]]:
        """Return the encoding function of each tensor that the column becomes: `ngrams`, `tokens` or both."""
        encoders: dict[str, Callable[[Sequence[str]], RaggedIds]] = {}
        if self.document_frequencies:
            encoders["ngrams"] = self._encode_ngrams
        if self.pretrained:
            encoders["tokens"] = self._encode_tokens
        return encoders

    def get_extra_tensor_specs(self) -> dict[str, FieldSpec]:
        field_spec = FieldSpec(role="tokens", padding_value=PADDING_ID, dynamic_axes=(1,))
        return dict.fromkeys(self.get_tensor_encoders(), field_spec)

    def get_configured_options(self) -> tuple[Any, ...]:
        return bool(self.document_frequencies), self.pretrained, self.max_length

    @functools.cached_property
    def _vocabularies(self) -> tuple[dict[str, int], dict[str, int]]:
        word_ids = dict(zip(self.words, itertools.count()))
        return word_ids, dict(zip(self.character_ngrams, itertools.count(len(word_ids))))

    def _encode_ngrams(self, texts: Sequence[str]) -> RaggedIds:
        word_ids, character_ids = self._vocabularies

        @functools.cache
        def encode_word(word: str) -> list[int]:
            return [character_ids[ngram] for ngram in _extract_character_ngrams(word) if ngram in character_ids]

        def encode_text(text: str) -> list[int]:
            words = _split_into_words(text)
            ids = {word_ids[ngram] for ngram in _extract_word_ngrams(words) if ngram in word_ids}
            return sorted(ids.union(*map(encode_word, words[:_MAX_WORDS_FOR_CHARACTER_NGRAMS])))

        return RaggedIds(map(encode_text, texts))

    def _encode_tokens(self, texts: Sequence[str]) -> RaggedIds:
        tokenizer = _load_cached_tokenizer(self.tokenizer_definition)
        tokenizer.enable_truncation(self.max_length)
        return RaggedIds(
            list(itertools.compress(encoding.ids, encoding.attention_mask))
            for start in range(0, len(texts), _TOKENIZER_BATCH_SIZE)
            for encoding in tokenizer.encode_batch_fast(list(texts[start : start + _TOKENIZER_BATCH_SIZE]))
        )

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        if self.document_frequencies:
            metadata["ngrams"] = {"rule": _NGRAM_RULE, "words": self.words, "pieces": self.character_ngrams}
        if self.pretrained:
            tokenizer = json.loads(self.tokenizer_definition or "null")
            metadata["tokens"] = {"tokenizer": tokenizer, "max_length": self.max_length, "pad_id": PADDING_ID}
        return {"texts": {name: metadata}}

    def format_summary(self) -> str:
        ngram_summary = f"{len(self.document_frequencies):,} n-grams" if self.document_frequencies else None
        return " and ".join(filter(None, [ngram_summary, self.pretrained]))


def _split_into_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold())


def _extract_word_ngrams(words: list[str]) -> list[str]:
    return [*words, *map(" ".join, itertools.pairwise(words))]


def _extract_character_ngrams(word: str) -> set[str]:
    padded_word = f" {word} "
    return {
        padded_word[start : start + length]
        for length in _CHARACTER_NGRAM_LENGTHS
        for start in range(len(padded_word) - length + 1)
    }


def _count_frequent_terms(documents: Iterable[set[str]]) -> dict[str, int]:
    """Return document counts, most frequent first. A term in only one document cannot generalize, and is excluded."""
    counts = Counter(itertools.chain.from_iterable(documents))
    ranked_terms = sorted((-document_count, term) for term, document_count in counts.items() if document_count > 1)
    return {term: -negated_count for negated_count, term in ranked_terms[:_MAX_VOCABULARY_SIZE]}
