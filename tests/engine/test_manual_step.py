"""Tasks that override `training_step`, several optimizers, and closures."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import research_code
import torch
import user_code
from helpers import assert_resumes_exactly, load_run_weights, read_metrics, run_training, write_blobs
from reference import build_with_seed, run_reference_loop, train_with_recorder
from torch.nn.functional import cross_entropy, softplus

GAN = [
    "model=research_code.GanNet",
    "task=research_code.AdversarialTask",
    "optimizer=null",
    "optimizers={d: {match: discriminator, type: adam, lr: 0.01, clip_norm: 0.1}, "
    "g: {match: [generator.*], type: sgd, lr: 0.1}}",
]


class FreezingAdversarial(research_code.AdversarialTask):
    """Ends each step with one network frozen, as pix2pix does."""

    def training_step(self, model, batch, optimizers):
        model.requires_grad_(True)
        model.norm(batch["input"])
        losses = super().training_step(model, batch, optimizers)
        model.norm.requires_grad_(False)
        return losses


class GanWithBatchNorm(research_code.GanNet):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(5)


def compute_cross_entropy(model, batch):
    return cross_entropy(model(batch["input"]), batch["target"])


def test_two_optimizers_match_reference_loop(mlp_config):
    _, recorder = train_with_recorder(*GAN)
    model = build_with_seed(research_code.GanNet)
    discriminator_optimizer = torch.optim.Adam(model.discriminator.parameters(), 0.01)
    generator_optimizer = torch.optim.SGD(model.generator.parameters(), 0.1)
    for _, _, batch in recorder.replay():
        fake = model.generator(batch["input"][:, :3].sin())
        discriminator_optimizer.zero_grad()
        (softplus(-model(batch["input"])) + softplus(model(fake.detach()))).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.discriminator.parameters(), 0.1)
        discriminator_optimizer.step()
        generator_optimizer.zero_grad()
        softplus(-model(fake)).mean().backward()
        generator_optimizer.step()
    torch.testing.assert_close(load_run_weights(), model.state_dict())


def test_named_losses_and_learning_rates_are_logged(mlp_config):
    run_training(*GAN, "train.num_passes=1")
    assert {"loss", "d_loss", "lr/d", "lr/g"} <= read_metrics(split="train")[0].keys()
    assert "d_loss" in read_metrics(split="val")[0]


def test_best_is_last_without_a_monitor(mlp_config):
    run_training(*GAN)
    assert Path("run/best").resolve().name == "pass-00002"


def test_best_follows_the_configured_monitor(mlp_config):
    run_training(*GAN, "hooks.checkpoint={monitor: val/d_loss, mode: max}")
    best_epoch = np.argmax([row["d_loss"] for row in read_metrics(split="val")])
    assert best_epoch != 2
    assert Path("run/best").resolve().name == f"pass-{best_epoch:05d}"


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_manual_step_resumes_exactly_in_every_precision(mlp_config, precision):
    settings = [*GAN, "optimizers.g.schedule={type: ExponentialLR, gamma: 0.9}"]
    actual = assert_resumes_exactly(*settings, f"train.precision={precision}").model.state_dict()
    expected = run_training(*settings, save_dir="fp32").model.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.05)
    assert actual["generator.weight"].equal(expected["generator.weight"]) == (precision == "fp32")


@pytest.fixture
def gan_settings_with_nan(mlp_config):
    inputs, targets = write_blobs("train.npz", 50)
    inputs[49] = math.nan
    np.savez("train.npz", input=inputs, target=targets)
    return [*GAN, "data={shuffle: false, val_fraction: null}"]


def test_nan_in_manual_step_fails_the_run(cli, gan_settings_with_nan):
    assert "NaN at step 4" in cli("train", *gan_settings_with_nan, code=1).err


def test_skipped_manual_step_equals_dropping_its_batch(gan_settings_with_nan):
    run_training(*gan_settings_with_nan, "train.on_nan=skip")
    run_training(*gan_settings_with_nan, "data.drop_last=true", save_dir="dropped")
    torch.testing.assert_close(load_run_weights(), load_run_weights("dropped"))


@pytest.mark.parametrize(
    ("setting", "expected_fragments"),
    [
        ("train.micro_batch_size=4", ["train.micro_batch_size", "`training_step`"]),
        ("train.activation_checkpointing=true", ["train.activation_checkpointing", "`training_step`"]),
        ("optimizers.d.match=discriminator.0", ["`match`", "discriminator.2.weight"]),
        ("optimizers.d={type: LBFGS}", ["'d' needs a closure", "Pass a function"]),
        ("optimizer={lr: 0.1}", ["Remove `optimizer`"]),
    ],
)
def test_unsupported_setting_is_rejected_before_training(cli, mlp_config, setting, expected_fragments):
    error = cli("train", *GAN, setting, code=2).err
    for fragment in expected_fragments:
        assert fragment in error
    assert not Path("run").exists()


@pytest.mark.parametrize("extra_settings", [[], ["task=research_code.ClosureTask"], ["train.micro_batch_size=8"]])
def test_lbfgs_matches_reference_loop_and_resumes(mlp_config, extra_settings):
    settings = ["model=user_code.Net", "optimizer={type: LBFGS, lr: 0.1, max_iter: 2}", "train.num_passes=1"]
    settings += extra_settings
    _, recorder = train_with_recorder(*settings)
    model = build_with_seed(user_code.Net)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, 2)
    expected = run_reference_loop(recorder, model, optimizer, partial(compute_cross_entropy, model))
    torch.testing.assert_close(load_run_weights(), expected, rtol=1e-3, atol=1e-4)
    assert_resumes_exactly(*settings, stops=[1])


def test_closure_recomputes_gradients_after_optimizer_changes_weights(mlp_config):
    _, recorder = train_with_recorder("model=user_code.Net", "optimizer={type: research_code.SharpnessAware, lr: 0.1}")
    model = build_with_seed(user_code.Net)
    optimizer = research_code.SharpnessAware(model.parameters(), 0.1)
    expected = run_reference_loop(recorder, model, optimizer, partial(compute_cross_entropy, model))
    torch.testing.assert_close(load_run_weights(), expected)


def test_batch_norm_frozen_temporarily_by_the_step_stays_in_training_mode(mlp_config):
    settings = [f"model={__name__}.GanWithBatchNorm", f"task={__name__}.FreezingAdversarial"]
    runner = run_training(*GAN, *settings, "optimizers.d.match=[discriminator, norm]")
    assert load_run_weights()["norm.num_batches_tracked"] == runner.iter
