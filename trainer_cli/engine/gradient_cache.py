"""Gradient caching (Gao et al., 2021): micro-batches for a loss that compares the samples of the full batch.

Each micro-batch runs once to collect the outputs, and once more to backpropagate the loss's gradient for its outputs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.engine.forward import ForwardPass, ReportedValues
from trainer_cli.engine.micro_batches import MicroBatch
from trainer_cli.utils.randomness import fork_global_rngs, get_global_rng_state, set_global_rng_state


def concatenate_outputs(outputs: Sequence[Tensor], micro_batches: Sequence[MicroBatch], batch: Batch) -> Tensor:
    """Return the outputs for the rows of `batch`, given those of its micro-batches, which may include dummy ones."""
    if not micro_batches[0].row_count:  # `batch` itself is a dummy batch, whose values have no effect.
        return outputs[0][:1].expand(count_rows(batch), *outputs[0].shape[1:])
    return torch.cat([rows[: micro_batch.row_count] for rows, micro_batch in zip(outputs, micro_batches, strict=True)])


def backward_with_gradient_cache(
    forward_pass: ForwardPass, batch: Batch, micro_batches: Sequence[MicroBatch], factor: Tensor | float
) -> tuple[Tensor, ReportedValues]:
    """Accumulate `factor` times the gradient of the loss of `batch`, and return that loss and the values to report.

    Only one micro-batch's activations exist at a time. Each rank must pass the same number of micro-batches.
    """
    device = forward_pass.group.device
    rng_states = []
    outputs = []
    for micro_batch in micro_batches[:-1]:
        rng_states.append(get_global_rng_state(device))
        # Without gradients, other kernels may be selected, which would draw other dropout masks than the second run.
        outputs.append(forward_pass.compute_outputs(micro_batch.batch).detach().requires_grad_())
    outputs.append(forward_pass.compute_outputs(micro_batches[-1].batch))
    with forward_pass.autocast():
        all_outputs = concatenate_outputs(outputs, micro_batches, batch)
        loss, reported_values = forward_pass.compute_losses_from_outputs(all_outputs, batch)
    # The zeros give every micro-batch a backward pass, since FSDP needs the same collectives on every rank.
    (loss * factor + sum(rows[:0].sum() for rows in outputs)).backward()
    with fork_global_rngs(device=device):
        for micro_batch, rng_state, cached_outputs in zip(micro_batches, rng_states, outputs, strict=False):
            set_global_rng_state(rng_state, device)
            forward_pass.compute_outputs(micro_batch.batch).backward(cached_outputs.grad)
    return loss, reported_values
