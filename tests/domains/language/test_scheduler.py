"""With continuous batching, a completion does not depend on the other sequences in its batch."""

import pytest
import torch
from generation_helpers import build_language_model, build_token_generator, generate_prompts, get_tokens
from simulated_cuda import cuda_device  # noqa: F401

from trainer_cli.domains.language.generation import running_batch
from trainer_cli.domains.language.generation.running_batch import GenerationJob
from trainer_cli.domains.language.generation.sampling import SamplingOptions

PROMPTS = generate_prompts([1, 9, 0, 3, 14, 2], prefix_length=3)
OPTIONS = [SamplingOptions(), SamplingOptions(1.0, top_k=20), SamplingOptions(0.7, top_p=0.9)] * 2
TOKEN_LIMITS = [12, 3, 7, 10, 2, 9]


def raise_error(error):
    raise error


def run_staggered_jobs(generator, max_batch_size=4):
    """Start one job at each step. Return the completions, and the size of each step's batches."""
    completions = [
        generator.create_completions([prompt], [seed], token_limit, 1)[0]
        for seed, (prompt, token_limit) in enumerate(zip(PROMPTS, TOKEN_LIMITS, strict=True))
    ]
    batch_sizes = []
    with generator.open_scheduler((), max_batch_size) as scheduler:
        for completion, options in zip(completions, OPTIONS, strict=True):
            scheduler.add_job(GenerationJob(completion, options, lambda: None, raise_error))
            batch_sizes.append(scheduler.run_step())
        while not scheduler.is_idle:
            batch_sizes.append(scheduler.run_step())
    return completions, batch_sizes


def generate_separately(generator):
    return [
        generator.generate_completions([prompt], [seed], token_limit, options=options)[0]
        for seed, (prompt, token_limit, options) in enumerate(zip(PROMPTS, TOKEN_LIMITS, OPTIONS, strict=True))
    ]


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Make the cache grow during a test, and prefill in several chunks."""
    monkeypatch.setattr(running_batch, "_MIN_CACHE_LENGTH", 4)
    monkeypatch.setattr(running_batch, "_PREFILL_CHUNK_LENGTH", 5)


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("gpt", {"window_length": 12}), ("gemma2", {}), ("t5", {"decoder_start_token": 2})],
)
def test_staggered_jobs_equal_separate_generations(name, options):
    generator = build_token_generator(build_language_model(name), **options)
    completions, batch_sizes = run_staggered_jobs(generator, max_batch_size=3)
    assert get_tokens(completions) == get_tokens(generate_separately(generator))
    assert max(map(sum, batch_sizes)) == 3


def test_next_turn_prefills_only_its_new_tokens():
    model = build_language_model("llama")
    generator = build_token_generator(model)
    input_lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: input_lengths.append(inputs[0].shape[1]))
    prompt = PROMPTS[1]
    with generator.open_scheduler((), 1) as scheduler:
        for _ in range(2):
            input_lengths.clear()
            (completion,) = generator.create_completions([prompt], [0], 4, 1)
            scheduler.add_job(GenerationJob(completion, SamplingOptions(), lambda: None, raise_error))
            while not scheduler.is_idle:
                scheduler.run_step()
            prompt = [*prompt, *completion.tokens, 5, 6]
    assert input_lengths == [2, 1, 1, 1, 1]
    assert completion.tokens == generator.generate_completions([completion.prompt_tokens], [0], 4)[0].tokens


def test_jobs_wait_while_the_cache_budget_is_used(monkeypatch):
    monkeypatch.setattr(running_batch, "compute_cache_token_budget", lambda *_: 32)
    generator = build_token_generator(build_language_model("llama"))
    completions, batch_sizes = run_staggered_jobs(generator)
    assert get_tokens(completions) == get_tokens(generate_separately(generator))
    assert max(map(sum, batch_sizes)) == 2


def test_graphed_steps_equal_cpu_generation(cuda_device, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(running_batch, "_MIN_CACHE_LENGTH", 32)
    model = build_language_model("gpt")
    expected_tokens = get_tokens(generate_separately(build_token_generator(model)))
    model.to(torch.device("cuda"))
    replayed_graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed_graphs.append(graph) or replay(graph))
    completions, _ = run_staggered_jobs(build_token_generator(model))
    assert get_tokens(completions) == expected_tokens
    assert "Disabled" not in capsys.readouterr().err
    assert len(replayed_graphs) > len(set(replayed_graphs))
