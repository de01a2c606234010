"""Files as common tools write them are read correctly, or rejected with the setting that resolves the error."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import build_test_runner, generate_customer_rows, read_table, write_rows, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from trainer_cli.data.sources.arrays import ArraySource
from trainer_cli.domains.language.chat.conversations import read_conversations
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.grpo.source import PromptSource
from trainer_cli.domains.language.pairs.source import PairSource
from trainer_cli.domains.tabular.encoders.sentinel_values import find_feature_codes
from trainer_cli.domains.vision.image_folder import compute_content_keys
from trainer_cli.domains.vision.segmentation.source import MaskSource, match_masks
from trainer_cli.errors import InputError

GENERATOR_SEED = 0
LABELS = np.random.default_rng(1).choice(["a", "b"], 100)


def read_data_config():
    return yaml.safe_load(Path("trainer.yaml").read_text())["data"]


def write_json_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


@pytest.mark.parametrize("code", [-99, -9, 999, -999.9])
def test_code_in_a_feature_is_missing_with_and_without_init(cli, code):
    ages = np.random.default_rng(GENERATOR_SEED).integers(18, 80, 100).astype(float)
    ages[::10] = np.nan
    write_table("clean.csv", age=ages, label=LABELS)
    write_table(age=np.nan_to_num(ages, nan=code), label=LABELS)
    assert f"marks {code} as missing" in cli("init", "t.csv").out
    markers = read_data_config()["train"]["missing_values"]
    expected = read_table("clean.csv")[1]["input"]
    assert torch.equal(read_table("t.csv", missing_values=markers)[1]["input"], expected)
    assert torch.equal(read_table("t.csv")[1]["input"], expected)


@settings(max_examples=25, derandomize=True)
@given(st.integers(-1200, 0), st.integers(20, 1200), st.integers(0, 100))
def test_values_inside_a_range_are_not_codes(minimum, maximum, seed):
    assert not find_feature_codes(np.random.default_rng(seed).integers(minimum, maximum, 5000).astype(float))


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
@pytest.mark.parametrize("step", [1, -1])
def test_pandas_json_equals_csv(orient, step):
    header, *rows = generate_customer_rows()
    frame = pd.DataFrame(rows, columns=header)[::step]
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.json", orient=orient)
    actual = read_table("t.json")[1]
    expected = read_table("t.csv")[1]
    assert torch.equal(actual["input"], expected["input"])
    assert torch.equal(actual["target"], expected["target"])


@pytest.mark.parametrize(
    ("image_parent", "mask_parent", "is_matched"),
    [("", "trimaps/", True), ("images/", "annotations/trimaps/", True), ("patient_1/", "patient_2/", False)],
)
def test_masks_match_below_wrapper_directories(image_parent, mask_parent, is_matched):
    Path("root").mkdir()
    mask_files = [Path(f"root/{mask_parent}{name}.png") for name in "ab"]
    matches = match_masks([f"{image_parent}{name}.jpg" for name in "ba"], Path("root"), mask_files)
    assert matches == (mask_files[::-1] if is_matched else [None, None])


def test_only_a_column_without_values_is_reported_as_empty(cli):
    write_table(x=np.arange(100) % 7, note=["a", "b"] * 50, blank=[""] * 100, label=LABELS)
    lines = cli("init", "t.csv", "columns.note=ignore").out.splitlines()
    reasons = {line.split()[0]: line.partition("excluded: ")[2] for line in lines if "excluded: " in line}
    assert reasons == {"note": "set to ignore", "blank": "empty"}


def test_nested_objects_are_excluded_with_their_reason(cli):
    rows = [{"x": index % 7, "user": {"age": index, "city": "a b"}, "label": LABELS[index]} for index in range(100)]
    assert "excluded: nested objects" in cli("init", write_json_lines("t.jsonl", rows)).out


def test_column_of_split_names_raises_error_until_ignored(cli):
    write_table(x=np.arange(100) % 7, Usage=["Training", "PublicTest"] * 50, label=LABELS)
    assert "`columns: {Usage: ignore}`" in cli("init", "t.csv", code=2).err
    cli("init", "t.csv", "columns.Usage=ignore")


def test_directory_of_split_files_raises_error(cli):
    Path("data").mkdir()
    for seed, name in enumerate(["train", "test"]):
        write_rows(f"data/{name}.csv", generate_customer_rows(seed=seed))
    assert "Run `init` on 'data/train.csv'" in cli("init", "data", code=2).err
    cli("init", "data/*.csv")


@pytest.mark.parametrize("pattern", ["{role}_{subset}", "{subset}_{role}", "{role}{subset}"])
def test_npz_with_subsets_is_split_by_name(cli, pattern):
    arrays = {}
    for subset, count in {"train": 30, "test": 9}.items():
        arrays[pattern.format(role="x", subset=subset)] = np.random.default_rng(count).normal(size=(count, 4))
        arrays[pattern.format(role="y", subset=subset)] = (np.arange(count) % 3).astype(np.uint8)[:, None]
    np.savez("keras.npz", **arrays)
    cli("init", "keras.npz")
    batch = build_test_runner("data.ops=[]").loaders["test"].get_first_batch()
    np.testing.assert_allclose(batch["input"], arrays[pattern.format(role="x", subset="test")], rtol=1e-6)
    with pytest.raises(InputError, match="`subset` to train or test"):
        ArraySource(Path("keras.npz")).get_array("input")


def test_npz_with_groups_is_split_by_group(cli):
    groups = np.arange(100) // 5
    np.savez("t.npz", X=np.random.default_rng(GENERATOR_SEED).normal(size=(100, 3)), y=groups % 2, groups=groups)
    cli("init", "t.npz")
    held_out_ids = build_test_runner().val_dataloader.get_first_batch()["id"].numpy()
    assert set(np.bincount(groups[held_out_ids])) <= {0, 5}


def test_array_with_another_pixel_scale_raises_error_until_allowed():
    pixels = np.random.default_rng(GENERATOR_SEED).integers(0, 256, (6, 8, 8), np.uint8)
    np.save("bytes.npy", pixels)
    np.save("unit.npy", pixels / 255)
    spec = ArraySource(Path("bytes.npy")).fit(np.arange(6), "raw")
    with pytest.raises(InputError, match="allow_shift: true"):
        next(ArraySource(Path("unit.npy")).load_unlabelled_rows(spec))
    assert len(next(ArraySource(Path("unit.npy"), allow_shift=True).load_unlabelled_rows(spec))) == 6


def read_chat_file(row):
    source = ChatSource(write_json_lines("chats.jsonl", [row]))
    with source.open_table() as table:
        return read_conversations(table, source.resolve_columns(table))


@pytest.mark.parametrize("schema_key", ["input_schema", "inputSchema", "parametersJsonSchema"])
def test_anthropic_conversation_equals_openai_conversation(schema_key):
    schema = {"type": "object", "properties": {"zone": {"type": "string"}}}
    response_blocks = [
        {"type": "thinking", "thinking": "Two calls.", "signature": "Eq4"},
        {"type": "text", "text": "Checking."},
        {"type": "tool_use", "id": "a", "name": "get_time", "input": {"zone": "UTC"}},
        {"type": "tool_use", "id": "b", "name": "get_time", "input": {}},
    ]
    user_blocks = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "9"}], "is_error": False},
        {"type": "tool_result", "tool_use_id": "b", "is_error": True},
        {"type": "text", "text": "Thanks."},
    ]
    anthropic_messages = [{"role": "assistant", "content": response_blocks}, {"role": "user", "content": user_blocks}]
    calls = [{"id": "a", "name": "get_time", "arguments": {"zone": "UTC"}}, {"id": "b", "name": "get_time"}]
    messages = [
        {"role": "assistant", "reasoning_content": "Two calls.", "content": "Checking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "9"},
        {"role": "tool", "tool_call_id": "b", "content": "", "is_error": True},
        {"role": "user", "content": "Thanks."},
    ]
    expected = read_chat_file({"messages": messages, "tools": [{"name": "get_time", "parameters": schema}]})
    tool = {"name": "get_time", schema_key: schema}
    assert read_chat_file({"messages": anthropic_messages, "tools": [tool]}) == expected
    with pytest.raises(InputError, match=f"both `parameters` and `{schema_key}`"):
        read_chat_file({"messages": messages, "tools": [tool | {"parameters": schema}]})
    with pytest.raises(InputError, match="only text"):
        read_chat_file({"messages": [{"role": "user", "content": [*user_blocks, {"type": "image", "source": {}}]}]})


def test_gemini_conversation_equals_openai_conversation():
    function = {"name": "get_time", "description": "The time"}
    gemini_row = {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Time"}, {"text": "?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "get_time", "args": {"zone": "UTC"}}}]},
            {"parts": [{"functionResponse": {"name": "get_time", "response": {"hour": 9}}}]},
            {"role": "model", "parts": [{"text": "Nine."}]},
        ],
        "tools": [{"functionDeclarations": [function]}],
    }
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "tool_calls": [{"name": "get_time", "arguments": {"zone": "UTC"}}]},
        {"role": "tool", "name": "get_time", "content": '{"hour": 9}'},
        {"role": "assistant", "content": "Nine."},
    ]
    assert read_chat_file(gemini_row) == read_chat_file({"messages": messages, "tools": [function]})
    with pytest.raises(InputError, match="only text"):
        read_chat_file({"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a.png"}}]}]})


def test_total_row_of_prompts_raises_error():
    rows = [["question", "answer"], *([f"What is the total of {index} and 1?", index + 1] for index in range(8))]
    assert PromptSource(Path(write_rows("clean.csv", rows))).population("tokens").count == 8
    with pytest.raises(InputError, match="totals of other rows"):
        PromptSource(Path(write_rows("t.csv", [*rows, ["Total", 36]]))).population("tokens")


@pytest.mark.parametrize(
    ("name", "values", "is_feedback"),
    [("review", ["thumbs_up", "thumbs_down"], True), ("is_correct", [1, 0], True), ("is_english", [1, 0], False)],
)
def test_unused_column_of_feedback_raises_error_until_ignored(name, values, is_feedback):
    path = Path(write_table(question=["one a", "two b"], answer=["three c", "four d"], **{name: values}))
    for build_source in (
        lambda **options: ChatSource(path, prompt="question", response="answer", **options),
        partial(PairSource, path),
    ):
        assert build_source(ignore=[name] if is_feedback else None).population("raw").count == 2
        if is_feedback:
            with pytest.raises(InputError, match=rf"ignore: \[{name}\]"):
                build_source().population("raw")


def test_converted_and_augmented_images_share_their_original_key():
    names = ["a/1.png", "a/1.jpg", "a/1_flip_rot90.png", "a/aug_1.png", "a/2.png", "a/3_flip.png", "b/1.png"]
    files = list(map(Path, names))
    for index, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes([index]))
    keys = compute_content_keys(files).tolist()
    assert [keys.index(key) for key in keys] == [0, 0, 0, 0, 4, 5, 6]


def test_second_mask_of_an_image_raises_error():
    for name in ("images/scan.png", "masks/scan_mask.png", "masks/scan_mask_1.png"):
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(name)
    with pytest.raises(InputError, match="second mask"):
        MaskSource(images=Path("images"), masks=Path("masks")).fingerprint()


def test_datetime_index_of_pandas_json_selects_the_time_split(cli):
    times = (1_700_000_000_000 + 86_400_000 * np.arange(100)).tolist()
    pd.DataFrame({"x": np.arange(100) % 7, "label": LABELS}, times).to_json("t.json")
    assert "data.split is {time: __index_level_0__}" in cli("init", "t.json").out


def test_other_indicators_of_a_one_hot_target_are_excluded(cli):
    grades = np.random.default_rng(GENERATOR_SEED).integers(3, size=100)
    indicators = {f"grade_{grade}": (grades == grade).astype(int) for grade in range(3)}
    write_table(grade_known=(LABELS == "a").astype(int), **indicators)
    cli("init", "t.csv", "--target=grade_0")
    column_types = read_data_config()["train"]["columns"]
    assert [name for name, column_type in column_types.items() if column_type == "ignore"] == ["grade_1", "grade_2"]


def test_row_for_each_label_of_a_text_raises_error(cli):
    texts = [f"the parcel number {index} came late and was damaged at one side" for index in range(50)]
    write_table(comment=texts * 2, label=["late"] * 50 + ["damaged", "lost"] * 25)
    assert "several labels of one sample" in cli("init", "t.csv", code=2).err
    cli("init", "t.csv", "--task=classification")


def test_identical_images_in_a_table_stay_in_one_split(cli):
    Path("images").mkdir()
    for index in range(64):
        Image.new("L", (8, 8), index // 2).save(f"images/{index}.png")
    write_table(image=[f"{index}.png" for index in range(64)], label=np.repeat(LABELS[:32], 2))
    cli("init", "t.csv")
    held_out_ids = build_test_runner().val_dataloader.get_first_batch()["id"].numpy()
    assert set(np.bincount(held_out_ids // 2)) == {0, 2}


@pytest.mark.parametrize("stride", [1, 3, 12])
def test_overlapping_windows_are_split_by_time(cli, stride):
    series = np.random.default_rng(GENERATOR_SEED).normal(size=600).cumsum()
    inputs = np.lib.stride_tricks.sliding_window_view(series[:-1], 12)[::stride]
    np.savez("t.npz", X=inputs, y=series[12::stride])
    cli("init", "t.npz")
    held_out_ids = build_test_runner().val_dataloader.get_first_batch()["id"]
    assert (held_out_ids.min() > 0.85 * len(inputs)) == (stride < 12)


@pytest.mark.parametrize(("recording_count", "expected_key_count"), [(5, 5), (2, 6)])
def test_frames_of_a_recording_share_a_key(recording_count, expected_key_count):
    files = [Path(f"clip{clip}_frame{frame}.png") for clip in range(recording_count) for frame in range(3)]
    for file in files:
        file.write_text(file.name)
    assert len(set(compute_content_keys(files))) == expected_key_count
