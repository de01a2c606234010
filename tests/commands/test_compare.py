"""`trainer compare` and `trainer runs`."""

import math
from pathlib import Path

import numpy as np
import pytest
from helpers import predict_columns, read_rows, run_training, write_rows, write_table, write_table_config

from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.inference.comparison import compute_t_quantile

COMPARE = ("compare", "runs/a", "runs/b", "--json")


def write_shop_table(path, shop_count, rows_per_shop, seed):
    generator = np.random.default_rng(seed)
    x, noise = generator.normal(size=(2, shop_count)).repeat(rows_per_shop, 1)
    shops = [f"s{seed}-{index}" for index in np.arange(shop_count).repeat(rows_per_shop)]
    write_table(path, shop=shops, x=x.round(7), y=(x + 0.3 * noise).round(4))


@pytest.fixture
def two_runs(shared_directory):
    def train_runs():
        write_shop_table("t.csv", 100, 1, seed=0)
        write_shop_table("new.csv", 200, 1, seed=1)
        write_table_config("regression", split={"group": "shop"})
        run_training("train.num_passes=1", "optimizer.lr=0.001", save_dir="runs/a")
        run_training("train.num_passes=5", save_dir="runs/b")

    shared_directory("two runs", train_runs)


def test_compare_metrics_match_eval(cli, two_runs):
    metrics = cli(*COMPARE, "--input=new.csv").json["metrics"]
    for index, run in enumerate(("runs/a", "runs/b")):
        expected = cli("eval", f"--init-model-path={run}", "--input=new.csv", "--json").json
        for name in ("mae", "rmse", "r2"):
            assert metrics[name]["values"][index] == pytest.approx(expected[name])


def test_interval_of_a_mean_is_the_paired_t_interval(cli, two_runs):
    targets = np.array([float(row["y"]) for row in read_rows("new.csv")])
    first_errors, second_errors = (
        np.abs(predict_columns(cli, "new.csv", f"--init-model-path={run}")["prediction"] - targets)
        for run in ("runs/a", "runs/b")
    )
    differences = second_errors - first_errors
    result = cli(*COMPARE, "--input=new.csv").json["metrics"]["mae"]
    assert result["difference"] == pytest.approx(differences.mean())
    expected_width = 2 * 1.972 * differences.std(ddof=1) / math.sqrt(200)
    assert np.diff(result["interval"])[0] == pytest.approx(expected_width, rel=0.1)


def test_repeated_rows_of_a_group_do_not_narrow_the_interval(cli, two_runs):
    write_shop_table("grouped.csv", 40, 16, seed=2)
    grouped_width, independent_width = (
        np.diff(cli(*COMPARE, "--input=grouped.csv", *flags).json["metrics"]["mae"]["interval"])[0]
        for flags in ([], ["--independent-rows"])
    )
    assert grouped_width / independent_width == pytest.approx(4, rel=0.2)


def test_interval_is_none_with_too_few_groups(cli, two_runs):
    write_shop_table("grouped.csv", 3, 10, seed=2)
    assert cli(*COMPARE, "--input=grouped.csv").json["metrics"]["mae"]["interval"] is None


def test_missing_group_column_is_an_error(cli, two_runs):
    write_table("bare.csv", x=np.arange(20) / 7, y=np.arange(20) / 5)
    assert "--independent-rows" in cli(*COMPARE, "--input=bare.csv", code=2).err


def test_training_rows_are_excluded_with_a_warning(cli, two_runs):
    rows = read_rows("t.csv") + read_rows("new.csv")
    write_rows("mixed.csv", [list(rows[0]), *(row.values() for row in rows)])
    result = cli(*COMPARE, "--input=mixed.csv")
    assert result.json["samples"] == 300 - 75
    assert "75 of the 300 samples" in result.err
    assert cli(*COMPARE, "--input=mixed.csv", "--include-trained").json["samples"] == 300


