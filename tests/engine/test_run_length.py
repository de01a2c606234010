"""Runs that are measured in steps, and the provisional validation at a mid-epoch stop."""

from pathlib import Path

import pytest
from helpers import assert_same_run, list_checkpoint_names, read_metrics, run_training

from trainer_cli import Hook


class ValidationCounter(Hook):
    validation_count = 0

    def after_val(self, runner):
        self.validation_count += 1


def train_and_count_validations(*settings, **options):
    counter = ValidationCounter()
    run_training(*settings, hooks={"counter": counter}, **options)
    return counter.validation_count


def test_num_steps_replaces_epochs_and_sets_schedule_length(cli, mlp_config):
    settings = ["train.num_steps=11", "optimizer.schedule=linear", "hooks.logger.every_steps=1"]
    expected_learning_rates = [0.01 * (1 - step / 11) for step in range(11)]
    assert run_training(*settings).iter == 11
    assert [row["lr"] for row in read_metrics(split="train")] == pytest.approx(expected_learning_rates)
    assert "already finished" in cli("train", *settings).err


def test_mid_epoch_stop_is_validated_and_can_be_best(cli, mlp_config):
    metrics = run_training("train.max_steps=8").metrics
    positions = [(row["split"], row["step"], row["provisional"]) for row in read_metrics()[-3:-1]]
    assert positions == [("train", 8, True), ("val", 8, True)]
    assert Path("run/best").resolve().name == "step-000000008"
    assert metrics["val/loss"] == read_metrics(split="val")[-1]["loss"]
    assert cli("eval", "--save-dir=run", "--split=val", "--json").json["loss"] == metrics["val/loss"]


def test_provisional_validation_skips_stateful_hooks_and_is_discarded_on_resume(mlp_config):
    settings = ["hooks.reduce_on_plateau={patience: 1, min_delta: 10}", "hooks.checkpoint.keep_last=1"]
    settings += ["train.num_passes=4"]
    train_and_count_validations(*settings, save_dir="uninterrupted")
    assert train_and_count_validations(*settings, "train.max_steps=8") == 2
    assert "pass-00001" in list_checkpoint_names()
    assert train_and_count_validations(*settings) == 4
    assert_same_run("run", "uninterrupted")


def test_train_returns_metrics_of_best_checkpoint(mlp_config):
    settings = ["hooks.script={type: user_code.ScriptedMetricHook, scores: [0.9, 0.5, 0.1]}"]
    settings += ["hooks.checkpoint={monitor: val/score, mode: max}"]
    new_run_metrics = run_training(*settings).train()
    finished_run_metrics = run_training(*settings).train()
    losses = [row["loss"] for row in read_metrics(split="val")]
    assert losses[0] != losses[-1]
    assert new_run_metrics["val/loss"] == losses[0]
    assert finished_run_metrics["val/loss"] == losses[0]
