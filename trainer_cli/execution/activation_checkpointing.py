"""Activation checkpointing: each block's forward pass is repeated in the backward pass, to save memory."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_cli.distributed.fsdp import find_blocks
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.plan import Plan
from trainer_cli.errors import format_truncated_list
from trainer_cli.execution.allowlist import replace_forwards
from trainer_cli.tasks.base import has_manual_step
from trainer_cli.utils.log import log


def check_checkpointing_support(forward_pass: ForwardPass, mutated_names: list[str]) -> str | None:
    """Return why activations cannot be checkpointed, or None. `mutated_names` lists the mutated attributes."""
    if has_manual_step(forward_pass.task):
        return f"{type(forward_pass.task).__name__} defines a custom `training_step`"
    blocks = set(find_blocks(forward_pass.model))
    if not blocks:
        return (
            f"{type(forward_pass.model).__name__} has no blocks: modules of several layers each, "
            "in an nn.ModuleList or nn.Sequential"
        )
    prefixes = tuple(f"model.{name}." for name, module in forward_pass.model.named_modules() if module in blocks)
    if mutated_in_blocks := [name for name in mutated_names if name.startswith(prefixes)]:
        return f"it runs each block twice, and a block changes {format_truncated_list(mutated_in_blocks)}"
    return None


def enable_checkpointing(forward_pass: ForwardPass) -> None:
    """Checkpoint the model's blocks in every later forward pass with gradients. A second call has no effect."""
    if not any(isinstance(wrapper, _BlockCheckpointer) for wrapper in forward_pass.wrappers):
        forward_pass.wrappers.append(_BlockCheckpointer(find_blocks(forward_pass.model)))


def enable_checkpointing_on_out_of_memory(forward_pass: ForwardPass, plan: Plan) -> bool:
    """Enable checkpointing for the rest of the run, also after a resume. Return False if it was enabled already."""
    if plan.checkpoints_activations:
        return False
    plan.checkpoints_activations = True
    enable_checkpointing(forward_pass)
    log.info("Out of memory. Enabled activation checkpointing, since train.activation_checkpointing=auto.")
    return True


class _BlockCheckpointer:
    """A forward-pass wrapper that checkpoints `blocks`. Outside its context the blocks are unchanged."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self._blocks = blocks

    def __call__(self) -> AbstractContextManager[Any]:
        from torch.utils.checkpoint import checkpoint

        if not torch.is_grad_enabled():
            return nullcontext()
        # A capture cannot read the generator's state. Steps that draw random numbers are therefore not captured.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": not is_capturing}
        return replace_forwards(
            {
                block: partial(checkpoint, block.forward, context_fn=partial(_create_contexts, block), **options)
                for block in self._blocks
            }
        )


def _create_contexts(block: nn.Module) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    """Return the contexts of a block's first run and of its recomputation."""
    return nullcontext(), _BufferPreserver(block)


class _BufferPreserver:
    """Undoes a recomputation's changes to buffers. Otherwise batch norm would count each batch twice.

    It is entered once for each backward pass through the block.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._saved_values = [buffer.clone() for buffer in self._block.buffers()]

    def __exit__(self, *exception_info: object) -> None:
        for buffer, value in zip(self._block.buffers(), self._saved_values, strict=True):
            buffer.data.copy_(value)
