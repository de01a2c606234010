"""Calibration, thresholds, sample weights and prediction intervals."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_processes import run_cli_forked
from helpers import (
    assert_resumes_exactly,
    concatenate_batches,
    generate_uniform_columns,
    get_validation_ids,
    predict_columns,
    run_training,
    write_fraud_table,
    write_table,
    write_table_config,
)
from scipy.optimize import minimize_scalar
from sklearn import linear_model, metrics, utils

from trainer_cli import Model
from trainer_cli.tasks.metrics.calibration import fit_temperature_scaling
from trainer_cli.tasks.metrics.classification import BinaryClasses, ClassificationEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions


def build_f1_evaluator():
    return ClassificationEvaluator(
        [0, 1],
        ["f1"],
        binary_classes=BinaryClasses(0, 1),
        training_counts=None,
        log_prior_shift=None,
        threshold="f1",
        calibrate=True,
    )


@pytest.mark.parametrize("logit_scale", [0.4, 1, 30])
def test_temperature_minimizes_log_loss(logit_scale):
    generator = torch.Generator().manual_seed(0)
    true_logits = 2 * torch.randn(4000, 5, generator=generator)
    targets = true_logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    logits = logit_scale * true_logits
    optimum = minimize_scalar(
        lambda scale: metrics.log_loss(targets, (scale * logits.double()).softmax(1)),
        bounds=(0.01, 5),
        method="bounded",
    )
    scale, _ = fit_temperature_scaling(logits, targets, torch.ones(4000).double(), None)
    assert scale == pytest.approx(optimum.x, rel=0.03)


def test_temperature_is_regularized_on_few_correct_rows():
    logits = torch.tensor([[2.0, 0], [0, 2]])
    scale, _ = fit_temperature_scaling(logits, torch.tensor([0, 1]), torch.ones(2).double(), None)
    assert scale < 1.5


@pytest.mark.parametrize("setting", ["task.loss.weight=balanced", "data.sampler=balanced"])
def test_balancing_increases_minority_recall_and_keeps_probabilities_calibrated(cli, setting):
    labels, _ = write_fraud_table(row_count=3000)
    new_labels, true_probabilities = write_fraud_table("new.csv", seed=1)
    write_table_config()
    runner = run_training(setting, "train.num_passes=4")
    calibrated_columns = predict_columns(cli, "new.csv", "--probabilities")
    uncalibrated_columns = predict_columns(cli, "new.csv", "--probabilities", "task.calibrate=false")
    assert metrics.recall_score(new_labels, calibrated_columns["prediction"], pos_label="fraud") > 0.75
    assert np.abs(calibrated_columns["probability_fraud"] - true_probabilities).mean() < 0.03
    assert np.mean(uncalibrated_columns["probability_fraud"]) > 1.5 * true_probabilities.mean()
    reported_threshold = float(re.search(r"at least ([\d.]+)\.", cli("predict", "--input=new.csv").err)[1])
    fraud_probabilities = np.array(calibrated_columns["probability_fraud"])
    is_predicted = np.array(calibrated_columns["prediction"]) == "fraud"
    assert fraud_probabilities[~is_predicted].max() - 1e-4 < reported_threshold
    assert reported_threshold < fraud_probabilities[is_predicted].min() + 1e-4 < 0.5
    if "loss" in setting:
        training_labels = np.delete(labels, get_validation_ids(setting))
        expected = utils.compute_class_weight("balanced", classes=np.unique(training_labels), y=training_labels)
        assert runner.task.criterion.weight.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("loss_type", ["cross_entropy", "binary_cross_entropy"])
def test_baseline_has_lowest_weighted_loss_of_any_constant_output(cli, loss_type):
    write_fraud_table(row_count=400)
    write_table_config({"type": "classification", "loss": {"type": loss_type, "weight": "balanced"}})
    runner = run_training("train.max_steps=1")
    targets = concatenate_batches(list(runner.val_dataloader), "target")
    losses = [
        runner.task.loss(torch.tensor([[0.0, logit]]).expand(len(targets), 2), {"target": targets}).item()
        for logit in np.linspace(-3, 3, 61).tolist()
    ]
    assert json.loads(cli("eval", "--json").out)["baseline"]["loss"] == pytest.approx(min(losses), rel=0.01)


def test_sample_weights_match_scikit_learn_with_and_without_micro_batches():
    features = generate_uniform_columns(200).T
    weights = np.where(features[:, 0] > 0, 9.0, 0.5)
    targets = np.abs(features[:, 0]) + features[:, 1]
    write_table(a=features[:, 0], b=features[:, 1], w=weights, y=targets)
    write_table_config("regression", source={"weight": "w"}, val_fraction=None, batch_size=200)
    settings = [
        "model.hidden=[]",
        "train.num_passes=150",
        "optimizer={type: sgd, lr: 0.3, schedule: constant}",
        "hooks.checkpoint.every_passes=0",
    ]
    unsplit_runner = run_training(*settings)
    expected = linear_model.LinearRegression().fit(features, targets, weights).predict(features)
    predictions = Model.load("run").predict_raw([{"a": row[0], "b": row[1]} for row in features])
    assert predictions == pytest.approx(expected, abs=1e-3)
    split_runner = run_training(*settings, "train.micro_batch_size=70", save_dir="split")
    torch.testing.assert_close(split_runner.model.state_dict(), unsplit_runner.model.state_dict())


def test_negative_sample_weight_is_rejected(cli):
    write_table(a=[1, 2, 3, 4], w=[1, -2, 1, 1], y=list("abab"))
    write_table_config(source={"weight": "w"})
    assert "column 'w': a weight should be a number of 0 or more, not -2" in cli("train", code=2).err


@pytest.fixture
def threshold_run(cli, shared_directory):
    """A run with a threshold for 90% recall. It returns the labels of t.csv and new.csv, and the training output."""

    def train_threshold_run():
        labels, _ = write_fraud_table(row_count=4000)
        new_labels, _ = write_fraud_table("new.csv", seed=1)
        write_table_config(
            {"type": "classification", "threshold": {"recall": 0.9}},
            test={"type": "table", "path": "new.csv", "target": "y"},
        )
        np.savez("results.npz", labels=labels, new_labels=new_labels, output=cli("train", "--num-passes=4").out)

    shared_directory("recall_threshold", train_threshold_run)
    return np.load("results.npz")


def test_threshold_reaches_target_recall_on_held_out_rows(cli, threshold_run):
    held_out_ids = get_validation_ids("train.save_dir=other")
    predictions = np.array(predict_columns(cli, "t.csv")["prediction"])
    recall = metrics.recall_score(threshold_run["labels"][held_out_ids], predictions[held_out_ids], pos_label="fraud")
    assert 0.9 <= recall < 0.92


def test_train_eval_and_predict_use_the_same_threshold(cli, threshold_run):
    predictions = predict_columns(cli, "new.csv")["prediction"]
    recall = metrics.recall_score(threshold_run["new_labels"], predictions, pos_label="fraud")
    assert recall > 0.8
    assert cli("eval", "--json").json["recall"] == pytest.approx(recall)
    assert f"recall {recall:.4f}" in str(threshold_run["output"])
    assert f"recall {cli('eval', '--split=val', '--json').json['recall']:.4f}" in str(threshold_run["output"])


def test_threshold_override_is_fitted_at_prediction(cli, threshold_run):
    f1_predictions = predict_columns(cli, "new.csv", "task.threshold=f1")["prediction"]
    assert f1_predictions.count("fraud") < predict_columns(cli, "new.csv")["prediction"].count("fraud")


def test_bundle_keeps_threshold_without_training_data(cli, threshold_run):
    cli("export", "--output=m.bundle")
    items = [{"a": value, "b": 0, "w": 1} for value in np.linspace(-1, 1, 50)]
    expected = Model.load("run").predict_raw(items, details=True)
    Path("t.csv").unlink()
    assert Model.load("m.bundle").predict_raw(items, details=True) == expected


def test_cross_fitting_removes_threshold_overfitting():
    """With random logits, the in-sample F1 of a fitted threshold exceeds the best achievable F1."""
    evaluator = build_f1_evaluator()
    cross_fitted_f1 = []
    in_sample_f1 = []
    for seed in range(60):
        logits = torch.randn(60, 2, generator=torch.Generator().manual_seed(seed))
        rows = Predictions(list(range(60)), logits, (torch.arange(60) < 6).long(), torch.ones(60).double())
        result = evaluator.evaluate_predictions(rows, None)
        cross_fitted_f1.append(result.metrics["f1"])
        in_sample_f1.append(evaluator.evaluate_predictions(rows, result.postprocessing).metrics["f1"])
    always_positive_f1 = 2 * 6 / 66
    assert np.mean(cross_fitted_f1) < always_positive_f1 < np.mean(in_sample_f1) - 0.05


def test_threshold_from_released_checkpoint_is_recognized():
    stored_parameters = PostprocessingParameters(threshold=0.3, fitted_for='["f1", true] Pair(negative=0, positive=1)')
    assert build_f1_evaluator().get_threshold(stored_parameters) == 0.3


def test_threshold_requires_two_classes(cli, mlp_config):
    assert "two classes" in cli("train", "task.threshold=f1", code=2).err


def test_only_fitted_threshold_requires_held_out_rows(cli):
    write_fraud_table(row_count=400)
    write_table_config(val_fraction=None)
    assert "fitted on validation rows" in cli("train", "task.threshold=f1", code=2).err
    cli("train", "task.threshold=0.2", "--num-passes=1")
    columns = predict_columns(cli, "t.csv", "--probabilities")
    is_predicted = np.array(columns["prediction"]) == "fraud"
    assert is_predicted.tolist() == [probability >= 0.2 for probability in columns["probability_fraud"]]


def test_threshold_override_fails_without_training_data(cli):
    write_fraud_table(row_count=400)
    write_fraud_table("new.csv", row_count=10)
    write_table_config({"type": "classification", "threshold": {"recall": 0.9}})
    cli("train", "--num-passes=1")
    Path("t.csv").unlink()
    assert "fitted on held-out rows" in cli("predict", "--input=new.csv", "task.threshold=f1", code=2).err


def test_postprocessing_resumes_exactly_and_is_independent_of_process_count(cli):
    write_fraud_table(row_count=301)
    write_table_config(
        {"type": "classification", "threshold": "f1", "loss": {"weight": "balanced"}}, source={"weight": "w"}
    )
    uninterrupted_directory = assert_resumes_exactly("train.num_passes=3").work_dir
    expected_parameters = Path(uninterrupted_directory, "last/decisions.json").read_text()
    assert Path("resumed/last/decisions.json").read_text() == expected_parameters
    expected = cli("eval", "--init-model-path=resumed", "--json").json
    distributed_metrics = json.loads(run_cli_forked("eval", "--init-model-path=resumed", "--json", "--nproc=2").stdout)
    for name in ("loss", "f1", "auc", "threshold"):
        assert distributed_metrics[name] == pytest.approx(expected[name], rel=1e-5)


def write_lognormal_table(path, seed):
    first_feature, second_feature = generate_uniform_columns(1500, seed=seed)
    targets = 100 * np.exp(2 * first_feature + 0.3 * np.random.default_rng(seed + 9).normal(size=1500))
    write_table(path, a=first_feature, b=second_feature, y=targets)
    return targets


@pytest.mark.parametrize("transform", [None, "log"])
def test_intervals_have_conformal_margin_and_coverage(cli, transform):
    targets = write_lognormal_table("t.csv", seed=0)
    new_targets = write_lognormal_table("new.csv", seed=1)
    write_table_config({"type": "regression", "target_transform": transform})
    held_out_ids = get_validation_ids()
    cli("train", "--num-passes=4")
    convert_to_error_scale = np.log if transform else np.asarray
    columns = predict_columns(cli, "t.csv", "--interval=0.9")
    errors = np.sort(
        np.abs(convert_to_error_scale(columns["prediction"]) - convert_to_error_scale(targets))[held_out_ids]
    )
    expected_margin = errors[int(np.ceil(0.9 * (len(held_out_ids) + 1))) - 1]
    margins = convert_to_error_scale(columns["upper"]) - convert_to_error_scale(columns["prediction"])
    if transform:  # Only on the log scale do these errors have a constant size.
        assert margins == pytest.approx(expected_margin, rel=1e-4)
    new_columns = predict_columns(cli, "new.csv", "--interval=0.9")
    assert 0.87 <= np.mean((new_columns["lower"] <= new_targets) & (new_targets <= new_columns["upper"])) <= 0.93
    expected_mae = metrics.mean_absolute_error(new_targets, new_columns["prediction"])
    assert cli("eval", "--input=new.csv", "--json").json["mae"] == pytest.approx(expected_mae)
    assert "up to 0.997" in cli("predict", "--input=new.csv", "--interval=0.999", code=2).err
