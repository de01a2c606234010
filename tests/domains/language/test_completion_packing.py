"""The log-probabilities of completions are the same on every path, and a shared prompt is computed once."""

import random

import pytest
import torch
from helpers import build_test_runner
from simulated_cuda import cuda_device  # noqa: F401
from tiny_language import write_chat_config, write_model

from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.post_training.completion_batches import build_completion_batch
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.speedups import loss_packer
from trainer_cli.utils.capabilities import Capability, declare_capabilities

TEMPERATURE = 0.7


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class SquaredLogProbability(CompletionTask):
    """A loss whose gradient weights each token differently."""

    temperature = TEMPERATURE

    def compute_objective(self, log_probabilities, batch):
        return log_probabilities.square().sum() / len(log_probabilities)


def generate_groups(prompt_lengths=(40, 1, 25), completion_count=3):
    rng = random.Random(0)

    def generate_tokens(group_count):
        return rng.choices(range(2, 300), k=group_count)

    return [
        (generate_tokens(length), [generate_tokens(rng.randint(1, 9)) for _ in range(completion_count)])
        for length in prompt_lengths
    ]


def build_completion_runner(family, *settings, lora=None):
    write_model(family)
    write_chat_config(lora=lora)
    return build_test_runner(f"task={__name__}.SquaredLogProbability", *settings)


def compute_expected_log_probabilities(model, groups):
    """Return the values of all completion tokens, from a separate call of `model` for each completion."""
    device = next(model.parameters()).device
    values = []
    for prompt, completions in groups:
        for completion in completions:
            logits = model(torch.tensor([prompt + completion], device=device)).logits[0, len(prompt) - 1 : -1]
            targets = torch.tensor(completion, device=device)[:, None]
            values.append((logits / TEMPERATURE).log_softmax(-1).gather(1, targets)[:, 0])
    return torch.cat(values)


def assert_matches_separate_calls(runner):
    groups = generate_groups()
    batch = build_completion_batch(groups, runner.group.device)
    parameters = [parameter for parameter in runner.model.parameters() if parameter.requires_grad]
    expected_values = compute_expected_log_probabilities(runner.model, groups)
    expected_gradients = torch.autograd.grad(expected_values.square().sum() / len(groups), parameters)
    with runner.apply_execution_plan():
        values = runner.task.compute_log_probabilities(batch)
        loss, _, _ = runner.forward_pass.compute_losses(batch, needs_outputs=False)
        gradients = torch.autograd.grad(loss, parameters)
    is_target = batch["target"] != IGNORED_TARGET
    assert not values[~is_target].any()
    torch.testing.assert_close(values[is_target].cpu(), expected_values.detach().cpu(), rtol=1e-4, atol=1e-4)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm() + 1e-3


def count_embedded_tokens(runner, monkeypatch):
    """Return how many tokens the model reads for a prompt of 100 tokens with 8 completions."""
    token_counts = []
    original_forward = torch.nn.Embedding.forward
    batch = build_completion_batch(generate_groups([100], 8), runner.group.device)
    with runner.apply_execution_plan():
        monkeypatch.setattr(
            torch.nn.Embedding,
            "forward",
            lambda layer, tokens: token_counts.append(tokens.numel()) or original_forward(layer, tokens),
        )
        runner.task.compute_log_probabilities(batch)
    return sum(token_counts)


@pytest.mark.parametrize(
    ("family", "lora", "settings", "expected_speedups"),
    [
        ("llama", None, [], {"chunked_loss", "flat_tokens"}),
        ("llama", {"rank": 2}, [], {"chunked_loss", "flat_tokens"}),
        ("granite", {"rank": 2}, [], {"chunked_loss", "flat_tokens"}),
        ("gemma2", None, [], {"chunked_loss"}),
        ("llama", None, ["train.speedups=false"], set()),
    ],
)
def test_log_probabilities_and_gradients_match_separate_calls(family, lora, settings, expected_speedups, monkeypatch):
    monkeypatch.setitem(loss_packer._CHUNK_LOGIT_COUNTS, "cpu", 1)
    monkeypatch.setattr(loss_packer, "_MIN_CHUNK_SIZE", 16)
    runner = build_completion_runner(family, *settings, lora=lora)
    assert_matches_separate_calls(runner)
    assert runner.plan.speedups.keys() & {"chunked_loss", "flat_tokens"} == expected_speedups


@pytest.mark.usefixtures("cuda_device")
def test_bucketed_log_probabilities_and_gradients_match_separate_calls():
    runner = build_completion_runner("qwen2", "train.device=cuda")
    assert_matches_separate_calls(runner)
    assert "flat_tokens" in runner.plan.speedups, runner.plan.disabled_reasons


def test_prompt_is_computed_once_on_cpu(monkeypatch):
    assert count_embedded_tokens(build_completion_runner("llama"), monkeypatch) < 200


@pytest.mark.usefixtures("cuda_device")
def test_prompt_is_computed_once_on_gpu(monkeypatch):
    assert count_embedded_tokens(build_completion_runner("llama", "train.device=cuda"), monkeypatch) < 200
