"""Evaluation on a device queues its batches, and must produce the results and errors of the CPU."""

import numpy as np
import pytest
from helpers import build_test_runner, write_blobs
from simulated_cuda import simulate_cuda

from trainer_cli import Hook, InputError
from trainer_cli.engine import metric_accumulator

TASKS = ["classification", "research_code.ClassificationTask"]
SMALL_BATCHES = "data.batch_size=4"


class OverwriteOutputs(Hook):
    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        outputs["output"].zero_()
        data_batch["target"].zero_()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("max_pending_batches", "expected_sizes"), [(256, [6]), (4, [4, 2])])
def test_pending_batches_are_fetched_from_the_device_together(
    mlp_config, monkeypatch, task, max_pending_batches, expected_sizes
):
    expected = build_test_runner(SMALL_BATCHES, f"task={task}").evaluate("test").metrics
    fetch_columns = metric_accumulator.fetch_columns
    fetch_sizes = []

    def record_fetch_size(rows):
        fetch_sizes.append(len(rows))
        return fetch_columns(rows)

    with simulate_cuda():
        runner = build_test_runner(SMALL_BATCHES, f"task={task}", "train.device=cuda", hooks={"x": OverwriteOutputs()})
        monkeypatch.setattr(metric_accumulator, "fetch_columns", record_fetch_size)
        monkeypatch.setattr(metric_accumulator, "_MAX_PENDING_BATCHES", max_pending_batches)
        actual = runner.evaluate("test").metrics
    assert fetch_sizes == expected_sizes
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("task", TASKS)
def test_deferred_check_reports_the_first_non_finite_sample(mlp_config, task):
    inputs, targets = write_blobs("test.npz", 21, seed=1)
    inputs[[13, 18], 2] = np.nan
    np.savez("test.npz", input=inputs, target=targets)
    with simulate_cuda():
        runner = build_test_runner(SMALL_BATCHES, f"task={task}", "train.device=cuda")
        with pytest.raises(InputError, match="outputs are not finite for sample 13, whose `input`"):
            runner.evaluate("test")
