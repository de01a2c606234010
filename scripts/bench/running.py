"""Running a command from a cold start, and measuring it.

As a script, this file is the small parent process of a measured command, so it imports the standard library only.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path

Result = dict[str, float]
Measurement = Callable[[], Result]
TRAINER = ["-m", "trainer_cli"]


def measure_command(build_arguments: Callable[[Path], list[str]], exit_code: int = 0, **variables: str) -> Result:
    """Run Python with `build_arguments(directory)`, where the directory and the cache are new.

    Return its `wall` seconds, its peak memory in `mb`, and whatever it writes to $BENCH_RESULT. In the environment
    `variables`, `{temporary}` denotes the directory. Exit if the command's code is not `exit_code`.
    """
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "output")
        result_path = Path(directory, "result.json")
        environment = os.environ | {"BENCH_RESULT": str(result_path), "TRAINER_CACHE_DIR": f"{directory}/cache"}
        environment |= {name: value.format(temporary=directory) for name, value in variables.items()}
        command = [sys.executable, *build_arguments(Path(directory))]
        # A child's peak memory starts from its parent's, so the parent must be small.
        parent_command = [sys.executable, "-S", __file__, *command]
        with log_path.open("w") as log_file:
            process = subprocess.run(parent_command, env=environment, stdout=subprocess.PIPE, stderr=log_file)
        if process.returncode != exit_code:
            sys.exit(f"{' '.join(command)} failed with code {process.returncode}:\n{log_path.read_text()[-3000:]}")
        if "BENCH_VERBOSE" in environment:
            print(log_path.read_text()[-3000:])
        return json.loads(process.stdout) | (json.loads(result_path.read_text()) if result_path.exists() else {})


def build_measurement(*arguments: object, exit_code: int = 0, **variables: str) -> Measurement:
    """Return a function that calls `measure_command`. In `arguments`, `{temporary}` denotes that call's directory."""

    def build_arguments(directory: Path) -> list[str]:
        return [str(argument).replace("{temporary}", str(directory)) for argument in arguments]

    return partial(measure_command, build_arguments, exit_code, **variables)


def run_command(*arguments: object, **variables: str) -> Result:
    return build_measurement(*arguments, exit_code=0, **variables)()


def measure_interleaved(
    measurements: Mapping[str, Measurement],
    repeat_count: int,
    select_repeated: Callable[[dict[str, Result]], Iterable[str]] = list,
) -> dict[str, Result]:
    """Return medians over interleaved runs, since a machine's speed drifts.

    `select_repeated` gets the first round's results, and returns the names to run again. Each result also has
    `first_wall`, which includes any compilation.
    """
    first_round = {name: measurement() for name, measurement in measurements.items()}
    samples = {name: [result] for name, result in first_round.items()}
    for _ in range(repeat_count - 1):
        for name in select_repeated(first_round):
            samples[name].append(measurements[name]())
    return {
        name: {key: statistics.median(sample[key] for sample in samples[name]) for key in first_result}
        | {"first_wall": first_result["wall"]}
        for name, first_result in first_round.items()
    }


def exclude_slow_peers(peers: Collection[str], key: str, results: dict[str, Result]) -> list[str]:
    """Return the names in `results`, without the `peers` whose `key` is over 25% above the fastest peer's."""
    time_limit = 1.25 * min((results[name][key] for name in results if name in peers), default=0)
    return [name for name in results if name not in peers or results[name][key] <= time_limit]


def write_result(**values: float) -> None:
    """Pass `values` from a measured process to `measure_command`."""
    Path(os.environ["BENCH_RESULT"]).write_text(json.dumps(values))


def write_elapsed_seconds(start_time: float) -> None:
    write_result(seconds=time.perf_counter() - start_time)


def print_results(title: str, results: Mapping[str, Result], key: str = "wall") -> None:
    print(f"\n{title}")
    for name, result in results.items():
        print(f"  {name:44}{result[key]:9.3f} s{result['mb']:8.0f} MB", flush=True)


def print_speedup(ratio: float, goal: float, baseline: str = "the peer") -> None:
    print(f"  {ratio:.2f}x {baseline}: {'reaches' if ratio >= goal else 'MISSES'} {goal}x", flush=True)


def _run_child(command: list[str]) -> int:
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    print(json.dumps({"wall": time.perf_counter() - start_time, "mb": usage.ru_maxrss / 1024}))
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(_run_child(sys.argv[1:]))
