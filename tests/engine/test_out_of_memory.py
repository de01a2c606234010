"""Retrying a step after an out-of-memory error, and the errors that remain."""

import pytest
import torch
from helpers import assert_same_run, build_test_runner, load_run_weights, run_training

from trainer_cli import RunError
from trainer_cli.engine import standard_step


def limit_training_rows(runner, row_limits):
    """Fail after the forward pass of a training batch with more than `row_limits[0]` rows."""
    compute_losses = runner.forward_pass.compute_losses

    def compute_losses_or_fail(batch, **options):
        result = compute_losses(batch, **options)
        if runner.model.training and len(batch["input"]) > row_limits[0]:
            raise torch.OutOfMemoryError("out of memory")
        return result

    runner.forward_pass.compute_losses = compute_losses_or_fail


def test_auto_micro_batch_size_halves_until_the_step_fits(mlp_config):
    run_training("model.type=user_code.Net", save_dir="full")
    runner = run_training("model.type=user_code.OutOfMemoryNet", "train.micro_batch_size=auto")
    assert runner.step.micro_batch_size == 4
    torch.testing.assert_close(load_run_weights(), load_run_weights("full"))


@pytest.mark.parametrize("model", ["cnn", "user_code.ConvNet"])
def test_retry_after_memory_saver_restores_batch_norm_and_dropout_state(stochastic_cnn_config, model):
    settings = ["train.speedups=false", f"model={{type: {model}, dropout: 0.3}}"]
    run_training(*settings, save_dir="plain")
    runner = build_test_runner(*settings)
    row_limits = [0, 100]
    limit_training_rows(runner, row_limits)
    runner.step.memory_savers += [lambda: False, lambda: row_limits.pop(0) == 0]
    runner.train()
    assert row_limits == [100]
    assert runner.step.has_stateless_forward == (model == "cnn")
    assert_same_run("run", "plain")


def test_memory_savers_run_before_the_micro_batch_is_halved(mlp_config):
    runner = build_test_runner("train.micro_batch_size=auto", "train.speedups=false")
    sizes_at_calls = []
    limit_training_rows(runner, [8])

    def save_memory_once():
        sizes_at_calls.append(runner.step.micro_batch_size)
        return len(sizes_at_calls) == 1

    runner.step.memory_savers.append(save_memory_once)
    runner.train()
    assert sizes_at_calls == [None, None]
    assert runner.step.micro_batch_size == 8


def test_built_in_model_and_task_need_no_snapshot(mlp_config, monkeypatch):
    monkeypatch.setattr(standard_step, "rollback_changes", None)
    assert run_training("train.micro_batch_size=auto").status == "finished"


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("train.micro_batch_size=null", r"train\.micro_batch_size \(now null\).*train\.activation_checkpointing=true"),
        ("train.micro_batch_size=4", r"train\.micro_batch_size \(now 4\)"),
        ("train.micro_batch_size=auto", r"A micro-batch of size 1 exceeds.*train\.precision=bf16"),
    ],
)
def test_out_of_memory_error_names_the_settings_to_change(mlp_config, setting, expected_message):
    runner = build_test_runner(setting, "train.speedups=false")
    limit_training_rows(runner, [0])
    with pytest.raises(RunError, match=expected_message):
        runner.train()
