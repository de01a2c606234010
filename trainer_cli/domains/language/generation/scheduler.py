"""Continuous batching: completions start and finish between decode steps, without waiting for each other."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from trainer_cli.domains.language.generation.general_decoder import GeneralDecoder
from trainer_cli.domains.language.generation.running_batch import GenerationJob, RunningBatch
from trainer_cli.domains.language.generation.sampling import SamplingOptions


@dataclass
class _GeneralBatch:
    jobs: list[GenerationJob]
    steps: Iterator[int]


class Scheduler:
    """Runs jobs in their order of arrival, up to `max_batch_size` at a time. It is not thread-safe.

    Jobs join the `running_batch`. If the model has none, or a sequence is longer than `context_length`, they use the
    general decoder. Rows cannot be added to a transformers cache, so those batches are stepped round-robin.
    """

    def __init__(
        self,
        running_batch: RunningBatch | None,
        general_decoder: GeneralDecoder,
        context_length: int | None,
        end_tokens: Collection[int],
        max_batch_size: int,
    ) -> None:
        self._running_batch = running_batch
        self._general_decoder = general_decoder
        self._is_general_decoder_cached = general_decoder.has_cache
        self._context_length = context_length
        self._end_tokens = end_tokens
        self._max_batch_size = max_batch_size
        self._waiting_jobs: deque[GenerationJob] = deque()
        self._general_batches: list[_GeneralBatch] = []

    @property
    def is_idle(self) -> bool:
        return not (self._waiting_jobs or self._general_batches or self._get_cached_jobs())

    def add_job(self, job: GenerationJob) -> None:
        self._waiting_jobs.append(job)

    def run_step(self) -> list[int]:
        """Start the waiting jobs that fit, and run one step of each batch. Return the sizes of those batches."""
        batch_sizes = []
        running_batch = self._running_batch
        with torch.no_grad():
            general_jobs = self._release_cached_jobs()
            self._start_waiting_jobs(general_jobs)
            if running_batch and running_batch.jobs:
                batch_sizes.append(len(running_batch.jobs))
                with _fail_jobs_on_error(running_batch.jobs):
                    running_batch.run_step()
        self._group_general_jobs(general_jobs)
        for batch in self._general_batches:
            with _fail_jobs_on_error(batch.jobs):
                batch_sizes.append(next(batch.steps, 0))
        self._general_batches = [batch for batch in self._general_batches if _select_unfinished(batch.jobs)]
        return [size for size in batch_sizes if size]

    def _get_cached_jobs(self) -> list[GenerationJob]:
        return self._running_batch.jobs if self._running_batch else []

    def _fits_context(self, job: GenerationJob) -> bool:
        return self._context_length is None or job.length <= self._context_length

    def _release_cached_jobs(self) -> list[GenerationJob]:
        """Remove the jobs that have finished or exceed `context_length` from the running batch. Return the latter."""
        jobs = [job for job in self._get_cached_jobs() if job.completion.is_finished or not self._fits_context(job)]
        with _fail_jobs_on_error(self._get_cached_jobs()):
            for job in reversed(jobs):
                assert self._running_batch
                self._running_batch.remove_job(job)
        return _select_unfinished(jobs)

    def _start_waiting_jobs(self, general_jobs: list[GenerationJob]) -> None:
        """Move waiting jobs to the running batch, or to `general_jobs`, which are about to form general batches."""
        general_job_count = sum(len(_select_unfinished(batch.jobs)) for batch in self._general_batches)
        while self._waiting_jobs:
            job = self._waiting_jobs[0]
            if not job.completion.is_finished:
                if general_job_count + len(general_jobs) + len(self._get_cached_jobs()) >= self._max_batch_size:
                    break
                if not (self._running_batch and self._fits_context(job)):
                    general_jobs.append(job)
                elif self._running_batch.has_capacity(job):
                    with _fail_jobs_on_error([job]):
                        self._running_batch.add_job(job)
                else:
                    break
            self._waiting_jobs.popleft()

    def _group_general_jobs(self, new_jobs: list[GenerationJob]) -> None:
        """Batch `new_jobs` by their options. Without a cache, they also join the jobs that are already running."""
        if new_jobs and not self._is_general_decoder_cached:
            new_jobs = [job for batch in self._general_batches for job in _select_unfinished(batch.jobs)] + new_jobs
            self._general_batches = []
        jobs_by_options = defaultdict[SamplingOptions, list[GenerationJob]](list)
        for job in new_jobs:
            jobs_by_options[job.options].append(job)
        self._general_batches += [self._create_general_batch(jobs) for jobs in jobs_by_options.values()]

    def _create_general_batch(self, jobs: list[GenerationJob]) -> _GeneralBatch:
        job_by_completion_id = {id(job.completion): job for job in jobs}
        steps = self._general_decoder.iterate_steps(
            [job.completion for job in jobs],
            jobs[0].options,
            self._end_tokens,
            lambda completion: job_by_completion_id[id(completion)].on_token(),
        )
        return _GeneralBatch(jobs, steps)


def _select_unfinished(jobs: list[GenerationJob]) -> list[GenerationJob]:
    return [job for job in jobs if not job.completion.is_finished]


@contextmanager
def _fail_jobs_on_error(jobs: list[GenerationJob]) -> Iterator[None]:
    """Pass an exception of the block to each unfinished job, and empty the list `jobs`."""
    try:
        yield
    except Exception as error:
        for job in _select_unfinished(jobs):
            job.on_error(error)
        jobs.clear()
