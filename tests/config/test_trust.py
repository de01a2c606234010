"""Restrictions on the configs stored in untrusted checkpoints."""

import json
from pathlib import Path

import pytest
import yaml

from trainer_cli.checkpoint.reader import Manifest
from trainer_cli.utils.digests import digest_file

CHECKPOINT_DIRECTORY = Path("run/pass-00002")
RUN_ARGUMENTS = ["--init-model-path", "run"]


@pytest.fixture
def trained_run(cli, mlp_config, shared_directory):
    def train_run():
        for name in ("trainer.yaml", "train.npz", "test.npz"):
            Path(name).write_bytes((working_directory / name).read_bytes())
        cli("train")

    working_directory = Path.cwd()
    shared_directory("untrusted_run", train_run)


def replace_checkpoint_file(name, text):
    """Write a file in the checkpoint, and update the manifest's checksums to match."""
    (CHECKPOINT_DIRECTORY / name).write_text(text)
    manifest_path = CHECKPOINT_DIRECTORY / "manifest.json"
    fields = json.loads(manifest_path.read_text())
    del fields["checksum"]
    manifest = Manifest.model_validate(fields)
    manifest.files[name] = digest_file(CHECKPOINT_DIRECTORY / name)
    manifest_path.write_bytes(manifest.serialize_with_checksum())


def replace_stored_sections(sections):
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    replace_checkpoint_file("config.yaml", yaml.safe_dump(config | sections))


@pytest.mark.parametrize(
    "sections",
    [
        {"imports": ["../../untrusted.py"]},
        {"base": ["../../trainer.yaml"]},
        {"model": {"type": "untrusted.Net"}},
        {"model": "torch.nn.modules.module.torch.os.getcwd"},
        {"model": {"type": "huggingface", "name": "x", "trust_remote_code": "yes"}},
        {"train": {"seed": "${oc.env:HOME}"}},
        {"task": {"loss": "untrusted.loss"}},
        {"task": {"metrics": ["untrusted.Metric"]}},
        {"task": {"metrics": ["BERTScore"]}},
        {"hooks": {"untrusted.Hook": {}}},
        {"data": {"ops": ["untrusted.op"]}},
    ],
    ids=str,
)
def test_untrusted_checkpoint_runs_no_code(cli, trained_run, sections):
    Path("untrusted.py").write_text("open('was_imported', 'w')")
    replace_stored_sections(sections)
    for command in ("eval", "train", "check"):
        assert "--trust-code" in cli(command, *RUN_ARGUMENTS, code=2).err
    assert not Path("was_imported").exists()


def test_command_that_started_a_run_with_custom_code_resumes_it(cli, mlp_config):
    arguments = ["train", "--save-dir=custom", "model=user_code.Net", "--num-passes=1"]
    cli(*arguments)
    assert "already" in cli(*arguments).err


def test_run_whose_code_differs_from_the_default_config_stays_untrusted(cli, trained_run):
    Path("untrusted.py").write_text("open('was_imported', 'w')")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    Path("run/config.yaml").write_text(yaml.safe_dump(config | {"imports": ["../untrusted.py"]}))
    assert "--trust-code" in cli("train", "--save-dir=run", code=2).err
    assert not Path("was_imported").exists()


def test_stored_save_dir_is_ignored(cli, trained_run):
    replace_stored_sections({"train": {"save_dir": "stored_directory", "num_passes": 1}})
    cli("train", *RUN_ARGUMENTS)
    assert not Path("stored_directory").exists()


@pytest.mark.parametrize(
    ("hooks", "expected_message"),
    [
        ({"mlflow": {"tracking_uri": "sqlite:///stored.db"}}, "hooks.mlflow.tracking_uri"),
        ({"wandb": {"mode": "offline"}}, "hooks.wandb: a hook that sends"),
    ],
)
def test_stored_hook_that_uploads_data_needs_trust(cli, trained_run, hooks, expected_message):
    replace_stored_sections({"hooks": hooks})
    assert expected_message in cli("train", *RUN_ARGUMENTS, code=2).err


def test_checkpoint_with_unexpected_file_is_corrupt(cli, trained_run):
    replace_checkpoint_file("path.txt", "../../trainer.yaml")
    assert "corrupt" in cli("eval", *RUN_ARGUMENTS, code=2).err


def test_user_code_needs_config_or_trust_flag(cli, mlp_config):
    cli("train", "model=user_code.Net")
    assert "model.type: user_code.Net" in cli("eval", *RUN_ARGUMENTS, code=2).err
    assert cli("eval", *RUN_ARGUMENTS, "--trust-code").out == cli("eval", "model=user_code.Net").out
