"""Comparing the results of two runs, and isolating a program's files."""

import logging
import math
import os
import tempfile
import warnings
from contextlib import chdir, contextmanager
from unittest import mock

import numpy as np

from trainer_cli.utils.log import set_terminal_log_level

TOLERANCE = 1e-4


@contextmanager
def isolate_program():
    """Run the block in a temporary working directory, with an empty cache and without warnings."""
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        mock.patch.dict(os.environ, TRAINER_CACHE_DIR=f"{directory}/cache"),
        set_terminal_log_level(logging.ERROR),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def compute_distance(actual, expected):
    """Return the largest relative difference between two dicts of tensors, or infinity on a NaN or key mismatch."""
    if actual.keys() != expected.keys():
        return math.inf
    errors = [(actual[key] - value).abs().max() / (1 + value.abs().max()) for key, value in expected.items()]
    return max(error.nan_to_num(math.inf).item() for error in errors)


def assert_matches_plain_loop(actual, run_plain_loop, program):
    """Assert that `actual` is within rounding error of `run_plain_loop(perturbation)` at a perturbation of zero."""
    expected = run_plain_loop(0.0)
    distance = compute_distance(actual, expected)
    if distance <= TOLERANCE:
        return
    # Rounding can flip a ReLU or a pooling's argmax. A small perturbation then causes a similar distance.
    perturbations = np.geomspace(1e-7, 3e-6, 100)
    perturbed_distances = (compute_distance(run_plain_loop(perturbation), expected) for perturbation in perturbations)
    is_rounding_error = any(distance < 3 * perturbed_distance for perturbed_distance in perturbed_distances)
    assert is_rounding_error, f"The distance from the plain loop is {distance:.2g}: {program}"
