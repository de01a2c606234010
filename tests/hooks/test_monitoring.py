from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import list_checkpoint_names, read_metrics, run_training

SCRIPTED_METRIC = [
    "train.num_passes=6",
    "hooks.script={type: user_code.ScriptedMetricHook, scores: [0.5, 0.9, 0.8, 0.7, 0.6, 0.95]}",
    "hooks.checkpoint={monitor: val/score, mode: max}",
]


def test_early_stopping_state_is_restored_on_resume_and_stop_is_final(cli, mlp_config):
    overrides = [*SCRIPTED_METRIC, "hooks.early_stopping={monitor: val/score, mode: max, patience: 2}"]
    cli("train", *overrides, "train.max_steps=9")
    cli("train", *overrides)
    assert Path("run/best").resolve().name == "pass-00001"
    assert Path("run/last").resolve().name == "pass-00003"
    assert "stopped early" in cli("train", *overrides, "--num-passes=9").err
    assert list_checkpoint_names()[-1] == "pass-00003"


@pytest.mark.parametrize(
    ("scores", "expected_epoch_count"),
    [
        ([1.0, 0.5, 0.5, 0.5, 0.5, 0.5], 4),
        ([1.0, 0.5, 0.5, 0.96, 0.94, 0.5], 5),
        ([-1.0, -1.04, -1.04, -1.04, -1.04, -1.04], 6),
    ],
)
def test_degraded_metric_stops_run_before_patience(mlp_config, scores, expected_epoch_count):
    runner = run_training(
        *SCRIPTED_METRIC,
        f"hooks.script.scores={scores}",
        "hooks.early_stopping={monitor: val/score, mode: max, patience: 9, max_degradation: 0.05}",
    )
    assert runner.epoch == expected_epoch_count


def test_test_metrics_come_from_best_checkpoint(cli, mlp_config):
    cli("train", *SCRIPTED_METRIC, "--num-passes=4")
    best_loss, last_loss = (
        cli("eval", "-c", mlp_config, "--init-model-path", f"run/{name}", "--json").json["loss"]
        for name in ("pass-00001", "last")
    )
    assert read_metrics(split="test")[0]["loss"] == best_loss
    assert best_loss != last_loss


def test_keep_last_retains_best_checkpoint(mlp_config):
    run_training(
        *SCRIPTED_METRIC, "hooks.checkpoint.keep_last=1", "hooks.checkpoint.every_steps=1", "train.num_passes=5"
    )
    assert list_checkpoint_names() == ["pass-00001", "pass-00004", "step-000000013", "step-000000014"]


def test_best_checkpoint_is_saved_between_scheduled_epochs(mlp_config):
    run_training(*SCRIPTED_METRIC, "hooks.checkpoint.every_passes=3", "train.num_passes=5")
    assert [name for name in list_checkpoint_names() if "pass" in name] == ["pass-00002", "pass-00004"]
    assert Path("run/best").resolve().name == "step-000000006"


def test_best_is_last_without_validation_data(mlp_config):
    run_training("data.val_fraction=null")
    assert Path("run/best").resolve() == Path("run/last").resolve() == Path("run/pass-00002").resolve()


def test_insufficient_disk_space_stops_the_run_before_training(cli, mlp_config, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "will not fit" in cli("train", code=2).err
    assert not list(Path("run").glob("pass-*"))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=2000))  # Two checkpoints of 900 bytes.
    assert "Set hooks.checkpoint.keep_last=1" in cli("train", code=2).err
    cli("train", "hooks.checkpoint.keep_last=1")


def test_plateau_reduces_learning_rate_down_to_min_scale(mlp_config):
    run_training(
        *SCRIPTED_METRIC,
        "hooks.reduce_on_plateau={monitor: val/score, mode: max, patience: 1, factor: 0.5, min_scale: 0.2}",
    )
    assert [row["lr"] for row in read_metrics(split="train")] == pytest.approx([0.01, 0.01, 0.01, 0.005, 0.0025, 0.002])


def test_best_is_reset_when_loss_definition_changes(cli, mlp_config):
    cli("train", "--num-passes=6")
    loss_override = "task.loss={type: cross_entropy, label_smoothing: 0.9}"
    assert "resetting the best metric" in cli("train", "--num-passes=7", loss_override, "--allow-changes").err
    assert Path("run/best").resolve().name == "pass-00006"
