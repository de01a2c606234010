"""Properties of the table parsers: each consumes the full value, and the reader accounts for every line and column."""

import datetime
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import read_table, write_rows, write_table
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainer_cli import InputError
from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.data.tables.value_formats import build_parse_sql, build_utc_offset_sql
from trainer_cli.domains.tabular import source as table_source

EPOCH = datetime.datetime(1970, 1, 1)
DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%d %b %Y", "%B %d, %Y", "%d-%b-%Y"]
TIME_FORMATS = [" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", " %I:%M%p", " %I:%M:%S.%f %p"]
TIMESTAMP_FORMATS = [
    *(date + time + zone for date in DATE_FORMATS for time in TIME_FORMATS for zone in ("", " UTC", "+02:00", " EST")),
    *("%Y-%m-%dT%H:%M:%SZ", "%Y%m%d%H%M%S", "%Y%m%dT%H%M"),
]
NUMBER_FORMATTERS = [
    "{:.2f}".format,
    "{:,.2f}".format,
    "${:,.2f}".format,
    "{:.12e}".format,
    lambda value: f"({-value:,.2f})" if value < 0 else f"{value:.2f}",
    lambda value: f"{-value:,.2f}-" if value < 0 else f"{value:.2f}",
]
MINUTE_TIMESTAMPS = st.datetimes(datetime.datetime(1950, 1, 1), datetime.datetime(2090, 1, 1)).map(
    lambda timestamp: timestamp.replace(second=0, microsecond=0)
)
SUFFIXES = st.text("bcdfghjkmnqvwx", min_size=1, max_size=4).map(" {}".format)
FEW_EXAMPLES = settings(max_examples=8, derandomize=True, deadline=None)


def evaluate_expression(expression, raw_values):
    with closing(RawTable("t").read_records([{"cell": raw_value} for raw_value in raw_values])) as table:
        return table.fetch_expression(f"coalesce({expression}, 'nan')::DOUBLE", range(len(raw_values)))


def parse_raw_values(value_type, raw_values):
    return evaluate_expression(
        build_parse_sql(value_type, "." if value_type == "number" else "day_first", "c0"), raw_values
    )


@FEW_EXAMPLES
@given(MINUTE_TIMESTAMPS, SUFFIXES)
@example(datetime.datetime(2023, 3, 1, 15, 15), " x")
@example(datetime.datetime(2023, 3, 1, 0, 15), " x")
def test_timestamps_round_trip_and_trailing_text_is_rejected(timestamp, suffix):
    raw_values = [timestamp.strftime(timestamp_format) for timestamp_format in TIMESTAMP_FORMATS]
    days, suffixed_days = parse_raw_values(
        "date", raw_values + [raw_value + suffix for raw_value in raw_values]
    ).reshape(2, -1)
    expected = pytest.approx((timestamp - EPOCH) / datetime.timedelta(days=1), abs=1e-7)
    assert [raw_value for raw_value, value in zip(raw_values, days, strict=True) if value != expected] == []
    assert np.isnan(suffixed_days).all()


@FEW_EXAMPLES
@given(st.integers(-(10**9), 10**9), SUFFIXES)
def test_numbers_and_durations_round_trip_and_trailing_text_is_rejected(integer, suffix):
    hours, seconds = divmod(abs(integer), 3600)
    raw_values = [format_number(integer / 100) for format_number in NUMBER_FORMATTERS]
    raw_values.append(f"{hours}:{seconds // 60:02}:{seconds % 60:02}")
    values, suffixed_values = parse_raw_values(
        "number", raw_values + [raw_value + suffix for raw_value in raw_values]
    ).reshape(2, -1)
    assert values.tolist() == pytest.approx([integer / 100] * len(NUMBER_FORMATTERS) + [abs(integer) / 86400])
    assert np.isnan(suffixed_values).all()


def test_end_of_day_is_midnight_of_next_day():
    raw_values = ["24:00", "1970-01-01 24:00", "01/01/1970 24:00:00", "19700102", "19700102.0"]
    assert parse_raw_values("date", raw_values).tolist() == [1] * len(raw_values)


def test_time_range_is_not_a_time_with_offset():
    assert np.isnan(parse_raw_values("date", ["08:00-12:00"])).all()


