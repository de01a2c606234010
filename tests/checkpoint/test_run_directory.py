"""The local run directory: locking, corruption, failed writes and symlinks."""

import errno
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import (
    TRAINER_COMMAND,
    assert_same_run,
    build_test_runner,
    list_checkpoint_names,
    read_directory,
    run_training,
)

from trainer_cli.checkpoint.reader import FORMAT_VERSION
from trainer_cli.checkpoint.run_directory import RunDirectory


def test_copy_with_dereferenced_symlinks_resumes(cli, mlp_config):
    cli("train", "train.max_steps=4")
    shutil.copytree("run", "copy")
    cli("train")
    cli("train", "-c", mlp_config, "--save-dir=copy")
    assert_same_run("run", "copy")


@pytest.mark.parametrize("filename", ["model.safetensors", "state.safetensors", "state.json", "manifest.json"])
def test_corrupt_latest_checkpoint_is_skipped(cli, stochastic_cnn_config, shared_directory, filename):
    def train_runs():
        shutil.copytree(project_directory, ".", dirs_exist_ok=True)
        cli("train", "--save-dir=uninterrupted")
        cli("train", "train.max_steps=8")

    project_directory = Path.cwd()
    shared_directory("interrupted_cnn_run", train_runs)
    path = Path("run/pass-00001", filename)
    path.write_bytes(path.read_bytes()[:-9])
    Path("run/.partial-step-000000009").mkdir()
    error = cli("train").err
    assert "corrupt or incomplete checkpoints: pass-00001" in error
    assert "pass-00000, at step 4" in error
    assert_same_run("run", "uninterrupted")
    assert not list(Path("run").glob(".partial*"))


def test_failed_write_fails_run_and_preserves_checkpoints(cli, mlp_config, monkeypatch):
    cli("train", "train.max_steps=3")

    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("trainer_cli.checkpoint.writer.save_file", raise_disk_full)
        assert "No space left on device" in cli("train", code=1).err
    assert list_checkpoint_names() == ["pass-00000"]
    assert "pass-00000, at step 3" in cli("train").err


def test_second_command_on_locked_directory_is_rejected(cli, mlp_config):
    cli("train", "train.max_steps=1")
    with RunDirectory(Path("run")).acquire_lock():
        assert "Another command" in cli("train", code=2).err


def test_unrelated_directory_is_not_overwritten(cli, mlp_config):
    Path("config.yaml").write_text("mine")
    assert "would overwrite" in cli("train", "-c", mlp_config, "--save-dir=.", code=2).err


def test_run_record_describes_each_start(mlp_config):
    run_training()
    (start,) = json.loads(Path("run/run.json").read_text())["starts"]
    assert start["versions"]["torch"] == torch.__version__
    assert start["threads"] == 1
    assert {"command", "git_commit", "device"} <= start.keys()


def test_newer_format_version_is_rejected(cli, mlp_config):
    cli("train")
    manifest = Path("run/last/manifest.json")
    manifest.write_text(manifest.read_text().replace(f'"format_version": {FORMAT_VERSION}', '"format_version": 99'))
    assert "format version 99" in cli("train", code=2).err
    assert "format version 99" in cli("eval", code=2).err


def test_runner_built_before_directory_changed_is_rejected(mlp_config):
    stale_runner = build_test_runner()
    run_training()
    with pytest.raises(ValueError, match="has changed"):
        stale_runner.train()


@pytest.mark.parametrize("setting", ["--save-dir=s4://bucket/run", "train.save_dir=nothing://bucket/run"])
def test_unknown_url_scheme_creates_no_local_directory(cli, mlp_config, setting):
    assert "unknown protocol" in cli("train", setting, code=2).err
    assert not list(Path().glob("*:"))


def test_run_works_without_symlink_support(cli, mlp_config, monkeypatch):
    def raise_not_permitted(*arguments):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "symlink_to", raise_not_permitted)
    cli("train", "train.max_steps=4")
    assert "run/pass-00002" in cli("train").out
    assert cli("eval", "--init-model-path=run/best", "--json").json["checkpoint"].endswith("pass-00002")


def test_run_records_the_commit_of_an_enclosing_repository(cli, mlp_config):
    git_command = ["git", "-C", "..", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    cli("train", "train.max_steps=1")
    subprocess.run([*git_command, "init", "--quiet"], check=True)
    cli("train", "train.max_steps=2")
    subprocess.run([*git_command, "commit", "--quiet", "--no-gpg-sign", "--allow-empty", "--message=Test"], check=True)
    cli("train", "train.max_steps=3")
    commit = subprocess.check_output([*git_command, "rev-parse", "HEAD"], text=True).strip()
    starts = json.loads(Path("run/run.json").read_text())["starts"]
    assert [start["git_commit"] for start in starts] == [None, None, commit]


@pytest.mark.slow
def test_run_finishes_after_its_output_pipe_closes(mlp_config):
    process = subprocess.run(
        f"set -o pipefail; {shlex.join(TRAINER_COMMAND)} train 2>&1 | head -1",
        shell=True,
        executable="bash",
        capture_output=True,
    )
    assert process.returncode == 0
    assert json.loads(Path("run/run.json").read_text())["ending"]["step"] == 9


@pytest.mark.parametrize(
    "command", ["predict --input=test.npz -o run/metrics.jsonl", "export --format=bundle -o run/last/model.safetensors"]
)
def test_output_inside_run_is_rejected(cli, trained_run_args, command):
    original_files = read_directory("run")
    assert "belongs to a run" in cli(*command.split(), *trained_run_args, code=2).err
    assert read_directory("run") == original_files
