"""A built-in optimizer's update as elementary tensor operations, which the compiler fuses with the backward pass."""

import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from trainer_cli.optim.adam import Adam, AdamW
from trainer_cli.optim.fused import FusedOptimizer, KernelBucket
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.optim.sgd import Sgd

_GROUP_SETTING_COUNT = 7


def is_traceable(wrapper: OptimizerWrapper) -> bool:
    """Return whether `TraceableUpdate` computes the update of this optimizer."""
    is_fp32 = all(parameter.dtype == torch.float32 and parameter.is_contiguous() for parameter in wrapper.parameters)
    has_float_learning_rates = all(type(group["lr"]) is float for group in wrapper.optimizer.param_groups)
    return is_fp32 and has_float_learning_rates and type(wrapper.optimizer) in (Sgd, Adam, AdamW)


class TraceableUpdate:
    """Gradient clipping and the update. Hyperparameters are in a tensor, since a graph treats floats as constants."""

    def __init__(self, wrapper: OptimizerWrapper) -> None:
        self.optimizer = cast(FusedOptimizer, wrapper.optimizer)
        self.clip_norm = wrapper.clip_norm
        self.optimizer.detect_state_edits()
        self._buckets = _list_buckets(self.optimizer)
        self.groups = [_GroupUpdate(type(self.optimizer), options, bucket) for options, bucket in self._buckets]
        self.parameters = [parameter for group in self.groups for parameter in group.parameters]

    def is_current(self) -> bool:
        """Return whether the optimizer still has the same groups, trainable parameters and state tensors."""
        self.optimizer.detect_state_edits()
        current_ids = [(id(group), id(bucket)) for group, bucket in _list_buckets(self.optimizer)]
        return current_ids == [(id(group), id(bucket)) for group, bucket in self._buckets]

    def read_settings(self) -> None:
        """Copy the optimizer's hyperparameters into the graph's inputs. Call it before each run of the graph."""
        for group in self.groups:
            group.read_settings()

    def __call__(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Update `parameters`, and return their clipped gradients."""
        if self.clip_norm:
            norm = torch.stack([gradient.norm() for gradient in gradients if gradient is not None]).norm()
            factor = (self.clip_norm / (norm + 1e-6)).clamp(max=1)
            gradients = [None if gradient is None else gradient * factor for gradient in gradients]
        offset = 0
        for group in self.groups:
            group.update_parameters(gradients[offset : offset + len(group.parameters)])
            offset += len(group.parameters)
        return list(gradients)


def _list_buckets(optimizer: FusedOptimizer) -> list[tuple[dict[str, Any], KernelBucket]]:
    """Return each parameter group with its bucket, as if every trainable parameter had a gradient."""
    buckets = []
    for index, group in enumerate(optimizer.param_groups):
        gradients = [parameter if parameter.requires_grad else None for parameter in group["params"]]
        buckets += [(group, bucket) for bucket in optimizer.get_buckets(index, gradients)]
    return buckets


class _GroupUpdate:
    def __init__(self, optimizer_class: type, options: dict[str, Any], bucket: KernelBucket) -> None:
        self.optimizer_class = optimizer_class
        self.options = options
        self.step_counts = bucket.step_counts
        self.parameters, _, *self.moments = bucket.tensors
        self.settings = torch.zeros(_GROUP_SETTING_COUNT + 2 * len(self.parameters), dtype=torch.float32)
        self._write_settings = partial(struct.pack_into, f"{len(self.settings)}f", self.settings.numpy().data, 0)

    def read_settings(self) -> None:
        options = self.options
        step_counts = self.step_counts.tolist()
        self.has_momentum = bool(options.get("momentum"))
        self.nesterov = options.get("nesterov")
        learning_rate = options["lr"]
        beta1, beta2 = options.get("betas") or (options["momentum"], 0)
        # The bias corrections are computed here in double precision. The graph would repeat each power for each vector.
        step_sizes = [learning_rate / (1 - beta1 ** (step_count + 1)) for step_count in step_counts]
        corrections = [(1 - beta2 ** (step_count + 1)) ** -0.5 for step_count in step_counts]
        constants = learning_rate, options["weight_decay"], options.get("eps", 0), beta1, 1 - beta1, beta2, 1 - beta2
        self._write_settings(*constants, *step_sizes, *corrections)

    def update_parameters(self, gradients: Sequence[Tensor | None]) -> None:
        self.step_counts.add_(torch.tensor([gradient is not None for gradient in gradients], dtype=torch.float32))
        constants = self.settings[:_GROUP_SETTING_COUNT]
        learning_rate, weight_decay, eps, beta1, one_minus_beta1, beta2, one_minus_beta2 = constants
        step_sizes, corrections = self.settings[_GROUP_SETTING_COUNT:].view(2, len(gradients))
        for index, (parameter, gradient) in enumerate(zip(self.parameters, gradients, strict=True)):
            if gradient is None:
                continue
            if self.optimizer_class is AdamW:
                parameter.mul_(1 - learning_rate * weight_decay)
            else:
                gradient = gradient + weight_decay * parameter
            if self.optimizer_class is Sgd:
                parameter.sub_(learning_rate * self._apply_momentum(gradient, self.moments[0][index], beta1))
                continue
            first_moment, second_moment = (moment[index] for moment in self.moments)
            first_moment.add_(one_minus_beta1 * (gradient - first_moment))
            second_moment.mul_(beta2).add_(one_minus_beta2 * gradient.square())
            parameter.sub_(step_sizes[index] * first_moment / (second_moment.sqrt() * corrections[index] + eps))

    def _apply_momentum(self, gradient: Tensor, velocity: Tensor, momentum: Tensor) -> Tensor:
        if not self.has_momentum:
            return gradient
        velocity.mul_(momentum).add_(gradient)
        return gradient + momentum * velocity if self.nesterov else velocity
