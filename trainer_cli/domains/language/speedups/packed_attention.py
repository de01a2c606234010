"""Attention over one row of packed sequences, which do not attend to each other.

A transformers model forwards unknown keyword arguments to its attention function. They carry the layout.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

MAX_MASKED_LENGTH = 4096  # Without the flash kernel, a row needs a mask of its length squared.
_MAX_FLASH_HEAD_SIZE = 256
_MIN_FLASH_CAPABILITY = (8, 0)


@contextmanager
def install_packed_attention() -> Iterator[None]:
    """Make transformers' `sdpa` attention accept the keywords of `build_model_keywords`."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    default_attention = ALL_ATTENTION_FUNCTIONS["sdpa"]
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_compute_attention, default_attention)
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = default_attention


def supports_flash_attention(model: Any, dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether torch's variable-length flash kernel runs for this model, in `dtype` on `device`."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return False
    config = model.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    has_supported_heads = head_size % 8 == 0 and head_size <= _MAX_FLASH_HEAD_SIZE
    return has_supported_heads and torch.cuda.get_device_capability(device) >= _MIN_FLASH_CAPABILITY


def build_model_keywords(inputs: dict[str, Tensor], flash_dtype: torch.dtype | None, is_causal: bool) -> dict[str, Any]:
    """Return a model's arguments for a packed row.

    `inputs` has `input_ids`, `position_ids`, and `sequence_offsets`, or `source_indices` with `row_indices`, or both.
    An encoder's row may instead have `run_shapes`: the count and the length of each run of equally long sequences.
    """
    # Given a mask of four dimensions, the model neither builds one nor inspects it on the host.
    unused_mask = inputs["input_ids"].new_ones((1, 1, 1, 1), dtype=torch.bool)
    return inputs | {"attention_mask": unused_mask, "flash_dtype": flash_dtype, "is_packed_causal": is_causal}


def _compute_attention(
    default_attention: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    is_packed_causal: bool | None = None,
    flash_dtype: torch.dtype | None = None,
    sequence_offsets: Tensor | None = None,
    source_indices: Tensor | None = None,
    row_indices: Tensor | None = None,
    run_shapes: list[tuple[int, int]] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Return `(attention_output, None)` for a packed row, or call `default_attention` if no layout is passed.

    `query`, `key` and `value` have the shape (1, heads, tokens, head size), and the output (1, tokens, heads, head
    size).
    """
    if run_shapes is not None:
        runs = zip(*(_split_into_runs(tensor, run_shapes) for tensor in (query, key, value)), strict=True)
        if 0 < kwargs.get("dropout", 0) < 1:
            attend = partial(_attend_with_dropout, dropout=kwargs["dropout"], scaling=kwargs["scaling"])
            run_outputs = [attend(*run) for run in runs]
        else:
            run_outputs = [default_attention(module, *run, None, **kwargs | {"is_causal": False})[0] for run in runs]
        return torch.cat([run_output.flatten(0, 1) for run_output in run_outputs])[None], None
    if source_indices is not None and row_indices is not None:
        # This repeats the shared prefixes: in a padded batch, or in a longer row that `sequence_offsets` divides.
        query, key, value = (_unpack_sequences(tensor, row_indices) for tensor in (query, key, value))
        kwargs |= {"is_causal": True, "is_packed_causal": True}
        kwargs |= {"flash_dtype": flash_dtype, "sequence_offsets": sequence_offsets}
        attention_output, _ = _compute_attention(default_attention, module, query, key, value, None, **kwargs)
        return attention_output.flatten(0, 1).index_select(0, source_indices)[None], None
    if sequence_offsets is None:
        return default_attention(module, query, key, value, *args, **kwargs)
    token_count = query.shape[2]
    if flash_dtype is None:
        token_indices = torch.arange(token_count, device=query.device)
        sequence_indices = (token_indices[:, None] >= sequence_offsets).sum(1)
        mask = sequence_indices[:, None] == sequence_indices
        if is_packed_causal:
            mask = mask & (token_indices[:, None] >= token_indices)
        return default_attention(module, query, key, value, mask[None, None], **kwargs | {"is_causal": False})
    # Unlike `varlen_attn`, which wraps it, this operator has dropout and grouped queries in every supported torch.
    attention_output = torch.ops.aten._flash_attention_forward(
        *(tensor.squeeze(0).transpose(0, 1).to(flash_dtype) for tensor in (query, key, value)),
        sequence_offsets,
        sequence_offsets,
        token_count,
        token_count,
        kwargs.get("dropout", 0.0),
        is_packed_causal,
        False,
        scale=kwargs.get("scaling"),
    )[0]
    return attention_output[None], None


def _attend_with_dropout(query: Tensor, key: Tensor, value: Tensor, dropout: float, scaling: float) -> Tensor:
    """Return unmasked attention, of shape (sequences, length, heads, head size), with dropout on its weights.

    On a CPU, torch's kernel spends half of its time on the dropout mask. Here 64 random bits mask four weights.
    """
    weights = ((query * scaling) @ key.mT).softmax(-1)
    random_bits = torch.empty(math.ceil(weights.numel() / 4), dtype=torch.int64, device=query.device).random_(
        -(2**63), None
    )
    dropped_count = math.floor(dropout * 2**16)  # Of the 65,536 values of a 16-bit integer.
    is_kept = random_bits.view(torch.int16)[: weights.numel()].float().ge_(dropped_count - 2**15)
    attention_output = (weights * is_kept.view_as(weights).to(weights.dtype)) @ value
    return (attention_output / (1 - dropped_count / 2**16)).transpose(1, 2)


def _split_into_runs(packed_states: Tensor, run_shapes: list[tuple[int, int]]) -> list[Tensor]:
    """Return a view of shape (sequences, heads, length, head size) for each run."""
    runs = (
        packed_states.squeeze(0)
        .transpose(0, 1)
        .split([sequence_count * length for sequence_count, length in run_shapes])
    )
    return [run.unflatten(0, shape).transpose(1, 2) for run, shape in zip(runs, run_shapes, strict=True)]


def _unpack_sequences(packed_states: Tensor, row_indices: Tensor) -> Tensor:
    token_states = packed_states.squeeze(0).transpose(0, 1).index_select(0, row_indices.flatten())
    return token_states.unflatten(0, row_indices.shape).transpose(1, 2)
