"""The tokenization of an embedding model's texts, with its prompts."""

import itertools
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.encoders.tokenizer_settings import get_tokenizer_settings
from trainer_cli.data.encoders.tokens import (
    Tokens,
    deserialize_tokenizer,
    load_tokenizer,
    serialize_tokenizer,
    set_truncation,
)
from trainer_cli.data.pretrained import load_model_config
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.embedding.settings import load_sentence_settings
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.utils.capabilities import Capability, declare_capabilities

QUERY_PROMPT = "query"
DOCUMENT_PROMPT = "document"
_DOCUMENT_PROMPT_NAMES = (DOCUMENT_PROMPT, "passage", "corpus")
_FAMILIES_WITH_RESERVED_POSITIONS = ("camembert", "mpnet", "roberta", "xlm-roberta")  # They start at position 2.
_DEFAULT_MAX_LENGTH = 512
_TEXTS_PER_CHUNK = 1024


@declare_capabilities(Capability.BUILT_IN)
class EmbeddingTokens(Tokens):
    """The tokenizer, the length limit and the prompts of an embedding model."""

    max_length: int
    pad_token_id: int = 0
    lowercases: bool = False
    prompts: dict[str, str] = {}  # It always has `query` and `document`.
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    column_prompts: dict[str, str] = {}  # Each training column's prompt name. It is empty for symmetric pairs.

    @classmethod
    def from_pretrained(
        cls, name: str, revision: str | None, max_length: int | None, prompts: dict[str, str] | None
    ) -> Self:
        """Return the published settings of the model `name`, overridden by any `max_length` and `prompts`."""
        tokenizer = load_tokenizer(name, revision)
        settings = load_sentence_settings(name, revision)
        length_limit = get_length_limit(name, revision, tokenizer, max_length)
        published_prompts = settings.prompts
        default_prompt = published_prompts.get(settings.default_prompt_name or "", "")
        document_prompts = filter(None, map(published_prompts.get, _DOCUMENT_PROMPT_NAMES))
        retrieval_prompts = {
            QUERY_PROMPT: published_prompts.get(QUERY_PROMPT, default_prompt),
            DOCUMENT_PROMPT: next(document_prompts, published_prompts.get(DOCUMENT_PROMPT, default_prompt)),
        }
        return cls(
            vocab_size=len(tokenizer),
            definition=serialize_tokenizer(tokenizer),
            tokenizer_settings=get_tokenizer_settings(tokenizer),
            max_length=max_length or settings.max_length or length_limit,
            pad_token_id=tokenizer.pad_token_id or 0,
            lowercases=settings.lowercases,
            prompts=published_prompts | retrieval_prompts | _resolve_prompt_names(prompts or {}),
            default_prompt_name=settings.default_prompt_name,
            pools_prompt=settings.pools_prompt,
        )

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        field_names = {"max_length", "lowercases", "prompts", "default_prompt_name", "pools_prompt"}
        tokenizer = json.loads(set_truncation(self.definition or "", self.max_length))
        return {"tokenizer": tokenizer} | self.model_dump(include=field_names)

    @property
    def pair_prompt_names(self) -> tuple[str | None, ...]:
        """The prompt names of a pair's two texts. In a symmetric pair, both have the default prompt."""
        return (QUERY_PROMPT, DOCUMENT_PROMPT) if self.column_prompts else (None, None)

    def get_prompt(self, prompt_name: str | None) -> str:
        """Return the prompt with this name, or the default one for None. Raise `InputError` for an unknown name."""
        if prompt_name is None:
            return self.prompts.get(self.default_prompt_name or "", "")
        if prompt_name not in self.prompts:
            raise InputError(f"The model has no prompt '{prompt_name}'. {format_suggestion(prompt_name, self.prompts)}")
        return self.prompts[prompt_name]

    def tokenize_texts(self, texts: Sequence[str], prompt: str) -> list[np.ndarray]:
        """Return the token ids of each text after `prompt`: at least one, and at most `max_length`."""
        tokenizer = _open_tokenizer(self.definition, self.max_length)
        sequences = []
        for start in range(0, len(texts), _TEXTS_PER_CHUNK):
            prompted_texts = [prompt + text for text in texts[start : start + _TEXTS_PER_CHUNK]]
            if self.lowercases:
                prompted_texts = [text.lower() for text in prompted_texts]
            for encoding in tokenizer.encode_batch_fast(prompted_texts):
                token_ids = list(itertools.compress(encoding.ids, encoding.attention_mask))
                sequences.append(np.array(token_ids or [self.pad_token_id], np.int32))
        return sequences

    def count_unpooled_tokens(self, prompt: str) -> int:
        """Return how many tokens at the start of a text with `prompt` are excluded from pooling."""
        if self.pools_prompt or not prompt:
            return 0
        (token_ids,) = self.tokenize_texts([""], prompt)
        tokenizer = _open_tokenizer(self.definition, self.max_length)
        special_tokens = [text for name, text in self.tokenizer_settings.items() if name.endswith("_token")]
        return len(token_ids) - (token_ids[-1] in map(tokenizer.token_to_id, special_tokens))

    def pad_sequences(self, sequences: Sequence[np.ndarray], unpooled_counts: Sequence[int]) -> dict[str, Tensor]:
        """Return the model's inputs for `sequences`, given each one's result of `count_unpooled_tokens`."""
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        positions = torch.arange(int(lengths.max()))
        is_token = positions < lengths[:, None]
        input_ids = torch.full(is_token.shape, self.pad_token_id)
        input_ids[is_token] = torch.from_numpy(np.concatenate(sequences, dtype=np.int64))
        inputs = {"input_ids": input_ids, "attention_mask": is_token.long()}
        if not self.pools_prompt:
            inputs["pooling_mask"] = (is_token & (positions >= torch.tensor(unpooled_counts)[:, None])).long()
        return inputs


