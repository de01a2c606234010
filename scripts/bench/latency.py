"""The rows that time everything other than the training step: start-up, checkpoints, inference, export and data."""

import itertools
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import torch
from torch.utils.data import DataLoader

from scripts.bench import datasets, peers, timers
from scripts.bench.measuring import build_model
from scripts.bench.ours import write_config
from scripts.bench.running import (
    TRAINER,
    Result,
    build_measurement,
    measure_interleaved,
    print_results,
    run_command,
    write_elapsed_seconds,
)
from scripts.bench.workloads import WORKLOADS
from trainer_cli import Hook, Model, Runner, TrainerConfigHelper, build_runner
from trainer_cli.utils.log import set_terminal_log_level

_SAVE_DIR_FLAG = "--save-dir={temporary}/run"
_EXPORT_FORMATS = ("bundle", "pt2", "onnx")
# It runs with `python -c`, since importing this module would add torch to the process's memory.
_READ_CSV_SCRIPT = """
import duckdb, json, os, sys, time
start_time = time.perf_counter()
duckdb.execute('CREATE TABLE t AS FROM read_csv(?)', sys.argv[1:])
json.dump({'seconds': time.perf_counter() - start_time}, open(os.environ['BENCH_RESULT'], 'w'))
"""


def measure_start_up(repeat_count: int) -> None:
    train_command = [*TRAINER, "train", "--config=configs/digits.yaml", _SAVE_DIR_FLAG]
    measurements = {
        "trainer --help": build_measurement(*TRAINER, "--help"),
        "a misspelt key": build_measurement(*train_command, "optimizer.lrr=1", exit_code=2),
        "one step, with its save and test": build_measurement(*train_command, "train.max_steps=1"),
        "import torch": build_measurement("-c", "import torch"),
        "import Lightning's command line": build_measurement("-c", "from lightning.pytorch.cli import LightningCLI"),
        "import mmengine's runner": build_measurement("-c", "from mmengine.runner import Runner"),
        "import Ignite's engine": build_measurement("-c", "import ignite.engine"),
        "import Hugging Face Trainer": build_measurement("-c", "from transformers import Trainer"),
    }
    print_results("start-up", measure_interleaved(measurements, repeat_count))


class _SaveStallTimer(Hook):
    """Times how long each save blocks training, and lets its write finish before the next, as in a real run."""

    def __init__(self) -> None:
        self.stall_seconds: list[float] = []
        self.start_time = 0.0

    def before_save_checkpoint(self, runner: Runner, checkpoint: Any) -> None:
        self.start_time = time.perf_counter()

    def before_train_epoch(self, runner: Runner) -> None:
        if self.start_time:
            self.stall_seconds.append(time.perf_counter() - self.start_time)
        if runner.saver:
            runner.saver.wait_for_saves()


def measure_checkpoint(repeat_count: int) -> None:
    workload = replace(WORKLOADS["tiny-mlp"], sample_count=64)
    datasets.write_data(workload)
    overrides = {
        "model.widths": [32, 9150, 9150, 2],
        "data.train": {name: f"{datasets.get_data_directory(workload)}/{name}.npy" for name in ("input", "target")},
        "data.batch_size": 8,
        "hooks": {"timer": None, "checkpoint": {"keep_last": 1}},
    }
    timer = _SaveStallTimer()
    torch_save_seconds = []
    with tempfile.TemporaryDirectory() as directory, set_terminal_log_level():
        config_path = write_config("tiny-mlp", directory)
        config = TrainerConfigHelper.from_flags(config_path, num_passes=repeat_count + 2, overrides=overrides).config
        runner = build_runner(config, hooks={"stall_timer": timer})
        runner.train()
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            torch.save([runner.model.state_dict(), runner.optimizer.state_dict()], f"{directory}/baseline.pt")
            torch_save_seconds.append(time.perf_counter() - start_time)
    stall_seconds = statistics.median(timer.stall_seconds[1:])
    baseline_seconds = statistics.median(torch_save_seconds)
    print(
        f"\ncheckpoint of 1 GB: training waits {stall_seconds:.3f} s ({timer.stall_seconds[0]:.3f} s the first time); "
        f"torch.save takes {baseline_seconds:.3f} s: {baseline_seconds / stall_seconds:.1f}x"
    )


def _time_inference(contender: str, operation: str, workload_name: str, run_directory: str) -> None:
    """Time the second of two calls through Python, or the only one if $BENCH_ONCE is set."""
    workload = replace(WORKLOADS[workload_name], augments=False)
    inputs, targets = datasets.load_tensors(workload)
    if contender == "trainer":
        model = Model.load(run_directory, trust_code=True)
        run_inference = (
            partial(model.evaluate, (inputs, targets)) if operation == "eval" else partial(model.predict, inputs)
        )
    else:
        import lightning

        trainer = lightning.Trainer(accelerator="cpu", logger=False)
        loader = DataLoader(datasets.build_dataset(workload), workload.batch_size)
        module = peers.build_lightning_module(build_model(workload))
        run_inference = partial(trainer.test if operation == "eval" else trainer.predict, module, loader)
    for _ in range(1 if os.environ.get("BENCH_ONCE") else 2):
        start_time = time.perf_counter()
        run_inference()
    write_elapsed_seconds(start_time)


