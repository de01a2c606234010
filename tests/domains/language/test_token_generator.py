"""Decoding from the preallocated cache, compared with uncached forward passes."""

from collections import Counter
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from generation_helpers import (
    assert_matches_reference,
    build_language_model,
    build_token_generator,
    generate_prompts,
    get_tokens,
)
from hypothesis import given, strategies
from simulated_cuda import simulate_cuda
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_cli.domains.language.generation import decode_graph, static_decoder, token_generator
from trainer_cli.domains.language.generation.general_decoder import GeneralDecoder
from trainer_cli.domains.language.generation.sampling import SamplingOptions
from trainer_cli.domains.language.generation.token_generator import derive_prompt_seeds
from trainer_cli.domains.language.models.families import STANDARD_ATTENTION_FAMILIES

PROMPTS = generate_prompts([1, 5, 9, 30], prefix_length=3)
SEEDS = range(len(PROMPTS))
END_TOKENS = range(1, 330, 12)
SAMPLING = SamplingOptions(temperature=0.8)


@pytest.fixture
def forbid_general_decoder(monkeypatch):
    monkeypatch.setattr(GeneralDecoder, "_iterate_batch_steps", Mock(side_effect=AssertionError))


@pytest.fixture
def capture_spy(monkeypatch):
    """Replace CUDA graph capture with a warm-up step, whose replay runs the step again."""

    def capture_step(run_step, device):
        run_step()
        return run_step

    spy = Mock(side_effect=capture_step)
    monkeypatch.setattr(decode_graph, "capture_step", spy)
    return spy


def record_input_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.usefixtures("forbid_general_decoder")
@pytest.mark.parametrize("name", ["gpt", "rotary_gpt", *STANDARD_ATTENTION_FAMILIES])
def test_cached_decoding_matches_uncached_forward_pass(name):
    model = build_language_model(name)
    completions = build_token_generator(model).generate_completions(PROMPTS, SEEDS, 8, 2, SAMPLING, END_TOKENS)
    assert_matches_reference(model, completions, SAMPLING.temperature)


@pytest.mark.usefixtures("forbid_general_decoder")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {}),
        ("phi3", {}),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}),
        *((family, {"use_sliding_window": True, "max_window_layers": 1}) for family in ("qwen2", "qwen3")),
        ("smollm3", {"use_sliding_window": True, "no_rope_layers": [0, 1]}),
    ],
)
def test_cached_decoding_applies_sliding_window(family, options):
    model = build_language_model(family, sliding_window=5, **options)
    assert_matches_reference(model, build_token_generator(model).generate_completions(PROMPTS, SEEDS, 8))


def test_length_dependent_rope_uses_general_decoder(monkeypatch):
    monkeypatch.setattr(static_decoder.StaticDecoder, "decode_completions", Mock(side_effect=AssertionError))
    model = build_language_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert_matches_reference(model, build_token_generator(model).generate_completions(PROMPTS, SEEDS, 4))


@given(
    lengths=strategies.lists(strategies.integers(1, 12), min_size=1, max_size=5),
    prefix_length=strategies.integers(0, 6),
    samples_per_prompt=strategies.integers(1, 3),
)
def test_chunked_prefill_and_cache_growth_preserve_results(lengths, prefix_length, samples_per_prompt, monkeypatch):
    monkeypatch.setattr(static_decoder, "_MAX_PREFILL_CHUNK_LENGTH", 4)
    monkeypatch.setattr(static_decoder, "_CACHE_LENGTH_MULTIPLE", 2)
    model = build_language_model("rotary_gpt")
    prompts = generate_prompts(lengths, prefix_length)
    completions = build_token_generator(model).generate_completions(
        prompts, range(len(prompts)), 10, samples_per_prompt, SAMPLING, END_TOKENS
    )
    assert_matches_reference(model, completions, SAMPLING.temperature)


def test_completion_stops_at_first_end_token_or_at_limit():
    generator = build_token_generator(build_language_model("gpt"))
    completions = generator.generate_completions(PROMPTS, SEEDS, 10, 4, SAMPLING, END_TOKENS)
    assert {completion.has_ended for completion in completions} == {True, False}
    for completion in completions:
        assert set(completion.content_tokens).isdisjoint(END_TOKENS)
        assert completion.tokens[-1] in END_TOKENS if completion.has_ended else len(completion.tokens) == 10


def test_shared_prefix_and_repeated_prompts_are_prefilled_once():
    model = build_language_model("llama")
    input_shapes = record_input_shapes(model)
    build_token_generator(model).generate_completions(generate_prompts([5, 5], 20), [0, 1], 2, 8, SAMPLING)
    assert input_shapes == [(1, 20), (2, 4), (16, 1), (16, 1)]


def test_sample_does_not_depend_on_batch_or_sample_count():
    generator = build_token_generator(build_language_model("gpt"))
    batched_completions = generator.generate_completions(PROMPTS, SEEDS, 8, 3, SAMPLING)
    single_completions = generator.generate_completions(PROMPTS[2:3], [2], 8, 2, SAMPLING)
    assert get_tokens(single_completions) == get_tokens(batched_completions[6:8])
    assert len({tuple(tokens) for tokens in get_tokens(batched_completions)}) == len(batched_completions)


def test_prompt_seeds_depend_on_seed_tokens_and_occurrence_only():
    seeds = derive_prompt_seeds([[5], [6], [5]], seed=3)
    assert len({*seeds, *derive_prompt_seeds([[5], [6], [5]], seed=4)}) == 6
    assert derive_prompt_seeds([[5], [5]], seed=3) == [seeds[0], seeds[2]]


