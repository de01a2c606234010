"""The definition of a benchmark row, and the sequential execution of its contenders."""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from scripts.bench.running import TRAINER, Result, measure_command

OURS = "trainer"


@dataclass(frozen=True)
class Options:
    directory: Path  # For the generated models and data, which rows may share.
    is_smoke_test: bool  # Tiny models and a few steps, which only show that the commands work.


@dataclass(frozen=True)
class Row:
    contenders: Mapping[str, list[str]]  # Python's arguments. `{run}` is replaced by a new directory.
    goals: Mapping[str, float]  # For each peer, the ratio to reach.
    flops_per_step: float | None = None


def run_trainer(directory: Path, *arguments: str) -> None:
    """Run a command that prepares a row, untimed."""
    process = subprocess.run([sys.executable, *TRAINER, *arguments], cwd=directory, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"trainer {' '.join(arguments)} failed:\n{process.stderr}")


def build_train_command(config_path: Path, step_count: int, *overrides: str) -> list[str]:
    """Return the arguments of a timed `trainer train`. The peers do not validate, so neither does it."""
    timer_override = f"hooks.timer={{type: scripts.bench.gpu.timing.TimerHook, step_count: {step_count}}}"
    common_arguments = [f"--config={config_path}", "--save-dir={run}", f"train.num_steps={step_count}", timer_override]
    return [*TRAINER, "train", *common_arguments, "data.val_fraction=null", "train.val_every_steps=null", *overrides]


def run_row(name: str, row: Row, selected_contenders: list[str] | None, peak_tflops: float | None) -> None:
    """Run each contender from a cold start, with an empty compiler cache, and print its line as it finishes."""
    print(f"\n{name:44}       ms  command s  allocated GB  reserved GB     loss", flush=True)
    results: dict[str, Result] = {}
    for contender, arguments in row.contenders.items():
        if selected_contenders and contender not in selected_contenders:
            continue
        try:
            result = measure_command(
                partial(_substitute_run_directory, arguments), TORCHINDUCTOR_CACHE_DIR="{temporary}/inductor"
            )
        except SystemExit as error:
            print(f"  {contender}: {error}", flush=True)
            continue
        results[contender] = result
        columns = (
            f"{result['ms']:9.2f}{result['wall']:11.1f}{result['allocated_gb']:14.1f}{result['reserved_gb']:13.1f}"
        )
        line = f"  {contender:42}{columns}{result.get('loss', float('nan')):9.3f}"
        if row.flops_per_step and peak_tflops:
            line += f"  {row.flops_per_step / result['ms'] / 1e9 / peak_tflops:.0%} of the peak"
        print(line, flush=True)
    for peer, goal in row.goals.items():
        for contender, result in results.items():
            if contender.startswith(OURS) and peer in results:
                ratio = results[peer]["ms"] / result["ms"]
                print(f"  {contender}: {ratio:.2f}x {peer}; {'reaches' if ratio >= goal else 'MISSES'} {goal}x")


def _substitute_run_directory(arguments: list[str], directory: Path) -> list[str]:
    return [argument.replace("{run}", str(directory / "run")) for argument in arguments]
