"""`trainer drift`, and the histograms that a table's model stores for it."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, read_table, run_training, write_table, write_table_config
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli.data.histograms import MIN_BIN_ROWS, Histogram, select_edges
from trainer_cli.data.schema import DataSpec
from trainer_cli.inference.drift import detect_drift


def generate_columns(row_count=400, seed=0):
    generator = np.random.default_rng(seed)
    return {
        "age": generator.normal(40, 10, row_count).round(2),
        "refunds": (generator.random(row_count) < 0.01) * 1,
        "city": generator.choice(["Oslo", "Lima", "Köln"], row_count, p=[0.6, 0.3, 0.1]),
        "joined": np.datetime64("2024-01-01") + generator.integers(0, 300, row_count),
        "y": generator.choice(["a", "b"], row_count),
    }


@pytest.fixture
def table_run(shared_directory):
    def train_run():
        write_table(**generate_columns())
        write_table_config(split="random")
        run_training("train.num_passes=1")

    shared_directory("drift", train_run)


def test_new_rows_of_the_same_distribution_do_not_drift(cli, table_run):
    columns = generate_columns(seed=1)
    del columns["y"]
    write_table("new.csv", **columns)
    assert cli("drift", "--input=new.csv", "--json").json["drifted"] == []


@pytest.mark.parametrize(
    ("name", "change_values", "expected_change"),
    [
        ("age", lambda values: values + 8, "value "),
        ("age", lambda values: np.where(np.arange(400) % 5, values.astype(str), ""), "missing"),
        ("age", lambda values: np.full(400, ""), "missing"),
        ("refunds", lambda values: np.arange(400) % 4 * 3, "value "),
        ("city", lambda values: np.where(values == "Lima", "Köln", values), "'lima'"),
        ("city", lambda values: np.where(np.arange(400) % 6, values, "Rome"), "not in training"),
        ("joined", lambda values: values + 200, "value < 2024-"),
    ],
)
def test_only_the_changed_column_drifts(cli, table_run, name, change_values, expected_change):
    columns = generate_columns(seed=1)
    write_table("new.csv", **columns | {name: change_values(columns[name])})
    result = cli("drift", "--input=new.csv", "--json").json
    assert result["drifted"] == [name]
    assert expected_change in result["columns"][name]["change"]


@pytest.mark.parametrize("split", ["random", {"group": "customer"}])
def test_large_table_is_counted_in_a_sample_of_all_its_rows(cli, monkeypatch, split):
    monkeypatch.setattr("trainer_cli.domains.tabular.histograms._MAX_NUMERIC_ROWS", 400)
    columns = generate_columns(2000) | {"customer": np.arange(2000) * 7 % 500}
    write_table(**columns | {"age": np.sort(columns["age"])})
    write_table_config(split=split)
    run_training("train.max_steps=1")
    histograms = json.loads(next(Path().rglob("preprocessing.json")).read_text())["spec"]["histograms"]
    assert 300 < sum(histograms["age"]["counts"]) < 500 < sum(histograms["city"]["counts"])
    write_table("new.csv", **generate_columns(seed=1) | {"customer": np.arange(400) * 7 % 500})
    assert cli("drift", "--input=new.csv", "--json").json["drifted"] == []


def test_bundle_reports_drift_without_the_training_file(cli, table_run):
    cli("export", "--output=model.bundle")
    Path("t.csv").unlink()
    write_table("new.csv", **generate_columns(seed=1) | {"city": np.full(400, "Oslo")})
    assert "1 of 4 columns drifted" in cli("drift", "--init-model-path=model.bundle", "--input=new.csv").out


def test_time_column_of_the_split_is_skipped(cli):
    columns = generate_columns()
    write_table(**columns)
    write_table("new.csv", **columns | {"joined": columns["joined"] + 400})
    write_table_config(split={"time": "joined"})
    run_training("train.num_passes=1")
    result = cli("drift", "--input=new.csv", "--json").json
    assert result["drifted"] == []
    assert list(result["skipped"]) == ["joined"]


def test_format_2_model_is_rejected_with_retraining_hint(cli):
    run = REPOSITORY_ROOT / "tests/format_2/table_classification/run"
    assert "Train it again" in cli("drift", f"--init-model-path={run}", "--input=t.csv", code=2).err


def test_histograms_contain_no_rare_category_and_no_extreme_value():
    columns = generate_columns()
    columns["age"][7] = 98.76
    columns["city"] = np.where(np.arange(400) < MIN_BIN_ROWS - 1, "Smallville", columns["city"])
    histograms = read_table(write_table(**columns), "y")[0].histograms
    assert "smallville" not in json.dumps([histogram.model_dump() for histogram in histograms.values()])
    assert max(histograms["age"].edges) < np.sort(columns["age"])[-MIN_BIN_ROWS]


@given(st.lists(st.floats(-1e300, 1e300) | st.integers(0, 3).map(float), min_size=1, max_size=200))
def test_every_bin_edge_has_min_bin_rows_below_and_above(values):
    for edge in select_edges(np.array(values)):
        margin = 2e-6 * abs(edge) + 2e-12
        assert sum(value <= edge + margin for value in values) >= MIN_BIN_ROWS
        assert sum(value >= edge - margin for value in values) >= MIN_BIN_ROWS


def detect_numeric_drift(training_values, new_values, false_alarm_rate, group_indices=None):
    histogram = Histogram(value_type="number", edges=select_edges(training_values))
    histogram = histogram.fit_counts(histogram.find_numeric_bins(training_values), group_indices)
    counts = histogram.count_bins(histogram.find_numeric_bins(new_values))
    return detect_drift(DataSpec(histograms={"x": histogram}), {"x": counts}, false_alarm_rate)["x"]


@pytest.mark.parametrize("group_size", [1, 20])
def test_false_positives_do_not_exceed_false_alarm_rate(group_size):
    generator = np.random.default_rng(0)
    group_indices = np.arange(100).repeat(group_size) if group_size > 1 else None
    false_positive_count = 0
    for _ in range(100):
        training_values, new_values = generator.normal(size=(2, 100)).repeat(group_size, 1)
        false_positive_count += detect_numeric_drift(training_values, new_values, 0.1, group_indices).drifted
    assert false_positive_count <= 10


def test_p_value_matches_fisher_exact_test_with_bonferroni_correction():
    histogram = Histogram(value_type="number", edges=[0.5], counts=[12, 0, 0])
    result = detect_drift(DataSpec(histograms={"x": histogram}), {"x": np.array([0, 5, 0])}, 0.01)["x"]
    assert result.p_value == pytest.approx(2 * 2 / math.comb(17, 5))


def test_negligible_shift_of_many_rows_is_not_reported():
    training_values, new_values = np.random.default_rng(0).normal(size=(2, 100_000))
    result = detect_numeric_drift(training_values, new_values + 0.05, 0.01)
    assert result.p_value < 0.01
    assert not result.drifted
