"""The `cuda_graph` speed-up: the conditions under which it applies, and its scope."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

from torch import nn

from trainer_cli.engine.manual_step import ManualStep
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.engine.step import Step, StepFunction
from trainer_cli.errors import format_truncated_list
from trainer_cli.execution import allowlist
from trainer_cli.execution.cuda_graph.cache import GraphCache
from trainer_cli.execution.cuda_graph.steps import GraphedBackward, GraphedStep
from trainer_cli.execution.fused_optimizer import use_fused_kernels
from trainer_cli.execution.speedup import Speedup
from trainer_cli.optim.adam import Adam, AdamW
from trainer_cli.optim.muon import Muon
from trainer_cli.optim.sgd import Sgd
from trainer_cli.tasks.base import overrides_method

_MIN_STEPS_FOR_TRACING = 1_000
# Above this mean output size, a kernel runs for longer than it takes to launch, and a graph would only cost memory.
_MAX_VALUES_PER_OPERATION = 10_000_000
_RANDOM_RECOMPUTATION_REASON = "activation checkpointing cannot repeat random draws, such as dropout, inside a graph"


class CudaGraph(Speedup):
    """CUDA graphs, at one of two scopes: the whole `step`, or the `backward` of each micro-batch with its forward."""

    def why_not(self) -> str | None:
        workload = self.workload
        train = workload.train
        if train.cuda_graph is False:
            return "train.cuda_graph=false"
        if self.plan.device != "cuda" or type(workload.step) not in (StandardStep, ManualStep):
            return "it applies to a built-in training step on a GPU"
        if hooks := [name for name in workload.mutating_hooks if name.startswith("hooks.")]:
            return f"{format_truncated_list(hooks, 3)} may change the model, since it does not set `observes_only`"
        if workload.mutated_attributes:
            return f"a step changes Python state: {format_truncated_list(workload.mutated_attributes, 3)}"
        if "feature_cache" in self.plan.speedups or "backbone_cache" in self.plan.speedups:
            return "the frozen layers' features are cached, which selects kernels at each step"
        if self.plan.checkpoints_activations and workload.step_profile.draws_random_numbers:
            return _RANDOM_RECOMPUTATION_REASON
        if reason := None if self._can_capture_full_step() else self._check_backward_scope():
            return reason
        is_pure = allowlist.is_pure_forward_pass(workload.forward_pass)
        if not is_pure and workload.forward_pass.packer:
            return f"{type(self.model).__name__} is not of a tested family, or has hooks"
        if train.cuda_graph is True:
            return None
        if workload.step_profile.value_count > _MAX_VALUES_PER_OPERATION * workload.step_profile.operation_count:
            return "the step is bound by computation, not by kernel launches"
        if not is_pure and workload.step_count < _MIN_STEPS_FOR_TRACING:
            return (
                f"the run has {workload.step_count:,} steps, and tracing a custom model or task needs "
                f"at least {_MIN_STEPS_FOR_TRACING:,} to amortize its cost"
            )
        return None

    def prepare(self) -> None:
        if not self._can_capture_full_step():
            self.state["scope"] = "backward"
        self.state["draws_random_numbers"] = self.workload.step_profile.draws_random_numbers

    @contextmanager
    def around_run(self) -> Iterator[None]:
        step = cast(Step, self.workload.step)
        is_full_step = self.state.get("scope") != "backward"
        self.cache = GraphCache(
            step,
            is_pure=allowlist.is_pure_forward_pass(self.workload.forward_pass),
            is_deterministic=self.plan.determinism == "strict",
            updates_parameters=is_full_step,
        )
        if self.workload.train.cuda_graph is False:  # A resumed run repeats the plan's numerics, but need not replay.
            self.cache.disable_replay("train.cuda_graph=false")
        elif self.plan.checkpoints_activations and self.state.get("draws_random_numbers"):
            self.cache.disable_replay(
                _RANDOM_RECOMPUTATION_REASON
            )  # `auto` has enabled checkpointing before this resume.
        self._graphed_step = None
        with ExitStack() as stack:
            stack.callback(self.cache.release_graphs)
            if is_full_step:
                # Only the fused kernels read the learning rate and the step count from the device.
                stack.enter_context(use_fused_kernels(step))
                self._graphed_step = GraphedStep(step, self.cache)
            elif isinstance(step, StandardStep):
                graphed_backward = GraphedBackward(step, self.cache)
                step.backward_override = graphed_backward
                stack.callback(setattr, step, "backward_override", None)
                step.memory_savers.insert(0, graphed_backward.release_memory)
                stack.callback(step.memory_savers.remove, graphed_backward.release_memory)
            yield

    def wrap_step(self, run_step: StepFunction) -> StepFunction:
        return self._graphed_step or run_step

    def _can_capture_full_step(self) -> bool:
        workload = self.workload
        step = cast(Step, workload.step)
        optimizers = [wrapper.optimizer for wrapper in step.optimizer_wrappers.values()]
        may_fuse = "fused_optimizer" in self.plan.speedups or workload.train.cuda_graph is True
        packer = workload.forward_pass.packer
        return not (
            step.group.is_distributed
            or not (may_fuse and all(type(optimizer) in (Sgd, Adam, AdamW, Muon) for optimizer in optimizers))
            or workload.train.micro_batch_size is not None
            or workload.train.activation_checkpointing == "auto"
            or (packer and packer.reads_on_host)
            or overrides_method(step.task, "prepare_batch")
        )

    def _check_backward_scope(self) -> str | None:
        step = cast(Step, self.workload.step)
        if type(step) is ManualStep:
            return "a custom `training_step` is captured only on one process, with fused built-in optimizers"
        if any(wrapper.takes_closure for wrapper in step.optimizer_wrappers.values()):
            return "an optimizer may recompute the loss"
        if step.group.is_distributed:
            train = self.workload.train
            if train.strategy == "fsdp" or train.sync_batch_norm or step.task.mixes_samples:
                return "the forward pass communicates with other processes"
        if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse for module in self.model.modules()):
            return "an embedding has sparse gradients"
        return None
