"""Collectives for the CPU processes of one machine, through a file that they all map.

gloo runs each collective on its own threads. When training occupies every core, those threads wait to be
scheduled, which delays the step.
"""

import os
import select
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_cli.distributed.backends import get_backend_group
from trainer_cli.errors import RunError
from trainer_cli.utils.tensors import get_partition_slice

_SLOT_BYTES = 2**20  # A larger tensor is sent in chunks, which stay in the CPU cache.
_HEADER_BYTES = 64  # The header stores the payload's length. A whole cache line keeps the payload aligned.
_SPIN_SECONDS = 0.005  # A barrier spins this long before it blocks, because an idle core is slow to wake.


class SharedMemoryCollectives:
    """Every rank must call each method together, with contiguous tensors. All ranks get bit-identical sums."""

    def __init__(self, directory: Path, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._barrier = _PipeBarrier(directory, rank, size)
        slot_stride = _SLOT_BYTES + _HEADER_BYTES
        memory = torch.from_file(str(directory / "slots"), shared=True, size=2 * size * slot_stride, dtype=torch.uint8)
        # Double buffering: a fast rank fills one buffer while a slow rank still reads the other.
        self._buffers = [
            (buffer[:, :_HEADER_BYTES].view(torch.int64).numpy()[:, 0], buffer[:, _HEADER_BYTES:])
            for buffer in memory.view(2, size, slot_stride)
        ]

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Sum `tensor` over the ranks, in place."""
        for chunk in _split_into_chunks(tensor):
            rows = self.all_gather(chunk)
            if rows.nbytes <= _SLOT_BYTES:
                torch.sum(rows, 0, out=chunk)
                continue
            # For a large chunk, each rank sums only its partition of the columns.
            local_columns = rows[:, get_partition_slice(len(chunk), self._rank, self._size)]
            local_columns[0] = local_columns.sum(0)
            self._barrier.wait()
            chunk.copy_(rows[0])

    def broadcast_from_rank_zero(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's values."""
        for chunk in _split_into_chunks(tensor):
            chunk.copy_(self.all_gather(chunk)[0])

    def all_gather(self, values: Tensor) -> Tensor:
        """Return each rank's `values`, a vector that fits in one slot, as a row. It is valid until the next call."""
        self._buffers.reverse()
        byte_counts, slots = self._buffers[0]
        rows = slots.view(values.dtype)[:, : values.numel()]
        byte_counts[self._rank] = values.nbytes
        rows[self._rank] = values
        self._barrier.wait()
        if len(set(byte_counts.tolist())) > 1:
            raise RunError(
                f"The ranks passed tensors of different sizes to a collective: {byte_counts.tolist()} bytes. "
                "Each parameter and buffer must have the same shape on all ranks."
            )
        return rows


def _split_into_chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_SLOT_BYTES // tensor.itemsize)


class _PipeBarrier:
    """A barrier with one named pipe for each ordered pair of ranks.

    The kernel closes the pipes of an exited rank, so no rank blocks on it.
    """

    def __init__(self, directory: Path, rank: int, size: int) -> None:
        other_ranks = [other_rank for other_rank in range(size) if other_rank != rank]
        backend_group = get_backend_group(torch.device("cpu"))
        self._read_descriptors = {}
        for other_rank in other_ranks:
            pipe_path = directory / f"{other_rank}-to-{rank}"
            os.mkfifo(pipe_path)
            self._read_descriptors[other_rank] = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)
        dist.barrier(backend_group)
        self._write_descriptors = [
            os.open(directory / f"{rank}-to-{other_rank}", os.O_WRONLY) for other_rank in other_ranks
        ]
        dist.barrier(backend_group)

    def wait(self) -> None:
        for descriptor in self._write_descriptors:
            with suppress(BrokenPipeError):  # The read below reports which rank has exited.
                os.write(descriptor, b".")
        spin_deadline = time.monotonic() + _SPIN_SECONDS
        for other_rank, descriptor in self._read_descriptors.items():
            poller = select.poll()
            poller.register(descriptor)
            while not poller.poll(0 if time.monotonic() < spin_deadline else None):
                os.sched_yield()
            if not os.read(descriptor, 1):
                raise RunError(f"Rank {other_rank} exited while the other ranks were waiting for it.")
