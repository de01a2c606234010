"""Summary rows, extra header rows and cell formats, as spreadsheets, survey tools and pandas write them."""

import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import yaml
from helpers import read_table, write_rows

from trainer_cli import InputError
from trainer_cli.data.tables.layout import ReadOptions
from trainer_cli.domains.language.table_rows import iterate_row_chunks, open_text_table
from trainer_cli.domains.tabular.source import TableSource

_generator = np.random.default_rng(0)
NUMBERS = np.column_stack([_generator.integers(18, 80, 60), _generator.uniform(50, 500, 60).round(2)])
HEADER = ["city", "age", "spend", "label"]
ROWS = [[["Oslo", "Bern", "Rome"][index % 3], *row, "pq"[index % 2]] for index, row in enumerate(NUMBERS.tolist())]
STATISTICS = {
    "Average": NUMBERS.mean(0).round(1),
    "Median:": np.median(NUMBERS, 0),
    "MIN": NUMBERS.min(0),
    "Max": NUMBERS.max(0),
    "Count": [60, 60],
    "Std. Dev.": NUMBERS.std(0, ddof=1).round(2),
}


@pytest.mark.parametrize("label", STATISTICS)
def test_summary_row_raises_error(label):
    write_rows("t.csv", [HEADER, *ROWS, [label, *STATISTICS[label], "p"]])
    with pytest.raises(InputError, match=r"data row 61 .* summary statistics"):
        read_table("t.csv")


def test_first_of_several_summary_rows_is_reported():
    write_rows("t.csv", [HEADER, *ROWS, *([label, *values, ""] for label, values in STATISTICS.items())])
    with pytest.raises(InputError, match=r"data row 61 .* summary statistics"):
        read_table("t.csv")


@pytest.mark.parametrize("row", [["Max", NUMBERS[:, 0].max(), 99.5, "p"], ["Average", 30, 120.25, "q"]])
def test_data_row_with_name_of_statistic_is_read(row):
    write_rows("t.csv", [HEADER, *ROWS, row])
    assert len(read_table("t.csv")[1]["input"]) == 61


def parse_column(path, name):
    source = TableSource(Path(path), "label")
    assert source.get_column_types()[name] == "number"
    return source.profile.parse_values(name, "number", None, range(source.profile.table.row_count)).tolist()


def parse_raw_values(raw_values):
    write_rows("t.csv", [["value", "label"], *([raw_value, label] for raw_value in raw_values for label in "pq")])
    return parse_column("t.csv", "value")[::2]


@pytest.mark.parametrize(("zero", "amount"), [("$-", "$1.50"), (" $ -   ", " $1.50 "), ("- €", "1,50 €")])
def test_accounting_dash_is_zero(zero, amount):
    assert parse_raw_values([zero, amount]) == [0, 1.5]


def test_dash_without_currency_sign_is_missing():
    assert np.isnan(parse_raw_values([" - ", "$1.50"])[0])


@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_timedeltas_are_equal_in_all_formats(unit):
    days = [2.25, 0.5, -1 / 24, 400.75, -45.5, 1.5 / 86400]
    frame = pd.DataFrame({"wait": pd.to_timedelta(days, "D").round("ms").as_unit(unit), "label": list("pq" * 3)})
    frame.to_parquet("t.parquet")
    frame.to_csv("t.csv", index=False)
    assert parse_column("t.parquet", "wait") == parse_column("t.csv", "wait") == pytest.approx(days)
    spec, batch = read_table("t.parquet")
    source = TableSource(Path("t.parquet"), "label")
    for items in (frame, frame.to_dict("records"), [{"wait": wait.to_pytimedelta()} for wait in frame.wait]):
        assert source.from_items(items, spec).arrays["input"].tolist() == batch["input"].tolist()


@pytest.mark.parametrize("answers", [["1", "2", "5"], ["Agree", "Neutral", "Disagree"]])
def test_extra_header_rows_raise_error_with_option_that_skips_them(cli, answers):
    names = ["ResponseId", "Q1", "label"]
    header_rows = [["Response ID", "Rate support", "Recommend us?"], [f'{{"ImportId": "{name}"}}' for name in names]]
    rows = [[f"R_{index}x", answers[index % 3], "pq"[index % 2]] for index in range(40)]
    write_rows("t.csv", [names, *header_rows, *rows])
    assert "data rows 1 to 2 are header rows" in cli("init", "t.csv", "--target=label", code=2).err
    with pytest.raises(InputError) as error:
        read_table("t.csv")
    options = yaml.safe_load(str(error.value).split("`")[1])
    assert len(read_table("t.csv", **options)[1]["input"]) == 40


def test_first_row_with_one_rare_category_is_read():
    write_rows("t.csv", [["city", "plan", "label"], ["Lima", "a", "p"], *[["Oslo", "a", "p"], ["Bern", "b", "q"]] * 20])
    assert len(read_table("t.csv")[1]["input"]) == 41


def read_formatted_answer(value, number_format):
    """Return the text of a formatted cell, from a sheet that starts at B2 and has an unused column of dates."""
    workbook = openpyxl.Workbook()
    date = datetime.datetime(2024, 3, 1, 12)
    for row in [[], [None, "answer", "edited"], [None, "Yes", date], [None, value, date]]:
        workbook.active.append(row)
    workbook.active["B4"].number_format = number_format
    workbook.save("t.xlsx")
    with open_text_table(Path("t.xlsx"), ReadOptions()) as table:
        return next(iterate_row_chunks(table, ["answer"]))[1]["answer"]


