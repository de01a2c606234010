"""Recognizing out-of-memory errors, and undoing the forward pass that raised one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import TrainConfig
from trainer_cli.errors import TrainerError


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation on the host or a device, and not already a `TrainerError`."""
    if isinstance(error, TrainerError):
        return False
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


def format_memory_remedies(train_config: TrainConfig, can_split: bool, is_manual_step: bool = False) -> str:
    """Return a sentence that lists the settings which would reduce the memory of a training step."""
    suggestions = ["lower data.batch_size"]
    if can_split:
        suggestions.append(f"set train.micro_batch_size (now {train_config.micro_batch_size or 'null'}) to fewer rows")
    if not (train_config.activation_checkpointing or is_manual_step):
        suggestions.append("set train.activation_checkpointing=true")
    if train_config.precision in ("fp32", "tf32"):
        suggestions.append("set train.precision=bf16")
    if train_config.strategy != "fsdp" and not is_manual_step:
        suggestions.append("shard the model over several devices with train.strategy=fsdp")
    return f"To use less memory, {', or '.join(suggestions)}."


@contextmanager
def restore_buffers_on_error(modules: list[nn.Module]) -> Iterator[None]:
    """Restore the direct buffers of `modules` if the block raises. The copies stay on the device."""
    buffers_by_dtype: dict[torch.dtype, list[Tensor]] = {}
    for module in modules:
        for buffer in module.buffers(recurse=False):
            buffers_by_dtype.setdefault(buffer.dtype, []).append(buffer)
    # Multiplying by 1 copies all tensors of one dtype in a single kernel launch.
    backups = [(buffers, torch._foreach_mul(buffers, 1)) for buffers in buffers_by_dtype.values()]
    try:
        yield
    except BaseException:
        for buffers, buffer_copies in backups:
            torch._foreach_copy_(buffers, buffer_copies)
        raise
