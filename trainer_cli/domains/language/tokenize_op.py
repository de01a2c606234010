"""The `tokenize` op."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import torch
from pydantic import Field

from trainer_cli.config.schema import Count
from trainer_cli.data.batch import OTHER_COLUMNS_KEY, Batch, get_field, map_tensors
from trainer_cli.data.encoders.tokens import (
    deserialize_tokenizer,
    get_pad_token_id,
    load_tokenizer,
    serialize_tokenizer,
    set_truncation,
)
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.ops.base import BatchOp
from trainer_cli.domains.language.pairs.text_keys import TEXT_KEYS_FIELD, compute_text_keys
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.utils.capabilities import Capability, declare_capabilities

ColumnPair = Annotated[list[str], Field(min_length=2, max_length=2)]


@declare_capabilities(Capability.BUILT_IN)
class Tokenize(BatchOp):
    """Build `input` from a table's text `column` with a Hugging Face tokenizer, truncating at `max_length` tokens.

    Two columns, such as `[query, passage]`, are encoded jointly as two segments. The table's other features are
    appended to the second segment, as in "plan: gold; age: 31". If the model takes `token_type_ids`, they mark it.
    """

    fitted = ("definition", "uses_token_types")
    column_options = ("column",)
    pads_sequences = True
    uses_token_types = False  # The default applies to a stored op that was fitted without token types.

    def __init__(self, column: str | ColumnPair, tokenizer: str, max_length: Count = 128) -> None:
        self.column = column
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.definition: str | None = None
        self._opened: Any = None

    @property
    def pad_token_id(self) -> int | None:
        """The tokenizer's padding token, or None before `fit`."""
        return get_pad_token_id(self.definition) if self.definition else None

    def fit(self, batches: Iterable[Batch]) -> None:
        tokenizer = load_tokenizer(self.tokenizer)
        self.definition = set_truncation(serialize_tokenizer(tokenizer), self.max_length)
        self.uses_token_types = "token_type_ids" in tokenizer.model_input_names

    def __call__(self, batch: Batch) -> Batch:
        if self._opened is None:
            self._opened = deserialize_tokenizer(self.definition)
        self._opened.enable_truncation(self.max_length)
        columns = get_field(batch, "columns")
        names = [self.column] if isinstance(self.column, str) else self.column
        for name in names:
            if name not in columns:
                raise InputError(f"tokenize: the samples have no column '{name}'. {format_suggestion(name, columns)}")
        texts = columns[names[0]]
        second_columns = [columns[name] for name in (*names[1:], OTHER_COLUMNS_KEY) if name in columns]
        if second_columns:
            texts = [
                (first_text, "; ".join(values)) for first_text, *values in zip(texts, *second_columns, strict=True)
            ]
        encodings = self._opened.encode_batch_fast(texts)
        features = batch.get("input")
        if isinstance(features, Mapping):  # A table with text or image columns has several input tensors.
            features = next(iter(features.values()))
        device = torch.device("cpu") if features is None else features.device
        input_ids = torch.tensor([encoding.ids for encoding in encodings])
        attention_mask = torch.tensor([encoding.attention_mask for encoding in encodings])
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if self.uses_token_types and second_columns:
            inputs["token_type_ids"] = torch.tensor([encoding.type_ids for encoding in encodings])
        fields: Batch = {"input": inputs}
        if len(names) == 2:
            keys = [torch.from_numpy(compute_text_keys(columns[name])) for name in names]
            fields[TEXT_KEYS_FIELD] = torch.stack(keys, 1)
        return batch | map_tensors(lambda tensor: copy_to_device(tensor, device), fields)
