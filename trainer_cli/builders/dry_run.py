"""Running the model on a real batch to find errors early. All side effects are undone."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer_cli.builders.broadcast_check import BroadcastDetector
from trainer_cli.builders.parameter_accounting import GraphLeaves, ParameterAccounting, has_user_forward
from trainer_cli.data.batch import Batch, count_rows, map_tensors, select_rows
from trainer_cli.distributed.fsdp_errors import format_sharding_hint
from trainer_cli.engine.evaluation import Evaluator, is_evaluated_by_training_step
from trainer_cli.engine.forward import ForwardPass, ReportedValues, is_missing_gradient_error
from trainer_cli.engine.manual_step import (
    LossOrFunction,
    OptimizerHandle,
    OptimizerHandles,
    compute_losses_without_update,
)
from trainer_cli.engine.micro_batches import BatchPartition, prepare_batch
from trainer_cli.engine.modes import find_batch_norms
from trainer_cli.engine.out_of_memory import is_out_of_memory
from trainer_cli.errors import InputError, TrainerError
from trainer_cli.execution import allowlist
from trainer_cli.execution.trial_step import discard_side_effects, limit_rows
from trainer_cli.models.backbone import Backbone
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.state.snapshot import ChangeDetector
from trainer_cli.tasks.base import has_manual_step
from trainer_cli.tasks.metrics.base import build_metrics
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.user_code import is_user_file

ERROR_LOCATION = "a dry run"
_DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


@dataclass
class DryRunResult:
    """The measurements from a forward pass on one batch."""

    values_per_sample: float = float("inf")  # The number of tensor elements that it computes for each sample.
    mutated_attributes: list[str] = field(default_factory=list)  # The attributes that it sets.
    written_tensors: list[str] = field(default_factory=list)  # The tensors it modifies, except batch-norm statistics.
    loss_names: set[str] = field(default_factory=lambda: {"loss"})
    takes_derivatives: bool = False  # Whether the loss itself needs gradients.
    operation_count: int = 1
    draws_random_numbers: bool = False  # From the GPU's generator.
    batch: Batch = field(default_factory=dict)  # The training batch that it ran on, which may have been shortened.
    batch_scale: float = 1  # The size of this process's full batch, relative to `batch`.
    broadcasts: dict[str, str] = field(default_factory=dict)  # `BroadcastDetector.descriptions`.
    unregistered_tensors: list[str] = field(default_factory=list)  # They get gradients, but no optimizer has them.
    unreached_parameters: list[str] = field(default_factory=list)  # They are trainable, but get no gradient.
    applies_dropout: bool = False  # In evaluation mode.


def shorten_batch(forward_pass: ForwardPass, batch: Batch) -> Batch:
    """Return a subset of `batch` if a dry run on all of it would cost far more than a training step."""
    model = forward_pass.model
    is_built_in = has_capability(type(model), Capability.BUILT_IN) and allowlist.is_pure_task(forward_pass.task)
    if is_built_in and any(isinstance(module, Backbone) for module in model.modules()):
        return limit_rows(batch, 2 * getattr(model, "size", 1))  # Most steps read the features from a cache.
    return forward_pass.task.shorten_dry_run_batch(model, batch)


def copy_and_prepare_batch(forward_pass: ForwardPass, batch: Batch) -> Batch:
    """Return a copy of `batch`, transformed by the task's `prepare_batch`."""
    row_count = count_rows(batch)
    partition = BatchPartition(0, row_count, row_count, row_count)
    return prepare_batch(forward_pass, map_tensors(Tensor.clone, batch), partition)[0]


def compute_training_losses(
    forward_pass: ForwardPass,
    batch: Batch,
    optimizer_wrappers: Mapping[str, OptimizerWrapper],
    leaves: GraphLeaves | None = None,
) -> ReportedValues:
    """Return the values that a step reports, without updating, and add each loss to `leaves`.

    Empty `optimizer_wrappers` accept any name.
    """
    batch = copy_and_prepare_batch(forward_pass, batch)
    if has_manual_step(forward_pass.task):
        handles = {name: _RecordingHandle(name, wrapper, leaves) for name, wrapper in optimizer_wrappers.items()}
        return compute_losses_without_update(forward_pass, batch, OptimizerHandles(handles) or _AnyOptimizerHandles())
    outputs = forward_pass.compute_outputs(batch)
    forward_pass.task.check_outputs(outputs)
    with forward_pass.autocast():
        loss, reported_values = forward_pass.compute_losses_from_outputs(outputs, batch)
    if loss.numel() != 1:
        raise InputError(
            f"The task's loss has shape {tuple(loss.shape)}. It must be a scalar: the mean over the batch."
        )
    if leaves:
        leaves.add_loss(loss)
    return reported_values


class _RecordingHandle(OptimizerHandle):
    def __init__(self, name: str, wrapper: OptimizerWrapper, leaves: GraphLeaves | None) -> None:
        super().__init__(name, wrapper)
        self._leaves = leaves

    def update(self, loss: LossOrFunction, retain_graph: bool = False) -> Tensor:
        value = self._evaluate_loss(loss)
        if self._leaves:
            self._leaves.add_loss(value)
        return value.detach()


