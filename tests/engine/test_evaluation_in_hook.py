"""Hooks that call `runner.evaluate` during training."""

import pytest
from helpers import assert_same_run, read_metrics, run_training

from trainer_cli import Hook


class EvaluateEachStep(Hook):
    def __init__(self):
        self.losses = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append(runner.evaluate("val").metrics["loss"])


def test_evaluation_matches_validation_and_does_not_affect_the_run(mlp_config):
    settings = ["train.num_passes=2", "model.dropout=0.3", "hooks.ema.decay=0.9"]
    hook = EvaluateEachStep()
    run_training(*settings, hooks={"evaluate": hook})
    run_training(*settings, save_dir="unhooked")
    assert_same_run("run", "unhooked")
    assert hook.losses[2::3] == pytest.approx([row["loss"] for row in read_metrics(split="val")])