def measure_inference(repeat_count: int) -> None:
    for name in ("fashion-mlp", "cnn"):
        with tempfile.TemporaryDirectory() as directory:
            run_command(*TRAINER, "train", "--config", write_config(name, directory, hooks={}), "train.max_steps=5")
            run_directory = f"{directory}/{name}"
            infer_command = ["-m", __name__, "infer"]
            measurements = {
                f"{operation}, {contender}": build_measurement(
                    *infer_command, contender, operation, name, run_directory
                )
                for operation in ("eval", "predict")
                for contender in ("trainer", "lightning")
            }
            title = f"{name}, {WORKLOADS[name].sample_count:,} samples, through Python"
            print_results(title, measure_interleaved(measurements, repeat_count), "seconds")
            input_path = datasets.get_data_directory(WORKLOADS[name]) / "input.npy"
            model_flags = ["--init-model-path", run_directory, "--trust-code"]
            measurements = {
                "trainer eval": build_measurement(*TRAINER, "eval", *model_flags, "--split=train"),
                "a Lightning script that tests": build_measurement(
                    *infer_command, "lightning", "eval", name, run_directory, BENCH_ONCE="1"
                ),
                "trainer predict, to CSV": build_measurement(
                    *TRAINER, "predict", *model_flags, "--input", input_path, "--output={temporary}/p.csv"
                ),
                "a Lightning script that predicts": build_measurement(
                    *infer_command, "lightning", "predict", name, run_directory, BENCH_ONCE="1"
                ),
            }
            print_results(f"{name}, full commands", measure_interleaved(measurements, repeat_count))


def _write_large_table(path: str, row_count: int) -> None:
    numeric_columns = ", ".join(f"round(random() * {10**power}, 2) AS x{power}" for power in range(7))
    duckdb.sql(f"""SELECT i AS id, {numeric_columns}, 'city ' || hash(i) % 500 AS city, 'k' || hash(i + 1) % 9 AS kind,
        DATE '2020-01-01' + (hash(i + 2) % 1500)::INT AS day, if(random() < 0.3, 'yes', 'no') AS label
        FROM range({row_count}) AS numbers(i)""").to_csv(path)


def measure_tables(repeat_count: int) -> None:
    for row_count in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as directory:
            table_path = f"{directory}/t.csv"
            config_path = f"{directory}/t.yaml"
            _write_large_table(table_path, row_count)
            run_command(*TRAINER, "init", table_path, "--output", config_path)
            train_command = [*TRAINER, "train", "--config", config_path, "train.max_steps=1"]
            timer_override = f"hooks.timer={timers.__name__}.FirstStepTimer"
            measurements = {
                "DuckDB reads it": build_measurement("-c", _READ_CSV_SCRIPT, table_path),
                "trainer reaches its first step": build_measurement(*train_command, _SAVE_DIR_FLAG, timer_override),
            }
            title = f"a CSV of {row_count:,} rows and 12 columns, excluding start-up"
            print_results(title, measure_interleaved(measurements, repeat_count), "seconds")
            run_command(*train_command, f"--save-dir={directory}/run")
            predict_command = [*TRAINER, "predict", f"--init-model-path={directory}/run", "--input", table_path]
            measurements = {
                "trainer init": build_measurement(*TRAINER, "init", table_path, "--output={temporary}/t.yaml"),
                "trainer predict": build_measurement(*predict_command, "--output={temporary}/p.csv"),
            }
            print_results("full commands", measure_interleaved(measurements, 1))


def measure_after_training(repeat_count: int) -> None:
    """Time validation, a resume, loading and export, for a model of 1 MB and one of 45 MB."""
    for name in ("fashion-mlp", "frozen-resnet"):
        with tempfile.TemporaryDirectory() as directory:
            _measure_trained_model(name, directory, repeat_count)


