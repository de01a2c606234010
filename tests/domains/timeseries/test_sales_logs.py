"""Tables as demand planners keep them: without zeros, with respelled keys, or with an unfinished last period."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from trainer_cli.domains.timeseries.continuation import check_known_covariates, read_continued_panel
from trainer_cli.domains.timeseries.detection import omits_zero_rows
from trainer_cli.domains.timeseries.source import TimeSeriesSource
from trainer_cli.errors import InputError

SKU_COUNT = 12
STEP_COUNT = 60


def generate_table(rate, seed=0):
    skus, steps = np.indices((SKU_COUNT, STEP_COUNT)).reshape(2, -1)
    units = np.random.default_rng(seed).poisson(rate, len(steps))
    return pd.DataFrame({"sku": [f"{sku:03}" for sku in skus], "step": steps, "units": units})


def build_source(table, **options):
    table.to_csv("t.csv", index=False)
    return TimeSeriesSource(Path("t.csv"), "units", "step", 2, "sku", season_lengths=[], **options)


def continue_series(source, records):
    encoder = source.fit(np.arange(source.population("numbers").count), "numbers").targets["units"]
    with source.open_columns(records) as columns:
        panel = read_continued_panel(encoder, columns)
    check_known_covariates(encoder, panel, "")
    return panel


@pytest.mark.parametrize("variant", ["returns", "packs", "cancellation", "mostly fast movers"])
def test_omitted_zeros_are_detected(variant):
    table = generate_table(1).query("units > 0").reset_index(drop=True)
    if variant == "packs":
        table["units"] *= np.where(table.sku < "006", 6, 25)
    elif variant == "mostly fast movers":
        table = pd.concat([table.query("sku == '000'"), generate_table(90).query("sku > '000'")])
    else:
        table.loc[[5, 90], "units"] = -1 if variant == "returns" else 0
    assert omits_zero_rows(build_source(table).training_data[1])


@pytest.mark.parametrize("rate", [1, 3, 5, 40])
def test_rows_missing_at_random_are_not_zeros(rate):
    table = generate_table(rate).sample(frac=0.8, random_state=0)
    assert not omits_zero_rows(build_source(table).training_data[1])


def test_known_covariate_that_reveals_sales_is_an_error(cli):
    table = generate_table(0.6)
    table["promo"] = np.random.default_rng(1).integers(2, size=len(table))
    with pytest.raises(InputError, match="'promo' would leak the target"):
        build_source(table.query("units > 0"), gaps="zero", columns={"promo": "known"}).population("numbers")
    assert "would leak" in cli("init", "t.csv", "--horizon=2", "--target=units", "--known=promo", code=2).err
    assert build_source(table, gaps="zero", columns={"promo": "known"}).population("numbers").count == len(table)


def test_covariate_shared_by_all_series_is_filled_from_other_series():
    table = generate_table(0.8)
    holidays = np.random.default_rng(1).integers(2, size=STEP_COUNT)
    table["holiday"] = holidays[table.step]
    _, panel = build_source(table.query("units > 0"), gaps="zero", columns={"holiday": "known"}).training_data
    np.testing.assert_array_equal(panel.values[:, 1], holidays[panel.get_steps(np.arange(len(panel.values)))])


def test_period_skipped_after_the_training_data_is_not_filled_with_zeros():
    source = build_source(generate_table(9), gaps="zero")
    records = [{"sku": "001", "step": 67, "units": 8}]
    with pytest.raises(InputError, match=r"no row from 60, .* to 66"):
        continue_series(source, records)
    panel = continue_series(source, [*records, {"sku": "001", "step": 60, "units": 0}])
    assert panel.values[-8:, 0].tolist() == [0] * 7 + [8]


def test_slow_mover_may_continue_after_steps_without_sales():
    source = build_source(generate_table(0.3).query("units > 0"), gaps="zero")
    assert continue_series(source, [{"sku": "001", "step": 64, "units": 1}]).values[-5:, 0].tolist() == [0, 0, 0, 0, 1]


def test_key_without_its_leading_zeros_continues_its_series():
    panel = continue_series(build_source(generate_table(9)), [{"sku": 7, "step": 60, "units": 8}])
    assert (panel.keys, panel.history_lengths.tolist()) == ([("007",)], [61])


def test_respelled_key_is_an_error_unless_both_spellings_have_the_same_times():
    table = generate_table(9)
    respelled_table = table.assign(sku=table.sku.astype(int).astype(str))
    with pytest.raises(InputError, match=r"sku='000' and the series sku='0' differ only"):
        build_source(pd.concat([table.query("step < 40"), respelled_table.query("step >= 40")])).population("numbers")
    assert len(build_source(pd.concat([table, respelled_table])).training_data[1].keys) == 2 * SKU_COUNT


@pytest.mark.parametrize("promo", ["nein", None])
def test_unknown_category_in_the_horizon_is_an_error(promo):
    table = generate_table(9)
    source = build_source(table.assign(promo=np.where(table.step % 5, "no", "yes")), columns={"promo": "known"})
    with pytest.raises(InputError, match=r"for 61. Use one of \['no', 'yes'\]"):
        continue_series(source, [{"sku": "001", "step": 60, "promo": "No"}, {"sku": "001", "step": 61, "promo": promo}])


@pytest.mark.parametrize(("low_steps", "has_warning"), [([], False), ([59], True), (range(11, 60, 12), False)])
def test_unfinished_last_period_is_reported_unless_the_drop_recurs(cli, low_steps, has_warning):
    table = generate_table(30)
    table.loc[table.step.isin(low_steps), "units"] //= 2
    table.to_csv("t.csv", index=False)
    assert ("period is incomplete" in cli("init", "t.csv", "--horizon=2", "--target=units").err) == has_warning


@pytest.mark.parametrize("last_values", [[70], [0, 0, 0]])
def test_drop_is_reported_in_a_seasonal_series_and_for_placeholder_zeros(cli, last_values):
    values = [40, *[100] * 4, 140, *[100] * 6] * 3 + [40, *[100] * 4, *last_values]
    pd.DataFrame({"month": pd.period_range("2022-01", periods=len(values), freq="M"), "y": values}).to_csv(
        "t.csv", index=False
    )
    assert "of its usual level at 2025-06" in cli("init", "t.csv", "--horizon=2").err


@pytest.mark.parametrize("name_format", ["%Y-%m-%d", "%b-%y", "%Y%m", "%B", "%b %Y", "%G-W%V"])
def test_table_with_a_column_for_each_period_is_named(cli, name_format):
    names = pd.date_range("2025-01-01", periods=12, freq="MS").strftime(name_format)
    pd.DataFrame({"sku": ["a", "b"]} | {name: [3, 4] for name in names}).to_csv("t.csv", index=False)
    assert "table.melt(['sku']" in cli("init", "t.csv", "--horizon=2", code=2).err


@pytest.mark.parametrize("frequency", ["SMS", "SME"])
def test_semi_monthly_dates_are_named(cli, frequency):
    pd.DataFrame({"date": pd.date_range("2024-01-01", periods=48, freq=frequency), "y": range(48)}).to_csv(
        "t.csv", index=False
    )
    assert "two dates in each month" in cli("init", "t.csv", "--horizon=2", code=2).err
