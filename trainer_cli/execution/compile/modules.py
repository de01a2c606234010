"""Compiling a model's repeated blocks. One block's code serves all of them, so compilation takes seconds.

The compiler tunes its kernels to the first shapes it receives, which affects rounding. Everything is therefore
compiled at the start, on a batch that a resumed run also uses, and any call that this code does not cover runs eagerly.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.fx.experimental._config as shape_config
from torch import Tensor, nn

from trainer_cli.data.batch import Batch, count_rows, flatten_fields
from trainer_cli.engine.micro_batches import BatchPartition, prepare_batch
from trainer_cli.engine.out_of_memory import is_out_of_memory
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.execution import allowlist
from trainer_cli.execution.compile.inductor import compile_graph
from trainer_cli.execution.compile.speedup import Compile
from trainer_cli.execution.compile.tracing import (
    TRACING_ERRORS,
    compile_function,
    use_compiler_settings,
)
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.execution.trial_step import discard_side_effects, limit_rows, run_trial_step
from trainer_cli.utils.log import log


def _call_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


class ModuleCompiler:
    """Installs compiled `forward` methods during each training forward pass. Hooks on the modules stay eager."""

    def __init__(self, speedup: Compile) -> None:
        self.graph_count = 0
        self.compiled_call_count = 0
        self._speedup = speedup
        self._step = cast(StandardStep, speedup.workload.step)
        self._forward_pass = self._step.forward_pass
        self._loader = speedup.workload.loaders["train"]
        self._is_dynamic = False
        self._stance = "default"
        self._compiled_functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._is_transformer = allowlist.is_allowlisted_transformer(speedup.model)
        self._forwards = {module: self._build_forward(module) for module in speedup.find_compiled_modules()}

    @contextmanager
    def use_compiled_code(self) -> Iterator[None]:
        """Compile the modules, and use the compiled code for the duration of the context."""
        # Activation checkpointing comes later in the list, so it recomputes with the compiled code.
        self._forward_pass.wrappers.insert(0, self._replace_forwards)
        self._forward_pass.function_compiler = self._wrap_function
        try:
            with use_compiler_settings():
                self._compile_modules()
                self._stance = "eager_on_recompile"
                yield
        finally:
            self._forward_pass.wrappers.remove(self._replace_forwards)
            self._forward_pass.function_compiler = None

    def _compile_modules(self) -> None:
        log.info("Compiling the model. The result is cached for later runs.")
        state = self._speedup.state
        batch = self._loader.get_first_batch()
        with discard_side_effects(self._forward_pass):
            partition = BatchPartition.from_global_size(self._loader.batch_size, self._forward_pass.group)
            batch, partition = prepare_batch(self._forward_pass, batch, partition)
        micro_batch_count = partition.count_micro_batches(self._step.micro_batch_size)
        state.setdefault("row_count", math.ceil(count_rows(batch) / micro_batch_count))
        self._is_dynamic = bool(partition.max_row_count % micro_batch_count) or self._has_variable_shapes(batch)
        while True:
            try:
                self._run_compilation_step(limit_rows(batch, state["row_count"]))
                return
            except Exception as error:
                can_split = self._step.splits_on_out_of_memory and self._forward_pass.group.size == 1
                if not (is_out_of_memory(error) and can_split and state["row_count"] > 1):
                    # The user's hooks have not run yet, so even an error in the model's own code may be harmless.
                    cause = "compilation failed" if isinstance(error, TRACING_ERRORS) else "a trial step failed"
                    self._speedup.step_aside(f"{cause} ({summarize_error(error)})")
                    return
            state["row_count"] = math.ceil(state["row_count"] / 2)

    def _has_variable_shapes(self, batch: Batch) -> bool:
        if self._forward_pass.packer and self._forward_pass.packer.reads_on_host:
            return True
        batches = [batch, self._loader.get_first_batch(1), self._loader.get_first_batch(2)]
        shapes = [_get_sample_shapes(sample_batch) for sample_batch in batches]
        return any(
            shapes[0].get(key, shape) != shape for batch_shapes in shapes[1:] for key, shape in batch_shapes.items()
        )

    def _run_compilation_step(self, batch: Batch) -> None:
        packed_batch = self._forward_pass.packer.pack_batch(batch) if self._forward_pass.packer else None
        shapes = [value.shape for value in flatten_fields(packed_batch or batch).values() if isinstance(value, Tensor)]
        cache_tag = str(shapes) if self._is_dynamic else ""
        with (
            # The cache ignores the sizes that dynamic code was tuned to, so they become part of its key.
            torch.compiler.config.patch(cache_key_tag=cache_tag),  # type: ignore[attr-defined]
            # Duck sizing would tie dimensions that happen to be equal.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(specialize_float=True),
        ):
            self._speedup.plan.wrap_step(run_trial_step)(self._step, batch)

    def _replace_forwards(self) -> AbstractContextManager[None]:
        if self._speedup.is_enabled and torch.is_grad_enabled():
            return allowlist.replace_forwards(self._forwards)
        return nullcontext()

    def _build_forward(self, module: nn.Module) -> Callable[..., Any]:
        call_compiled = partial(self._call_compiled, _call_forward, module)
        if not (self._is_transformer and any(parameter.requires_grad for parameter in module.parameters())):
            return call_compiled

        def call_with_input_gradient(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            """Call the compiled block with `hidden_states.requires_grad` set.

            Otherwise the first block after frozen embeddings would need a separate graph.
            """
            if not hidden_states.requires_grad:
                hidden_states = hidden_states.detach().requires_grad_()
            return call_compiled(hidden_states, *args, **kwargs)

        return call_with_input_gradient

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(self._call_compiled, function) if self._speedup.is_enabled else function

    def _call_compiled(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if function not in self._compiled_functions:
            self._compiled_functions[function] = compile_function(function, self._compile_graph, self._is_dynamic)
        with torch.compiler.set_stance(self._stance):
            return self._compiled_functions[function](*args, **kwargs)

    def _compile_graph(self, graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        self.graph_count += 1
        compiled_graph = compile_graph(graph, example_inputs, self._speedup.plan, is_full_step=False)

        def count_and_call(*arguments: Any) -> Any:
            self.compiled_call_count += 1
            return compiled_graph(*arguments)

        return count_and_call


def _get_sample_shapes(batch: Batch) -> dict[str, torch.Size]:
    return {key: value.shape[1:] for key, value in flatten_fields(batch).items() if isinstance(value, Tensor)}
