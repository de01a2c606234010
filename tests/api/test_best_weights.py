"""`Model.train` ends with the weights that `trainer train` saves as `best`."""

import numpy as np
import pytest
import torch
from helpers import load_run_weights, run_training, write_table, write_table_config

from trainer_cli import Hook, Model, Task


@pytest.mark.parametrize("override", ["hooks.early_stopping={}", "hooks.ema={}", "hooks.checkpoint.monitor=train/loss"])
def test_train_keeps_best_weights_and_their_metrics(override):
    generator = np.random.default_rng(0)
    features = {f"x{index}": generator.normal(size=80).round(3) for index in range(8)}
    write_table(**features, y=generator.choice(["a", "b"], 80))
    write_table_config()
    overrides = [override, "train.num_passes=6", "optimizer.lr=0.1"]
    runner = run_training(*overrides)
    model = Model.from_config("trainer.yaml", overrides)
    metrics = model.train()
    torch.testing.assert_close(model.weights(), load_run_weights("run", "best"))
    assert metrics["val/loss"] == pytest.approx(runner.metrics["val/loss"])
    torch.testing.assert_close(model.task.postprocessing.scale, Model.load("run").task.postprocessing.scale)


class ScaledTask(Task):
    target_kind = "classes"

    def __init__(self):
        self.scale = torch.nn.Parameter(torch.ones(()))

    def loss(self, outputs, batch):
        return torch.nn.functional.cross_entropy(self.scale * outputs, batch["target"])


class AscendAfterFirstEpoch(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch:
            runner.task.scale.data.fill_(-1)


def test_train_restores_the_task_parameters_of_the_best_step(mlp_config):
    model = Model.from_config("trainer.yaml", [f"task={__name__}.ScaledTask"])
    expected_loss = model.train(2, hooks=[AscendAfterFirstEpoch()])["val/loss"]
    assert model.task.scale > 0
    assert model.evaluate("val")["loss"] == pytest.approx(expected_loss)
