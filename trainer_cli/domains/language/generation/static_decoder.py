"""Decoding from a preallocated key-value cache, with a CUDA graph for the decode step.

The prefill caches each prompt except its last token. Every generated token, including the first, then comes from the
same decode step, in which each row has its own position.
"""

import math
from collections.abc import Collection, Hashable
from functools import partial

import torch
from torch import Tensor

from trainer_cli.domains.language.chat.rows import pad_sequences
from trainer_cli.domains.language.generation.cached_models import CachedModel
from trainer_cli.domains.language.generation.completion import (
    MAX_BATCH_TOKENS,
    Completion,
    ProgressCallback,
    split_into_batches,
)
from trainer_cli.domains.language.generation.decode_graph import DecodeStep, build_verified_graph
from trainer_cli.domains.language.generation.decode_state import DecodeState
from trainer_cli.domains.language.generation.sampling import SamplingOptions, TokenSampler, split_seeds
from trainer_cli.domains.language.models.kv_cache import CachedAttention, CacheGeometry, KeyValueCache
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.utils.log import log
from trainer_cli.utils.sequences import find_common_prefix

_MAX_GPU_BATCH_SIZE = 128
_GPU_CACHE_MEMORY_FRACTION = 0.2  # Of the total memory: free memory would make batches depend on other processes.
_CACHE_LENGTH_MULTIPLE = 128
_MAX_PREFILL_CHUNK_TOKENS = 8192
_MAX_PREFILL_CHUNK_LENGTH = 1024
_MIN_STEPS_TO_CAPTURE = 8
_STEPS_PER_HOST_READ = 8
_MAX_GRAPH_COUNT = 8


