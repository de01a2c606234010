"""Prefetching batches in DataLoader worker processes."""

import pickle
import shutil
import signal
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.errors import TrainerError
from trainer_cli.utils.system import STOP_SIGNALS, count_usable_cores, set_parent_death_signal

WorkerResult = Batch | str | None  # A batch, or an indication that reading it has changed user code's state.
ReadBatch = Callable[[Tensor], WorkerResult]

_SHARED_MEMORY_PATH = Path("/dev/shm")
_BATCHES_PER_WORKER = 8  # The batches in a worker's queue, with a safety margin.
_MIN_SECONDS_PER_BATCH = 0.004
_MIN_REMAINING_SECONDS = 0.5
_READ_BOUND_SECONDS_PER_BATCH = 0.03
_MAX_WORKERS = 8
_MAX_WORKERS_FOR_SLOW_GPU_INPUT = 32


def choose_worker_count(seconds_per_batch: float, remaining_batches: int, device: torch.device) -> int:
    """Return the number of workers for `data.workers: auto`. It cannot change results, so it may depend on timing."""
    if seconds_per_batch < _MIN_SECONDS_PER_BATCH or seconds_per_batch * remaining_batches < _MIN_REMAINING_SECONDS:
        return 0
    core_count = count_usable_cores()
    is_read_bound = seconds_per_batch > _READ_BOUND_SECONDS_PER_BATCH
    if device.type != "cpu":
        return min(core_count, _MAX_WORKERS_FOR_SLOW_GPU_INPUT if is_read_bound else _MAX_WORKERS)
    return min(_MAX_WORKERS, core_count if is_read_bound else core_count // 4)


@dataclass
class _BatchDataset(Dataset[Any]):
    read_batch: ReadBatch
    worker_count: int

    def __getitem__(self, rows: list[int]) -> Any:
        try:
            batch = self.read_batch(torch.tensor(rows))
        except TrainerError as error:
            return error  # DataLoader would add a traceback to the message of a raised error.
        # Tensors are sent through /dev/shm, which Docker limits to 64 MB. Bytes are sent through a pipe.
        tensor_sizes: list[int] = []
        map_tensors(lambda tensor: tensor_sizes.append(tensor.numel() * tensor.itemsize), batch)
        required_bytes = sum(tensor_sizes) * self.worker_count * _BATCHES_PER_WORKER
        if _SHARED_MEMORY_PATH.exists() and shutil.disk_usage(_SHARED_MEMORY_PATH).free < required_bytes:
            return pickle.dumps(batch)
        return batch


def read_in_workers(
    read_batch: ReadBatch, row_batches: Iterator[Tensor], worker_count: int
) -> Generator[WorkerResult, None, None]:
    """Yield `read_batch(rows)` for each of `row_batches` in order, computed ahead by `worker_count` processes."""
    loader: DataLoader[Any] = DataLoader(
        _BatchDataset(read_batch, worker_count),
        sampler=(rows.tolist() for rows in row_batches),
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=worker_count,
        multiprocessing_context="fork",  # Workers inherit the current state of the ops, with no pickling.
        worker_init_fn=lambda _: set_parent_death_signal(),
        generator=torch.Generator(),  # Otherwise the DataLoader would advance the global generator.
    )
    # Workers inherit the mask, so a signal to the process group leaves them running until the checkpoint is saved.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        results: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    try:
        for result in results:
            if isinstance(result, TrainerError):
                raise result
            yield pickle.loads(result) if isinstance(result, bytes) else result
    finally:
        # The traceback of an exception would keep the iterator and its workers alive.
        results._shutdown_workers()