def test_sliding_context_continues_cached_decoding_with_same_samples():
    model = build_language_model("gpt")
    cached_completions = build_token_generator(model, window_length=10).generate_completions(
        PROMPTS, SEEDS, 12, 1, SAMPLING
    )
    model.forward = model.forward  # An instance-level `forward` disables the cache.
    uncached_completions = build_token_generator(model, window_length=10).generate_completions(
        PROMPTS, SEEDS, 12, 1, SAMPLING
    )
    assert get_tokens(cached_completions) == get_tokens(uncached_completions)
    assert {len(completion.tokens) for completion in cached_completions} == {12}


def test_completion_stops_at_max_length():
    generator = build_token_generator(build_language_model("gpt2", n_positions=33), max_length=33)
    assert [len(tokens) for tokens in get_tokens(generator.generate_completions(PROMPTS, SEEDS, 24))] == [24, 24, 22, 1]


@pytest.mark.parametrize("name", ["rotary_gpt", "qwen3", "olmo2"])
def test_graph_path_on_simulated_device_equals_cpu(name, capture_spy):
    model = build_language_model(name)
    expected = build_token_generator(model).generate_completions(PROMPTS, SEEDS, 12, 3, SAMPLING, END_TOKENS)
    with simulate_cuda():
        generator = build_token_generator(model.to("cuda"))
        actual = generator.generate_completions(PROMPTS, SEEDS, 12, 3, SAMPLING, END_TOKENS)
    assert capture_spy.call_count == 1
    assert get_tokens(actual) == get_tokens(expected)


def test_graph_is_reused_until_a_parameter_is_replaced(capture_spy):
    with simulate_cuda():
        model = build_language_model("gpt").to("cuda")
        generator = build_token_generator(model)
        generator.generate_completions(PROMPTS, SEEDS, 8)
        model.norm.bias.data.add_(1.0)
        completions = generator.generate_completions(PROMPTS[::-1], SEEDS, 9)
        assert capture_spy.call_count == 1
        assert_matches_reference(model, completions)
        model.norm.bias.data = model.norm.bias.data + 1.0
        generator.generate_completions(PROMPTS, SEEDS, 8)
    assert capture_spy.call_count == 2


def test_model_with_forward_hook_is_not_captured(capture_spy):
    with simulate_cuda():
        model = build_language_model("llama").to("cuda")
        input_shapes = record_input_shapes(model)
        build_token_generator(model).generate_completions(PROMPTS, SEEDS, 8)
    assert not capture_spy.called
    assert input_shapes.count((len(PROMPTS), 1)) == 8


def capture_stale_step(run_step, device):
    stale_logits = run_step()
    return lambda: stale_logits


@pytest.mark.parametrize(
    ("capture_step", "reason"),
    [(capture_stale_step, "logits differ"), (Mock(side_effect=RuntimeError("capture failed")), "capture failed")],
)
def test_faulty_graph_falls_back_to_eager_mode_with_one_warning(capture_step, reason, monkeypatch):
    log_spy = Mock()
    monkeypatch.setattr(decode_graph, "capture_step", capture_step)
    monkeypatch.setattr(static_decoder, "log", log_spy)
    with simulate_cuda():
        model = build_language_model("gpt").to("cuda")
        generator = build_token_generator(model)
        for _ in range(2):
            assert_matches_reference(model, generator.generate_completions(PROMPTS, SEEDS, 8))
    log_spy.warning.assert_called_once()
    assert reason in log_spy.warning.call_args.args[0]


@pytest.mark.parametrize("name", ["rotary_gpt", "gpt2", "qwen2"])
def test_decode_step_transfers_nothing_between_host_and_device(name, capture_spy):
    with simulate_cuda():
        generator = build_token_generator(build_language_model(name).to("cuda"))
        generator.generate_completions(PROMPTS, SEEDS, 8, options=SamplingOptions(1.0, top_k=50, top_p=0.9))
        run_step = capture_spy.call_args.args[0]
        with torch.no_grad(), generator._static_decoder.model.enable_cached_attention(), TransferRecorder() as recorder:
            run_step()
    assert recorder.function_names == []


class TransferRecorder(torch.overrides.TorchFunctionMode):
    TRANSFERS = frozenset(
        {"item", "tolist", "cpu", "nonzero", "tensor", "as_tensor", "__bool__", "__int__", "__rpow__"}
    )

    def __init__(self):
        super().__init__()
        self.function_names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.TRANSFERS:
            self.function_names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt"])
def test_bf16_generation_casts_each_weight_once_and_has_the_outputs_of_autocast(name, monkeypatch):
    model = build_language_model(name)
    weight_addresses = {weight.data_ptr() for weight in model.parameters() if weight.ndim == 2}
    cast_counts = Counter()

    class CastCounter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten._to_copy.default and args[0].data_ptr() in weight_addresses:
                cast_counts[args[0].data_ptr()] += 1
            return operation(*args, **kwargs or {})

    with CastCounter():
        completions = build_token_generator(model, "bf16").generate_completions(PROMPTS, SEEDS, 4)
    assert set(cast_counts.values()) == {1}
    monkeypatch.setattr(token_generator, "cache_weight_casts", nullcontext)
    assert completions == build_token_generator(model, "bf16").generate_completions(PROMPTS, SEEDS, 4)
