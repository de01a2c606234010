"""Fine-tuning a table model on new rows."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    concatenate_batches,
    generate_uniform_columns,
    predict_columns,
    run_training,
    write_table,
    write_table_config,
)

from trainer_cli.data.batch import MEMBER_KEY

FEATURE_A, FEATURE_B = generate_uniform_columns(400)


def test_fine_tuning_keeps_classes_and_positive_class():
    write_table(a=FEATURE_A, y=np.where(FEATURE_A > 0.6, "churn", "stay"))
    write_table_config({"type": "classification", "threshold": 0.2})
    run_training("train.num_passes=1")
    for name, labels in {"inverted": np.where(FEATURE_A > -0.6, "CHURN", "STAY"), "one_class": ["stay"] * 400}.items():
        write_table(f"{name}.csv", a=FEATURE_B, y=labels)
        runner = run_training(f"data.train.path={name}.csv", "train.num_passes=1", save_dir=name, init_model_path="run")
        assert runner.task.spec.classes == ["churn", "stay"]
        assert runner.task.build_evaluator().binary_classes.positive == 0


@pytest.mark.parametrize("model", ["mlp", "tabular", "{type: tabular, gated: true, bins: false, nets: 2, waves: 4}"])
def test_fine_tuning_keeps_head_and_learns_new_categories(cli, model):
    (values,) = generate_uniform_columns(600, 1)
    labels = np.array(["low", "mid", "top"])[np.digitize(values, [-0.3, 0.3])]
    write_table(a=values, city=np.resize(["Oslo", "Rome"], 600), y=labels)
    new_cities = np.resize(["Oslo", "Bern", "Accra"], 600)
    new_labels = np.where(new_cities == "Bern", "top", np.where((new_cities == "Accra") | (values < 0), "low", "top"))
    write_table("new.csv", a=values, city=new_cities, y=new_labels)
    write_table_config(repeat=3)
    cli("train", f"model={model}", "--num-passes=2")
    initial_predictions = predict_columns(cli, "new.csv", "--init-model-path=run", "--probabilities")
    arguments = ["--init-model-path=run", "data.train.path=new.csv"]
    cli("train", *arguments, "--save-dir=unchanged", "optimizer.lr=0", "train.max_steps=1")
    assert (
        predict_columns(cli, "new.csv", "--init-model-path=unchanged")["prediction"]
        == initial_predictions["prediction"]
    )
    cli("train", *arguments, "--save-dir=tuned", "--num-passes=3")
    tuned_predictions = predict_columns(cli, "new.csv", "--init-model-path=tuned", "--probabilities")
    assert "probability_mid" in tuned_predictions
    assert np.mean(new_labels == tuned_predictions["prediction"]) > 0.95


@pytest.mark.parametrize("data_options", [{}, {"val_fraction": None, "folds": 3}], ids=["fraction", "folds"])
def test_fine_tuning_does_not_validate_on_previous_training_rows(data_options):
    def get_validation_folds(runner, original_rows):
        batches = list(runner.val_dataloader)
        fold_indices = concatenate_batches(batches, MEMBER_KEY).tolist() if data_options else itertools.repeat(0)
        return dict(zip(original_rows[concatenate_batches(batches, "id")].tolist(), fold_indices, strict=False))

    labels = np.random.default_rng(2).choice(["x", "y"], 300)
    write_table(a=FEATURE_A[:260], b=FEATURE_B[:260], y=labels[:260])
    write_table_config(**data_options)
    initial_folds = get_validation_folds(run_training("train.num_passes=1"), np.arange(260))
    order = np.random.default_rng(3).permutation(300)
    write_table(b=FEATURE_B[order], a=FEATURE_A[order], y=labels[order])
    flags = {"save_dir": "tuned", "init_model_path": "run"}
    tuned_folds = get_validation_folds(run_training("train.num_passes=1", "train.seed=5", **flags), order)
    assert {row: fold_index for row, fold_index in tuned_folds.items() if row < 260} == initial_folds
    assert len(tuned_folds) > len(initial_folds)
    assert get_validation_folds(run_training("train.num_passes=2", "train.seed=5", **flags), order) == tuned_folds


def test_folds_drop_single_row_batch_for_batch_norm_and_cannot_change_count(cli):
    Path("normed.py").write_text(
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))\n"
    )
    write_table(a=FEATURE_A, y=FEATURE_A > 0)
    write_table_config(val_fraction=None, folds=3, batch_size=133)
    assert run_training("model={type: normed.build}", "train.num_passes=1").iter == 2
    arguments = ["--config=trainer.yaml", "--save-dir=tuned", "--init-model-path=run", "model={type: normed.build}"]
    assert "data.folds=3" in cli("train", *arguments, "data.folds=4", code=2).err
