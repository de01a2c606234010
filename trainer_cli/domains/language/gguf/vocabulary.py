"""Converting a BPE tokenizer to one of the two that llama.cpp implements: byte-level BPE, and SentencePiece."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trainer_cli.domains.language.gguf.architecture import Metadata
from trainer_cli.errors import InputError
from trainer_cli.utils.log import log

SPACE_MARKER = "\u2581"
_NORMAL = 1
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5
_BYTE = 6
_BYTE_TOKEN_PATTERN = re.compile(r"<0x[0-9A-F]{2}>")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_GPT2_SPLIT = "ByteLevel"
_DIGIT_SPLIT = "Digits"
# The values of `tokenizer.ggml.pre`, by the splits that they stand for. `ignore_merges` is fixed for each.
_PRE_TOKENIZERS = {
    (_GPT2_SPLIT,): {False: "gpt-2"},
    (_DIGIT_SPLIT, _GPT2_SPLIT): {False: "smollm"},
    (rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}",): {
        True: "llama-bpe",
        False: "dbrx",
    },
    (rf"{_CONTRACTION}|{_WORD_PREFIX}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}",): {False: "qwen2"},
    (rf"{_CONTRACTION}|{_WORD_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}",): {
        False: "qwen35"
    },
    (rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+|{_WORD_PREFIX}{_UPPER}+{_LOWER}*|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}",): {
        True: "tekken"
    },
    (
        rf"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
        rf"\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}",
    ): {False: "gpt-4o"},
}


class Vocabulary:
    """The first `size` tokens of a tokenizer, and its rules.

    Attributes:
        prepend_scheme: Which sections between added tokens get a leading space: `never`, `first` or `always`, all of
            which skip a section that has one, or `unconditional`.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        """Raise `InputError` if llama.cpp has no equivalent of the transformers `tokenizer`."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise _build_tokenizer_error(f"the class {type(tokenizer).__name__}, which has no tokenizer.json")
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        self.size = size
        self.added_tokens = {token["content"]: token for token in definition["added_tokens"] if token["id"] < size}
        self._model = definition["model"]
        self._steps = [*_flatten_steps(definition["normalizer"]), *_flatten_steps(definition["pre_tokenizer"])]
        if self._model["type"] != "BPE":
            raise _build_tokenizer_error(f"a {self._model['type']} model instead of BPE")
        for key in ("continuing_subword_prefix", "end_of_word_suffix"):
            if self._model.get(key):
                raise _build_tokenizer_error(f"{key}={self._model[key]!r}")
        self.prepend_scheme = "never"
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in self._steps)
        self._rules = self._convert_byte_level() if self._is_byte_level else self._convert_sentencepiece()

    def build_metadata(self, control_tokens: Collection[str]) -> Metadata:
        """Return the keys below `tokenizer.ggml`. llama.cpp omits `control_tokens` from the text that it generates."""
        token_ids = self._model["vocab"] | {text: token["id"] for text, token in self.added_tokens.items()}
        texts = {token_id: text for text, token_id in token_ids.items()}
        tokens = [texts.get(token_id, f"[PAD{token_id}]") for token_id in range(self.size)]
        token_types = [self._get_token_type(text, control_tokens) if text in token_ids else _UNUSED for text in tokens]
        metadata = self._rules | {"tokens": tokens, "token_type": token_types}
        return metadata if self._is_byte_level else metadata | {"scores": self._compute_scores(tokens)}

    def _get_token_type(self, text: str, control_tokens: Collection[str]) -> int:
        if text in control_tokens:
            return _CONTROL
        if not self._is_byte_level and _BYTE_TOKEN_PATTERN.fullmatch(text):
            return _BYTE
        # llama.cpp would print the space markers of a user-defined token verbatim.
        is_merged_from_spaces = not self._is_byte_level and not text.strip(SPACE_MARKER)
        return _USER_DEFINED if text in self.added_tokens and not is_merged_from_spaces else _NORMAL

    def _convert_byte_level(self) -> Metadata:
        splits = []
        for step in self._steps:
            match step:
                case {"type": "NFC"} | {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}:
                    pass
                case {"type": "ByteLevel", "add_prefix_space": False} | {"type": "Digits", "individual_digits": True}:
                    splits.append(step["type"])
                case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                    splits.append(pattern)
                case _:
                    raise _build_tokenizer_error(f"the step {json.dumps(step)}")
        names = _PRE_TOKENIZERS.get(tuple(splits))
        if names is None:
            raise _build_tokenizer_error(f"the pre-tokenizer {' then '.join(splits) or 'ByteLevel without a regex'}")
        ignores_merges = bool(self._model.get("ignore_merges"))
        if ignores_merges not in names:
            _warn_of_different_merges(f"ignore_merges={ignores_merges}")
        return {
            "model": "gpt2",
            "pre": names.get(ignores_merges) or names[not ignores_merges],
            "merges": [" ".join(pair) for pair in self._model["merges"]],
        }

    def _convert_sentencepiece(self) -> Metadata:
        has_space_marker = False
        for step in self._steps:
            match step:
                case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                    has_space_marker = True
                case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                    has_space_marker = True
                    self.prepend_scheme = step["prepend_scheme"]
                case {"type": "Prepend", "prepend": "\u2581"}:
                    self.prepend_scheme = "unconditional"
                case {"type": "Split", "pattern": {"String": " "}} if has_space_marker:
                    pass  # No space is left to split at.
                case _:
                    raise _build_tokenizer_error(f"the step {json.dumps(step)}")
        if not (has_space_marker and self._model.get("byte_fallback")):
            raise _build_tokenizer_error("neither byte-level tokens nor SentencePiece's byte fallback")
        if self._has_unlisted_merge():
            _warn_of_different_merges("pairs of tokens that form a token but have no merge")
        return {"model": "llama", "pre": "default"}

    def _has_unlisted_merge(self) -> bool:
        """Return whether SentencePiece, which merges any two tokens that form a third, has more merges than BPE."""
        tokens = self._model["vocab"]
        merges = set(map(tuple, self._model["merges"]))
        pairs = (
            (text[:index], text[index:])
            for text in tokens
            if text not in self.added_tokens and not _BYTE_TOKEN_PATTERN.fullmatch(text)
            for index in range(1, len(text))
        )
        return any(pair[0] in tokens and pair[1] in tokens and pair not in merges for pair in pairs)

    def _compute_scores(self, tokens: list[str]) -> list[float]:
        """Return SentencePiece scores that order the tokens as their first merges are ordered."""
        merges = self._model["merges"]
        ranks = {"".join(merges[rank]): rank for rank in reversed(range(len(merges)))}
        return [-float(ranks.get(text, len(merges))) for text in tokens]


def _flatten_steps(step: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for child in step.get("normalizers") or step.get("pretokenizers") or ():
            yield from _flatten_steps(child)
    elif step:
        yield step


def _build_tokenizer_error(feature: str) -> InputError:
    return InputError(
        f"--format gguf cannot store the tokenizer, because it has {feature}, and llama.cpp would split text into "
        "other tokens. Use --format huggingface."
    )


def _warn_of_different_merges(feature: str) -> None:
    log.warning(f"The tokenizer has {feature}, unlike llama.cpp's, which may split some words into other tokens.")
