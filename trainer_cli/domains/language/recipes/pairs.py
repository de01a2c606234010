"""The recipe for pairs of texts: an embedding model or a reranker."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.schema import GroupSplit, SplitChoice
from trainer_cli.config.yaml_io import dump_yaml, format_inline_value
from trainer_cli.data.splits import DuplicateSplitter, GroupSplitter, Population
from trainer_cli.domains.language.embedding.tokens import count_positions
from trainer_cli.domains.language.feedback_columns import is_relevance_name
from trainer_cli.domains.language.pairs import columns as names
from trainer_cli.domains.language.pairs.columns import PairColumns, detect_pair_columns, simplify_name
from trainer_cli.domains.language.pairs.rows import build_reranker_rows
from trainer_cli.domains.language.pairs.source import PairSource
from trainer_cli.domains.language.pairs.table import PairTable, read_column
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import escape_unprintable, format_count, set_terminal_log_level

EMBEDDING = "embedding"
RERANKING = "reranking"
DEFAULT_MODELS = {EMBEDDING: "sentence-transformers/all-MiniLM-L6-v2", RERANKING: "cross-encoder/ms-marco-MiniLM-L6-v2"}
_BATCH_SIZE = 32
_MAX_VALIDATION_SAMPLES = 2000
_MAX_TEXTS_PER_MICRO_BATCH = 96
_MAX_RERANKER_LENGTH = 512
_SNIFFED_ROW_COUNT = 100
_GROUP_COLUMN_NAMES = ("document", "doc", "article", "page", "url", "title", "source", "file")
_MIN_GROUP_COUNT = 20


class PairsRecipe(Recipe):
    """Writes fine-tuning of a pretrained embedding model or reranker."""

    description = "a table of text pairs"
    option_names = ("target", "task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if request.task in DEFAULT_MODELS:
            return Match.EXPLICIT if request.files else Match.NONE
        if request.task or not request.is_table:
            return Match.NONE
        if request.source_options.keys() & {"anchor", "positive", "negative", "score"}:
            return Match.EXPLICIT
        try:
            source = _build_source(request)
            column_names = request.read_column_names(source.read_options)
            columns = detect_pair_columns(column_names, source.columns, source.ignore)
            if not _is_conventional_layout(columns, column_names):
                return Match.NONE
            with source.open_table(_SNIFFED_ROW_COUNT) as table:
                texts = read_column(table, columns.positive or "")
        except InputError:  # The options or the file are not those of pairs. Other recipes report the cause.
            return Match.NONE
        has_sentences = sum(" " in text.strip() or not text.isascii() for text in texts) >= len(texts) / 2
        return Match.CONTENT if has_sentences else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        source = _build_source(request)
        with set_terminal_log_level():
            pairs = source.pairs
        task = request.task or (RERANKING if pairs.columns.score and pairs.columns.has_query else EMBEDDING)
        model_name = request.model or DEFAULT_MODELS[task]
        target_kind = "numbers" if task == RERANKING else "raw"
        options = _build_source_options(request, source)
        values: dict[str, Any] = {"micro_batch_size": "auto", "metric": "ndcg_at_10"}
        sample_count = len(pairs.texts)
        if task == RERANKING:
            position_count = count_positions(model_name, None) or _MAX_RERANKER_LENGTH
            values["max_length"] = options.pop("max_length", None) or min(position_count, _MAX_RERANKER_LENGTH)
            values |= {role: format_inline_value(options[role]) for role in ("anchor", "positive")}
            source.max_length = None
            sample_count = len(build_reranker_rows(pairs))
        elif pairs.scores is not None:
            values["metric"] = "spearman"
        elif _BATCH_SIZE * pairs.text_keys.shape[1] > _MAX_TEXTS_PER_MICRO_BATCH:
            values["micro_batch_size"] = max(1, _MAX_TEXTS_PER_MICRO_BATCH // pairs.text_keys.shape[1])
        source.tokenizer = source.tokenizer or model_name
        with set_terminal_log_level(logging.ERROR):
            source.fit(np.arange(len(pairs.texts)), target_kind)  # It validates the model and the labels.
        val_fraction = round(min(0.1, _MAX_VALIDATION_SAMPLES / sample_count), 7)
        split = _choose_split(source, source.population(target_kind), val_fraction, task)
        print(_format_summary(pairs, task, options.get("ignore", [])))
        epoch_count = compute_epoch_count(sample_count, _BATCH_SIZE, step_count=100, minimum=1, maximum=4)
        values |= {
            "path": format_inline_value(str(request.local_path)),
            "options": "".join(f"\n    {name}: {_format_option(value)}" for name, value in options.items()),
            "model": format_inline_value(model_name),
            "val_fraction": val_fraction,
            "split": f"{split.yaml_value}  # {escape_unprintable(split.reason)}",
            "batch_size": _BATCH_SIZE,
            "epoch_count": epoch_count,
            "warmup_steps": math.ceil(0.1 * epoch_count * sample_count / _BATCH_SIZE),
        }
        return render_template(Path(__file__).with_name(f"{task}.yaml"), request, values)


def _build_source(request: InitRequest) -> PairSource:
    if len(request.targets) > 1:
        raise InputError(f"A pair has one score, so specify one --target; got {', '.join(request.targets)}.")
    defaults = {"path": str(request.local_path), "score": next(iter(request.targets), None)}
    return build_source("pairs", defaults, request.source_options)[0]


def _is_conventional_layout(columns: PairColumns, column_names: list[str]) -> bool:
    """Return whether the names show that the table has pairs, and is not one of conversations or of classes."""
    if not (columns.anchor and columns.positive):
        return False
    anchor, positive = map(simplify_name, (columns.anchor, columns.positive))
    score = columns.score
    if score and not (simplify_name(score) in names.SCORE_NAMES or is_relevance_name(score)):
        return False
    if positive in names.POSITIVE_NAMES or (anchor, positive) in names.SYMMETRIC_NAMES:
        return True
    has_answers = not {"answer", "answers", "response"}.isdisjoint(map(simplify_name, column_names))
    return positive in names.PASSAGE_NAMES and not has_answers


def _build_source_options(request: InitRequest, source: PairSource) -> dict[str, Any]:
    """Return the user's options, with the column of each role and with all other columns as `ignore`."""
    columns = source.pairs.columns
    negatives = columns.negatives
    options = {
        "anchor": columns.anchor,
        "positive": columns.positive,
        "negative": negatives[0] if len(negatives) == 1 else negatives,
        "score": columns.score,
    }
    options |= build_source("pairs", {"path": str(source.path)}, request.source_options)[1]
    options["ignore"] = [*source.ignore, *source.pairs.unused_columns]
    return {name: value for name, value in options.items() if value}


