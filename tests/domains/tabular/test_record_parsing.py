"""The Python parser of in-memory rows returns the results of DuckDB's expressions, which parse files."""

import datetime
import math
import random

import duckdb
import numpy as np
import pytest
from helpers import read_table, write_table
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_cli.data.tables import cell_parsing
from trainer_cli.data.tables.value_formats import (
    NON_VALUE_MARKERS,
    VALUE_FORMATS,
    build_parse_sql,
    build_unit_sql,
    build_utc_offset_sql,
)
from trainer_cli.domains.tabular import record_columns
from trainer_cli.domains.tabular.source import TableSource
from trainer_cli.errors import InputError

NUMBERS = [
    "0",
    "-7",
    "1.5",
    "1,5",
    "1,234",
    "1.234",
    "1,234.50",
    "1.234,50",
    "1 234",
    "1'234",
    "12,34,567",
    ".5",
    "1e-3",
]
NUMBERS += ["38:07", "1:02:03.5", "1e999", "nan", "-", " -  "]
NUMBERS += ["2 days 03:37:35", "-1 day, 3:00:00.5", "3 days"]
NUMBER_TEMPLATES = ["{}", "{}", "${}", "{} €", "-£{}", "({})", "{}-", "\u2212{}", "{}%", " {} ", "+{}", "{}\u00a0%"]
NUMBER_TEMPLATES += ["CHF {}", "{} zł", "Fr. {}.-", "R${}"]
DATE_FORMATS = ["%Y-%m-%d", "%Y/%-m/%-d", "%Y.%m.%d", "%Y%m%d", "%Y-%m", "%m/%d/%Y", "%-d/%-m/%y", "%d-%m-%Y"]
DATE_FORMATS += ["%d.%m.%Y", "%d. %m. %Y", "%d.%m.%y", "%b %d, %Y", "%-d %B %Y", "%d-%b-%y", "%B %-dth %Y", "%b %Y"]
DATE_FORMATS += ["%Y-Q3", "q1 %Y", "%Y%m%d.0", ""]
TIME_FORMATS = ["", "", " %H:%M", "T%H:%M:%S", " %H:%M:%S.%f", " %-I:%M %p", " %I:%M:%Sp.m.", " 24:00", "T%H%M%S"]
ZONES = ["", "", "", "Z", " UTC", "+02:00", " -0530", " EST", " GMT+01", "UTC", " "]
MUTATION_CHARACTERS = "0123456789 .,:-+/_eT$%\t\n\u00a0\u0663"


def generate_number(rng):
    return rng.choice(NUMBER_TEMPLATES).format(rng.choice(NUMBERS))


def generate_date(rng):
    time = datetime.datetime(1950, 1, 1) + datetime.timedelta(seconds=rng.uniform(0, 2.8e9))
    time_format = rng.choice(TIME_FORMATS)
    return time.strftime(rng.choice(DATE_FORMATS) + time_format) + (rng.choice(ZONES) if time_format else "")


def generate_raw_values(generate_value, value_count):
    """Return strings, half of which have up to three characters replaced, inserted or deleted."""
    rng = random.Random(0)
    raw_values = []
    for _ in range(value_count):
        raw_value = generate_value(rng)
        for _ in range(rng.choice([0, 0, 0, 1, 1, 3])):
            index = rng.randrange(len(raw_value) + 1)
            raw_value = (
                raw_value[:index] + rng.choice(["", *MUTATION_CHARACTERS]) + raw_value[index + rng.randrange(2) :]
            )
        raw_values.append(raw_value)
    return raw_values


def find_mismatches(raw_values, expressions, parse_value):
    """Return the values on which DuckDB's `expressions` differ from `parse_value`, with both results."""
    query = f"SELECT {', '.join(expressions)} FROM (SELECT unnest(string_split(?, chr(1))) AS cell)"
    expected_rows = duckdb.connect().execute(query, ["\x01".join(raw_values)]).fetchall()
    results = zip(raw_values, map(parse_value, raw_values), expected_rows, strict=True)
    return [
        (raw_value, row, expected) for raw_value, row, expected in results if not all(map(is_same_value, row, expected))
    ]


def is_same_value(value, expected):
    return value == expected or (value != value and expected != expected)


