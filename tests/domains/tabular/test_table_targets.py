"""A table's target columns and sample weights."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    build_test_runner,
    generate_customer_rows,
    generate_uniform_columns,
    load_test_config,
    read_rows,
    read_table,
    run_training,
    write_config,
    write_fraud_table,
    write_rows,
    write_table,
    write_table_config,
)
from table_helpers import SMALL_MODEL

from trainer_cli import InputError, Model
from trainer_cli.domains.tabular.label_lists import split_labels

FEATURE_A, FEATURE_B = generate_uniform_columns(400)


def test_single_class_raises_error(cli):
    Path("t.csv").write_text("x,y\n" + "1,a\n2,a\n" * 4)
    assert "at least two" in cli("init", "t.csv", code=2).err
    write_table_config()
    assert "at least two" in cli("train", code=2).err


def test_unlabelled_rows_are_skipped_without_renumbering(capsys):
    _, batch = read_table(write_rows("t.csv", [["x", "label"], [1, "a"], [2, ""], [3, "b"]]))
    assert batch["id"].tolist() == [0, 2]
    assert "Skipped 1 row" in capsys.readouterr().err


def test_validation_file_without_a_class_keeps_class_indices():
    write_rows("train.csv", generate_customer_rows(labels="abc"))
    write_rows("val.csv", generate_customer_rows(4, labels="cb", seed=1))
    sources = {split: {"type": "table", "path": f"{split}.csv", "target": "label"} for split in ("train", "val")}
    write_config(data=sources)
    assert next(iter(build_test_runner().val_dataloader))["target"].tolist() == [2, 1, 2, 1]


@pytest.mark.parametrize("labels", [("yes", "no"), ("007", "7", "070"), (1, 5, 9), ("=1+1", "<b>x</b>", "-1", "@a")])
def test_predicted_labels_match_original_values(cli, labels):
    rows = generate_customer_rows(120, labels)
    cli("init", write_rows("t.csv", rows), "--target", "LABEL")
    cli("train", "--num-passes=1", "data.repeat=60", *SMALL_MODEL)
    arguments = ["--init-model-path=runs/t", "--input=t.csv"]
    cli("predict", *arguments, "--output=p.jsonl")
    cli("predict", *arguments, "--output=p.csv")
    predictions = [json.loads(line)["prediction"] for line in Path("p.jsonl").read_text().splitlines()]
    accuracy = np.mean([prediction == row[-1] for prediction, row in zip(predictions, rows[1:], strict=True)])
    assert accuracy > 0.9
    assert accuracy == cli("eval", *arguments, "--json").json["accuracy"]
    escaped_predictions = [f"'{label}" if str(label)[0] in "=@" else str(label) for label in predictions]
    assert [row["prediction"] for row in read_rows("p.csv")] == escaped_predictions


@pytest.mark.parametrize("labels", [(0, 1), (1.0, 3.0), (True, False), ("007", "8"), (0.5, 2.0)])
def test_predictions_compare_equal_to_frame_labels(labels):
    (values,) = generate_uniform_columns(100, 1)
    frame = pd.DataFrame({"a": values, "y": [labels[int(value > 0)] for value in values]})
    path = "t.parquet" if labels[0] is True else "t.csv"
    write_frame = frame.to_parquet if labels[0] is True else frame.to_csv
    write_frame(path, index=False)
    write_table_config(path=path, repeat=12)
    run_training("train.num_passes=1")
    predictions = Model.load("run").predict_raw(frame)
    assert (predictions == frame.y).mean() > 0.9
    assert type(predictions[0]) is (int if labels == (1.0, 3.0) else type(labels[0]))


def test_regression_metrics_are_in_target_units(cli):
    rows = generate_customer_rows(300)
    cli("init", write_rows("t.csv", rows), "--target", "spend")
    cli("train", "--num-passes=3", *SMALL_MODEL)
    arguments = ["--init-model-path=runs/t", "--input=t.csv"]
    metrics = cli("eval", *arguments, "--json").json
    cli("predict", *arguments, "--output=p.npy")
    errors = np.load("p.npy") - [row[2] for row in rows[1:]]
    assert metrics["mae"] < 200
    assert metrics["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert metrics["loss"] == pytest.approx(metrics["rmse"] ** 2)
    assert metrics["loss"] == pytest.approx(np.square(errors).mean(), rel=1e-4)


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_multiple_targets_are_matched_by_name(cli, task):
    if task == "regression":
        write_table(a=FEATURE_A, b=FEATURE_B, p=100 * FEATURE_A, q=FEATURE_B)
    else:
        write_table(a=FEATURE_A, b=FEATURE_B, p=1 * (FEATURE_A > 0), q=1 * (FEATURE_B > 0.5))
    write_table_config(task, target=["p", "q"])
    run_training()
    loss = cli("eval", "--json", "data.test={type: table, path: t.csv, target: [p, q]}").json["loss"]
    assert cli("eval", "--json", "data.test={type: table, path: t.csv, target: [Q, p]}").json["loss"] == loss
    frame = pd.read_csv("t.csv")
    assert Model.load("run").evaluate((frame[["a", "b"]], frame[["q", "p"]]))["loss"] == pytest.approx(loss)
    overrides = ["data.train.target=[q, p]", "optimizer.lr=0", "train.num_passes=1"]
    assert run_training(*overrides, save_dir="tuned", init_model_path="run").metrics["val/loss"] < 2 * loss


def test_rows_of_weight_zero_have_no_effect():
    weights = np.arange(400) % 4
    targets = FEATURE_A + FEATURE_B / 9
    write_table(a=FEATURE_A, w=weights, y=np.where(weights, targets, -9876))
    write_table("clean.csv", a=FEATURE_A[weights > 0], w=weights[weights > 0], y=targets[weights > 0])
    write_table_config("regression", source={"weight": "w"}, repeat=6)
    runner = run_training("train.num_passes=2")
    reference = run_training("train.num_passes=2", "data.train.path=clean.csv", save_dir="reference")
    assert runner.metrics["val/r2"] == reference.metrics["val/r2"] > 0.9
    assert runner.postprocessing == reference.postprocessing


def test_missing_weight_column_error_names_override():
    with pytest.raises(InputError, match=r"no column 'w'.*`weight`.*weight=null"):
        read_table(write_table(a=[1, 2], label=["p", "q"]), weight="w")


def test_log_transform_is_fixed_by_model_and_adapts_to_zero_targets(cli):
    write_table(a=FEATURE_A, y=np.exp(2 * FEATURE_A))
    write_table_config({"type": "regression", "target_transform": "log"})
    run_training()
    assert "task.target_transform" in cli("predict", "--input=t.csv", "task.target_transform=null", code=2).err
    write_table("zeros.csv", a=FEATURE_A, y=np.exp(2 * FEATURE_A).round())
    assert run_training("data.train.path=zeros.csv", save_dir="tuned", init_model_path="run").metrics["val/r2"] > 0.8
    validation = ["data.val_fraction=null", "data.val={type: table, path: zeros.csv, target: y}"]
    run_training(*validation, "train.allow=[training_overlap]", save_dir="separate")
    error = cli("predict", "--init-model-path=separate", "--input=t.csv", "--interval=0.98", code=2).err
    assert "support intervals" in error


def test_bracketed_labels_are_split():
    assert split_labels("[bug];[ui]", ";") == ["bug", "ui"]
    assert split_labels("['bug', 'ui']", ";") == ["bug", "ui"]


def test_percentage_target_without_percent_sign_must_be_a_fraction(cli):
    write_table(a=FEATURE_A, y=[f"{40 + 9 * value:.1f}%" for value in FEATURE_A])
    write_table_config("regression")
    run_training("train.num_passes=1")
    cli("eval", "--input", write_table("fractions.csv", a=FEATURE_A, y=0.4 + 0.09 * FEATURE_A))
    write_table("unitless.csv", a=FEATURE_A, y=40 + 9 * FEATURE_A)
    assert "had % in training" in cli("eval", "--input=unitless.csv", code=2).err


def test_threshold_override_replaces_configured_threshold(cli):
    write_fraud_table()
    loss = {"type": "binary_cross_entropy", "weight": "balanced"}
    write_table_config({"type": "classification", "threshold": "f1", "loss": loss})
    runner = run_training("train.num_passes=4")
    assert runner.task.criterion.pos_weight.item() < 0.2  # The second class is the majority class.
    assert cli("eval", "--json", "task.threshold={recall: 0.9}").json["recall"] >= 0.9
    config = load_test_config("task.threshold={recall: 0.9}", "task.threshold.precision=0.5")
    assert config.to_dict()["task"]["threshold"] == {"precision": 0.5}
