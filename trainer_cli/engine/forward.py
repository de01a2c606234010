"""A task's forward pass and loss, shared by training, evaluation and prediction."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import MEMBER_KEY, Batch
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.modes import ModeController, use_evaluation_mode
from trainer_cli.engine.reference_model import ReferenceModel
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.models.ensemble import BatchSlice, Ensemble
from trainer_cli.tasks.base import Losses, Task, TaskContext, iterate_task_modules

ReportedValues = dict[str, Any]  # `loss`, and the other values that the task returned with it.
LossResult = tuple[Tensor, ReportedValues, Any]  # The loss to minimize, the values to report, and the model's outputs.
AUTOCAST_DTYPES = {"fp32": None, "tf32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
RESERVED_NAMES = frozenset({"weight", "skipped", "output", "lr", "split", "pass", "step", "provisional"})
_NO_CONTEXT = nullcontext()


class BatchPacker(Protocol):
    """An optimized loss computation in two phases: packing, and a phase that a CUDA graph can capture."""

    reads_on_host: bool
    """Whether the packed batch depends on values that `pack_batch` reads on the host."""

    def pack_batch(self, batch: Batch) -> Batch | None:
        """Return the inputs of `compute_losses`, or None if this batch needs the default path."""

    def compute_losses(self, packed_batch: Batch) -> LossResult | None:
        """Compute the loss without reading from the device. Return None if the batch needs the default path."""


class ForwardPass:
    """Calls a task on a model, under autocast and the execution plan's wrappers."""

    def __init__(self, modes: ModeController, task: Task, group: ProcessGroup, precision: str = "fp32") -> None:
        self.modes = modes
        self.model = modes.model
        self.task = task
        self.group = group
        self.precision = precision
        self.autocast_dtype = AUTOCAST_DTYPES[precision]
        reference = ReferenceModel(self.model, group) if task.uses_reference else None
        self.context = TaskContext(group=group, forward_pass=self, reference=reference)
        modes.disables_dropout = task.disables_dropout
        vars(task)["_context"] = self.context
        self.needs_gradients = task.needs_gradients  # Whether evaluation takes derivatives.
        self.mode_switch_count = 0  # At each switch, the model's code may have changed its Python state.
        self.batch_slice: BatchSlice | None = None  # The current micro-batch's row range in the global batch.
        # The execution plan sets the following three.
        self.wrappers: list[Callable[[], AbstractContextManager[Any]]] = []  # Entered in order, around the model.
        self.packer: BatchPacker | None = None
        self.function_compiler: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None

    def autocast(self, **options: Any) -> AbstractContextManager[Any]:
        """Return the autocast context of the run's precision. `options` are passed to `torch.autocast`."""
        if self.autocast_dtype is None:
            return _NO_CONTEXT
        return torch.autocast(self.group.device.type, self.autocast_dtype, **options)

    def enter_wrappers(self) -> ExitStack:
        """Enter all wrappers, and return the stack that exits them."""
        with ExitStack() as stack:
            for wrapper in self.wrappers:
                stack.enter_context(wrapper())
            return stack.pop_all()

    def compute_outputs(self, batch: Batch) -> Any:
        """Return the result of the task's `forward`."""
        with self.autocast(), self.enter_wrappers():
            return self._call_task(batch)

    def compute_losses(self, batch: Batch, skip_wrappers: bool = False, needs_outputs: bool = True) -> LossResult:
        """Return the loss to minimize, the values to report, and the model's outputs.

        Without `needs_outputs`, the outputs may be a `LossOnlyOutput`.
        """
        if self.packer and not needs_outputs:
            packed_batch = self.packer.pack_batch(batch)
            result = None if packed_batch is None else self.packer.compute_losses(packed_batch)
            if result is not None:
                return result
        with self.autocast():
            if skip_wrappers or not self.wrappers:
                outputs = self._call_task(batch)
            else:
                with self.enter_wrappers():
                    outputs = self._call_task(batch)
            loss, reported_values = self.compute_losses_from_outputs(outputs, batch)
        return loss, reported_values, outputs

    def compute_losses_from_outputs(self, outputs: Any, batch: Batch) -> tuple[Tensor, ReportedValues]:
        """Return the loss to minimize and the detached values to report."""
        losses = self.task.loss(outputs, batch)
        loss, reported_values = (losses, {}) if type(losses) is Tensor else split_losses(losses)
        reported_values["loss"] = self.task.compute_reported_loss(loss, outputs, batch).detach()
        return loss, reported_values

    def train(self) -> None:
        """Switch the model to training mode."""
        self.mode_switch_count += 1
        self.modes.train()

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Put the model and the task's modules in evaluation mode during the block."""
        self.mode_switch_count += 1
        task_modules = [module for _, module in iterate_task_modules(self.task) if isinstance(module, nn.Module)]
        was_evaluating = self.context.is_evaluating
        self.context.is_evaluating = True
        try:
            with use_evaluation_mode(self.model, *task_modules, enable_gradients=self.needs_gradients):
                yield
        finally:
            self.context.is_evaluating = was_evaluating

    def _call_task(self, batch: Batch) -> Any:
        if isinstance(self.model, Ensemble) and (MEMBER_KEY in batch or self.batch_slice):
            with self.model.route_rows(batch.get(MEMBER_KEY), self.batch_slice):
                return self.task.forward(self.model, batch)
        return self.task.forward(self.model, batch)


def is_missing_gradient_error(error: RuntimeError) -> bool:
    """Return whether `error` comes from differentiating a tensor that was computed without gradients."""
    return "not require grad" in str(error)


def split_losses(losses: Losses) -> tuple[Tensor, ReportedValues]:
    """Split a task's result into the loss and the other values, which are detached.

    Raises `InputError` if there is no loss tensor, or if another value is not a scalar or has a reserved name.
    """
    values = dict(losses) if isinstance(losses, Mapping) else {"loss": losses}
    loss = values.pop("loss", None)
    if not isinstance(loss, Tensor):
        is_mapping = isinstance(losses, Mapping)
        actual = f"a mapping of {format_truncated_list(losses)}" if is_mapping else type(losses).__name__
        raise InputError(
            "The task's `loss` or `training_step` must return a scalar tensor, or a mapping with such a tensor "
            f"under `loss`. It returned {actual}."
        )
    reported_values: ReportedValues = {}
    for name, value in values.items():
        if name in RESERVED_NAMES:
            raise InputError(f"The task returned a value named `{name}`, which is reserved for the log. Rename it.")
        if isinstance(value, Tensor) and value.numel() == 1:
            reported_values[name] = value.detach().reshape(()).clone()  # It may be a parameter, and is read later.
        elif isinstance(value, int | float):
            reported_values[name] = value
        else:
            actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
            raise InputError(f"The task returned `{name}` with {actual}, but a logged value must be a scalar.")
    return loss, reported_values
