"""Where a run starts: extending a finished run, and branching with `--start-pass`."""

import json
from pathlib import Path

import torch
from helpers import assert_same_run, list_checkpoint_names, load_run_weights, read_directory, read_metrics


def read_learning_rates(run_directory="run"):
    return [(row["step"], row["lr"]) for row in read_metrics(run_directory, "train")]


def test_finished_run_is_reported_and_left_unchanged(cli, mlp_config):
    first_result = cli("train")
    original_files = read_directory("run")
    second_result = cli("train")
    assert "already finished" in second_result.err
    assert second_result.out == first_result.out
    assert read_directory("run") == original_files


def test_higher_num_passes_extends_finished_run_exactly(cli, mlp_config):
    cli("train", "--num-passes=1")
    cli("train", "--num-passes=2")
    cli("train", "--num-passes=2", "--save-dir=uninterrupted")
    assert_same_run("run", "uninterrupted")


def test_extending_run_reports_reshaped_schedule(cli, stochastic_cnn_config):
    cli("train", "--num-passes=1")
    assert "cosine schedule" in cli("train", "--num-passes=2").err


def test_run_killed_before_test_evaluation_is_evaluated_once_on_resume(cli, mlp_config):
    cli("train", "--num-passes=1")
    record = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(record | {"ending": None}))
    assert "test " in cli("train", "--num-passes=1").out
    assert len(read_metrics(split="test")) == 1


def test_start_pass_creates_branch_that_the_same_command_resumes(cli, mlp_config):
    cli("train")
    original_weights = load_run_weights()
    command = ["train", "--save_dir=run", "--start_pass=1", "optimizer.lr=0.1"]
    assert "optimizer.lr: 0.01 -> 0.1" in cli(*command, "train.max_steps=5").err
    assert "at step 5" in cli(*command).err
    assert "already finished" in cli(*command).err
    assert read_learning_rates() == [(3, 0.01), (6, 0.1), (9, 0.1)]
    torch.testing.assert_close(load_run_weights("run/set-aside-1", "pass-00002"), original_weights, rtol=0, atol=0)


def test_start_pass_without_its_checkpoint_is_rejected(cli, mlp_config):
    cli("train", "--num-passes=1")
    assert "pass-00006" in cli("train", "-c", mlp_config, "--start-pass=7", "--num-passes=9", code=2).err


def test_restart_from_checkpoint_of_the_same_run_is_rejected(cli, mlp_config):
    cli("train", "--num-passes=1")
    error = cli("train", "-c", mlp_config, "--restart", "--init-model-path=run/best", code=2).err
    assert "--restart cannot be combined with train.init_model_path=" in error


def test_start_pass_loads_full_state_only_from_the_preceding_epoch(cli, stochastic_cnn_config):
    cli("train")
    command = ["train", "-c", stochastic_cnn_config, "--init-model-path=run/pass-00000"]
    cli(*command, "--start-pass=1", "--save-dir=full_state")
    torch.testing.assert_close(load_run_weights("full_state"), load_run_weights(), rtol=0, atol=0)
    cli(*command, "--start-pass=2", "--save-dir=weights_only")
    assert list_checkpoint_names("weights_only") == ["pass-00002"]
    assert read_learning_rates("weights_only") == read_learning_rates()[-2:]


def test_branch_resumes_after_its_source_checkpoint_is_pruned(cli, mlp_config):
    cli("train")
    command = ["train", "--save-dir=run", "--start-pass=1", "--num-passes=5", "hooks.checkpoint.keep_last=1"]
    cli(*command, "train.max_steps=10")
    assert "pass-00000" not in list_checkpoint_names()
    assert "at step 10" in cli(*command, "train.max_steps=null").err
