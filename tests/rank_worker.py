"""Running many jobs in one launch of several ranks, since starting the processes costs more than a small run does.

`launch_ranks` starts this file once for each rank.
"""

import json
import os
import random
import sys
import time
from contextlib import chdir, nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from forked_processes import ForkedProcess
from helpers import build_test_runner, load_run_weights, read_metrics
from torch._dynamo.utils import counters

from trainer_cli.distributed import data_parallel
from trainer_cli.distributed.backends import get_backend_group, get_collective_timeout
from trainer_cli.distributed.rendezvous import join_process_group
from trainer_cli.distributed.shared_memory import SharedMemoryCollectives
from trainer_cli.errors import Interrupted, TrainerError
from trainer_cli.utils.system import LAUNCH_DIRECTORY_VARIABLE


def launch_ranks(directory, rank_count, transport, jobs):
    """Run `jobs` in order on `rank_count` ranks, and return each job's results as a list with one entry per rank.

    A job has a `function` of this file, the `directory` to run it in, and its keyword `options`. With the transport
    "shared_memory" the ranks start as under `--nproc`. With "gloo" they create the default group themselves, without
    a CPU backend, as `init_process_group("nccl")` does.
    """
    directory.mkdir()
    (directory / "jobs.json").write_text(json.dumps(jobs))
    environment = os.environ | {
        "WORLD_SIZE": str(rank_count),
        "LOCAL_WORLD_SIZE": str(rank_count),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TRAINER_CACHE_DIR": str(directory / "cache"),
    }
    if transport == "shared_memory":
        environment[LAUNCH_DIRECTORY_VARIABLE] = str(directory)
    log_path = directory / "output.log"
    processes = [
        ForkedProcess(["rank_worker", directory], environment | {"RANK": str(rank)}, log_path, log_path)
        for rank in range(rank_count)
    ]
    try:
        exit_codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert exit_codes == [0] * rank_count, log_path.read_text()[-6000:]
    results_by_rank = [json.loads((directory / f"results-{rank}.json").read_text()) for rank in range(rank_count)]
    return [list(results) for results in zip(*results_by_rank, strict=True)]


def assert_close_run(actual_directory, expected_directory):
    actual_weights = load_run_weights(actual_directory)
    torch.testing.assert_close(actual_weights, load_run_weights(expected_directory), rtol=1e-4, atol=1e-5)
    for actual, expected in zip(read_metrics(actual_directory), read_metrics(expected_directory), strict=True):
        assert actual.pop("split") == expected.pop("split")
        assert actual == pytest.approx(expected, rel=1e-4)


def run_training_job(group, settings, force_ddp=False):
    threshold_patch = (
        mock.patch.object(data_parallel, "_MIN_SHARED_MEMORY_DDP_BYTES", 0) if force_ddp else nullcontext()
    )
    try:
        with threshold_patch:
            runner = build_test_runner(*settings)
            runner.train()
    except TrainerError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    except Interrupted as interruption:
        return {"exit_code": interruption.code, "checkpoint": Path("run/last").resolve().name}
    return {
        "uses_ddp": runner.step.data_parallel.ddp is not None,
        "checkpoints_activations": runner.plan.checkpoints_activations,
        "is_compiled": "compile" in runner.plan.speedups,
        "compiled_graph_count": counters["stats"]["unique_graphs"],
    }


def compare_shared_memory_with_gloo(group, case_count):
    """Return the seeds of random collectives for which shared memory and gloo disagree."""
    collectives = SharedMemoryCollectives(Path.cwd(), group.rank, group.size)
    gloo_group = get_backend_group(group.device)
    failed_seeds = []
    for seed in range(case_count):
        case_rng = random.Random(seed)
        dtype = case_rng.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8])
        slot_length = 2**20 // dtype.itemsize
        boundary = case_rng.choice([2, 100, slot_length // group.size, slot_length, 2 * slot_length])
        length = boundary + case_rng.randint(-2, 2)
        generator = torch.Generator().manual_seed(seed * group.size + group.rank)
        # Sums of small integers are exact in every dtype, in any summation order.
        actual = torch.randint(0, 80, (length,), generator=generator).to(dtype)
        expected = actual.clone()
        is_broadcast = case_rng.random() < 0.3
        if case_rng.randrange(2 * group.size) == group.rank:
            time.sleep(0.01)  # The other ranks reach the barrier first, and stop spinning.
        if is_broadcast:
            collectives.broadcast_from_rank_zero(actual)
            dist.broadcast(expected, 0, group=gloo_group)
        else:
            collectives.all_reduce_sum(actual)
            dist.all_reduce(expected, group=gloo_group)
        if not actual.equal(expected):
            failed_seeds.append(seed)
    return failed_seeds


def wait_for_slow_storage(group):
    """Delay rank 0 beyond the collective timeout, and return how many seconds the storage barrier took."""
    backend_group = get_backend_group(group.device)
    backend_group.set_timeout(timedelta(seconds=0.2))
    start_time = time.monotonic()
    if group.is_main:
        time.sleep(1)
    group.wait_for_storage()
    backend_group.set_timeout(get_collective_timeout())
    return time.monotonic() - start_time


def run_jobs(directory):
    rank = int(os.environ["RANK"])
    if LAUNCH_DIRECTORY_VARIABLE not in os.environ:
        world_size = int(os.environ["WORLD_SIZE"])
        dist.init_process_group("cuda:gloo", f"file://{directory}/store", rank=rank, world_size=world_size)
    group = join_process_group("cpu")
    results = []
    for job in json.loads((directory / "jobs.json").read_text()):
        print(f"Rank {rank} starts {job}", flush=True)
        with chdir(job["directory"]):
            results.append(globals()[job["function"]](group, **job["options"]))
        group.barrier()
    (directory / f"results-{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    run_jobs(Path(sys.argv[1]))
