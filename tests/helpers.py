"""Data generators, run helpers and assertions that tests share."""

import csv
import gzip
import json
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

from trainer_cli import TrainerConfigHelper, build_runner
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.rows import ArrayRows
from trainer_cli.domains.tabular.source import TableSource

SAMPLE_TEXT = "the quick brown fox jumps over the lazy dog.\n" * 60
REPOSITORY_ROOT = Path(__file__).parent.parent
TRAINER_COMMAND = [sys.executable, "-m", "trainer_cli"]


def write_blobs(path, sample_count, shape=(5,), classes=3, seed=0):
    """Write an .npz of Gaussian clusters, one for each class, and return its inputs and targets."""
    class_centers = 2 * np.random.default_rng(99).normal(size=(classes, *shape))
    targets = np.arange(sample_count) % classes
    inputs = (class_centers[targets] + np.random.default_rng(seed).normal(size=(sample_count, *shape))).astype(
        np.float32
    )
    np.savez(path, input=inputs, target=targets)
    return inputs, targets


def write_config(path="trainer.yaml", **sections):
    Path(path).write_text(yaml.safe_dump(sections, sort_keys=False))
    return path


def write_image_directory(directory, per_class=6, size=(20, 16), suffix="png"):
    generator = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        Path(directory, name).mkdir(parents=True)
        for index in range(per_class):
            pixels = generator.integers(0, 120, (*size[::-1], 3), np.uint8)
            pixels[..., channel] += 130
            Image.fromarray(pixels).save(Path(directory, name, f"{index}.{suffix}"))


def generate_customer_rows(row_count=60, labels=("yes", "no"), seed=0):
    generator = np.random.default_rng(seed)
    rows = [["customer_id", "age", "spend", "city", "joined", "label"]]
    for index in range(row_count):
        class_index = index % len(labels)
        spend = round(float(generator.normal(1000 * (class_index + 1), 200)), 2)
        join_date = f"2024-{index % 12 + 1:02d}-{index % 28 + 1:02d}"
        age = int(generator.integers(18, 80))
        city = ["Oslo", "Lima", "Köln"][index % 5 % 3]
        rows.append([f"c{index}", age, spend, city, join_date, labels[class_index]])
    return rows


def write_rows(path, rows, delimiter=",", encoding="utf-8"):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_test_config(*overrides, file="trainer.yaml", **flags):
    return TrainerConfigHelper.from_flags(file, overrides=overrides, **flags).config


def build_test_runner(*overrides, hooks=None, **flags):
    return build_runner(load_test_config(*overrides, **flags), hooks=hooks)


def run_training(*overrides, **options):
    runner = build_test_runner(*overrides, **options)
    runner.train()
    return runner


def load_run_weights(directory="run", name="last"):
    return load_file(Path(directory, name, "model.safetensors"))


