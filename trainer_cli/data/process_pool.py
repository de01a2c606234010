"""A pool of forked processes that return arrays through shared memory.

Decoding in threads is limited by the GIL, and competes for it with the thread that launches GPU kernels. The standard
pools send results through a pipe, which needs the GIL again for every 64 KiB. These workers write arrays to anonymous
shared memory instead, which the size of /dev/shm does not limit.
"""

import gc
import mmap
import operator
import os
import pickle
import queue
import signal
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch

from trainer_cli.utils.system import STOP_SIGNALS

T = TypeVar("T")

_BUFFER_BYTES = 2**26  # For each worker. Only the pages that it writes are allocated.
_ALIGNMENT_BYTES = 64

_shared_pools: "weakref.WeakValueDictionary[int, ProcessPool]" = weakref.WeakValueDictionary()  # By process id.


class WorkerError(Exception):
    """A call raised an exception in a worker, or the worker exited. Repeat the call locally to get the cause."""


class ProcessPool:
    """Runs `function` in `worker_count` forked processes, which exit when the pool is garbage-collected.

    `function` is inherited through the fork, so it may be a closure. It must not use CUDA or inherited file
    descriptors. By default, each argument is itself a picklable callable that takes no arguments.
    """

    def __init__(self, worker_count: int, function: Callable[[Any], Any] = operator.call) -> None:
        self.worker_count = worker_count
        self._idle_workers = queue.SimpleQueue[_Worker]()
        workers: list[_Worker] = []
        weakref.finalize(self, _stop_workers, workers, os.getpid())
        for _ in range(worker_count):
            workers.append(_Worker(function))
            self._idle_workers.put(workers[-1])

    def run_call(self, argument: Any, consume_result: Callable[[Any], T]) -> T:
        """Return `consume_result(function(argument))`, blocking until a worker is idle. This is thread-safe.

        Arrays in the result are views of the worker's buffer, so `consume_result` must copy them.
        Raises `WorkerError` if the call fails.
        """
        worker = self._idle_workers.get()
        try:
            return consume_result(worker.run_call(argument))
        finally:
            self._idle_workers.put(worker)


def get_shared_pool() -> ProcessPool | None:
    """Return the pool from `start_shared_pool`, if anything still references it."""
    return _shared_pools.get(os.getpid())


def start_shared_pool(worker_count: int) -> ProcessPool:
    """Return the pool that all loaders of this process share, starting one if none has `worker_count` workers."""
    pool = get_shared_pool()
    if pool is None or pool.worker_count != worker_count:
        pool = ProcessPool(worker_count)
        _shared_pools[os.getpid()] = pool
    return pool


class _Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES))
        self.connection, child_connection = Pipe()
        # The child keeps this mask, so a signal to the process group leaves it running until the checkpoint is saved.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # fork() warns with threads.
                self.process_id = os.fork()
            if self.process_id == 0:
                self._serve_calls(function, child_connection)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            child_connection.close()

    def run_call(self, argument: Any) -> Any:
        try:
            self.connection.send(argument)
            payload, byte_ranges = self.connection.recv()
        except (EOFError, OSError) as error:
            raise WorkerError(f"Worker process {self.process_id} has exited.") from error
        if payload is None:
            raise WorkerError(f"The call raised an exception in worker process {self.process_id}.")
        return pickle.loads(payload, buffers=[self._buffer[start:stop] for start, stop in byte_ranges])

    def _serve_calls(self, function: Callable[[Any], Any], connection: Connection) -> NoReturn:
        """Call `function` on each argument from `connection`, until the parent closes it or exits."""
        try:
            gc.freeze()  # Collecting an inherited CUDA tensor would crash the child.
            # Inherited descriptors would keep the run directory locked, and other workers' connections open.
            os.closerange(3, connection.fileno())
            os.closerange(connection.fileno() + 1, _find_max_descriptor() + 1)
            torch.set_num_threads(1)
            while True:
                argument = connection.recv()
                try:
                    reply = self._serialize_result(function(argument))
                except Exception:
                    connection.send((None, []))
                else:
                    connection.send(reply)
        finally:
            os._exit(0)

    def _serialize_result(self, result: Any) -> tuple[bytes, list[tuple[int, int]]]:
        """Return the pickled `result`, and the byte ranges of the arrays that were written to the buffer."""
        byte_ranges: list[tuple[int, int]] = []

        def store_array(array: pickle.PickleBuffer) -> bool:
            """Copy `array` to the shared buffer. Return True if it does not fit, so pickle serializes it in-band."""
            content = array.raw()
            start = byte_ranges[-1][1] if byte_ranges else 0
            start += -start % _ALIGNMENT_BYTES
            stop = start + len(content)
            if stop > len(self._buffer):
                return True
            self._buffer[start:stop] = content
            byte_ranges.append((start, stop))
            return False

        return pickle.dumps(result, protocol=5, buffer_callback=store_array), byte_ranges


def _find_max_descriptor() -> int:
    # The limit on open files can be 2**30, and a kernel without close_range() would need a call for each.
    return max(int(name) for name in os.listdir("/dev/fd"))  # noqa: PTH208


def _stop_workers(workers: list[_Worker], parent_process_id: int) -> None:
    if os.getpid() != parent_process_id:
        return
    for worker in workers:
        worker.connection.close()
        with suppress(ProcessLookupError):
            os.kill(worker.process_id, signal.SIGKILL)
    for worker in workers:
        with suppress(ChildProcessError):
            os.waitpid(worker.process_id, 0)
