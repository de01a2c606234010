"""Materializing torch's lazy layers before training."""

import torch
from torch import nn

from trainer_cli.builders.dry_run import compute_training_losses, copy_and_prepare_batch
from trainer_cli.data.batch import map_tensors
from trainer_cli.data.loaders.base import Loader
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.modes import find_batch_norms
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.tasks.base import get_all_parameters, has_manual_step
from trainer_cli.utils.randomness import fork_global_rngs


def find_lazy_tensors(forward_pass: ForwardPass) -> list[str]:
    """Return the names of the parameters and buffers that have no shape yet."""
    tensors = {**get_all_parameters(forward_pass.model, forward_pass.task), **dict(forward_pass.model.named_buffers())}
    return [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]


def initialize_lazy_layers(forward_pass: ForwardPass, loader: Loader, seed: int) -> None:
    """Run the first batch to materialize lazy layers: in evaluation mode, and then in training mode if any remain.

    Raise `InputError` if the batch does not reach all of them.
    """
    if not find_lazy_tensors(forward_pass):
        return
    model = forward_pass.model
    run_device = forward_pass.group.device
    model_device = next(model.parameters()).device  # A model that is about to be sharded is still on the CPU.
    batch = map_tensors(
        lambda tensor: tensor.to(model_device) if tensor.device == run_device else tensor, loader.get_first_batch()
    )
    roots = {"model": model, "task": forward_pass.task}
    lazy_norms = [norm for norm in find_batch_norms(model) if any(map(nn.parameter.is_lazy, norm.buffers()))]
    with fork_global_rngs(seed, run_device):
        if not has_manual_step(forward_pass.task):
            with rollback_changes(roots), forward_pass.use_evaluation_mode(), torch.enable_grad():
                forward_pass.compute_outputs(copy_and_prepare_batch(forward_pass, batch))
        if find_lazy_tensors(forward_pass):
            with rollback_changes(roots):
                forward_pass.train()
                compute_training_losses(forward_pass, batch, {})
    if remaining_names := find_lazy_tensors(forward_pass):
        raise InputError(
            f"The first batch does not reach these lazy layers: {format_truncated_list(remaining_names)}. "
            "Construct them with explicit sizes."
        )
    for norm in lazy_norms:
        norm.reset_running_stats()
