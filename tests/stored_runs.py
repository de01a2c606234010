"""Helpers for the tests of runs that earlier releases stored."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import load_run_weights, read_metrics
from safetensors.torch import load_file


def copy_stored_project(directory):
    """Copy a fixture into the working directory, and return its expected.json, if it has one."""
    shutil.copytree(directory, ".", symlinks=True, dirs_exist_ok=True)
    for path in directory.glob("*.py"):  # Another test may have imported its own copy.
        sys.modules.pop(path.stem, None)
    expected_path = Path("expected.json")
    return json.loads(expected_path.read_text()) if expected_path.exists() else None


def assert_same_predictions(output, expected_output, tolerance=1e-4):
    """Assert that two outputs of `trainer predict` differ at most by rounding in their floats."""
    tokens = re.split(r"(-?\d+\.\d+(?:e-?\d+)?)", output)
    expected_tokens = re.split(r"(-?\d+\.\d+(?:e-?\d+)?)", expected_output)
    assert tokens[::2] == expected_tokens[::2]
    expected_floats = list(map(float, expected_tokens[1::2]))
    assert list(map(float, tokens[1::2])) == pytest.approx(expected_floats, rel=tolerance, abs=1e-6)


def assert_resumed_like_format_1(expected):
    """Assert that the run's metrics match a format-1 fixture's `expected`, which has a subset of the keys."""
    for row, expected_row in zip(read_metrics(expected["run"]), expected["metrics"], strict=True):
        assert row.pop("split") == expected_row.pop("split")
        assert {name: row[name] for name in expected_row} == pytest.approx(expected_row, rel=1e-3)


def assert_resumed_like_format_2(expected, tolerance=1e-4):
    """Assert that the run reached the weights and metrics of a format-2 fixture, up to another CPU's rounding."""
    torch.testing.assert_close(load_run_weights(), load_file("expected.safetensors"), rtol=tolerance, atol=tolerance)
    for row, expected_row in zip(read_metrics(), expected["metrics"], strict=True):
        assert row.pop("split") == expected_row.pop("split")
        assert row == pytest.approx(expected_row, rel=10 * tolerance, abs=1e-6)
