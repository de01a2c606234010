"""Graph replay at two scopes: the full step, or the forward and backward pass of each micro-batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer_cli.data.batch import Batch
from trainer_cli.engine.forward import ReportedValues
from trainer_cli.engine.standard_step import LossFactor, StandardStep
from trainer_cli.engine.step import Step, StepOutputs
from trainer_cli.execution.cuda_graph.cache import GraphCache
from trainer_cli.execution.cuda_graph.capture import GraphResult
from trainer_cli.optim.fused import FusedOptimizer

_UNCAPTURED_OPTIONS = ("params", "lr", "base_lr")


class GraphedStep:
    """A step function that replays the full step, including the update. It needs built-in optimizers."""

    def __init__(self, step: Step, cache: GraphCache) -> None:
        self._step = step
        self._cache = cache
        self._optimizers = [cast(FusedOptimizer, wrapper.optimizer) for wrapper in step.optimizer_wrappers.values()]
        self._groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        self._learning_rate_tensors = [torch.zeros((), device=step.group.device) for _ in self._groups]
        self._written_learning_rates = [0.0] * len(self._groups)

    def __call__(self, batch: Batch, global_size: int) -> StepOutputs:
        with self._use_learning_rate_tensors():
            for optimizer in self._optimizers:
                optimizer.detect_state_edits()
            # torch's schedulers may change options other than the learning rate, such as the momentum.
            settings = [
                [[value for name, value in group.items() if name not in _UNCAPTURED_OPTIONS] for group in self._groups],
                [optimizer.state_version for optimizer in self._optimizers],
            ]
            if not self._cache.disabled_reason and self._has_optimizer_hooks():
                self._cache.disable_replay("an optimizer has a step hook, which a replay would not call")
            result = self._cache.replay_graph(
                partial(self._run_step, global_size), {"batch": batch}, global_size, settings
            )
            if result is None:
                return self._step(_clone_floating_tensors(batch), global_size)
        for parameter, gradient in zip(self._step.parameters, result.gradients, strict=True):
            parameter.grad = gradient
        for optimizer, update_count in zip(self._optimizers, self._updates_per_step, strict=True):
            optimizer.update_count += update_count
        return result.values

    def _has_optimizer_hooks(self) -> bool:
        return any(wrapper.has_hooks() for wrapper in self._step.optimizer_wrappers.values())

    def _run_step(self, global_size: int, inputs: Batch) -> GraphResult:
        """Run the step for a capture or its verification, neither of which counts as an update."""
        previous_counts = [optimizer.update_count for optimizer in self._optimizers]
        self._updates_per_step = []
        self._step.zero_gradients()
        try:
            outputs = self._step(inputs["batch"], global_size)
        finally:
            for optimizer, previous_count in zip(self._optimizers, previous_counts, strict=True):
                self._updates_per_step.append(optimizer.update_count - previous_count)
                optimizer.update_count = previous_count
        return GraphResult(outputs, [parameter.grad for parameter in self._step.parameters])

    @contextmanager
    def _use_learning_rate_tensors(self) -> Iterator[None]:
        """Store the learning rates in tensors within the context, since a graph captures a float as a constant.

        Eager steps also use the tensors, which round differently from floats.
        """
        learning_rates = [group["lr"] for group in self._groups]
        for group, tensor, written_learning_rate in zip(
            self._groups, self._learning_rate_tensors, self._written_learning_rates, strict=True
        ):
            if group["lr"] != written_learning_rate:
                tensor.fill_(group["lr"])
            group["lr"] = tensor
        self._written_learning_rates = learning_rates
        try:
            yield
        finally:
            for group, learning_rate in zip(self._groups, learning_rates, strict=True):
                group["lr"] = learning_rate


class GraphedBackward:
    """A `backward_override` that replays one micro-batch's forward and backward pass.

    The reduction and the update stay eager, so it works with any optimizer and any number of processes. The graphs of
    all buckets write to one set of gradient buffers.
    """

    def __init__(self, step: StandardStep, cache: GraphCache) -> None:
        self._step = step
        self._forward_pass = step.forward_pass
        self._cache = cache
        self._buffers: dict[Tensor, Tensor] = {}

    def __call__(self, batch: Batch, factor: LossFactor) -> ReportedValues | None:
        reported_values = self._replay_backward(batch, factor)
        if reported_values is None:
            batch.update(_clone_floating_tensors(batch))  # The step then runs eagerly on this batch.
        return reported_values

    def _replay_backward(self, batch: Batch, factor: LossFactor) -> ReportedValues | None:
        packer = self._forward_pass.packer
        graph_batch = packer.pack_batch(batch) if packer and not self._cache.disabled_reason else batch
        if graph_batch is None or self._cache.disabled_reason:
            return None
        inputs: Batch = {"batch": graph_batch}
        if isinstance(factor, Tensor):
            inputs["factor"] = factor
        elif factor is not None:
            return None
        parameters = [parameter for parameter in self._step.parameters if parameter.requires_grad]
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad is self._buffers.get(parameter):
                parameter.grad = parameter.grad.clone()  # The graph overwrites the accumulated gradient.
        function = partial(self._compute_gradients, parameters)
        result = self._cache.replay_graph(function, inputs, self._forward_pass.batch_slice, [len(parameters)])
        if result is None:
            return None
        accumulators = []
        increments = []
        for parameter, gradient in zip(parameters, result.gradients, strict=True):
            if parameter.grad is None:
                parameter.grad = gradient
            elif gradient is not None:
                accumulators.append(parameter.grad)
                increments.append(gradient)
        if accumulators:
            torch._foreach_add_(accumulators, increments)
        return result.values

    def release_memory(self) -> bool:
        """Disable the graphs after an out-of-memory error. Return whether any graph was freed."""
        had_graphs = bool(self._cache.graphs)
        self._buffers = {}
        if not self._cache.disabled_reason:
            self._cache.disable_replay("the GPU is out of memory")
        return had_graphs

    def _compute_gradients(self, parameters: list[Tensor], inputs: Batch) -> GraphResult:
        packer = self._forward_pass.packer
        result = (
            packer.compute_losses(inputs["batch"]) if packer else self._forward_pass.compute_losses(inputs["batch"])
        )
        if result is None:
            raise RuntimeError(f"{type(packer).__name__}.compute_losses returned None for the packed batch")
        loss, reported_values, _ = result
        scaled_loss = loss * inputs["factor"] if "factor" in inputs else loss
        gradients = torch.autograd.grad(scaled_loss, parameters, allow_unused=True)
        buffers: list[Tensor | None] = []
        for parameter, gradient in zip(parameters, gradients, strict=True):
            # The verification runs before the capture, so no buffer is allocated in the graphs' pool.
            if gradient is not None and parameter not in self._buffers:
                self._buffers[parameter] = torch.empty_like(parameter)
            buffers.append(None if gradient is None else self._buffers[parameter])
        torch._foreach_copy_(
            [buffer for buffer in buffers if buffer is not None],
            [gradient for gradient in gradients if gradient is not None],
        )
        return GraphResult(reported_values, buffers)


def _clone_floating_tensors(batch: Batch) -> Batch:
    """Return `batch` with its floating-point tensors cloned, to match the alignment and strides of graph inputs.

    Libraries select their kernels by these properties.
    """
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if tensor.is_floating_point() else tensor, batch)
