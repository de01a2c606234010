"""The runs in tests/format_2, which release 0.3.0 stored, load, predict and resume as in that release."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    load_test_config,
    read_directory,
    read_rows,
)
from PIL import Image
from stored_runs import assert_resumed_like_format_2, assert_same_predictions, copy_stored_project

from trainer_cli import Model
from trainer_cli.builders.resume.behavior_changes import list_domain_changes
from trainer_cli.checkpoint.lookup import open_saved_model
from trainer_cli.checkpoint.migrations.v2_fields import migrate_plan_v2
from trainer_cli.engine.plan import Plan

FIXTURES = REPOSITORY_ROOT / "tests/format_2"
ALL_CASES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
DISTRIBUTED_CASES = ["fsdp", "two_processes"]
MODEL_FLAGS = ["--config=trainer.yaml", "--init-model-path=run"]


def copy_fixture(case):
    return copy_stored_project(FIXTURES / case)


def test_all_fixtures_are_present():
    assert len(ALL_CASES) == 31


@pytest.mark.parametrize("case", ALL_CASES)
def test_stored_model_reproduces_validation_metrics_and_predictions(cli, case):
    expected = copy_fixture(case)
    result = cli("eval", *MODEL_FLAGS, "--split=val", "--json")
    expected_metrics = {name: value for name, value in expected["val"].items() if isinstance(value, int | float)}
    tolerance = 2e-3 if case == "fp16" else 1e-4
    assert {name: result.json[name] for name in expected_metrics} == pytest.approx(expected_metrics, rel=tolerance)
    assert "changed" not in result.err
    if "predict" not in expected:
        return
    predictions = cli("predict", *MODEL_FLAGS, *expected["predict"]).out
    if case == "masks":
        paths = sorted(Path("predicted_masks").iterdir())[:2]
        assert [np.array(Image.open(path)).tolist() for path in paths] == expected["predictions"]
    else:
        assert_same_predictions(predictions, expected["predictions"], tolerance)


@pytest.mark.parametrize("case", [case for case in ALL_CASES if case not in DISTRIBUTED_CASES])
def test_stored_run_resumes_to_the_weights_of_its_release(cli, case):
    expected = copy_fixture(case)
    flags = ["--allow-changes"] if case == "fine_tuned_table" else []  # Its absolute init_model_path has changed.
    assert f"step {expected['stop_step']}" in cli("train", *flags).err
    assert_resumed_like_format_2(expected, 2e-3 if case == "fp16" else 1e-4)


def test_resume_migrates_update_count_and_leaves_stored_files_unchanged(cli):
    copy_fixture("mlp")
    stored_files = read_directory("run/step-000000004")
    cli("train", "train.max_steps=5")
    assert read_directory("run/step-000000004") == stored_files
    assert json.loads(Path("run/last/manifest.json").read_text())["format_version"] == 3
    state_dicts = json.loads(Path("run/last/state.json").read_text())["state"]["saved"]["state_dicts"]
    assert state_dicts["optimizers.main"] == {"update_count": 5}


@pytest.mark.parametrize("is_enabled", [False, True])
def test_migrated_plan_keeps_stored_determinism_and_activation_checkpointing(is_enabled):
    config = {"train": {"deterministic": is_enabled, "activation_checkpointing": is_enabled}}
    plan = Plan(**migrate_plan_v2({"device": "cpu", "processes": 1, "precision": "fp32", "threads": 1}, config))
    assert plan.determinism == ("strict" if is_enabled else "off")
    assert plan.checkpoints_activations == is_enabled


def test_changed_row_assignment_of_tabular_nets_is_reported_only_for_several_processes():
    copy_fixture("edited_tabular")
    checkpoint = open_saved_model("run/last")
    assert list_domain_changes(checkpoint, load_test_config(), process_count=1) == []
    assert "model.nets=2" in list_domain_changes(checkpoint, load_test_config(), process_count=2)[0]


def test_default_run_directory_keeps_its_name():
    Path("trainer.yaml").write_text("data: {train: {type: arrays, path: /data/train.npz}}")
    assert load_test_config().train.save_dir.name == "trainer-050c144e"


def test_stored_sweep_resumes_inside_its_trial(cli):
    copy_fixture("sweep")
    cli("sweep")
    results = [(row["trial"], float(row["val/loss"])) for row in read_rows("run/results.csv")]
    expected_rows = read_rows("expected.csv")
    assert results == [(row["trial"], pytest.approx(float(row["val/loss"]), rel=1e-4)) for row in expected_rows]


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("table_classification", ["--init-model-path=model.bundle"]),
        ("table_classification", ["--init-model-path=sealed.bundle", "--key-file=model.key"]),
        ("chat_lora", ["--init-model-path=model.bundle"]),
    ],
)
def test_stored_bundle_reproduces_predictions(cli, case, flags):
    expected = copy_fixture(case)
    assert_same_predictions(cli("predict", *flags, *expected["predict"]).out, expected["predictions"])


def test_stored_bundle_exports_to_the_current_format():
    copy_fixture("table_classification")
    Model.load("model.bundle").export("new.bundle")
    rows = read_rows("t.csv")
    expected_predictions = Model.load("model.bundle").predict_raw(rows, details=True)
    assert Model.load("new.bundle").predict_raw(rows, details=True) == expected_predictions
