"""Keyed random numbers."""

import torch

from trainer_cli.utils.randomness import SampleRng


def test_sample_rng_is_uniform():
    values = SampleRng(5, torch.arange(20_000)).draw_uniform(3)
    assert (values.histc(10, 0, 1) / 6000 - 1).abs().max() < 0.05


def test_sample_rng_is_uncorrelated_across_draws_and_samples():
    values = SampleRng(5, torch.arange(20_000)).draw_uniform(3)
    assert (torch.cat([values, values.roll(1, 1)]).corrcoef() - torch.eye(6)).abs().max() < 0.03
