"""The recipe for plain text."""

import codecs
import re
from pathlib import Path

import numpy as np

from trainer_cli.config.yaml_io import format_inline_value
from trainer_cli.data.pretrained import is_generative_model, load_model_config
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.data.tables.layout import normalize_name
from trainer_cli.domains.language.chat.conversations import STANDARD_COLUMN_NAMES
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.text_records import DEFAULT_TEXT_COLUMN, is_record_corpus, read_text_chunks
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.base import Match, Recipe, compute_epoch_count, render_template
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import format_count

TASK_NAME = "language_model"
_TEMPLATE = Path(__file__).with_name("text.yaml")
_PRETRAINED_TEMPLATE = Path(__file__).with_name("continued_pretraining.yaml")
_DEFAULT_BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
_BATCH_SIZE = 16
_MAX_BLOCK_SIZE = 128
_PRETRAINED_BATCH_SIZE = 4
_MAX_PRETRAINED_BLOCK_SIZE = 1024
_MAX_VALIDATION_TOKENS = 2**18
_MIN_VALIDATION_INTERVAL = 200  # In steps.
_SNIFFED_BYTE_COUNT = 2**16
_SNIFFED_LINE_COUNT = 100
_SNIFFED_FILE_COUNT = 100
_PROSE_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".raw", ".tokens", ".log", ".html")
_CODE_SUFFIXES = (".py", ".c", ".h", ".cpp", ".hpp", ".cs", ".java", ".js", ".ts", ".go", ".rs", ".rb", ".sh", ".sql")
_TEXT_SUFFIXES = frozenset(_PROSE_SUFFIXES + _CODE_SUFFIXES)
_CORPUS_METADATA_COLUMNS = frozenset({"id", "url", "title", "timestamp", "date", "meta", "metadata"})
_MIN_RECORD_LINE_FRACTION = 0.9
_MIN_RECORD_LINE_COUNT = 3
# The line formats of data that is often stored in .txt files, but is not plain text.
_RECORD_LINE_PATTERNS = {
    "one tagged token on each line, as in CoNLL": re.compile(r"\S+([ \t]+\S+){0,8}[ \t]+(O|[BIESLU]-\S+)"),
    "one JSON object on each line": re.compile(r'\{\s*".*\}'),
    "fastText labels": re.compile(r"__label__.*"),
    "numeric columns": re.compile(r"[-+.\deE,;\s]+"),
    "tab-separated columns": re.compile(r"[^\t]+\t.*"),
}


