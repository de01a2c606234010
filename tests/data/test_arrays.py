"""The `arrays` source."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, run_training, write_blobs

from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY


def test_npy_idx_and_npz_files_train_identically(mlp_config, monkeypatch):
    inputs, targets = write_blobs("train.npz", 50)
    np.save("x.npy", inputs)
    np.save("y.npy", targets.astype(">i2"))
    idx_header = struct.pack(">HBBII", 0, 0x0D, 2, 50, 5)
    Path("x-idx.gz").write_bytes(gzip.compress(idx_header + inputs.astype(">f4").tobytes()))
    run_training()
    run_training("data.train={path: null, input: x-idx.gz, target: y.npy}", save_dir="idx")
    monkeypatch.setattr("trainer_cli.data.rows.MAX_RESIDENT_BYTES", 0)
    runner = run_training("data.train={path: null, input: x.npy, target: y.npy}", save_dir="mapped")
    assert isinstance(runner.train_dataloader.source.arrays["input"], np.memmap)
    assert_same_run("run", "idx")
    assert_same_run("run", "mapped")


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"a": np.zeros(3), "b": np.zeros(3)}, "It contains: a, b"),
        ({"input": np.zeros((3, 2)), "target": np.zeros(4)}, "3 inputs and 4 targets"),
        ({"input": np.zeros((3, 2)), "target": np.zeros(3), SAMPLE_WEIGHT_KEY: np.ones(2)}, "shape (2,), but"),
        ({"input": np.zeros((3, 2)), "target": np.zeros(3), "Target": np.ones(3)}, "differ only in case"),
        ({"input": np.zeros((3, 2)), "target": np.array([{}, {}, {}])}, "pickled"),
        ({"input": np.zeros((3, 5)), "target": np.ones((3, 3)) / 2}, "one sums to 1.5"),
        ({"input": np.zeros((30, 5)), "target": np.arange(30) + 20_000}, "30 distinct values from 20000 to 20029"),
        ({"input": np.zeros((9, 5)), "target": np.arange(9) % 2}, "labels missing from the training split: 2"),
    ],
)
def test_invalid_arrays_are_rejected(cli, mlp_config, arrays, expected_message):
    np.savez("train.npz", **arrays)
    assert expected_message in cli("train", code=2).err


def test_init_scales_large_regression_targets(cli):
    inputs = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("prices.npz", input=inputs, target=(200_000 + 9000 * inputs[:, 0]).round())
    cli("init", "prices.npz")
    cli("train", "--num-passes=15")
    assert cli("eval", "--json").json["r2"] > 0.9


def test_array_of_another_length_is_listed_as_unused(cli, mlp_config):
    inputs, targets = write_blobs("train.npz", 50)
    np.savez("train.npz", input=inputs, target=targets, depth=np.zeros(49))
    result = cli("train", "--num-passes=1")
    assert "`depth` of shape (49,)" in result.out + result.err
