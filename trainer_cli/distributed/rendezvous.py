"""Selecting this rank's device, and connecting to the other ranks."""

import os
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from trainer_cli.distributed.backends import (
    TIMEOUT_VARIABLE,
    get_backend_group,
    get_collective_timeout,
    get_storage_group,
)
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.distributed.shared_memory import SharedMemoryCollectives
from trainer_cli.errors import InputError, RunError
from trainer_cli.utils.system import LAUNCH_DIRECTORY_VARIABLE, set_rank_cpu_affinity

_POLL_INTERVAL_SECONDS = 0.02


def select_device(name: str) -> torch.device:
    """Return the device for the `train.device` value `name`. A GPU also becomes the current CUDA device."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise InputError(
            f"train.device={name} needs GPU {index}, but torch.cuda.device_count() is {torch.cuda.device_count()}. "
            "Set train.device=cpu, or use fewer processes."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join_process_group(device_name: str) -> ProcessGroup:
    """Return the group that the launcher's `RANK` and `WORLD_SIZE` describe, or a group of one without them.

    On a GPU, a launcher with a single rank also initializes NCCL, so that one GPU runs the distributed code.
    """
    device = select_device(device_name)
    is_launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    size = int(os.environ["WORLD_SIZE"]) if is_launched else 1
    has_rendezvous = "MASTER_ADDR" in os.environ or (is_launched and dist.is_initialized())
    if size == 1 and not (is_launched and has_rendezvous and device.type == "cuda"):
        return ProcessGroup(device)
    if size > 1 and ":" in device_name:
        raise InputError(
            f"{size} processes cannot share train.device={device_name}. "
            "Set train.device=cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return _initialize_process_group(device, int(os.environ["RANK"]), size)


@cache  # A process joins once, however many models it opens.
def _initialize_process_group(device: torch.device, rank: int, size: int) -> ProcessGroup:
    launch_directory = None
    if not dist.is_initialized():  # Otherwise the user's script has created the default group.
        launch_directory = os.environ.get(LAUNCH_DIRECTORY_VARIABLE)
        _create_default_group(device, rank, size, launch_directory)
    # Creating a group is a collective, so it must not be left to the first use.
    get_backend_group(torch.device("cpu"))
    get_storage_group()
    _deprioritize_gloo_poller()
    shared_memory = None
    if launch_directory and device.type == "cpu":
        set_rank_cpu_affinity(rank, size)
        shared_memory = SharedMemoryCollectives(Path(launch_directory), rank, size)
    return ProcessGroup(device, rank, size, shared_memory, is_single_rank_launch=size == 1)


def _create_default_group(device: torch.device, rank: int, size: int, launch_directory: str | None) -> None:
    from trainer_cli.distributed.network import INTERFACE_VARIABLE, select_gloo_interface  # It needs POSIX.

    timeout = get_collective_timeout()
    url = f"file://{launch_directory}/store" if launch_directory else "env://"
    store, _, _ = next(dist.rendezvous(url, rank, size, timeout=timeout))
    if not launch_directory:  # torchrun's store outlives a restart, and would return the addresses of dead processes.
        store = dist.PrefixStore(_negotiate_attempt_id(store, rank, size), store)
    interface = select_gloo_interface()
    if interface:
        os.environ[INTERFACE_VARIABLE] = interface
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    except RuntimeError as error:
        raise RunError(
            f"Rank {rank} of {size} could not connect to the other ranks: {error}\n"
            f"Set {INTERFACE_VARIABLE} (now {os.environ.get(INTERFACE_VARIABLE, 'unset')}) to a network interface "
            "that all machines can reach."
        ) from error


def _negotiate_attempt_id(store: dist.Store, rank: int, size: int) -> str:
    """Return an id, chosen by rank 0, for this launch attempt. torchrun's restart count differs between machines."""
    nonce = uuid.uuid4().hex
    if rank:
        store.set(f"request/{rank}", nonce)
        attempt_id = store.get(f"response/{nonce}").decode()
        store.add(f"acknowledged/{attempt_id}", 1)
        return attempt_id
    timeout_seconds = get_collective_timeout().total_seconds()
    deadline = time.monotonic() + timeout_seconds
    # A stored request may be from a dead process, so keep responding until every rank has acknowledged.
    while store.add(f"acknowledged/{nonce}", 0) < size - 1:
        for request in store.multi_get([f"request/{other_rank}" for other_rank in range(1, size)]):
            store.set(f"response/{request.decode()}", nonce)
        if time.monotonic() > deadline:
            raise RunError(
                f"Not all {size} ranks started within {timeout_seconds:g} seconds. "
                f"Check the other machines, or increase {TIMEOUT_VARIABLE}."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return nonce


def _deprioritize_gloo_poller() -> None:
    """Lower the priority of gloo's polling threads. With no idle core, they delay each collective by a millisecond."""
    for thread_name_path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if thread_name_path.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread_name_path.parent.name), os.SCHED_BATCH, os.sched_param(0))
