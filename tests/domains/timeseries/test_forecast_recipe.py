"""What `trainer init --horizon` infers."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import write_rows, write_table
from series_data import generate_sales_rows


def infer_source(cli, *flags):
    cli("init", "t.csv", "--horizon=4", *flags)
    return yaml.safe_load(Path("trainer.yaml").read_text())["data"]["train"]


def test_varying_covariates_are_past_unless_declared_known(cli):
    write_rows("t.csv", generate_sales_rows(stores="abcd"))
    source = infer_source(cli, "--target=units", "--known=promo")
    assert (source["time"], source["series"]) == ("date", ["store"])
    assert source["columns"] == {"promo": "known", "visitors": "past", "region": "static"}


def test_covariate_filled_after_the_last_target_is_known(cli):
    rows = generate_sales_rows()
    for row in rows[1:]:
        if row[1] > "2024-03-06":
            row[2] = row[4] = ""
    write_rows("t.csv", rows)
    columns = infer_source(cli, "--target=units")["columns"]
    assert (columns["promo"], columns["visitors"]) == ("known", "past")


def test_integer_keys_are_preferred_to_a_distinct_covariate(cli):
    stores, items, steps = np.indices((3, 4, 30)).reshape(3, -1)
    write_table(visits=(np.arange(360) * 7) % 173, store=stores, item=items, step=steps, y=np.sin(np.arange(360)))
    assert infer_source(cli, "--target=y")["series"] == ["store", "item"]


def test_id_of_a_single_series_is_its_key(cli):
    write_table(unique_id=["a"] * 30, step=np.arange(30), y=np.arange(30) % 4)
    assert infer_source(cli)["series"] == ["unique_id"]


def test_duplicate_row_is_not_resolved_by_a_covariate(cli):
    rows = generate_sales_rows()
    write_rows("t.csv", [*rows, [*rows[5][:3], 1 - rows[5][3], *rows[5][4:]]])
    assert "is a duplicate of data row 5" in cli("init", "t.csv", "--horizon=4", "--target=units", code=2).err


def test_repeated_autumn_hour_selects_a_timezone(cli):
    times = pd.date_range("2024-11-01", periods=99, freq="h", tz="America/Chicago").tz_localize(None)
    write_table(time=times.astype(str), y=np.arange(99) % 5)
    assert infer_source(cli)["timezone"] == "America/New_York"


def test_week_beside_year_and_month_is_not_a_series_key(cli):
    days = pd.date_range("2023-01-05", periods=104, freq="7D")
    write_table(year=days.year, month=days.month, week=days.isocalendar().week, y=np.arange(104) % 5)
    source = infer_source(cli, "--target=y")
    assert (source["time"], source["series"]) == (["year", "week"], [])


def test_serial_dates_are_found_as_the_time_column(cli):
    write_table(Buchungsdatum=np.arange(45292, 45352), y=np.arange(60) % 5)
    source = infer_source(cli, "--target=y")
    assert (source["time"], source["season_lengths"]) == ("Buchungsdatum", [7])


def test_unix_times_are_found_as_the_time_column(cli):
    times = 1_709_251_200_000 + 3_600_000 * np.arange(60)
    write_table(volume=times // 1000, open_time=times, close_time=times + 3_599_999, y=np.arange(60) % 5)
    assert infer_source(cli, "--target=y")["time"] == "open_time"


def test_error_about_a_unit_does_not_suggest_missing_values(cli):
    write_table(step=np.arange(60), y=[f"{index / 10} °C" for index in range(60)])
    message = cli("init", "t.csv", "--horizon=1", "--target=y", code=2).err
    assert "remove the unit" in message
    assert "missing_values" not in message


def test_error_about_an_option_shows_its_syntax(cli):
    write_table(date=["1/2/2024", "1/3/2024", "1/4/2024"], y=[1, 2, 3])
    assert "day_first=true" in cli("init", "t.csv", "--horizon=1", "--target=y", code=2).err


def test_sales_log_without_zeros_reads_gaps_as_zero(cli):
    counts = np.random.default_rng(0).poisson(1, 90)
    write_table(step=np.flatnonzero(counts), y=counts[counts > 0])
    assert infer_source(cli)["gaps"] == "zero"


def test_table_recipe_suggests_horizon_for_series(cli):
    write_rows("t.csv", generate_sales_rows())
    assert "--horizon" in cli("init", "t.csv", "--target=units").out


@pytest.mark.parametrize("is_regular", [True, False])
def test_table_recipe_suggests_horizon_for_shuffled_rows_only_on_a_regular_grid(cli, is_regular):
    generator = np.random.default_rng(0)
    days = generator.permutation(80 if is_regular else 800)[:80]
    write_table(date=(np.datetime64("2024-01-01") + days).astype(str), y=generator.normal(size=80))
    assert ("--horizon" in cli("init", "t.csv", "--target=y").out) == is_regular
