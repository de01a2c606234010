"""Estimating the peak memory of a training step on one device."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.distributed.fsdp import find_blocks
from trainer_cli.engine.manual_step import OptimizerHandle, OptimizerHandles, compute_losses_without_update
from trainer_cli.engine.step import Step
from trainer_cli.execution.trial_step import discard_side_effects
from trainer_cli.tasks.base import get_all_parameters, has_manual_step
from trainer_cli.utils.tensors import get_local_shard

_BLOCK_INPUT_FRACTION = 0.1  # The typical size of a block's input, relative to the activations that the block saves.


@dataclass(frozen=True)
class MemoryEstimate:
    """Sizes in bytes. The framework's fixed overhead and temporary buffers are not included."""

    weights: int
    gradients: int
    optimizer_state: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer_state + self.activations

    def format_summary(self) -> str:
        sizes = ", ".join(f"{name.replace('_', ' ')} {_format_bytes(size)}" for name, size in vars(self).items())
        return f"about {_format_bytes(self.total)} ({sizes})"


def estimate_peak_memory(step: Step, batch: Batch, scale: float, checkpoints_activations: bool) -> MemoryEstimate:
    """Estimate the memory of a step whose micro-batch is `scale` times as large as `batch`."""
    forward_pass = step.forward_pass
    parameters = list(get_all_parameters(forward_pass.model, forward_pass.task).values())
    optimizer_bytes = 0
    for wrapper in step.optimizer_wrappers.values():
        for group in wrapper.optimizer.param_groups:
            moment_count = 2 if "betas" in group and not group.get("muon") else int(bool(group.get("momentum", 1)))
            optimizer_bytes += moment_count * _count_bytes(_select_trainable(group["params"]))
    activation_bytes = _measure_saved_activations(step, batch, parameters) * scale
    if checkpoints_activations:
        activation_bytes *= min(1, _BLOCK_INPUT_FRACTION + 1 / len(find_blocks(forward_pass.model)))
    reference = forward_pass.context.reference
    reference_weights = reference.get_copied_parameters().values() if reference else ()
    return MemoryEstimate(
        weights=_count_bytes([*parameters, *forward_pass.model.buffers(), *reference_weights]),
        gradients=_count_bytes(_select_trainable(parameters)),
        optimizer_state=optimizer_bytes,
        activations=round(activation_bytes),
    )


def _measure_saved_activations(step: Step, batch: Batch, parameters: list[torch.nn.Parameter]) -> int:
    """Return the bytes that autograd saves for `batch`, apart from the parameters and their casts."""
    forward_pass = step.forward_pass
    parameter_shapes = {tuple(sorted(parameter.shape)) for parameter in parameters}
    storages = {}

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tuple(sorted(tensor.shape)) not in parameter_shapes:
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor.detach()

    batch = map_tensors(Tensor.clone, batch)
    with (
        discard_side_effects(forward_pass),
        torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, Tensor.detach),
    ):
        forward_pass.train()
        if has_manual_step(forward_pass.task):
            handles = OptimizerHandles({name: OptimizerHandle(name) for name in step.optimizer_wrappers})
            compute_losses_without_update(forward_pass, batch, handles)
        else:
            forward_pass.compute_losses(batch, skip_wrappers=True)
    return sum(storage.nbytes() for storage in storages.values())


def _select_trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _count_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(get_local_shard(tensor).numel() * tensor.itemsize for tensor in tensors)


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
