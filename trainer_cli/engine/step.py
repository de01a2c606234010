"""The base class of training steps. A step is one update, from zeroing the gradients to changing the weights.

No hook runs inside a step, and the built-in steps read nothing back from the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.batch import Batch
from trainer_cli.distributed.data_parallel import DataParallel
from trainer_cli.distributed.fsdp_errors import format_sharding_hint
from trainer_cli.distributed.replica_check import ReplicaCheck
from trainer_cli.engine.forward import ForwardPass, ReportedValues
from trainer_cli.engine.loss_scaler import LossScaler
from trainer_cli.engine.micro_batches import BatchPartition, prepare_batch
from trainer_cli.engine.out_of_memory import format_memory_remedies, is_out_of_memory
from trainer_cli.errors import InputError, RunError
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.tasks.base import Task, get_all_parameters, get_task_buffers, has_manual_step, supports_micro_batches
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.modules import is_built_in_module

StepOutputs = dict[str, Any]  # `loss`, `weight`, any named losses, and `skipped` if a step can be skipped.
StepFunction = Callable[[Batch, int], StepOutputs]


class Step(ABC):
    """A subclass implements `run_step`, and calls `update` for each optimizer whose gradients it has computed."""

    not_saved: tuple[str, ...] = ("data_parallel", "replica_check", "_partition")
    state_keys: tuple[str, ...] = ("loss_scales", "has_diverged")
    nested_state_keys = (("loss_scales.*", ("value", "good_steps")),)

    def __init__(
        self, forward_pass: ForwardPass, optimizer_wrappers: Mapping[str, OptimizerWrapper], train_config: TrainConfig
    ) -> None:
        self.forward_pass = forward_pass
        self.optimizer_wrappers = dict(optimizer_wrappers)
        self.train_config = train_config
        self.model = forward_pass.model
        self.task = forward_pass.task
        self.group = forward_pass.group
        self.skip_non_finite = train_config.on_nan == "skip"
        self.loss_scalers: dict[str, LossScaler] = {}
        if forward_pass.precision == "fp16":
            self.loss_scalers = {name: LossScaler(self.group.device) for name in optimizer_wrappers}
        self.data_parallel = DataParallel(self.model, self.group) if self.group.is_distributed else None
        self.replica_check: ReplicaCheck | None = None
        if self.group.size > 1:
            self.replica_check = ReplicaCheck(lambda: get_all_parameters(self.model, self.task), self.group)
        optimized_ids = set(map(id, self.parameters))
        all_parameters = get_all_parameters(self.model, self.task).values()
        self._unoptimized_parameters = [parameter for parameter in all_parameters if id(parameter) not in optimized_ids]
        self._has_built_in_task = is_built_in_task(self.task)
        self._partition: BatchPartition | None = None  # The prepared batch's partition, set only during a step.

    @abstractmethod
    def run_step(self, batch: Batch, global_size: int) -> StepOutputs:
        """Train on `batch`, this rank's slice of a batch of `global_size` rows."""

    def __call__(self, batch: Batch, global_size: int) -> StepOutputs:
        """Synchronize the ranks' state, prepare the batch, and run the step. Raise `RunError` on out-of-memory."""
        partition = BatchPartition.from_global_size(global_size, self.group)
        if self.data_parallel:
            self.data_parallel.broadcast_state([*self.parameters, *self._unoptimized_parameters])
            self.forward_pass.context.is_dummy_batch = not partition.row_count
        if self.replica_check and self.replica_check.is_due(self.forward_pass.context.step):
            self.replica_check.synchronize_parameters()
        try:
            if reference := self.forward_pass.context.reference:
                reference.capture_weights()
            batch, self._partition = prepare_batch(self.forward_pass, batch, partition)
            if self.skip_non_finite:
                return self._run_skippable_step(batch, self._partition.global_row_count)
            return self.run_step(batch, self._partition.global_row_count)
        except (RuntimeError, MemoryError) as error:
            if self.data_parallel and (sharding_hint := format_sharding_hint(error)):
                raise InputError(f"A training step failed: {error}\n{sharding_hint}") from error
            if not is_out_of_memory(error):
                raise
            is_manual = has_manual_step(self.task)
            can_split = supports_micro_batches(self.task) and not is_manual
            hint = format_memory_remedies(self.train_config, can_split, is_manual)
            raise RunError(f"Out of memory in a training step of {global_size} samples. {hint}") from error
        finally:
            self._partition = None

    def synchronize_parameters(self) -> None:
        """Give every rank rank 0's values of the parameters that user code has made differ. It is a collective."""
        if self.replica_check:
            self.replica_check.synchronize_parameters()

    def _run_skippable_step(self, batch: Batch, global_size: int) -> StepOutputs:
        """Run the step, and restore the buffers of the model and the task if it was skipped."""
        backups = {name: buffer.clone() for name, buffer in self._get_buffers().items()}
        outputs = self.run_step(batch, global_size)
        is_skipped = outputs.get("skipped")
        if is_skipped is not None:
            for name, buffer in self._get_buffers().items():
                if name in backups and backups[name].shape == buffer.shape:
                    buffer.detach().copy_(torch.where(is_skipped, backups[name], buffer))
        return outputs

    def _get_buffers(self) -> dict[str, Tensor]:
        return dict(self.model.named_buffers("model")) | get_task_buffers(self.task)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all optimizers."""
        return [parameter for wrapper in self.optimizer_wrappers.values() for parameter in wrapper.parameters]

    def zero_gradients(self) -> None:
        for wrapper in self.optimizer_wrappers.values():
            wrapper.zero_gradients()
        for parameter in self._unoptimized_parameters:
            parameter.grad = None

    def get_partition(self, global_size: int) -> BatchPartition:
        """Return this rank's rows of the current batch, which has `global_size` rows over all ranks."""
        return self._partition or BatchPartition.from_global_size(global_size, self.group)

    def compute_loss_fractions(
        self, weights: list[float | Tensor], batch: Batch, global_size: int
    ) -> tuple[list[Tensor], Tensor]:
        """Return each local micro-batch's fraction of the global loss, and the global batch's total weight."""
        local_weights = [self._to_device_scalar(weight) for weight in weights]
        if self.task.is_weight_row_count(batch):
            total_weight = self._to_device_scalar(global_size)
        else:
            total_weight = self.group.all_reduce_sum(torch.stack(local_weights).sum())
        return [(weight / total_weight).nan_to_num() for weight in local_weights], total_weight

    def reduce_reported_values(self, reports: list[ReportedValues], fractions: list[Tensor]) -> ReportedValues:
        """Return each value's mean over the micro-batches and ranks that report it, weighted by `fractions`."""
        names = dict.fromkeys(name for report in reports for name in report)
        # A custom loss may report a name on some ranks only.
        if not self._has_built_in_task and self.group.all_reduce_max([len(names)])[0] > 1:
            names_by_rank = self.group.all_gather_object(list(names))
            names = dict.fromkeys(name for rank_names in names_by_rank for name in rank_names)
        may_omit_names = not self._has_built_in_task and len(names) > 1
        weighted_rows = []
        for report, fraction in zip(reports, fractions, strict=True):
            values = [report.get(name, 0.0) for name in names]
            if may_omit_names:
                values += [name not in report for name in names]
            row = torch.stack([self._to_device_scalar(value).reshape(()) for value in values])
            weighted_rows.append(row.mul(fraction).where(fraction > 0, 0))
        means = self.group.all_reduce_sum(torch.stack(weighted_rows).sum(0))
        if may_omit_names:
            weighted_sums, omitted_fractions = means.chunk(2)
            means = weighted_sums / (1 - omitted_fractions).clamp(min=torch.finfo(means.dtype).eps)
        return dict(zip(names, means, strict=True))

    def update(self, name: str, loss: Tensor, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Unscale and clip the gradients of the optimizer `name`, and step it.

        Return a boolean tensor that indicates whether the update was skipped, or None if updates are never skipped.
        """
        wrapper = self.optimizer_wrappers[name]
        loss_scaler = self.loss_scalers.get(name)
        if not (loss_scaler or self.skip_non_finite):
            wrapper.clip_gradients()
            wrapper.step(closure=closure)
            return None
        if loss_scaler:
            loss_scaler.unscale_gradients(wrapper.parameters)
        gradient_norm = wrapper.compute_gradient_norm()
        is_loss_finite = loss.isfinite().reshape(())
        is_skipped = ~(gradient_norm.isfinite() & is_loss_finite)
        wrapper.clip_gradients(gradient_norm)
        wrapper.step(is_skipped.float(), closure)
        if loss_scaler:
            loss_scaler.update_scale(has_overflowed=is_skipped & is_loss_finite)
        return is_skipped

    def build_closure(self, name: str, loss: Tensor, recompute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a closure for the optimizer `name`. `recompute` must compute the loss and its gradients again.

        The gradients of `loss` exist already, because an optimizer need not call its closure. A first call that finds
        the weights and gradients unchanged returns `loss`, so the model runs as often as in a standard loop.
        """
        wrapper = self.optimizer_wrappers[name]
        loss_scaler = self.loss_scalers.get(name)
        trainable_parameters = [parameter for parameter in wrapper.parameters if parameter.requires_grad]
        initial_state: list[Any] | None = [
            (parameter, parameter.detach().clone(), parameter.grad) for parameter in trainable_parameters
        ]

        def evaluate_loss() -> Tensor:
            nonlocal initial_state
            is_unchanged = initial_state is not None and all(
                parameter.grad is gradient and parameter.equal(values) for parameter, values, gradient in initial_state
            )
            initial_state = None
            if is_unchanged:
                return loss
            with torch.enable_grad():
                new_loss = recompute()
            if loss_scaler:
                loss_scaler.unscale_gradients(wrapper.parameters)
            wrapper.clip_gradients()
            return new_loss

        return evaluate_loss

    def _to_device_scalar(self, value: float | Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((), float(value), device=self.group.device)
        return value if value.dtype == torch.float64 else value.float()

    def state_dict(self) -> dict[str, Any]:
        state = {"loss_scales": {name: scaler.state_dict() for name, scaler in self.loss_scalers.items()}}
        return {**state, "has_diverged": True} if self.replica_check and self.replica_check.has_diverged else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.replica_check:
            self.replica_check.has_diverged = state.get("has_diverged", False)
        for name in self.loss_scalers.keys() & state["loss_scales"].keys():
            self.loss_scalers[name].load_state_dict(state["loss_scales"][name])


def is_built_in_task(task: Task) -> bool:
    """Return whether neither the task nor its loss function is user code."""
    criterion = getattr(task, "criterion", None)
    return has_capability(type(task), Capability.BUILT_IN) and (criterion is None or is_built_in_module(criterion))