def _measure_trained_model(name: str, directory: str, repeat_count: int) -> None:
    config_path = write_config(name, directory, hooks={"timer": f"{timers.__name__}.ValidationTimer"})
    train_command = [*TRAINER, "train", "--config", config_path, "data.val_fraction=0.2"]
    measurements = {"validation, on a fifth": build_measurement(*train_command, "--num-passes=1", _SAVE_DIR_FLAG)}
    print_results(f"{name}, inside a run", measure_interleaved(measurements, repeat_count), "seconds")
    step_numbers = itertools.count(1)

    def train_one_step() -> Result:
        return run_command(*train_command, f"train.max_steps={next(step_numbers)}")

    train_one_step()
    run_directory = f"{directory}/{name}"
    export_command = [*TRAINER, "export", "--init-model-path", run_directory, "--trust-code"]
    measurements = {"a resume, for one step": train_one_step}
    for export_format in _EXPORT_FORMATS:
        output_flag = f"--output={{temporary}}/m.{export_format}"
        measurements[f"export, {export_format}"] = build_measurement(*export_command, output_flag)
    print_results(f"{name}, full commands", measure_interleaved(measurements, repeat_count))
    measurements = {
        operation: build_measurement("-m", __name__, "load-or-export", operation, run_directory)
        for operation in ("load", *_EXPORT_FORMATS)
    }
    print_results(f"{name}, Model.load and Model.export", measure_interleaved(measurements, repeat_count), "seconds")


def _time_load_or_export(operation: str, run_directory: str) -> None:
    """`operation` is "load" or an export format."""
    start_time = time.perf_counter()
    model = Model.load(run_directory, trust_code=True)
    if operation != "load":
        start_time = time.perf_counter()
        model.export(Path(os.environ["BENCH_RESULT"]).with_suffix(f".{operation}"))
    write_elapsed_seconds(start_time)


def measure_images(repeat_count: int) -> None:
    workload = WORKLOADS["photos"]
    image_directory = datasets.get_data_directory(workload) / "images"
    with tempfile.TemporaryDirectory() as directory:
        train_command = [
            *TRAINER,
            "train",
            "--config",
            write_config("photos", directory, hooks={}),
            "train.max_steps=1",
        ]
        cache_directory = f"{directory}/cache"
        run_command(*train_command, TRAINER_CACHE_DIR=cache_directory)
        predict_command = [*TRAINER, "predict", f"--init-model-path={directory}/photos", "--trust-code"]
        measurements = {
            "trainer init": build_measurement(*TRAINER, "init", image_directory, "--output={temporary}/t.yaml"),
            "one step, building the cache": build_measurement(*train_command, _SAVE_DIR_FLAG),
            "one step, with the cache built": build_measurement(
                *train_command, _SAVE_DIR_FLAG, TRAINER_CACHE_DIR=cache_directory
            ),
            "trainer predict": build_measurement(
                *predict_command, "--input", image_directory, "--output={temporary}/p.csv"
            ),
        }
        results = measure_interleaved(measurements, repeat_count)
    print_results(f"{workload.sample_count} photos, full commands", results)


def measure_processes(repeat_count: int) -> None:
    datasets.write_data(WORKLOADS["fashion-mlp"])
    data_directory = datasets.get_data_directory(WORKLOADS["fashion-mlp"])
    with tempfile.TemporaryDirectory() as directory:
        config_path = write_config("cnn", directory, hooks={"timer": f"{timers.__name__}.LastEpochTimer"})
        train_command = [
            *TRAINER,
            "train",
            "--config",
            config_path,
            _SAVE_DIR_FLAG,
            "--num-passes=1",
            "train.threads=1",
        ]
        train_command += [f"data.train.{name}={data_directory / name}.npy" for name in ("input", "target")]
        measurements = {
            process_count: build_measurement(*train_command, f"--nproc={process_count}") for process_count in ("1", "2")
        }
        results = measure_interleaved(measurements, repeat_count)
    print_results("full commands, by the number of processes", results)
    one_process_seconds = results["1"]["seconds"]
    two_process_seconds = results["2"]["seconds"]
    print(
        f"\nan epoch of cnn on single-thread processes: {one_process_seconds:.1f} s on one, "
        f"{two_process_seconds:.1f} s on two: {one_process_seconds / two_process_seconds:.2f}x"
    )


def measure_memory(repeat_count: int) -> None:
    """Each run is measured once, whatever `repeat_count` is."""
    with tempfile.TemporaryDirectory() as directory:
        train_command = [
            *TRAINER,
            "train",
            "--config",
            write_config("tiny-mlp", directory, hooks={}),
            _SAVE_DIR_FLAG,
        ]
        measurements = {
            f"{epoch_count},000 steps": build_measurement(*train_command, f"--num-passes={epoch_count}")
            for epoch_count in (10, 100)
        }
        print_results("a long run", measure_interleaved(measurements, 1))


ROWS = {
    "start-up": measure_start_up,
    "checkpoint": measure_checkpoint,
    "inference": measure_inference,
    "after-training": measure_after_training,
    "tables": measure_tables,
    "images": measure_images,
    "processes": measure_processes,
    "memory": measure_memory,
}

if __name__ == "__main__":
    {"infer": _time_inference, "load-or-export": _time_load_or_export}[sys.argv[1]](*sys.argv[2:])
