"""`predict --explain`."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import generate_uniform_columns, predict_columns, read_rows, run_training, write_table, write_table_config
from simulated_cuda import simulate_cuda

from trainer_cli import Model
from trainer_cli.errors import InputError
from trainer_cli.inference.contributions import Coalitions

CITIES = np.array(["Oslo", "Oslo", "Lima"])


def write_mixed_table():
    a_values, b_values, c_values = generate_uniform_columns(201, 3)
    city = CITIES[np.arange(201) % 3]
    targets = 3 * a_values + 2 * a_values * b_values * (city == "Lima") + 0.1 * c_values
    write_table(a=a_values, city=city, b=b_values, c=c_values, y=targets.round(3))
    return {"a": np.median(a_values), "city": "Oslo", "b": np.median(b_values), "c": np.median(c_values)}


@pytest.fixture
def regression_run(shared_directory):
    def train_run():
        write_mixed_table()
        write_table_config("regression", val_fraction=None, folds=2)
        run_training("train.num_passes=5")

    shared_directory("contributions", train_run)


def sum_contributions(row, suffix=""):
    return sum(value for name, value in row.items() if "contribution" in name and name.endswith(suffix))


def test_contributions_are_the_shapley_values_of_raw_predictions(regression_run):
    typical_item = write_mixed_table()
    item = {"a": 0.9, "city": "Lima", "b": -0.7, "c": 0.4}
    model = Model.load("run")
    expected = dict.fromkeys(item, 0.0)
    for order in itertools.permutations(item):
        items = [typical_item | {name: item[name] for name in order[:size]} for size in range(5)]
        for name, difference in zip(order, np.diff(model.predict_raw(items)), strict=True):
            expected[name] += difference / 24
    (row,) = model.predict_raw([item], explain=4)
    actual = {row[f"column_{rank}"]: row[f"contribution_{rank}"] for rank in range(1, 5)}
    assert actual == pytest.approx(expected, abs=1e-5)
    assert list(actual) == sorted(expected, key=lambda name: -abs(expected[name]))
    assert row["baseline"] == pytest.approx(model.predict_raw([typical_item])[0], abs=1e-5)


def test_csv_contributions_and_baseline_sum_to_prediction(cli, regression_run):
    cli("predict", "--input=t.csv", "--output=p.csv", "--explain=2")
    for row in read_rows("p.csv"):
        contribution_sum = sum(
            float(row[name]) for name in ("baseline", "contribution_1", "contribution_2", "other_contributions")
        )
        assert contribution_sum == pytest.approx(float(row["prediction"]), abs=1e-5)


def test_explanation_does_not_depend_on_the_other_rows(cli, regression_run):
    columns = predict_columns(cli, "t.csv", "--explain=1")
    (row,) = Model.load("run").predict_raw([read_rows("t.csv")[17]], explain=1)
    assert row["contribution_1"] == pytest.approx(columns["contribution_1"][17], abs=1e-5)


def test_gpu_contributions_match_cpu(regression_run):
    items = read_rows("t.csv")[:3]
    expected = Model.load("run", device="cpu").predict_raw(items, explain=2)
    with simulate_cuda():
        actual = Model.load("run", device="cuda").predict_raw(items, explain=2)
    assert actual == [pytest.approx(row, abs=1e-4) for row in expected]


def test_sampled_permutations_are_exact_for_pairwise_interactions():
    generator = np.random.default_rng(0)
    interactions = generator.normal(size=(9, 9))

    def compute_shapley_values(coalitions):
        values = np.einsum("ci,ij,cj->c", coalitions.masks, interactions, coalitions.masks)
        return coalitions.compute_shapley_values(values[None, :, None])

    expected = compute_shapley_values(Coalitions.enumerate_subsets(9))
    np.testing.assert_allclose(compute_shapley_values(Coalitions.sample_permutations(9, 1)), expected)


def test_wide_table_with_text_explains_the_confidence():
    numeric_columns = generate_uniform_columns(90, 8)
    labels = np.array(["red", "green", "blue"])[np.arange(90) % 3]
    write_table(
        **{f"n{index}": values for index, values in enumerate(numeric_columns)},
        note=[f"a {label} one" for label in labels],
        y=labels,
    )
    write_table_config(source={"columns": {"note": {"kind": "text"}}})
    run_training("model={type: tabular, hidden: [8]}", "train.num_passes=20")
    rows = Model.load("run").predict_raw(read_rows("t.csv")[:9], explain=2)
    assert [row["baseline"] + sum_contributions(row) for row in rows] == pytest.approx(
        [row["confidence"] for row in rows], abs=1e-4
    )
    assert [row["column_1"] for row in rows].count("note") >= 6


def test_each_of_several_targets_is_explained():
    a_values, b_values = generate_uniform_columns(60)
    write_table(a=a_values, b=b_values, first=a_values * 2, second=b_values * 3)
    write_table_config("regression", target=["first", "second"])
    run_training("train.num_passes=1")
    (row,) = Model.load("run").predict_raw([{"a": 0.5, "b": -0.5}], explain=1)
    contribution_sums = [row[f"baseline_{name}"] + sum_contributions(row, name) for name in ("first", "second")]
    assert contribution_sums == pytest.approx(row["prediction"], abs=1e-5)


def test_multi_label_model_explains_its_most_probable_label():
    a_values, b_values = generate_uniform_columns(60)
    write_table(a=a_values, b=b_values, late=(a_values > 0) * 1, lost=(b_values > 0) * 1)
    write_table_config("multi_label", target=["late", "lost"])
    run_training("train.num_passes=3")
    (row,) = Model.load("run").predict_raw([{"a": -0.9, "b": 0.9}], details=True, explain=1)
    assert row["explained_label"] == "lost"
    assert row["baseline"] + sum_contributions(row) == pytest.approx(row["probability_lost"], abs=1e-4)


@pytest.mark.parametrize("count", [0, -1, 1.5, True])
def test_explain_count_must_be_a_positive_integer(regression_run, count):
    with pytest.raises(InputError, match="positive integer"):
        Model.load("run").predict_raw(read_rows("t.csv")[:1], explain=count)


def test_model_without_columns_is_rejected(cli, trained_run_args):
    assert "columns of a table" in cli("predict", "--input=test.npz", "--output=p.csv", "--explain=1", code=2).err
    assert not Path("p.csv").exists()
