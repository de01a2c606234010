"""The causes and corrections of the errors that torch raises for code that FSDP does not support."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from trainer_cli.errors import InputError, TrainerError
from trainer_cli.utils.user_code import is_user_file

NOT_GATHERED_HINT = (
    "train.strategy=fsdp gathers a parameter only during the call of the model, or of its block. Move the code that "
    "uses it into that `forward`, or set train.strategy=ddp."
)
_HINTS_BY_MESSAGE = {
    "mixed torch.Tensor and DTensor": NOT_GATHERED_HINT,
    "storage of size 0": (
        "train.strategy=fsdp gathers a block's parameters when the backward pass reaches the block's outputs. "
        "A gradient penalty, which uses `create_graph=True`, therefore needs train.strategy=ddp. So does a loss term "
        "that is stored in an attribute, unless `forward` returns it."
    ),
    "FSDP does not support deepcopy": (
        "train.strategy=fsdp cannot copy the model, as `AveragedModel` does. Use hooks.ema, average clones of the "
        "parameters in `runner.weights_to_score`, or set train.strategy=ddp."
    ),
    "FSDP expects uniform original parameter dtype": (
        "train.strategy=fsdp needs one dtype for the trainable parameters of each block, and for those outside the "
        "blocks. Convert them, or set train.strategy=ddp."
    ),
    "Sharding propagation failed": (
        "Under train.strategy=fsdp each parameter is a shard, which `torch.nn.utils.prune`, `parameters_to_vector` "
        "and some other operations do not support. Use elementwise operations, read values with `full_tensor()` on "
        "every rank, or set train.strategy=ddp."
    ),
}


def format_sharding_hint(error: BaseException) -> str:
    """Return the correction for an error that sharding has caused, or an empty string."""
    return next((hint for message, hint in _HINTS_BY_MESSAGE.items() if message in str(error)), "")


@contextmanager
def explain_sharding_errors() -> Iterator[None]:
    """Replace an error that sharding has caused with an `InputError` that has its location and correction."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        hint = format_sharding_hint(error)
        if isinstance(error, TrainerError) or not hint:
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
        location = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
        raise InputError(f"{location}{str(error).splitlines()[0]}\n{hint}") from error
