"""Identifying the sample for which a model's outputs or loss are not finite."""

import math
from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, count_rows, flatten_fields
from trainer_cli.errors import InputError, RunError, TrainerError, format_truncated_list


def compute_row_maxima(outputs: Tensor) -> Tensor:
    """Return each row's maximum, which is sufficient for `find_non_finite_rows`."""
    return outputs.reshape(len(outputs), -1).amax(1)


def find_non_finite_rows(outputs: Tensor) -> Tensor:
    """Return a boolean mask of the rows whose maximum is not finite.

    A single -inf is allowed, since a model may use it to mask a class.
    """
    return ~compute_row_maxima(outputs).isfinite()


def summarize_input_rows(values: Tensor) -> Tensor:
    """Return one value for each row, which is finite only if the full row is."""
    if values.ndim < 2 or not values.numel():
        return values.clone()
    if not values.is_floating_point():
        return values.new_zeros(len(values))
    return torch.linalg.vector_norm(values, math.inf, dim=tuple(range(1, values.ndim)))


def build_non_finite_error(batch: Batch, outputs: Any, first_id: int) -> TrainerError:
    """Return an error that names the first affected sample, and the field that caused it if there is one.

    Samples without an `id` field are numbered from `first_id`.
    """
    row_count = count_rows(batch)
    ids = batch.get("id", range(first_id, first_id + row_count))
    ids = ids.tolist() if isinstance(ids, Tensor) else list(ids)
    is_non_finite_output = torch.zeros(row_count, dtype=torch.bool)
    if has_row_count(outputs, row_count):
        is_non_finite_output = find_non_finite_rows(outputs).cpu()
    has_non_finite_outputs = bool(is_non_finite_output.any())
    subject = "The model's outputs are" if has_non_finite_outputs else "The loss is"
    fields = {key: value for key, value in flatten_fields(batch).items() if has_row_count(value, row_count)}
    # A model may mask NaN inputs, so if the outputs are finite, the target is the more likely cause.
    for key in sorted(fields, key=lambda key: (key == "target") == has_non_finite_outputs):
        is_non_finite_row = ~fields[key].reshape(row_count, -1).isfinite().all(1).cpu()
        if has_non_finite_outputs:
            is_non_finite_row &= is_non_finite_output
        if is_non_finite_row.any():
            sample_id = ids[int(is_non_finite_row.nonzero()[0])]
            return InputError(
                f"{subject} not finite for sample {sample_id}, whose `{key}` contains NaN or "
                "infinity. Correct or remove that sample."
            )
    if has_non_finite_outputs:
        samples = f"sample {ids[int(is_non_finite_output.nonzero()[0])]}"
    else:
        samples = f"the samples {format_truncated_list(ids)}"
    return RunError(f"{subject} not finite for {samples}. Check that data, or lower optimizer.lr.")


def has_row_count(value: Any, row_count: int) -> bool:
    """Return whether `value` is a tensor whose first dimension is `row_count`."""
    return isinstance(value, Tensor) and value.shape[:1] == (row_count,)
