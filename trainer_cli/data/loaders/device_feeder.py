"""Supplying a GPU with batches, so that neither decoding nor copying delays its compute stream."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, move_to_device
from trainer_cli.data.decode_cache import DecodedArrays, prefetch_items
from trainer_cli.data.decoded_rows import DecodedRows, widen_dtype
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.process_pool import ProcessPool, start_shared_pool
from trainer_cli.data.rows import Rows
from trainer_cli.utils.system import count_usable_cores

_HOST_KEYS = ("id", "lengths")  # Error messages read the ids, and pack_padded_sequence needs lengths on the host.
_MIN_SIDE_STREAM_BYTES = 2**20  # A smaller copy takes less time than switching streams.
_MAX_BATCHES_IN_FLIGHT = 3
_MIN_PREFETCHED_BATCHES = 3
_DECODED_ROWS_PER_TASK = 16
_CACHED_BYTES_PER_TASK = 2**23
_MIN_ROWS_FOR_PROCESSES = 1024  # Threads decode fewer rows in less time than it takes to fork.


@dataclass
class _PendingBatch:
    rows: Tensor
    buffers: dict[str, Tensor] = field(default_factory=dict)  # In pinned memory, by batch key.
    tasks: list[Future[bool]] = field(default_factory=list)


class DeviceFeeder:
    """Copies batches to one CUDA device. All CUDA calls are made from the calling thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream: torch.cuda.Stream | None = None
        self._batch_events = deque[torch.cuda.Event]()
        self._pool: ProcessPool | None = None  # This reference keeps the workers alive between epochs.

    def move_batch(self, batch: Batch) -> Batch:
        """Return `batch` on the device, ready for use on the current stream. This does not drain that stream."""
        has_large_tensor = False

        def move_tensor(tensor: Tensor) -> Tensor:
            nonlocal has_large_tensor
            # Token ids and attention masks always go through copy_to_device, which retains their host copies.
            is_dense = tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.ndim > 2)
            if not (tensor.is_cpu and is_dense and tensor.nbytes >= _MIN_SIDE_STREAM_BYTES):
                return copy_to_device(tensor, self._device)
            has_large_tensor = True
            return self._copy_on_side_stream(tensor)

        device_fields = {
            key: value if key in _HOST_KEYS else move_to_device(value, move_tensor, self._device)
            for key, value in batch.items()
        }
        if has_large_tensor:
            self._limit_batches_in_flight()
        return device_fields

    def read_batches(
        self, source: DecodedRows, batches: Sequence[Tensor], workers: int | Literal["auto"]
    ) -> Generator[Batch, None, None]:
        """Yield `source.read_batch(rows)` on the device, for each of `batches`.

        The next batches are decoded into pinned memory meanwhile, by `workers` processes if there are many rows.
        `source` must satisfy `can_prefetch`.
        """
        if not batches:
            return
        worker_count = count_usable_cores() if workers in ("auto", 0) else int(workers)
        fields = {key: arrays for key, arrays in source.decoded_fields.items() if not arrays.is_resident}
        examples = {key: arrays.read_rows(batches[0][:1]) for key, arrays in fields.items()}
        needs_decoding = any(arrays.create_job and not arrays.is_cached for arrays in fields.values())
        if needs_decoding and workers != 0 and sum(map(len, batches)) >= _MIN_ROWS_FOR_PROCESSES:
            self._pool = start_shared_pool(worker_count)
        executor = ThreadPoolExecutor(worker_count)

        def start_batch(rows: Tensor) -> _PendingBatch:
            pending_batch = _PendingBatch(rows)
            for key, example in examples.items():
                buffer = torch.empty((len(rows), *example.shape[1:]), dtype=example.dtype, pin_memory=True)
                pending_batch.buffers[key] = buffer
                pending_batch.tasks += self._submit_tasks(executor, fields[key], rows, buffer)
            return pending_batch

        batches_to_occupy_workers = math.ceil(2 * worker_count * _DECODED_ROWS_PER_TASK / len(batches[0]))
        lookahead = max(_MIN_PREFETCHED_BATCHES, min(batches_to_occupy_workers, 2 * worker_count))
        try:
            for pending_batch in prefetch_items(map(start_batch, batches), lookahead):
                yield self._finish_batch(source, pending_batch)
        finally:
            executor.shutdown(cancel_futures=True)

    def _submit_tasks(
        self, executor: ThreadPoolExecutor, arrays: DecodedArrays, rows: Tensor, buffer: Tensor
    ) -> list[Future[bool]]:
        row_list = rows.tolist()
        destination = buffer.numpy()
        task_size = max(1, _CACHED_BYTES_PER_TASK // destination[0].nbytes)
        if not arrays.is_cached:
            task_size = min(task_size, _DECODED_ROWS_PER_TASK)
        slices = [slice(start, start + task_size) for start in range(0, len(row_list), task_size)]
        return [
            executor.submit(arrays.copy_rows, row_list[task_slice], destination[task_slice], self._pool)
            for task_slice in slices
        ]

    def _finish_batch(self, source: DecodedRows, pending_batch: _PendingBatch) -> Batch:
        if not all(task.result() for task in pending_batch.tasks):  # The batch mixes images of different bit depths.
            return self.move_batch(source.read_batch(pending_batch.rows))
        compact_fields = {
            key: pending_batch.buffers[key] if key in pending_batch.buffers else arrays.read_rows(pending_batch.rows)
            for key, arrays in source.decoded_fields.items()
        }
        batch = self.move_batch(source.read_metadata(pending_batch.rows) | compact_fields)
        return batch | {key: widen_dtype(batch[key]) for key in compact_fields}

    def _copy_on_side_stream(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device, copied on a side stream so that the copy overlaps with the previous step."""
        if self._copy_stream is None:
            self._copy_stream = torch.cuda.Stream(self._device)
        compute_stream = torch.cuda.current_stream(self._device)
        pinned_tensor = tensor.pin_memory()  # Its allocator does not reuse the memory before the copy completes.
        with torch.cuda.stream(self._copy_stream):
            device_tensor = pinned_tensor.to(self._device, non_blocking=True)
        compute_stream.wait_stream(self._copy_stream)
        device_tensor.record_stream(compute_stream)  # It was allocated on the copy stream.
        return device_tensor

    def _limit_batches_in_flight(self) -> None:
        """Bound the memory of enqueued batches. With CUDA graphs, the host could otherwise run many steps ahead."""
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        self._batch_events.append(event)
        if len(self._batch_events) > _MAX_BATCHES_IN_FLIGHT:
            self._batch_events.popleft().synchronize()


def can_prefetch(source: Rows) -> bool:
    """Return whether `source` has decoded fields that are read from files, as `DeviceFeeder.read_batches` requires."""
    return isinstance(source, DecodedRows) and not all(arrays.is_resident for arrays in source.decoded_fields.values())