class StaticDecoder:
    """Decodes with a `CachedModel`. Later calls reuse the cache and the graphs, which read the current weights."""

    def __init__(self, model: CachedModel, sampler: TokenSampler, context_length: int | None) -> None:
        """Initialize a decoder with an empty cache for `model`.

        A sequence stops, possibly unfinished, when the next token would need more than `context_length` tokens.
        """
        self.model = model
        self._sampler = sampler
        self._context_length = context_length
        self._device = model.forward_pass.group.device
        self._cache = KeyValueCache(model.get_cache_geometry(), self._device)
        self._state = DecodeState.allocate_buffers(0, 0, self._device)
        self._is_end_token = torch.zeros(sampler.vocab_size, dtype=torch.bool, device=self._device)
        self._graphs: dict[tuple[int, int, SamplingOptions], DecodeStep] = {}
        self._graph_key: Hashable = None
        self._has_capture_failed = False

    def decode_completions(
        self,
        completions: list[Completion],
        options: SamplingOptions,
        end_tokens: Collection[int],
        on_progress: ProgressCallback | None = None,
    ) -> None:
        """Extend `completions`, which must be empty. The model must be in evaluation mode."""
        may_use_graphs = self._validate_graphs()
        self._is_end_token.zero_()
        self._is_end_token[[token for token in end_tokens if token < self._sampler.vocab_size]] = True
        decodable_completions = [completion for completion in completions if self._get_token_limit(completion) > 0]
        with torch.no_grad(), self.model.enable_cached_attention():
            for batch in split_into_batches(decodable_completions, **self._get_batch_limits()):
                step_count = max(map(self._get_token_limit, batch))
                if may_use_graphs and not self._has_capture_failed and step_count >= _MIN_STEPS_TO_CAPTURE:
                    self._decode_with_graph(batch, options, end_tokens, on_progress)
                else:
                    self._decode_in_eager_mode(batch, options, end_tokens, on_progress)

    def _validate_graphs(self) -> bool:
        """Discard the cache and graphs that a model change has invalidated. Return whether graphs may be used."""
        geometry = self.model.get_cache_geometry()
        if geometry != self._cache.geometry:
            self._cache = KeyValueCache(geometry, self._device)
            self._graphs.clear()
        if self._device.type != "cuda" or not self.model.is_capturable():
            return False
        graph_key = self.model.compute_graph_key()
        if graph_key != self._graph_key:
            self._graph_key = graph_key
            self._graphs.clear()
        return True

    def _get_batch_limits(self) -> dict[str, int]:
        if self._device.type != "cuda":
            return {}
        max_tokens = compute_cache_token_budget(self._cache.geometry, self._device)
        return {"max_batch_size": _MAX_GPU_BATCH_SIZE, "max_tokens": max_tokens}

    def _get_token_limit(self, completion: Completion) -> int:
        if self._context_length is None:
            return completion.max_new_tokens
        return min(completion.max_new_tokens, self._context_length - len(completion.prompt_tokens) + 1)

    def _get_max_key_count(self, batch: list[Completion]) -> int:
        return max(len(completion.prompt_tokens) + self._get_token_limit(completion) - 1 for completion in batch)

    def _decode_with_graph(
        self,
        batch: list[Completion],
        options: SamplingOptions,
        end_tokens: Collection[int],
        on_progress: ProgressCallback | None,
    ) -> None:
        """Decode `batch` by replaying a fixed-shape CUDA graph.

        The host polls for active rows every `_STEPS_PER_HOST_READ` steps, or every step with `on_progress`.
        """
        row_count = _round_up_row_count(len(batch))
        key_count = _round_up_length(self._get_max_key_count(batch))
        state = self._load_batch(batch, row_count, key_count)
        run_step = self._get_graphed_step(state, key_count, options)
        steps_per_read = 1 if on_progress else _STEPS_PER_HOST_READ
        while True:
            if on_progress:
                _read_rows(state, dict(enumerate(batch)), end_tokens, on_progress)
            remaining_step_count = int(((state.token_limits - state.generated_counts) * state.is_active).max())
            if not remaining_step_count:
                break
            for _ in range(min(steps_per_read, remaining_step_count)):
                run_step()
        _read_rows(state, dict(enumerate(batch)), end_tokens, on_progress)

    def _get_graphed_step(self, state: DecodeState, key_count: int, options: SamplingOptions) -> DecodeStep:
        """Return the graph for this shape, or the eager step if the capture fails. A capture advances `state`."""
        shape_key = (state.row_count, key_count, options)
        if shape_key in self._graphs:
            return self._graphs[shape_key]
        if len(self._graphs) == _MAX_GRAPH_COUNT:
            del self._graphs[next(iter(self._graphs))]
        eager_step = partial(self._run_step, state, key_count, options)
        try:
            self._graphs[shape_key] = build_verified_graph(eager_step, state)
        except RuntimeError as error:
            self._has_capture_failed = True
            reason = summarize_error(error)
            log.warning(f"Disabled the CUDA graph for generation: {reason}. Falling back to eager mode.")
            return eager_step
        return self._graphs[shape_key]

    def _decode_in_eager_mode(
        self,
        batch: list[Completion],
        options: SamplingOptions,
        end_tokens: Collection[int],
        on_progress: ProgressCallback | None,
    ) -> None:
        """Decode `batch` in eager mode, removing finished rows and growing the cache with the sequences."""
        key_count = max(len(completion.prompt_tokens) for completion in batch)
        max_key_count = self._get_max_key_count(batch)
        if self._device.type == "cuda":  # Its attention kernels prefer aligned lengths.
            max_key_count = _round_up_length(max_key_count)
        initial_length = _round_up_length(key_count + _CACHE_LENGTH_MULTIPLE // 2)
        state = self._load_batch(batch, len(batch), min(initial_length, max_key_count))
        while True:
            if key_count > self._cache.length_capacity:
                self._cache.resize(len(batch), min(_round_up_length(key_count * 3 // 2), max_key_count))
                self._graphs.clear()
            self._run_step(state, key_count, options)
            if on_progress:
                _read_rows(state, dict(enumerate(batch)), end_tokens, on_progress)
            active_rows = [row for row, is_active in enumerate(state.is_active.tolist()) if is_active]
            _read_rows(state, {row: batch[row] for row in range(len(batch)) if row not in active_rows}, end_tokens)
            if not active_rows:
                return
            if len(active_rows) < len(batch):
                self._cache.gather_rows(active_rows, key_count)
                state = state.select_rows(active_rows)
                batch = [batch[row] for row in active_rows]
            key_count = int(state.positions.max()) + 1

    def _run_step(self, state: DecodeState, key_count: int, options: SamplingOptions) -> Tensor:
        attention = CachedAttention(self._cache, state.positions[:, None], state.row_count, key_count)
        logits = self.model.compute_next_logits(state.input_tokens[:, None], attention)
        tokens, log_probabilities = self._sampler.sample_tokens(logits, options, state.seeds, state.generated_counts)
        state.append_tokens(tokens, log_probabilities, self._is_end_token.index_select(0, tokens))
        return logits

    def _load_batch(self, batch: list[Completion], row_count: int, cache_length: int) -> DecodeState:
        """Prefill the cache, and return the state of `row_count` rows. Rows beyond the batch are inactive."""
        token_limits = [self._get_token_limit(completion) for completion in batch]
        if self._cache.clear(row_count, cache_length):
            self._graphs.clear()
        if not self._state.has_capacity(row_count, max(token_limits)):
            self._state = DecodeState.allocate_buffers(row_count, _round_up_length(max(token_limits)), self._device)
            self._graphs.clear()
        for tensor in self._state:
            tensor.zero_()
        rows = self._state.view_rows(len(batch))
        rows.input_tokens.copy_(torch.tensor([completion.prompt_tokens[-1] for completion in batch]))
        rows.positions.copy_(torch.tensor([len(completion.prompt_tokens) - 1 for completion in batch]))
        rows.seeds.copy_(split_seeds([completion.seed for completion in batch]))
        rows.token_limits.copy_(torch.tensor(token_limits))
        rows.is_active.fill_(True)
        self._prefill_cache([tuple(completion.prompt_tokens[:-1]) for completion in batch])
        return self._state.view_rows(row_count)

    def _prefill_cache(self, prompts: list[tuple[int, ...]]) -> None:
        """Cache `prompts[i]` in row `i`. Equal prompts, and a prefix that all prompts share, are computed once."""
        unique_prompts = sorted(dict.fromkeys(prompts), key=len, reverse=True)
        prefix_length = len(find_common_prefix(unique_prompts))
        self._prefill_rows([unique_prompts[0][:prefix_length]], 0)
        self._cache.gather_rows([0] * len(unique_prompts), prefix_length)
        self._prefill_rows(unique_prompts, prefix_length)
        row_by_prompt = {prompt: row for row, prompt in enumerate(unique_prompts)}
        self._cache.gather_rows([row_by_prompt[prompt] for prompt in prompts], len(unique_prompts[0]))

    def _prefill_rows(self, prompts: list[tuple[int, ...]], start: int) -> None:
        """Cache positions from `start` on, in chunks of bounded size. `prompts` are sorted by descending length.

        Right padding has no effect: a decode step overwrites each position before any query attends to it.
        """
        while start < len(prompts[0]):
            prompts = [prompt for prompt in prompts if len(prompt) > start]
            chunk_length = min(_MAX_PREFILL_CHUNK_LENGTH, _MAX_PREFILL_CHUNK_TOKENS // len(prompts))
            end = min(start + chunk_length, len(prompts[0]))
            tokens = pad_sequences([list(prompt[start:end]) for prompt in prompts]).to(self._device)
            position_ids = torch.arange(start, end, device=self._device)[None]
            self.model.compute_next_logits(tokens, CachedAttention(self._cache, position_ids, len(prompts), end))
            start = end


def compute_cache_token_budget(geometry: CacheGeometry, device: torch.device) -> int:
    """Return the number of tokens, over all rows, that a cache on `device` should not exceed."""
    if device.type != "cuda":
        return MAX_BATCH_TOKENS
    _, total_bytes = torch.cuda.mem_get_info(device)
    return int(_GPU_CACHE_MEMORY_FRACTION * total_bytes / geometry.bytes_per_token)


def _round_up_length(length: int) -> int:
    return math.ceil(length / _CACHE_LENGTH_MULTIPLE) * _CACHE_LENGTH_MULTIPLE


def _round_up_row_count(row_count: int) -> int:
    """Round up to a multiple of 8, except for small batches, whose caches may be long enough to fill the memory."""
    return row_count if row_count < 8 else math.ceil(row_count / 8) * 8


def _read_rows(
    state: DecodeState,
    completion_by_row: dict[int, Completion],
    end_tokens: Collection[int],
    on_progress: ProgressCallback | None = None,
) -> None:
    """Append to each completion the tokens that its row has generated since the last read.

    A row whose completion `on_progress` finishes is deactivated, and its later tokens are discarded.
    """
    if not completion_by_row:
        return
    counts = state.generated_counts.tolist()
    tokens = state.generated_tokens[:, : max(counts)].cpu()
    log_probabilities = state.log_probabilities[:, : max(counts)].cpu()
    for row, completion in completion_by_row.items():
        columns = slice(len(completion.tokens), counts[row])
        new_tokens = tokens[row, columns].tolist()
        for token, log_probability in zip(new_tokens, log_probabilities[row, columns].tolist(), strict=True):
            if completion.is_finished:
                break
            completion.append_token(token, log_probability, token in end_tokens)
            if on_progress:
                on_progress(completion)
                if completion.is_finished:
                    state.is_active[row] = False
