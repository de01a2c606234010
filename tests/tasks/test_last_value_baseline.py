"""Under a time split, regression is compared with each series' last training value."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_table, write_table_config

from trainer_cli.data.time_split_summary import find_time_series
from trainer_cli.domains.tabular.source import TableSource


@pytest.mark.parametrize(("city_count", "name"), [(4, "the last value of each city"), (1, "the last value")])
def test_last_value_baseline_matches_pandas(cli, city_count, name):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        [(city, month) for city in "abcd"[:city_count] for month in range(40)], columns=["city", "period"]
    )
    frame["listings"] = generator.normal(size=len(frame)).round(3)
    frame["y"] = generator.normal(1, size=len(frame)).cumsum().round(2)
    frame.to_csv("t.csv", index=False)
    write_table_config("regression", source={"columns": {"period": "number"}}, split={"time": "period"})
    output = cli("train", "--num-passes=1").out
    last_values = frame[frame.period == 29].set_index("city").y
    held_out_rows = frame[frame.period >= 30]
    expected_mae = (held_out_rows.y - held_out_rows.city.map(last_values)).abs().mean()
    assert cli("eval", "--json").json["last_value_baseline"]["mae"] == pytest.approx(expected_mae, rel=1e-5)
    assert f"baseline, {name}  mae" in output
    assert f"is not lower than that of the baseline that repeats {name} (" in output
    assert f"has not trained on the newest {len(held_out_rows)} rows" in output


@pytest.mark.parametrize("seed", range(3))
def test_feature_that_makes_times_unique_by_chance_is_not_a_series(seed):
    generator = np.random.default_rng(seed)
    days = np.sort(generator.integers(0, 400, 2000))
    write_table(day=days, built=generator.integers(1900, 2000, 2000), y=generator.normal(size=2000))
    table = TableSource(Path("t.csv"), "y").get_labelled_table("numbers")
    assert find_time_series(table.get_population(), ["day"], {"built": "number"}).columns == []
