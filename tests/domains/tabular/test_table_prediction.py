"""Predicting from files, data frames and Python values with a trained table model."""

import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import (
    generate_customer_rows,
    generate_uniform_columns,
    predict_columns,
    read_rows,
    run_training,
    write_rows,
    write_table,
    write_table_config,
)
from table_helpers import CUSTOMER_ROWS, format_dates, map_column

from trainer_cli import InputError, Model
from trainer_cli.inference.prediction.writers import write_columns

FEATURE_A, FEATURE_B = generate_uniform_columns(400)
CUSTOMER = dict(zip(CUSTOMER_ROWS[0], CUSTOMER_ROWS[1], strict=True))


@pytest.fixture
def customer_run(cli, shared_directory):
    """runs/t: one step of the config that `trainer init` writes for the customer table."""

    def train_run():
        cli("init", write_rows("t.csv", CUSTOMER_ROWS))
        cli("train", "train.max_steps=1")

    shared_directory("customers", train_run)
    return "--init-model-path=runs/t"


@pytest.mark.parametrize("model_type", ["tabular", "mlp"])
def test_prediction_matches_columns_by_name(cli, customer_run, model_type):
    if model_type == "mlp":
        cli("train", "--restart", "train.max_steps=1", "model.type=mlp")
    expected = cli("predict", customer_run, "--input=t.csv", "--probabilities").out
    write_rows("new.csv", [[index, *row[-2::-1]] for index, row in enumerate(CUSTOMER_ROWS)], ";")
    assert cli("predict", customer_run, "--input=new.csv", "--probabilities").out == expected
    assert Model.load("runs/t").preprocess([CUSTOMER, CUSTOMER | {"city": "Atlantis"}])[:, -1].tolist() == [3, 0]


def test_workbook_output_equals_json_output(cli, customer_run):
    expected = predict_columns(cli, "t.csv", customer_run, "--probabilities")
    cli("predict", customer_run, "--input=t.csv", "--probabilities", "--output=p.xlsx")
    assert pd.read_excel("p.xlsx", engine="calamine").to_dict("list") == expected


def test_workbook_output_converts_text_only_if_lossless():
    texts = {
        "code": ["007", "120"],
        "formula": ["=1+1", "#N/A"],
        "long": ["1234567890123456", "1"],
        "german": ["1.234", "5"],
    }
    write_columns([texts | {"rate": ["0.25", ""], "day": ["2024-03-01", "2024-03-02 10:30:00"]}], Path("p.xlsx"))
    sheet = openpyxl.load_workbook("p.xlsx", data_only=True).active
    days = [datetime.datetime(2024, 3, 1), datetime.datetime(2024, 3, 2, 10, 30)]
    columns = {name: values for name, *values in sheet.iter_cols(values_only=True)}
    assert columns == texts | {"rate": [0.25, None], "day": days}


@pytest.mark.parametrize("text", ["a\x1b", "a" * 40_000], ids=["control character", "long"])
def test_workbook_output_rejects_text_that_it_cannot_store(text):
    with pytest.raises(InputError, match="Row 2 of the column 'note'"):
        write_columns([{"note": ["a", text]}], Path("p.xlsx"))
    assert not Path("p.xlsx").exists()


def test_missing_column_raises_error_and_writes_no_output(cli, customer_run):
    write_rows("short.csv", [row[2:] for row in CUSTOMER_ROWS])
    error = cli("predict", customer_run, "--input=short.csv", "--output=p.csv", code=2).err
    assert "the model requires: 'age'" in error
    assert not list(Path().glob("*p.csv"))


def test_chunked_prediction_preserves_order_and_kept_columns(cli, customer_run, monkeypatch):
    monkeypatch.setattr("trainer_cli.domains.tabular.source._CELLS_PER_CHUNK", 1)
    write_rows("many.csv", generate_customer_rows(2500))
    cli("predict", customer_run, "--input=many.csv", "--output=p.csv", "--keep=customer_id")
    expected = [(str(index), f"c{index}") for index in range(2500)]
    assert [(row["id"], row["customer_id"]) for row in read_rows("p.csv")] == expected


def test_transfer_keeps_backbone_preprocessing(customer_run):
    backbone = Model.load("runs/t")
    model = Model.transfer(backbone, torch.nn.Linear(2, 3))
    rows = [row for row in generate_customer_rows(labels="xyz", seed=1) if row[3] != "Köln"]
    model.train(1, write_rows("other.csv", rows))
    assert model.preprocess([CUSTOMER]).equal(backbone.preprocess([CUSTOMER]))
    assert model.predict_raw([CUSTOMER])[0] in "xyz"


class TestDecimalCommasAndPostcodes:
    @pytest.fixture(autouse=True)
    def model(self, cli, shared_directory):
        def train_run():
            rows = [[f"{1000 + index},50", f"0{index % 3}100", "ab"[index % 2]] for index in range(12)]
            cli("init", write_rows("t.csv", [["w", "zip", "label"], *rows], ";"))
            cli("train", "train.max_steps=1", "data.ops=[normalize]")

        shared_directory("decimal commas", train_run)
        return Model.load("runs/t")

    def test_strings_are_parsed_in_training_format(self, model):
        items = [{"w": "1.250", "zip": "01100"}, {"w": 1250, "zip": 1100}, {"w": 1250.0, "zip": "1100"}]
        assert len({tuple(model.preprocess([item])[0].tolist()) for item in items}) == 1

    def test_float_is_not_reparsed_and_new_code_is_unknown(self, model, capsys):
        (feature,) = model._data.spec.features
        standardized_value, code = model.preprocess([{"w": 1.125, "zip": "9"}])[0].tolist()
        assert standardized_value * feature.std + feature.mean == pytest.approx(1.125, abs=0.01)
        assert code == 0
        assert "1 of 1 rows have a category that was not seen in training" in capsys.readouterr().err

    def test_mixup_on_category_codes_raises_error(self, cli):
        assert "codes of the table" in cli("check", "data.ops=[mixup]", code=2).err

    def test_output_matching_input_glob_raises_error(self, cli):
        assert (
            "is the input" in cli("predict", "--init-model-path=runs/t", "--input=*.csv", "--output=t.csv", code=2).err
        )


