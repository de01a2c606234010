"""Memory estimates, and the behavior of `auto` settings on an out-of-memory error."""

from unittest import mock

import pytest
import torch
from helpers import assert_same_run, build_test_runner, run_training

from trainer_cli.builders.planning import estimate_runner_memory
from trainer_cli.engine.forward import ForwardPass


def test_estimate_matches_the_sizes_of_a_known_model(mlp_config):
    estimate = estimate_runner_memory(build_test_runner("model.hidden=[1000]"))
    parameter_bytes = 4 * (5 * 1000 + 1000 + 1000 * 3 + 3)
    assert estimate.weights == estimate.gradients == parameter_bytes
    assert estimate.optimizer_state == 2 * parameter_bytes
    assert estimate.activations == pytest.approx(4 * 16 * 1000, rel=0.05)


def test_estimate_decreases_with_micro_batches_and_checkpointing(gpt_config):
    activation_bytes = [
        estimate_runner_memory(build_test_runner("model.layers=8", *settings)).activations
        for settings in ([], ["train.micro_batch_size=4"], ["train.activation_checkpointing=true"])
    ]
    assert activation_bytes[1] == pytest.approx(activation_bytes[0] / 4, rel=0.2)
    assert activation_bytes[2] < activation_bytes[0] / 3


def test_auto_checkpointing_stays_off_when_the_step_fits(gpt_config):
    runner = run_training("train.activation_checkpointing=auto", "train.num_steps=2")
    assert not runner.plan.checkpoints_activations


def test_auto_checkpointing_starts_on_out_of_memory_and_persists_after_resume(gpt_config):
    compute_losses = ForwardPass.compute_losses

    def fail_without_checkpointing(forward_pass, *args, **kwargs):
        result = compute_losses(forward_pass, *args, **kwargs)
        if forward_pass.context.step == 1 and forward_pass.model.training and not forward_pass.wrappers:
            raise torch.OutOfMemoryError("out of memory")
        return result

    settings = ["train.activation_checkpointing=auto", "train.num_steps=4", "model.dropout=0.1"]
    run_training(*settings, save_dir="unlimited")
    with mock.patch.object(ForwardPass, "compute_losses", fail_without_checkpointing):
        run_training(*settings, "train.max_steps=2")
    runner = run_training(*settings)
    assert runner.plan.checkpoints_activations
    assert runner.forward_pass.wrappers
    assert_same_run("run", "unlimited")


def test_checkpointed_block_supports_two_backward_passes(stochastic_cnn_config):
    forward_pass = build_test_runner("train.activation_checkpointing=true").forward_pass
    loss, _, _ = forward_pass.compute_losses({"input": torch.randn(4, 1, 6, 6), "target": torch.arange(4) % 3})
    parameters = list(forward_pass.model.parameters())
    first_gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), first_gradients)
