"""A resume detects changes to the config, the data and user code."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_run, read_directory, read_metrics, run_cli_subprocess, write_blobs

MODEL_WITH_LAZY_IMPORT = """import torch
class Net(torch.nn.Linear):
    def __init__(self, files=None):
        import sizes
        super().__init__(5, sizes.CLASSES)
"""


def test_changed_config_requires_allow_changes_and_is_then_applied(cli, mlp_config):
    cli("train", "train.max_steps=4")
    original_files = read_directory("run")
    assert "optimizer.lr: 0.01 -> 0.5" in cli("train", "optimizer.lr=0.5", code=2).err
    assert read_directory("run") == original_files
    assert "optimizer.lr: 0.01 -> 0.5" in cli("train", "optimizer.lr=0.5", "--allow-changes").err
    assert [row["lr"] for row in read_metrics(split="train")] == [0.01, 0.5, 0.5]


def test_changed_data_and_imported_code_are_detected(cli, mlp_config):
    Path("entry_module.py").write_text("import dependency\n")
    Path("dependency.py").write_text("size = 1\n")
    cli("train", "imports=[entry_module.py]", "train.max_steps=1")
    Path("dependency.py").write_text("size = 2\n")
    write_blobs("train.npz", 50, seed=7)
    error = cli("train", "imports=[entry_module.py]", code=2).err
    assert "data.train: the contents have changed" in error
    assert "dependency.py: the code has changed" in error


def test_changed_contents_of_custom_dataset_are_detected(cli, mlp_config):
    source = "data.train={type: user_code.StoredData, path: train.npz}"
    cli("train", source, "train.max_steps=1")
    write_blobs("train.npz", 50, seed=7)
    assert "contents have changed" in cli("train", source, code=2).err


def test_resume_is_exact_after_moving_files_and_changing_result_neutral_keys(cli, mlp_config):
    cli("train", "--save-dir=uninterrupted")
    cli("train", "train.max_steps=4")
    shutil.move("run", "moved")
    shutil.move("train.npz", "moved.npz")
    overrides = ["data.workers=1", "hooks.progress=null", "hooks.checkpoint.keep_last=1", "data.ops=[print_keys]"]
    cli("train", "--save-dir=moved", "train.max_steps=null", "data.train.path=moved.npz", *overrides)
    assert_same_run("moved", "uninterrupted")


def test_other_file_registering_the_same_name_is_detected(cli, mlp_config):
    for module_name, has_bias in (("first", True), ("second", False)):
        Path(f"{module_name}.py").write_text(
            "import torch, trainer_cli\n"
            f"trainer_cli.register('model', 'net')(lambda: torch.nn.Linear(5, 3, {has_bias}))"
        )
    cli("train", "imports=[first.py]", "model=net", "train.max_steps=1")
    assert "model: the code has changed" in cli("train", "imports=[second.py]", "model=net", code=2).err


def test_changes_to_finished_run_are_rejected(cli, mlp_config):
    cli("train", "--num-passes=1")
    original_files = read_directory("run")
    assert "no steps left" in cli("train", "--num-passes=1", "optimizer.lr=0.5", "--allow-changes", code=2).err
    assert read_directory("run") == original_files


def test_changed_file_in_dataset_options_is_detected(cli, mlp_config):
    Path("data").mkdir()
    Path("scratch").mkdir()
    Path("labels.txt").write_text("012")
    source = "data.train={type: user_code.NamedFiles, root: data, labels_file: labels.txt, cache_dir: scratch}"
    command = ["train", "--config=trainer.yaml", source, "--save-dir=data/run"]
    cli(*command, "train.max_steps=1")
    assert "Resuming" in cli(*command, "train.max_steps=2").err
    Path("labels.txt").write_text("210")
    assert "data.train.labels_file: the contents have changed" in cli(*command, code=2).err


def test_code_digest_covers_lazy_imports_and_option_files_but_not_comments(cli, mlp_config):
    Path("project.py").write_text(MODEL_WITH_LAZY_IMPORT)
    Path("sizes.py").write_text("CLASSES = 3\n")
    Path("words.txt").write_text("a b")
    command = ["train", "imports=[project.py]", "model={type: project.Net, files: {vocabulary: words.txt}}"]
    cli(*command, "train.max_steps=1")
    Path("sizes.py").write_text('"""Sizes."""\n\nCLASSES = 3  # There are three.\n')
    assert "Resuming" in cli(*command, "train.max_steps=2").err
    Path("sizes.py").write_text("CLASSES = 3 + 0\n")
    Path("words.txt").write_text("b a")
    error = cli(*command, code=2).err
    assert "the code has changed in sizes.py" in error
    assert "the contents of words.txt have changed" in error


@pytest.mark.slow
def test_run_started_by_console_script_resumes_under_another_entry_point(mlp_config):
    Path("scripted_model.py").write_text(
        MODEL_WITH_LAZY_IMPORT.replace("import sizes", "pass").replace("sizes.CLASSES", "3")
    )
    script = Path(sys.executable).with_name("trainer")
    subprocess.run([script, "train", "model=scripted_model.Net", "train.max_steps=2"], check=True, capture_output=True)
    assert "Resuming" in run_cli_subprocess("train", "model=scripted_model.Net").stderr
