"""The runs in tests/format_1, which release 0.2.0 stored, load, predict and resume as in that release."""

from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY_ROOT, read_metrics, read_rows
from stored_runs import assert_resumed_like_format_1, assert_same_predictions, copy_stored_project

from trainer_cli import Model

FIXTURES = REPOSITORY_ROOT / "tests/format_1"
CASES = ["regression", "images", "text", "frozen", "own_code", "launcher", "pretrained"]


@pytest.fixture
def copy_fixture(monkeypatch):
    def copy_case(case):
        expected = copy_stored_project(FIXTURES / case)
        monkeypatch.setenv("PATH", str(FIXTURES / "bin"), prepend=":")  # It has the script that started these runs.
        monkeypatch.syspath_prepend(Path.cwd())
        if case == "pretrained":  # The model must load without its source directory.
            assert not Path("tiny").exists()
        return expected

    return copy_case


@pytest.mark.parametrize("case", [*CASES, "fsdp", "fixed_since"])
def test_stored_model_reproduces_validation_metrics_and_predictions(cli, copy_fixture, case):
    expected = copy_fixture(case)
    flags = ["--config=trainer.yaml", f"--init-model-path={expected['run']}"]
    result = cli("eval", *flags, "--split=val", "--json")
    assert {name: result.json[name] for name in expected["val"]} == pytest.approx(expected["val"], rel=1e-4)
    assert "changed" not in result.err
    if "predict" in expected:
        assert_same_predictions(cli("predict", *flags, *expected["predict"]).out, expected["predictions"])


@pytest.mark.parametrize("case", CASES)
def test_stored_run_resumes(cli, copy_fixture, case):
    expected = copy_fixture(case)
    assert f"at step {expected['stopped_at']}" in cli("train", f"train.max_steps={expected['stopped_at'] + 1}").err
    cli("train")
    assert_resumed_like_format_1(expected)


def test_code_change_is_detected_with_migrated_digests(cli, copy_fixture):
    copy_fixture("launcher")
    Path("launched_code.py").write_text(Path("launched_code.py").read_text() + "\nSIZE = 1\n")
    assert "the code has changed" in cli("train", code=2).err


def test_training_behavior_changes_require_allow_changes(cli, copy_fixture):
    copy_fixture("fixed_since")
    error = cli("train", code=2).err
    for message in ("now use training mode", "now keep their mode", "task.temperature", "task.calls"):
        assert message in error
    cli("train", "--allow-changes", "train.max_steps=5")
    cli("train")


@pytest.mark.parametrize(
    ("case", "message"), [("own_loss", "in their original units"), ("deep_images", "full bit depth")]
)
def test_loss_and_image_behavior_changes_require_allow_changes(cli, copy_fixture, case, message):
    copy_fixture(case)
    cli("eval", "--config=trainer.yaml", "--init-model-path=run")
    assert message in cli("train", code=2).err
    cli("train", "--allow-changes")


def test_stored_sweep_resumes_inside_its_trial(cli, copy_fixture):
    copy_fixture("sweep")
    cli("sweep", "hooks.pause=pause.InSecondTrial")
    results = [(row["trial"], float(row["val/loss"])) for row in read_rows("run/results.csv")]
    expected_rows = read_rows("expected.csv")
    assert results == [(row["trial"], pytest.approx(float(row["val/loss"]), rel=1e-4)) for row in expected_rows]


def test_encrypted_bundle_loads_and_exports_again(copy_fixture):
    copy_fixture("regression")
    key = Path("model.key").read_bytes()
    Model.load("sealed.bundle", key).export("new.bundle", key=key)
    rows = read_rows("customers.csv")
    assert Model.load("new.bundle", key).predict_raw(rows) == Model.load("sealed.bundle", key).predict_raw(rows)
    torch.testing.assert_close(Model.load("new.bundle", key).weights(), Model.load("run").weights())


def test_table_run_without_stored_units_predicts_and_resumes(cli, copy_fixture):
    expected = copy_fixture("table")
    for path in ("run", "model.bundle"):
        predictions = Model.load(path).predict_raw(expected["items"], details=True)
        assert predictions == [pytest.approx(prediction, abs=1e-5) for prediction in expected["predictions"]]
    assert "at step 5" in cli("train", "--save-dir=run", "data.train.path=customers.csv", "train.max_steps=null").err
    assert read_metrics(split="val")[-1]["loss"] == pytest.approx(expected["final_loss"], rel=1e-4)
