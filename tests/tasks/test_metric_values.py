"""The built-in metrics, compared with scikit-learn's."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    generate_uniform_columns,
    predict_columns,
    run_training,
    write_blobs,
    write_fraud_table,
    write_table,
    write_table_config,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn import dummy, metrics

from trainer_cli import Model
from trainer_cli.tasks.metrics.confusion import MAX_CLASSES_IN_MATRIX, StreamingClassificationMetric
from trainer_cli.tasks.metrics.ranking import Ranking

# Each row has a score, a binary label and a weight.
RANKED_ROWS = st.lists(st.tuples(st.integers(0, 8), st.booleans(), st.integers(1, 3)), min_size=2, max_size=40)


@given(RANKED_ROWS.filter(lambda rows: len({row[1] for row in rows}) == 2), st.sampled_from([0.3, 0.9, 1.0]))
def test_ranking_metrics_and_thresholds_handle_ties_and_weights(rows, target_value):
    scores, labels, weights = (np.array(column) for column in zip(*rows, strict=True))
    scores = (scores + 1) / 10
    ranking = Ranking.from_scores(torch.tensor(scores), torch.tensor(labels), torch.tensor(weights).double())
    assert ranking.compute_auc() == pytest.approx(metrics.roc_auc_score(labels, scores, sample_weight=weights))
    expected_average_precision = metrics.average_precision_score(labels, scores, sample_weight=weights)
    assert ranking.compute_average_precision() == pytest.approx(expected_average_precision)
    precision, recall, thresholds = metrics.precision_recall_curve(labels, scores, sample_weight=weights)
    precision = precision[:-1]
    recall = recall[:-1]

    def predict_at_threshold(threshold_goal):
        return scores >= ranking.find_threshold(threshold_goal)

    best_f1 = np.max(2 * precision * recall / (precision + recall + 1e-300))
    assert metrics.f1_score(labels, predict_at_threshold("f1"), sample_weight=weights) == pytest.approx(best_f1)
    assert (
        predict_at_threshold({"recall": target_value}).sum()
        == (scores >= thresholds[recall >= target_value].max()).sum()
    )
    best_recall = recall[precision >= min(target_value, precision.max())].max()
    actual_recall = metrics.recall_score(
        labels, predict_at_threshold({"precision": target_value}), sample_weight=weights
    )
    assert actual_recall == pytest.approx(best_recall)


@pytest.mark.parametrize("weight_column", [None, "w"])
def test_binary_metrics_and_baseline_refer_to_minority_class(cli, weight_column):
    training_labels, _ = write_fraud_table()
    labels, _ = write_fraud_table("new.csv", 900, seed=1)
    write_table_config(
        {"type": "classification", "metrics": ["precision", "recall", "f1", "log_loss", "brier", "F1Score"]},
        source={"weight": weight_column},
    )
    cli("train", "--num-passes=3")
    results = cli("eval", "--input=new.csv", "--json").json
    columns = predict_columns(cli, "new.csv", "--probabilities", "--keep=w")
    is_fraud = labels == "fraud"
    is_predicted = np.array(columns["prediction"]) == "fraud"
    probabilities = columns["probability_fraud"]
    options = {"sample_weight": np.array(columns["w"], float) if weight_column else None}
    expected = {
        "accuracy": metrics.accuracy_score(is_fraud, is_predicted, **options),
        "precision": metrics.precision_score(is_fraud, is_predicted, **options),
        "recall": metrics.recall_score(is_fraud, is_predicted, **options),
        "f1": metrics.f1_score(is_fraud, is_predicted, **options),
        "auc": metrics.roc_auc_score(is_fraud, probabilities, **options),
        "average_precision": metrics.average_precision_score(is_fraud, probabilities, **options),
        "log_loss": metrics.log_loss(is_fraud, probabilities, **options),
        "brier": metrics.brier_score_loss(is_fraud, probabilities, **options),
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert results["positive"] == "fraud"
    assert results["f1_score"] == pytest.approx(metrics.f1_score(is_fraud, is_predicted))

    baseline = results["baseline"]
    constant_model = dummy.DummyClassifier().fit(training_labels, training_labels)
    expected_accuracy = metrics.accuracy_score(labels, constant_model.predict(labels), **options)
    expected_loss = metrics.log_loss(labels, constant_model.predict_proba(labels), **options)
    assert baseline["accuracy"] == pytest.approx(expected_accuracy)
    assert baseline["loss"] == pytest.approx(expected_loss, rel=0.01)
    assert (baseline["auc"], baseline["recall"], baseline["precision"]) == (0.5, 0, None)
    assert baseline.keys() == {*expected, "loss", "f1_score"}

    negative_recall = cli("eval", "--input=new.csv", "--json", "task.positive=OK").json["recall"]
    assert negative_recall == pytest.approx(metrics.recall_score(~is_fraud, ~is_predicted, **options))


@pytest.mark.parametrize(
    ("labels", "positive"), [(("yes", "no"), "yes"), ((1, 0), 1), (("True", "False"), "True"), (("a", "b"), "b")]
)
def test_affirmative_label_is_positive_even_if_it_is_the_majority(labels, positive):
    (feature,) = generate_uniform_columns(100, 1)
    write_table(a=feature, y=np.where(feature < 0.5, *labels))
    write_table_config()
    assert run_training("train.num_passes=1").evaluation_results["val"].details["positive"] == positive


@pytest.mark.parametrize(
    ("listed_metrics", "reported_name"), [("[brier]", "f1_macro"), ("[{type: F1Score, name: f1}]", "f1")]
)
def test_monitored_metric_is_computed_unless_a_listed_metric_has_its_name(
    cli, mlp_config, listed_metrics, reported_name
):
    cli("train", f"task.metrics={listed_metrics}", "hooks.checkpoint={monitor: val/f1, mode: max}")
    results = cli("eval", "--init-model-path=run", "--json").json
    predictions = predict_columns(cli, "test.npz")["prediction"]
    expected = metrics.f1_score(np.load("test.npz")["target"], predictions, average="macro")
    assert {name: value for name, value in results.items() if name.startswith("f1")} == pytest.approx(
        {reported_name: expected}
    )


def test_multiclass_metric_names_state_their_averaging(cli, mlp_config):
    inputs, targets = write_blobs("train.npz", 200, classes=6)
    is_selected = (targets < 2) | (np.arange(200) % 5 == 0)
    noisy_inputs = inputs + 2 * np.random.default_rng(0).normal(size=inputs.shape)
    labels = targets[is_selected]
    np.savez("test.npz", input=noisy_inputs[is_selected].astype("f4"), target=labels)
    setting = "task.metrics=[f1, recall_micro, auc, {type: Accuracy, top_k: 2, name: top2}]"
    cli("train", setting, "hooks.checkpoint.monitor=val/f1")
    results = cli("eval", "--json", setting).json
    columns = predict_columns(cli, "test.npz", "--probabilities")
    probabilities = np.array([columns[f"probability_{label}"] for label in range(6)]).T
    assert "f1" not in results
    assert results["f1_macro"] == pytest.approx(metrics.f1_score(labels, columns["prediction"], average="macro"))
    expected_auc = metrics.roc_auc_score(labels, probabilities, multi_class="ovr")
    assert results["auc_macro"] == pytest.approx(expected_auc, abs=1e-4)
    assert results["top2"] == pytest.approx(metrics.top_k_accuracy_score(labels, probabilities, k=2))
    assert results["recall_micro"] == pytest.approx(results["accuracy"])


def test_classes_without_samples_are_excluded_from_auc(mlp_config):
    inputs = generate_uniform_columns(300, 5).T.astype("f4")
    for split in ("train", "test"):
        np.savez(f"{split}.npz", input=inputs, target=np.where(inputs[:, 0] > 0, 4, 2))
    results = run_training("task.metrics=[AUROC]", "train.num_passes=8").metrics
    expected = metrics.roc_auc_score(inputs[:, 0] > 0, Model.load("run").predict(inputs).softmax(1)[:, 4])
    assert expected > 0.99
    assert results["test/auroc"] == pytest.approx(expected, abs=1e-3)
    assert results["test/auc"] == pytest.approx(expected, abs=1e-3)


def test_undefined_metrics_are_reported_as_undefined(cli):
    write_fraud_table(row_count=400)
    write_table("negatives.csv", a=[-1, -0.9], b=[0, 0], w=[1, 1], y=["ok", "ok"])
    write_table_config({"type": "classification", "metrics": ["f1", "AUROC"]})
    cli("train", "--num-passes=2")
    output = cli("eval", "--input=negatives.csv").out
    assert "auc undefined  average_precision undefined  f1 undefined  auroc undefined" in output
    assert cli("eval", "--input=negatives.csv", "--json").json["f1"] is None


def test_warning_appears_only_if_model_does_not_outperform_baseline(cli):
    first_feature, second_feature = generate_uniform_columns(400)
    write_table(a=first_feature, b=second_feature, y=generate_uniform_columns(400, 1, seed=5)[0], z=first_feature)
    write_table_config("regression", source={"features": ["a", "b"]})
    assert "outperform the constant baseline (the mean)" in cli("train", "--num-passes=4").out
    output = cli("train", "--restart", "--num-passes=4", "data.train.target=z").out
    assert "baseline, always the mean" in output
    assert "outperform" not in output
    baseline = cli("eval", "--input=t.csv", "--json").json["baseline"]
    assert baseline["rmse"] == pytest.approx(first_feature.std(), rel=0.01)
    assert -0.01 < baseline["r2"] <= 0


def test_streaming_metrics_match_collected_metrics(mlp_config, monkeypatch):
    collected_result = run_training("task.metrics=[f1]").evaluation_results["test"]
    monkeypatch.setattr("trainer_cli.tasks.classification.MAX_COLLECTED_OUTPUT_VALUES", 0)
    streamed_result = run_training("task.metrics=[f1]", save_dir="other").evaluation_results["test"]
    assert not streamed_result.plots
    assert streamed_result.metrics == pytest.approx(collected_result.metrics)
    assert streamed_result.details["baseline"]["f1_macro"] == pytest.approx(
        collected_result.details["baseline"]["f1_macro"]
    )


@pytest.mark.parametrize("class_count", [4, MAX_CLASSES_IN_MATRIX + 1])
def test_streaming_metric_skips_ignored_targets(class_count):
    generator = torch.Generator().manual_seed(0)
    predictions, targets = torch.randint(4, (2, 200), generator=generator)
    is_valid = torch.rand(200, generator=generator) < 0.7
    metric = StreamingClassificationMetric(list(range(class_count)), ["accuracy", "f1_macro"], None, None, -100)
    metric.update(torch.nn.functional.one_hot(predictions, class_count), targets.where(is_valid, -100))
    results = metric.compute(torch.as_tensor)
    valid_pairs = (targets[is_valid], predictions[is_valid])
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(*valid_pairs))
    assert results["f1_macro"] == pytest.approx(metrics.f1_score(*valid_pairs, average="macro"))


def test_non_finite_output_error_names_the_sample(cli, mlp_config):
    cli("train")
    inputs, targets = write_blobs("with_nan.npz", 40)
    inputs[33, 2] = math.nan
    np.savez("with_nan.npz", input=inputs, target=targets)
    assert "not finite for sample 33, whose `input`" in cli("eval", "--input=with_nan.npz", code=2).err
    settings = ["--restart", "data.val_fraction=null", "data.val={type: arrays, path: with_nan.npz}"]
    settings.append("train.allow=[training_overlap]")
    assert "sample 33" in cli("train", *settings, code=2).err
    cli("train", *settings, "model=user_code.NanMaskingNet")
