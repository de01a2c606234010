"""Target and output shapes in the built-in tasks."""

import numpy as np
import torch
from helpers import load_run_weights, read_metrics, run_training, write_blobs


def test_regression_does_not_broadcast_flat_targets(mlp_config):
    inputs = np.random.default_rng(0).normal(size=(200, 5)).astype("f4")
    np.savez("train.npz", input=inputs, target=inputs.sum(1))
    runner = run_training(
        "task=regression", "data.test=null", "model.hidden=[]", "optimizer.lr=0.1", "train.num_passes=10"
    )
    assert runner.metrics["val/r2"] > 0.99


def test_classification_rejects_fractional_targets(cli, mlp_config):
    np.savez("train.npz", input=np.ones((20, 5), "f4"), target=np.linspace(0.1, 0.9, 20, dtype="f4"))
    assert "regression" in cli("train", "--save-dir=other", code=2).err


def test_single_logit_is_binary_classification(mlp_config):
    write_blobs("train.npz", 50, classes=2)
    settings = ["model={type: user_code.Net, outputs: 1}", "data.test=null", "train.num_passes=8"]
    assert run_training(*settings).metrics["val/accuracy"] == 1
    run_training(*settings, "task.loss=torch.nn.BCEWithLogitsLoss", save_dir="binary")
    torch.testing.assert_close(load_run_weights(), load_run_weights("binary"))


def test_custom_task_needs_only_a_loss(mlp_config):
    run_training("task=user_code.ReconstructionTask", "model={type: user_code.Net, outputs: 5}")
    losses = [row["loss"] for row in read_metrics(split="val")]
    assert losses == sorted(losses, reverse=True)
