"""The default step: one loss, backpropagated in micro-batches, and one update of every optimizer."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.engine.forward import ForwardPass, ReportedValues
from trainer_cli.engine.gradient_cache import backward_with_gradient_cache
from trainer_cli.engine.micro_batches import MicroBatch, split_batch
from trainer_cli.engine.modes import find_batch_norms
from trainer_cli.engine.out_of_memory import format_memory_remedies, is_out_of_memory, restore_buffers_on_error
from trainer_cli.engine.split_gradients import defer_gradient_hooks, protect_accumulated_gradients
from trainer_cli.engine.step import Step, StepOutputs
from trainer_cli.errors import RunError
from trainer_cli.models.ensemble import BatchSlice
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.tasks.base import supports_micro_batches
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import log
from trainer_cli.utils.modules import is_built_in_module
from trainer_cli.utils.randomness import get_global_rng_state, set_global_rng_state

LossFactor = Tensor | float | None  # None means 1.
BackwardOverride = Callable[[Batch, LossFactor], ReportedValues | None]

# An optimizer's closure needs the loss that was minimized, which may differ from the reported one.
_OBJECTIVE_KEY = "$objective"
_MIN_BATCH_NORM_ROWS = 2


@declare_capabilities(Capability.BUILT_IN)
class StandardStep(Step):
    """The step of every task that defines `loss`.

    Attributes:
        backward_override: Replaces the forward and backward pass of each micro-batch. It receives the micro-batch
            and the factor on its loss, accumulates into `.grad`, and returns the reported values, which must not be
            overwritten by a later call. None selects eager mode. While it is set, gradients are reduced after the
            last backward pass instead of by DDP, whose hooks a graph replay would not fire.
        memory_savers: Called in order on out-of-memory, before an `auto` micro-batch is halved. One that returns
            True has reduced the memory use, and the step is retried.
        has_stateless_forward: Whether a forward pass changes nothing except batch-norm statistics. If so, a retry
            needs no snapshot of the model and the task.
    """

    not_saved = (*Step.not_saved, "backward_override", "memory_savers", "has_stateless_forward")
    state_keys = (*Step.state_keys, "micro_batch_size")

    def __init__(
        self, forward_pass: ForwardPass, optimizer_wrappers: Mapping[str, OptimizerWrapper], train_config: TrainConfig
    ) -> None:
        super().__init__(forward_pass, optimizer_wrappers, train_config)
        configured_size = train_config.micro_batch_size if supports_micro_batches(self.task) else None
        self.micro_batch_size = configured_size if isinstance(configured_size, int) else None
        self.splits_on_out_of_memory = configured_size == "auto"
        self.backward_override: BackwardOverride | None = None
        self.memory_savers: list[Callable[[], bool]] = []
        self.has_stateless_forward = self._has_built_in_task and all(map(is_built_in_module, self.model.modules()))
        self._batch_norms: list[nn.Module] = [*find_batch_norms(self.model)]
        self._takes_closure = any(wrapper.takes_closure for wrapper in optimizer_wrappers.values())

    def run_step(self, batch: Batch, global_size: int) -> StepOutputs:
        self.zero_gradients()
        # One rank cannot repeat a step independently, because the others have entered later collectives.
        if (self.splits_on_out_of_memory or self.memory_savers) and self.group.size == 1:
            outputs = self._backward_with_retry(batch, global_size)
        else:
            outputs = self.backward(batch, global_size)
        objective = outputs.pop(_OBJECTIVE_KEY, outputs["loss"])
        for name, wrapper in self.optimizer_wrappers.items():
            closure = None
            if wrapper.takes_closure:
                closure = self.build_closure(name, objective, lambda: self._recompute_objective(batch, global_size))
            is_skipped = self.update(name, outputs["loss"], closure)
            if is_skipped is not None:
                outputs["skipped"] = outputs.get("skipped", False) | is_skipped
        return outputs

    def backward(self, batch: Batch, global_size: int, factor: LossFactor = None) -> StepOutputs:
        """Accumulate `factor` times the global batch's gradient over all micro-batches and ranks."""
        if self.loss_scalers:
            factor = self._synchronize_loss_scales() * (1 if factor is None else factor)
        if self.data_parallel or self.micro_batch_size:
            with defer_gradient_hooks(self.parameters):
                return self._backward_in_micro_batches(batch, global_size, 1 if factor is None else factor)
        outputs = self._backward_micro_batch(batch, factor)
        outputs["weight"] = self.task.weight(batch)
        return outputs

    def _backward_in_micro_batches(self, batch: Batch, global_size: int, factor: Tensor | float) -> StepOutputs:
        micro_batches = self._split_into_micro_batches(batch, global_size)
        cached_micro_batches = []
        if self.task.mixes_samples and len(micro_batches) > 1:  # Only the forward pass is split.
            cached_micro_batches = micro_batches
            micro_batches = split_batch(batch, self.get_partition(global_size), 1)
        weights = [self.task.weight(micro_batch.batch) * bool(micro_batch.row_count) for micro_batch in micro_batches]
        fractions, total_weight = self.compute_loss_fractions(weights, batch, global_size)
        data_parallel = self.data_parallel
        # A task that gathers rows runs collectives in the backward pass, which must not interleave with DDP's.
        may_overlap = not (self.backward_override or self.task.mixes_samples)
        if data_parallel and not may_overlap:
            data_parallel.release_ddp()
        reports = []
        try:
            for micro_batch, fraction in zip(micro_batches, fractions, strict=True):
                self.forward_pass.batch_slice = _get_batch_slice(micro_batch, global_size)
                # Gradients are averaged over ranks, so multiplying by the number of ranks yields their sum.
                loss_factor = fraction * self.group.size * factor
                starts_reduction = may_overlap and micro_batch is micro_batches[-1]
                if cached_micro_batches:
                    reports.append(self._backward_with_cache(batch, cached_micro_batches, loss_factor))
                else:
                    reports.append(self._backward_micro_batch(micro_batch.batch, loss_factor, starts_reduction))
        finally:
            self.forward_pass.batch_slice = None
        if data_parallel:
            data_parallel.finish_reduction(self.parameters)
        return self.reduce_reported_values(reports, fractions) | {"weight": total_weight}

    def _backward_micro_batch(self, batch: Batch, factor: LossFactor, starts_reduction: bool = False) -> ReportedValues:
        if self.backward_override:
            override_result = self.backward_override(batch, factor)
            if override_result is not None:
                return override_result
        with self._protect_gradients(factor):
            loss, reported_values, _ = self.forward_pass.compute_losses(batch, needs_outputs=False)
        scaled_loss = loss if factor is None else loss * factor
        if starts_reduction and self.data_parallel:
            scaled_loss = self.data_parallel.attach_reduction(scaled_loss, self.parameters)
        scaled_loss.backward()
        if self._takes_closure:
            reported_values[_OBJECTIVE_KEY] = loss.detach()
        return reported_values

    def _protect_gradients(self, factor: LossFactor) -> AbstractContextManager[None]:
        if factor is None or self.has_stateless_forward:
            return nullcontext()
        return protect_accumulated_gradients(self.parameters, factor)

    def _backward_with_cache(self, batch: Batch, micro_batches: list[MicroBatch], factor: Tensor) -> ReportedValues:
        loss, reported_values = backward_with_gradient_cache(self.forward_pass, batch, micro_batches, factor)
        return reported_values | {_OBJECTIVE_KEY: loss.detach()} if self._takes_closure else reported_values

    def _recompute_objective(self, batch: Batch, global_size: int) -> Tensor:
        self.zero_gradients()
        outputs = self.backward(batch, global_size)
        return outputs[_OBJECTIVE_KEY if _OBJECTIVE_KEY in outputs else "loss"]

    def _synchronize_loss_scales(self) -> Tensor:
        """Set every optimizer's loss scale to the minimum and return it, since they share one backward pass."""
        scales = [scaler.value for scaler in self.loss_scalers.values()]
        if len(scales) > 1:
            torch._foreach_copy_(scales, [torch.stack(scales).min()] * len(scales))
        return scales[0]

    def _split_into_micro_batches(self, batch: Batch, global_size: int) -> list[MicroBatch]:
        partition = self.get_partition(global_size)
        micro_batch_count = partition.count_micro_batches(self.micro_batch_size)
        if micro_batch_count > 1 and self.forward_pass.modes.has_active_batch_norm():
            micro_batch_count = max(1, min(micro_batch_count, global_size // self.group.size // _MIN_BATCH_NORM_ROWS))
        return split_batch(batch, partition, micro_batch_count, dummy_row_count=_MIN_BATCH_NORM_ROWS)

    def _backward_with_retry(self, batch: Batch, global_size: int) -> StepOutputs:
        rng_state = get_global_rng_state(self.group.device)
        while True:
            try:
                with self._rollback_on_error():
                    return self.backward(batch, global_size)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # The traceback, and with it the failed attempt's activations, is released only after the `except` block.
            self.zero_gradients()
            if self.data_parallel:
                self.data_parallel.release_ddp()
            if not any(save_memory() for save_memory in self.memory_savers):
                self._halve_micro_batch_size(min(self.micro_batch_size or global_size, count_rows(batch)))
            set_global_rng_state(rng_state, self.group.device)

    def _rollback_on_error(self) -> AbstractContextManager[None]:
        if self.has_stateless_forward:
            return restore_buffers_on_error(self._batch_norms)
        return rollback_changes({"model": self.model, "task": self.task}, keep_parameters=True, only_on_error=True)

    def _halve_micro_batch_size(self, row_count: int) -> None:
        if row_count == 1:
            reason = "A micro-batch of size 1 exceeds the available memory."
        elif not supports_micro_batches(self.task):
            reason = "The batch cannot be split, because the task sets mixes_samples."
        elif not self.splits_on_out_of_memory:
            reason = (
                f"It was not split, because train.micro_batch_size={self.train_config.micro_batch_size} is not auto."
            )
        elif self.forward_pass.modes.has_active_batch_norm():
            reason = "train.micro_batch_size=auto does not split it, because that changes the batch norm statistics."
        else:
            self.micro_batch_size = math.ceil(row_count / 2)
            log.info(f"Out of memory. Retrying with micro_batch_size={self.micro_batch_size}; the update is the same.")
            return
        hint = format_memory_remedies(self.train_config, row_count > 1 and supports_micro_batches(self.task))
        raise RunError(f"Out of memory in a training step on a batch of size {row_count}. {reason} {hint}")

    def state_dict(self) -> dict[str, Any]:
        adapted_size = self.micro_batch_size if self.splits_on_out_of_memory else None
        return super().state_dict() | {"micro_batch_size": adapted_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.splits_on_out_of_memory:
            self.micro_batch_size = state.get("micro_batch_size")


def _get_batch_slice(micro_batch: MicroBatch, global_size: int) -> BatchSlice | None:
    """Return the micro-batch's position in the global batch, or None for a full batch or a dummy batch."""
    if micro_batch.row_count in (0, global_size):
        return None
    return BatchSlice(micro_batch.start, micro_batch.start + micro_batch.row_count, global_size)
