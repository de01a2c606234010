"""The `preference` source."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from trainer_cli.builders.components import resolve_task_class
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind, TensorSpec
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.chat.base_source import TemplatedSource, hash_row
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.source import validate_vocabulary
from trainer_cli.domains.language.chat.template import ChatTemplate, Example
from trainer_cli.domains.language.post_training.reward_model import RewardModel
from trainer_cli.domains.language.preferences.columns import ColumnOptions, resolve_preference_columns
from trainer_cli.domains.language.preferences.parsing import Candidate, Preference, parse_preference
from trainer_cli.domains.language.preferences.rows import LABEL_KEY, PreferenceRows
from trainer_cli.domains.language.preferences.tokenization import (
    CompletionTokenizer,
    RewardTokenizer,
    find_prompt_ending,
    has_response,
)
from trainer_cli.domains.language.rewards.records import PromptRecord, read_chat_records
from trainer_cli.domains.language.table_rows import Row, iterate_row_chunks, open_text_table, raise_row_errors
from trainer_cli.domains.language.task import LanguageModel
from trainer_cli.domains.language.token_cache import EncodedRow, EncodedRows, RowEncoder
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Task
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count, log

_CACHE_VERSION = 3  # Increase it when the same rows produce other tokens or other cached arrays.
_TOKEN_FIELDS = {
    "tokens": np.int32,
    "is_trained": bool,
    "lengths": np.uint32,
    LABEL_KEY: bool,
    "status": np.uint8,  # An index into `_STATUSES`.
    "is_plain_text": bool,
}
_STATUSES = ("complete", "truncated", "empty", "identical", "rewritten", "too_long")


@declare_capabilities(Capability.BUILT_IN)
@dataclass(eq=False)
class PreferenceSource(TemplatedSource):
    """Pairs of `chosen` and `rejected`, or completions with a boolean `label`, in any table format.

    `prompt`, `chosen`, `rejected`, `completion` and `label` name the columns, if they are not the standard ones. The
    other options are those of `chat`.
    """

    prompt: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    completion: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        self.column_options = ColumnOptions(self.prompt, self.chosen, self.rejected, self.completion, self.label)
        self.column_options.check_consistency()
        self.task_class: type[Task] = Task  # A reward model reads full conversations.
        super().__post_init__()

    def list_column_options(self) -> list[str]:
        return [name for name in self.column_options if name]

    def bind_config(self, config: TrainerConfig) -> None:
        super().bind_config(config)
        self.task_class = resolve_task_class(config)

    @property
    def _is_for_reward_model(self) -> bool:
        return issubclass(self.task_class, RewardModel)

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        return {
            tensor.name: FieldSpec(
                role="mask" if tensor.name == "attention_mask" else "tokens", padding_value=0, dynamic_axes=(1,)
            )
            for tensor in spec.tensors
        }

    def _prepare_table(self, table: RawTable, encode_row: Callable[[Preference], EncodedRow]) -> RowEncoder:
        columns = resolve_preference_columns(table, self.column_options, self.ignored_names)
        metadata = {"unused_columns": columns.unused}
        return RowEncoder(columns.names, lambda row: encode_row(parse_preference(row, columns)), metadata)

    def population(self, target_kind: TargetKind) -> Population:
        return self.build_population(
            ("preference hashes", _CACHE_VERSION, self.column_options),
            partial(self._prepare_table, encode_row=_hash_preference),
        )

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind not in ("tokens", "raw") or issubclass(self.task_class, LanguageModel):
            raise InputError(
                f"{self.path} is a preference source, so task.type must be dpo, kto or reward_model. To fine-tune on "
                "only the preferred responses, use a source of type `chat` with `response: chosen`."
            )
        encoder = self.build_encoder()
        if encoder.decoder_start is not None:
            raise InputError(f"The preference source does not support '{self.tokenizer}', an encoder-decoder model.")
        # The task flattens a batch's candidates, so the model receives one sequence in each row.
        names = ("input_ids", "attention_mask") if self._is_for_reward_model else ("input",)
        tensors = [TensorSpec(name=name, shape=(None, None), dtype="int64") for name in names]
        return DataSpec(targets={"target": encoder}, tensors=tensors)

    def load(self, spec: DataSpec) -> PreferenceRows:
        encoder = self.get_encoder(spec)
        max_length = self.get_max_length(encoder)
        is_for_reward_model = self._is_for_reward_model
        arrays = self.encode_table(
            ("preference", _CACHE_VERSION, self.column_options, is_for_reward_model, max_length, encoder.model_dump()),
            _TOKEN_FIELDS,
            lambda table: self._prepare_table(table, _PreferenceEncoder(encoder, max_length, is_for_reward_model)),
        )
        self._report_statuses(arrays, max_length)
        return PreferenceRows(arrays, is_for_reward_model, partial(self._read_prompt_records, encoder))

    def _read_prompt_records(self, encoder: ChatTokens, table_rows: Collection[int]) -> list[PromptRecord]:
        """Return a record for each of `table_rows` that has a desirable response, which is its reference."""
        with open_text_table(self.path, self.read_options, keeps_types=True) as table:
            columns = resolve_preference_columns(table, self.column_options, self.ignored_names)

            def parse_desirable_conversation(row: Row) -> Conversation | None:
                preference = parse_preference(row, columns)
                if isinstance(preference.candidates[0], str):
                    raise InputError(f"task.generation_metrics needs prompts, but {self.path} has only plain texts.")
                return preference.candidates[0] if preference.is_desirable[0] else None

            template = ChatTemplate(encoder)
            max_length = self.get_max_length(encoder)
            return read_chat_records(
                table, columns.chat, table_rows, template, max_length, parse_desirable_conversation, columns.names
            )

    def _report_statuses(self, arrays: EncodedRows, max_length: int) -> None:
        too_long_prefix = (
            "longer than" if self._is_for_reward_model else "with no response or no difference in the first"
        )
        skip_reasons = {
            "empty": "with an empty or excluded response",
            "identical": "whose two responses are identical",
            "rewritten": "with several responses, which the chat template cannot render as one sequence",
            "too_long": f"{too_long_prefix} {max_length:,} tokens",
        }
        self.report_dropped_data(arrays, _STATUSES, skip_reasons, "sample", max_length)
        if text_count := int(arrays["is_plain_text"].values.sum()):
            log.info(
                f"{self.path}: no chat template applies to {format_count(text_count, 'pair')} of plain texts. "
                "The prompt of each is the common prefix."
            )

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        raise InputError(f"Predicting on {self.path} requires task.type=dpo, kto or reward_model.")

    def read_preferences(self, kept_columns: list[str]) -> tuple[list[Preference], dict[str, list[str]]]:
        """Return all rows, and the values of `kept_columns`. The table may also have only prompts or conversations."""
        preferences = []
        row_errors = []
        with self.open_table() as table:
            columns = resolve_preference_columns(
                table, self.column_options, self.ignored_names, requires_preferences=False
            )
            for row_number, row in enumerate(
                itertools.chain.from_iterable(iterate_row_chunks(table, columns.names)), 1
            ):
                try:
                    preferences.append(parse_preference(row, columns))
                except InputError as error:
                    row_errors.append(f"row {row_number}: {error}")
            raise_row_errors(table.name, row_errors)
            kept_values = {name: table.read_strings(name, range(table.row_count)).tolist() for name in kept_columns}
        return preferences, kept_values

    def read_prompts(self, kept_columns: list[str]) -> tuple[list[Conversation], dict[str, list[str]]]:
        """Return each row's prompt, and the values of `kept_columns`."""
        preferences, kept_values = self.read_preferences(kept_columns)
        prompts = [preference.prompt for preference in preferences if not isinstance(preference.prompt, str)]
        if len(prompts) < len(preferences):
            raise InputError(f"{self.path} has pairs of plain texts, with no prompt to respond to.")
        return prompts, kept_values


