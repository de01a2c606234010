"""Extreme cases: one row, thousands of columns, thousands of epochs, CPU contention and a pretrained model."""

import csv
import itertools
import operator
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from scripts.bench import datasets, timers
from scripts.bench.ours import write_config
from scripts.bench.running import (
    TRAINER,
    Measurement,
    Result,
    build_measurement,
    measure_interleaved,
    print_results,
    run_command,
    write_result,
)
from scripts.bench.workloads import WORKLOADS
from trainer_cli import Model


def _prepare_table(directory: str, row_count: int, numeric_count: int, categorical_count: int) -> list[str]:
    """Write a table and its config from `trainer init`, and return the command that trains on them."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, numeric_count)).round(4)
    columns = {f"x{index}": column for index, column in enumerate(values.T)}
    for index in range(categorical_count):
        columns[f"kind{index}"] = rng.choice(["north", "south", "east"], row_count)
    columns["label"] = np.where(values[:, 0] + rng.normal(size=row_count) > 0, "yes", "no")
    with Path(directory, "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    run_command(*TRAINER, "init", f"{directory}/t.csv", f"--output={directory}/t.yaml")
    return [*TRAINER, "train", f"--config={directory}/t.yaml"]


def measure_one_row(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_command(*_prepare_table(directory, 2000, 8, 3), "train.max_steps=2", f"--save-dir={directory}/run")
        results = measure_interleaved({"predict": build_measurement("-m", __name__, directory)}, repeat_count)
    print(f"\none row of 11 columns: Model.predict_raw takes {1000 * results['predict']['seconds']:.2f} ms")


def _time_single_row_predictions(directory: str) -> None:
    model = Model.load(f"{directory}/run")
    durations = []
    with Path(directory, "t.csv").open(newline="") as file:
        for row in itertools.islice(csv.DictReader(file), 500):
            record = {name: float(value) if name.startswith("x") else value for name, value in row.items()}
            start_time = time.perf_counter()
            model.predict_raw([record])
            durations.append(time.perf_counter() - start_time)
    write_result(seconds=statistics.median(durations))


def measure_wide_table(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        train_command = _prepare_table(directory, 500, 3000, 0)
        measurements = {
            "two steps": build_measurement(*train_command, "train.max_steps=2", "--save-dir={temporary}/run"),
            "trainer init": build_measurement(*TRAINER, "init", f"{directory}/t.csv", "--output={temporary}/t.yaml"),
        }
        print_results("3,000 columns and 500 rows, full commands", measure_interleaved(measurements, repeat_count))


def _measure_slower_of_two(measurement: Measurement) -> Result:
    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(operator.call, [measurement, measurement]), key=operator.itemgetter("ms"))


def measure_concurrent_runs(repeat_count: int) -> None:
    for name in ("fashion-mlp", "cnn"):
        with tempfile.TemporaryDirectory() as directory:
            config_path = write_config(name, directory)
            measurement = build_measurement(*TRAINER, "train", "--config", config_path, "--save-dir={temporary}/run")
            measurements = {"single": measurement, "concurrent": partial(_measure_slower_of_two, measurement)}
            results = measure_interleaved(measurements, repeat_count)
        single_milliseconds = results["single"]["ms"]
        concurrent_milliseconds = results["concurrent"]["ms"]
        print(
            f"\n{name}: a step takes {single_milliseconds:.2f} ms in a single run, and {concurrent_milliseconds:.2f} "
            f"ms in the slower of two concurrent runs: {concurrent_milliseconds / single_milliseconds:.2f}x"
        )


def measure_many_checkpoints(repeat_count: int) -> None:
    """An epoch is one step here, so its time is that of its checkpoint. The run is measured once."""
    data_directory = datasets.get_data_directory(WORKLOADS["tiny-mlp"])
    with tempfile.TemporaryDirectory() as directory:
        config_path = write_config("tiny-mlp", directory, hooks={"timer": f"{timers.__name__}.EpochDriftTimer"})
        settings = []
        for name in ("input", "target"):
            np.save(f"{directory}/{name}.npy", np.load(data_directory / f"{name}.npy")[:64])
            settings.append(f"data.train.{name}={directory}/{name}.npy")
        result = run_command(*TRAINER, "train", "--config", config_path, *settings, "--num-passes=10500")
    print(f"\nan epoch with its save: {result['first']:.1f} ms in the first 500, {result['last']:.1f} ms after 10,000")


def measure_pretrained(repeat_count: int) -> None:
    """An untimed first run downloads the models."""
    from scripts.bench import text  # This imports transformers, which is slow.

    datasets.write_data(WORKLOADS["photos"])
    with tempfile.TemporaryDirectory() as directory:
        data_paths = {
            "texts": text.write_sentence_table(directory),
            "photos": datasets.get_data_directory(WORKLOADS["photos"]) / "images",
        }
        for name, data_path in data_paths.items():
            init_command = [*TRAINER, "init", data_path, "--pretrained"]
            train_command = [*TRAINER, "train", f"--config={directory}/{name}.yaml", "--save-dir={temporary}/run"]
            train_command.append(f"hooks.exit={timers.__name__}.ExitAtFirstStep")
            run_command(*init_command, f"--output={directory}/{name}.yaml")
            run_command(*train_command)
            measurements = {
                "trainer init": build_measurement(*init_command, "--output={temporary}/t.yaml"),
                "to the first step": build_measurement(*train_command),
            }
            results = measure_interleaved(measurements, repeat_count)
            print_results(f"a pretrained model on {name}, full commands", results)


ROWS = {
    "one-row": measure_one_row,
    "wide-table": measure_wide_table,
    "side-by-side": measure_concurrent_runs,
    "saved-passes": measure_many_checkpoints,
    "pretrained": measure_pretrained,
}

if __name__ == "__main__":
    _time_single_row_predictions(sys.argv[1])
