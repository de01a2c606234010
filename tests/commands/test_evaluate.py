"""`trainer eval`."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_metrics, run_cli_subprocess, write_blobs

from trainer_cli import Model


@pytest.mark.parametrize("batch_size", [1, 8, 100])
def test_eval_matches_reference_confusion_matrix(cli, trained_run_args, batch_size):
    arrays = np.load("test.npz")
    predictions = Model.load("run").predict(arrays["input"]).argmax(1).numpy()
    matrix = np.bincount(arrays["target"] * 3 + predictions, minlength=9).reshape(3, 3)
    metrics = cli("eval", *trained_run_args, "--json", f"data.batch_size={batch_size}").json
    assert Path(metrics["checkpoint"]).name == "pass-00002"
    assert metrics["split"] == "test"
    assert metrics["samples"] == 21
    assert metrics["accuracy"] == np.trace(matrix) / 21
    assert metrics["confusion_matrix"] == matrix.tolist()
    assert metrics["loss"] == pytest.approx(read_metrics(split="test")[0]["loss"])
    assert [row["recall"] for row in metrics["classes"]] == pytest.approx(matrix.diagonal() / 7)
    assert [row["f1"] for row in metrics["classes"]] == pytest.approx(2 * matrix.diagonal() / (7 + matrix.sum(0)))


def test_eval_prints_confusion_matrix(cli, trained_run_args):
    assert "true \\ predicted" in cli("eval", *trained_run_args).out


def test_torchmetrics_are_computed_over_entire_split(cli, trained_run_args):
    from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score

    arrays = np.load("test.npz")
    targets = torch.from_numpy(arrays["target"])
    probabilities = Model.load("run").predict(arrays["input"]).softmax(1)
    metric_list = "task.metrics=[AUROC, f1, {type: torchmetrics.F1Score, name: reference_f1}]"
    metrics = cli("eval", *trained_run_args, "--json", "data.batch_size=4", metric_list).json
    expected_f1 = multiclass_f1_score(probabilities, targets, 3).item()
    assert metrics["auroc"] == pytest.approx(multiclass_auroc(probabilities, targets, 3).item())
    assert metrics["f1_macro"] == pytest.approx(expected_f1)
    assert metrics["reference_f1"] == pytest.approx(expected_f1)


def test_misspelt_metric_is_rejected_with_suggestion(cli, mlp_config):
    assert "Did you mean 'AUROC'" in cli("check", "task.metrics=[AUCROC]", code=2).err


def test_eval_rejects_validation_split_after_seed_or_data_changes(cli, trained_run_args):
    assert "has changed" in cli("eval", *trained_run_args, "--split=val", "train.seed=1", code=2).err
    write_blobs("train.npz", 50, seed=3)
    assert "has changed" in cli("eval", *trained_run_args, "--split=val", code=2).err


def test_eval_without_labelled_data_is_an_error(cli, trained_run_args):
    result = cli("eval", *trained_run_args, "data={test: null, val_fraction: null}", code=2)
    assert "no test or validation data" in result.err


@pytest.mark.slow
def test_watch_evaluates_each_epoch_of_running_job(cli, mlp_config):
    training_thread = threading.Thread(target=run_cli_subprocess, args=["train"])
    training_thread.start()
    lines = cli("eval", "--init-model-path", "run", "--watch", "--json").out.splitlines()
    training_thread.join()
    assert [json.loads(line)["loss"] for line in lines] == [row["loss"] for row in read_metrics(split="val")]
    assert cli("eval", "--init-model-path", "run", "--all-passes", "--json").out.splitlines() == lines


def test_eval_warns_if_model_code_changed(cli, mlp_config):
    Path("edited.py").write_text("import torch\ndef net(): return torch.nn.Linear(5, 3)\n")
    arguments = ["--config=trainer.yaml", "imports=[edited.py]", "model=edited.net"]
    cli("train", *arguments)
    assert "Warning" not in cli("eval", *arguments).err
    Path("edited.py").write_text("import torch\ndef net(): return torch.nn.Linear(5, 3).half().float()\n")
    assert "model: the code has changed" in cli("eval", *arguments).err
