"""Checks that splitting a batch over micro-batches and ranks preserves the update of the global batch."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from trainer_cli.builders.dry_run import (
    annotate_errors,
    compute_training_losses,
    copy_and_prepare_batch,
    discard_side_effects,
)
from trainer_cli.data.batch import Batch, count_rows, find_unsplittable_reason, select_rows
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.errors import InputError
from trainer_cli.models.ensemble import BatchSlice
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import find_generators, seed_sample_rngs

# A stochastic loss counts as different if the difference exceeds this many standard deviations over this many trials.
_STOCHASTIC_TRIAL_COUNT = 8
_MAX_STANDARD_DEVIATIONS = 6
_HINT = (
    "If it compares samples with each other, set `mixes_samples = True` on the task. If it is a sum, make it a mean. "
    "If it is a mean over items other than samples, return their count from the task's `weight`. If each "
    "part should use its own rows, as is usual for a load-balancing term, set train.allow: [local_loss]."
)


class LossMismatchError(InputError):
    """The loss of a batch differs from the weighted mean of its halves' losses."""


def check_batch_divisible(batch: Batch) -> None:
    """Raise `InputError` if `batch` cannot be split by rows."""
    if reason := find_unsplittable_reason(batch, count_rows(batch)):
        raise InputError(
            f"train.micro_batch_size cannot split a batch of {count_rows(batch):,} rows, because {reason}."
        )


def check_loss_decomposable(
    forward_pass: ForwardPass, batch: Batch, tracks_batch_statistics: bool, step: int | None = None
) -> None:
    """Raise `InputError` if the loss of `batch` differs from the weighted mean of its halves' losses.

    Other reported values that differ are logged. A model with `tracks_batch_statistics`, such as one with batch
    norm, runs in eval mode. During training, pass the `step`: only the loss is compared, with a wider tolerance.
    """
    row_count = count_rows(batch)
    if row_count < 2 or find_unsplittable_reason(batch, row_count):
        return
    half_batches = [select_rows(batch, slice(row_count // 2)), select_rows(batch, slice(row_count // 2, None))]

    def compute_trials(micro_batches: list[Batch], seeds: range) -> list[dict[str, float]]:
        with annotate_errors(micro_batches[0]), torch.set_grad_enabled(step is None or torch.is_grad_enabled()):
            return [
                _compute_weighted_means(forward_pass, micro_batches, seed, tracks_batch_statistics) for seed in seeds
            ]

    full_trials = compute_trials([batch], range(2))
    trial_count = 1 if full_trials[0] == full_trials[1] else _STOCHASTIC_TRIAL_COUNT
    full_trials += compute_trials([batch], range(2, trial_count))
    split_trials = compute_trials(half_batches, range(trial_count))
    relative_tolerance = 1e-4 if forward_pass.precision == "fp32" else 2e-2
    absolute_tolerance = 1e-7
    if step is not None:  # Rounding errors are a larger fraction of a loss that has converged.
        absolute_tolerance = relative_tolerance / 10
        relative_tolerance *= 10
    mismatches = {
        name: description
        for name in full_trials[0]
        if (description := _describe_mismatch(name, full_trials, split_trials, relative_tolerance, absolute_tolerance))
    }
    loss_mismatch = mismatches.pop("loss", None)
    terms = "; ".join(f"`{name}` is {description}" for name, description in mismatches.items())
    if loss_mismatch:
        details = f" ({terms})" if terms else ""
        subject = "The loss" if step is None else f"At step {step:,}, the loss"
        raise LossMismatchError(
            f"{subject} is {loss_mismatch}{details}, so micro-batches or processes would change it. {_HINT}"
        )
    if terms and step is None:
        log.info(f"Each micro-batch or process computes these logged values from its own rows: {terms}.")


def _describe_mismatch(
    name: str,
    full_trials: list[dict[str, float]],
    split_trials: list[dict[str, float]],
    relative_tolerance: float,
    absolute_tolerance: float,
) -> str | None:
    """Return both means of the value `name`, if they differ by more than rounding and randomness explain."""
    full_values = [trial.get(name, math.nan) for trial in full_trials]
    split_values = [trial.get(name, math.nan) for trial in split_trials]
    if not all(map(math.isfinite, (*full_values, *split_values))):
        return None
    full_mean = statistics.fmean(full_values)
    split_mean = statistics.fmean(split_values)
    noise_tolerance = _MAX_STANDARD_DEVIATIONS * max(statistics.pstdev(full_values), statistics.pstdev(split_values))
    tolerance = relative_tolerance * max(abs(full_mean), abs(split_mean)) + noise_tolerance + absolute_tolerance
    if abs(full_mean - split_mean) <= tolerance:
        return None
    return f"{full_mean:.5g} for a batch and {split_mean:.5g} for its halves"


def _compute_weighted_means(
    forward_pass: ForwardPass, micro_batches: list[Batch], seed: int, tracks_batch_statistics: bool
) -> dict[str, float]:
    """Return the mean over `micro_batches` of the loss, and of each other value that the task reports."""
    sums: dict[str, float] = defaultdict(float)
    weight_sum = 0.0
    offsets = [0, *itertools.accumulate(map(count_rows, micro_batches))]
    for index, micro_batch in enumerate(micro_batches):
        micro_batch_seed = 2 * seed + index
        with (
            discard_side_effects(forward_pass, micro_batch_seed),
            _use_batch_slice(forward_pass, BatchSlice(offsets[index], offsets[index + 1], offsets[-1])),
        ):
            seed_sample_rngs(micro_batch_seed, find_generators([forward_pass.model, forward_pass.task]))
            forward_pass.modes.train(not tracks_batch_statistics)
            _disable_batch_norm_and_dropout(forward_pass.model)
            weight = float(forward_pass.task.weight(copy_and_prepare_batch(forward_pass, micro_batch)))
            if weight:
                for name, value in compute_training_losses(forward_pass, micro_batch, {}).items():
                    sums[name] += weight * float(value)
            weight_sum += weight
    return {name: value / weight_sum for name, value in sums.items()}


@contextmanager
def _use_batch_slice(forward_pass: ForwardPass, batch_slice: BatchSlice) -> Iterator[None]:
    """Set `forward_pass.batch_slice` as a step does, since an ensemble assigns rows to its networks by index."""
    forward_pass.batch_slice = batch_slice
    try:
        yield
    finally:
        forward_pass.batch_slice = None


def _disable_batch_norm_and_dropout(model: nn.Module) -> None:
    """Disable the batch norm and dropout layers of `model`, so that neither affects the loss comparison."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm | _DropoutNd):
            layer.training = False
        if isinstance(layer, _BatchNorm) and layer.running_mean is None:
            vars(layer)["forward"] = lambda values: values
