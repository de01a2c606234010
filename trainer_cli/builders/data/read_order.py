"""Detecting a dataset whose samples depend on those read before them, as with a vocabulary that grows on each read."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer_cli.builders.data.module import DataModule
from trainer_cli.data.dataset_watcher import DatasetWatcher
from trainer_cli.data.sources.dataset import DatasetSource
from trainer_cli.errors import InputError
from trainer_cli.state.snapshot import digest_contents
from trainer_cli.state.state_methods import find_state_methods
from trainer_cli.utils.randomness import find_generators, fork_global_rngs, seed_sample_rngs

_COMPARED_SAMPLE_COUNT = 6


def check_read_order_independence(data: DataModule) -> None:
    """Raise `InputError` if reading the training dataset changes its other samples, and no `state_dict` saves that.

    Call it after the fingerprints are computed, which a cache would change, and before any other sample is read.
    """
    source = data.sources["train"]
    if "unsaved_data_state" in data.config.train.allow or not isinstance(source, DatasetSource):
        return
    if source.is_stream or find_state_methods(source.dataset):
        return
    attribute_name = None
    with fork_global_rngs(), suppress(Exception):  # A sampler may avoid the indices that cannot be read.
        attribute_name = _find_order_dependence(source)
    if attribute_name:
        raise InputError(
            f"Reading a sample changes {attribute_name}, and the samples depend on the order in which they are read. "
            "A resumed run, a test set and a loaded model would each get other values. Compute that state in the "
            "constructor. If it should change during training, define the dataset's `state_dict` and "
            "`load_state_dict`, or set train.allow: [unsaved_data_state]."
        )


def _find_order_dependence(source: DatasetSource) -> str | None:
    """Return an attribute that reading changes, if a second instance that reads in reverse gets other samples."""
    dataset = source.dataset
    if not DatasetWatcher(dataset).objects:
        return None
    first_index, *indices = dict.fromkeys(np.linspace(0, len(dataset) - 1, _COMPARED_SAMPLE_COUNT, dtype=int).tolist())
    first_digests = _digest_samples(dataset, [first_index])  # The first read may open files.
    watcher = DatasetWatcher(dataset)
    digests = _digest_samples(dataset, indices)
    attribute_name = watcher.find_change()
    if not attribute_name:
        return None
    second_dataset = source.create_fresh_dataset()
    is_reproducible = _digest_samples(second_dataset, [first_index]) == first_digests
    return attribute_name if is_reproducible and _digest_samples(second_dataset, reversed(indices)) != digests else None


def _digest_samples(dataset: Any, indices: Iterable[int]) -> dict[int, list[str | None]]:
    generators = find_generators(dataset)
    digests = {}
    for index in indices:
        seed_sample_rngs(index, generators)
        digests[index] = [_digest_leaf(leaf) for leaf in tree_leaves(dataset[index])]
    return digests


def _digest_leaf(leaf: Any) -> str | None:
    if isinstance(leaf, Tensor):
        return digest_contents(leaf.cpu())
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return digest_contents(leaf)
    return repr(leaf) if isinstance(leaf, int | float | str | np.generic) else None
