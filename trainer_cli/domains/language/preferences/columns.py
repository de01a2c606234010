"""Recognizing the columns of preference data."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.chat.conversations import ChatColumns, detect_chat_columns, resolve_chat_columns
from trainer_cli.domains.language.chat.messages import TRAINING_FLAG_KEYS
from trainer_cli.errors import InputError, format_truncated_list

_PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
_PROMPT_COLUMNS = (
    *("prompt", "instruction", "question", "conversations", "conversation", "messages", "input", "query", "context"),
)
_LABEL_COLUMNS = ("label", "kto_tag")
_NUMBERED_RESPONSE_PATTERN = re.compile(r"(output|response|completion|answer|conversation)_?[012ab]")


class ColumnOptions(NamedTuple):
    """The source's options that name columns."""

    prompt: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    completion: str | None = None
    label: str | None = None

    def check_consistency(self) -> None:
        """Raise `InputError` unless the options describe one layout."""
        if bool(self.chosen) != bool(self.rejected) or (self.chosen and self.chosen == self.rejected):
            raise InputError(f"chosen={self.chosen} and rejected={self.rejected} must name two different columns.")
        if self.chosen and (self.completion or self.label):
            raise InputError(f"chosen={self.chosen} cannot be combined with `completion` or `label`.")


@dataclass(frozen=True)
class PreferenceColumns:
    """The columns of a table with `pair`, or else with `label`, or with neither for prediction."""

    chat: ChatColumns  # With `pair`, its `response` is the chosen column.
    pair: tuple[str, str] | None = None
    label: str | None = None
    has_prompt: bool = True  # If False, `chat.prompt` must not be read as a prompt.
    unused: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """The columns to read."""
        return list(dict.fromkeys([*self.chat.columns, *(self.pair or ()), *filter(None, [self.label])]))


def find_pair_columns(column_names: Collection[str]) -> tuple[str, str] | None:
    """Return the standard names of the chosen and the rejected column, or None if there are none."""
    names = set(map(normalize_name, column_names))
    return next((pair for pair in _PAIR_COLUMNS if names.issuperset(pair)), None)


def find_label_column(column_names: Collection[str]) -> str | None:
    """Return the standard name of the column that labels a table's conversations, or None if there is none."""
    names = set(map(normalize_name, column_names))
    label = next((name for name in _LABEL_COLUMNS if name in names), None)
    return label if detect_chat_columns(list(column_names)) else None


def check_no_numbered_responses(table_name: str, column_names: Collection[str]) -> None:
    """Raise `InputError` for columns such as `output_1` and `output_2`, whose label has no standard meaning."""
    matches = {name: _NUMBERED_RESPONSE_PATTERN.fullmatch(normalize_name(name)) for name in column_names}
    stems = [match[1] for match in matches.values() if match]
    names = [name for name, match in matches.items() if match and stems.count(match[1]) > 1]
    if names:
        raise InputError(
            f"{table_name} has the responses `{names[0]}` and `{names[1]}`, and their names do not state which one is "
            "preferred. If another column selects it, rewrite each row with the preferred response in `chosen` and "
            f"the other in `rejected`. If `{names[0]}` is always preferred, set the options chosen={names[0]} "
            f"rejected={names[1]}."
        )


def resolve_preference_columns(
    table: RawTable, options: ColumnOptions, ignored_names: Collection[str], requires_preferences: bool = True
) -> PreferenceColumns:
    """Return the columns that `options` name, or else a standard layout. Raises `InputError` if there is neither.

    Without `requires_preferences`, a table of conversations or of prompts is accepted too.
    """
    ignored_keys = set(map(normalize_name, ignored_names))
    names = [name for name in map(normalize_name, table.column_names) if name not in ignored_keys]
    specified_names = [normalize_name(name) for name in options if name]
    if not set(specified_names) & set(names) and (find_pair_columns(names) or detect_chat_columns(names, False)):
        options = ColumnOptions()  # The options name columns of a different file, so use the standard names.
    is_labelled = options.label or options.completion
    has_named_pair = options.chosen and (requires_preferences or normalize_name(options.chosen) in names)
    if has_named_pair or (find_pair_columns(names) and not is_labelled):
        columns = _resolve_pair_columns(table, names, options, ignored_names)
    elif not requires_preferences:
        completion = options.completion if normalize_name(options.completion or "") in names else None
        columns = PreferenceColumns(
            _resolve_unlabelled_columns(table, names, options.prompt, completion, ignored_names)
        )
    elif label := options.label or next((name for name in _LABEL_COLUMNS if name in names), None):
        if not is_labelled and not find_label_column(names):
            check_no_numbered_responses(table.name, table.column_names)
        chat = resolve_chat_columns(table, options.prompt, options.completion, True, ignored_names)
        columns = PreferenceColumns(_keep_training_flags(chat, label), label=table.resolve_column_name(label))
    else:
        check_no_numbered_responses(table.name, table.column_names)
        raise InputError(
            f"{table.name} has the columns {format_truncated_list(table.column_names)}. Preferences need `chosen` and "
            "`rejected`, or `prompt`, `completion` and a boolean `label`. To use other columns, set the options of "
            "those names."
        )
    listed_names = {*map(normalize_name, columns.names), *ignored_keys}
    unused_names = tuple(name for name in table.column_names if normalize_name(name) not in listed_names)
    return replace(columns, unused=unused_names)


def _resolve_pair_columns(
    table: RawTable, names: list[str], options: ColumnOptions, ignored_names: Collection[str]
) -> PreferenceColumns:
    pair = (options.chosen, options.rejected) if options.chosen and options.rejected else find_pair_columns(names)
    assert pair
    chosen_column, rejected_column = map(table.resolve_column_name, pair)
    other_names = set(names) - set(map(normalize_name, pair))
    prompt = options.prompt or next((name for name in _PROMPT_COLUMNS if name in other_names), None)
    chat = resolve_chat_columns(table, prompt or rejected_column, chosen_column, True, ignored_names)
    return PreferenceColumns(
        _keep_training_flags(chat), (chosen_column, rejected_column), has_prompt=prompt is not None
    )


def _resolve_unlabelled_columns(
    table: RawTable, names: list[str], prompt: str | None, completion: str | None, ignored_names: Collection[str]
) -> ChatColumns:
    if not detect_chat_columns(names, requires_responses=False):
        prompt = prompt or next((name for name in _PROMPT_COLUMNS if name in names), None)
    completion = completion or next((name for name in ("completion", "response", "output") if name in names), None)
    has_responses = bool(completion) and not (detect_chat_columns(names) or ChatColumns("")).is_message_list
    chat = resolve_chat_columns(table, prompt, completion if has_responses else None, has_responses, ignored_names)
    return replace(chat, flags=())


def _keep_training_flags(chat: ChatColumns, label: str = "") -> ChatColumns:
    """Return `chat` without the labels among its flags, since an undesirable response is trained on too."""
    flags = (name for name in chat.flags if name in TRAINING_FLAG_KEYS and name != normalize_name(label))
    return replace(chat, flags=tuple(flags))