@pytest.mark.parametrize("value_count", [3000, pytest.param(300_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("value_type", "generate_value", "parse_value"),
    [("number", generate_number, cell_parsing.parse_number), ("date", generate_date, cell_parsing.parse_date)],
)
def test_value_parses_as_in_duckdb(value_type, generate_value, parse_value, value_count):
    raw_values = generate_raw_values(generate_value, value_count)
    expressions = [build_parse_sql(value_type, value_format, "cell") for value_format in VALUE_FORMATS[value_type]]
    assert find_mismatches(raw_values, expressions, parse_value) == []
    assert sum(parse_value(raw_value) != (None, None) for raw_value in raw_values) > value_count / 3


def test_unit_is_detected_as_in_duckdb():
    raw_values = generate_raw_values(generate_number, 1000)
    assert (
        find_mismatches(raw_values, [build_unit_sql("cell")], lambda raw_value: [cell_parsing.get_unit(raw_value)])
        == []
    )


def test_utc_offset_parses_as_in_duckdb():
    expression = f"coalesce({build_utc_offset_sql('cell')}, 'nan')::DOUBLE"
    raw_values = generate_raw_values(generate_date, 1000)
    assert find_mismatches(raw_values, [expression], lambda raw_value: [cell_parsing.parse_utc_offset(raw_value)]) == []


@pytest.fixture
def source_and_spec():
    write_table(
        price=["$1,200.50", "$3", "", "$40.25"] * 3,
        weight=["1,5", "2", "30", "1.000,25"] * 3,
        sold=[f"1{month}/0{month}/2020 0{month}:00" for month in (3, 4, 5)] * 4,
        seen=[f"2020-0{month}-01T10:00:00Z" for month in (1, 2, 3)] * 4,
        city=["a", "B", "7", ""] * 3,
        label=["p", "q"] * 6,
    )
    options = {"missing_values": {"weight": [30], "city": ["b"]}}
    return TableSource("t.csv", "label", **options), read_table("t.csv", **options)[0]


@pytest.mark.parametrize("example_count", [3, pytest.param(150, marks=pytest.mark.slow)])
def test_rows_encode_as_in_duckdb(source_and_spec, monkeypatch, example_count):
    """A column's format is inferred from all its values and, if it is ambiguous, from the other columns."""
    source, spec = source_and_spec
    missing = st.sampled_from([None, math.nan, *NON_VALUE_MARKERS])
    numbers = st.sampled_from(NUMBERS[:8]) | st.sampled_from([30, 30.0, 5.125, np.float32(0.1)]) | st.floats(-9, 9)
    prices = numbers | st.sampled_from(NUMBERS[:8]).map("${}".format) | missing
    dates = st.sampled_from(["03/04/2021", "13/04/2021", "4/13/21", 20210403, datetime.date(2021, 4, 3)]) | missing
    times = st.sampled_from(["2021-04-03 23:00+05:30", "3 Apr 2021 1:05 pm EST", "04/03/2021", None])
    categories = st.sampled_from([None, "A ", "b", 7, 7.0, 1e16, True, "n/a", "new"])
    columns = {"Price": prices, "weight": numbers, "sold": dates, "seen": times, "city": categories}
    rows = st.fixed_dictionaries(columns, optional={"unused": numbers | dates})

    def encode_rows(items):
        try:
            return source.from_items(items, spec).arrays["input"].tolist()
        except InputError:
            return None

    @settings(max_examples=example_count)
    @given(st.lists(rows, min_size=1, max_size=3))
    def compare_paths(items):
        with monkeypatch.context() as patch:
            patch.setattr(record_columns, "_MAX_CELLS", 0)
            expected = encode_rows(items)
        with monkeypatch.context() as patch:
            if expected is not None:
                patch.setattr(duckdb, "connect", None)
            assert encode_rows(items) == expected

    compare_paths()


def test_single_row_encoding_matches_batch_encoding(source_and_spec):
    source, spec = source_and_spec
    rng = random.Random(0)
    for _ in range(200):
        row = {
            "price": rng.choice([None, f"${rng.uniform(0, 2000):,.2f}", rng.uniform(-1e4, 1e4), 1e30]),
            "weight": rng.choice(["NA", 30, rng.randrange(2000)]),
            "sold": rng.choice(
                [None, "9999-12-31", f"{rng.randint(1, 28)}/{rng.randint(1, 12)}/{rng.randint(1950, 2030)} 7:31"]
            ),
            "seen": rng.choice([None, "2021-04-03 23:00-05:30"]),
            "city": rng.choice([None, "A", "007", "new"]),
        }
        expected = source.from_items([row, row], spec).arrays["input"][:1]
        assert source.from_items([row], spec).arrays["input"].tolist() == expected.tolist()
