"""Gradient accumulation over consecutive `run_step` calls."""

from collections.abc import Mapping

import torch

from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.batch import Batch
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.engine.step import StepOutputs
from trainer_cli.errors import InputError
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.tasks.base import has_manual_step
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN)
class VirtualBatchStep(StandardStep):
    """Updates once every `multiplier` batches, with their gradients averaged by the task's batch weights."""

    def __init__(
        self,
        forward_pass: ForwardPass,
        optimizer_wrappers: Mapping[str, OptimizerWrapper],
        train_config: TrainConfig,
        multiplier: int,
    ) -> None:
        super().__init__(forward_pass, optimizer_wrappers, train_config)
        reason = self._find_unsupported_reason()
        if reason:
            raise InputError(f"A virtual batch with multiplier={multiplier} is not supported, because {reason}.")
        self.multiplier = multiplier
        self._takes_closure = False
        self._pending_outputs: list[StepOutputs] = []
        self._weight_unit = 1.0

    def _find_unsupported_reason(self) -> str | None:
        if has_manual_step(self.task):
            return f"the task {type(self.task).__name__} overrides `training_step`"
        if self.task.mixes_samples:
            return f"the task {type(self.task).__name__} sets `mixes_samples`, so its loss is not a mean over samples"
        if any(wrapper.needs_closure for wrapper in self.optimizer_wrappers.values()):
            return "the optimizer requires a closure"
        return None

    def run_step(self, batch: Batch, global_size: int) -> StepOutputs:
        weight = self.task.weight(batch)
        if not self._pending_outputs:
            self.zero_gradients()
            # Weights are relative to the first batch's, so that fp16 gradients do not overflow or underflow.
            self._weight_unit = float(weight) or 1.0
        outputs = self.backward(batch, global_size, weight / self._weight_unit)
        self._pending_outputs.append(outputs)
        if len(self._pending_outputs) == self.multiplier:
            self.flush()
        return outputs

    def flush(self) -> None:
        """Update with the mean gradient of the pending batches, if there are any."""
        pending_outputs = self._pending_outputs
        self._pending_outputs = []
        if not pending_outputs:
            return
        total_weight = sum(outputs["weight"] for outputs in pending_outputs) / self._weight_unit
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad.div_(total_weight)
        total_loss = torch.stack([outputs["loss"] for outputs in pending_outputs]).sum()
        for name in self.optimizer_wrappers:
            self.update(name, total_loss)
