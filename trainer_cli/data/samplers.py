"""Samplers, which select the rows of each epoch and their order."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_cli.config.schema import Count
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import (
    create_stable_rng,
    derive_seed,
    find_generators,
    fork_global_rngs,
    generate_permutation,
    seed_sample_rngs,
)

_BATCHES_PER_SORT_WINDOW = 50
_MAX_DRAWS_PER_ROW = 2000  # A sampler without `__len__` that yields more indices is considered infinite.


class EpochOrder(NamedTuple):
    """The row indices of one epoch."""

    indices: Tensor
    batch_sizes: list[int] | None = None  # Set only by a sampler that forms the batches itself.


@declare_capabilities(Capability.BUILT_IN)
class Sampler:
    """The base class of samplers, which returns the rows sequentially.

    Attributes:
        may_repeat: Whether an epoch can contain a row more than once.
        resamples: Whether, when it is configured as `data.sampler`, it can change the distribution of the samples.
        has_state: Whether it must be saved. If not, the order must depend only on the seed and the epoch.
    """

    may_repeat = False
    resamples = True
    has_state = False

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        """Initialize the sampler from the rows of `source` at `indices`. It is called once."""

    def get_epoch_length(self, row_count: int) -> int:
        """Return the number of samples in an epoch over the `row_count` bound rows. It is unused with `has_state`."""
        return row_count

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        """Return the order in which `epoch` reads the training rows at `indices`."""
        return EpochOrder(indices)


@declare_capabilities(Capability.BUILT_IN)
class ShuffleSampler(Sampler):
    """Return each row once per epoch, in random order."""

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        return EpochOrder(indices[generate_permutation(len(indices), seed, "order", epoch)])


@declare_capabilities(Capability.BUILT_IN)
class WeightedSampler(Sampler):
    """Draw an epoch's samples with replacement, with probabilities proportional to the field `key`."""

    may_repeat = True

    def __init__(self, key: str = "weight") -> None:
        self.key = key

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        weights = self._compute_weights(source.read_field_values(self.key, indices))
        if weights.shape != indices.shape or not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
            raise InputError(
                f"`{self.key}` must be finite and non-negative, with a positive sum; got {len(weights)} weights "
                f"from {weights.min(initial=np.inf):g} to {weights.max(initial=-np.inf):g}."
            )
        self._cumulative_weights = weights.cumsum()

    def _compute_weights(self, values: list[Any]) -> np.ndarray:
        try:
            return np.array([float(value) for value in values])
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"`{self.key}` must be a numeric scalar for each sample: {error}") from None

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        random_values = create_stable_rng(seed, "order", epoch).random_sample(len(indices))
        thresholds = random_values * self._cumulative_weights[-1]
        return EpochOrder(indices[np.searchsorted(self._cumulative_weights, thresholds, side="right")])


def _to_class_labels(values: list[Any], key: str, sampler_name: str) -> np.ndarray:
    """Return the values of the field `key` as an array. Raise `InputError` unless each is one class."""
    for array in map(np.asarray, values):
        if array.size != 1:
            raise InputError(f"`{key}` must be one class for each sample; got shape {array.shape}.")
    labels = np.array([np.asarray(value).item() for value in values])
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError(
            f"the `{sampler_name}` sampler requires classes, but `{key}` contains continuous values "
            f"such as {labels[labels % 1 != 0][0]:g}."
        )
    return labels


@declare_capabilities(Capability.BUILT_IN)
class BalancedSampler(WeightedSampler):
    """Draw an epoch's samples with replacement, so that all classes in the field `key` are equally likely."""

    def __init__(self, key: str = "target") -> None:
        self.key = key

    def _compute_weights(self, values: list[Any]) -> np.ndarray:
        labels = _to_class_labels(values, self.key, "balanced")
        _, class_indices, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
        return 1 / class_counts[class_indices]


@declare_capabilities(Capability.BUILT_IN)
class UndersamplingSampler(Sampler):
    """Return one class's samples once in `factor` epochs: `class_index` in the field `key`, or the most frequent."""

    def __init__(self, key: str = "target", factor: Count = 2, class_index: int | None = None) -> None:
        self.key = key
        self.factor = factor
        self.class_index = class_index

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        labels = _to_class_labels(source.read_field_values(self.key, indices), self.key, "undersample")
        classes, class_counts = np.unique(labels, return_counts=True)
        undersampled_class = classes[class_counts.argmax()] if self.class_index is None else self.class_index
        is_undersampled = torch.from_numpy(labels == undersampled_class)
        if not is_undersampled.any():
            raise InputError(
                f"class_index={self.class_index} is not in the training samples' `{self.key}`, which has the classes "
                f"{format_truncated_list(map(str, classes))}. Change class_index, or set data.sampler=null."
            )
        self._other_indices = indices[~is_undersampled]
        self._undersampled_indices = indices[is_undersampled]
        self._count_per_epoch = math.ceil(len(self._undersampled_indices) / self.factor)

    def get_epoch_length(self, row_count: int) -> int:
        return len(self._other_indices) + self._count_per_epoch

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        cycle, epoch_in_cycle = divmod(epoch, self.factor)
        permutation = generate_permutation(len(self._undersampled_indices), seed, "negatives", cycle)
        cycle_indices = self._undersampled_indices[permutation]
        # Rolling gives each epoch the same length: the last one of a cycle repeats a few samples of the first.
        selected_indices = cycle_indices.roll(-epoch_in_cycle * self._count_per_epoch)[: self._count_per_epoch]
        epoch_indices = torch.cat([self._other_indices, selected_indices])
        return EpochOrder(epoch_indices[generate_permutation(len(epoch_indices), seed, "order", epoch)])


