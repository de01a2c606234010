"""Kill a real training process at random times, then compare its results with those of an uninterrupted run."""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
SETTINGS = [
    "data.ops=[{type: random_crop, size: 8, padding: 1}, normalize]",
    "hooks.checkpoint={every_steps: 1, keep_last: 2}",  # Many of the kills then interrupt a save.
    "hooks.logger.every_steps=3",
    "hooks.ema={}",
]
_COMPARED_FILES = ("last/model.safetensors", "best/model.safetensors", "metrics.jsonl")


def start_training(run_directory: Path, epoch_count: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "trainer_cli", "train", "--config=configs/digits.yaml", *SETTINGS]
    command += [f"--save-dir={run_directory}", f"--num-passes={epoch_count}"]
    return subprocess.Popen(command, cwd=REPOSITORY_ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_training(process: subprocess.Popen[str]) -> None:
    """Return once training starts. Exit if the process first logs anything other than its resume."""
    assert process.stderr
    for line in process.stderr:
        if line.startswith("Training"):
            return
        if not line.startswith("Resuming"):
            process.kill()
            sys.exit(f"Unexpected output before the first step: {line}{process.stderr.read()}")


def wait_for_checkpoint(process: subprocess.Popen[str], run_directory: Path) -> None:
    """Return once `process` commits a checkpoint or exits."""
    previous_checkpoint = (run_directory / "last").resolve()
    while (run_directory / "last").resolve() == previous_checkpoint and process.poll() is None:
        time.sleep(0.002)


def wait_for_exit(process: subprocess.Popen[str], expected_code: int) -> None:
    """Exit if `process` ends with a code other than `expected_code`, or reports a corrupt checkpoint."""
    _, log = process.communicate()
    if process.returncode != expected_code:
        sys.exit(f"The trainer exited with code {process.returncode}, but {expected_code} was expected:\n{log}")
    if "corrupt" in log.lower():
        sys.exit(f"The trainer found a corrupt checkpoint:\n{log}")


def count_start_steps(run_record: bytes) -> int:
    """Return the number of distinct steps at which a run has started, given the content of its run.json."""
    return len({start["step"] for start in json.loads(run_record)["starts"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    epoch_count = options.kills + 2
    interrupted_save_count = 0
    with tempfile.TemporaryDirectory() as directory:
        killed_run = Path(directory, "killed")
        uninterrupted_run = Path(directory, "uninterrupted")
        for kill_index in range(options.kills):
            process = start_training(killed_run, epoch_count)
            wait_for_training(process)
            if kill_index % 2:  # On a slow machine, the delay alone never reaches the first checkpoint.
                wait_for_checkpoint(process, killed_run)
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
            wait_for_exit(process, -signal.SIGKILL)
            interrupted_save_count += any(killed_run.glob(".partial-*"))
        for run_directory in (killed_run, uninterrupted_run):
            wait_for_exit(start_training(run_directory, epoch_count), 0)
        for name in _COMPARED_FILES:
            if (killed_run / name).read_bytes() != (uninterrupted_run / name).read_bytes():
                sys.exit(f"{name} differs from the uninterrupted run's (--seed={options.seed}).")
        step_count = count_start_steps((killed_run / "run.json").read_bytes())
    print(f"{options.kills} kills, {interrupted_save_count} during a save, resumed from {step_count} different steps.")
    print("No resume failed. Weights and metrics are identical to the uninterrupted run's.")


if __name__ == "__main__":
    main()
