"""Column types, value formats, missing and sentinel values, units and total rows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    generate_uniform_columns,
    load_test_config,
    read_table,
    write_rows,
    write_table,
    write_table_config,
)
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import CUSTOMER_ROWS

from trainer_cli import InputError
from trainer_cli.domains.tabular.source import TableSource

SALES_HEADER = ["plan", "seats", "revenue"]
_generator = np.random.default_rng(0)
SALES_ROWS = [
    [plan, int(_generator.integers(1, 9)), round(_generator.uniform(50, 500), 2)] for plan in "AB" for _ in range(30)
]


def build_total_row(label, rows):
    return [label, "", round(sum(row[2] for row in rows), 2)]


PLAN_A = SALES_ROWS[:30]
PLAN_B = SALES_ROWS[30:]
TOTAL_LAYOUTS = {
    "subtotals below": [*PLAN_A, build_total_row("A Total", PLAN_A), *PLAN_B, build_total_row("B Total", PLAN_B)],
    "subtotals above": [build_total_row("Subtotal", PLAN_A), *PLAN_A, build_total_row("Subtotal", PLAN_B), *PLAN_B],
    "before an average": [*SALES_ROWS, build_total_row("Total", SALES_ROWS), ["Average", 4, 270]],
    "before a footer": [*SALES_ROWS, build_total_row("", SALES_ROWS), ["Source: an export", "", ""]],
    "first row": [build_total_row("All", SALES_ROWS), *SALES_ROWS],
}


@pytest.fixture
def sales_run(cli, shared_directory):
    """A run on sales with a category named "Total loss", which is not a total."""

    def train_run():
        write_rows("t.csv", [SALES_HEADER, *SALES_ROWS, ["Total loss", 3, 900], ["Total loss", 2, 70]])
        write_table_config("regression", target="revenue")
        assert "far outside" not in cli("train", "--num-passes=1").err

    shared_directory("sales", train_run)


def test_column_types_are_inferred_and_exclusions_are_logged(capsys):
    rows = [["", "zip", "note", "empty", *CUSTOMER_ROWS[0]]]
    rows += [
        [index, f"0{index % 4}100", f"called on day {index}", "", *row] for index, row in enumerate(CUSTOMER_ROWS[1:])
    ]
    _, batch = read_table(write_rows("t.csv", rows))
    column_types = TableSource(Path("t.csv"), "label").get_column_types()
    assert " ".join(column_types.values()) == "id category text ignore id number number category date"
    assert "note (text), empty (empty), customer_id (id)" in capsys.readouterr().err
    ages = torch.tensor([float(row[1]) for row in CUSTOMER_ROWS[1:]])
    torch.testing.assert_close(batch["input"][:, 0], (ages - ages.mean()) / ages.std(correction=0))


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=3, max_size=20, unique=True),
    st.sampled_from(["{:.2f}", "{:,.2f}", "{:.12e}"]),
    st.booleans(),
)
def test_formatted_numbers_round_trip(cents, number_format, uses_decimal_comma):
    values = [amount / 100 for amount in cents]
    translation = str.maketrans(",.", ".," if uses_decimal_comma else ",.")
    rows = [[index % 2, number_format.format(value).translate(translation)] for index, value in enumerate(values)]
    _, batch = read_table(write_rows("t.csv", [["x", "y"], *rows], ";"), "y", "numbers")
    assert batch["target"].tolist() == values


@pytest.mark.parametrize(
    ("raw_value", "column_type", "expected"),
    [
        ("(5.50)", "number", -5.5),
        ("1,20,000", "number", 120_000),
        ("12%", "number", 0.12),
        ("1970-02", "date", 31),
        ("6:00", "date", 0.25),
        ("13/01/1970 12:00:00.000", "date", 12.5),
    ],
)
def test_uncommon_format_is_parsed(raw_value, column_type, expected):
    spec, _ = read_table(write_rows("t.csv", [["x", "label"], [raw_value, "a"], [raw_value, "b"]]))
    assert spec.inputs["x"].to_dict()["type"] == column_type
    assert spec.features[0].mean == expected


@pytest.mark.parametrize(
    ("raw_values", "option", "expected_mean"),
    [
        (["1,234", "2,500"], {"decimal": ","}, 1.867),
        (["1,234", "2,500"], {"decimal": "."}, 1867),
        (["01/02/1970", "01/04/1970"], {"day_first": False}, 2),
    ],
)
def test_ambiguous_format_requires_option(raw_values, option, expected_mean):
    write_table(x=raw_values, label=["a", "b"])
    with pytest.raises(InputError, match=f"is ambiguous.*{next(iter(option))}"):
        read_table("t.csv")
    spec, _ = read_table("t.csv", **option)
    assert spec.features[0].mean == pytest.approx(expected_mean)


def test_two_digit_year_with_ambiguous_century_raises_error(cli):
    labels = ["a", "b"] * 15
    write_table(born=[f"25/03/{year}" for year in range(60, 90)], label=labels)
    assert "the century of '25/03/68' is ambiguous" in cli("init", "t.csv", code=2).err
    cli("init", write_table(born=[f"25/03/20{year}" for year in range(60, 90)], label=labels))


@pytest.mark.parametrize("row_count", [5, 30_000])
def test_invalid_number_error_names_row_and_column(row_count):
    rows = [["weight", "label"], *([index * 7 % 50, index % 2] for index in range(row_count))]
    rows[row_count - 1][0] = "12 kg"
    with pytest.raises(InputError, match=rf"row {row_count - 1} .*'weight': '12 kg' is not a number"):
        read_table(write_rows("t.csv", rows))


def test_missing_numbers_are_imputed_from_training_rows():
    write_table(x=["1", "NA", "3", "n/a", "", "8", "1000"], label=list("abababa"))
    source = TableSource(Path("t.csv"), "label")
    spec = source.fit(np.arange(6), "classes")
    value, missing_flag = spec.features
    assert (value.fill, value.mean) == (3, 3.5)
    assert missing_flag.part == "missing"
    standardized_values = source.load(spec).read_batch(torch.arange(7))["input"][:, 0]
    assert (standardized_values * value.std + value.mean).round().tolist() == [1, 3, 3, 3, 3, 8, 1000]


def test_formula_errors_and_infinities_are_missing_with_warning(capsys):
    spec, batch = read_table(
        write_table(x=["1", "inf", "#DIV/0!", "#N/A", "-Infinity", "3", "2"], label=list("abababa"))
    )
    value, missing_flag = spec.features
    assert (batch["input"][:, 1] * missing_flag.std + missing_flag.mean).round().tolist() == [0, 1, 1, 1, 1, 0, 0]
    assert value.fill == 2
    assert "3 cells such as inf treated as missing" in capsys.readouterr().err


@pytest.mark.parametrize(("sentinel", "rows"), [(9.969e36, [0]), (9.969e36, [1]), (-9999, range(0, 600, 40))])
@pytest.mark.parametrize("seed", [0, 1])
def test_sentinel_value_does_not_distort_feature(cli, sentinel, rows, seed):
    first_feature, second_feature = generate_uniform_columns(600)
    targets = 3 * first_feature + second_feature
    write_table("clean.csv", a=first_feature, b=second_feature, y=targets)
    write_table(a=np.where(np.isin(np.arange(600), rows), sentinel, first_feature), b=second_feature, y=targets)
    write_table_config("regression")
    assert "treated as missing" in cli("train", f"train.seed={seed}", "hooks.checkpoint.every_passes=null").err
    assert cli("eval", "--json").json["r2"] > 0.9
    assert cli("eval", "--input=clean.csv", "--json").json["r2"] > 0.98


def test_long_tail_is_not_treated_as_sentinel(capsys):
    read_table(write_table(x=np.random.default_rng(0).lognormal(0, 3, 2000), label=np.arange(2000) % 2))
    assert "missing" not in capsys.readouterr().err


def fit_with_unit(value_format):
    spec, _ = read_table(write_table(x=[value_format.format(index * 7 % 30) for index in range(30)], label=[0, 1] * 15))
    return TableSource(Path("t.csv"), "label"), spec


@pytest.mark.parametrize(("training_format", "raw_value"), [("{}%", "5"), ("{}", "5%"), ("${}", "€5")])
def test_incompatible_unit_raises_error(training_format, raw_value):
    source, spec = fit_with_unit(training_format)
    with pytest.raises(InputError, match="in training"):
        source.from_items([{"x": raw_value}], spec)


@pytest.mark.parametrize(("training_format", "raw_value"), [("{}%", "0.05"), ("${}", "5")])
def test_equivalent_value_without_unit_is_accepted(training_format, raw_value):
    source, spec = fit_with_unit(training_format)
    expected = source.from_items([{"x": training_format.format(5)}], spec)[0]["input"]
    torch.testing.assert_close(source.from_items([{"x": raw_value}], spec)[0]["input"], expected)


def test_column_on_different_scale_logs_warning(cli, sales_run):
    write_rows("new.csv", [["plan", "seats"], *([plan, seats * 100] for plan, seats, _ in SALES_ROWS)])
    assert "'seats': 60 of 60 values lie far outside" in cli("predict", "--init-model-path=run", "--input=new.csv").err


@pytest.mark.parametrize("layout", TOTAL_LAYOUTS)
def test_total_rows_raise_error(cli, sales_run, layout):
    write_rows("totals.csv", [SALES_HEADER, *TOTAL_LAYOUTS[layout]])
    assert "contains the totals" in cli("init", "totals.csv", "--target=revenue", "--output=new.yaml", code=2).err
    assert "contains the totals" in cli("eval", "--init-model-path=run", "--input=totals.csv", code=2).err


def test_total_of_mixed_sign_values_raises_error(cli):
    first_feature, second_feature = generate_uniform_columns(400)
    write_table(
        shop=[*["x", "z"] * 200, "All"],
        a=[*first_feature, first_feature.sum()],
        y=[*second_feature, second_feature.sum()],
    )
    assert "totals" in cli("init", "t.csv", code=2).err


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("label", np.arange(520) % 26, "classification"),
        ("y", np.arange(520) % 26, "classification"),
        ("y", np.arange(520) % 10 / 2 + 0.5, "regression"),
        ("y", np.random.default_rng(0).poisson(8, 520), "regression"),
        ("y", np.arange(520) % 3, "classification"),
    ],
)
def test_init_distinguishes_categorical_from_numeric_integers(cli, name, values, task):
    feature = np.random.default_rng(0).normal(size=99)[(values * 2).astype(int)] + generate_uniform_columns(520, 1)[0]
    write_table(a=feature, postcode=10115 + np.random.default_rng(1).integers(0, 40, 520) * 13, **{name: values})
    cli("init", "t.csv")
    config = load_test_config()
    assert config.task.type == task
    assert config.data.train.columns["postcode"] == "category"
