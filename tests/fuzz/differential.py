"""Run generated programs three ways: in a plain loop, in the trainer, and in the trainer with stops and resumes.

`make fuzz` runs all suites. To reproduce one program, pass `--suite NAME --first SEED --programs 1`.
"""

import argparse
import math
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # The suites import the tests' helper modules.

from guard_removal import GUARDS, find_detecting_program
from suites import SUITES, run_program

_MIN_PROGRAMS_FOR_COVERAGE = 20  # Fewer programs may miss one of a suite's paths by chance.
_MAX_PROGRAMS_PER_PROCESS = 200


def map_in_processes(function, items, process_count):
    """Yield `function(item)` for each of `items`. The workers are not daemonic, so they can start ranks."""
    context = multiprocessing.get_context("spawn")
    chunk_size = _MAX_PROGRAMS_PER_PROCESS * process_count
    # Each chunk has a new pool, since `max_tasks_per_child` can deadlock.
    for start in range(0, len(items), chunk_size):
        with ProcessPoolExecutor(process_count, context) as pool:
            yield from pool.map(function, items[start : start + chunk_size])


def run_suite(suite_name, seeds, process_count):
    """Print each difference and a summary, and return the number of failures."""
    path_counts = Counter()
    failure_count = 0
    results = map_in_processes(partial(run_program, suite_name), seeds, process_count)
    for seed, (used_paths, error) in zip(seeds, results, strict=True):
        path_counts.update(used_paths)
        if error:
            failure_count += 1
            print(f"{suite_name}, seed {seed}: {error}", flush=True)
    print(f"{suite_name}: {failure_count} of {len(seeds)} programs differ. Paths used: {dict(path_counts)}", flush=True)
    unused_paths = SUITES[suite_name].expected_paths - path_counts.keys()
    if unused_paths and len(seeds) >= _MIN_PROGRAMS_FOR_COVERAGE:
        failure_count += 1
        print(f"{suite_name}: NO program used {sorted(unused_paths)}.", flush=True)
    return failure_count


def check_guards(guard_names, process_count):
    """Print which program detects the removal of each guard, and return the number of undetected removals."""
    failure_count = 0
    detections = map_in_processes(find_detecting_program, guard_names, process_count)
    for guard_name, detection in zip(guard_names, detections, strict=True):
        if detection is None:
            failure_count += 1
            print(f"Without the guard '{guard_name}': NO program differs.", flush=True)
        else:
            seed, error = detection
            print(f"Without the guard '{guard_name}': seed {seed} differs ({error.splitlines()[0][:80]}).", flush=True)
    return failure_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--programs", type=int, default=2000, help="The size of the suite `default`. The others are in proportion."
    )
    parser.add_argument("--suite", choices=SUITES, help="Run only this suite, with exactly --programs programs.")
    parser.add_argument("--first", type=int, default=0, help="The first seed.")
    parser.add_argument("--guards", action="store_true", help="Also remove each guard, and expect a difference.")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    program_counts = {name: math.ceil(options.programs * suite.relative_count) for name, suite in SUITES.items()}
    if options.suite:
        program_counts = {options.suite: options.programs}
    failure_count = 0
    for name, program_count in program_counts.items():
        failure_count += run_suite(name, SUITES[name].list_seeds(program_count, options.first), options.processes)
    if options.guards:
        guard_names = [name for name, guard in GUARDS.items() if guard.suite_name in program_counts]
        failure_count += check_guards(guard_names, options.processes)
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main()
