"""The recipe for token classification."""

import glob
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer_cli.config.yaml_io import dump_yaml, format_inline_value
from trainer_cli.data.pretrained import load_model_config
from trainer_cli.data.sources.paths import find_files, get_root_directory
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.domains.language.entities.annotation_tools import parse_spacy_example
from trainer_cli.domains.language.entities.columns import ARRAY_COLUMN
from trainer_cli.domains.language.entities.conll import is_conll_file
from trainer_cli.domains.language.entities.documents import OUTSIDE_TAG, TAG_PATTERN
from trainer_cli.domains.language.entities.head import find_layer_names
from trainer_cli.domains.language.entities.rows import HAS_ENTITIES_FIELD
from trainer_cli.domains.language.entities.source import TaggedTextSource, select_data_files
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.entities.task import TASK_NAME
from trainer_cli.domains.language.entities.tokens import get_window_tokens
from trainer_cli.domains.language.list_cells import parse_list_cell, parse_sequence_cell
from trainer_cli.domains.language.pairs.table import read_column
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, format_val_fraction, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import escape_unprintable, format_count
from trainer_cli.utils.sequences import find_common_prefix

DEFAULT_MODEL = "distilbert/distilroberta-base"
_EXPLICIT_OPTIONS = {"tokens", "tags", "spans", "token_column", "tag_column", "tag_names", "scheme"}
_SNIFFED_FILE_COUNT = 20
_SNIFFED_ROW_COUNT = 100
_MAX_VALIDATION_DOCUMENTS = 3000
_LENGTH_MULTIPLE = 64
_MIN_TOKENS_PER_BATCH = 256
_MAX_TOKENS_PER_BATCH = 512
_MIN_STEPS_PER_EPOCH = 250  # Batches grow beyond the minimum only if an epoch keeps this many.
_MAX_UNDERSAMPLING_FACTOR = 3
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 32
_BASE_WIDTH = 768
_BASE_LEARNING_RATE = 7e-5  # For a model of `_BASE_WIDTH`, and `_MAX_TOKENS_PER_BATCH`.
_MAX_LEARNING_RATE = 2e-4
_HEAD_LEARNING_RATE_FACTOR = 20  # With the encoder's learning rate, a short run underfits rare labels.


class _Schedule(NamedTuple):
    undersampling_factor: int  # A window without entities is trained on once in this many epochs.
    tokens_per_batch: float
    batch_size: int
    epoch_count: int
    step_count: float


