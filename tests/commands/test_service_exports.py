"""Exports of survey, shop, issue tracking and chat services."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import generate_customer_rows, read_table, write_rows, write_table
from PIL import Image

from trainer_cli.config.options import build_component
from trainer_cli.config.schema import Component
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.recipes.chat import ChatRecipe
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import Match
from trainer_cli.recipes.request import InitRequest

LABELS = np.random.default_rng(0).choice(["paid", "pending", "refunded"], 120)


@pytest.mark.parametrize("checkbox", ["Web", "18-24"])
def test_second_header_row_with_checkbox_raises_error_with_option_that_skips_it(checkbox):
    rows = [[index, checkbox * (index % 3 == 0), label] for index, label in enumerate(LABELS)]
    write_rows("t.csv", [["id", "Q1", "label"], ["", checkbox, "Response"], *rows])
    with pytest.raises(InputError, match="is a header row") as error:
        read_table("t.csv")
    options = yaml.safe_load(str(error.value).split("`")[1])
    assert len(read_table("t.csv", **options)[1]["input"]) == len(rows)


def test_column_that_is_empty_for_one_of_three_classes_is_excluded():
    values = np.random.default_rng(1).normal(size=len(LABELS)).astype(str)
    write_table(
        fee=np.where(LABELS == "pending", "", values), tip=np.where(np.arange(120) % 3, values, ""), label=LABELS
    )
    assert list(read_table("t.csv")[0].inputs) == ["tip"]


def test_columns_are_kept_if_most_are_empty_for_a_class():
    width, height, age = np.random.default_rng(1).random((3, 120)).round(2)
    is_measured = LABELS != "pending"
    write_table(width=np.where(is_measured, width, ""), height=np.where(is_measured, height, ""), age=age, label=LABELS)
    assert list(read_table("t.csv")[0].inputs) == ["width", "height", "age"]


def test_repeated_column_names_are_numbered():
    rows = [["ab"[index % 2], "xyz"[index % 3], label] for index, label in enumerate(LABELS)]
    write_rows("t.csv", [["tag", "tag", "label"], *rows])
    assert list(read_table("t.csv")[0].inputs) == ["tag_1", "tag_2"]
    write_rows("target.csv", [["tag", "label", "label"], *rows])
    with pytest.raises(InputError, match="label_"):
        read_table("target.csv")


@pytest.mark.parametrize("orient", ["columns", "index"])
def test_pandas_json_with_string_index_equals_csv(orient):
    header, *rows = generate_customer_rows()
    frame = pd.DataFrame(rows, [f"c{index}" for index in range(len(rows))], header)
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.json", orient=orient)
    torch.testing.assert_close(read_table("t.json")[1], read_table("t.csv")[1], rtol=0, atol=0)


def test_pandas_json_with_ambiguous_orientation_raises_error():
    pd.DataFrame({"a": [1.5, 2.5], "b": [3.5, 4.5]}, ["c", "d"]).to_json("t.json")
    with pytest.raises(InputError, match='orient="split"'):
        read_table("t.json")


@pytest.mark.parametrize("suffix", ["", ".png"])
@pytest.mark.parametrize("first_part_size", [4, 6])
def test_images_in_several_directories_are_found(cli, suffix, first_part_size):
    for index in range(8):
        directory = Path("photos", f"part_{int(index >= first_part_size)}")
        directory.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(directory / f"scan{index}.png")
    write_table(image=[f"scan{index}{suffix}" for index in range(8)], label=["a", "b"] * 4)
    cli("init", "t.csv")
    assert yaml.safe_load(Path("trainer.yaml").read_text())["data"]["train"]["columns"]["image"]["root"] == "photos"


def test_gemini_rows_may_have_other_columns():
    contents = [{"role": "user", "parts": [{"text": "Time?"}]}, {"role": "model", "parts": [{"text": "Nine."}]}]
    for name, value, expected_match in [("chat", contents, Match.LAYOUT), ("text", "A text", Match.NONE)]:
        Path(f"{name}.jsonl").write_text(json.dumps({"contents": value, "source": "web"}))
        assert ChatRecipe().match_data(InitRequest(Path(f"{name}.jsonl"), Path("trainer.yaml"))) == expected_match
    source = ChatSource(Path("chat.jsonl"))
    with source.open_table() as table:
        assert source.resolve_columns(table).columns == ["contents"]


def test_number_is_converted_for_tensor_option():
    config = Component.model_validate({"type": "torch.nn.BCEWithLogitsLoss", "pos_weight": 2})
    assert build_component("loss", config, "task.loss").pos_weight.item() == 2
