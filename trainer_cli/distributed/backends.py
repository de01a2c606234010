"""The `torch.distributed` groups behind a `ProcessGroup`.

They are kept here, and not in that object, because tasks refer to it and must remain copyable.
"""

import os
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from trainer_cli.errors import InputError

TIMEOUT_VARIABLE = "TRAINER_COLLECTIVE_TIMEOUT_SECONDS"
_DEFAULT_TIMEOUT_SECONDS = 1800
_STORAGE_TIMEOUT = timedelta(days=20)  # In milliseconds, it still fits in 32 bits.


def get_collective_timeout() -> timedelta:
    """Return how long a rank waits in a collective. Raise `InputError` if the environment variable is invalid."""
    value = os.environ.get(TIMEOUT_VARIABLE, str(_DEFAULT_TIMEOUT_SECONDS))
    if not value.isdecimal() or int(value) == 0:
        raise InputError(f"{TIMEOUT_VARIABLE}='{value}' is invalid. Set it to a positive integer number of seconds.")
    return timedelta(seconds=int(value))


def get_backend_group(device: torch.device) -> dist.ProcessGroup | None:
    """Return the group for tensors on `device`, or None for the default group.

    A user-created default group with only NCCL has no CPU backend, so an additional gloo group is created.
    """
    return _create_cpu_group(dist.group.WORLD) if device.type == "cpu" else None


def get_storage_group() -> dist.ProcessGroup:
    """Return a gloo group with practically no timeout. All ranks must make the first call together."""
    return _create_storage_group(dist.group.WORLD)


@cache  # The default group is the key, because a script may destroy it and create another.
def _create_cpu_group(default_group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    if "cpu:" in dist.get_backend_config(default_group):
        return None
    return dist.new_group(backend="gloo", timeout=get_collective_timeout())


@cache
def _create_storage_group(default_group: dist.ProcessGroup) -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_STORAGE_TIMEOUT)
