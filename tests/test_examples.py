"""Each project in configs/examples matches the weights of a reference training loop, and resumes bit for bit."""

import itertools
import math
import sys

import pytest
import torch
from helpers import REPOSITORY_ROOT, assert_resumes_exactly, build_test_runner, run_training, write_stub_example_data
from reference import BatchRecorder
from torch.nn import functional

from trainer_cli import Model

EXAMPLE_NAMES = ["vae", "gan", "distillation", "diffusion", "tagger", "contrastive", "two_heads", "pinn"]
STEP_COUNT = 6


def apply_update(optimizer, loss, clip_norm=None):
    optimizer.zero_grad()
    loss.backward()
    if clip_norm:
        torch.nn.utils.clip_grad_norm_(
            [parameter for group in optimizer.param_groups for parameter in group["params"]], clip_norm
        )
    optimizer.step()


def flatten_parameters(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def build_adamw(parameters, lr):
    parameters = list(parameters)
    groups = [
        {
            "params": [tensor for tensor in parameters if (tensor.ndim > 1) == has_weight_decay],
            "weight_decay": 0.01 * has_weight_decay,
        }
        for has_weight_decay in (True, False)
    ]
    return torch.optim.AdamW(groups, lr)


def train_vae_reference(model, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    for step, (_, _, batch) in enumerate(steps):
        logits, mean, log_variance = model(batch["input"])
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
        reconstruction_loss = functional.binary_cross_entropy_with_logits(logits, batch["input"], reduction="sum")
        apply_update(optimizer, (reconstruction_loss + step / 400 * kl) / len(mean))


def train_gan_reference(model, steps):
    generator_optimizer = torch.optim.Adam(model.generator.parameters(), 0.0004, (0.5, 0.999))
    discriminator_optimizer = torch.optim.Adam(model.discriminator.parameters(), 0.0004, (0.5, 0.999))

    def compute_loss(images, label):
        return functional.binary_cross_entropy_with_logits(model(images), torch.full((len(images), 1), label))

    for _, _, batch in steps:
        fake = model.sample_images(len(batch["input"]))
        apply_update(discriminator_optimizer, compute_loss(batch["input"], 1.0) + compute_loss(fake.detach(), 0.0))
        apply_update(generator_optimizer, compute_loss(fake, 1.0))


def train_distillation_reference(model, steps):
    teacher = Model.load("runs/digits").module.eval()
    optimizer = build_adamw(model.parameters(), 0.005)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, STEP_COUNT, cycle_momentum=False)
    for _, _, batch in steps:
        logits = model(batch["input"])
        soft_targets = (teacher(batch["input"]).detach() / 3).softmax(1)
        apply_update(
            optimizer,
            0.7 * 9 * functional.cross_entropy(logits / 3, soft_targets)
            + 0.3 * functional.cross_entropy(logits, batch["target"]),
        )
        scheduler.step()


def train_diffusion_reference(model, steps):
    optimizer = build_adamw(model.parameters(), 0.003)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 50)
    for _, _, batch in steps:
        images = 2 * batch["input"][:, None] - 1
        noise = torch.randn_like(images)
        angle = torch.rand(len(images), 1, 1, 1) * math.pi / 2
        predicted_velocity = model(angle.cos() * images + angle.sin() * noise, angle)
        apply_update(
            optimizer, (predicted_velocity - angle.cos() * noise + angle.sin() * images).square().mean(), clip_norm=1
        )
        scheduler.step()


def train_tagger_reference(model, steps):
    optimizer = build_adamw(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for _, epoch_steps in itertools.groupby(steps, lambda step: step[0]):
        for _, _, batch in epoch_steps:
            apply_update(
                optimizer, functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["target"].flatten())
            )
        scheduler.step()


def train_contrastive_reference(model, steps):
    log_scale = torch.nn.Parameter(torch.tensor(math.log(5)))
    optimizer = build_adamw([*model.parameters(), log_scale], 0.002)
    for _, _, batch in steps:
        first_view = model(batch["input"])
        second_view = model(batch["other"])
        logits = functional.cosine_similarity(first_view[:, None], second_view[None], dim=2) * log_scale.exp()
        apply_update(optimizer, -(logits.log_softmax(0).diag() + logits.log_softmax(1).diag()).mean() / 2)


def train_two_heads_reference(model, steps):
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    biases = [parameter for parameter in model.parameters() if parameter.ndim != 2]
    optimizers = torch.optim.Muon(matrices, 0.01, 0.01, adjust_lr_fn="match_rms_adamw"), torch.optim.Adam(biases, 0.01)
    for _, _, batch in steps:
        outputs = model(*batch["input"])
        targets = batch["target"]
        model.zero_grad()
        (
            functional.binary_cross_entropy_with_logits(outputs["same"], targets["same"])
            + functional.huber_loss(outputs["sum"], targets["sum"])
        ).backward()
        for optimizer in optimizers:
            optimizer.step()


def train_pinn_reference(model, steps):
    optimizer = torch.optim.LBFGS(model.parameters(), 1, max_iter=2, line_search_fn="strong_wolfe")
    time = torch.linspace(0, 1, 128)[:, None].requires_grad_()
    compute_derivative = sys.modules["pinn"].compute_derivative

    def evaluate_loss():
        optimizer.zero_grad()
        position = model(time)
        velocity = compute_derivative(position, time)
        loss = ((compute_derivative(velocity, time) + 1.0 * velocity) / 36 + position).square().mean()
        loss.backward()
        return loss

    for _ in steps:
        optimizer.step(evaluate_loss)


SIZE_OVERRIDES = {
    "tagger": ["data.train.count=64"],
    "diffusion": ["data.batch_size=16", "model.width=8"],
    "pinn": ["optimizer.max_iter=2"],
    **{name: ["data.batch_size=16"] for name in ("vae", "gan", "contrastive")},
}


@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_matches_reference_loop_and_resumes_exactly(cli, name):
    write_stub_example_data()
    if name == "distillation":
        run_training("train.max_steps=20", file=REPOSITORY_ROOT / "configs/digits.yaml")
    overrides = [f"train.num_steps={STEP_COUNT}", "train.device=cpu", *SIZE_OVERRIDES.get(name, ())]
    config_path = REPOSITORY_ROOT / f"configs/examples/{name}.yaml"
    reference_model = build_test_runner(*overrides, file=config_path).model
    initial_weights = flatten_parameters(reference_model)
    recorder = BatchRecorder()
    trained_model = run_training(*overrides, file=config_path, hooks={"recorder": recorder}).model
    globals()[f"train_{name}_reference"](reference_model, recorder.replay())
    actual_update = flatten_parameters(trained_model) - initial_weights
    expected_update = flatten_parameters(reference_model) - initial_weights
    # Adam takes a full step even on a gradient that is only rounding error, and torch's Muon computes in bf16.
    tolerance = 0.06 if name in ("gan", "two_heads") else 0.01
    assert (actual_update - expected_update).norm() < tolerance * expected_update.norm()
    runner = assert_resumes_exactly(*overrides, stops=[2], file=config_path)
    model_flag = f"--init-model-path={runner.config.train.save_dir}"
    metrics = cli("eval", "--config", config_path, *overrides, model_flag, "--split=val", "--json").json
    loss_name = next(key for key in metrics if key.endswith("loss"))
    assert metrics[loss_name] == pytest.approx(runner.metrics[f"val/{loss_name}"], rel=1e-4)