class TextRecipe(Recipe):
    """Writes a small byte-level language model, or with `--model` the continued pretraining of that model."""

    description = "plain text"
    option_names = ("task", "pretrained", "model")
    accepts_source_options = True

    def match_data(self, request: InitRequest) -> Match:
        if not request.files or request.is_array_archive:
            return Match.NONE
        if "column" in request.source_options:
            return Match.EXPLICIT
        if request.is_table:
            return Match.LAYOUT if is_text_record_layout(request) else Match.NONE
        if request.task == "classification" and _has_class_directories(request):
            raise _build_class_directory_error(request)
        if request.task not in (None, TASK_NAME):
            return Match.NONE
        has_text_suffixes = all(suffix in _TEXT_SUFFIXES for suffix in request.suffixes)
        if not (has_text_suffixes or request.task):
            return Match.NONE
        heads = (_read_file_prefix(file) for file in request.files if file.stat().st_size)
        is_text_by_file = [_is_text(head) for head in heads]
        return Match.FORMAT if is_text_by_file and all(is_text_by_file) else Match.NONE

    def build_config(self, request: InitRequest) -> str:
        model_name = request.get_pretrained_model(_DEFAULT_BASE_MODEL)
        context_length = _read_context_length(model_name) if model_name else None
        options = dict(request.source_options)
        if request.is_table and not is_record_corpus(request.local_path):
            options.setdefault("column", DEFAULT_TEXT_COLUMN)
        if "column" not in options and not request.is_table:
            _validate_plain_text(request)
        defaults = {"path": str(request.local_path), "tokenizer": model_name or "bytes"}
        source, options = build_source("text", defaults, options)
        token_count = source.load(source.fit(np.arange(0), "tokens")).token_count
        print(
            f"{format_count(token_count, 'byte' if source.tokenizer == 'bytes' else 'token')} of text in "
            f"{format_count(source.count_documents(), 'document')}, for a language model. "
            "If it is a table, specify --target."
        )
        max_block_size = min(context_length, _MAX_PRETRAINED_BLOCK_SIZE) if context_length else _MAX_BLOCK_SIZE
        block_size = options.pop("block_size", min(max_block_size, max(2, token_count // 20)))
        values = {"path": format_inline_value(str(request.local_path)), "block_size": block_size}
        if model_name:
            values |= _compute_pretrained_settings(token_count, block_size) | {"model": format_inline_value(model_name)}
        else:
            values |= {
                "tokenizer": format_inline_value(options.pop("tokenizer", "bytes")),
                "batch_size": _BATCH_SIZE,
                "epoch_count": compute_epoch_count(
                    token_count, _BATCH_SIZE * block_size, step_count=1500, minimum=1, maximum=20
                ),
            }
        values["options"] = "".join(f"\n    {name}: {format_inline_value(value)}" for name, value in options.items())
        return render_template(_PRETRAINED_TEMPLATE if model_name else _TEMPLATE, request, values)


def _read_context_length(model_name: str) -> int:
    """Return the context length of a pretrained model. Raises `InputError` if it cannot train on plain text."""
    config = load_model_config(model_name)
    if config is None:  # Loading its tokenizer reports the cause.
        return _MAX_PRETRAINED_BLOCK_SIZE
    if config.is_encoder_decoder or not is_generative_model(model_name):
        raise InputError(
            f"--model {model_name} is not a causal language model, so it cannot be trained on plain text. "
            "To classify the texts, specify --target."
        )
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _MAX_PRETRAINED_BLOCK_SIZE


def _compute_pretrained_settings(token_count: int, block_size: int) -> dict[str, object]:
    tokens_per_step = _PRETRAINED_BATCH_SIZE * block_size
    epoch_count = compute_epoch_count(token_count, tokens_per_step, step_count=100, minimum=1, maximum=3)
    steps_per_epoch = token_count // tokens_per_step
    return {
        "batch_size": _PRETRAINED_BATCH_SIZE,
        "epoch_count": epoch_count,
        "val_fraction": f"{min(0.05, _MAX_VALIDATION_TOKENS / token_count):.7f}".rstrip("0"),
        "val_every_steps": max(_MIN_VALIDATION_INTERVAL, steps_per_epoch // 1000 * 100),
        "warmup_steps": max(1, min(100, epoch_count * steps_per_epoch // 20)),
    }


def is_text_record_layout(request: InitRequest) -> bool:
    """Return whether the data is a table of documents in a `text` column.

    Unless a flag requests a language model, it must be JSON Lines or Parquet, with no column that could be a target.
    """
    if (
        request.targets
        or request.task not in (None, TASK_NAME)
        or request.source_options.keys() & {"prompt", "response"}
    ):
        return False
    try:
        names = set(map(normalize_name, request.read_column_names(ChatSource(request.local_path).read_options)))
        if DEFAULT_TEXT_COLUMN not in names or names & {*STANDARD_COLUMN_NAMES, "chosen"}:
            return False
        if request.task or (request.model and is_generative_model(request.model)):
            return True
        return is_record_corpus(request.local_path) and names <= _CORPUS_METADATA_COLUMNS | {DEFAULT_TEXT_COLUMN}
    except InputError:  # The table recipe reports the cause.
        return False


def _read_file_prefix(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_SNIFFED_BYTE_COUNT).removeprefix(codecs.BOM_UTF8)


def _is_text(head: bytes) -> bool:
    """Return whether `head` is neither empty nor binary. UTF-16 text has NUL bytes, and is detected by its BOM."""
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or (bool(head) and b"\0" not in head)


def _validate_plain_text(request: InitRequest) -> None:
    """Raise `InputError` for a wrong encoding, or for structured data unless `--task` is `language_model`."""
    next(read_text_chunks(request.files[0], request.source_options.get("encoding", "utf-8-sig")), "")
    if request.task:
        return
    hint = f"To train a language model on its raw text, specify --task {TASK_NAME}."
    for file in request.files[:_SNIFFED_FILE_COUNT]:
        head_lines = _read_file_prefix(file).decode(errors="replace").splitlines()[:_SNIFFED_LINE_COUNT]
        lines = [line.strip() for line in head_lines if line.strip()]
        min_match_count = max(_MIN_RECORD_LINE_COUNT, _MIN_RECORD_LINE_FRACTION * len(lines))
        for description, pattern in _RECORD_LINE_PATTERNS.items():
            if sum(bool(pattern.fullmatch(line)) for line in lines) >= min_match_count:
                raise InputError(
                    f"{file} has {description}, so it is not plain text. If it is a table, specify --target. {hint}"
                )
    if _has_class_directories(request) and not (request.model and is_generative_model(request.model)):
        raise _build_class_directory_error(request)


def _has_class_directories(request: InitRequest) -> bool:
    """Return whether the data is text files in several directories, such as pos/ and neg/, that may name classes."""
    directory_names = {file.parent.name for file in request.files}
    return (
        set(request.suffixes) <= {"", ".txt"}
        and 1 < len(directory_names) < len(request.files)
        and not all(parse_split_name(name) for name in directory_names)
    )


def _build_class_directory_error(request: InitRequest) -> InputError:
    directory_names = format_truncated_list(sorted({file.parent.name for file in request.files}), 4)
    pattern = request.local_path
    if pattern.is_dir():  # The table must not contain the files of a test split.
        ancestors = {parent for file in request.files for parent in file.parents[1:] if pattern in parent.parents}
        training_directories = [path for path in ancestors if parse_split_name(path.name) == "train"]
        pattern = (training_directories[0] if len(training_directories) == 1 else pattern) / "*" / "**"
    quoted_pattern = str(pattern).replace("'", "''")
    query = f"SELECT content AS text, parse_path(filename)[-2] AS label FROM read_text('{quoted_pattern}')"
    return InputError(
        f"{request.path} has text files in the directories {directory_names}, which may be classes. To train a "
        f"language model that ignores the directories, specify --task {TASK_NAME}. To classify the texts, save them "
        "as a table with this Python code, and run `trainer init texts.parquet`:\n"
        f'  import duckdb; duckdb.sql(r"{query}").write_parquet("texts.parquet")'
    )
