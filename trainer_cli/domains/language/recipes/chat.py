"""The recipe for conversations."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.data.pretrained import is_generative_model
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.chat.conversations import (
    detect_chat_columns,
    detect_gemini_columns,
    resolve_chat_columns,
)
from trainer_cli.domains.language.chat.gemini import CONTENTS_COLUMN
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.model_tokenizer import ModelTokenizer
from trainer_cli.domains.language.preferences.columns import find_pair_columns
from trainer_cli.domains.language.recipes.text import TASK_NAME, is_text_record_layout
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.storage.transfers import download_if_remote
from trainer_cli.utils.log import format_count

DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEMPLATE = Path(__file__).with_name("chat.yaml")
_BATCH_SIZE = 8
_MAX_EPOCH_COUNT = 5
_MAX_VALIDATION_SAMPLES = 500
_MIN_VALIDATION_INTERVAL = 200  # In steps.
_METADATA_COLUMNS = ("id", "unnamed_0", "system")


class ChatRecipe(Recipe):
    """Writes supervised fine-tuning of a pretrained language model, with LoRA."""

    description = "a table of conversations"
    option_names = ("target", "task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if not request.is_table or request.task not in (None, TASK_NAME):
            return Match.NONE
        if request.source_options.keys() & {"prompt", "response"}:
            return Match.LAYOUT
        is_requested = bool(request.task or (request.model and is_generative_model(request.model)))
        if request.targets:
            return Match.LAYOUT if is_requested else Match.NONE
        try:
            column_names = request.read_column_names(_build_untokenized_source(request).read_options)
        except InputError:  # The options or the file are not those of a conversation. Other recipes report the cause.
            return Match.LAYOUT if is_requested and not is_text_record_layout(request) else Match.NONE
        if detect_chat_columns(column_names) or _has_gemini_contents(request, column_names):
            return Match.LAYOUT
        return Match.LAYOUT if is_requested and not is_text_record_layout(request) else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        model_name = request.model or DEFAULT_CHAT_MODEL
        _, options = build_templated_source("chat", request, request.source_options)
        source, options = build_templated_source("chat", request, options | _infer_column_options(request))
        conversation_count = source.population("tokens").count
        rows = source.load(source.fit(np.arange(conversation_count), "tokens"))
        print(
            f"{format_count(conversation_count, 'conversation')}, with {format_count(rows.token_count, 'token')}, "
            f"of which {rows.trained_token_count:,} are in the responses and will be trained on"
        )
        if not is_generative_model(model_name) and "tokenizer" not in options:
            print(f"{model_name} was not published as a text generation model, so response quality may be low.")
        options = {"max_length": source.max_length} | options
        return render_fine_tuning_config(_TEMPLATE, request, options, conversation_count, _MAX_EPOCH_COUNT, {})


def build_templated_source(
    source_type: str, request: InitRequest, source_options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the result of `build_source`, with the tokenizer and the template that the config's run will use."""
    stage = request.previous_stage
    defaults = {"path": str(request.local_path), **(stage.get_source_defaults(source_options) if stage else {})}
    source, options = build_source(source_type, defaults, source_options)
    if isinstance(source.template, Path):
        source.template = download_if_remote(source.template)
    model_options = stage.model if stage else {"name": request.model or DEFAULT_CHAT_MODEL}
    source.bind_tokenizer(ModelTokenizer.from_model_options(model_options))
    return source, options


def render_fine_tuning_config(
    template_path: Path,
    request: InitRequest,
    source_options: Mapping[str, Any],
    sample_count: int,
    max_epoch_count: int,
    extra_values: Mapping[str, Any],
) -> str:
    """Return a template with the model, the source's options, and a run length and validation for `sample_count`."""
    epoch_count = compute_epoch_count(sample_count, _BATCH_SIZE, step_count=300, minimum=1, maximum=max_epoch_count)
    val_fraction = min(0.05 if sample_count > 200 else 0.1, _MAX_VALIDATION_SAMPLES / sample_count)
    values = {
        "path": format_inline_value(str(request.local_path)),
        "model": format_inline_value(request.model or DEFAULT_CHAT_MODEL),
        "options": "".join(f"\n    {name}: {format_inline_value(value)}" for name, value in source_options.items()),
        "val_fraction": round(val_fraction, 7),
        "epoch_count": epoch_count,
        "batch_size": _BATCH_SIZE,
        "val_every_steps": max(_MIN_VALIDATION_INTERVAL, sample_count // _BATCH_SIZE // 1000 * 100),
        "warmup_steps": max(1, min(20, epoch_count * sample_count // _BATCH_SIZE // 10)),
    }
    return render_template(template_path, request, {**values, **extra_values})


def _build_untokenized_source(request: InitRequest) -> ChatSource:
    return build_source("chat", {"path": str(request.local_path)}, request.source_options)[0]


def _has_gemini_contents(request: InitRequest, column_names: list[str]) -> bool:
    if CONTENTS_COLUMN not in map(normalize_name, column_names):
        return False
    with _build_untokenized_source(request).open_table() as table:
        return detect_gemini_columns(table, {CONTENTS_COLUMN}) is not None


def _check_no_preference_columns(request: InitRequest, column_names: list[str]) -> None:
    if pair := find_pair_columns(column_names):
        names = set(map(normalize_name, column_names))
        prompt = next((name for name in ("prompt", "question", "instruction", "input") if name in names), "COLUMN")
        raise InputError(
            f"{request.path} has the columns `{pair[0]}` and `{pair[1]}`, so it is preference data. To train on the "
            f"preferences, specify neither --target nor --task {TASK_NAME}. To train on only the preferred responses: "
            f"trainer init {request.path} prompt={prompt} response={pair[0]}"
        )


def _infer_column_options(request: InitRequest) -> dict[str, str]:
    """Return the `prompt` and `response` options, or an empty dict if the source detects those columns itself."""
    if len(request.targets) > 1:
        raise InputError(
            f"A language model generates one response, so specify one --target; got {', '.join(request.targets)}."
        )
    prompt = request.source_options.get("prompt")
    response = request.source_options.get("response") or next(iter(request.targets), None)
    with _build_untokenized_source(request).open_table() as table:
        available_names = set(map(normalize_name, table.column_names))
        detected_columns = detect_chat_columns(table.column_names) or detect_gemini_columns(table, available_names)
        if (
            detected_columns
            and not prompt
            and normalize_name(response or "") in ("", detected_columns.response, detected_columns.prompt)
        ):
            return {}
        if not (prompt and response):
            _check_no_preference_columns(request, table.column_names)
        specified_names = [table.resolve_column_name(name) for name in (prompt, response) if name]
        other_names = [
            name
            for name in table.column_names
            if name not in specified_names and normalize_name(name) not in _METADATA_COLUMNS
        ]
        if {"question", "answer"} <= set(map(normalize_name, table.column_names)):
            prompt = prompt or "question"
            response = response or "answer"
        elif len(specified_names) == len(other_names) == 1:
            prompt = prompt or other_names[0]
            response = response or other_names[0]
        elif not (prompt and response):
            raise InputError(
                f"{request.local_path} has the columns {format_truncated_list(table.column_names)}. Specify the two "
                f"that form a conversation: trainer init {request.local_path} prompt=COLUMN response=COLUMN"
            )
        columns = resolve_chat_columns(table, prompt, response)
    print(f"The prompt is the column '{columns.prompt}', and the response is '{columns.response}'.")
    return {"prompt": columns.prompt, "response": columns.response or ""}
