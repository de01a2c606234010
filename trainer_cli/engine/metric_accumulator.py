"""Accumulating the losses, metrics and predictions of one evaluation.

On a GPU, batches are queued and read back together, so that evaluation does not synchronize on each batch.
"""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer_cli.data.batch import Batch, count_rows, map_tensors
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.evaluation_result import EvaluationResult
from trainer_cli.engine.forward import ReportedValues
from trainer_cli.engine.non_finite import (
    build_non_finite_error,
    compute_row_maxima,
    find_non_finite_rows,
    has_row_count,
    summarize_input_rows,
)
from trainer_cli.engine.running_means import RunningMeans, fetch_columns
from trainer_cli.errors import InputError, TrainerError
from trainer_cli.tasks.base import Task
from trainer_cli.tasks.metrics.base import Metric, build_metrics, is_custom_metric
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions

_MAX_PENDING_BATCHES = 256
_MAX_PENDING_BYTES = 2**27


class _PendingBatch(NamedTuple):
    batch: Batch
    outputs: Any
    reported: ReportedValues  # It includes `weight`.
    first_id: int


class MetricAccumulator:
    """Accumulates one rank's evaluation results. `compute_result` raises on all ranks if any is not finite."""

    def __init__(self, task: Task, group: ProcessGroup) -> None:
        self.task = task
        self.group = group
        self.sample_count = 0  # Counted by the caller, since `prepare_batch` may change the number of rows.
        self._row_count = 0
        self._means = RunningMeans()
        self._metrics: list[Metric] | None = None
        self._split_evaluator: SplitEvaluator | None = None
        self._predictions: list[Predictions] = []
        self._plots: dict[str, Any] = {}
        self._pending_batches: list[_PendingBatch] = []
        self._pending_bytes = 0
        self._error: TrainerError | None = None

    def add_batch(self, batch: Batch, row_count: int, reported_values: ReportedValues, outputs: Any) -> None:
        """Add a micro-batch with `row_count` rows. That is 0 for a dummy batch, which is ignored."""
        if self._metrics is None:
            self._build_metrics(batch, outputs)
        if not row_count or self._error:
            return
        pending_batch = _PendingBatch(
            batch, outputs, reported_values | {"weight": self.task.weight(batch)}, self._row_count
        )
        self._row_count += row_count
        if self.group.device.type == "cpu":
            self._pending_batches.append(pending_batch)
            self.flush()
        else:
            self._enqueue_copy(pending_batch)
        if self._metrics and not self._error:
            self._update_metrics(self._metrics, batch, outputs)

    def _build_metrics(self, batch: Batch, outputs: Any) -> None:
        self.task.record_output_shape(outputs)
        self._metrics = build_metrics(self.task.metrics)
        self._split_evaluator = self.task.build_evaluator()
        images = self.task.render_images(outputs, batch)
        if images:
            from trainer_cli.engine.media import encode_png_base64  # Most runs do not need Pillow.

            self._plots = {"pictures": {title: encode_png_base64(image) for title, image in images.items()}}

    def _update_metrics(self, metrics: list[Metric], batch: Batch, outputs: Any) -> None:
        try:
            arguments = self.task.for_metrics(outputs, batch)
            for metric in metrics:
                metric.update(*arguments)
        except Exception:
            self.flush()  # If a metric has rejected non-finite values, report the sample instead.
            if self._error is None:
                raise

    def _enqueue_copy(self, pending_batch: _PendingBatch) -> None:
        """Enqueue a copy of `pending_batch` for `flush`, because hooks and later batches may overwrite its tensors."""
        batch = {
            key: map_tensors(summarize_input_rows if key == "input" else Tensor.clone, value)
            for key, value in pending_batch.batch.items()
        }
        outputs = None
        if self._split_evaluator:
            outputs = map_tensors(Tensor.clone, pending_batch.outputs)
        elif has_row_count(pending_batch.outputs, count_rows(batch)) and pending_batch.outputs.is_floating_point():
            outputs = compute_row_maxima(pending_batch.outputs)
        reported_values = map_tensors(Tensor.clone, pending_batch.reported)
        self._pending_batches.append(_PendingBatch(batch, outputs, reported_values, pending_batch.first_id))
        self._pending_bytes += sum(leaf.nbytes for leaf in tree_leaves((batch, outputs)) if isinstance(leaf, Tensor))
        if len(self._pending_batches) == _MAX_PENDING_BATCHES or self._pending_bytes >= _MAX_PENDING_BYTES:
            self.flush()

    def flush(self) -> None:
        """Read the queued batches back from the device, and check that their results are finite."""
        pending_batches = self._pending_batches
        self._pending_batches = []
        self._pending_bytes = 0
        if not pending_batches:
            return
        columns = fetch_columns([pending_batch.reported for pending_batch in pending_batches])
        weights = columns.pop("weight")
        for pending_batch, loss, weight in zip(pending_batches, columns["loss"], weights, strict=True):
            has_finite_outputs = self._collect_predictions(pending_batch)
            if not has_finite_outputs or (weight and not math.isfinite(loss)):
                self._error = build_non_finite_error(pending_batch.batch, pending_batch.outputs, pending_batch.first_id)
                return
        self._means.add(columns, weights)

    def _collect_predictions(self, pending_batch: _PendingBatch) -> bool:
        """Store the batch's predictions if the task has a `SplitEvaluator`. Return False if any is not finite."""
        if not self._split_evaluator:
            return True
        predictions = self.task.collect_predictions(pending_batch.outputs, pending_batch.batch, pending_batch.first_id)
        self._predictions.append(predictions)
        return not (len(predictions) and find_non_finite_rows(predictions.outputs).any())

    def compute_result(self, postprocessing: PostprocessingParameters | None) -> EvaluationResult:
        """Combine all ranks' batches, after a last `flush`. With `postprocessing` None, it is fitted on these rows."""
        local_state = (self._means, self.sample_count, self._predictions, self._error)
        means_by_rank, sample_counts, predictions_by_rank, errors = zip(
            *self.group.all_gather_object(local_state), strict=True
        )
        for error in errors:
            if error:
                raise error
        global_means = RunningMeans({"loss": [0.0, 0.0]})
        for rank_means in means_by_rank:
            global_means.merge(rank_means)
        # Interleaving the ranks' batches restores the order of the split.
        interleaved_predictions = itertools.chain.from_iterable(itertools.zip_longest(*predictions_by_rank))
        batch_predictions = [predictions for predictions in interleaved_predictions if predictions]
        result = EvaluationResult(sum(sample_counts), metrics={}, details={})
        values: dict[str, Any] = global_means.compute_means()
        if self._split_evaluator and batch_predictions:
            all_predictions = Predictions.concatenate(batch_predictions)
            split_result = self._split_evaluator.evaluate_predictions(all_predictions, postprocessing)
            values |= split_result.metrics
            result.details |= split_result.details
            result.plots |= split_result.plots
            result.postprocessing = split_result.postprocessing
        for metric in self._metrics or ():
            metric_values = metric.compute(self.group.sum_optional_tensor)
            if self.group.size > 1 and is_custom_metric(metric):
                self._check_ranks_agree(metric_values)
            values |= metric_values
        for name, value in values.items():
            if isinstance(value, int | float):
                result.metrics[name] = value
            else:
                result.details[name] = value
        result.plots |= self._plots
        return result

    def _check_ranks_agree(self, values: dict[str, Any]) -> None:
        """Raise `InputError` on all ranks if a custom metric has returned a value of its own rank's rows only."""
        scalars = {name: float(value) for name, value in values.items() if isinstance(value, int | float)}
        first_scalars, *other_scalars = self.group.all_gather_object(scalars)
        for rank, rank_scalars in enumerate(other_scalars, 1):
            for name, value in first_scalars.items():
                rank_value = rank_scalars.get(name, value)
                if not (math.isclose(value, rank_value, rel_tol=1e-6) or str(value) == str(rank_value)):
                    raise InputError(
                        f"The metric '{name}' is {value:g} on rank 0 and {rank_value:g} on rank {rank}, so it does not "
                        "cover the full split. Subclass torchmetrics.Metric, or subclass `Metric` and apply "
                        "`all_reduce_sum` to its sums."
                    )
