"""Splitting documents into words, and words into the model's subword tokens."""

import itertools
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from trainer_cli.data.encoders.tokenizer_settings import get_tokenizer_settings
from trainer_cli.data.encoders.tokens import Tokens, deserialize_tokenizer, load_tokenizer, serialize_tokenizer
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.embedding.tokens import get_length_limit
from trainer_cli.domains.language.entities.documents import Document
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional

WordUnit = Literal["word", "subword"]

_DEFAULT_MAX_LENGTH = 512
_DOCUMENTS_PER_CHUNK = 256
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD_PATTERN = (
    rf"(?V1)[[\p{{L}}\p{{N}}\p{{M}}]--[{_UNSPACED_SCRIPTS}]]+"  # A run of letters and digits.
    r"|(?<=\p{L})'(?:s|t|re|ve|m|ll|d)\b"  # An English clitic.
    r"|([-.*_=/])\1+"  # A run of one punctuation mark.
    r"|(?=\S)\X"  # Any other visible character.
)


class TokenizedDocument(NamedTuple):
    """A document's tokens, without special ones. An array of offsets has a row of a start and an end for each item."""

    token_ids: np.ndarray
    token_offsets: np.ndarray
    word_offsets: np.ndarray
    word_numbers: np.ndarray  # For a word's first token, the word's index plus 1. For any other token, 0.


@declare_capabilities(Capability.BUILT_IN)
class WindowTokens(Tokens):
    """The tokenizer of a token classifier, and the windows in which it reads a text."""

    max_length: int  # It includes the special tokens.
    overlap: int
    unit: WordUnit
    prefix_ids: list[int]
    suffix_ids: list[int]
    pad_token_id: int

    @classmethod
    def from_pretrained(
        cls, name: str, revision: str | None, max_length: int | None, overlap: int | None, unit: WordUnit
    ) -> Self:
        """Return the settings for the model `name`. Raise `InputError` if it does not support the arguments."""
        tokenizer = load_tokenizer(name, revision)
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise InputError(
                f"The tokenizer of '{name}' is a {type(tokenizer).__name__}, which reports no character offsets. "
                "Choose a model that has a tokenizer.json."
            )
        for component in (backend.pre_tokenizer, backend.post_processor):
            if hasattr(component, "add_prefix_space"):  # The first word is then tokenized like later words.
                component.add_prefix_space = True
        length_limit = get_length_limit(name, revision, tokenizer, max_length)
        max_length = max_length or min(length_limit, _DEFAULT_MAX_LENGTH)
        probe = tokenizer("a")
        text_indices = [index for index, sequence in enumerate(probe.sequence_ids()) if sequence is not None]
        capacity = max_length - len(probe["input_ids"]) + len(text_indices)
        overlap = max(0, capacity // 4) if overlap is None else overlap
        if overlap >= capacity:
            raise InputError(
                f"overlap={overlap} must be less than the {capacity} tokens of text in max_length={max_length}."
            )
        return cls(
            vocab_size=len(tokenizer),
            definition=serialize_tokenizer(tokenizer),
            tokenizer_settings=get_tokenizer_settings(tokenizer),
            max_length=max_length,
            overlap=overlap,
            unit=unit,
            prefix_ids=probe["input_ids"][: text_indices[0]],
            suffix_ids=probe["input_ids"][text_indices[-1] + 1 :],
            pad_token_id=tokenizer.pad_token_id or 0,
        )

    @property
    def capacity(self) -> int:
        """The number of tokens of text in a window."""
        return self.max_length - len(self.prefix_ids) - len(self.suffix_ids)

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return super().get_export_metadata(name) | self.model_dump(include={"max_length", "overlap", "unit"})

    def decode_tokens(self, token_ids: list[int]) -> str:
        return _open_tokenizer(self.definition).decode(token_ids, skip_special_tokens=False)

    def tokenize_documents(self, documents: Sequence[Document]) -> Iterator[TokenizedDocument]:
        """Yield the tokens of each document. None of them extends over two words."""
        tokenizer = _open_tokenizer(self.definition)
        word_pattern = import_optional("regex", "Token classification").compile(_WORD_PATTERN)
        for start in range(0, len(documents), _DOCUMENTS_PER_CHUNK):
            chunk = documents[start : start + _DOCUMENTS_PER_CHUNK]
            encodings = tokenizer.encode_batch([document.text for document in chunk], add_special_tokens=False)
            for document, encoding in zip(chunk, encodings, strict=True):
                words = document.token_offsets
                if words is None and self.unit == "subword":
                    words = _list_subwords(document.text, encoding.offsets)
                elif words is None:
                    words = [match.span() for match in word_pattern.finditer(document.text)]
                yield _align_tokens(tokenizer, document.text, encoding, _to_offset_array(words))


def get_window_tokens(spec: DataSpec) -> WindowTokens | None:
    """Return the tokenization of a token classifier, or None if `spec` is that of another model."""
    return next(iter(spec.get_input_encoders(WindowTokens).values()), None)


@lru_cache(maxsize=4)
def _open_tokenizer(definition: str) -> Any:
    tokenizer = deserialize_tokenizer(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.post_processor = None  # It would shift the offsets of tokens that start with a space.
    tokenizer.encode_special_tokens = True  # A literal `[SEP]` is tokenized as ordinary text.
    return tokenizer


def _to_offset_array(offsets: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.array(offsets, np.int32).reshape(-1, 2)


def _list_subwords(text: str, token_offsets: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the disjoint ranges of `text` that the tokens cover, without leading whitespace."""
    subwords: list[tuple[int, int]] = []
    for start, end in token_offsets:
        content = text[max(start, subwords[-1][1] if subwords else 0) : end].lstrip()
        if content:
            subwords.append((end - len(content), end))
    return subwords


def _align_tokens(tokenizer: Any, text: str, encoding: Any, words: np.ndarray) -> TokenizedDocument:
    """Assign the tokens to `words`. If a token such as `.)` spans two words, split `text` there and retokenize."""
    offsets = _to_offset_array(encoding.offsets)
    split_offsets = {0, len(text)}
    while True:
        first_words = np.searchsorted(words[:, 1], offsets[:, 0], "right")
        last_words = np.searchsorted(words[:, 0], offsets[:, 1]) - 1
        new_split_offsets = set(words[last_words[last_words > first_words], 0].tolist()) - split_offsets
        if not new_split_offsets:
            break
        split_offsets |= new_split_offsets
        boundaries = sorted(split_offsets)
        segments = [text[start:end] for start, end in itertools.pairwise(boundaries)]
        encoding = tokenizer.encode(segments, is_pretokenized=True, add_special_tokens=False)
        offsets = _to_offset_array(encoding.offsets) + np.array(boundaries, np.int32)[encoding.word_ids, None]
    word_numbers = np.where(last_words >= first_words, first_words + 1, 0).astype(np.int32)
    word_numbers[1:] *= word_numbers[1:] > np.maximum.accumulate(word_numbers)[:-1]
    return TokenizedDocument(np.array(encoding.ids, np.int32), offsets, words, word_numbers)
