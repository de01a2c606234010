"""The limits on data files, configs and chat templates that can expand or nest."""

import gzip
import json
import resource
import subprocess
from pathlib import Path

import expanding_files
import pyarrow
import pytest
import tiny_language
from helpers import TRAINER_COMMAND, write_config
from hypothesis import given, strategies
from openpyxl.styles import Font
from pyarrow import parquet

from trainer_cli.data import limits
from trainer_cli.errors import InputError

MAX_DATA_BYTES = 3 * 2**30
MAX_CPU_SECONDS = 20
TABLE = {"type": "table", "target": "label"}
SERIES = {"type": "time_series", "target": "y", "time": "time", "horizon": 2}
MASKS = {"type": "masks", "size": 8}
CASES = [
    (expanding_files.write_stray_cell, TABLE, "row 1,048,576 and column BH"),
    (expanding_files.write_last_cell, TABLE, "limit of 10,000,000 cells"),
    (expanding_files.write_repeated_ods_row, TABLE, "limit of 10,000,000 cells"),
    (expanding_files.write_stray_xlsb_cell, TABLE, "row 1,048,576 and column CL"),
    (expanding_files.write_repeated_shared_string, TABLE, "limit of 256 MB"),
    (expanding_files.write_parquet_dictionary, TABLE, "limit of 256 MB"),
    (expanding_files.write_parquet_dictionary, TABLE | {"type": "shards"}, "limit of 256 MB"),
    (expanding_files.write_gzip_of_newlines, TABLE, "limit of 256 MB"),
    (expanding_files.write_gzip_of_newlines, TABLE | {"type": "shards"}, "limit of 256 MB"),
    (expanding_files.write_nested_json_lines, TABLE, "limit of 100 levels"),
    (expanding_files.write_nested_json_lines, TABLE | {"type": "shards"}, "limit of 100 levels"),
    (expanding_files.write_nested_json_lines, {"type": "chat", "tokenizer": "tiny"}, "limit of 100 levels"),
    (expanding_files.write_tar_with_nested_json, {"type": "shards"}, "limit of 100 levels"),
    (expanding_files.write_tar_with_oversized_npy, {"type": "shards"}, "declares the shape"),
    (expanding_files.write_npz_with_oversized_array, {"type": "arrays"}, "declares the shape"),
    (expanding_files.write_oversized_image, {"type": "image_folder", "size": 8}, "limit of 178956970 pixels"),
    (expanding_files.write_oversized_mask, MASKS, "limit for a mask is 67,108,864 pixels"),
    (expanding_files.write_mask_with_many_values, MASKS, "limit: 16,384"),
    (expanding_files.write_mask_with_many_classes, MASKS | {"values": "classes"}, "2 to 256 classes"),
    (expanding_files.write_expanding_workbook, TABLE, "more than 2 GB"),
    (expanding_files.write_expanding_npz, {"type": "arrays"}, "limit of 2,048 MB"),
    (expanding_files.write_wide_table, TABLE, "5,001 columns, and the limit is 5,000"),
    (expanding_files.write_long_line, TABLE, "a line of over 2 MB"),
    (expanding_files.write_long_vectors, TABLE, "5,001 numbers, and the limit is 5,000"),
    (expanding_files.write_many_labels, TABLE | {"label_separator": ","}, "1 to 10,000 labels"),
    (expanding_files.write_many_entity_labels, {"type": "tagged_text", "tokenizer": "tiny"}, "1 to 5,000"),
    (expanding_files.write_sparse_series, SERIES, "the limit is 1,000,000"),
    (expanding_files.write_series_with_large_value, SERIES, "limit of 1e+18"),
    (expanding_files.write_sparse_series, SERIES | {"horizon": 5001}, "5000"),
    (expanding_files.write_sparse_series, SERIES | {"context": 5001}, "5000"),
    (expanding_files.write_sparse_series, SERIES | {"season_lengths": [5001]}, "5000"),
]
ALIAS_LINES = [f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]" for level in range(30)]
REFERENCE_LINES = [f"  k{level + 1}: '${{.k{level}}}${{.k{level}}}'" for level in range(50)]
CONFIG_CASES = {
    "limit of 16 MB": lambda: "#" * (2**24 + 1),
    "500,000 values": lambda: "\n".join(["a0: &a0 [1, 1]", *ALIAS_LINES]),
    "40 levels": lambda: "a: " + "[" * 3000 + "]" * 3000,
    "10,000 references": lambda: "\n".join(["model:", "  type: mlp", "  k0: a", *REFERENCE_LINES]),
    "300 digits": lambda: f"train: {{seed: {'9' * 301}}}",
    "200 files": lambda: f"base: {['base.yaml'] * 200}",
}
TEMPLATE_CASES = {
    "3 CPU seconds": "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
    "16,000,000": "{% set n = namespace(s='ab') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "1,024,000,000": "{% set n = 15000000 %}{% for i in range(99999) %}{% set s = 'a' * n %}{% endfor %}",
}


