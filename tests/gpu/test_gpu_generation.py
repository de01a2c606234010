"""The graphed decode step on a CUDA device."""

import os
import subprocess
import sys
from unittest.mock import Mock, patch

import pytest
import torch
from generation_helpers import (
    assert_matches_reference,
    build_language_model,
    build_token_generator,
    generate_prompts,
    get_tokens,
)
from simulated_cuda import needs_gpu

from trainer_cli.config.schema import LoraConfig
from trainer_cli.domains.language.generation import decode_graph, static_decoder
from trainer_cli.domains.language.generation.sampling import SamplingOptions, TokenSampler, split_seeds
from trainer_cli.domains.language.models.families import STANDARD_ATTENTION_FAMILIES
from trainer_cli.models.lora import add_adapters

pytestmark = needs_gpu

PROMPTS = generate_prompts([1, 5, 9, 30], prefix_length=3)
SEEDS = range(len(PROMPTS))
END_TOKENS = range(1, 330, 25)


@pytest.fixture
def capture_spy(monkeypatch):
    """Count the captures, and fail the test if generation falls back to eager mode."""
    spy = Mock(wraps=decode_graph.capture_step)
    monkeypatch.setattr(decode_graph, "capture_step", spy)
    monkeypatch.setattr(static_decoder, "log", Mock(warning=pytest.fail))
    return spy


@pytest.mark.parametrize("name", ["gpt", "rotary_gpt", *STANDARD_ATTENTION_FAMILIES])
def test_graphed_greedy_decoding_matches_uncached_forward_pass(name, capture_spy):
    model = build_language_model(name).cuda()
    completions = build_token_generator(model).generate_completions(PROMPTS, SEEDS, 20, end_tokens=END_TOKENS)
    assert capture_spy.call_count == 1
    assert_matches_reference(model, completions)


@pytest.mark.parametrize("truncation", [{}, {"top_k": 20}, {"top_p": 0.8}])
def test_graphed_sampling_equals_cpu_sampling(truncation, capture_spy):
    model = build_language_model("qwen2")
    options = SamplingOptions(0.8, **truncation)
    expected = build_token_generator(model).generate_completions(PROMPTS, SEEDS, 20, 3, options, END_TOKENS)
    actual = build_token_generator(model.cuda()).generate_completions(PROMPTS, SEEDS, 20, 3, options, END_TOKENS)
    assert capture_spy.call_count == 1
    assert get_tokens(actual) == get_tokens(expected)


def test_sampler_with_large_vocabulary_is_capturable():
    device = torch.device("cuda", 0)
    sampler = TokenSampler(151_936, device)
    logits = torch.randn(32, 151_936, device=device) * 4
    seeds = split_seeds(range(32)).to(device)
    steps = torch.arange(32, device=device)

    def sample_tokens():
        return sampler.sample_tokens(logits, SamplingOptions(1.0, top_p=0.9), seeds, steps)[0]

    replay_step = decode_graph.capture_step(sample_tokens, device)
    steps += 1
    assert torch.equal(replay_step(), sample_tokens())


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "bf16"), (torch.float32, "bf16")])
def test_graph_is_reused_and_reads_updated_adapters(dtype, precision, capture_spy):
    model = build_language_model("qwen2", initializer_range=0.1).to("cuda", dtype)
    add_adapters(model, LoraConfig(rank=4), [])
    generator = build_token_generator(model, precision)
    initial_completions = generator.generate_completions(PROMPTS, SEEDS, 20)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    completions = generator.generate_completions(PROMPTS, SEEDS, 20)
    assert capture_spy.call_count == 1
    assert get_tokens(completions) != get_tokens(initial_completions)
    assert_matches_reference(model, completions, tolerance=0.1)


def test_generation_in_deterministic_mode_is_repeatable(capture_spy):
    generator = build_token_generator(build_language_model("llama").to("cuda", torch.bfloat16))
    torch.use_deterministic_algorithms(True)
    try:
        results = [generator.generate_completions(PROMPTS, SEEDS, 20, 4, SamplingOptions(1.0)) for _ in range(2)]
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert results[0] == results[1]


def test_host_read_during_capture_falls_back_to_eager_mode():
    """A failed capture could affect later tests, so it runs in a subprocess."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def assert_failed_capture_is_recoverable():
    model = build_language_model("gpt").cuda()
    original_sample_tokens = TokenSampler.sample_tokens

    def sample_tokens_with_host_read(sampler, logits, *arguments):
        logits.sum().item()
        return original_sample_tokens(sampler, logits, *arguments)

    with patch.object(TokenSampler, "sample_tokens", sample_tokens_with_host_read):
        with patch.object(static_decoder, "log") as log_spy:
            completions = build_token_generator(model).generate_completions(PROMPTS, SEEDS, 20)
        log_spy.warning.assert_called_once()
    assert_matches_reference(model, completions)
    assert torch.rand(4, device="cuda").isfinite().all()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    assert_failed_capture_is_recoverable()
