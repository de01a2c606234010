"""Splitting a rank's local batch into micro-batches, for training and for evaluation."""

import math
from typing import NamedTuple, Self

import torch

from trainer_cli.data.batch import Batch, count_rows, select_rows
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.tasks.base import overrides_method
from trainer_cli.utils.tensors import get_partition_slice


class BatchPartition(NamedTuple):
    """The contiguous rows of a global batch assigned to one rank."""

    start: int
    row_count: int  # If 0, the rank runs a dummy batch, so that it still participates in collectives.
    max_row_count: int  # The largest `row_count` of any rank.
    global_row_count: int

    @classmethod
    def from_global_size(cls, global_size: int, group: ProcessGroup) -> Self:
        """Return the partition that the loaders use."""
        rows = get_partition_slice(global_size, group.rank, group.size)
        return cls(rows.start, rows.stop - rows.start, math.ceil(global_size / group.size), global_size)

    def count_micro_batches(self, micro_batch_size: int | None) -> int:
        """Return the number of micro-batches, which is the same on every rank."""
        return math.ceil(self.max_row_count / micro_batch_size) if micro_batch_size else 1


class MicroBatch(NamedTuple):
    batch: Batch
    start: int  # The index of its first row in the global batch.
    row_count: int  # 0 for a dummy batch, which must not contribute to gradients or metrics.


def prepare_batch(forward_pass: ForwardPass, batch: Batch, partition: BatchPartition) -> tuple[Batch, BatchPartition]:
    """Call the task's `prepare_batch` without gradients, and return the new batch with its partition.

    A task may change the number of rows, so the ranks exchange their counts. Every rank must call this together.
    """
    if not overrides_method(forward_pass.task, "prepare_batch"):
        return batch, partition
    group = forward_pass.group
    with torch.no_grad(), forward_pass.autocast():
        batch = forward_pass.task.prepare_batch(forward_pass.model, batch)
    row_counts = group.all_gather_integer(count_rows(batch) if partition.row_count else 0)
    start = sum(row_counts[: group.rank])
    return batch, BatchPartition(start, row_counts[group.rank], max(row_counts), sum(row_counts))


def split_batch(
    batch: Batch, partition: BatchPartition, micro_batch_count: int, dummy_row_count: int = 1
) -> list[MicroBatch]:
    """Return `micro_batch_count` contiguous micro-batches of near-equal size.

    If the rank has fewer rows than that, the rest are dummy batches of up to `dummy_row_count` rows.
    """
    if micro_batch_count == 1:
        return [MicroBatch(batch, partition.start, partition.row_count)]
    local_row_count = min(partition.row_count, count_rows(batch))
    micro_batches = []
    for index in range(micro_batch_count):
        rows = get_partition_slice(local_row_count, index, micro_batch_count)
        row_count = rows.stop - rows.start
        micro_batch = select_rows(batch, rows if row_count else slice(dummy_row_count))
        micro_batches.append(MicroBatch(micro_batch, partition.start + rows.start, row_count))
    return micro_batches
