"""Commands that train several runs in one process, with user code that has global state."""

from pathlib import Path

import pytest
from helpers import assert_same_run, read_metrics, read_rows, run_training

pytestmark = pytest.mark.usefixtures("mlp_config")
SETTINGS = ["imports=[decaying.py]", "hooks.decay=decaying.Decay", "train.num_passes=2", "data.test=null"]
SOURCE = """
from trainer_cli import Hook

SCALE = 1.0


class Decay(Hook):
    factors = [0.9]

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        global SCALE
        SCALE *= self.factors[-1]
        self.factors.append(self.factors[-1] ** 2)
        runner.lr_scale = SCALE


class ScaleHead(Hook):
    def __init__(self, factor: float):
        self.factor = factor

    def after_train(self, runner):
        runner.model.head.weight.data.mul_(self.factor)
"""


@pytest.fixture(autouse=True)
def user_module():
    Path("decaying.py").write_text(SOURCE)


def test_equal_trials_have_equal_results(cli):
    cli("sweep", *SETTINGS, "sweep={method: grid, space: {optimizer.clip_norm: [1e8, 1e9]}}")
    cli("train", *SETTINGS, "--save-dir=single")
    expected_loss = min(row["loss"] for row in read_metrics("single", "val"))
    assert [float(row["val/loss"]) for row in read_rows("run/results.csv")] == pytest.approx([expected_loss] * 2)


def test_sweep_ranks_the_weights_that_after_train_writes(cli):
    settings = [*SETTINGS, "hooks.decay={type: decaying.ScaleHead, factor: -1}"]
    cli("sweep", *settings, "sweep={method: grid, space: {hooks.decay.factor: [-1, 1]}}")
    best_row, worst_row = read_rows("run/results.csv")
    assert best_row["hooks.decay.factor"] == "1"
    assert float(worst_row["val/loss"]) == run_training(*settings, save_dir="single").metrics["val/loss"]


def test_smoke_test_passes(cli):
    assert "bit for bit" in cli("train", *SETTINGS, "--smoke").out


def test_refit_does_not_depend_on_the_first_phase_having_run_in_its_process(cli):
    commands = [["train.refit=true", "--save-dir=uninterrupted"], [], ["train.refit=true"]]
    for index, arguments in enumerate(commands):
        Path("decaying.py").write_text(SOURCE + "\n" * index)  # A changed file is imported again, as in a new process.
        cli("train", *SETTINGS, *arguments)
    assert_same_run("run/refit", "uninterrupted/refit")