def test_new_rows_with_frequent_feature_values_are_not_counted_as_training_rows(cli):
    for path, row_count in (("t.csv", 200), ("new.csv", 60)):
        generator = np.random.default_rng(row_count)
        write_table(path, x=generator.integers(0, 4, row_count), y=generator.random(row_count))
    write_table_config("regression", split="random")
    run_training("train.num_passes=1")
    result = cli("compare", "run", "run", "--input=new.csv", "--json")
    assert result.json["samples"] == 60
    assert "cannot be identified" in result.err
    assert cli("compare", "run", "run", "--input=t.csv", "--json").json["samples"] == 50


def test_bundle_warns_that_its_training_rows_are_unknown(cli, two_runs):
    cli("export", "--init-model-path=runs/a", "--output=a.bundle")
    assert "a.bundle has no complete record" in cli("compare", "a.bundle", "runs/b", "--input=new.csv").err


def test_models_of_different_targets_are_rejected(cli, two_runs):
    run_training("train.num_passes=1", "data.train.target=x", save_dir="other")
    assert "same target" in cli("compare", "runs/a", "other", "--input=new.csv", code=2).err


def test_arrays_with_only_training_samples_are_rejected(cli, mlp_config):
    run_training("train.num_passes=1", "data.val_fraction=null")
    assert "50 of the 50 samples" in cli("compare", "run", "run", "--input=train.npz", code=2).err


def test_classifier_metrics_include_task_metrics_override(cli, trained_run_args):
    override = "task.metrics=[log_loss]"
    metrics = cli("compare", "run/pass-00000", "run", "--input=test.npz", "--json", override).json["metrics"]
    expected = cli("eval", "--input=test.npz", "--json", override).json
    assert {name: metric["values"][1] for name, metric in metrics.items()} == pytest.approx(
        {name: expected[name] for name in ("accuracy", "log_loss")}
    )


def test_language_models_are_compared_by_blocks(cli, gpt_config):
    run_training("train.num_passes=2")
    Path("new.txt").write_text("dog lazy the over jumps fox brown quick the.\n" * 8)
    result = cli("compare", "run/pass-00000", "run/pass-00001", "--input=new.txt", "--json").json["metrics"]["loss"]
    assert result["values"][1] == pytest.approx(
        cli("eval", "--init-model-path=run/last", "--input=new.txt", "--json").json["loss"]
    )
    assert result["interval"][0] < result["difference"] < result["interval"][1]


@pytest.mark.parametrize(("degrees_of_freedom", "expected"), [(4, 2.776), (19, 2.093), (1000, 1.962)])
def test_t_quantile_matches_reference_values(degrees_of_freedom, expected):
    assert compute_t_quantile(0.975, degrees_of_freedom) == pytest.approx(expected, rel=0.005)


def test_runs_lists_metrics_and_only_the_differing_settings(cli, two_runs):
    runs = cli("runs", "--json").json["runs"]
    assert [run["config"] for run in runs] == [
        {"train.num_passes": 1, "optimizer.lr": 0.001},
        {"train.num_passes": 5, "optimizer.lr": 0.02},
    ]
    assert runs[1]["metrics"]["val/mae"] == pytest.approx(cli("eval", "--init-model-path=runs/b", "--json").json["mae"])


def test_runs_distinguishes_finished_interrupted_and_running(cli, two_runs):
    run_training("hooks.time_limit={seconds: 0.001}", save_dir="runs/nested/c")

    def list_statuses():
        return {run["name"]: run["status"] for run in cli("runs", "--json").json["runs"]}

    assert list_statuses() == {"a": "finished", "b": "finished", "nested/c": "interrupted"}
    with RunDirectory(Path("runs/nested/c")).acquire_lock():
        assert list_statuses()["nested/c"] == "running"


def test_runs_shows_a_refit_as_part_of_its_run(cli, two_runs):
    run_training("train.num_passes=5", "train.refit=true", save_dir="runs/b")
    assert [line.split()[:2] for line in cli("runs").out.splitlines()[1:]] == [["a", "finished"], ["b", "refitted"]]


def test_runs_rejects_directory_without_runs(cli):
    assert "runs contains no run" in cli("runs", code=2).err