def read_metrics(directory="run", split=None):
    rows = map(json.loads, Path(directory, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if split in (None, row["split"])]


def list_checkpoint_names(directory="run"):
    return sorted(path.name for path in Path(directory).iterdir() if path.name.startswith(("pass-", "step-")))


def assert_same_run(actual_directory, expected_directory):
    """Assert that two runs have bit-identical final weights and metric logs."""
    torch.testing.assert_close(load_run_weights(actual_directory), load_run_weights(expected_directory), rtol=0, atol=0)
    assert Path(actual_directory, "metrics.jsonl").read_text() == Path(expected_directory, "metrics.jsonl").read_text()


def read_directory(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def run_cli_subprocess(*arguments, code=0):
    process = subprocess.run([*TRAINER_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240)
    assert process.returncode == code, process.stderr
    return process


def wait_until(condition, timeout_seconds=90):
    """Poll `condition()` until it is true, and return its result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} s."
        time.sleep(0.02)
    return result


def build_image_loader(ops, sample_count, batch_size, **options):
    images = torch.rand(sample_count, 3, 6, 7, generator=torch.Generator().manual_seed(0))
    rows = ArrayRows({"input": images, "target": torch.arange(sample_count)})
    pipeline = Pipeline.from_ops(("op", op, False) for op in ops)
    return IndexedLoader(rows, pipeline, batch_size, training=True, **options), images


def concatenate_batches(batches, key="input"):
    return torch.cat([batch[key] for batch in batches])


def write_image_array_config():
    """Write trainer.yaml for 48 images of (3, 16, 16) in four classes, with three steps per epoch."""
    write_blobs("train.npz", 48, shape=(3, 16, 16), classes=4)
    return write_config(
        train={"save_dir": "run", "num_passes": 4, "device": "cpu"},
        optimizer={"type": "sgd", "lr": 0.02},
        data={"train": {"type": "arrays", "path": "train.npz"}, "batch_size": 16},
    )


def assert_resumes_exactly(*settings, stops=(2, 3, 7), **options):
    """Assert that a run that is stopped and resumed at `stops` equals an uninterrupted one, and return the latter."""
    uninterrupted_runner = run_training(*settings, save_dir="uninterrupted", **options)
    for stop_step in (*stops, "null"):
        run_training(*settings, f"train.max_steps={stop_step}", save_dir="resumed", **options)
    assert_same_run("resumed", "uninterrupted")
    return uninterrupted_runner


def write_stub_example_data():
    Path("trainer_cli").symlink_to(REPOSITORY_ROOT / "trainer_cli")
    Path("data/fashion-mnist").mkdir(parents=True)
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 40, 28, 28) + np.random.default_rng(0).bytes(40 * 28 * 28)
        Path(f"data/fashion-mnist/{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2I", 0x801, 40) + bytes(range(10)) * 4
        Path(f"data/fashion-mnist/{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    write_image_directory("data/clothes")
    write_rows("data/flights.csv", [[*generate_customer_rows()[0][:-1], "arrival"], *generate_customer_rows()[1:]])
    Path("data/story.txt").write_text("once upon a time " * 60)


def write_table(path="t.csv", **columns):
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    return write_rows(path, [list(columns), *rows])


def write_table_config(task="classification", path="t.csv", target="y", source=None, **data):
    """Write trainer.yaml for a small MLP on a table."""
    write_config(
        train={"save_dir": "run", "num_passes": 12, "device": "cpu"},
        task=task,
        model={"type": "mlp", "hidden": [32]},
        optimizer={"lr": 0.02, "schedule": "cosine"},
        data={
            "train": {"type": "table", "path": path, "target": target, **(source or {})},
            "val_fraction": 0.25,
            "batch_size": 64,
        }
        | data,
    )


def generate_uniform_columns(row_count, column_count=2, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (column_count, row_count)).round(4)


def write_fraud_table(path="t.csv", row_count=2000, seed=0):
    """Write a table with about one fraud in eight rows. Return the labels and the true probabilities of fraud."""
    generator = np.random.default_rng(seed + 100)
    strong_feature, weak_feature = generate_uniform_columns(row_count, seed=seed)
    probabilities = 1 / (1 + np.exp(5 - 6 * strong_feature - weak_feature))
    labels = np.where(generator.random(row_count) < probabilities, "fraud", "ok")
    write_table(path, a=strong_feature, b=weak_feature, w=generator.integers(1, 5, row_count), y=labels)
    return labels, probabilities


def predict_columns(cli, path, *flags):
    """Return the output of `trainer predict`, by column."""
    cli("predict", f"--input={path}", "--output=p.jsonl", *flags)
    rows = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    return {name: [row[name] for row in rows] for name in rows[0]}


def get_validation_ids(*overrides):
    return concatenate_batches(list(build_test_runner(*overrides).val_dataloader), "id").numpy()


def read_table(path, target="label", target_kind="classes", **options):
    source = TableSource(Path(path), target, **options)
    spec = source.fit(np.arange(source.population(target_kind).count), target_kind)
    rows = source.load(spec)
    return spec, rows.read_batch(torch.arange(len(rows)))