def test_prediction_does_not_overwrite_training_file_and_warns_about_changed_columns(cli):
    cli("init", write_rows("t.csv", [["An export", *[""] * 5], *format_dates("%m/%d/%Y")]))
    cli("train", "train.max_steps=1")
    write_rows("new.csv", map_column("age", lambda _: "", format_dates("%d/%m/%Y")))
    assert "the model's data.train" in cli("predict", "--input=new.csv", "--output=t.csv", code=2).err
    warnings = cli("predict", "--input=new.csv").err
    assert "'age' is empty" in warnings
    assert "'joined' is parsed as day_first" in warnings
    assert cli("predict", "--split=train", "--keep=city").out == cli("predict", "--input=t.csv", "--keep=city").out


@pytest.mark.parametrize("utc_offset", ["+05:00", "+00:00"])
def test_timezone_aware_frame_matches_its_text(utc_offset):
    days = np.datetime64("2020-01-01") + np.random.default_rng(0).permutation(400)
    hours = np.arange(400) % 24
    timestamps = [f"{day} {hour:02}:00:00{utc_offset}" for day, hour in zip(days, hours, strict=True)]
    write_table(when=timestamps, y=hours + FEATURE_A)
    write_table_config("regression", split="random")
    run_training("train.num_passes=1")
    model = Model.load("run")
    text_frame = pd.read_csv("t.csv")[:5]
    frame = text_frame.assign(when=pd.to_datetime(text_frame.when))
    inputs = []
    if utc_offset == "+00:00":  # A model that was trained on UTC converts other time zones.
        frame = frame.assign(when=frame.when.dt.tz_convert("Asia/Tokyo"))
        inputs.append(pl.from_pandas(frame))
    expected = model.preprocess(text_frame)
    for items in (*inputs, frame, pa.Table.from_pandas(frame), frame.to_dict("records")):
        torch.testing.assert_close(model.preprocess(items), expected)


def test_python_float_never_has_thousands_separator(cli):
    rows = [
        [str(round(4000 * value, 1)).replace(".", ","), label]
        for value, label in zip(FEATURE_A, FEATURE_B > 0, strict=True)
    ]
    write_rows("t.csv", [["a", "y"], *rows], ";")
    write_table_config()
    run_training("train.num_passes=1")
    model = Model.load("run")
    expected = model.preprocess([{"a": "5,125"}, {"a": "5,5"}])[0]
    for value in (5.125, np.float32(5.125), Decimal("5.125")):
        for other_value in (5, "5", None):
            torch.testing.assert_close(model.preprocess([{"a": value}, {"a": other_value}])[0], expected)
    torch.testing.assert_close(model.preprocess(pd.DataFrame({"a": [5.125, 5]}, dtype=object))[0], expected)
    assert "is ambiguous" in cli("predict", "--input", write_table("new.csv", a=[5.125], y=[True]), code=2).err


def convert_pandas_value(value):
    if pd.isna(value):
        return None
    return value.date() if isinstance(value, pd.Timestamp) else value


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def test_frame_produces_same_results_as_file(cli, shared_directory, frame_type):
    def train_run():
        rows = generate_customer_rows(100)
        rows[5][1:5] = [""] * 4
        write_rows("t.csv", rows)
        write_table_config(target="label")
        run_training("train.num_passes=2")

    shared_directory("customers with missing cells", train_run)
    pandas_frame = pd.read_csv("t.csv", parse_dates=["joined"])
    columns = {name: list(map(convert_pandas_value, pandas_frame[name].tolist())) for name in pandas_frame}
    frame = pandas_frame if frame_type is pd.DataFrame else frame_type(columns)
    model = Model.load("run")
    expected = model.evaluate("t.csv")
    confidences = [row["confidence"] for row in model.predict_raw(frame, details=True)]
    assert confidences == predict_columns(cli, "t.csv", "--init-model-path=run")["confidence"]
    labels = columns.pop("label")
    assert model.evaluate(frame) == expected
    assert model.evaluate((frame_type(columns), labels)) == expected
    assert model.train(5, frame, val=frame)["val/loss"] < expected["loss"]


def test_table_model_rejects_raw_arrays_and_accepts_preprocessed_batches():
    write_table(a=100 * FEATURE_A[:100], b=FEATURE_B[:100], y=(FEATURE_A[:100] > 0).astype(int))
    write_table_config()
    run_training("train.num_passes=1")
    model = Model.load("run")
    frame = pd.read_csv("t.csv")
    with pytest.raises(InputError, match="without column names"):
        model.evaluate((frame[["a", "b"]].values, frame.y.values))
    batches = [(model.preprocess(frame), frame.y.values)]
    assert model.evaluate(batches) == pytest.approx(model.evaluate(frame.to_dict("records")))
