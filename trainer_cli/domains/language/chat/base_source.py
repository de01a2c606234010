"""The base class of the sources that render the rows of a table with a chat template."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.sources.base import Source, download_path_options
from trainer_cli.data.sources.paths import find_table_files
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.chat.conversations import Conversation, hash_messages
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.messages import Message
from trainer_cli.domains.language.model_tokenizer import ModelTokenizer
from trainer_cli.domains.language.table_rows import open_text_table
from trainer_cli.domains.language.token_cache import EncodedRow, EncodedRows, FieldTypes, RowEncoder, load_encoded_table
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.digests import digest_files
from trainer_cli.utils.log import format_count, log

_HASH_FIELDS = {"prompt": np.uint64, "conversation": np.uint64}


@dataclass(eq=False)
class TemplatedSource(Source):
    """A table in any format. `tokenizer` defaults to the model's, and `template` to the tokenizer's.

    `template` may be `plain` or a Jinja file. `ignore` names the columns and message keys to skip. A
    subclass is a dataclass too, whose fields are its additional options.
    """

    path_options = ("path",)
    file_options = ("separator",)
    supports_folds = False

    path: Path
    max_length: Annotated[int, Field(ge=2)] = 1024
    tokenizer: str | None = None
    revision: str | None = None
    template: Literal["plain"] | Path | None = None
    sheet: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    ignore: list[str] | None = None

    def __post_init__(self) -> None:
        self.template = "plain" if str(self.template) == "plain" else self.template
        self.ignored_names = self.ignore or []
        self.read_options = ReadOptions(self.encoding, self.separator, None, self.sheet, self.list_column_options())
        self._model_tokenizer = ModelTokenizer()

    def list_column_options(self) -> list[str]:
        """Return the names of the columns that the options specify, by which a header row is recognized."""
        return []

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
        """Download the data and the template."""
        return download_path_options(options, (*cls.path_options, "template"))

    def bind_config(self, config: TrainerConfig) -> None:
        self.bind_tokenizer(ModelTokenizer.from_config(config))

    def bind_tokenizer(self, model_tokenizer: ModelTokenizer) -> None:
        """Use the model's special tokens and context length, and its tokenizer unless the source has another."""
        self._model_tokenizer = model_tokenizer
        if self.tokenizer is None:
            self.tokenizer = self._model_tokenizer.name
            self.revision = self._model_tokenizer.revision

    @cached_property
    def _digest(self) -> str:
        return digest_files(find_table_files(self.path))

    def fingerprint(self) -> str:
        return self._digest

    def compute_extra_fingerprints(self) -> dict[str, str]:
        return {"template": digest_files([self.template])} if isinstance(self.template, Path) else {}

    @abstractmethod
    def read_prompts(self, kept_columns: list[str]) -> tuple[list[Conversation], dict[str, list[str]]]:
        """Return each row's prompt, and the values of `kept_columns`."""

    def open_table(self, max_rows: int | None = None) -> closing[RawTable]:
        return open_text_table(self.path, self.read_options, max_rows)

    def encode_table(
        self, settings: object, dtypes: FieldTypes, prepare: Callable[[RawTable], RowEncoder]
    ) -> EncodedRows:
        """Return the encoded rows from the token cache. `prepare` is called only if they are not cached.

        `settings` are JSON values that determine the result, besides the files and the options for reading them.
        """
        suffixes = [file.suffixes for file in find_table_files(self.path)]
        all_settings = (settings, self.fingerprint(), suffixes, self.ignored_names, vars(self.read_options))
        return load_encoded_table(str(self.path), all_settings, dtypes, self.open_table, prepare)

    def build_population(self, settings: object, prepare: Callable[[RawTable], RowEncoder]) -> Population:
        """Return the rows to split, which `prepare` encodes with `hash_row`. Rows with equal prompts are duplicates."""
        hashes = self.encode_table(settings, _HASH_FIELDS, prepare)
        return Population(
            len(hashes["prompt"]),
            duplicate_keys=lambda: hashes["prompt"].values,
            row_hashes=lambda: hashes["conversation"].values,
        )

    def report_dropped_data(
        self, arrays: EncodedRows, statuses: Sequence[str], skip_reasons: Mapping[str, str], noun: str, max_length: int
    ) -> None:
        """Log the unused columns, and the skipped and truncated rows. Raise `InputError` if no row remains.

        `arrays["status"]` has indices into `statuses`, which include `too_long`. `skip_reasons` describes each status
        of a skipped row, and `noun` names a row.
        """
        row_numbers = {
            status: np.flatnonzero(arrays["status"].values == index) + 1 for index, status in enumerate(statuses)
        }
        skipped_summary = " and ".join(
            _describe_rows(row_numbers[status], reason, noun)
            for status, reason in skip_reasons.items()
            if len(row_numbers[status])
        )
        hint = " Increase `max_length`." if max_length == self.max_length else ""
        skip_hint = hint if len(row_numbers["too_long"]) else ""
        if not len(arrays["tokens"].values):
            raise InputError(f"{self.path} has only {skipped_summary}.{skip_hint}")
        if unused_columns := arrays.metadata.get("unused_columns"):
            log.info(f"{self.path}: unused columns: {', '.join(unused_columns)}.")
        if skipped_summary:
            log.warning(f"{self.path}: skipping {skipped_summary}.{skip_hint}")
        if truncated_count := len(row_numbers.get("truncated", ())):
            truncated_summary = format_count(truncated_count, noun)
            log.warning(f"{self.path}: truncating {truncated_summary} at {max_length:,} tokens.{hint}")

    def build_encoder(self) -> ChatTokens:
        """Load the tokenizer and the template. Raises `InputError` if neither the source nor the model names one."""
        if self.tokenizer is None:
            raise InputError(
                f"The source of {self.path} requires `tokenizer` unless model.type=huggingface; got tokenizer=null."
            )
        return ChatTokens.from_pretrained(
            self.tokenizer,
            self.revision,
            self.template,
            self.max_length,
            self._model_tokenizer.special_tokens,
            self._model_tokenizer.context_length,
        )

    def get_encoder(self, spec: DataSpec) -> ChatTokens:
        """Return the encoder of `spec`. Raises `InputError` if the training source has no template."""
        encoder = spec.get_target_encoder(ChatTokens)
        if encoder is None:
            raise InputError(f"{self.path} is a chat source, so data.train.type must be chat too.")
        return encoder

    def get_max_length(self, encoder: ChatTokens) -> int:
        """Return `max_length`, limited to the model's context length."""
        return min(self.max_length, encoder.positions or self.max_length)


def hash_row(prompt_messages: Sequence[Message], messages: Sequence[Message]) -> EncodedRow:
    """Return the hashes of a row for `build_population`. They are equal in all sources, and so in all stages."""
    return {
        "prompt": [hash_messages(prompt_messages, "system", "user")],
        "conversation": [hash_messages(messages, "system", "user", "assistant")],
    }


def _describe_rows(row_numbers: np.ndarray, reason: str, noun: str) -> str:
    label = "rows" if len(row_numbers) > 1 else "row"
    return f"{format_count(len(row_numbers), noun)} {reason} ({label} {format_truncated_list(row_numbers)})"
