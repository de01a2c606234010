"""The `text` source: plain text, split into blocks of tokens."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.schema import Count, GroupSplit, SplitChoice, SplitMethod, TrainerConfig
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.sources.dataset_rows import DatasetRows
from trainer_cli.data.sources.paths import find_files
from trainer_cli.data.splits import Population
from trainer_cli.domains.language.model_tokenizer import ModelTokenizer
from trainer_cli.domains.language.text_records import Corpus, load_corpus
from trainer_cli.domains.language.text_rows import DocumentRows, TokenRows
from trainer_cli.domains.language.token_cache import compute_offsets
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files

_DOCUMENT_SPLIT = GroupSplit(group="document")
_MAX_DOCUMENT_FRACTION = 0.25  # Holding out a larger document would remove too much of the corpus from training.
_VALIDATED_TOKEN_COUNT = 2**20


@declare_capabilities(Capability.BUILT_IN)
class TextSource(Source):
    """Documents in blocks of `block_size` tokens, or an .npy file of token IDs. `tokenizer`: bytes, or a hub name.

    A document is a text file, or a row's `column` (by default `text`) in JSON Lines or Parquet. The tokenizer's EOS
    token, if it has one, follows each document. A model from transformers replaces `bytes` with its own tokenizer.
    """

    path_options = ("path",)
    split_defines_samples = True

    def __init__(
        self,
        path: Path,
        block_size: Count = 128,
        tokenizer: str = "bytes",
        encoding: str = "utf-8-sig",
        column: str | None = None,
    ) -> None:
        self.path = path
        self.block_size = block_size
        self.tokenizer = tokenizer
        self.encoding = encoding
        self.column = column
        self._model_tokenizer = ModelTokenizer()
        self._has_folds = False
        self._split_method: SplitMethod | None = None
        self._loaded_corpus: tuple[Tokens, Corpus] | None = None

    def bind_config(self, config: TrainerConfig) -> None:
        self._model_tokenizer = ModelTokenizer.from_config(config)
        self._has_folds = bool(config.data.folds)
        if self.tokenizer == "bytes":
            self.tokenizer = self._model_tokenizer.name or "bytes"

    @cached_property
    def _digest(self) -> str:
        return digest_files(find_files(self.path))

    @cached_property
    def _encoder(self) -> Tokens:
        model = self._model_tokenizer
        revision = model.revision if self.tokenizer == model.name else None
        return Tokens.from_tokenizer_name(self.tokenizer, revision, model.special_tokens)

    @property
    def _is_token_file(self) -> bool:
        return self.path.suffix == ".npy"

    def _load_corpus(self, encoder: Tokens) -> Corpus:
        if self._loaded_corpus is None or self._loaded_corpus[0] != encoder:
            self._loaded_corpus = encoder, load_corpus(self.path, self._digest, encoder, self.column, self.encoding)
        return self._loaded_corpus[1]

    def count_documents(self) -> int:
        return 1 if self._is_token_file else len(self._load_corpus(self._encoder).lengths)

    def fingerprint(self) -> str:
        return self._digest

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        return {"input": FieldSpec(role="tokens")}

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        """Return the split by document, or the random split of blocks if one document is too long to hold out."""
        if self._is_token_file or self._has_folds:
            return SplitChoice("random")
        corpus = self._load_corpus(self._encoder)
        fraction = corpus.lengths.max() / len(corpus.tokens)
        if fraction <= _MAX_DOCUMENT_FRACTION:
            return SplitChoice(_DOCUMENT_SPLIT)
        return SplitChoice("random", f"one document has {fraction:.0%} of the tokens" if fraction < 1 else "")

    def set_split_method(self, method: SplitMethod) -> None:
        if method not in ("random", _DOCUMENT_SPLIT):
            raise InputError(
                f"data.split={SplitChoice(method).yaml_value} does not apply to a text source. Set it to "
                "{group: document}, or to random to split blocks."
            )
        if method == _DOCUMENT_SPLIT and (self._is_token_file or self._has_folds):
            subject = "data.folds" if self._has_folds else f"the token file {self.path}"
            raise InputError(f"data.split={{group: document}} cannot be used with {subject}. Set data.split=random.")
        self._split_method = method

    def population(self, target_kind: TargetKind) -> Population:
        """Return the documents if the split is by document, and otherwise the blocks."""
        spec = self.fit(np.arange(0), target_kind)
        self._split_method = self._split_method or self.choose_split(target_kind).method
        if self._split_method == _DOCUMENT_SPLIT:
            hashes = self._load_corpus(self._encoder).hashes
            return Population(
                len(hashes), groups=lambda name: hashes, duplicate_keys=lambda: hashes, row_hashes=lambda: hashes
            )
        rows = self.load(spec)
        return Population(len(rows), row_hashes=rows.compute_row_hashes)

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind not in ("tokens", "raw"):
            raise InputError(
                f"The text source has tokens as targets, but the task expects {target_kind}. "
                "Set task.type: language_model."
            )
        return DataSpec(inputs={"input": self._encoder}, targets={"target": self._encoder})

    def load(self, spec: DataSpec) -> TokenRows:
        encoder = _get_token_encoder(spec)
        if self._is_token_file:
            return TokenRows(self._load_token_file(encoder.vocab_size), self.block_size)
        corpus = self._load_corpus(encoder)
        if self._split_method == _DOCUMENT_SPLIT:
            return DocumentRows(corpus.tokens, self.block_size, compute_offsets(corpus.lengths)[:-1], corpus.lengths)
        return TokenRows(corpus.tokens, self.block_size)

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        raise InputError(f"Cannot predict on the blocks of {self.path}. Pass a language model a --prompt instead.")

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        tokenizer = _get_token_encoder(spec).build_text_tokenizer()
        return DatasetRows([{"input": tokenizer.encode(text).astype(np.int64)} for text in items])

    def _load_token_file(self, vocab_size: int) -> np.ndarray:
        tokens = np.load(self.path, mmap_mode="r", allow_pickle=False)
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or len(tokens) < 2:
            raise InputError(
                f"{self.path} must contain a 1D array of at least 2 integer token IDs, but has shape {tokens.shape} "
                f"and dtype {tokens.dtype}."
            )
        max_token = tokens[:_VALIDATED_TOKEN_COUNT].max()
        if max_token >= vocab_size:
            raise InputError(
                f"{self.path} contains token ID {max_token}, but tokenizer={self.tokenizer} has only {vocab_size:,} "
                "tokens. Set `tokenizer` to the one that produced the file."
            )
        return tokens


def _get_token_encoder(spec: DataSpec) -> Tokens:
    return spec.get_target_encoder(Tokens) or Tokens.from_tokenizer_name("bytes")
