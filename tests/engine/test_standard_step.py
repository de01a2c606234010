import copy
import math
from functools import partial

import pytest
import torch
import user_code
from helpers import build_test_runner, load_run_weights, read_metrics, run_training
from reference import train_with_recorder
from torch import nn, optim
from torch.nn import functional


def build_adamw_without_vector_decay(parameters, **options):
    parameters = list(parameters)
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim < 2]
    return optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **options)


REFERENCE_OPTIMIZERS = {
    "{type: sgd}": optim.SGD,
    "{type: sgd, momentum: 0.9, nesterov: true, weight_decay: 0.1}": partial(
        optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1
    ),
    "{type: adam, weight_decay: 0.1, eps: 1e-4}": partial(optim.Adam, weight_decay=0.1, eps=1e-4),
    "{type: adamw, weight_decay: 0.5, eps: 1e-4}": partial(
        build_adamw_without_vector_decay, weight_decay=0.5, eps=1e-4
    ),
    "{type: torch.optim.AdamW, weight_decay: 0.5, eps: 1e-4}": partial(optim.AdamW, weight_decay=0.5, eps=1e-4),
    "{type: rmsprop, eps: 1e-4}": partial(optim.RMSprop, eps=1e-4),
}


@pytest.mark.parametrize("optimizer_config", REFERENCE_OPTIMIZERS)
def test_runner_matches_plain_loop(stochastic_cnn_config, optimizer_config):
    runner, recorder = train_with_recorder(f"optimizer={optimizer_config}", "model.type=user_code.ConvNet")
    torch.manual_seed(0)
    model = user_code.ConvNet()
    optimizer = REFERENCE_OPTIMIZERS[optimizer_config](model.parameters(), lr=0.01)
    losses = []
    factors = [0.5, 1.0] + [(1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]
    for (_, _, batch), factor in zip(recorder.replay(), factors, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * factor
        optimizer.zero_grad()
        losses.append(functional.cross_entropy(model(batch["input"]), batch["target"]))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert "channels_last" in runner.plan.speedups
    torch.testing.assert_close(load_run_weights(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert read_metrics(split="train")[0]["loss"] == pytest.approx(sum(losses[:3]).item() / 3, rel=1e-5)


def test_frozen_backbone_keeps_its_weights_and_buffers(stochastic_cnn_config):
    initial_weights = copy.deepcopy(build_test_runner().model.state_dict())
    run_training("train.freeze=[backbone.*]", "train.val_every_steps=2")
    changed_names = {name for name, tensor in load_run_weights().items() if not tensor.equal(initial_weights[name])}
    assert changed_names == {"head.weight", "head.bias"}


def test_process_settings_are_restored_after_training(mlp_config):
    torch.set_num_threads(2)
    try:
        rng_state = torch.get_rng_state()
        assert run_training().plan.thread_count == 1
        assert torch.get_num_threads() == 2
        assert torch.get_rng_state().equal(rng_state)
        assert (torch.full((100_000,), 1e-30) * 1e-10).all()  # Denormals are not flushed to zero.
    finally:
        torch.set_num_threads(1)


def test_activation_checkpointing_runs_blocks_twice_with_the_same_result(stochastic_cnn_config):
    run_training(save_dir="plain")
    runner = build_test_runner("train.activation_checkpointing=true")
    training_flags = []
    runner.model.backbone[0][0].register_forward_hook(lambda layer, *_: training_flags.append(layer.training))
    runner.train()
    torch.testing.assert_close(load_run_weights(), load_run_weights("plain"))
    assert sum(training_flags) == 2 * runner.iter
    assert "forward" not in vars(runner.model.backbone[0])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_backward_override_receives_every_micro_batch_and_none_falls_back(mlp_config, precision):
    settings = ["train.micro_batch_size=4", f"train.precision={precision}", "train.speedups=false"]
    run_training(*settings, save_dir="plain")
    runner = build_test_runner(*settings)
    row_counts = []

    def backward_every_second_batch(batch, factor):
        row_counts.append(len(batch["input"]))
        if len(row_counts) % 2:
            return None
        loss, reported_values, _ = runner.forward_pass.compute_losses(batch)
        (loss * factor).backward()
        return reported_values

    runner.step.backward_override = backward_every_second_batch
    runner.train()
    assert row_counts == [4] * 30
    torch.testing.assert_close(load_run_weights(), load_run_weights("plain"), rtol=0, atol=0)
