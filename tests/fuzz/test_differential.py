"""A sample of the programs that `make fuzz` runs."""

from collections import Counter

import pytest
from cpu_checks import check_program
from differential import run_suite
from guard_removal import GUARDS
from programs import Program
from suites import SUITES, run_program


@pytest.mark.parametrize("first_seed", [0, pytest.param(25, marks=pytest.mark.slow)])
def test_programs_match_plain_loop_and_resume_exactly(first_seed):
    seeds = [seed for seed in range(first_seed, first_seed + 25) if not Program.from_seed(seed).compiles_step]
    path_counts = Counter(path for seed in seeds for path in check_program(seed))
    assert min(path_counts[path] for path in SUITES["default"].expected_paths) >= 3, path_counts


@pytest.mark.parametrize("program_count", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_compiled_programs_match_plain_loop_and_resume_exactly(program_count):
    seeds = [seed for seed in range(200) if Program.from_seed(seed).compiles_step][:program_count]
    assert "compile" in {path for seed in seeds for path in check_program(seed)}


@pytest.mark.slow
@pytest.mark.parametrize("suite_name", ["checkpointing", "module_compile", "cuda_graph"])
def test_suite_passes_and_uses_its_paths(suite_name):
    suite = SUITES[suite_name]
    assert suite.expected_paths <= {path for seed in suite.list_seeds(4) for path in suite.check(seed)}


@pytest.mark.slow
def test_worker_process_can_start_ranks():
    assert run_suite("collectives", [0], process_count=1) == 0


def test_every_guard_target_is_callable():
    assert [name for name, guard in GUARDS.items() if not callable(guard.resolve_target())] == []


def test_removing_a_guard_is_detected():
    with GUARDS["module hooks"].patch_target():
        _, error = run_program("default", 1)  # The first test runs this program with the guard.
    assert error is not None


@pytest.mark.parametrize("seed", [pytest.param(176, marks=pytest.mark.slow), 1615])
def test_resume_is_exact_after_a_speedup_is_disabled(seed):
    assert check_program(seed) & {"compile", "feature_cache"}
