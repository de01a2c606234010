"""A batch on a preallocated key-value cache, which sequences join and leave between decode steps."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer_cli.domains.language.generation.cached_models import CachedModel
from trainer_cli.domains.language.generation.completion import Completion
from trainer_cli.domains.language.generation.decode_graph import DecodeStep, capture_step, check_replayed_logits
from trainer_cli.domains.language.generation.sampling import SamplingOptions, TokenSampler, split_seeds
from trainer_cli.domains.language.generation.static_decoder import compute_cache_token_budget
from trainer_cli.domains.language.models.kv_cache import CachedAttention, KeyValueCache
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.utils.log import log
from trainer_cli.utils.sequences import find_common_prefix

_log = log.getChild("generation")  # A server suppresses the messages of `log` itself.
_MIN_CACHE_LENGTH = 256
_PREFILL_CHUNK_LENGTH = 512


@dataclass(eq=False)
class GenerationJob:
    """One completion to generate. Setting its `max_new_tokens` to 0, from any thread, cancels it.

    Attributes:
        on_token: Called after each token is appended. It may finish the completion, and must not raise.
        on_error: Called instead if a forward pass fails. The job is then dropped.
    """

    completion: Completion
    options: SamplingOptions
    on_token: Callable[[], None]
    on_error: Callable[[Exception], None]

    @property
    def length(self) -> int:
        return len(self.completion.prompt_tokens) + len(self.completion.tokens)

    @property
    def cached_tokens(self) -> list[int]:
        return (self.completion.prompt_tokens + self.completion.tokens)[:-1]


class RunningBatch:
    """Row `i` of the cache belongs to `jobs[i]`, and has all of its tokens but the last.

    On a GPU, the forward pass of a decode step is a CUDA graph, with one for each power of two of rows and keys.
    """

    def __init__(self, model: CachedModel, sampler: TokenSampler, end_tokens: Collection[int]) -> None:
        self.jobs: list[GenerationJob] = []
        # The tokens in row 0 while there is no job. A conversation's next turn starts with them.
        self._released_tokens: list[int] = []
        self._model = model
        self._sampler = sampler
        self._end_tokens = end_tokens
        self._device = model.forward_pass.group.device
        self._cache = KeyValueCache(model.get_cache_geometry(), self._device)
        self._token_budget = compute_cache_token_budget(self._cache.geometry, self._device)
        self._step_inputs = torch.empty(0)  # Each row's token and position, in memory that the graphs read.
        self._uses_graphs = self._device.type == "cuda" and model.is_capturable()
        self._graphs: dict[tuple[int, int], DecodeStep] = {}
        self._verified_shapes: set[tuple[int, int]] = set()

    def has_capacity(self, job: GenerationJob) -> bool:
        """Return whether the cache stays within its budget if all jobs and `job` reach their token limits."""
        completions = [running_job.completion for running_job in (*self.jobs, job)]
        max_length = max(len(completion.prompt_tokens) + completion.max_new_tokens for completion in completions)
        return (
            not self.jobs
            or _round_up_to_power_of_two(len(completions)) * _round_up_length(max_length) <= self._token_budget
        )

    def add_job(self, job: GenerationJob) -> None:
        """Prefill a row for `job`. The longest prefix that it shares with a cached sequence is copied instead."""
        row = len(self.jobs)
        prompt = job.completion.prompt_tokens[:-1]
        cached_sequences = [running_job.cached_tokens for running_job in self.jobs] or [self._released_tokens]
        self._released_tokens = []
        self._reserve_cache([*self.jobs, job])
        prefix_lengths = [len(find_common_prefix([prompt, tokens])) for tokens in cached_sequences]
        prefix_length = max(prefix_lengths)
        self._cache.replace_row(row, prefix_lengths.index(prefix_length), prefix_length)
        for start in range(prefix_length, len(prompt), _PREFILL_CHUNK_LENGTH):
            if job.completion.is_finished:
                return
            end = min(start + _PREFILL_CHUNK_LENGTH, len(prompt))
            position_ids = torch.arange(start, end, device=self._device)[None]
            attention = CachedAttention(self._cache, position_ids, 1, end, first_row=row)
            self._model.compute_next_logits(torch.tensor([prompt[start:end]], device=self._device), attention)
        self.jobs.append(job)

    def remove_job(self, job: GenerationJob) -> None:
        """Remove `job`, and move the last row of the cache to its index."""
        row = self.jobs.index(job)
        last_job = self.jobs.pop()
        if last_job is not job:
            self._cache.replace_row(row, len(self.jobs), last_job.length - 1)
            self.jobs[row] = last_job
        elif not self.jobs:
            self._released_tokens = job.cached_tokens

    def run_step(self) -> None:
        """Append one token to each job."""
        self._reserve_cache(self.jobs)
        logits = self._compute_logits()
        rows_by_options = defaultdict[SamplingOptions, list[int]](list)
        for row, job in enumerate(self.jobs):
            rows_by_options[job.options].append(row)
        samples = [(rows, self._sample_rows(logits, rows, options)) for options, rows in rows_by_options.items()]
        for rows, (tokens, log_probabilities) in samples:
            for row, token, log_probability in zip(rows, tokens.tolist(), log_probabilities.tolist(), strict=True):
                self.jobs[row].completion.append_token(token, log_probability, token in self._end_tokens)
                self.jobs[row].on_token()

    def _sample_rows(self, logits: Tensor, rows: list[int], options: SamplingOptions) -> tuple[Tensor, Tensor]:
        completions = [self.jobs[row].completion for row in rows]
        seeds = split_seeds([completion.seed for completion in completions]).to(self._device)
        steps = torch.tensor([len(completion.tokens) for completion in completions], device=self._device)
        return self._sampler.sample_tokens(logits[rows], options, seeds, steps)

    def _reserve_cache(self, jobs: list[GenerationJob]) -> None:
        """Grow the cache to fit `jobs`. An axis shrinks only if the other one could not grow within the budget."""
        row_count = _round_up_to_power_of_two(len(jobs))
        length = _round_up_length(max(job.length for job in jobs))
        grown_shape = (max(row_count, self._cache.row_capacity), max(length, self._cache.length_capacity))
        if grown_shape == (self._cache.row_capacity, self._cache.length_capacity):
            return
        if grown_shape[0] * grown_shape[1] <= self._token_budget:
            row_count, length = grown_shape
        self._graphs.clear()
        self._verified_shapes.clear()
        self._step_inputs = torch.zeros(
            (max(row_count, len(self._step_inputs)), 2), dtype=torch.long, device=self._device
        )
        self._cache.resize(row_count, length)

    def _compute_logits(self) -> Tensor:
        row_count = len(self.jobs)
        key_count = max(job.length for job in self.jobs)
        if self._uses_graphs:
            row_count = _round_up_to_power_of_two(row_count)
            key_count = _round_up_length(key_count)
        inputs = [[(job.completion.tokens or job.completion.prompt_tokens)[-1], job.length - 1] for job in self.jobs]
        step_inputs = self._step_inputs[:row_count]
        step_inputs.copy_(torch.tensor(inputs + [[0, 0]] * (row_count - len(inputs))))

        def run_eagerly() -> Tensor:
            attention = CachedAttention(self._cache, step_inputs[:, 1:], row_count, key_count)
            return self._model.compute_next_logits(step_inputs[:, :1], attention)

        if self._uses_graphs:
            try:
                return self._run_graph((row_count, key_count), run_eagerly)
            except RuntimeError as error:
                self._uses_graphs = False
                self._graphs.clear()
                reason = summarize_error(error)
                _log.warning(f"Disabled the CUDA graph for generation: {reason}. Falling back to eager mode.")
        return run_eagerly()

    def _run_graph(self, shape: tuple[int, int], run_eagerly: DecodeStep) -> Tensor:
        """Capture a shape's first step, compare its second with eager mode, and replay the later ones.

        A step may be repeated, since it writes the same keys and values again.
        """
        if shape not in self._graphs:
            self._graphs[shape] = capture_step(run_eagerly, self._device)
            return run_eagerly()
        logits = self._graphs[shape]()
        if shape not in self._verified_shapes:
            check_replayed_logits(logits, run_eagerly())
            self._verified_shapes.add(shape)
        return logits


def _round_up_to_power_of_two(min_size: int) -> int:
    """Return the smallest power of two that is at least `min_size`."""
    return 1 << (min_size - 1).bit_length()


def _round_up_length(length: int) -> int:
    return _round_up_to_power_of_two(max(length, _MIN_CACHE_LENGTH))
