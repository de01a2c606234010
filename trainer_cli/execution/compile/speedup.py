"""The `compile` speed-up: the conditions under which it applies, and its scope."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from trainer_cli.distributed.fsdp import find_blocks
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.engine.step import StepFunction
from trainer_cli.errors import format_truncated_list
from trainer_cli.execution import allowlist
from trainer_cli.execution.speedup import Speedup
from trainer_cli.tasks.base import overrides_method
from trainer_cli.tasks.model_call import requires_multiple_arguments

_MIN_CPU_STEP_COUNT = 100_000
# The cost model of `auto` on a GPU, from measurements on one card. Fusion saves memory traffic and kernel launches.
_SECONDS_SAVED_PER_VALUE = 2e-12
_SECONDS_SAVED_PER_OPERATION = 2e-6
_BLOCK_COMPILE_SECONDS = 30
_MODEL_COMPILE_SECONDS = 80
# These replace the calls of single layers, which the compiler would trace into or bypass.
_EAGER_ONLY_SPEEDUPS = ("onednn_linear", "channels_last", "pooling_first")


class Compile(Speedup):
    """`torch.compile`, at one of two scopes.

    The scope `step` makes one graph of the forward and backward pass, which removes a small model's overhead on a CPU.
    The scope `modules` compiles each repeated block, and composes with the rest of the execution plan.
    """

    def why_not(self) -> str | None:
        workload = self.workload
        if workload.train.compile is False:
            return "train.compile=false"
        if type(workload.step) is not StandardStep:
            return "it applies to the standard training step only"
        if "feature_cache" in self.plan.speedups or "backbone_cache" in self.plan.speedups:
            return "the frozen layers' features are cached instead"
        compiler = os.environ.get("CXX", "g++")
        if self.plan.device == "cpu" and not shutil.which(compiler):
            return f"the C++ compiler {compiler} is not installed"
        if workload.mutated_attributes:
            return f"a step changes Python state: {format_truncated_list(workload.mutated_attributes, 3)}"
        if self._can_compile_full_step():
            if allowlist.has_gradient_hooks(workload.step.parameters):
                return "a parameter has a gradient hook, which the compiled step would not call"
        elif not self.find_compiled_modules():
            return f"{type(self.model).__name__} has no repeated blocks to compile"
        is_requested = isinstance(workload.train.speedups, dict) and workload.train.speedups.get(self.name)
        if workload.train.compile is True or is_requested:
            return None
        return self._check_cpu_amortization() if self.plan.device == "cpu" else self._check_gpu_amortization()

    def prepare(self) -> None:
        if self._can_compile_full_step():
            return
        self.state["scope"] = "modules"
        for name in _EAGER_ONLY_SPEEDUPS:
            self.plan.speedups.pop(name, None)
            self.plan.disabled_reasons[name] = "the compiler selects the kernels"

    @contextmanager
    def around_run(self) -> Iterator[None]:
        # These imports load the compiler, which is slow.
        from trainer_cli.execution.compile.modules import ModuleCompiler
        from trainer_cli.execution.compile.step import CompiledStep

        self.compiler = ModuleCompiler(self) if self.state.get("scope") == "modules" else CompiledStep(self)
        with self.compiler.use_compiled_code():
            yield

    def wrap_step(self, run_step: StepFunction) -> StepFunction:
        return self.compiler if callable(self.compiler) else run_step

    def find_compiled_modules(self) -> list[nn.Module]:
        """Return the modules to compile at the scope `modules`.

        A convolutional model is compiled as one module, since its blocks differ in shape and share a memory format.
        """
        blocks = [block for block in find_blocks(self.model) if "forward" not in vars(block)]
        needs_blocks = self.workload.forward_pass.packer or self.plan.checkpoints_activations
        needs_blocks = needs_blocks or self.workload.train.strategy == "fsdp" or requires_multiple_arguments(self.model)
        is_convolutional = sum(isinstance(module, nn.Conv2d) for module in self.model.modules()) > 1
        if needs_blocks or "forward" in vars(self.model) or (blocks and not is_convolutional):
            return blocks
        return [self.model]

    def _can_compile_full_step(self) -> bool:
        workload = self.workload
        assert workload.step is not None
        return not (
            self.plan.device != "cpu"
            or self.plan.process_count > 1
            or self.plan.precision == "fp16"
            or workload.train.micro_batch_size is not None
            or workload.train.activation_checkpointing
            or any(wrapper.takes_closure for wrapper in workload.step.optimizer_wrappers.values())
            or overrides_method(workload.forward_pass.task, "prepare_batch")
        )

    def _check_cpu_amortization(self) -> str | None:
        if not self._can_compile_full_step():
            return "on a CPU, train.compile=auto needs one process and a step that is not split or checkpointed"
        has_only_linear_layers = all(
            isinstance(module, nn.Linear)
            for module in self.model.modules()
            if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        )
        if not (self.plan.is_tiny or has_only_linear_layers):
            return "on a CPU, train.compile=auto compiles only overhead-bound or fully connected models"
        return self._check_step_count(_MIN_CPU_STEP_COUNT)

    def _check_gpu_amortization(self) -> str | None:
        profile = self.workload.step_profile
        saved_seconds = (
            profile.value_count * _SECONDS_SAVED_PER_VALUE + profile.operation_count * _SECONDS_SAVED_PER_OPERATION
        )
        is_full_model = self.find_compiled_modules() == [self.model]
        compile_seconds = _MODEL_COMPILE_SECONDS if is_full_model else _BLOCK_COMPILE_SECONDS
        return self._check_step_count(round(compile_seconds / saved_seconds))

    def _check_step_count(self, min_step_count: int) -> str | None:
        if self.workload.step_count >= min_step_count:
            return None
        return (
            f"the run has {self.workload.step_count:,} steps, and compilation needs about {min_step_count:,} "
            "to amortize its cost"
        )