def _format_option(value: Any) -> str:
    return dump_yaml(value, inline=True) if isinstance(value, dict | list) else format_inline_value(value)


def _choose_split(source: PairSource, population: Population, val_fraction: float, task: str) -> SplitChoice:
    """Return a split by a column that names each row's document if there is one, and otherwise by shared texts."""
    for name in source.pairs.unused_columns:
        if simplify_name(name).removesuffix("id") in _GROUP_COLUMN_NAMES:
            group_sizes = np.unique(GroupSplitter(0, name).get_group_keys(population), return_counts=True)[1]
            if _MIN_GROUP_COUNT <= len(group_sizes) < population.count and group_sizes.max() < population.count / 4:
                return SplitChoice(GroupSplit(group=name), f"rows of one '{name}' stay in one split")
    DuplicateSplitter(0).split(population, val_fraction)  # It raises `InputError` if all rows are connected.
    is_split_by_query = task == RERANKING or source.pairs.has_connecting_passages
    return SplitChoice("copies", f"rows that share a {'query' if is_split_by_query else 'text'} stay in one split")


def _format_summary(pairs: PairTable, task: str, ignored_names: list[str]) -> str:
    columns = pairs.columns
    summary = f"{format_count(len(pairs.texts), 'pair')} of '{columns.anchor}' and '{columns.positive}'"
    if columns.negatives:
        summary += f", with negatives in {', '.join(map(repr, columns.negatives))}"
    if columns.score:
        summary += f", with scores in '{columns.score}'"
    summary += f", for {'a reranker' if task == RERANKING else 'an embedding model'}."
    if ignored_names:
        summary += f" Unused columns: {', '.join(ignored_names)}."
    return escape_unprintable(summary)
