"""Exports of statistics, analytics and annotation tools give the same result as clean files."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import build_test_runner, read_table, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from trainer_cli.data.sources.arrays import ArraySource
from trainer_cli.data.tables.cell_parsing import parse_date
from trainer_cli.domains.language.chat import gemini
from trainer_cli.domains.language.chat.messages import parse_list
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.tabular.encoders.sentinel_values import find_feature_codes
from trainer_cli.errors import InputError

LABELS = np.random.default_rng(1).choice(["a", "b"], 100)
AMOUNTS = np.random.default_rng(2).normal(size=100).round(3)
DAYS = pd.date_range("2024-01-01", periods=100)


def read_data_config():
    return yaml.safe_load(Path("trainer.yaml").read_text())["data"]


@pytest.mark.parametrize(("seed", "prefix"), [(0, ""), (1, "R"), (2, "")])
def test_repeated_measurements_are_split_by_entity(cli, seed, prefix):
    generator = np.random.default_rng(seed)
    visit_count = generator.integers(3, 7)
    rats, visits = np.divmod(generator.permutation(16 * visit_count)[4:], visit_count)
    write_table(rat=[f"{prefix}{rat}" for rat in rats], visit=visits, weight=AMOUNTS[: len(rats)], label=rats // 6)
    cli("init", "t.csv")
    assert read_data_config()["split"] == {"group": "rat"}


def test_feature_that_determines_target_is_not_an_entity(cli):
    generator = np.random.default_rng(0)
    ages = np.sort(generator.integers(10, 30, 100))
    write_table(age=ages, rooms=generator.integers(5, size=100), weight=AMOUNTS, label=ages >= 18)
    cli("init", "t.csv")
    assert read_data_config()["split"] == "stratified"


@pytest.mark.parametrize(
    ("date_format", "iso_format"),
    [("%Y年%-m月%-d日", "%Y-%m-%d"), ("%Y년 %m월 %d일 13:05", "%Y-%m-%d 13:05"), ("%Y年%-m月", "%Y-%m-01")],
)
def test_east_asian_dates_equal_iso_dates(date_format, iso_format):
    cells = [day.strftime(date_format) for day in DAYS]
    iso_cells = [day.strftime(iso_format) for day in DAYS]
    assert list(map(parse_date, cells)) == list(map(parse_date, iso_cells))
    expected = read_table(write_table("clean.csv", at=iso_cells, label=LABELS))[1]["input"]
    assert torch.equal(read_table(write_table(at=cells, label=LABELS))[1]["input"], expected)


def test_covariate_with_multipliers_is_listed_as_ignored(cli):
    write_table(date=DAYS.strftime("%Y-%m-%d"), price=AMOUNTS, volume=[f"{index}.5M" for index in range(100)])
    cli("init", "t.csv", "--target=price", "--horizon=3")
    assert read_data_config()["train"]["columns"] == {"volume": "ignore"}


def test_wider_row_of_totals_raises_error_with_its_option(cli):
    rows = "".join(f"{amount},{label}\n" for amount, label in zip(AMOUNTS, LABELS, strict=True))
    Path("t.csv").write_text(f"amount,label\n12,,Grand total\n{rows}")
    assert "`skip_lines: ['12,,Grand total']`" in cli("init", "t.csv", code=2).err
    cli("init", "t.csv", "skip_lines=['12,,Grand total']")


@settings(max_examples=25, derandomize=True)
@given(st.lists(st.text("ab '\"\\{}\n"), min_size=1, max_size=4), st.booleans())
def test_printed_array_is_parsed_as_its_items(texts, has_messages):
    items = [{"role": "user", "content": text} for text in texts] if has_messages else texts
    assert parse_list(str(np.array(items, dtype=object))) == items
    assert parse_list(repr(items)) == items


def test_label_table_inside_training_directory_is_found(cli):
    for split in ("train", "valid"):
        Path("set", split).mkdir(parents=True)
        for index in range(20):
            Image.new("L", (8, 8), index + 20 * (split == "valid")).save(f"set/{split}/{index}.png")
        write_table(f"set/{split}/metadata.csv", file=[f"{index}.png" for index in range(20)], label=LABELS[:20])
    assert "Not used: set/valid/metadata.csv" in cli("init", "set").out
    assert read_data_config()["train"]["path"] == "set/train/metadata.csv"
    cli("train", "--num-passes=1")
    assert "set/valid/0.png" in cli("eval", "--input=set/valid/metadata.csv").err


def test_voc_directory_uses_class_masks(cli):
    for name in ("JPEGImages", "SegmentationClass", "SegmentationObject"):
        Path("set", name).mkdir(parents=True)
    for index in range(6):
        pixels = np.random.default_rng(index).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"set/JPEGImages/{index}.jpg")
        for name in ("SegmentationClass", "SegmentationObject"):
            Image.fromarray(np.tri(32, k=index, dtype=np.uint8)).save(f"set/{name}/{index}.png")
    assert "6 files in set/SegmentationObject" in cli("init", "set").out


def test_positional_arrays_are_read_if_their_shapes_show_their_roles():
    inputs = AMOUNTS.reshape(25, 4)
    targets = np.arange(25) % 2
    for arrays in ((inputs, targets), (targets, inputs)):
        np.savez("t.npz", *arrays)
        source = ArraySource(Path("t.npz"))
        np.testing.assert_equal([source.get_array("input"), source.get_array("target")], [inputs, targets])
    np.savez("t.npz", inputs, inputs)
    with pytest.raises(InputError, match="no array named `input`"):
        ArraySource(Path("t.npz")).get_array("input")


@pytest.mark.parametrize("suffix", ["", "_train"])
def test_groups_of_training_subset_select_the_split(cli, suffix):
    groups = np.arange(50) // 5
    arrays = {f"X{suffix}": AMOUNTS.reshape(50, 2), f"y{suffix}": groups % 2, f"subject{suffix}": groups}
    np.savez("t.npz", X_test=np.zeros((3, 2)), **arrays)
    cli("init", "t.npz")
    held_out_ids = build_test_runner().val_dataloader.get_first_batch()["id"].numpy()
    assert set(np.bincount(groups[held_out_ids])) <= {0, 5}


def test_fine_tuning_on_another_pixel_scale_raises_error(cli):
    for name, seed, divisor in (("bytes", 0, 1), ("unit", 1, 255)):
        pixels = np.random.default_rng(seed).integers(256, size=(20, 64))
        np.savez(f"{name}.npz", X=pixels / divisor, y=np.arange(20) % 2)
    cli("init", "bytes.npz")
    cli("train", "--num-passes=1")
    arguments = (
        "train",
        "--num-passes=1",
        "--init-model-path=runs/bytes",
        "--save-dir=new",
        "data.train.path=unit.npz",
    )
    assert "allow_shift: true" in cli(*arguments, code=2).err
    cli(*arguments, "data.train.allow_shift=true")


def test_price_that_ends_in_nine_is_not_a_code():
    assert find_feature_codes(np.resize([0.0, 9, 19, 29, 49, 99, -99], 100)) == [-99]


def test_directory_of_split_files_and_another_table_raises_error(cli):
    Path("data").mkdir()
    for index, name in enumerate(["train", "test", "extra"]):
        write_table(f"data/{name}.csv", amount=AMOUNTS + index, label=LABELS)
    assert "test.csv would be trained on" in cli("init", "data", code=2).err


def test_feedback_depends_on_meaning_of_column_name():
    texts = {"prompt": ["one a", "two b"], "completion": ["three c", "four d"]}
    assert ChatSource(Path(write_table(**texts, is_duplicate=[False, True]))).population("raw").count == 2
    with pytest.raises(InputError, match="`thumbs_down` is 'true'"):
        ChatSource(Path(write_table(**texts, thumbs_down=[False, True]))).population("raw")


def test_gemini_thought_is_reasoning():
    message = {"role": "model", "parts": [{"text": "Add.", "thought": True}, {"text": "Two.", "thought": False}]}
    expected = {"role": "model", "reasoning_content": "Add.", "content": [{"text": "Two."}]}
    assert list(gemini.expand_parts(message)) == [expected]


def test_unknown_key_of_gemini_system_instruction_raises_error():
    with pytest.raises(InputError, match="unknown key `name`"):
        gemini.unwrap_system_instruction(json.dumps({"parts": [{"text": "Be brief."}], "name": "a"}))


@pytest.mark.parametrize("orient", ["columns", "index", "table", "milliseconds"])
def test_time_index_of_pandas_json_is_a_date(orient):
    times = pd.date_range("1965-01-01", periods=100, freq="MS")
    frame = pd.DataFrame({"amount": AMOUNTS, "label": LABELS}, times)
    frame.to_csv("t.csv", index_label="at")
    if orient == "milliseconds":
        frame.set_axis(times.as_unit("ms").astype("int64")).to_json("t.json")
    else:
        frame.rename_axis("at").to_json("t.json", orient=orient, date_format="iso")
    assert torch.equal(read_table("t.json")[1]["input"], read_table("t.csv")[1]["input"])
