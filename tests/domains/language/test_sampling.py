"""The distribution of the sampled tokens."""

import math

import pytest
import torch

from trainer_cli import InputError
from trainer_cli.domains.language.generation.sampling import SamplingOptions, TokenSampler, split_seeds

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])
SAMPLE_COUNT = 40_000


def sample_tokens(options, seeds=range(SAMPLE_COUNT), steps=None, probabilities=PROBABILITIES):
    sampler = TokenSampler(len(probabilities), torch.device("cpu"))
    steps = torch.zeros(len(seeds), dtype=torch.long) if steps is None else steps
    return sampler.sample_tokens(probabilities.log().expand(len(seeds), -1), options, split_seeds(seeds), steps)


def assert_frequencies_match(tokens, weights):
    """Apply a chi-squared test with a threshold of five standard deviations."""
    expected_counts = len(tokens) * weights / weights.sum()
    counts = tokens.bincount(minlength=len(weights))
    is_possible = weights > 0
    assert counts[~is_possible].sum() == 0
    degrees_of_freedom = is_possible.sum().item() - 1
    statistic = ((counts - expected_counts) ** 2 / expected_counts)[is_possible].sum().item()
    assert statistic <= degrees_of_freedom + 5 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        (SamplingOptions(), [0, 1, 0, 0, 0]),
        (SamplingOptions(1.0), [5, 40, 10, 25, 20]),
        (SamplingOptions(0.5), [25, 1600, 100, 625, 400]),
        (SamplingOptions(1.0, top_k=2), [0, 40, 0, 25, 0]),
        (SamplingOptions(1.0, top_k=9), [5, 40, 10, 25, 20]),
        (SamplingOptions(1.0, top_p=0.7), [0, 40, 0, 25, 20]),
        (SamplingOptions(1.0, top_p=1e-20), [0, 1, 0, 0, 0]),
        (SamplingOptions(1.0, top_k=3, top_p=0.7), [0, 40, 0, 25, 0]),
    ],
)
def test_token_frequencies_follow_sampling_options(options, weights):
    assert_frequencies_match(sample_tokens(options)[0], torch.tensor(weights).float())


def test_consecutive_steps_of_one_seed_are_independent():
    tokens, _ = sample_tokens(SamplingOptions(1.0), [7] * SAMPLE_COUNT, torch.arange(SAMPLE_COUNT))
    assert_frequencies_match(tokens[::2] * 5 + tokens[1::2], PROBABILITIES.outer(PROBABILITIES).flatten())


def test_rare_tokens_of_large_vocabulary_have_expected_total_frequency():
    probabilities = torch.cat([torch.tensor([0.9]), torch.full((2000,), 0.1 / 2000)])
    tokens, _ = sample_tokens(SamplingOptions(1.0), range(4000), probabilities=probabilities)
    assert_frequencies_match((tokens > 0).long(), torch.tensor([0.9, 0.1]))


def test_log_probability_includes_temperature_but_not_truncation():
    tokens, log_probabilities = sample_tokens(SamplingOptions(0.5, top_k=2), range(20))
    torch.testing.assert_close(log_probabilities.exp(), (PROBABILITIES**2 / (PROBABILITIES**2).sum())[tokens])


def test_outputs_beyond_vocabulary_are_never_sampled():
    sampler = TokenSampler(2, torch.device("cpu"))
    tokens, _ = sampler.sample_tokens(
        torch.tensor([[0.0, 1.0, 9.0]]), SamplingOptions(), split_seeds([0]), torch.zeros(1)
    )
    assert tokens.tolist() == [1]


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", -1), ("temperature", math.nan), ("top_k", 0), ("top_p", 0)]
)
def test_invalid_option_is_rejected_with_its_value(name, value):
    with pytest.raises(InputError, match=f"{name}={value}"):
        SamplingOptions(**{name: value})
