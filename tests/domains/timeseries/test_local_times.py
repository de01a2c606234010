"""Daylight saving time, opening hours and fiscal periods."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_table

from trainer_cli.domains.timeseries.source import TimeSeriesSource
from trainer_cli.errors import InputError

TIMEZONE = "Europe/Berlin"


def build_source(time="time", **options):
    return TimeSeriesSource(Path("t.csv"), "y", time, 2, **options)


def list_next_times(schema, panel, step_count):
    return schema.format_steps(panel.end_steps[0] + np.arange(step_count), panel.phases[[0] * step_count])["time"]


def generate_opening_hours(start, end, saturday_hours=()):
    times = pd.date_range(start, end, freq="h", tz=TIMEZONE)
    is_open = (times.day_of_week < 5) & times.hour.isin(range(8, 18))
    return times[is_open | ((times.day_of_week == 5) & times.hour.isin(saturday_hours))]


@pytest.mark.parametrize("frequency", ["h", "30min"])
def test_repeated_hour_is_ordered_in_ascending_and_descending_series(frequency):
    times = pd.date_range("2024-10-26 20:00", periods=30, freq=frequency, tz=TIMEZONE).tz_localize(None).astype(str)
    write_table(meter=["a"] * 30 + ["b"] * 30, time=[*times, *times[::-1]], y=[*range(30), *range(29, -1, -1)])
    _, panel = build_source(series="meter", timezone=TIMEZONE).training_data
    assert panel.values[:, 0].tolist() == [*range(30)] * 2


@pytest.mark.parametrize(
    ("format_times", "timezone", "format_expected_times"),
    [
        (lambda times: times.astype(str), None, lambda times: times.tz_localize(None).astype(str)),
        (lambda times: times.astype(str), TIMEZONE, None),
        (lambda times: times.tz_localize(None).astype(str), TIMEZONE, None),
        (lambda times: times.tz_convert("UTC").astype(str), TIMEZONE, lambda times: times.astype(str)),
        (lambda times: times.as_unit("s").asi8, TIMEZONE, None),
    ],
)
def test_opening_hours_follow_the_local_clock(format_times, timezone, format_expected_times):
    times = generate_opening_hours("2024-03-11", "2024-11-01")
    write_table(time=format_times(times[:300]), y=np.arange(300))
    schema, panel = build_source(timezone=timezone).training_data
    expected_times = (format_expected_times or format_times)(times[300:]).tolist()
    assert panel.has_target.all()
    assert schema.frequency.list_season_lengths() == [10, 50]
    assert list_next_times(schema, panel, len(expected_times)) == expected_times


def test_opening_hours_may_differ_by_weekday():
    times = generate_opening_hours("2024-05-06", "2024-07-01", range(9, 13)).tz_localize(None).astype(str)
    write_table(time=times[:300].delete(range(54, 64)), y=np.arange(290))
    schema, panel = build_source().training_data
    assert list_next_times(schema, panel, 100) == times[300:400].tolist()
    assert schema.frequency.list_season_lengths() == [54]


def test_slots_that_sparse_rows_omit_are_kept():
    times = generate_opening_hours("2024-05-06", "2024-06-03").tz_localize(None).astype(str)
    times = times[np.random.default_rng(0).random(200) < 0.4]
    write_table(time=times, y=np.ones(len(times)))
    assert len(build_source(gaps="zero").training_data[0].frequency.week_slots) == 50


def test_offsets_in_later_input_must_match_the_timezone():
    write_table(time=pd.date_range("2024-10-26", periods=20, freq="h").astype(str), y=np.arange(20))
    source = build_source(timezone=TIMEZONE)
    time_format = source.training_data[0].time_format

    def read_time(text):
        with source.open_columns([{"time": text}]) as columns:
            return time_format.read_times(columns, np.zeros(1, np.int64))[0]

    for text in ("2024-10-27T02:00:00+02:00", "2024-10-27T02:00:00+01:00"):
        assert read_time(text) == pd.Timestamp(text).timestamp()
    with pytest.raises(InputError, match="is not in the source's `timezone: Europe/Berlin`"):
        read_time("2024-10-27T05:00:00Z")
    assert time_format.format_time(read_time("2024-10-26 02:00")) == "2024-10-26 02:00:00"


def test_holiday_does_not_misalign_the_check_for_an_unfinished_period(cli):
    days = pd.bdate_range("2024-01-01", periods=101).delete(97)
    write_table(time=days.astype(str), y=np.array([21, 100, 100, 100, 100])[days.day_of_week])
    assert "period is incomplete" not in cli("init", "t.csv", "--horizon=2").err


@pytest.mark.parametrize(
    "times",
    [
        ["2009-P01", "2009-P02", "2009-P03"],
        ["Q1 FY09", "Q2 FY09", "Q3 FY09"],
        ["FY2009", "FY2010", "FY2011"],
        ["2016-03-26", "2016-06-25", "2016-09-24", "2016-12-31", "2017-04-01", "2017-07-01"],
        ["2015-01-24", "2015-02-21", "2015-03-28", "2015-04-25", "2015-05-23", "2015-06-27"],
    ],
)
def test_fiscal_periods_get_a_hint_about_a_counter(times):
    write_table(time=times, y=np.arange(len(times)))
    with pytest.raises(InputError, match="number the periods consecutively"):
        _ = build_source().training_data