@declare_capabilities(Capability.BUILT_IN)
class LengthGroupedSampler(Sampler):
    """Return each sample once per epoch, in batches of similar length in the field `key`, to minimize padding."""

    resamples = False

    def __init__(self, key: str = "input") -> None:
        self.key = key

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        self._batch_size = batch_size
        self._lengths = torch.tensor(source.read_field_values(self.key, indices, self._get_length))

    def _get_length(self, value: Any) -> int:
        if isinstance(value, dict):
            return self._get_length(next(iter(value.values())))
        if isinstance(value, tuple) and not isinstance(value[0], int | float | str):
            return self._get_length(value[0])
        try:
            return len(value)
        except TypeError:
            raise InputError(
                f"the field `{self.key}` has no length; got {type(value).__name__}. Set `key` to a sequence field."
            ) from None

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        # Sorting only within a window keeps the batches different in each epoch.
        shuffled_positions = generate_permutation(len(indices), seed, "order", epoch)
        windows = shuffled_positions.split(_BATCHES_PER_SORT_WINDOW * self._batch_size)
        positions = torch.cat([window[self._lengths[window].argsort(stable=True)] for window in windows])
        remainder_start = len(indices) // self._batch_size * self._batch_size
        batches = positions[:remainder_start].view(-1, self._batch_size)
        batches = batches[generate_permutation(len(batches), seed, "batches", epoch)]
        return EpochOrder(indices[torch.cat([batches.flatten(), positions[remainder_start:]])])


class TorchSampler(Sampler):
    """Adapts a DataLoader sampler, which yields indices into the full dataset, or lists of them as batches."""

    may_repeat = True
    has_state = True

    def __init__(self, sampler: Any) -> None:
        if getattr(sampler, "num_replicas", 1) != 1:
            raise InputError(
                f"{type(sampler).__name__} has num_replicas={sampler.num_replicas}, but the trainer splits each batch "
                "among the processes itself. Use a sampler that is not distributed."
            )
        self.sampler = sampler
        self._generators = find_generators(sampler)

    def __getattr__(self, name: str) -> Any:
        """Return the attribute `name` of the user's sampler, which a hook reaches as `train_dataloader.sampler`."""
        if name.startswith("__") or "sampler" not in vars(self):  # `copy` probes an empty instance.
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("sampler", "_generators", "_is_training_row"):
            vars(self)[name] = value
        else:
            setattr(self.sampler, name, value)

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        self._is_training_row = torch.zeros(len(source), dtype=torch.bool).index_fill_(0, indices, True)

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        with fork_global_rngs():
            seed_sample_rngs(derive_seed(seed, "order", epoch), self._generators)
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            if hasattr(self.sampler, "__len__"):
                max_count = 2 * len(self.sampler)
            else:
                max_count = _MAX_DRAWS_PER_ROW * len(self._is_training_row)
            sampled_items = list(itertools.islice(self.sampler, max_count + 1))
        if len(sampled_items) > max_count:
            raise InputError(
                f"{type(self.sampler).__name__} does not end after {max_count:,} items. A sampler must yield one epoch."
            )
        if sampled_items and np.ndim(sampled_items[0]):
            batches = [batch for batch in map(self._filter_training_rows, sampled_items) if len(batch)]
            return EpochOrder(torch.cat(batches or [indices[:0]]), [len(batch) for batch in batches])
        return EpochOrder(self._filter_training_rows(sampled_items))

    def _filter_training_rows(self, sampled_indices: Iterable[Any]) -> Tensor:
        """Return `sampled_indices` without the validation rows. Raise `InputError` for an index out of range."""
        indices = torch.tensor([int(index) for index in sampled_indices], dtype=torch.int64)
        row_count = len(self._is_training_row)
        invalid_indices = indices[(indices < 0) | (indices >= row_count)]
        if len(invalid_indices):
            raise InputError(
                f"{type(self.sampler).__name__} yields the index {invalid_indices[0]}, "
                f"but there are {row_count} samples."
            )
        return indices[self._is_training_row[indices]]
