"""Grouping texts that are nearly equal, by MinHash over word shingles."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from trainer_cli.utils.arrays import find_connected_rows
from trainer_cli.utils.digests import hash_strings

_URL_OR_MENTION = re.compile(r"https?://\S+|www\.\S+|(?<!\w)(?:rt\s+)?@\w+")
_SIGNATURE_START = re.compile(
    r"\s(?:--?|[~\u2013\u2014])|[\n.,!?]\s*(?:(?:best|kind|many) )?(?:thanks|regards|cheers|sincerely|best|sent from)\b"
)
_MAX_SIGNATURE_CHARACTERS = 40
_MIN_BODY_CHARACTERS = 20
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|[\u3040-\u9fff]")  # Chinese and Japanese have no spaces between words.
_MAX_CHARACTERS = 500  # Of a longer text only the middle is compared, which bounds the time for each text.
_SHINGLE_WORDS = 3
_MIN_WORDS = 10  # Shorter texts are similar by chance, so they are grouped only if their words are equal.
_HASH_COUNT = 48
_BAND_SIZE = 3
_MIN_SIMILARITY = 0.6  # The Jaccard similarity of the shingles.
_CHUNK_SIZE = 4096
_MIN_TEMPLATE_SIZE = 10
_MIN_TEMPLATE_FRACTION = 0.02
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_near_duplicate_keys(texts: Sequence[str]) -> np.ndarray:
    """Return an integer for each text that is equal for near duplicates.

    Letter case, punctuation, URLs, mentions and a short signature are ignored. Texts that share most of their shingles
    are grouped too, unless that connects a large fraction of `texts`, as a template does.
    """
    indices_by_text: dict[str, int] = {}
    text_indices = [indices_by_text.setdefault(_normalize_text(text), len(indices_by_text)) for text in texts]
    distinct_texts = list(indices_by_text)
    keys = np.arange(len(distinct_texts))
    long_indices = np.flatnonzero([text.count(" ") + 1 >= _MIN_WORDS for text in distinct_texts])
    if len(long_indices):
        chunks = (long_indices[start : start + _CHUNK_SIZE] for start in range(0, len(long_indices), _CHUNK_SIZE))
        signatures = [_compute_signatures([distinct_texts[index] for index in chunk.tolist()]) for chunk in chunks]
        groups = _group_signatures(np.concatenate(signatures))
        is_template = np.bincount(groups)[groups] > max(_MIN_TEMPLATE_SIZE, _MIN_TEMPLATE_FRACTION * len(texts))
        keys[long_indices] = np.where(is_template, long_indices, long_indices[groups])
    return keys[text_indices]


def _normalize_text(text: str) -> str:
    """Return the lowercase words in the middle of `text`, separated by spaces, or `text` if it has no word."""
    start = max(0, (len(text) - _MAX_CHARACTERS) // 2)
    excerpt = text[start : start + _MAX_CHARACTERS].lower()
    if "@" in excerpt or "://" in excerpt or "www." in excerpt:
        excerpt = _URL_OR_MENTION.sub(" ", excerpt)
    signature = _SIGNATURE_START.search(excerpt, max(_MIN_BODY_CHARACTERS, len(excerpt) - _MAX_SIGNATURE_CHARACTERS))
    if signature and signature.start() > len(excerpt) / 2:
        excerpt = excerpt[: signature.start()]
    words = _WORD.findall(excerpt)
    if start:  # Long texts with the same middle may share only a template, so they must remain distinct.
        words.append(str(hash_strings([text])[0]))
    return " ".join(words) or "".join(text.split())


def _compute_signatures(texts: list[str]) -> np.ndarray:
    """Return the MinHash signature of each normalized text, in an array of shape (len(texts), `_HASH_COUNT`)."""
    word_lists = [text.split(" ") for text in texts]
    words = list(itertools.chain.from_iterable(word_lists))
    vocabulary = dict.fromkeys(words)
    word_hashes = dict(zip(vocabulary, hash_strings(vocabulary).tolist(), strict=True))
    hashes = np.fromiter(map(word_hashes.__getitem__, words), np.uint64, len(words))
    shingles = hashes
    for offset in range(1, _SHINGLE_WORDS):
        shingles = shingles * _MULTIPLIER + np.roll(hashes, -offset)
    word_counts = np.array([len(word_list) for word_list in word_lists])
    crossing_indices = word_counts.cumsum()[:, None] - np.arange(1, _SHINGLE_WORDS)
    shingles = np.delete(shingles, crossing_indices.ravel())
    shingle_counts = word_counts - (_SHINGLE_WORDS - 1)
    starts = shingle_counts.cumsum() - shingle_counts
    multipliers = hash_strings(map(str, range(_HASH_COUNT))) | np.uint64(1)
    minima = np.stack([np.minimum.reduceat(shingles * multiplier, starts) for multiplier in multipliers], axis=1)
    return (minima >> np.uint64(32)).astype(np.uint32)


def _group_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return the index of a representative for each signature, which is compared with one other in each band."""
    links = []
    for start in range(0, _HASH_COUNT, _BAND_SIZE):
        band_keys = np.zeros(len(signatures), np.uint64)
        for column in signatures[:, start : start + _BAND_SIZE].T:
            band_keys = band_keys * _MULTIPLIER + column
        _, first_indices, bucket_indices = np.unique(band_keys, return_index=True, return_inverse=True)
        candidates = first_indices[bucket_indices]
        band_links = np.arange(len(signatures), dtype=np.int32)
        rows = np.flatnonzero(candidates != band_links)
        similar_rows = rows[(signatures[rows] == signatures[candidates[rows]]).mean(1) >= _MIN_SIMILARITY]
        band_links[similar_rows] = candidates[similar_rows]
        links.append(band_links)
    groups = np.arange(len(signatures))
    link_matrix = np.column_stack([groups, *links])
    linked_rows = np.unique(link_matrix[(link_matrix != groups[:, None]).any(1)])
    if len(linked_rows):
        groups[linked_rows] = linked_rows[find_connected_rows(link_matrix[linked_rows] + 1)]
    return groups
