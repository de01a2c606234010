"""Times, gaps and series keys, from a file to a panel and back to the forecast's time columns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_table

from trainer_cli.domains.timeseries.periods import to_iso_weeks, to_week_starts
from trainer_cli.domains.timeseries.source import TimeSeriesSource
from trainer_cli.errors import InputError


def read_series(time="time", **options):
    return TimeSeriesSource(Path("t.csv"), "y", time, 2, **options).training_data


def get_next_times(schema, panel, step_count, series=0):
    steps = panel.first_steps[series] + panel.history_lengths[series] + np.arange(step_count)
    return schema.format_steps(steps, panel.phases[[series] * step_count])


def fit_encoder(time="time", **options):
    source = TimeSeriesSource(Path("t.csv"), "y", time, 2, **options)
    return source.fit(np.arange(source.population("numbers").count), "numbers").targets["y"]


@pytest.mark.parametrize(
    ("frequency", "start", "season_lengths"),
    [
        ("15min", "2024-02-28 00:05", [96, 672]),
        ("D", "2024-02-01", [7]),
        ("B", "2024-02-01", [5]),
        ("bh", "2024-02-01 09:00", [8, 40]),
        ("W-SUN", "2020-01-05", [52]),
        ("4W-WED", "2020-01-01", [13]),
        ("MS", "1950-01-01", [12]),
        ("ME", "1950-01-31", [12]),
        ("BME", "1950-01-31", [12]),
        ("QE-NOV", "1950-02-28", [4]),
        ("YS", "1800-01-01", []),
    ],
)
def test_forecast_times_continue_pandas_date_range(frequency, start, season_lengths):
    times = pd.date_range(start, periods=212, freq=frequency).astype(str)
    write_table(time=times[:200], y=np.arange(200))
    schema, panel = read_series()
    assert panel.has_target.all()
    assert get_next_times(schema, panel, 12) == {"time": times[200:].tolist()}
    assert schema.frequency.list_season_lengths() == season_lengths


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"time": [10, 20, 30]}, {"time": [40]}),
        ({"time": [202311, 202312, 202401]}, {"time": [202402]}),
        ({"time": [2023.5, 2023.75, 2024.0]}, {"time": [2024.25]}),
        ({"year": [2023] * 3, "month": ["Oct", "Nov", "December"]}, {"year": [2024], "month": [1]}),
        ({"year": [2023] * 3, "quarter": ["Q2", "Q3", "Q4"]}, {"year": [2024], "quarter": [1]}),
        ({"year": [2024] * 3, "month": [2] * 3, "day": [27, 28, 29]}, {"year": [2024], "month": [3], "day": [1]}),
        ({"date": ["2024-01-31"] * 3, "hour": [21, 22, 23]}, {"date": ["2024-02-01"], "hour": [0]}),
        (
            {"date": ["2024-01-30", "2024-01-31", "2024-01-31"], "hour": [24, 8, 16]},
            {"date": ["2024-01-31"], "hour": [24]},
        ),
        ({"year": [2020] * 3, "week": [50, 51, 52]}, {"year": [2020], "week": [53]}),
        ({"year": [2024] * 3, "week": [50, 51, 52]}, {"year": [2025], "week": [1]}),
        ({"time": [202352, 202401, 202402]}, {"time": [202403]}),
        ({"week": [202410, 202411, 202412]}, {"week": [202413]}),
        ({"time": ["1/1/2023", "7/1/2023", "1/1/2024"]}, {"time": ["2024-07-01"]}),
        ({"time": ["1/1/2023", "1/7/2023", "1/1/2024"]}, {"time": ["2024-07-01"]}),
        ({"Buchungsdatum": [45292, 45323, 45352]}, {"Buchungsdatum": ["2024-04-01"]}),
        ({"date": [45292.875, 45292.91667, 45292.95833]}, {"date": ["2024-01-02 00:00:00"]}),
        ({"step": [45292, 45293, 45294]}, {"step": [45295]}),
        ({"time": [1704067200, 1706745600, 1709251200]}, {"time": [1711929600]}),
        ({"time": [1704067200000, 1706745600000, 1709251200000]}, {"time": [1711929600000]}),
    ],
)
def test_forecast_times_use_the_table_time_columns(columns, expected):
    write_table(**columns, y=[1, 2, 3])
    assert get_next_times(*read_series(list(columns)), 1) == expected


@pytest.mark.parametrize(
    ("frequency", "label_format"),
    [("MS", label_format) for label_format in ("%b-%y", "%m/%Y", "%m.%Y", "0%m.%Y", "%Y.%m", "%YM%m")]
    + [("W-MON", label_format) for label_format in ("%G-W%V", "%G-%V", "KW %V/%G", "%V.%G")],
)
def test_period_labels_are_read_as_their_first_day(frequency, label_format):
    times = pd.date_range("2019-07-01", periods=102, freq=frequency)
    write_table(time=times[:100].strftime(label_format), y=np.arange(100))
    schema, panel = read_series()
    assert panel.values[:, 0].tolist() == list(range(100))
    assert get_next_times(schema, panel, 2) == {"time": times[100:].astype(str).tolist()}


def test_iso_weeks_match_pandas():
    times = pd.DatetimeIndex(np.random.default_rng(0).integers(-3 * 10**9, 4 * 10**9, 5000).astype("datetime64[s]"))
    years, weeks = to_iso_weeks(times.asi8)
    np.testing.assert_array_equal(np.stack([years, weeks], 1), times.isocalendar()[["year", "week"]].astype(int))
    mondays = times.normalize() - pd.to_timedelta(times.day_of_week, "D")
    np.testing.assert_array_equal(to_week_starts(years, weeks), mondays.as_unit("s").asi8)


@pytest.mark.parametrize(("time_type", "expected"), [("date", "2024-01-04"), ("integer", 45295)])
def test_time_type_resolves_serial_numbers(time_type, expected):
    write_table(time=[45292, 45293, 45294], y=[1, 2, 3])
    assert get_next_times(*read_series(time_type=time_type), 1) == {"time": [expected]}


@pytest.mark.parametrize("training_dates", [["2024-01-01", "2024-02-01"], [45292, 45323], ["Jan-24", "Feb-24"]])
@pytest.mark.parametrize("later_date", ["2024-03-01", 45352])
def test_later_rows_may_have_dates_or_serial_numbers(training_dates, later_date):
    write_table(date=training_dates, y=[1, 2])
    schema, panel = read_series("date")
    with TimeSeriesSource(Path("t.csv"), "y", "date", 2).open_columns([{"date": later_date, "y": 3}]) as columns:
        assert schema.read_panel(columns).first_steps == panel.first_steps + 2


@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
@pytest.mark.parametrize("has_offsets", [True, False])
def test_hourly_series_is_contiguous_across_daylight_saving(start, has_offsets):
    times = pd.date_range(start, periods=61, freq="h", tz="Europe/Berlin")
    time_strings = (times if has_offsets else times.tz_localize(None)).astype(str)
    write_table(time=time_strings[:60], y=np.arange(60))
    schema, panel = read_series(timezone=None if has_offsets else "Europe/Berlin")
    assert panel.values[:, 0].tolist() == list(range(60))
    assert get_next_times(schema, panel, 1) == {"time": [time_strings[60]]}


@pytest.mark.parametrize("zone", ["Europe/Berlin", "UTC"])
def test_local_midnights_are_daily_across_daylight_saving(zone):
    times = pd.date_range("2024-03-20", periods=20, freq="D", tz="Europe/Berlin").tz_convert(zone)
    write_table(time=times.astype(str), y=np.arange(20))
    schema, panel = read_series()
    assert schema.frequency.format_step() == "1 day"
    assert panel.values[:, 0].tolist() == list(range(20))


@pytest.mark.parametrize("frequency", ["6h", "D", "MS"])
@pytest.mark.parametrize("has_offsets", [True, False])
def test_long_steps_use_local_time(frequency, has_offsets):
    times = pd.date_range("2024-03-01", periods=150, freq=frequency)
    time_strings = (times.tz_localize("Europe/Berlin") if has_offsets else times).astype(str)
    write_table(time=time_strings[:20], y=np.arange(20))
    schema, panel = read_series(timezone=None if has_offsets else "Europe/Berlin")
    assert get_next_times(schema, panel, 130) == {"time": times[20:].astype(str).tolist()}


def test_panel_is_not_padded_to_its_longest_series():
    write_table(key=[0] * 500 + list(range(1, 501)), time=[*range(500), *range(500)], y=np.arange(1000))
    assert read_series(series="key")[1].values.shape == (1000, 1)


def test_covariate_keeps_only_its_most_frequent_categories():
    categories = [f"c{index}" for index in range(10_005)] + ["frequent"] * 2
    write_table(time=range(len(categories)), y=np.arange(len(categories)) % 7, event=categories)
    schema, _ = read_series(columns={"event": "past"}, categorical=["event"])
    (covariate,) = schema.covariates
    assert len(covariate.categories) == 10_000
    assert "frequent" in covariate.categories


def test_each_weekly_series_keeps_its_weekday():
    dates = ["2024-01-01", "2024-01-08", "2024-01-05", "2024-01-12"]
    write_table(key=["a", "a", "b", "b"], time=dates, y=[1, 2, 3, 4])
    schema, panel = read_series(series="key")
    assert [get_next_times(schema, panel, 1, series)["time"] for series in (0, 1)] == [["2024-01-15"], ["2024-01-19"]]


@pytest.mark.parametrize(
    ("gaps", "expected"), [("missing", [1, np.nan, 3, np.nan, 5, 7, 8]), ("zero", [1, 0, 3, np.nan, 5, 7, 8, 0, 0, 0])]
)
def test_gap_policy_applies_to_absent_rows_but_not_to_empty_values(gaps, expected):
    write_table(key=list("ababaa"), time=[5, 2, 1, 1, 4, 3], y=[5, 8, 1, 7, "", 3])
    _, panel = read_series(series="key", gaps=gaps)
    np.testing.assert_array_equal(panel.values[:, 0], expected)


def test_zero_filled_rows_repeat_the_previous_covariates():
    write_table(time=[1, 2, 4], y=[1, 2, 3], price=[5, 6, 7])
    _, panel = read_series(gaps="zero", columns={"price": "known"})
    assert panel.values[:, 1].tolist() == [5, 6, 6, 7]


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        (["2024-01-01", "2024-01-02", "2024-01-02"], {}, r"data row 3 .* 2024-01-02 is a duplicate of data row 2"),
        (["2024-01-01", "", "2024-01-03"], {}, r"data row 2 .*'' is not a time"),
        ([f"2024-01-01 {hour:02}:00" for hour in range(9)] + ["2024-01-01 09:17"], {}, "does not fit the time step"),
        ([1, 2, 3, 10**9], {}, "4 rows span 1,000,000,000 steps"),
        ([202351, 202352, 202353], {}, "'202353' is not an ISO 8601 week"),
        ([f"{month:02}/2024" for month in range(8, 14)], {}, "'13/2024' is not a month and a year"),
        (["2009-10", "2010-11", "2011-12"], {}, "is a fiscal year"),
        (["Jan-30", "Jan-31", "Feb-01", "Feb-02"], {}, "may be a day with no year"),
        (["1/1/2024", "2/1/2024", "3/1/2024"], {}, "is ambiguous"),
        ([45292, 45293, 45294], {}, "Set the source's `time_type` to date or integer"),
        (["2024-01-01", "2024-01-02", "Total"], {}, "contains the totals"),
        (["2024-01-01", "2024-01-02", "soon"], {}, r"missing_values: \{time: \[soon\]\}`\.$"),
        ([1, 2, 3], {"columns": {"x": "static"}}, "the column is static"),
        ([1, 2, 3], {"columns": {"y": "known"}}, "'y' is in more than one"),
    ],
)
def test_invalid_series_is_an_input_error(times, options, message):
    write_table(time=times, y=np.arange(len(times)), x=np.arange(len(times)))
    with pytest.raises(InputError, match=message):
        read_series(**options)


@pytest.mark.parametrize(("amplitude", "expected"), [(3, [12]), (0, [])])
def test_season_of_an_integer_time_is_detected(amplitude, expected):
    noise = np.random.default_rng(0).normal(size=300)
    write_table(time=np.arange(300), y=noise.cumsum() / 3 + amplitude * np.sin(np.arange(300) * np.pi / 6))
    assert fit_encoder().season_lengths == expected
