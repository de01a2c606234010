"""Detection of a model whose output for a sample depends on the other samples of its batch in evaluation mode."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainer_cli.builders.dry_run import copy_and_prepare_batch
from trainer_cli.builders.parameter_accounting import has_user_forward
from trainer_cli.data.batch import Batch, count_rows, find_unsplittable_reason, map_tensors, select_rows
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.modes import find_batch_norms
from trainer_cli.execution.trial_step import discard_side_effects
from trainer_cli.utils.randomness import fork_global_rngs

_MAX_ROW_COUNT = 7
_MIN_ROW_COUNT = 3


def detect_batch_dependence(forward_pass: ForwardPass, batch: Batch) -> bool:
    """Return whether replacing some rows of `batch` changes the outputs for the others, in evaluation mode.

    The compared batches have equal shapes and padding. The result is False if the model cannot run on them.
    """
    model = forward_pass.model
    uses_batch_statistics = any(not norm.track_running_stats for norm in find_batch_norms(model))
    if forward_pass.task.mixes_samples or not (uses_batch_statistics or has_user_forward(model)):
        return False
    if find_unsplittable_reason(batch, count_rows(batch)):
        return False
    max_row_count = min(count_rows(batch), _MAX_ROW_COUNT)
    # Two sizes are tried, since one may equal the length of another axis of the outputs.
    row_counts = [count for count in (max_row_count, max_row_count - 1) if count >= _MIN_ROW_COUNT]
    results = []
    with discard_side_effects(forward_pass), forward_pass.use_evaluation_mode(), suppress(Exception):
        for row_count in row_counts:
            results.append(_has_changed_outputs(forward_pass, select_rows(batch, slice(row_count))))
    return any(results)


def _has_changed_outputs(forward_pass: ForwardPass, batch: Batch) -> bool:
    """Return whether the outputs for the first half of `batch` change reproducibly with its second half."""
    row_count = count_rows(batch)
    kept_count = (row_count + 1) // 2
    kept_rows = list(range(kept_count))
    first_rows = kept_rows + [0] * (row_count - kept_count)
    second_rows = list(range(row_count))
    if _may_have_padding(batch):  # With the same set of rows, a model that trims the padding trims both alike.
        second_rows = kept_rows + [kept_count - 1] * (row_count - kept_count)
    outputs = [_compute_outputs(forward_pass, batch, rows) for rows in (first_rows, second_rows, first_rows)]
    tolerance = 1e-3 if forward_pass.precision == "fp32" else 3e-2
    for first, second, repeated in zip(*outputs, strict=True):
        has_one_batch_axis = first.shape[:1] == (row_count,) and row_count not in first.shape[1:]
        if not (has_one_batch_axis and first.shape == second.shape == repeated.shape):
            continue
        expected = first[:kept_count]
        is_reproducible = _is_close(repeated[:kept_count], expected, tolerance / 10)
        if is_reproducible and not _is_close(second[:kept_count], expected, tolerance):
            return True
    return False


def _may_have_padding(batch: Batch) -> bool:
    """Return whether the inputs may be sequences: they have tokens, lengths, a mask or the shape (N, T, C)."""
    inputs = {key: value for key, value in batch.items() if key not in ("id", "target")}
    return any(not tensor.is_floating_point() or tensor.ndim == 3 for tensor in _list_tensors(inputs))


def _compute_outputs(forward_pass: ForwardPass, batch: Batch, rows: list[int]) -> list[Tensor]:
    """Return the model's floating-point outputs for the batch that consists of `rows`."""
    with fork_global_rngs(0, forward_pass.group.device):
        outputs = forward_pass.compute_outputs(copy_and_prepare_batch(forward_pass, _gather_rows(batch, rows)))
    return [tensor.detach().float().clone() for tensor in _list_tensors(outputs) if tensor.is_floating_point()]


def _gather_rows(tree: Any, rows: list[int]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _gather_rows(value, rows) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(_gather_rows(value, rows) for value in tree)
    return [tree[row] for row in rows] if isinstance(tree, list) else tree[rows]


def _list_tensors(tree: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether the tensors differ by at most `tolerance` times the largest finite magnitude in `expected`."""
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