class _PreferenceEncoder:
    """Converts a preference to `_TOKEN_FIELDS`. A skipped one has only a status."""

    def __init__(self, encoder: ChatTokens, max_length: int, is_for_reward_model: bool) -> None:
        self._encoder = encoder
        self._max_length = max_length
        self._prompt_ending = find_prompt_ending(encoder)
        self._tokenizer = RewardTokenizer(encoder) if is_for_reward_model else CompletionTokenizer(encoder, max_length)

    def __call__(self, preference: Preference) -> EncodedRow:
        self._check_prompt_is_unrendered(preference.prompt)
        candidates = preference.candidates
        if not all(map(has_response, candidates)):
            return {"status": [_STATUSES.index("empty")]}
        full_examples = self._tokenizer.build_examples(candidates)
        if len(full_examples) > len(candidates):
            return {"status": [_STATUSES.index("rewritten")]}
        examples = [self._truncate_example(example) for example in full_examples]
        is_truncated = any(len(example.tokens) > self._max_length for example in full_examples)
        if not all(example.tokens for example in examples) or (len(examples) == 2 and examples[0] == examples[1]):
            return {"status": [_STATUSES.index("too_long" if is_truncated else "identical")]}
        validate_vocabulary(examples, self._encoder)
        return {
            "tokens": [token for example in examples for token in example.tokens],
            "is_trained": [flag for example in examples for flag in example.is_trained],
            "lengths": [len(example.tokens) for example in examples],
            LABEL_KEY: preference.is_desirable,
            "status": [_STATUSES.index("truncated" if is_truncated else "complete")],
            "is_plain_text": [isinstance(preference.prompt, str)],
        }

    def _check_prompt_is_unrendered(self, prompt: Candidate) -> None:
        if isinstance(prompt, str) or not (prompt.messages and self._prompt_ending):
            return
        if prompt.messages[-1]["content"].rstrip().endswith(self._prompt_ending):
            raise InputError(
                f"the prompt ends with {self._prompt_ending!r}, so the chat template has already been applied to it. "
                "Store it as a list of messages, or as the user's text alone."
            )

    def _truncate_example(self, example: Example) -> Example:
        """Return `example` up to its last trained token within the length limit, which may leave no token."""
        is_trained = example.is_trained[: self._max_length]
        length = len(is_trained) - is_trained[::-1].index(True) if any(is_trained) else 0
        return Example(example.tokens[:length], is_trained[:length])


def _hash_preference(preference: Preference) -> EncodedRow:
    """Return the hashes of the prompt and of the first candidate."""
    prompt, candidate = (
        [{"role": "user", "content": value}] if isinstance(value, str) else value.messages
        for value in (preference.prompt or preference.candidates[0], preference.candidates[0])
    )
    return hash_row(prompt, candidate)
