"""`trainer explain`."""

import numpy as np
import pandas as pd
import pytest
from helpers import generate_uniform_columns, get_validation_ids, write_table, write_table_config
from sklearn import inspection, metrics

from trainer_cli import Model


@pytest.mark.slow
def test_importance_matches_scikit_learn_decrease_in_r2(cli):
    strong_feature, weak_feature, noise = generate_uniform_columns(2000, 3)
    city = np.resize(["Oslo", "Rome", "Bern"], 2000)
    write_table(
        strong=strong_feature,
        weak=weak_feature,
        noise=noise,
        city=city,
        y=3 * strong_feature + weak_feature + 2 * (city == "Oslo"),
    )
    write_table_config("regression")
    cli("train", "--num-passes=4")
    importance = cli("explain", "--json").json["importance"]
    model = Model.load("run")
    model.fit = print  # scikit-learn only checks that the attribute exists.
    validation_rows = pd.read_csv("t.csv").iloc[get_validation_ids()]
    features = validation_rows.drop(columns="y")
    expected = inspection.permutation_importance(
        model,
        features,
        validation_rows.y,
        scoring=lambda _, rows, targets: metrics.r2_score(targets, model.predict_raw(rows)),
        random_state=0,
    )
    assert importance == pytest.approx(dict(zip(features, expected.importances_mean, strict=True)), rel=0.1, abs=0.005)
    assert list(importance) == ["strong", "city", "weak", "noise"]
    assert "#" * 30 in cli("explain").out


def test_array_columns_are_named_by_index(cli, mlp_config):
    inputs = generate_uniform_columns(300, 5).T
    np.savez("train.npz", input=inputs, target=(inputs[:, 3] > 0).astype(int))
    cli("train", "data.test=null")
    assert next(iter(cli("explain", "--json").json["importance"])) == "3"


def test_explain_rejects_multidimensional_samples(cli, mlp_config):
    np.savez("train.npz", input=generate_uniform_columns(30, 5).reshape(10, 3, 5), target=np.arange(10) % 2)
    cli("train", "data.test=null", "--num-passes=1")
    assert "needs a table" in cli("explain", code=2).err
