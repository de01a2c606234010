"""Dynamic batching: the requests that arrive while the model is busy form its next batch."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer_cli.data.item_formats import FieldError
from trainer_cli.errors import InputError
from trainer_cli.serving.routes import ServingContext

# Returns one result for each item, given the options that all of them share.
BatchFunction = Callable[[list[Any], dict[str, Any]], Sequence[Any]]


@dataclass
class _Job:
    items: list[Any]
    options: dict[str, Any]
    future: asyncio.Future[list[Any]]
    results: list[Any] = field(default_factory=list)
    error: Exception | None = None


class DynamicBatcher:
    """Calls `compute_batch` in a worker thread, on the items of several requests with equal options.

    No request waits for a batch to fill. If a batch raises, it is bisected, so only the invalid request fails. An
    `InputError` then gets the location of the item in `field_name`, the request's list of items.
    """

    def __init__(self, context: ServingContext, compute_batch: BatchFunction, field_name: str) -> None:
        self._compute_batch = compute_batch
        self._field_name = field_name
        self._max_batch_size = context.settings.max_batch_size
        self._metrics = context.metrics
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        worker = threading.Thread(target=self._run_worker, name="batcher", daemon=True)
        worker.start()
        context.exit_stack.callback(worker.join)
        context.exit_stack.callback(self._queue.put, None)

    async def compute_results(self, items: list[Any], options: dict[str, Any]) -> list[Any]:
        """Return the result for each of one request's `items`. If it is cancelled while queued, it is never run."""
        job = _Job(items, options, asyncio.get_running_loop().create_future())
        self._queue.put(job)
        return await job.future

    def _run_worker(self) -> None:
        pending_jobs: list[_Job] = []
        while True:
            while not (pending_jobs and self._queue.empty()):
                job = self._queue.get()
                if job is None:
                    return
                pending_jobs.append(job)
            batch, pending_jobs = self._select_batch(pending_jobs)
            if batch:
                self._run_jobs(batch)
                loop = batch[0].future.get_loop()
                if not loop.is_closed():
                    loop.call_soon_threadsafe(_resolve_futures, batch)

    def _select_batch(self, jobs: list[_Job]) -> tuple[list[_Job], list[_Job]]:
        """Return the oldest job with those that fit in its batch, and the other jobs. Cancelled ones are dropped."""
        batch: list[_Job] = []
        remaining_jobs = []
        row_count = 0
        for job in jobs:
            if job.future.cancelled():
                continue
            if not batch or (job.options == batch[0].options and row_count + len(job.items) <= self._max_batch_size):
                batch.append(job)
                row_count += len(job.items)
            else:
                remaining_jobs.append(job)
        return batch, remaining_jobs

    def _run_jobs(self, jobs: list[_Job]) -> None:
        items = [item for job in jobs for item in job.items]
        self._metrics.batch_size.observe(len(items))
        try:
            if len(jobs) == 1:
                results = self._compute_request_items(jobs[0], range(len(items)))
            else:
                results = self._compute_batch(items, jobs[0].options)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error = error
                return
        else:
            start = 0
            for job in jobs:
                job.results = list(results[start : start + len(job.items)])
                start += len(job.items)
            return
        # This is outside the handler, whose traceback would keep the failed batch's tensors alive.
        self._run_jobs(jobs[: len(jobs) // 2])
        self._run_jobs(jobs[len(jobs) // 2 :])

    def _compute_request_items(self, job: _Job, indices: range) -> Sequence[Any]:
        """Return the results at `indices`. Raise `FieldError` at the first item that is invalid by itself.

        Valid items may also fail together, as sequences of different lengths do, and then run in smaller batches.
        """
        try:
            return self._compute_batch(job.items[indices.start : indices.stop], job.options)
        except InputError as error:
            if len(indices) == 1:
                raise FieldError(str(error), self._field_name, indices[0]) from None
        index_chunks = (indices[: len(indices) // 2], indices[len(indices) // 2 :])
        return [result for chunk_indices in index_chunks for result in self._compute_request_items(job, chunk_indices)]


def _resolve_futures(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.results)