def _resolve_prompt_names(prompts: dict[str, str]) -> dict[str, str]:
    """Return the option `prompts`, with `document` set by its aliases. Raise `InputError` for a name that is unused."""
    for name in prompts:
        if name not in (QUERY_PROMPT, *_DOCUMENT_PROMPT_NAMES):
            raise InputError(
                f"The source's `prompts` has the key '{name}', which no text would get in training. Use "
                f"`{QUERY_PROMPT}` for anchors, and `{DOCUMENT_PROMPT}` for positives and negatives."
            )
    document_prompts = [prompts[name] for name in _DOCUMENT_PROMPT_NAMES if name in prompts]
    return prompts | ({DOCUMENT_PROMPT: document_prompts[0]} if document_prompts else {})


def get_embedding_tokens(spec: DataSpec) -> EmbeddingTokens | None:
    """Return the tokenization of an embedding model, or None if `spec` is that of another model."""
    return next(iter(spec.get_input_encoders(EmbeddingTokens).values()), None)


def get_length_limit(name: str, revision: str | None, tokenizer: Any, max_length: int | None) -> int:
    """Return the model's default maximum length. Raise `InputError` if it has too few positions for `max_length`."""
    position_count = count_positions(name, revision)
    if max_length and position_count and max_length > position_count:
        raise InputError(f"max_length={max_length} exceeds the {position_count} tokens that '{name}' accepts.")
    return min(tokenizer.model_max_length, position_count or _DEFAULT_MAX_LENGTH)


def count_positions(name: str, revision: str | None) -> int | None:
    """Return the number of tokens that the model `name` accepts, or None if its config states no limit."""
    config = load_model_config(name, revision)
    position_count = getattr(config, "max_position_embeddings", None)
    if not isinstance(position_count, int) or position_count <= 0:
        return None
    return position_count - 2 * (config.model_type in _FAMILIES_WITH_RESERVED_POSITIONS)


@lru_cache(maxsize=4)
def _open_tokenizer(definition: str, max_length: int) -> Any:
    tokenizer = deserialize_tokenizer(definition)
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    return tokenizer
