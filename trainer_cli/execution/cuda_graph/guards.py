"""Checking that the user's model and task would launch the same kernels as at the previous step.

torch's compiler traces their bytecode, and creates guards on all the Python state that it depends on. Only those
guards are used here: nothing is compiled, and the traced graph never runs.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer_cli.data.batch import Batch
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.step import Step
from trainer_cli.execution.compile.tracing import TRACING_ERRORS, compile_function, use_compiler_settings
from trainer_cli.execution.cuda_graph.capture import CaptureError
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.state.snapshot import ChangeDetector
from trainer_cli.tasks.base import has_manual_step


class _GuardsPassed(Exception):
    """Raised instead of running the traced graph. Its arguments are the graph's inputs."""


class _TracedOptimizer:
    """Replaces an optimizer's handle while a `training_step` is traced."""

    def update(self, loss: Any, retain_graph: bool = False) -> Tensor:
        return (loss() if callable(loss) else loss).detach()


def _trace_standard_step(forward_pass: ForwardPass, batch: Batch, optimizers: dict[str, Any]) -> Any:
    return forward_pass.compute_losses(batch, skip_wrappers=True)[:2], forward_pass.task.weight(batch)


def _trace_manual_step(forward_pass: ForwardPass, batch: Batch, optimizers: dict[str, Any]) -> Any:
    with forward_pass.autocast():
        return forward_pass.task.training_step(forward_pass.model, batch, optimizers), forward_pass.task.weight(batch)


class Guards:
    """The conditions under which a graph of user code is valid. Each check raises `CaptureError` on a violation."""

    def __init__(self, step: Step) -> None:
        self._forward_pass = step.forward_pass
        self._optimizers = {name: _TracedOptimizer() for name in step.optimizer_wrappers}
        function = _trace_manual_step if has_manual_step(step.task) else _trace_standard_step
        self._traced_function = compile_function(function, self._inspect_graph)
        self._detector = ChangeDetector({"model": step.model, "task": step.task})
        self._graph_count = 0
        self._uses_cpu = False
        self._addresses: list[int] | None = None

    def check_batch(self, batch: Batch) -> None:
        """Raise `CaptureError` unless `batch` launches the same kernels on the same tensors.

        Call it before each step.
        """
        try:
            # Only tracing needs the settings, and entering them is slow.
            with nullcontext() if self._graph_count else use_compiler_settings():
                self._traced_function(self._forward_pass, batch, self._optimizers)
        except TRACING_ERRORS as error:
            raise CaptureError(f"the model and task are not one graph ({summarize_error(error)})") from None
        except _GuardsPassed as passed:
            graph_inputs = passed.args
        else:
            raise CaptureError(f"{self._format_components()} launch no kernel")
        if self._uses_cpu:
            raise CaptureError(f"{self._format_components()} compute or generate random numbers on the CPU")
        batch_ids = set(map(id, tree_leaves(batch)))
        addresses = [tensor.data_ptr() for tensor in graph_inputs if id(tensor) not in batch_ids]
        if self._graph_count > 1 or self._addresses not in (None, addresses):
            raise CaptureError(f"{self._format_components()} depend on Python state that changes between steps")
        self._addresses = addresses

    def _format_components(self) -> str:
        return (
            f"the model {type(self._forward_pass.model).__name__} and the task {type(self._forward_pass.task).__name__}"
        )

    def check_no_changes(self) -> None:
        """Raise `CaptureError` if a step has set an attribute since construction, which a replay would not do."""
        for name in self._detector.iter_changed_attributes():
            raise CaptureError(f"a step changes {name}")

    def _inspect_graph(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        self._graph_count += 1
        subgraphs = [module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        values = tree_leaves([node.meta.get("example_value") for subgraph in subgraphs for node in subgraph.nodes])
        device_types = {value.device.type for value in values if isinstance(value, Tensor)}
        has_scalar_inputs = not all(isinstance(value, Tensor) for value in example_inputs)
        self._uses_cpu = has_scalar_inputs or device_types != {self._forward_pass.group.device.type}

        def raise_guards_passed(*arguments: Any) -> None:
            raise _GuardsPassed(*arguments)

        return raise_guards_passed
