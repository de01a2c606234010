"""`trainer train` with --restart, --smoke and --overfit."""

from pathlib import Path

import torch
from helpers import assert_same_run, load_run_weights, read_directory

STATEFUL_DATASET = """
import torch
class Data(torch.utils.data.Dataset):
    read_count = 0
    def __len__(self): return 99
    def __getitem__(self, index):
        self.read_count += 1
        return torch.full((5,), self.read_count / 99), index % 3
"""


def test_restart_archives_run_and_trains_from_scratch(cli, trained_run_args):
    original_weights = load_run_weights()
    Path("run/notes.txt").write_text("notes")
    cli("train", "--restart", "optimizer.lr=0.1")
    cli("train", "--save-dir=fresh", "optimizer.lr=0.1")
    assert_same_run("run", "fresh")
    torch.testing.assert_close(load_run_weights("run/set-aside-1"), original_weights)
    cli("eval", "--init-model-path=run/set-aside-1")
    assert Path("run/notes.txt").exists()


def test_restart_with_invalid_config_moves_nothing(cli, trained_run_args):
    files_before = read_directory("run")
    cli("train", "--restart", "model=cnn", code=2)
    assert read_directory("run") == files_before


def test_smoke_resumes_exactly_and_writes_no_run(cli, stochastic_cnn_config):
    assert "resume at step 3, bit for bit" in cli("train", "--smoke").out
    assert not Path("run").exists()


def test_smoke_detects_unsaved_dataset_state(cli, mlp_config):
    Path("counting.py").write_text(STATEFUL_DATASET)
    settings = ["imports=[counting.py]", "data.train=counting.Data", "train.allow=[unsaved_data_state]"]
    result = cli("train", "--smoke", *settings, code=1)
    assert "resumed run differs" in result.err


def test_smoke_disables_time_limit_hook(cli, mlp_config):
    assert "passed: 5 steps" in cli("train", "--smoke", "hooks.time_limit={hours: 0.000000001}").out


def test_overfit_reaches_full_accuracy_on_first_batch(cli, stochastic_cnn_config):
    output = cli("train", "--overfit=1").out
    assert "On 12 samples" in output
    assert "accuracy 1.0000" in output
    assert not Path("run").exists()
