"""The suites of generated programs. A suite's name and a seed identify a program."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cpu_checks
import device_checks
import torch
from comparisons import isolate_program


@dataclass(frozen=True)
class Suite:
    check: Callable[[int], set[str]]  # Raises an error on a difference, and returns the paths that the run used.
    relative_count: float  # The number of its programs for each program of the suite `default`.
    expected_paths: frozenset[str]  # Each must be used by some program, or the suite tests nothing.
    accepts_seed: Callable[[int], bool] = lambda seed: True

    def list_seeds(self, program_count, first_seed=0):
        return list(itertools.islice(filter(self.accepts_seed, itertools.count(first_seed)), program_count))


def check_collectives(seed):
    """Compare random shared-memory collectives with gloo's, on a number of ranks that depends on `seed`."""
    from rank_worker import launch_ranks  # This loads the compiler, which is slow.

    rank_count = 2 + seed % 3
    with isolate_program():
        job = {
            "function": "compare_shared_memory_with_gloo",
            "directory": str(Path.cwd()),
            "options": {"case_count": 300},
        }
        (failed_cases,) = launch_ranks(Path.cwd() / "launch", rank_count, "shared_memory", [job])
    assert not any(failed_cases), f"These cases differ from gloo, by rank: {failed_cases}"
    return {"shared_memory"}


SUITES = {
    "default": Suite(
        cpu_checks.check_program,
        1,
        frozenset({"fused_optimizer", "feature_cache", "onednn_linear", "channels_last", "pooling_first"}),
    ),
    "checkpointing": Suite(
        cpu_checks.check_checkpointing, 0.1, frozenset({"activation_checkpointing"}), cpu_checks.has_blocks
    ),
    "module_compile": Suite(cpu_checks.check_module_compile, 0.1, frozenset({"compiled_modules"})),
    "contention": Suite(cpu_checks.check_contention, 0.025, frozenset({"idle_team"})),
    "cuda_graph": Suite(device_checks.check_cuda_graph, 0.1, frozenset({"replayed_step", "replayed_backward"})),
    "packing": Suite(device_checks.check_packing, 0.02, frozenset({"flat_tokens"})),
    "collectives": Suite(check_collectives, 0.0015, frozenset({"shared_memory"})),
}


def run_program(suite_name, seed):
    """Return the paths that the program used, and its error message or None."""
    torch.set_num_threads(1)
    try:
        return SUITES[suite_name].check(seed), None
    except Exception as error:
        return set(), f"{type(error).__name__}: {str(error)[:600]}"
