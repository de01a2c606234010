"""Evaluating a split. Each sample counts once, regardless of the batch size and the number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.data.loaders.base import LoadedBatch, Loader
from trainer_cli.engine.evaluation_result import EvaluationResult
from trainer_cli.engine.forward import ForwardPass, ReportedValues, is_missing_gradient_error
from trainer_cli.engine.gradient_cache import concatenate_outputs
from trainer_cli.engine.manual_step import OptimizerHandle, OptimizerHandles, compute_losses_without_update
from trainer_cli.engine.metric_accumulator import MetricAccumulator
from trainer_cli.engine.micro_batches import BatchPartition, MicroBatch, prepare_batch, split_batch
from trainer_cli.engine.out_of_memory import is_out_of_memory
from trainer_cli.errors import RunError
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.tasks.base import Task, get_task_buffers, has_manual_step, overrides_method, supports_micro_batches
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters

BeforeBatch = Callable[[int, Batch], None]
AfterBatch = Callable[[int, Batch, dict[str, Any]], None]


def is_evaluated_by_training_step(task: Task) -> bool:
    """Return whether `task` has no `loss`, so that evaluation runs its `training_step` without updates."""
    return has_manual_step(task) and not overrides_method(task, "loss")


@dataclass
class Evaluator:
    forward_pass: ForwardPass
    optimizer_names: list[str]
    micro_batch_size: int | None = None
    needs_outputs: bool = True  # If False, a task may compute its loss without materializing the outputs.

    def evaluate(
        self,
        loader: Loader,
        before_batch: BeforeBatch | None = None,
        after_batch: AfterBatch | None = None,
        postprocessing: PostprocessingParameters | None = None,
        fit_postprocessing: bool = False,
    ) -> EvaluationResult:
        """Evaluate the model on `loader`, calling `before_batch` and `after_batch` around each micro-batch.

        With `fit_postprocessing`, the rows are held out, and calibration, thresholds and intervals are fitted on them.
        Otherwise `postprocessing` is applied. Every rank must call this together.
        """
        forward_pass = self.forward_pass
        context = forward_pass.context
        forward_pass.group.broadcast_from_rank_zero(forward_pass.model.buffers())
        accumulator = MetricAccumulator(forward_pass.task, forward_pass.group)
        previous_postprocessing = context.postprocessing
        context.sample_count = loader.sample_count
        context.postprocessing = None if fit_postprocessing else postprocessing
        try:
            with _use_rank_zero_task_buffers(forward_pass):
                self._accumulate_batches(loader, accumulator, before_batch, after_batch)
            applied_postprocessing = None if fit_postprocessing else postprocessing or PostprocessingParameters()
            result = accumulator.compute_result(applied_postprocessing)
            result.metrics |= forward_pass.task.evaluate_loader(loader)
            return result
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                f"Out of memory in evaluation, with batches of {self.micro_batch_size or loader.batch_size} samples. "
                "Reduce data.batch_size or train.micro_batch_size."
            ) from error
        finally:
            context.postprocessing = previous_postprocessing

    def compute_losses(self, batch: Batch) -> tuple[ReportedValues, Any]:
        """Return the values that the task reports for `batch`, and the model's detached outputs."""
        forward_pass = self.forward_pass
        if is_evaluated_by_training_step(forward_pass.task):
            handles = OptimizerHandles({name: OptimizerHandle(name) for name in self.optimizer_names})
            # A training step may also update state such as a target network, which the next batch must not read.
            with rollback_changes({"model": forward_pass.model, "task": forward_pass.task}, keep_generators=True):
                reported_values = map_tensors(Tensor.clone, compute_losses_without_update(forward_pass, batch, handles))
            outputs = forward_pass.compute_outputs(batch) if overrides_method(forward_pass.task, "metrics") else None
        else:
            _, reported_values, outputs = forward_pass.compute_losses(batch, needs_outputs=self.needs_outputs)
        if torch.is_grad_enabled():
            outputs = map_tensors(Tensor.detach, outputs)
        return reported_values, outputs

    def _accumulate_batches(
        self,
        loader: Loader,
        accumulator: MetricAccumulator,
        before_batch: BeforeBatch | None,
        after_batch: AfterBatch | None,
    ) -> None:
        forward_pass = self.forward_pass
        with ExitStack() as stack:
            if is_evaluated_by_training_step(forward_pass.task):  # It may advance generators that training uses.
                stack.enter_context(rollback_changes({"model": forward_pass.model, "task": forward_pass.task}))
            stack.enter_context(forward_pass.use_evaluation_mode())
            loaded_batches = stack.enter_context(closing(loader.read_epoch()))
            # A dummy batch runs too, because a sharded model needs every rank.
            micro_batches = self._iterate_micro_batches(loaded_batches, accumulator)
            for index, ((batch, _, row_count), forward_batches) in enumerate(micro_batches):
                forward_pass.context.is_dummy_batch = not row_count
                if before_batch:
                    before_batch(index, batch)
                if len(forward_batches) > 1:
                    reported_values, outputs = self._compute_losses_with_split_forward(batch, forward_batches)
                else:
                    reported_values, outputs = self._compute_losses_with_gradient_fallback(batch)
                accumulator.add_batch(batch, row_count, reported_values, outputs)
                if after_batch:
                    after_batch(index, batch, reported_values | {"output": outputs})
            accumulator.flush()

    def _iterate_micro_batches(
        self, loaded_batches: Iterator[LoadedBatch], accumulator: MetricAccumulator
    ) -> Iterator[tuple[MicroBatch, list[MicroBatch]]]:
        """Yield each batch that has its own loss, with the micro-batches into which its forward pass is split."""
        forward_pass = self.forward_pass
        micro_batch_size = self.micro_batch_size if supports_micro_batches(forward_pass.task) else None
        for loaded_batch in loaded_batches:
            partition = BatchPartition.from_global_size(loaded_batch.global_size, forward_pass.group)
            accumulator.sample_count += partition.row_count
            forward_pass.context.is_dummy_batch = not partition.row_count
            batch, partition = prepare_batch(forward_pass, loaded_batch.batch, partition)
            micro_batches = split_batch(batch, partition, partition.count_micro_batches(micro_batch_size))
            if forward_pass.task.mixes_samples:
                yield MicroBatch(batch, partition.start, partition.row_count), micro_batches
            else:
                yield from ((micro_batch, [micro_batch]) for micro_batch in micro_batches)

    def _compute_losses_with_split_forward(
        self, batch: Batch, micro_batches: list[MicroBatch]
    ) -> tuple[ReportedValues, Tensor]:
        forward_pass = self.forward_pass
        chunks = [forward_pass.compute_outputs(micro_batch.batch) for micro_batch in micro_batches]
        outputs = concatenate_outputs(chunks, micro_batches, batch)
        with forward_pass.autocast():
            return forward_pass.compute_losses_from_outputs(outputs, batch)[1], outputs.detach()

    def _compute_losses_with_gradient_fallback(self, batch: Batch) -> tuple[ReportedValues, Any]:
        """Return `compute_losses(batch)`, retrying with gradients enabled after a missing-gradient error.

        A task may need gradients only for some batches, as for a lazy gradient penalty.
        """
        try:
            return self.compute_losses(batch)
        except RuntimeError as error:
            if torch.is_grad_enabled() or not is_missing_gradient_error(error):
                raise
        with torch.enable_grad():
            return self.compute_losses(batch)


@contextmanager
def _use_rank_zero_task_buffers(forward_pass: ForwardPass) -> Iterator[None]:
    """Load rank 0's buffers of the task during the block, since a saved model has those. Training keeps each rank's."""
    group = forward_pass.group
    backups: list[tuple[Tensor, Tensor]] = []
    if group.size > 1:
        buffers = get_task_buffers(forward_pass.task)
        shapes_by_rank = group.all_gather_object({name: buffer.shape for name, buffer in buffers.items()})
        # A queue may have another length on each rank, and then cannot be broadcast.
        names = [
            name
            for name, shape in shapes_by_rank[0].items()
            if all(shapes.get(name) == shape for shapes in shapes_by_rank)
        ]
        backups = [(buffers[name], buffers[name].clone()) for name in names]
        group.broadcast_from_rank_zero(buffers[name] for name in names)
        backups = [(buffer, backup) for buffer, backup in backups if not buffer.equal(backup)]
    try:
        yield
    finally:
        for buffer, backup in backups:
            buffer.detach().copy_(backup)
