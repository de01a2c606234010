"""An output projection and its cross-entropy, computed a chunk of tokens at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LogitTransform = Callable[[Tensor], Tensor]
_VOCABULARY_ALIGNMENT = 64  # A GPU's fast matmul kernels need sizes that are multiples of 8, and prefer 64.


def compute_chunk_loss(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, **logit_options: Any
) -> Tensor:
    """Return the summed cross-entropy of one chunk. `logit_options` are those of `_compute_logits`."""
    logits = _compute_logits(hidden_states, weight, bias, **logit_options)
    return nn.functional.cross_entropy(logits, targets, reduction="sum")


def compute_chunk_log_probabilities(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    **logit_options: Any,
) -> Tensor:
    """Return `compute_target_log_probabilities` for one chunk. `logit_options` are those of `_compute_logits`."""
    logits = _compute_logits(hidden_states, weight, bias, **logit_options)
    return compute_target_log_probabilities(logits, targets, temperature)


def compute_target_log_probabilities(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return each target's log-probability under its row of `logits`, in at least fp32. An ignored target gets 0."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return -nn.functional.cross_entropy(logits if temperature == 1 else logits / temperature, targets, reduction="none")


def _compute_logits(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform | None, is_gpu: bool
) -> Tensor:
    """Return the logits of one chunk, in at least fp32."""
    vocabulary_size = weight.shape[0]
    if is_gpu and vocabulary_size % 8 and bias is None:
        padded_weight = nn.functional.pad(weight, (0, 0, 0, -vocabulary_size % _VOCABULARY_ALIGNMENT))
        logits = nn.functional.linear(hidden_states, padded_weight)[:, :vocabulary_size]
    else:
        logits = nn.functional.linear(hidden_states, weight, bias)
    if transform:
        logits = transform(logits)
    return logits.to(torch.promote_types(hidden_states.dtype, torch.float32))


def compute_summed_loss(
    hidden_states: Tensor, head: nn.Linear, targets: Tensor, chunk_size: int, chunk_function: Callable[..., Tensor]
) -> Tensor:
    """Return the summed cross-entropy of `head(hidden_states)`, storing the logits of at most `chunk_size` tokens.

    `chunk_function` takes the first four arguments of `compute_chunk_loss`.
    """
    return _ChunkedCrossEntropy.apply(
        hidden_states, head.weight, head.bias, targets, chunk_size, chunk_function, torch.is_grad_enabled()
    )


def compute_log_probabilities(
    hidden_states: Tensor, head: nn.Linear, targets: Tensor, chunk_size: int, chunk_function: Callable[..., Tensor]
) -> Tensor:
    """Return each target's log-probability under `head(hidden_states)`, storing the logits of at most one chunk.

    `chunk_function` takes the first four arguments of `compute_chunk_log_probabilities`.
    """
    trains_head = any(parameter.requires_grad for parameter in head.parameters())
    results = []
    for chunk, chunk_targets in _iterate_chunks(hidden_states, targets, chunk_size):
        arguments = (chunk, head.weight, head.bias, chunk_targets)
        if torch.is_grad_enabled() and trains_head:
            # The head's gradient depends on each token's factor in the loss, so the logits are computed again.
            results.append(checkpoint(chunk_function, *arguments, use_reentrant=False, preserve_rng_state=False))
        elif chunk.requires_grad:
            results.append(_FrozenHeadChunk.apply(*arguments, chunk_function))
        else:
            results.append(chunk_function(*arguments))
    return torch.cat(results)


def _iterate_chunks(hidden_states: Tensor, targets: Tensor, chunk_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield copies of near-equal chunks. They have the same storage offset, so one compiled graph serves them."""
    chunk_count = max(1, math.ceil(len(hidden_states) / chunk_size))
    for chunk, chunk_targets in zip(
        hidden_states.tensor_split(chunk_count), targets.tensor_split(chunk_count), strict=True
    ):
        yield chunk.clone(), chunk_targets.clone()


class _FrozenHeadChunk(torch.autograd.Function):
    """Log-probabilities whose gradients are computed in the forward pass, since each depends on one hidden state."""

    @staticmethod
    def forward(
        context: Any,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunk_function: Callable[..., Tensor],
    ) -> Tensor:
        hidden_states = hidden_states.detach().requires_grad_()
        with torch.enable_grad():
            log_probabilities = chunk_function(hidden_states, weight, bias, targets)
            context.save_for_backward(*torch.autograd.grad(log_probabilities.sum(), hidden_states))
        return log_probabilities.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return context.saved_tensors[0] * output_gradients[0][:, None], None, None, None, None


class _ChunkedCrossEntropy(torch.autograd.Function):
    """A cross-entropy that computes each chunk's gradients in the forward pass, so its logits can be freed."""

    @staticmethod
    def forward(
        context: Any,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunk_size: int,
        chunk_function: Callable[..., Tensor],
        is_grad_enabled: bool,
    ) -> Tensor:
        needs_gradients = [is_grad_enabled and needs_gradient for needs_gradient in context.needs_input_grad[:3]]
        # The compiler treats a parameter's shape as constant.
        weight = nn.Parameter(weight.detach(), needs_gradients[1])
        bias = None if bias is None else nn.Parameter(bias.detach(), needs_gradients[2])
        total_loss = hidden_states.new_zeros((), dtype=torch.promote_types(hidden_states.dtype, torch.float32))
        hidden_gradients: list[Any] = []
        for chunk, chunk_targets in _iterate_chunks(hidden_states.detach(), targets, chunk_size):
            chunk.requires_grad_(needs_gradients[0])
            with torch.set_grad_enabled(any(needs_gradients)):
                loss = chunk_function(chunk, weight, bias, chunk_targets)
            if any(needs_gradients):
                loss.backward()
            hidden_gradients.append(chunk.grad)
            total_loss += loss.detach()
        context.gradients = [
            torch.cat(hidden_gradients) if needs_gradients[0] else None,
            weight.grad,
            None if bias is None else bias.grad,
        ]
        return total_loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        scaled_gradients = [
            None if gradient is None else gradient * output_gradients[0] for gradient in context.gradients
        ]
        return *scaled_gradients, None, None, None, None