def write_case(write_file, source):
    components = {
        "chat": {"task": "language_model", "model": "gpt"},
        "masks": {"task": "segmentation", "model": "unet"},
        "tagged_text": {"task": "token_classification", "model": {"type": "huggingface", "name": "tiny"}},
        "time_series": {"task": "forecasting", "model": "forecaster"},
    }
    default_task = "multi_label" if "label_separator" in source else "classification"
    if "tokenizer" in source:
        tiny_language.write_tokenizer()
    data = {"train": source | {"path": str(write_file())}}
    sections = components.get(source["type"], {"task": default_task, "model": "mlp"})
    write_config(train={"num_passes": 1}, data=data, **sections)


def limit_resources():
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))


def assert_rejected_within_resource_limits(expected_message):
    process = subprocess.run(
        [*TRAINER_COMMAND, "train"], capture_output=True, text=True, timeout=120, preexec_fn=limit_resources
    )
    assert process.returncode == 2, process.stderr
    assert expected_message in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("write_file", "source", "expected_message"), CASES)
def test_command_rejects_file_within_memory_and_time_limits(write_file, source, expected_message):
    write_case(write_file, source)
    assert_rejected_within_resource_limits(expected_message)


@pytest.mark.slow
@pytest.mark.parametrize("expected_message", CONFIG_CASES)
def test_command_rejects_config_within_memory_and_time_limits(expected_message):
    write_config("base.yaml", model="mlp")
    Path("trainer.yaml").write_text(CONFIG_CASES[expected_message]())
    assert_rejected_within_resource_limits(expected_message)


@pytest.mark.slow
@pytest.mark.parametrize("expected_message", TEMPLATE_CASES)
def test_command_rejects_template_within_memory_and_time_limits(expected_message):
    rows = [{"messages": tiny_language.build_messages("sky?", "blue")}]
    write_case(lambda: tiny_language.write_jsonl(rows), {"type": "chat", "tokenizer": "tiny"})
    tiny_language.write_tokenizer(TEMPLATE_CASES[expected_message])
    assert_rejected_within_resource_limits(expected_message)


@pytest.mark.parametrize(
    ("write_file", "source", "expected_message"),
    [case for case in CASES if case[0] is not expanding_files.write_gzip_of_newlines],
)
def test_error_states_the_exceeded_limit(cli, write_file, source, expected_message):
    write_case(write_file, source)
    assert expected_message in cli("train", code=2).err


@pytest.mark.parametrize("source_type", ["table", "shards"])
def test_gzip_file_is_rejected_above_the_expansion_limit(cli, monkeypatch, source_type):
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT_BYTES", 2**20)
    write_case(lambda: expanding_files.write_gzip_of_newlines(1), TABLE | {"type": source_type})
    assert "500 times its size" in cli("train", code=2).err


@pytest.mark.parametrize("check_file", [limits.check_gzip_file, limits.check_parquet_file])
def test_large_file_is_checked_for_expansion(monkeypatch, check_file):
    monkeypatch.setattr(limits, "MIN_EXPANSION_LIMIT_BYTES", 1)
    monkeypatch.setattr(limits, "MAX_EXPANSION_RATIO", 1)
    path = Path("large.gz")
    if check_file is limits.check_gzip_file:
        path.write_bytes(gzip.compress(bytes(2**24 + 1), 0) + gzip.compress(bytes(2**23), 1))
    else:
        table = pyarrow.table({"plain": [bytes(2**20)] * 17, "repeated": [bytes(2**19)] * 17})
        parquet.write_table(table, path, compression="none", use_dictionary=["repeated"])
    with pytest.raises(InputError, match="expands to more than"):
        check_file(path)


def test_formatted_empty_cells_do_not_count_toward_sheet_range():
    def format_last_cell(sheet):
        sheet.cell(1_048_576, 60).font = Font(bold=True)

    limits.check_workbook_file(expanding_files.write_workbook(format_last_cell))


@given(
    text=strategies.text('[]{}"\\a', max_size=12),
    depth=strategies.integers(limits.MAX_JSON_DEPTH - 1, limits.MAX_JSON_DEPTH + 2),
    block_bytes=strategies.integers(20, 60),
)
def test_json_depth_ignores_brackets_in_strings(text, depth, block_bytes):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    path = Path("data.jsonl")
    path.write_text(f"{json.dumps(value)}\n" * 2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(limits, "_BLOCK_BYTES", block_bytes)
        if depth <= limits.MAX_JSON_DEPTH:
            limits.check_json_file(path)
        else:
            with pytest.raises(InputError, match="deeper than"):
                limits.check_json_file(path)
