"""Decoding for any language model: with the cache of transformers, or by recomputing each sequence."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import map_tensors
from trainer_cli.domains.language.chat.rows import build_seq2seq_input, pad_sequences
from trainer_cli.domains.language.generation.completion import Completion, ProgressCallback, split_into_batches
from trainer_cli.domains.language.generation.sampling import SamplingOptions, TokenSampler, split_seeds
from trainer_cli.domains.language.models.families import is_transformers_model
from trainer_cli.domains.language.models.router_loss import has_router_loss
from trainer_cli.domains.language.task import has_custom_forward
from trainer_cli.engine.forward import ForwardPass

_CACHE_PARAMETER_NAMES = ("cache", "past_key_values", "cache_params")


class GeneralDecoder:
    """Decodes with one host read per step, and continues completions that already have tokens."""

    def __init__(
        self,
        forward_pass: ForwardPass,
        sampler: TokenSampler,
        uncached_batch_size: int,
        window_length: int | None,
        decoder_start_token: int | None,
    ) -> None:
        """Initialize a decoder that runs `forward_pass` and samples with `sampler`.

        The model reads only the last `window_length` tokens. An encoder-decoder has a `decoder_start_token`.
        """
        self._forward_pass = forward_pass
        self._sampler = sampler
        self._uncached_batch_size = uncached_batch_size
        self._window_length = window_length
        self._decoder_start_token = decoder_start_token

    def decode_completions(
        self,
        completions: list[Completion],
        options: SamplingOptions,
        end_tokens: Collection[int],
        on_progress: ProgressCallback | None = None,
    ) -> None:
        """Extend `completions` until they are finished. The model must be in evaluation mode."""
        for _ in self.iterate_steps(completions, options, end_tokens, on_progress):
            pass

    @property
    def has_cache(self) -> bool:
        """Whether the model has a key-value cache. Without one, restarting `iterate_steps` discards no state."""
        return bool(_find_cache_parameter_name(_get_forward_parameter_names(self._forward_pass)))

    def iterate_steps(
        self,
        completions: list[Completion],
        options: SamplingOptions,
        end_tokens: Collection[int],
        on_progress: ProgressCallback | None = None,
    ) -> Iterator[int]:
        """Extend `completions` one decode step at a time, and yield the batch size of each step."""
        parameter_names = _get_forward_parameter_names(self._forward_pass)
        if not self.has_cache:
            batches = split_into_batches(completions, self._uncached_batch_size, max_tokens=2**62)
        elif "position_ids" not in parameter_names and self._decoder_start_token is None:
            batches = split_into_batches(completions, max_batch_size=1)  # Padding would shift the positions.
        else:
            batches = split_into_batches(completions)
        for batch in batches:
            yield from self._iterate_batch_steps(batch, options, end_tokens, on_progress)

    def _iterate_batch_steps(
        self,
        batch: list[Completion],
        options: SamplingOptions,
        end_tokens: Collection[int],
        on_progress: ProgressCallback | None,
    ) -> Iterator[int]:
        device = self._forward_pass.group.device
        dynamic_cache = _DynamicCacheRunner(self._forward_pass) if self.has_cache else None
        batch = [completion for completion in batch if not completion.is_finished]
        while batch:
            if self._decoder_start_token is None:
                encoder_inputs = None
                sequences = [completion.prompt_tokens + completion.tokens for completion in batch]
            else:
                encoder_inputs = [completion.prompt_tokens for completion in batch]
                sequences = [[self._decoder_start_token, *completion.tokens] for completion in batch]
            if self._window_length and max(map(len, sequences)) > self._window_length:
                sequences = [sequence[-self._window_length :] for sequence in sequences]
                dynamic_cache = None  # From now on, every position shifts at each step.
            if dynamic_cache:
                logits = dynamic_cache.compute_next_logits(sequences, encoder_inputs)
            else:
                logits = self._recompute_next_logits(sequences, encoder_inputs)
            seeds = split_seeds([completion.seed for completion in batch]).to(device)
            steps = torch.tensor([len(completion.tokens) for completion in batch], device=device)
            tokens, log_probabilities = self._sampler.sample_tokens(logits.detach(), options, seeds, steps)
            for completion, token, log_probability in zip(
                batch, tokens.tolist(), log_probabilities.tolist(), strict=True
            ):
                completion.append_token(token, log_probability, token in end_tokens)
                if on_progress:
                    on_progress(completion)
            yield len(batch)
            active_rows = [row for row, completion in enumerate(batch) if not completion.is_finished]
            if dynamic_cache and 0 < len(active_rows) < len(batch):
                dynamic_cache.retain_rows(active_rows)
            batch = [batch[row] for row in active_rows]

    def _recompute_next_logits(self, sequences: list[list[int]], encoder_inputs: list[list[int]] | None) -> Tensor:
        chunk_logits = []
        for start in range(0, len(sequences), self._uncached_batch_size):
            rows = slice(start, start + self._uncached_batch_size)
            chunk = sequences[rows]
            inputs = build_seq2seq_input(encoder_inputs[rows], chunk) if encoder_inputs else pad_sequences(chunk)
            device_inputs = map_tensors(lambda tensor: tensor.to(self._forward_pass.group.device), inputs)
            logits = self._forward_pass.compute_outputs({"input": device_inputs})
            chunk_logits.append(logits[range(len(chunk)), [len(sequence) - 1 for sequence in chunk]])
        return torch.cat(chunk_logits)


def _get_forward_parameter_names(forward_pass: ForwardPass) -> Collection[str]:
    """Return the parameter names of a transformers model, or none if the model must be called through its task."""
    if not is_transformers_model(forward_pass.model) or has_custom_forward(forward_pass.task):
        return ()
    return inspect.signature(forward_pass.model.forward).parameters


def _find_cache_parameter_name(parameter_names: Collection[str]) -> str | None:
    return next((name for name in _CACHE_PARAMETER_NAMES if name in parameter_names), None)


class _DynamicCacheRunner:
    """Runs a transformers model on one batch, with the cache object that the model creates."""

    def __init__(self, forward_pass: ForwardPass) -> None:
        self._forward_pass = forward_pass
        self._parameter_names = _get_forward_parameter_names(forward_pass)
        self._cache_parameter_name = _find_cache_parameter_name(self._parameter_names) or ""
        self._cache: Any = None
        self._attention_mask = torch.empty(0)
        self._encoder_states: Tensor | None = None

    def compute_next_logits(self, sequences: list[list[int]], encoder_inputs: list[list[int]] | None) -> Tensor:
        """Return the next-token logits of `sequences`.

        The first call prefills the cache. Later calls process only the last token of each sequence.
        """
        if self._cache is None:
            return (
                self._prefill_seq2seq(encoder_inputs, sequences) if encoder_inputs else self._prefill_cache(sequences)
            )
        last_tokens = self._move_to_device(torch.tensor([sequence[-1:] for sequence in sequences]))
        if encoder_inputs:
            outputs = self._call_model(
                encoder_outputs=(self._encoder_states,),
                attention_mask=self._attention_mask,
                decoder_input_ids=last_tokens,
            )
            return outputs.logits[:, -1]
        self._attention_mask = torch.cat([self._attention_mask, torch.ones_like(last_tokens)], 1)
        return self._extend_sequences(last_tokens)

    def retain_rows(self, rows: list[int]) -> None:
        indices = self._move_to_device(torch.tensor(rows))
        self._cache.reorder_cache(indices)
        self._attention_mask = self._attention_mask[indices]
        if self._encoder_states is not None:
            self._encoder_states = self._encoder_states[indices]

    def _prefill_seq2seq(self, encoder_inputs: list[list[int]], sequences: list[list[int]]) -> Tensor:
        inputs = map_tensors(self._move_to_device, build_seq2seq_input(encoder_inputs, sequences))
        outputs = self._call_model(**inputs)
        self._attention_mask = inputs["attention_mask"]
        self._encoder_states = outputs.encoder_last_hidden_state
        return outputs.logits[:, -1]

    def _prefill_cache(self, sequences: list[list[int]]) -> Tensor:
        attention_mask = pad_sequences([[1] * len(sequence) for sequence in sequences], padding_side="left")
        self._attention_mask = self._move_to_device(attention_mask)
        return self._extend_sequences(self._move_to_device(pad_sequences(sequences, padding_side="left")))

    def _extend_sequences(self, tokens: Tensor) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": tokens}
        if "position_ids" in self._parameter_names:  # Otherwise the batch has one row and no padding.
            inputs["position_ids"] = (self._attention_mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            inputs["attention_mask"] = self._attention_mask
        if "logits_to_keep" in self._parameter_names:
            inputs["logits_to_keep"] = 1
        return self._call_model(**inputs).logits[:, -1]

    def _call_model(self, **inputs: Any) -> Any:
        if has_router_loss(self._forward_pass.model):  # That loss cannot be computed from a cached step.
            inputs["output_router_logits"] = False
        with self._forward_pass.autocast(), self._forward_pass.enter_wrappers():
            outputs = self._forward_pass.model(**inputs, **{self._cache_parameter_name: self._cache}, use_cache=True)
        self._cache = next(outputs[name] for name in _CACHE_PARAMETER_NAMES if name in outputs)
        return outputs

    def _move_to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._forward_pass.group.device)
