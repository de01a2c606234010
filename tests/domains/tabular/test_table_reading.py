"""Reading delimited files, Parquet, JSON Lines and workbooks into tensors."""

import datetime
import json
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest
import torch
from helpers import generate_uniform_columns, predict_columns, read_table, write_rows, write_table
from table_helpers import CUSTOMER_ROWS, SMALL_MODEL, format_dates, map_column

from trainer_cli import InputError
from trainer_cli.data.tables import schema_inference
from trainer_cli.data.tables.column_stats import compute_column_stats
from trainer_cli.data.tables.raw_table import RawTable

HEADER = CUSTOMER_ROWS[0]


def write_mixed_line_endings():
    Path("v.csv").write_bytes(Path("clean.csv").read_bytes().replace(b"\r\nc7,", b"\n  \nc7,"))
    return "v.csv"


def write_two_files():
    write_rows("p1.csv", CUSTOMER_ROWS[:30])
    write_rows("p2.csv", [row[::-1] for row in [HEADER, *CUSTOMER_ROWS[30:]]], ";")
    return "p?.csv"


def write_parquet():
    duckdb.read_csv("clean.csv").to_parquet("v.parquet")
    return "v.parquet"


def write_json_lines():
    Path("v.jsonl").write_text("\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in CUSTOMER_ROWS[1:]))
    return "v.jsonl"


def write_partly_changed(column, transform, start, stop):
    changed_rows = map_column(column, transform)[start:stop]
    return write_rows("v.csv", [*CUSTOMER_ROWS[:start], *changed_rows, *CUSTOMER_ROWS[stop:]])


def format_european_number(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


VARIANT_WRITERS = {
    "tabs": lambda: write_rows("v.tsv", CUSTOMER_ROWS, "\t"),
    "pipes": lambda: write_rows("v.txt", CUSTOMER_ROWS, "|"),
    "decimal commas": lambda: write_rows("v.csv", map_column("spend", lambda value: str(value).replace(".", ",")), ";"),
    "european grouping": lambda: write_rows("v.csv", map_column("spend", format_european_number), ";"),
    "currency": lambda: write_rows("v.csv", map_column("spend", "${:,.2f}".format)),
    "byte-order mark": lambda: write_rows("v.csv", CUSTOMER_ROWS, encoding="utf-8-sig"),
    "empty rows": lambda: write_rows("v.csv", [[], *CUSTOMER_ROWS[:9], [], [""] * 6, *CUSTOMER_ROWS[9:], [""] * 6, []]),
    "title": lambda: write_rows("v.csv", [["Customers, by city"], ["Exported", "today"], [], *CUSTOMER_ROWS]),
    "padded title": lambda: write_rows("v.csv", [["Customers", "", "", "", "", ""], [""] * 6, *CUSTOMER_ROWS], ";"),
    "mixed line endings": write_mixed_line_endings,
    "repeated header": lambda: write_rows("v.csv", [*CUSTOMER_ROWS[:30], HEADER, *CUSTOMER_ROWS[30:]]),
    "decomposed unicode": lambda: write_partly_changed("city", lambda city: city.replace("ö", "o\u0308"), 20, 61),
    "zero-padded number": lambda: write_partly_changed("age", "0{}".format, 2, 3),
    "header case": lambda: write_rows("v.csv", [[f" {name.upper()} " for name in HEADER], *CUSTOMER_ROWS[1:]]),
    "category case": lambda: write_partly_changed("city", lambda city: f" {city.upper()}", 20, 61),
    "day first": lambda: write_rows("v.csv", format_dates("%d/%m/%Y")),
    "month first": lambda: write_rows("v.csv", format_dates("%m/%d/%y")),
    "dotted dates": lambda: write_rows("v.csv", format_dates("%d.%m.%Y 00:00")),
    "month names": lambda: write_rows("v.csv", format_dates("%B %d, %Y")),
    "abbreviated months": lambda: write_rows("v.csv", format_dates("%d-%b-%y")),
    "special characters in file name": lambda: write_rows("it's [1].csv", CUSTOMER_ROWS),
    "glob": write_two_files,
    "parquet": write_parquet,
    "json lines": write_json_lines,
}


@pytest.fixture(scope="module")
def clean_batch(tmp_path_factory):
    return read_table(write_rows(tmp_path_factory.mktemp("clean") / "clean.csv", CUSTOMER_ROWS))[1]


def write_workbook(path="t.xlsx", **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("variant", VARIANT_WRITERS)
def test_file_variant_reads_as_same_tensors(variant, clean_batch):
    write_rows("clean.csv", CUSTOMER_ROWS)
    _, batch = read_table(VARIANT_WRITERS[variant]())
    torch.testing.assert_close(batch, clean_batch, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"x,label\n", "no rows"),
        (b"x,lable\n1,a\n2,b\n", "Did you mean 'lable'"),
        (b"x,X,label\n1,2,a\n", "two columns named"),
        (b"x,label\n1,a\n2,b\n3,a,9\n4,b\n", "line 4: it has 3 cells"),
        ("x,label\n1,é\n2,b\n".encode("cp1252"), "encoding"),
        (b"x,label\n1,Yes\n2,yes\n3,no\n", "label_case"),
        (b'x,label\n1,a\n"2,b\n3,a\n', "quotes"),
        (b"x,label\n50%,a\n40,b\n", "mixes % and unitless numbers"),
        (b"x,label\n1,a\n2,b\n3,a\n5,b\n7,a\n18,Total\n", "totals"),
        (b"x\tlabel\n1.275\ta\n980\tb\n", "is ambiguous"),
        (b"no,x,label\n1,1,a\n2,2,b\nTotal,7,\n", "totals"),
    ],
)
def test_malformed_table_raises_error_with_cause(content, cause):
    Path("t.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_table("t.csv")


def test_sql_in_names_and_values_is_not_executed():
    sql = "a\"); DROP TABLE cells; --'"
    spec, _ = read_table(write_rows("t.csv", [[sql, f"{sql}2"], [sql, "x'"], ["b", sql]]), f"{sql}2")
    assert spec.classes == [sql, "x'"]
    assert list(spec.inputs) == [sql]


def test_configured_encoding_is_used(clean_batch):
    _, batch = read_table(write_rows("t.csv", CUSTOMER_ROWS, encoding="cp1252"), encoding="cp1252")
    torch.testing.assert_close(batch, clean_batch)


def test_utf8_file_with_other_configured_encoding_raises_error():
    with pytest.raises(InputError, match="is UTF-8"):
        read_table(write_rows("t.csv", CUSTOMER_ROWS), encoding="cp1252")


def test_timestamps_do_not_depend_on_machine_time_zone(monkeypatch):
    duckdb.sql("SELECT TIMESTAMPTZ '2024-01-01 20:00:00+00' AS moment").to_parquet("t.parquet")
    script = (
        "from pathlib import Path\n"
        "from trainer_cli.data.tables.raw_table import RawTable, ReadOptions\n"
        "print(RawTable('t').read_files([Path('t.parquet')], ReadOptions()).read_strings('moment', range(1))[0])"
    )
    monkeypatch.setenv("TZ", "Asia/Tokyo")  # DuckDB reads it once for each process.
    monkeypatch.setenv("PYTHONPATH", str(Path(schema_inference.__file__).parents[4]))
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "2024-01-01 20:00:00+00"


def test_wide_table_fast_path_matches_general_path(monkeypatch):
    generator = np.random.default_rng(0)
    value_sets = [
        ["1.5", "-2", "", "0.125"],
        ["1", "2", "30"],
        ["a", "B", "", "n/a"],
        ["1,5", "2", "NA"],
        ["$3", "$4.5"],
        ["1e-3", "#DIV/0!", "7"],
    ]
    columns = {f"x{index}": generator.choice(value_sets[index % len(value_sets)], 40) for index in range(70)}
    write_table(**columns, label=["p", "q"] * 20)
    spec, batch = read_table("t.csv")
    monkeypatch.setattr(RawTable, "is_wide", False)
    monkeypatch.setattr(schema_inference, "_SIMPLE_NUMBER_TEMPLATE", "'inf'::DOUBLE")  # It selects the general parser.
    monkeypatch.setattr(
        schema_inference, "compute_column_stats", lambda table, select, **_: compute_column_stats(table, select)
    )
    expected_spec, expected_batch = read_table("t.csv")
    assert spec == expected_spec
    assert batch["input"].tolist() == expected_batch["input"].tolist()


def test_workbook_reads_as_same_tensors_as_csv(clean_batch):
    typed_rows = map_column("joined", datetime.date.fromisoformat)
    write_workbook(Notes=[["Read me"]], Data=[["Customers"], [], *([None, *row] for row in typed_rows)])
    torch.testing.assert_close(read_table("t.xlsx")[1], clean_batch, rtol=0, atol=0)


def test_workbook_with_several_tables_requires_sheet_option():
    write_workbook(Old=CUSTOMER_ROWS[:11], New=CUSTOMER_ROWS)
    with pytest.raises(InputError, match=r"'Old', 'New'.*`sheet`"):
        read_table("t.xlsx")
    with pytest.raises(InputError, match="Did you mean 'New'"):
        read_table("t.xlsx", sheet="Neww")
    assert len(read_table("t.xlsx", sheet="old")[1]["id"]) == 10


def test_truncated_workbook_raises_error():
    path = Path(write_workbook(Data=CUSTOMER_ROWS))
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(InputError, match="as a workbook"):
        read_table(path)


@pytest.fixture
def merged_workbook():
    """t.xlsx, with a hidden sheet and a `plan` column of two merged cells."""
    rows = [["plan", "x", "label"]]
    rows += [[None if index % 10 else "ab"[index // 10], index, "pq"[index % 2]] for index in range(20)]
    workbook = openpyxl.load_workbook(write_workbook(Old=rows[:9], Data=[[], *([None, *row] for row in rows)]))
    workbook["Old"].sheet_state = "hidden"
    workbook["Data"].merge_cells("B3:B12")
    workbook["Data"].merge_cells("B13:B22")
    workbook.save("t.xlsx")
    return workbook


def test_merged_cells_apply_to_every_row(merged_workbook):
    _, counts = read_table("t.xlsx")[1]["input"][:, -1].unique(return_counts=True)
    assert counts.tolist() == [10, 10]


def test_workbook_fingerprint_depends_only_on_read_cells(cli, merged_workbook):
    assert "the sheet 'Data'" in cli("init", "t.xlsx", "--target=label").err
    cli("train", "train.max_steps=1", *SMALL_MODEL)
    merged_workbook.create_sheet("Notes").append(["Checked"])
    merged_workbook.save("t.xlsx")
    assert "trained on" not in cli("eval", "--init-model-path=runs/t").err
    assert "trained on 20 of the 20 rows" in cli("eval", "--init-model-path=runs/t", "--input=t.xlsx").err
    merged_workbook["Data"]["C5"] = 3.5
    merged_workbook.save("t.xlsx")
    assert "has changed" in cli("eval", "--init-model-path=runs/t", code=2).err


def test_workbook_numbers_are_unambiguous_beside_decimal_commas():
    write_workbook(Data=[["x", "typed", "label"], [1.234, "1,5", "a"], [2.5e-7, "2,25", "b"], [3.456, "3,5", "a"]])
    spec, _ = read_table("t.xlsx")
    assert [feature.mean for feature in spec.features] == pytest.approx([4.69 / 3, 7.25 / 3])


@pytest.fixture
def headerless_rows():
    first_feature, second_feature = generate_uniform_columns(100)
    rows = list(
        zip(first_feature, np.where(first_feature > 0, "up", "down"), [5, *range(99)], second_feature, strict=True)
    )
    write_rows("t.csv", rows)
    return rows


def test_headerless_file_requires_header_option(cli, headerless_rows):
    assert "appears to have no header" in cli("init", "t.csv", "--target=5", code=2).err
    spec, _ = read_table("t.csv", "y", header=["a", "y", "n", "b"])
    assert list(spec.inputs) == ["a", "n", "b"]


def test_headerless_file_is_predicted_with_or_without_target_column(cli, headerless_rows):
    cli("init", "t.csv", "--target=2", "header=false")
    cli("train", "--num-passes=2", *SMALL_MODEL)
    predictions = predict_columns(cli, "t.csv", "--init-model-path=runs/t")["prediction"]
    assert len(predictions) == 100
    assert np.mean(np.array(predictions) == [row[1] for row in headerless_rows]) > 0.9
    write_rows("new.csv", [row[:1] + row[2:] for row in headerless_rows])
    assert predict_columns(cli, "new.csv", "--init-model-path=runs/t")["prediction"] == predictions


@pytest.mark.parametrize("names", [["0", "1", "2"], ["label", "2019", "2020"], ["label", "400.5", "width"]])
def test_numeric_column_names_are_recognized_as_header(names):
    rows = [[index % 2, index * 7 % 11, index * 3 % 7] for index in range(20)]
    _, batch = read_table(write_rows("t.csv", [names, *rows]), names[0])
    assert len(batch["id"]) == 20


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_partition_directories_become_columns(file_format):
    def sort_by_spend(batch):
        return torch.cat([batch["input"], batch["target"][:, None]], 1)[batch["input"][:, 1].argsort()]

    expected_spec, expected_batch = read_table(write_rows("t.csv", CUSTOMER_ROWS))
    duckdb.sql(
        "COPY (FROM read_csv('t.csv', all_varchar = true)) "
        f"TO 'spark' (FORMAT {file_format}, PARTITION_BY (city, label))"
    )
    Path("spark/_SUCCESS").touch()
    Path("spark/.part-0.crc").write_bytes(b"\0\1")
    spec, batch = read_table("spark")
    assert spec.inputs["city"] == expected_spec.inputs["city"]
    assert spec.classes == expected_spec.classes
    torch.testing.assert_close(sort_by_spend(batch), sort_by_spend(expected_batch))


@pytest.mark.parametrize("offset_fraction", [0, 0.3, 0.97])
def test_corrupt_parquet_raises_input_error(offset_fraction):
    query = "SELECT i * 1.5 AS x, md5(i::VARCHAR) AS note, i % 2 AS label FROM range(3000) AS t(i)"
    duckdb.sql(query).to_parquet("t.parquet")
    content = bytearray(Path("t.parquet").read_bytes())
    start = max(4, int(offset_fraction * len(content)))
    stop = min(start + len(content) // 2, len(content))
    content[start:stop] = b"\xff" * (stop - start)
    Path("t.parquet").write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot read t\.parquet"):
        read_table("t.parquet")