def test_utc_offset_is_read_after_any_time():
    raw_values = ["2023-03-01 03:15 PM EST", "1 Mar 2023 15:15 GMT+05:30", "2023-03-01T15:15Z"]
    assert evaluate_expression(build_utc_offset_sql("c0"), raw_values).tolist() == [-5, 5.5, 0]


@settings(FEW_EXAMPLES, max_examples=15)
@given(
    st.lists(st.sampled_from(["a b", '"a b', 'a b"', '"a" b', 'a "b"']), min_size=2, max_size=8), st.sampled_from("\t,")
)
@example(["a", '"b', "c", 'd"', "e"], "\t")
def test_literal_quotes_preserve_row_count_or_raise_error(texts, separator):
    path = Path("t.txt")
    path.write_text(f"text{separator}n\n" + "".join(f"{text}{separator}{index}\n" for index, text in enumerate(texts)))
    with closing(RawTable("t")) as table:
        table.read_files([path], ReadOptions(quote=False))
        assert table.read_strings("text", range(table.row_count)).tolist() == texts
    with closing(RawTable("t")) as table:
        try:
            outcome = table.read_files([path], ReadOptions(separator=separator, header=True)).row_count
        except InputError as error:
            outcome = str(error)
    assert outcome == len(texts) or "`quote: false`" in outcome


def test_quoted_line_breaks_are_one_row():
    _, batch = read_table(write_rows("t.tsv", [["x", "label"], ["a\nb", "p"], ['say "c"', "q"]], "\t"))
    assert len(batch["id"]) == 2


COLUMN_FORMATTERS = {
    "number": lambda index: index * 7 % 23 / 4,
    "category": lambda index: "abc"[index % 3],
    "date": lambda index: f"2020-01-{index % 28 + 1:02}",
    "vector": lambda index: [index, index % 5],
    "duration": lambda index: f"{index * 3}:07:00",
    "key": lambda index: f"k{index}",
    "sentence": lambda index: f"a note about case {index}",
    "empty": lambda index: "",
}


@settings(FEW_EXAMPLES, max_examples=3)
@given(st.lists(st.sampled_from(list(COLUMN_FORMATTERS)), unique=True))
@example(list(COLUMN_FORMATTERS))
def test_every_column_changes_the_tensors_or_is_listed_as_excluded(capsys, names):
    rows = [[index % 4, *(COLUMN_FORMATTERS[name](index) for name in names), "pq"[index // 20]] for index in range(40)]
    spec, batch = read_table(write_rows("t.csv", [["x", *names, "label"], *rows]))
    messages = capsys.readouterr().err
    for name in names:
        feature_indices = list(spec.get_column_ranges().get(name, ()))
        assert batch["input"][:, feature_indices].diff(dim=0).any() or f"{name} (" in messages


def test_single_row_fast_path_matches_general_path(monkeypatch):
    write_table(
        n=[1.5, 2, 30, ""] * 3,
        d=[f"2020-0{month}-1{month} 0{month}:00" for month in (1, 2, 3)] * 4,
        c=["a", "B", "7", ""] * 3,
        label=["p", "q"] * 6,
    )
    options = {"missing_values": {"n": [30], "c": ["b"]}}
    spec, _ = read_table("t.csv", **options)
    source = table_source.TableSource(Path("t.csv"), "label", **options)
    numbers = (
        st.sampled_from([None, "", 30, 30.0, "30.0", "2", "1.250", ".."]) | st.floats(-50, 50) | st.integers(-9, 9)
    )
    dates = (
        st.none()
        | MINUTE_TIMESTAMPS
        | st.builds(format, MINUTE_TIMESTAMPS, st.sampled_from(["%Y-%m-%d", "%Y-%m-%d %I:%M:%S %p", "%Y%m%d"]))
    )
    categories = st.sampled_from([None, "", "A ", "b", 7, "7.0", "n/a", "new"])

    @settings(FEW_EXAMPLES, max_examples=6)
    @given(st.fixed_dictionaries({"n": numbers, "d": dates, "c": categories}))
    @example({"n": 30, "d": "2020-01-11 15:00:00", "c": "a"})
    @example({"n": "2.5", "d": "2020-01-11", "c": 7})
    def compare_paths(item):
        actual = source.from_items([item], spec)[0]["input"]
        with monkeypatch.context() as patch:
            patch.setattr(table_source, "build_record_columns", lambda *_: None)
            torch.testing.assert_close(actual, source.from_items([item], spec)[0]["input"], rtol=0, atol=0)

    compare_paths()