class _AnyOptimizerHandles(OptimizerHandles):
    def __missing__(self, name: str) -> OptimizerHandle:
        return OptimizerHandle(name)


def dry_run_training(
    forward_pass: ForwardPass, batch: Batch, optimizer_wrappers: Mapping[str, OptimizerWrapper], may_halve: bool
) -> DryRunResult:
    """Return the `DryRunResult` of a training forward pass on `batch`, or propagate its error.

    With `may_halve`, retry with half of the batch after an out-of-memory error.
    """
    while True:
        try:
            with discard_side_effects(forward_pass), annotate_errors(batch):
                result = _observe_training_forward(forward_pass, batch, optimizer_wrappers)
            _check_no_broadcasts(forward_pass, result, optimizer_wrappers)
            return result
        except (RuntimeError, MemoryError) as error:
            if not (may_halve and is_out_of_memory(error) and count_rows(batch) > 1):
                raise
        batch = select_rows(batch, slice(count_rows(batch) // 2))


def _observe_training_forward(
    forward_pass: ForwardPass, batch: Batch, optimizer_wrappers: Mapping[str, OptimizerWrapper]
) -> DryRunResult:
    forward_pass.train()
    device = forward_pass.group.device
    rng_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    detector = ChangeDetector({"model": forward_pass.model, "task": forward_pass.task})
    parameter_accounting = ParameterAccounting(forward_pass, optimizer_wrappers.values())
    with (
        BroadcastDetector(count_rows(batch)) as broadcast_detector,
        _OperationCounter() as counter,
        _DataWriteRecorder() as write_recorder,
    ):
        reported_values = compute_training_losses(forward_pass, batch, optimizer_wrappers, parameter_accounting.leaves)
    parameter_accounting.check_parameters_gathered()
    statistics = [buffer for norm in find_batch_norms(forward_pass.model) for buffer in norm.buffers()]
    # A library's layer may convert its weights through `.data` at its first call, as a quantized one does.
    written_tensors = write_recorder.list_written_tensors() if has_user_forward(forward_pass.model) else []
    return DryRunResult(
        values_per_sample=counter.value_count / count_rows(batch),
        mutated_attributes=list(detector.iter_changed_attributes()),
        written_tensors=list(detector.iter_modified_tensors(statistics, written_tensors)),
        loss_names=set(reported_values),
        takes_derivatives=counter.takes_derivatives,
        operation_count=counter.operation_count,
        draws_random_numbers=rng_state is not None and not rng_state.equal(torch.cuda.get_rng_state(device)),
        batch=batch,
        broadcasts=broadcast_detector.descriptions,
        unregistered_tensors=parameter_accounting.find_unregistered_tensors(counter.takes_derivatives),
        unreached_parameters=parameter_accounting.find_unreached_parameters(),
    )


def detect_model_writes(forward_pass: ForwardPass, batch: Batch) -> bool:
    """Return whether a training forward pass on `batch` changes the model, other than its batch-norm statistics."""
    with discard_side_effects(forward_pass):
        forward_pass.modes.train()
        detector = ChangeDetector({"model": forward_pass.model})
        with _DataWriteRecorder() as write_recorder:
            compute_training_losses(forward_pass, batch, {})
        statistics = [buffer for norm in find_batch_norms(forward_pass.model) for buffer in norm.buffers()]
        written_tensors = detector.iter_modified_tensors(statistics, write_recorder.list_written_tensors())
        return any(detector.iter_changed_attributes()) or any(written_tensors)


def _check_no_broadcasts(
    forward_pass: ForwardPass, result: DryRunResult, optimizer_wrappers: Mapping[str, OptimizerWrapper]
) -> None:
    """Raise `InputError` for a broadcast that recurs with one row fewer, which rules out a coincidental size."""
    row_count = count_rows(result.batch) - 1
    if not result.broadcasts or row_count < 2 or forward_pass.task.mixes_samples:
        return
    detector = BroadcastDetector(row_count)
    # The code may require a fixed or even batch size.
    with discard_side_effects(forward_pass), suppress(RuntimeError, ValueError, AssertionError), detector:
        forward_pass.train()
        compute_training_losses(forward_pass, select_rows(result.batch, slice(row_count)), optimizer_wrappers)
    for location, description in result.broadcasts.items():
        if location in detector.descriptions:
            raise InputError(f"{location} {description}")


def dry_run_evaluation(evaluator: Evaluator, batch: Batch) -> DryRunResult:
    """Evaluate `batch` and return its `DryRunResult`, or propagate the error. Set `needs_gradients` if required."""
    forward_pass = evaluator.forward_pass
    task = forward_pass.task
    with annotate_errors(batch):
        try:
            with discard_side_effects(forward_pass), forward_pass.use_evaluation_mode(), _OperationCounter() as counter:
                prepared_batch = copy_and_prepare_batch(forward_pass, batch)
                if not is_evaluated_by_training_step(task):
                    task.check_outputs(forward_pass.compute_outputs(map_tensors(Tensor.clone, prepared_batch)))
                    counter.value_count = 0
                reported_values, outputs = evaluator.compute_losses(prepared_batch)
                task.record_output_shape(outputs)
                if task.build_evaluator():
                    task.collect_predictions(outputs, prepared_batch, 0)
                if build_metrics(task.metrics):
                    task.for_metrics(outputs, prepared_batch)
        except RuntimeError as error:
            if forward_pass.needs_gradients or not is_missing_gradient_error(error):
                raise
            forward_pass.needs_gradients = True
            return dry_run_evaluation(evaluator, batch)
    values_per_sample = counter.value_count / count_rows(batch)
    return DryRunResult(values_per_sample, loss_names=set(reported_values), applies_dropout=counter.applies_dropout)


def detect_evaluation_dropout(forward_pass: ForwardPass, batch: Batch) -> bool:
    """Return whether the model applies dropout to `batch` in evaluation mode, which it need not support."""
    counter = _OperationCounter()
    with discard_side_effects(forward_pass), forward_pass.use_evaluation_mode(), suppress(Exception), counter:
        forward_pass.compute_outputs(copy_and_prepare_batch(forward_pass, batch))
    return counter.applies_dropout


def dry_run_inference(forward_pass: ForwardPass, batch: Batch, compute_outputs: Callable[[Batch], Any]) -> DryRunResult:
    """Return the `DryRunResult` of `compute_outputs(batch)`. Raise if it fails or the task rejects its outputs."""
    with discard_side_effects(forward_pass), annotate_errors(batch), _OperationCounter() as counter:
        forward_pass.task.check_outputs(compute_outputs(map_tensors(Tensor.clone, batch)))
    return DryRunResult(counter.value_count / count_rows(batch))


class _OperationCounter(TorchFunctionMode):
    operation_count = 0
    value_count = 0
    takes_derivatives = False
    applies_dropout = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.takes_derivatives |= function is torch.autograd.grad
        self.applies_dropout |= _is_active_dropout(getattr(function, "__name__", ""), args, kwargs or {})
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not torch.nn.parameter.is_lazy(result):
            self.operation_count += 1
            self.value_count += result.numel()
        return result


class _DataWriteRecorder(TorchFunctionMode):
    """Records the tensors that are written through `.data`, which is an alias with its own version counter."""

    def __init__(self) -> None:
        super().__init__()
        self._aliases: list[tuple[Tensor, Tensor]] = []
        self._assigned_tensors: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__self__", None) is Tensor.data and args[0].is_leaf and not args[0].is_inference():
            if function.__name__ == "__set__":
                self._assigned_tensors.append(args[0])
            else:
                self._aliases.append((args[0], result))
        return result

    def list_written_tensors(self) -> list[Tensor]:
        return [*self._assigned_tensors, *(tensor for tensor, alias in self._aliases if alias._version)]


def _is_active_dropout(function_name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    if function_name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    if function_name not in _DROPOUT_FUNCTIONS:
        return False
    arguments = {**dict(zip(("input", "p", "train"), args, strict=False)), **kwargs}
    return bool(arguments.get("p") and arguments.get("training", arguments.get("train")))


@contextmanager
def annotate_errors(batch: Batch) -> Iterator[None]:
    """Add the shapes of `batch` to an error. An error without user-code frames becomes an `InputError`."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError) as error:
        if isinstance(error, AssertionError) and not format_sharding_hint(error):
            raise
        if isinstance(error, TrainerError) or is_out_of_memory(error) or hasattr(error, "__notes__"):
            raise
        fields = {key: value for key, value in batch.items() if key != "id"}
        shapes = map_tensors(lambda tensor: tuple(tensor.shape), fields)
        descriptions = [f"{key} {'a list' if isinstance(shape, list) else shape}" for key, shape in shapes.items()]
        location = f"{ERROR_LOCATION} on the first batch, with {' and '.join(descriptions)}"
        hint = _format_hint(error, batch)
        if any(is_user_file(frame.filename) for frame in traceback.extract_tb(error.__traceback__)):
            error.add_note(f"In {location}.{hint}")
            raise
        raise InputError(f"The model and task fail in {location}: {error}{hint}") from None


def _format_hint(error: Exception, batch: Batch) -> str:
    if sharding_hint := format_sharding_hint(error):
        return f" {sharding_hint}"
    inputs = batch.get("input")
    if isinstance(inputs, list) and isinstance(inputs[0], Tensor):
        return " The samples' inputs differ in shape, so they form a list. Set `data.collate: pad`, or resize them."
    if "multi-target not supported" in str(error):
        return " If a sample can have several labels, set task.type: multi_label."
    if "Expected target size" in str(error):
        return " If the classes are on the output's last axis, set task.class_axis: -1."
    if "Target" in str(error):
        return " Class indices start at 0, and the model needs an output for each class."
    return ""
