"""Multi-label targets, multiple numeric targets, and custom regression losses."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    generate_uniform_columns,
    load_test_config,
    predict_columns,
    read_rows,
    run_training,
    write_table,
    write_table_config,
)
from sklearn import metrics

from trainer_cli import Model


def write_arrays(compute_targets):
    inputs = generate_uniform_columns(600, 4).T.astype("f4")
    targets = compute_targets(inputs)
    np.savez("d.npz", input=inputs, target=targets)
    return inputs, targets


def test_custom_loss_receives_targets_in_original_units(cli):
    first_feature, second_feature = generate_uniform_columns(800)
    targets = 100 * np.exp(1.5 + first_feature + 0.5 * second_feature + 0.1 * np.random.default_rng(1).normal(size=800))
    write_table(a=first_feature, b=second_feature, y=targets)
    write_table_config({"type": "regression", "loss": "user_code.compute_percentage_error"})
    cli("train")
    predictions = predict_columns(cli, "t.csv", "--config=trainer.yaml")["prediction"]
    expected_loss = metrics.mean_absolute_percentage_error(targets, predictions)
    assert expected_loss < 0.1
    loss = cli("eval", "--config=trainer.yaml", "--input=t.csv", "--json").json["loss"]
    assert loss == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize("loss", ["torch.nn.PoissonNLLLoss", "user_code.compute_poisson_loss"])
def test_predictions_apply_inverse_link_of_loss(cli, loss):
    first_feature, second_feature = generate_uniform_columns(800)
    poisson_rates = np.exp(1.5 + first_feature + 0.5 * second_feature)
    write_table(a=first_feature, b=second_feature, y=np.random.default_rng(1).poisson(poisson_rates))
    write_table_config({"type": "regression", "loss": loss})
    cli("train", "--num-passes=6")
    assert metrics.r2_score(poisson_rates, predict_columns(cli, "t.csv", "--config=trainer.yaml")["prediction"]) > 0.97


def test_multiple_targets_are_scaled_and_evaluated_separately(cli):
    _, targets = write_arrays(lambda inputs: np.stack([2e5 + 5e4 * inputs[:, 0], 3 + inputs[:, 1]], 1))
    cli("init", "d.npz")
    assert "target" in cli("train", "--num-passes=10").out
    expected_r2 = metrics.r2_score(targets, predict_columns(cli, "d.npz")["prediction"], multioutput="raw_values")
    assert expected_r2.min() > 0.98
    records = cli("eval", "--input=d.npz", "--json").json["targets"]
    assert [record["r2"] for record in records] == pytest.approx(expected_r2)


def test_multiple_target_columns_are_predicted_under_their_names(cli):
    first_feature, second_feature = generate_uniform_columns(300)
    write_table(a=first_feature, b=second_feature, price=1e5 * (2 + first_feature), days=second_feature)
    cli("init", "t.csv", "--target=price", "--target=days")
    cli("train", "--num-passes=4")
    cli("predict", "--input=t.csv", "--output=p.csv", "--interval=0.8")
    rows = read_rows("p.csv")
    expected_names = [f"{prefix}_{name}" for prefix in ("prediction", "lower", "upper") for name in ("price", "days")]
    assert list(rows[0]) == ["id", *expected_names]
    assert metrics.r2_score(second_feature, [float(row["prediction_days"]) for row in rows]) > 0.95


@pytest.mark.parametrize(
    ("label_count", "settings"),
    [(4, []), (4, ["task=classification"]), (2, ["task={type: classification, loss: torch.nn.BCEWithLogitsLoss}"])],
)
def test_binary_target_rows_train_as_multi_label(cli, label_count, settings):
    inputs, targets = write_arrays(lambda inputs: (inputs[:, :label_count] > 0).astype(int))
    cli("init", "d.npz")
    assert load_test_config().task.type == "multi_label"
    model = Model.load(run_training("train.num_passes=6", *settings).work_dir)
    logits = model.predict(model.preprocess(inputs))
    expected_loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(targets).float())
    results = cli("eval", "--input=d.npz", "--json").json
    assert results["loss"] == pytest.approx(expected_loss.item(), rel=1e-4)
    assert results["f1_micro"] > 0.95
    cli("predict", "--input=d.npz", "--output=p.npy")
    predictions = np.load("p.npy")
    for average in ("micro", "macro"):
        assert results[f"f1_{average}"] == pytest.approx(metrics.f1_score(targets, predictions, average=average))
    assert results["accuracy"] == pytest.approx(metrics.accuracy_score(targets, predictions))


def test_delimited_label_column_is_detected_and_predicted_with_its_delimiter(cli):
    features = generate_uniform_columns(400, 3)
    label_lists = [np.array(["red", "big", "old"])[row > 0][:: 1 if row[0] > 0.5 else -1] for row in features.T]
    write_table(a=features[0], b=features[1], c=features[2], y=["; ".join(labels) for labels in label_lists])
    assert "3 tags: big, old, red" in cli("init", "t.csv").out
    cli("train", "--num-passes=4", "task.threshold=f1")
    predictions = predict_columns(cli, "t.csv", "--probabilities")["prediction"]
    is_correct = [
        set(predicted_labels) == set(labels) for predicted_labels, labels in zip(predictions, label_lists, strict=True)
    ]
    assert np.mean(is_correct) > 0.9
    cli("predict", "--input=t.csv", "--output=p.csv")
    assert [row["prediction"] for row in read_rows("p.csv")] == [";".join(labels) for labels in predictions]


def test_boolean_target_columns_train_as_multi_label_and_resume_exactly():
    first_feature, second_feature = generate_uniform_columns(200)
    write_table(
        a=first_feature,
        b=second_feature,
        late=np.where(first_feature > 0, "Yes", "no"),
        lost=np.where(second_feature > 0.5, "x", ""),
    )
    write_table_config(
        {"type": "multi_label", "loss": {"weight": "balanced"}, "metrics": ["auc"]}, target=["late", "lost"]
    )
    runner = assert_resumes_exactly("train.num_passes=4")
    assert runner.metrics["val/auc_macro"] > 0.98
    predictions = Model.load(runner.work_dir).predict_raw([{"a": 0.9, "b": 0.9}, {"a": -0.9, "b": -0.9}])
    assert predictions == [["late", "lost"], []]


def test_log_transform_rejects_negative_targets(cli):
    write_table(a=range(8), y=np.arange(8) - 4.5)
    write_table_config({"type": "regression", "target_transform": "log"})
    assert "0 or more" in cli("train", code=2).err


def test_target_transform_cannot_be_overridden_on_saved_model(cli):
    write_table(a=range(8), y=np.arange(8) + 0.5)
    write_table_config({"type": "regression", "target_transform": "log"})
    cli("train", "--num-passes=1")
    error = cli("eval", "--init-model-path=run", "task.target_transform=null", code=2).err
    assert "task.target_transform=log, which cannot be changed" in error
