"""An unknown key anywhere in a stored run is an error that names it, in the current format and in a migrated one."""

import json
import random
import string
from pathlib import Path

import pytest
from helpers import REPOSITORY_ROOT, read_directory
from stored_runs import copy_stored_project

from trainer_cli.utils.digests import digest_bytes

FIXTURES = REPOSITORY_ROOT / "tests/format_2"
STATE_DICTS = "state/saved/state_dicts"
# Each is a fixture, a file of its last checkpoint, and the path of a mapping in that file.
LOCATIONS = [
    ("mlp", "manifest.json", ""),
    ("mlp", "../run.json", ""),
    ("mlp", "../run.json", "ending"),
    ("mlp", "state.json", ""),
    ("mlp", "state.json", "state"),
    ("mlp", "state.json", "state/plan"),
    ("mlp", "state.json", "state/position"),
    ("mlp", "state.json", "state/saved"),
    ("mlp", "state.json", "state/saved/objects/optimizers.main.state"),
    ("mlp", "state.json", f"{STATE_DICTS}/rates.main"),
    ("mlp", "state.json", f"{STATE_DICTS}/step"),
    ("mlp", "state.json", f"{STATE_DICTS}/journal"),
    ("mlp", "state.json", f"{STATE_DICTS}/journal/sums"),
    ("mlp", "state.json", f"{STATE_DICTS}/loader"),
    ("mlp", "state.json", f"{STATE_DICTS}/hooks.checkpoint"),
    ("stateful_hooks", "state.json", f"{STATE_DICTS}/hooks.ema"),
    ("iterable", "state.json", f"{STATE_DICTS}/loader"),
    ("iterable", "state.json", f"{STATE_DICTS}/loader/cursor"),
    ("fp16", "state.json", f"{STATE_DICTS}/step/loss_scales/main"),
    ("cnn", "preprocessing.json", "ops/normalize"),
    ("edited_mlp", "attributes.json", ""),
    ("edited_mlp", "preprocessing.json", ""),
    ("edited_mlp", "preprocessing.json", "spec"),
    ("edited_mlp", "preprocessing.json", "spec/tensors/0"),
    ("edited_mlp", "preprocessing.json", "spec/inputs/city"),
    ("edited_mlp", "preprocessing.json", "spec/inputs/age/features/0"),
    ("edited_mlp", "preprocessing.json", "spec/targets/label"),
]


def edit_stored_file(filename, edit_contents):
    """Apply `edit_contents` to a JSON file of the last checkpoint, and update the checksums."""
    checkpoint = Path("run/last").resolve()
    contents = json.loads((checkpoint / filename).read_text())
    edit_contents(contents)
    (checkpoint / filename).write_text(json.dumps(contents))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["checksum"]
    manifest["files"] = {name: digest_bytes((checkpoint / name).read_bytes()) for name in manifest["files"]}
    manifest["checksum"] = digest_bytes(json.dumps(manifest, ensure_ascii=False, separators=(",", ":")).encode())
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def get_node(contents, key_path):
    for key in filter(None, key_path.split("/")):
        contents = contents[int(key) if isinstance(contents, list) else key]
    return contents


def assert_resume_rejected(cli, key):
    original_files = read_directory("run")
    error = cli("train", code=2).err
    assert "unknown stored key" in error
    assert key in error
    assert {path: content for path, content in read_directory("run").items() if path.name != ".lock"} == {
        path: content for path, content in original_files.items() if path.name != ".lock"
    }


@pytest.fixture(params=[2, 3], ids="format_{}".format)
def copy_run(request, cli, shared_directory):
    """Return a function that copies a fixture, in format 2 as stored or in format 3 after one more step."""

    def convert_run(case):
        stop_step = copy_stored_project(FIXTURES / case)["stop_step"]
        cli("train", f"train.max_steps={stop_step + 1}")

    def copy_case(case):
        if request.param == 2:
            copy_stored_project(FIXTURES / case)
        else:
            shared_directory(f"format_3_{case}", lambda: convert_run(case))

    return copy_case


@pytest.mark.parametrize(("case", "filename", "key_path"), LOCATIONS)
def test_random_key_in_stored_mapping_is_rejected(cli, copy_run, case, filename, key_path):
    generator = random.Random(f"{filename} {key_path}")
    key = "".join(generator.choices(string.ascii_lowercase, k=9))
    value = generator.choice([None, 0, 1.5, "text", [], {}])
    copy_run(case)
    edit_stored_file(filename, lambda contents: get_node(contents, key_path).update({key: value}))
    assert_resume_rejected(cli, key)


@pytest.mark.parametrize(
    ("name", "saved_object"),
    [
        ("task", {"slots": {"renamed": 2}, "was": {"renamed": 1}, "removed": []}),
        ("model.renamed.0", {"slots": {"p": 0.5}, "was": {"p": 0.1}, "removed": []}),
        ("model.added", {"recipe": {"class": "trainer_cli.models.mlp:renamed"}, "slots": {}}),
    ],
    ids=["attribute", "submodule", "class"],
)
def test_state_missing_from_built_in_class_is_rejected(cli, copy_run, name, saved_object):
    copy_run("edited_mlp")
    edit_stored_file("attributes.json", lambda contents: contents["objects"].update({name: saved_object}))
    assert_resume_rejected(cli, "renamed")
    assert "renamed" in cli("eval", "--config=trainer.yaml", "--init-model-path=run/last", code=2).err


def test_renamed_attribute_in_copy_of_built_in_model_is_rejected(cli, copy_run):
    def rename_attribute(contents):
        slots = contents["state"]["saved"]["objects"]["hooks.edit.snapshot"]["slots"]
        slots["renamed"] = slots.pop("head")

    copy_run("edited_mlp")
    edit_stored_file("state.json", rename_attribute)
    assert_resume_rejected(cli, "renamed")


def test_unknown_optimizer_state_key_is_rejected(cli, mlp_config):
    cli("train", "train.max_steps=1")
    edit_stored_file(
        "state.json", lambda contents: get_node(contents, f"{STATE_DICTS}/optimizers.main").update(renamed=1)
    )
    assert_resume_rejected(cli, "renamed")


def test_unknown_key_in_shard_layout_is_rejected(cli):
    copy_stored_project(FIXTURES / "fsdp")
    edit_stored_file("state.json", lambda contents: next(iter(contents["sharded"].values())).update(renamed=1))
    assert "unknown stored key 'renamed'" in cli("train", "--allow-changes", code=2).err


def test_unknown_postprocessing_key_is_rejected(cli):
    copy_stored_project(FIXTURES / "fsdp")
    edit_stored_file("decisions.json", lambda contents: contents.update(renamed=1))
    assert "unknown stored key 'renamed'" in cli("eval", "--init-model-path=run/last", "--trust-code", code=2).err
