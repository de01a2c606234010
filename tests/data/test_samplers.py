"""Built-in and torch samplers."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, build_test_runner, concatenate_batches, write_blobs
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli import ArrayRows
from trainer_cli.data.samplers import UndersamplingSampler

TORCH_SAMPLER = "data.sampler={type: RandomSampler, replacement: true}"


@pytest.fixture
def imbalanced_config(mlp_config):
    inputs, _ = write_blobs("train.npz", 1000)
    np.savez("train.npz", input=inputs, target=np.arange(1000) % 50 == 0, weight=np.arange(1000) < 3)


def test_balanced_sampler_equalizes_class_frequencies(imbalanced_config):
    loader = build_test_runner("data={sampler: balanced, test: null}").train_dataloader
    assert concatenate_batches(loader, "target").float().mean() == pytest.approx(0.5, abs=0.06)


def test_repeated_sample_is_augmented_independently(imbalanced_config):
    batches = list(
        build_test_runner("data={sampler: balanced, test: null, ops: [user_code.add_jitter]}").train_dataloader
    )
    assert max(Counter(concatenate_batches(batches, "id").tolist()).values()) > 9
    assert len(concatenate_batches(batches).unique(dim=0)) == 800


def test_weighted_sampler_skips_samples_with_zero_weight(imbalanced_config):
    loader = build_test_runner("data={sampler: weighted, test: null, val_fraction: null}").train_dataloader
    assert set(concatenate_batches(loader, "id").tolist()) == {0, 1, 2}


@given(st.lists(st.booleans(), max_size=30).map(lambda labels: [*labels, False]), st.integers(1, 5), st.integers(0, 2))
def test_undersampling_yields_positives_in_each_epoch_and_negatives_in_each_cycle(labels, factor, cycle):
    sampler = UndersamplingSampler(factor=factor, class_index=0)
    indices = torch.arange(len(labels))
    sampler.bind_source(ArrayRows({"id": indices.numpy(), "target": np.array(labels)}), indices, 4)
    orders = [sampler.get_epoch_order(indices, 0, cycle * factor + epoch).indices.tolist() for epoch in range(factor)]
    assert set().union(*orders) == set(range(len(labels)))
    for order in orders:
        assert len(order) == len(set(order)) == sampler.get_epoch_length(len(labels))
        assert sum(labels[index] for index in order) == sum(labels)
        assert len(order) - sum(labels) < labels.count(False) / factor + 1


@pytest.mark.parametrize("split", ["val_fraction: 0.2", "val_fraction: null, folds: 2"])
def test_undersampled_run_has_the_planned_steps_and_resumes_exactly(imbalanced_config, split):
    settings = f"data={{sampler: {{type: undersample, factor: 20}}, test: null, {split}}}"
    loader = assert_resumes_exactly(settings, stops=(5,)).train_dataloader
    assert len(list(loader.iterate_batches(1))) == loader.steps_per_epoch < 5


def test_undersampling_rejects_an_unknown_class(cli, mlp_config):
    error = cli("train", "data.sampler={type: undersample, class_index: 7}", code=2).err
    assert "class_index=7 is not in the training samples' `target`" in error


def test_torch_sampler_never_yields_validation_rows(mlp_config):
    runner = build_test_runner(TORCH_SAMPLER)
    validation_ids = set(concatenate_batches(runner.val_dataloader, "id").tolist())
    for epoch in range(5):
        training_ids = concatenate_batches(runner.train_dataloader.iterate_batches(epoch), "id").tolist()
        assert validation_ids.isdisjoint(training_ids)


def test_torch_sampler_resumes_exactly(mlp_config):
    assert_resumes_exactly(TORCH_SAMPLER, stops=(2, 4))
