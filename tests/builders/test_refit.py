"""`train.refit`: a second phase on all rows, which produces the run's final model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    assert_same_run,
    build_test_runner,
    concatenate_batches,
    load_run_weights,
    predict_columns,
    run_training,
    write_fraud_table,
    write_table,
    write_table_config,
)

from trainer_cli import Hook, Model
from trainer_cli.checkpoint.lookup import open_saved_model
from trainer_cli.data.batch import MEMBER_KEY
from trainer_cli.errors import InputError

REFIT = "train.refit=true"
SETTINGS = (REFIT, "train.num_passes=3", "model.dropout=0.2", "hooks.early_stopping={patience: 5}", "hooks.ema={}")


class PauseAtStep(Hook):
    observes_only = True

    def __init__(self, step, in_refit):
        self.position = (step, in_refit)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if (runner.iter + 1, runner.val_dataloader is None) == self.position:
            runner.request_stop(finished=False)


def write_fraud_config(**data):
    write_fraud_table(row_count=200)
    write_table_config(**data)


def write_trend_table():
    days = np.arange(200)
    noise = np.random.default_rng(0).normal(size=200)
    write_table(date=np.datetime64("2024-01-01") + days, x=noise.round(3), y=(days / 10 + noise).round(3))


@pytest.fixture
def refitted_run(shared_directory):
    def train_run():
        write_fraud_config()
        run_training(*SETTINGS)

    shared_directory("refit", train_run)


def test_refit_trains_on_every_row_for_the_best_number_of_epochs():
    write_fraud_config()
    runner = run_training(REFIT, "optimizer.lr=0.3", "optimizer.schedule=constant", "hooks.early_stopping={}")
    best_epoch_count = open_saved_model("run/best").manifest.passes
    assert best_epoch_count < open_saved_model("run/last").manifest.passes
    assert open_saved_model("run").manifest.passes == best_epoch_count
    assert sorted(concatenate_batches(runner.train_dataloader, "id").tolist()) == list(range(200))


def test_refit_equals_a_run_without_validation_split():
    write_fraud_config()
    run_training(REFIT, "train.num_passes=3")
    step = open_saved_model("run").manifest.step
    run_training("data.val_fraction=null", "train.num_passes=3", f"train.max_steps={step}", save_dir="plain")
    assert_same_run("run/refit", "plain")


def test_refit_leaves_the_validated_model_unchanged(refitted_run):
    run_training(*SETTINGS, "train.refit=false", save_dir="plain")
    assert_same_run("run", "plain")


def test_pauses_in_both_phases_resume_exactly(refitted_run):
    for position in [(4, False), (1, True), (6, True)]:
        runner = run_training(*SETTINGS, save_dir="resumed", hooks={"pause": PauseAtStep(*position)})
        assert runner.status == "paused"
    assert run_training(*SETTINGS, save_dir="resumed").status == "finished"
    assert_same_run("resumed", "run")
    assert_same_run("resumed/refit", "run/refit")


def test_unfinished_refit_falls_back_to_the_validated_model_with_a_warning(cli):
    write_fraud_config()
    run_training(*SETTINGS, hooks={"pause": PauseAtStep(5, True)})
    result = cli("eval", "--input=t.csv", "--json")
    assert "refit has not finished" in result.err
    assert Path(result.json["checkpoint"]).parent.name == "run"


def test_prediction_uses_the_refitted_model_with_the_validated_calibration(cli, refitted_run):
    assert predict_columns(cli, "t.csv") == predict_columns(cli, "t.csv", "--init-model-path=run/refit/last")
    assert predict_columns(cli, "t.csv") != predict_columns(cli, "t.csv", "--init-model-path=run/best")
    assert Path("run/refit/last/decisions.json").read_text() == Path("run/best/decisions.json").read_text()


@pytest.mark.parametrize("command", ["eval", "explain"])
def test_validation_rows_are_evaluated_with_the_validated_model(cli, refitted_run, command):
    assert cli(command, "--json").json == cli(command, "--json", "--init-model-path=run/best").json


def test_threshold_override_is_fitted_by_the_validated_model(cli, refitted_run):
    arguments = ["eval", "--input=t.csv", "--json", "task.threshold={recall: 0.8}"]
    assert cli(*arguments).json["threshold"] == cli(*arguments, "--init-model-path=run/best").json["threshold"]


def test_bundle_of_a_refitted_model_has_no_validation_split(cli, refitted_run):
    cli("export", "--output=model.bundle")
    assert "was refitted on all rows" in cli("eval", "--init-model-path=model.bundle", code=2).err


def test_finished_run_prints_the_same_metrics_and_trains_no_step(cli, refitted_run):
    record = Path("run/refit/run.json").read_text()
    result = cli("train", *SETTINGS)
    assert "already finished" in result.err
    assert f"{json.loads(Path('run/best/scores.json').read_text())['auc']:.4g}" in result.out
    assert Path("run/refit/run.json").read_text() == record


def test_extended_run_is_refitted_again():
    write_fraud_config()
    settings = (REFIT, "optimizer.schedule=constant")
    run_training(*settings, "train.num_passes=1")
    run_training(*settings, "train.num_passes=3")
    run_training(*settings, "train.num_passes=3", save_dir="uninterrupted")
    assert_same_run("run/refit", "uninterrupted/refit")


def test_refit_can_be_added_to_a_finished_run(refitted_run):
    run_training(*SETTINGS, "train.refit=false", save_dir="late")
    run_training(*SETTINGS, save_dir="late")
    assert_same_run("late/refit", "run/refit")


def test_restart_archives_the_refit(cli, refitted_run):
    cli("train", "--restart", "--num-passes=1")
    assert not Path("run/refit").exists()
    assert open_saved_model("run/set-aside-1").manifest.refit_source


def test_refit_directory_is_rejected_as_save_dir(cli, refitted_run):
    assert "contains a refit" in cli("train", "--save-dir=run/refit", code=2).err


def test_copied_run_loads_refitted_and_validated_models(cli, refitted_run):
    shutil.copytree("run", "copy", symlinks=True)
    shutil.rmtree("run")
    assert open_saved_model("copy").manifest.refit_source
    cli("eval", "--init-model-path=copy")


def test_every_fold_model_trains_on_every_row():
    write_fraud_config(val_fraction=None, folds=2)
    batches = list(run_training(REFIT, "train.num_passes=1").train_dataloader)
    ids = concatenate_batches(batches, "id")
    fold_indices = concatenate_batches(batches, MEMBER_KEY)
    assert [sorted(ids[fold_indices == fold_index].tolist()) for fold_index in (0, 1)] == [list(range(200))] * 2


def test_group_column_is_excluded_from_the_features():
    rows = np.arange(120)
    write_table(shop=rows % 12, x=np.sin(rows).round(3), y=rows % 2)
    write_table_config(split={"group": "shop"})
    assert run_training(REFIT, "train.num_passes=1").task.spec.get_used_columns() == ["x"]


def test_sweep_refits_only_its_best_trial(cli):
    write_fraud_config()
    sweep = "sweep={method: grid, space: {optimizer.lr: [0.00001, 0.02]}}"
    output = cli("sweep", REFIT, "--num-passes=1", sweep).out
    (refit_directory,) = Path("run").glob("trial-*/refit")
    assert output.endswith(f"model  {refit_directory.parent}\n")


@pytest.mark.slow
def test_refit_in_a_bucket_resumes_on_another_machine(cli, refitted_run, s3, switch_cache_directory):
    url = f"{s3.url}/run"
    run_training(*SETTINGS, save_dir=url, hooks={"pause": PauseAtStep(6, True)})
    switch_cache_directory()
    run_training(*SETTINGS, save_dir=url)
    switch_cache_directory()
    assert open_saved_model(url).read_file("model.safetensors") == Path("run/refit/last/model.safetensors").read_bytes()
    assert cli("eval", "--json", f"--init-model-path={url}").json["loss"] == cli("eval", "--json").json["loss"]


def test_model_train_matches_refitted_weights_of_train_command(refitted_run):
    model = Model.from_config("trainer.yaml", SETTINGS)
    metrics = model.train()
    torch.testing.assert_close(model.weights(), load_run_weights("run/refit"), rtol=0, atol=0)
    assert model.evaluate()["loss"] == pytest.approx(metrics["val/loss"])


def test_loaded_model_has_no_validation_metrics_after_additional_training(refitted_run):
    model = Model.load("run")
    model.train(1)
    with pytest.raises(InputError, match="was refitted on all rows"):
        model.evaluate()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["data.val_fraction=null"], "needs data.val_fraction or data.folds"),
        (["data.val_fraction=null", "data.val={type: table, path: t.csv, target: y}"], "not data.val"),
        (["hooks.checkpoint=null"], "needs hooks.checkpoint"),
        (["hooks.reduce_on_plateau={}"], "hooks.reduce_on_plateau changes training according to val/loss"),
        (["optimizer.schedule=torch.optim.lr_scheduler.ReduceLROnPlateau"], "optimizer.schedule changes training"),
        (["imports=[shared_layer.py]", "model={type: shared_layer.build}"], "returns the same parameter 'weight'"),
    ],
)
def test_unsupported_setting_is_rejected_before_training(overrides, reason):
    write_fraud_config()
    Path("shared_layer.py").write_text("import torch\nLAYER = torch.nn.Linear(3, 2)\ndef build():\n    return LAYER\n")
    with pytest.raises(InputError, match=reason):
        build_test_runner(REFIT, *overrides)


@pytest.mark.parametrize(("amplitude", "min_increase", "max_increase"), [(0, 0, 0.5), (10, 10, 50)])
def test_intervals_widen_only_for_level_shifts_outside_the_validation_split(amplitude, min_increase, max_increase):
    days = np.arange(200)
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    write_table(day=days, x=x.round(3), y=(x + noise + amplitude * (days // 30 % 2) * (days < 130)).round(3))
    write_table_config("regression", source={"columns": {"day": "ignore"}}, split={"time": "day"})
    run_training(REFIT, "train.num_passes=1")
    validated_prediction, refitted_prediction = (
        Model.load(path).predict_raw([{"x": 0}], interval=0.9)[0] for path in ("run/best", "run")
    )
    increase = (refitted_prediction["upper"] - refitted_prediction["lower"]) - (
        validated_prediction["upper"] - validated_prediction["lower"]
    )
    assert min_increase - 1e-6 <= increase <= max_increase


def test_later_values_of_the_time_column_log_no_drift_warning(cli):
    days = np.arange(200)
    write_table(day=days // 2, x=days % 7, y=days / 10)
    write_table_config("regression", split={"time": "day"})
    run_training("train.num_passes=1")
    write_table(day=100 + days // 2, x=100 + days % 7, y=days / 10)
    warnings = cli("predict", "--input=t.csv").err
    assert "'x' is distributed differently" in warnings
    assert "'day'" not in warnings


def test_init_writes_refit_only_for_a_time_split(cli):
    write_trend_table()
    cli("init", "t.csv", "--target=y", "--output=time.yaml")
    write_fraud_table(row_count=200)
    cli("init", "t.csv", "--target=y", "--output=random.yaml")
    assert yaml.safe_load(Path("time.yaml").read_text())["train"]["refit"]
    assert "refit" not in yaml.safe_load(Path("random.yaml").read_text())["train"]
