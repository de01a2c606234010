"""The recipe for prompts whose completions a reward scores."""

import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.data.pretrained import is_generative_model
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.chat.conversations import detect_chat_columns, read_conversations
from trainer_cli.domains.language.grpo.source import PromptSource
from trainer_cli.domains.language.recipes.chat import DEFAULT_CHAT_MODEL, build_templated_source
from trainer_cli.domains.language.rewards.text_rewards import find_final_number, is_valid_json
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import format_count

TASK_NAME = "grpo"
_TEMPLATE = Path(__file__).with_name("grpo.yaml")
_BATCH_SIZE = 4
_MAX_VALIDATION_PROMPTS = 64  # Each needs a group of completions.
_MIN_VALIDATION_INTERVAL = 50  # In steps.
_INSPECTED_ROW_COUNT = 1000
_MAX_EXACT_MATCH_WORD_COUNT = 4
_METADATA_COLUMNS = {"id", "unnamed_0"}
_VERIFIABLE_COLUMNS = {"answer", "ground_truth", "reference", "solution", "reward_model"}
_NUMERIC_ANSWER_PATTERN = re.compile(r"(.*####)?[\s$€£-]*\d[\d,./]*\s*", re.DOTALL)  # GSM8K puts it after "####".


class GrpoRecipe(Recipe):
    """Writes GRPO of a pretrained language model, with LoRA."""

    description = "prompts for reinforcement learning"
    option_names = ("target", "task", "pretrained", "model", "reward")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if not (request.is_table or request.suffixes == [".txt"]) or request.task not in (None, TASK_NAME):
            return Match.NONE
        if request.task or "reward" in request.options:
            return Match.EXPLICIT
        if request.targets or request.source_options or not request.is_table:
            return Match.NONE
        try:
            return Match.CONTENT if _has_prompts_without_responses(request) else Match.NONE
        except InputError:  # Another recipe reports the cause.
            return Match.NONE

    def build_config(self, request: InitRequest) -> str:
        model_name = request.model or DEFAULT_CHAT_MODEL
        source, options = build_templated_source("prompts", request, _get_source_options(request))
        with source.open_table(max_rows=1) as table:
            columns = source.resolve_columns(table)
            reference_column = source.resolve_reference_column(table)
        rows = source.load(source.fit(np.arange(source.population("tokens").count), "tokens"))
        prompt_count = len(rows)
        records = [
            rows.read_example(index) for index in range(0, prompt_count, math.ceil(prompt_count / _INSPECTED_ROW_COUNT))
        ]
        rewards = list(request.options.get("reward") or _select_rewards([record.reference for record in records]))
        reference_summary = f", with expected answers in '{reference_column}'" if reference_column else ""
        print(f"{format_count(prompt_count, 'prompt')} in the column '{columns.prompt}'{reference_summary}")
        if rewards:
            print(
                f"The reward is {' + '.join(rewards)}. The model learns from its own completions, not from the data's."
            )
        else:
            print("The file has no expected answers, so list at least one reward in task.rewards before you train.")
        if reference_column:
            options = {"reference": reference_column} | options
        options = {"max_length": source.max_length} | options
        epoch_count = compute_epoch_count(prompt_count, _BATCH_SIZE, step_count=300, minimum=1, maximum=5)
        values = {
            "imports": _format_imports(rewards),
            "path": format_inline_value(str(request.local_path)),
            "model": format_inline_value(model_name),
            "options": "".join(f"\n    {name}: {format_inline_value(value)}" for name, value in options.items()),
            "rewards": format_inline_value(rewards),
            "val_fraction": round(min(0.1, _MAX_VALIDATION_PROMPTS / prompt_count), 7),
            "epoch_count": epoch_count,
            "batch_size": _BATCH_SIZE,
            "val_every_steps": max(_MIN_VALIDATION_INTERVAL, prompt_count // _BATCH_SIZE // 1000 * 50),
            "warmup_steps": max(1, min(5, epoch_count * prompt_count // _BATCH_SIZE // 10)),
        }
        return render_template(_TEMPLATE, request, values)


def _has_prompts_without_responses(request: InitRequest) -> bool:
    """Return whether the table has prompts, no responses, and either no other column or expected answers."""
    source: PromptSource = build_source("prompts", {"path": str(request.local_path)}, {})[0]
    if not detect_chat_columns(request.read_column_names(source.read_options), requires_responses=False):
        return False
    with source.open_table(max_rows=_INSPECTED_ROW_COUNT) as table:
        columns = source.resolve_columns(table)
        other_names = set(map(normalize_name, table.column_names)) - set(map(normalize_name, columns.columns))
        if not (columns.is_message_list or normalize_name(columns.prompt) == "prompt") or columns.response:
            return False
        if not other_names <= _METADATA_COLUMNS:
            has_language_model = bool(request.model and is_generative_model(request.model))
            if not (has_language_model and other_names & _VERIFIABLE_COLUMNS) or "chosen" in other_names:
                return False
        conversations = read_conversations(table, columns)
    return not any(conversation.get_trained_turn_indices() for conversation in conversations)


def _get_source_options(request: InitRequest) -> dict[str, Any]:
    if len(request.targets) > 1:
        raise InputError(f"--target names the one column of expected answers; got {', '.join(request.targets)}.")
    return (
        {"reference": request.targets[0], **request.source_options} if request.targets else {**request.source_options}
    )


def _select_rewards(references: Sequence[Any]) -> list[str]:
    """Return the built-in rewards that suit `references`, or none if there are no references."""
    answers = [
        answer
        for reference in references
        for answer in (reference if isinstance(reference, list) else [reference])
        if answer not in (None, "")
    ]
    if not answers:
        return []
    texts = list(map(str, answers))
    if all(_NUMERIC_ANSWER_PATTERN.fullmatch(text) and find_final_number(text) is not None for text in texts):
        return ["final_number"]
    if all(
        isinstance(answer, dict) or (text.startswith(("{", "[")) and is_valid_json(text))
        for answer, text in zip(answers, texts, strict=True)
    ):
        return ["valid_json", "rouge_l"]
    is_short = statistics.median(len(text.split()) for text in texts) <= _MAX_EXACT_MATCH_WORD_COUNT
    # Without rouge_l, a model that never answers exactly would get no gradient.
    return ["exact_match", "rouge_l"] if is_short else ["rouge_l"]


def _format_imports(rewards: Sequence[str]) -> str:
    """Return the `imports` line for the rewards that are functions in files of the working directory."""
    paths = dict.fromkeys(f"{reward.rpartition('.')[0]}.py" for reward in rewards if "." in reward)
    existing_paths = [path for path in paths if Path(path).is_file()]
    return f"imports: {format_inline_value(existing_paths)}\n\n" if existing_paths else ""