@pytest.mark.parametrize(
    ("value", "number_format"),
    [(0.15, "0%"), (12, '"$"0'), (7, "000"), (3.5, "0.00"), (datetime.date(2024, 3, 1), "d mmm yyyy")],
)
def test_formatted_cell_used_as_text_raises_error(value, number_format):
    with pytest.raises(InputError, match="sheet row 4, column 'answer': the cell is used as text"):
        read_formatted_answer(value, number_format)


@pytest.mark.parametrize(
    ("value", "number_format"), [(0.15, "General"), (12, "0"), ("15%", "0%"), (datetime.date(2024, 3, 1), "yyyy-mm-dd")]
)
def test_cell_displayed_as_stored_is_read_as_text(value, number_format):
    assert read_formatted_answer(value, number_format) == str(value)


@pytest.mark.parametrize(
    ("raw_value", "expected"),
    [("CHF 10'373.70", 10373.7), ("Fr. 1\u2019200.-", 1200), ("-1.234,50 EUR", -1234.5), ("R$ 7,25", 7.25)],
)
def test_amount_with_currency_code_is_number(raw_value, expected):
    assert parse_raw_values([raw_value]) == [expected]


def test_currency_sign_between_digits_raises_error():
    with pytest.raises(InputError, match="'1€50' is not a number"):
        parse_raw_values([*(f"{amount}€" for amount in range(50)), "1€50"])


def write_spreadsheet(path, rows):
    """Write `rows` as a spreadsheet program does, which pads each row of a CSV file to the same width."""
    if path.endswith(".csv"):
        width = max(map(len, rows))
        return write_rows(path, [[*row, *[""] * (width - len(row))] for row in rows])
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def read_unlabelled_ids(path, **options):
    spec, _ = read_table(write_rows("clean.csv", [HEADER, *ROWS]))
    (rows,) = TableSource(Path(path), "label", **options).load_unlabelled_rows(spec)
    return rows.arrays["id"].tolist()


@pytest.mark.parametrize("path", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize(
    "footer",
    [
        [[], ["* Provisional"], ["Confidential"]],
        [[], ["Notes:"], ["1) Net of fees"], [], ["Exported:", "2024-05-01"]],
        [["All figures are provisional"]],
        [[], ["", "Unaudited"]],
    ],
)
def test_footnotes_are_not_rows(path, footer, capsys):
    assert read_unlabelled_ids(write_spreadsheet(path, [HEADER, *ROWS, *footer])) == list(range(60))
    assert f"Skipped {sum(map(bool, footer))} footnote" in capsys.readouterr().err


def test_unlabelled_long_text_is_not_a_footnote():
    rows = [["text", "label"], *[["word " * 8, "p"]] * 10, ["Update: " + "word " * 40], ["more words"]]
    assert TableSource(Path(write_spreadsheet("t.csv", rows)), "label").profile.table.row_count == 12


def test_footnotes_of_each_file_are_skipped():
    Path("months").mkdir()
    for month in range(2):
        write_spreadsheet(f"months/{month}.csv", [HEADER, *ROWS[30 * month :][:30], [], ["Source: a survey"]])
    assert read_unlabelled_ids("months") == list(range(60))


@pytest.mark.parametrize("footer", [[["Oslo"]], [[], ["Paris"]], [["New York"]], [[], ["", 41]]])
def test_last_row_with_one_value_is_not_a_footnote(footer):
    assert read_unlabelled_ids(write_spreadsheet("t.csv", [HEADER, *ROWS, *footer])) == list(range(61))


@pytest.mark.parametrize("path", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("label", ["Total", "Oslo and others, total"])
def test_total_in_prediction_input_raises_error_until_skipped(path, label):
    rows = [["Total Wine", *ROWS[0][1:]], *ROWS[1:], [label, *NUMBERS.sum(0).tolist()], [], ["* Provisional"]]
    with pytest.raises(InputError, match="totals of other rows") as error:
        read_unlabelled_ids(write_spreadsheet(path, [HEADER, *rows]))
    assert read_unlabelled_ids(path, **yaml.safe_load(str(error.value).split("`")[1])) == list(range(60))


def test_last_prediction_row_named_total_is_error_only_with_blank_cells():
    assert len(read_unlabelled_ids(write_rows("t.csv", [HEADER, *ROWS, ["Total", 30, 99.5, "p"]]))) == 61
    with pytest.raises(InputError, match="totals of other rows"):
        read_unlabelled_ids(write_rows("t.csv", [HEADER, *ROWS, ["Total", "", "", 60]]))


def test_prediction_row_that_equals_a_sum_by_chance_is_read():
    rows = [["Oslo", value, "", ""] for value in (20, 21, 22, 23, 24, 110)]
    assert len(read_unlabelled_ids(write_rows("t.csv", [HEADER, *rows]))) == 6


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("head", ['city,"age{}in years",spend,label', '"A{}title",,,\0city,age,spend,label'])
def test_line_break_in_header_or_title_is_read(line_ending, line_break, head):
    lines = [*head.format(line_break).split("\0"), *(",".join(map(str, row)) for row in ROWS)]
    Path("t.csv").write_bytes(line_ending.join(lines).encode())
    assert parse_column("t.csv", "spend") == NUMBERS[:, 1].tolist()


def test_init_writes_valid_config_for_wrapped_column_names(cli):
    write_spreadsheet("t.xlsx", [["home\ncity", "age", "spend", "the\nlabel"], *ROWS])
    cli("init", "t.xlsx", "--target", "the label")
    columns = yaml.safe_load(Path("trainer.yaml").read_text())["data"]["train"]["columns"]
    assert columns == {"home\ncity": "category", "age": "number", "spend": "number"}
