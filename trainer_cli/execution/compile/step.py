"""The standard step as one compiled graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, count_rows, flatten_fields
from trainer_cli.engine.forward import ForwardPass, ReportedValues
from trainer_cli.engine.standard_step import LossFactor, StandardStep
from trainer_cli.engine.step import StepOutputs
from trainer_cli.execution.allowlist import has_gradient_hooks
from trainer_cli.execution.compile.direct_call import DirectCall, GraphCall, build_direct_call
from trainer_cli.execution.compile.inductor import compile_graph
from trainer_cli.execution.compile.speedup import Compile
from trainer_cli.execution.compile.tracing import TRACING_ERRORS, compile_function, use_compiler_settings
from trainer_cli.execution.compile.update import TraceableUpdate, is_traceable
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.optim.fused import FusedOptimizer
from trainer_cli.state.snapshot import ChangeDetector
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log

_MAX_GRAPH_COUNT = 6  # A step that needs more graphs spends longer in the compiler than it saves.


class _GraphLimitError(Exception):
    pass


def _compute_step(
    forward_pass: ForwardPass, batch: Batch, parameters: list[Tensor], update: TraceableUpdate | None
) -> tuple[ReportedValues, Any]:
    loss, reported_values, _ = forward_pass.compute_losses(batch, skip_wrappers=True)
    gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    with torch.no_grad():
        return reported_values, gradients if update is None else update(gradients)


class CompiledStep:
    """A step function that runs full batches through the compiled graph, and the others eagerly."""

    def __init__(self, speedup: Compile) -> None:
        self._speedup = speedup
        self._plan = speedup.plan
        self._step = cast(StandardStep, speedup.workload.step)
        self._forward_pass = self._step.forward_pass
        loader = speedup.workload.loaders["train"]
        self._batch_size = min(loader.batch_size, loader.sample_count or loader.batch_size)
        self._optimizer_wrapper, *other_wrappers = self._step.optimizer_wrappers.values()
        # The graph includes the optimizer update if its call overhead exceeds its computation time.
        is_overhead_bound = self._plan.is_tiny and self._plan.device == "cpu"
        can_include_update = not (other_wrappers or self._step.skip_non_finite) and is_traceable(
            self._optimizer_wrapper
        )
        self._includes_update = speedup.state.setdefault("includes_update", is_overhead_bound and can_include_update)
        self._mode_switch_count = -1
        self._update: TraceableUpdate | None = None
        self._recorded_calls: list[GraphCall] | None = None  # None unless calls are recorded for `build_direct_call`.
        self._direct_call: DirectCall | None = None
        self._guarded_call = compile_function(_compute_step, self._compile_graph)

    @contextmanager
    def use_compiled_code(self) -> Iterator[None]:
        """Use the compiled graph for the duration of the block."""
        with use_compiler_settings():
            self._step.backward_override = None if self._includes_update else self._run_graph
            try:
                yield
            finally:
                self._step.backward_override = None

    def __call__(self, batch: Batch, global_size: int) -> StepOutputs:
        outputs = self._run_graph(batch) if self._includes_update else None
        if outputs is None:
            return self._step(batch, global_size)
        cast(FusedOptimizer, self._optimizer_wrapper.optimizer).record_update()
        outputs["weight"] = self._step.task.weight(batch)
        return outputs

    def _run_graph(self, batch: Batch, factor: LossFactor = None) -> ReportedValues | None:
        """Set the gradients and return the reported values, or return None if this batch must run eagerly."""
        if factor is not None:
            return None
        is_same_mode = self._mode_switch_count == self._forward_pass.mode_switch_count
        if self._direct_call and is_same_mode:
            if self._update:
                self._update.read_settings()
            reported_values = self._direct_call(batch)
            if reported_values is not None:
                return reported_values
        if self._direct_call or not is_same_mode:
            self._mode_switch_count = self._forward_pass.mode_switch_count
            self._direct_call = None
            self._recorded_calls = [] if self._speedup.workload.has_no_user_code_between_steps else None
            self._detector = ChangeDetector({"model": self._step.model, "task": self._step.task})
        if not self._speedup.is_enabled or count_rows(batch) != self._batch_size or self._has_hooks():
            return None
        try:
            reported_values = self._run_guarded_graph(batch)
        except TRACING_ERRORS as error:
            if isinstance(getattr(error, "inner_exception", None), _GraphLimitError):
                self._speedup.step_aside(f"the step exceeded the limit of {_MAX_GRAPH_COUNT} compiled graphs")
            else:
                self._speedup.step_aside(f"the step is not one graph ({summarize_error(error)})")
            return None
        if self._recorded_calls and len(self._recorded_calls) == 2:
            # If two steps left all Python state unchanged, the guards would pass at every later one.
            if not any(self._detector.iter_changed_attributes()):
                self._direct_call = build_direct_call(
                    self._recorded_calls, batch, reported_values, self._step.parameters
                )
            self._recorded_calls = None
        return reported_values

    def _has_hooks(self) -> bool:
        wrapper = self._optimizer_wrapper
        if self._includes_update and (wrapper.has_hooks() or not is_traceable(wrapper)):
            return True
        return has_gradient_hooks(self._step.parameters)

    def _run_guarded_graph(self, batch: Batch) -> ReportedValues:
        parameters = [parameter for parameter in self._step.parameters if parameter.requires_grad]
        if self._includes_update:
            if not (self._update and self._update.is_current()):
                self._update = TraceableUpdate(self._optimizer_wrapper)
            self._update.read_settings()
            parameters = self._update.parameters
        self._step.zero_gradients()
        self._shapes = {key: value.shape for key, value in flatten_fields(batch).items() if isinstance(value, Tensor)}
        reported_values, gradients = self._guarded_call(self._forward_pass, batch, parameters, self._update)
        addresses = set()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                # As in autograd, a gradient gets its parameter's strides and separate storage.
                if gradient.stride() != parameter.stride() or gradient.data_ptr() in addresses:
                    gradient = torch.empty_like(parameter).copy_(gradient)
                addresses.add(gradient.data_ptr())
            parameter.grad = gradient
        return reported_values

    def _compile_graph(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        # Graphs are counted by content in the saved state, so a resumed run reaches the limit at the same step.
        digests = self._speedup.state.setdefault("graphs", [])
        digest = digest_values(graph.code, self._shapes)
        if digest not in digests:
            if len(digests) == _MAX_GRAPH_COUNT:
                raise _GraphLimitError
            if not digests:
                log.info("Compiling the step. The result is cached for later runs.")
            digests.append(digest)
        compiled_graph = compile_graph(graph, example_inputs, self._plan)

        def record_and_call(*arguments: Any) -> Any:
            results = compiled_graph(*arguments)
            if self._recorded_calls is not None:
                self._recorded_calls.append(GraphCall(compiled_graph, arguments, results))
            return results

        return record_and_call