class EntityRecipe(Recipe):
    """Writes fine-tuning of a pretrained encoder, with the files that are named after splits as those splits."""

    description = "texts with entities: CoNLL files, tagged tokens or character spans"
    option_names = ("target", "task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if request.task not in (None, TASK_NAME) or not request.files or request.is_array_archive:
            return Match.NONE
        if request.task or request.source_options.keys() & _EXPLICIT_OPTIONS:
            return Match.EXPLICIT
        try:
            source = _build_source(request, request.local_path)[0]
            files = select_data_files(request.files[:_SNIFFED_FILE_COUNT])
            file = next((file for file in files if _parse_split(file.name) == "train"), files[0])
            if source.is_table_file(file):
                return Match.CONTENT if _has_entity_columns(source, file, request) else Match.NONE
        except InputError:  # The options or the file are those of other data. Other recipes report the cause.
            return Match.NONE
        return Match.CONTENT if is_conll_file(file, source.read_options.encoding) else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        model_name = request.model or DEFAULT_MODEL
        paths = _find_split_paths(request)
        source, options = _build_source(request, paths.pop("train"))
        options = _resolve_columns(source, request) | options
        source.tokenizer = source.tokenizer or model_name
        spec = source.fit(np.arange(len(source.documents)), "raw")
        encoder = get_window_tokens(spec)
        assert encoder
        rows = source.load(spec)
        lengths = [len(tokens.token_ids) for tokens in rows.tokenized_documents]
        print(_format_summary(source, TagSet.from_spec(spec)))
        # The model predicts best on windows that are no longer than the texts that it has trained on.
        longest_window = max(*lengths, source.overlap or 0) + encoder.max_length - encoder.capacity + 1
        max_length = min(encoder.max_length, _LENGTH_MULTIPLE * math.ceil(longest_window / _LENGTH_MULTIPLE))
        schedule = _select_schedule(rows.has_entities, sum(lengths) / len(rows))
        max_length = options.pop("max_length", None) or max_length
        evaluation_lines = [] if "val" in paths else [_format_val_fraction_option(len(lengths))]
        for split, path in paths.items():
            _build_source(request, path, options)[0].load(spec)  # It validates the file.
            entry = {"type": "tagged_text", "path": str(path), **options}
            evaluation_lines.append(f"{split}: {dump_yaml(entry, inline=True)}")
        learning_rate = _compute_learning_rate(model_name, schedule.tokens_per_batch)
        embedding_name, head_name = find_layer_names(model_name)
        values = {
            "path": format_inline_value(str(source.path)),
            "options": "".join(f"\n    {name}: {format_inline_value(value)}" for name, value in options.items()),
            "max_length": max_length,
            "evaluation": "\n  ".join(evaluation_lines),
            "batch_size": schedule.batch_size,
            "sampler": _format_sampler(schedule.undersampling_factor),
            "outside_weight": 1 if schedule.undersampling_factor > 1 else 0.5,  # Undersampling favours recall too.
            "model": format_inline_value(model_name),
            "epoch_count": schedule.epoch_count,
            "learning_rate": _format_learning_rate(learning_rate),
            "head_learning_rate": _format_learning_rate(_HEAD_LEARNING_RATE_FACTOR * learning_rate),
            "embedding_pattern": format_inline_value(f"{embedding_name}.*"),
            "head_pattern": format_inline_value(f"{head_name}.*"),
            "warmup_steps": math.ceil(0.1 * schedule.step_count),
        }
        return render_template(Path(__file__).with_name(f"{TASK_NAME}.yaml"), request, values)


def _build_source(
    request: InitRequest, path: Path, options: dict[str, Any] | None = None
) -> tuple[TaggedTextSource, dict[str, Any]]:
    return build_source("tagged_text", {"path": str(path)}, options or request.source_options)


def _parse_split(name: str) -> str | None:
    return parse_split_name(name.replace("testa", "dev").replace("testb", "test"))  # The names of CoNLL-2003.


def _has_entity_columns(source: TaggedTextSource, file: Path, request: InitRequest) -> bool:
    """Return whether the table has columns with the conventional names, and with spans or a tag for each token."""
    if len(request.files) == 1:  # This raises `InputError` for most tables, from names that other recipes have read.
        source.select_columns(request.read_column_names(source.read_options), str(file), is_labelled=True)
    with source.open_table(file, _SNIFFED_ROW_COUNT) as table:
        columns = source.select_columns(table.column_names, table.name, is_labelled=True)
        annotation_values = read_column(table, str(columns.spans or columns.tags))
        token_values = read_column(table, columns.tokens) if columns.tokens else []
    if columns.spans == ARRAY_COLUMN:
        return any(map(parse_spacy_example, annotation_values))
    if columns.spans:
        return _has_spans(annotation_values) and set(request.targets) <= {columns.spans}
    has_tag_per_row = all(map(TAG_PATTERN.fullmatch, annotation_values))
    if columns.sentence:
        return has_tag_per_row
    if has_tag_per_row and OUTSIDE_TAG in annotation_values and any("-" in tag for tag in annotation_values):
        return set(request.targets) <= {columns.tags}  # The source then asks for the option `sentence`.
    lengths = [
        (len(parse_sequence_cell(tokens)), len(parse_sequence_cell(tags)))
        for tokens, tags in zip(token_values, annotation_values, strict=True)
    ]
    is_aligned = sum(token_count == tag_count > 1 for token_count, tag_count in lengths) >= len(lengths) / 2
    return is_aligned and set(request.targets) <= {columns.tags}


def _has_spans(raw_values: list[str]) -> bool:
    return any(isinstance(span, list | tuple | dict) for value in raw_values for span in parse_list_cell(value) or ())


def _resolve_columns(source: TaggedTextSource, request: InitRequest) -> dict[str, Any]:
    """Set the columns of `source` to `--target` and to the detected ones, and return them as its options."""
    file = source.list_files()[0]
    if len(request.targets) > source.is_table_file(file):
        raise InputError(
            f"--target names one column of a table; got {', '.join(request.targets)} for {file}. "
            "For a CoNLL file, specify tag_column=NUMBER."
        )
    if not source.is_table_file(file):
        return {}
    with source.open_table(file, _SNIFFED_ROW_COUNT) as table:
        for target in request.targets:
            role = "spans" if _has_spans(read_column(table, target)) else "tags"
            source.columns = replace(source.columns, **{role: target})
        source.columns = source.select_columns(table.column_names, table.name, is_labelled=True)
    return source.columns.to_options()


def _find_split_paths(request: InitRequest) -> dict[str, Path]:
    """Return the file or glob of `train`, and of `val` and `test` if some files are named after those."""
    root = get_root_directory(request.local_path)
    files_by_split: dict[str | None, list[Path]] = {}
    for file in select_data_files(request.files):
        files_by_split.setdefault(_parse_split(str(file.relative_to(root))), []).append(file)
    if len(files_by_split) == 1 or not files_by_split.keys() & {"val", "test"}:
        return {"train": request.local_path}
    paths = {split: _build_glob(files) for split, files in files_by_split.items()}
    if "train" not in paths or not paths.keys() <= {"train", "val", "test"} or not all(paths.values()):
        names = format_truncated_list(file.relative_to(root) for file in select_data_files(request.files))
        raise InputError(
            f"The files of {request.path} cannot be assigned to train, val and test by their names: {names}. "
            "Specify the file to train on, and set data.val and data.test in the config."
        )
    return {split: path for split in ("train", "val", "test") if (path := paths.get(split))}


def _build_glob(files: list[Path]) -> Path | None:
    """Return a path that matches exactly `files`, or None if their common prefix also matches others."""
    if len(files) == 1:
        return files[0]
    pattern = Path(f"{glob.escape(find_common_prefix(list(map(str, files))))}*")
    return pattern if set(find_files(pattern)) == set(files) else None


def _format_val_fraction_option(document_count: int) -> str:
    return format_val_fraction(np.format_float_positional(min(0.1, _MAX_VALIDATION_DOCUMENTS / document_count), 7))


def _select_schedule(has_entities: np.ndarray, mean_window_length: float) -> _Schedule:
    """Return a schedule whose epochs have about one window without entities for two with them, or fewer."""
    positive_count = int(has_entities.sum())
    negative_count = len(has_entities) - positive_count
    factor = min(max(round(2 * negative_count / max(positive_count, 1)), 1), _MAX_UNDERSAMPLING_FACTOR)
    epoch_length = positive_count + math.ceil(negative_count / factor)
    tokens_per_batch = epoch_length * mean_window_length / _MIN_STEPS_PER_EPOCH
    tokens_per_batch = min(max(tokens_per_batch, _MIN_TOKENS_PER_BATCH), _MAX_TOKENS_PER_BATCH)
    batch_size = 2 ** round(math.log2(tokens_per_batch / mean_window_length))
    batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    epoch_count = compute_epoch_count(epoch_length, batch_size, step_count=400, minimum=max(2, factor), maximum=20)
    return _Schedule(factor, tokens_per_batch, batch_size, epoch_count, epoch_count * epoch_length / batch_size)


def _format_sampler(factor: int) -> str:
    if factor == 1:
        return ""
    return (
        f"\n  sampler: {{type: undersample, key: {HAS_ENTITIES_FIELD}, class_index: 0, factor: {factor}}}"
        f"  # a text without entities is in 1 of {factor} epochs"
    )


def _compute_learning_rate(model_name: str, tokens_per_batch: float) -> float:
    """Return a learning rate that decreases with `hidden_size`, since wider models diverge at higher values."""
    width = getattr(load_model_config(model_name), "hidden_size", None) or _BASE_WIDTH
    learning_rate = min(_BASE_LEARNING_RATE * (_BASE_WIDTH / width) ** 2, _MAX_LEARNING_RATE)
    return learning_rate * math.sqrt(tokens_per_batch / _MAX_TOKENS_PER_BATCH)


def _format_learning_rate(learning_rate: float) -> str:
    return np.format_float_positional(learning_rate, 1, fractional=False)


def _format_summary(source: TaggedTextSource, tag_set: TagSet) -> str:
    label_counts = source.count_labels()
    counts = format_truncated_list((f"{label} ({count:,})" for label, count in label_counts.most_common()), 20)
    summary = f"{format_count(len(source.documents), 'text')}, with these entities: {counts}."
    if extra_labels := [label for label in tag_set.labels if label not in label_counts]:
        summary += f" The model's published head also has {format_truncated_list(extra_labels)}."
    return escape_unprintable(summary)
