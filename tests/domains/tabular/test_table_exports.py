"""Tables as other programs export them: markers, notes, workbook errors, nested columns and unsupported layouts."""

import gzip
import io
import json
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
import yaml
from helpers import load_test_config, read_table, write_rows, write_table, write_table_config
from PIL import Image
from workbook_files import write_ods, write_xls, write_xlsb

from trainer_cli import InputError
from trainer_cli.domains.tabular.behavior_changes import list_behavior_changes
from trainer_cli.domains.tabular.multimodal_columns import ImageColumn
from trainer_cli.domains.tabular.source import TableSource

VALUES = np.random.default_rng(0).uniform(5, 90, 120).round(1).tolist()
LABELS = ["a", "b"] * 60


def get_suggested_options(path, target="label", target_kind="classes"):
    """Return each config line in the error that reading `path` raises, as the source's options."""
    with pytest.raises(InputError) as error:
        read_table(path, target, target_kind)
    return [yaml.safe_load(line) for line in re.findall(r"`(\w+: [^`]+)`", str(error.value))]


def read_raw_values(path, **options):
    spec, batch = read_table(path, **options)
    return (batch["input"][:, 0] * spec.features[0].std + spec.features[0].mean).tolist()


def write_sheet(rows, number_format="General", path="t.xlsx"):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell in workbook.active["A"]:
        cell.number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize("marker", ["..", "\\N", ":", "(D)"])
def test_column_with_frequent_missing_marker_is_numeric(marker):
    expected_spec, _ = read_table(write_table(x=np.where(np.arange(120) % 10 < 6, "", VALUES), label=LABELS))
    write_table(x=np.where(np.arange(120) % 10 < 6, marker, VALUES), label=LABELS)
    options = get_suggested_options("t.csv")[0] if marker == "(D)" else {}
    assert read_table("t.csv", **options)[0].features == expected_spec.features


def test_durations_over_24_hours_are_parsed_as_days():
    write_table(x=[f"{hours}:30:00" for hours in range(120)], label=LABELS)
    assert read_raw_values("t.csv") == pytest.approx((np.arange(120) + 0.5) / 24, abs=1e-5)


def test_durations_with_and_without_seconds_raise_error():
    with pytest.raises(InputError, match="mixes h:mm:ss and h:mm"):
        read_table(
            write_table(x=[f"{index % 60}:10" if index % 4 else "1:02:03" for index in range(120)], label=LABELS)
        )


def test_compact_dates_match_iso_dates():
    days = pd.date_range("2023-01-01", periods=120)
    _, expected = read_table(write_table(x=days.strftime("%Y-%m-%d"), label=LABELS))
    pd.DataFrame({"x": days.strftime("%Y%m%d").astype(int), "label": LABELS}).to_parquet("t.parquet")
    for path in ("t.parquet", write_table(x=days.strftime("%Y%m%d"), label=LABELS)):
        torch.testing.assert_close(read_table(path)[1], expected)
        torch.testing.assert_close(read_table(path, columns={"x": "date"})[1], expected)
    write_table(x=np.arange(20230101, 20230221), label=LABELS)
    assert TableSource(Path("t.csv"), "label").get_column_types() == {"x": "number"}


def test_unknown_time_zone_raises_error():
    with pytest.raises(InputError, match="is not a date"):
        read_table(
            write_table(x=[f"2023-03-01 {index % 24}:{index % 60:02} XYZ" for index in range(120)], label=LABELS)
        )


@pytest.mark.parametrize(("time", "change_count"), [("03:15 PM", 1), ("12:15 AM", 1), ("03:15 AM", 0)])
def test_resuming_on_misread_times_is_a_behavior_change(time, change_count):
    write_table(x=[f"2023-03-0{day} {time}" for day in (1, 2)], y=["a", "b"])
    write_table_config()
    assert len(list_behavior_changes(2, load_test_config(), 1)) == change_count


@pytest.mark.parametrize(
    ("units", "footer"),
    [([["m/s", "degC", ""]], []), ([], [[], ["x: at 10 m"], ["Source: us"]]), ([], [["Note", "", ""]])],
)
def test_error_for_units_or_notes_suggests_lines_to_skip(units, footer):
    rows = list(zip(VALUES, VALUES[::-1], LABELS, strict=True))
    _, expected = read_table(write_rows("t.csv", [["x", "z", "label"], *rows]))
    write_rows("t.csv", [["x", "z", "label"], *units, *rows, *footer])
    (options,) = get_suggested_options("t.csv")
    torch.testing.assert_close(read_table("t.csv", **options)[1], expected)


def test_placeholder_label_raises_error_until_declared():
    missing_value_options, class_options = get_suggested_options(write_table(x=VALUES, label=[".", *LABELS[1:]]))
    assert read_table("t.csv", **missing_value_options)[0].classes == ["a", "b"]
    assert read_table("t.csv", **class_options)[0].classes == [".", "a", "b"]


def test_sentinel_target_raises_error_until_declared():
    missing_value_options, valid_value_options = get_suggested_options(
        write_table(x=VALUES, y=[9999, 99999, *VALUES[2:]]), "y", "numbers"
    )
    assert read_table("t.csv", "y", "numbers", **missing_value_options)[1]["id"].tolist() == list(range(2, 120))
    assert read_table("t.csv", "y", "numbers", **valid_value_options)[1]["target"].max() == 99999


def test_init_writes_missing_values_option(cli):
    cli("init", write_table(x=VALUES, y=[9999, *VALUES[1:]]), "missing_values={y: [9999], x: []}")
    assert load_test_config().data.train.missing_values == {"y": [9999], "x": []}


def test_misspelled_column_in_missing_values_raises_error():
    with pytest.raises(InputError, match="no column 'xx'"):
        read_table(write_table(x=VALUES, label=LABELS), missing_values={"xx": [0]})


def test_empty_feature_is_error_in_file_but_not_in_request(cli):
    write_table(x=VALUES, z=VALUES[::-1], y=LABELS)
    write_table_config()
    cli("train", "train.max_steps=1")
    write_table("new.csv", x=[""] * 120, z=VALUES, y=LABELS)
    for command in ("predict", "eval"):
        assert "'data.train.allow_empty=[x]'" in cli(command, "--input=new.csv", code=2).err
        cli(command, "--input=new.csv", "data.train.allow_empty=[x]")
    spec, _ = read_table("t.csv", "y")
    assert len(TableSource(Path("t.csv"), "y").from_items([{"x": None, "z": 7}] * 120, spec)) == 120


@pytest.mark.parametrize(
    ("raw_values", "warning"),
    [
        (VALUES[::-1], ""),
        (VALUES[:60] + [""] * 60, "'x' is missing in 50% of the rows"),
        (np.add(VALUES, 70), "'x' is distributed differently"),
    ],
)
def test_shifted_column_logs_warning_with_its_name(capsys, raw_values, warning):
    spec, _ = read_table(write_table(x=VALUES, label=LABELS))
    list(TableSource(Path(write_table(x=raw_values, label=LABELS)), "label").load_unlabelled_rows(spec))
    messages = capsys.readouterr().err
    assert warning in messages
    assert bool(messages) == bool(warning)


@pytest.mark.parametrize(
    ("raw_values", "option", "message"),
    [
        (VALUES[:6] + [""] * 114, "allow_empty", "empty in 114 of the 120 rows"),
        (np.divide(VALUES, 12).round(), "allow_shift", "multiplied by 12"),
        (np.multiply(VALUES, 1000), "allow_shift", "divided by 1,000"),
    ],
)
def test_mostly_empty_or_converted_column_is_error_until_allowed(raw_values, option, message):
    spec, _ = read_table(write_table(x=VALUES, label=LABELS))
    path = Path(write_table(x=raw_values, label=LABELS))
    with pytest.raises(InputError, match=rf"{message}.*`{option}: \[x\]`"):
        list(TableSource(path, "label").load_unlabelled_rows(spec))
    assert list(TableSource(path, "label", **{option: ["x"]}).load_unlabelled_rows(spec))


def test_ambiguous_outliers_require_missing_values_option():
    path = write_table(x=[*VALUES, *VALUES, 70_000, 81_000], label=[*LABELS, *LABELS, "a", "b"])
    missing_value_options, valid_value_options = get_suggested_options(path)
    assert max(read_raw_values(path, **missing_value_options)) < 100
    assert max(read_raw_values(path, **valid_value_options)) == pytest.approx(81_000)


@pytest.mark.parametrize("write_workbook", [write_sheet, write_xls, write_xlsb, write_ods])
def test_workbook_error_cells_are_reported_as_in_csv(capsys, write_workbook):
    read_table(write_workbook([["label", "x"], *zip(LABELS, VALUES, strict=True), ["a", "#DIV/0!"], ["b", 7]]))
    assert "'x': 1 cell such as #DIV/0! treated as missing" in capsys.readouterr().err


@pytest.mark.parametrize("write_workbook", [write_sheet, write_ods])
def test_formula_without_stored_result_raises_error(write_workbook):
    with pytest.raises(InputError, match=r"row 3, column 1: the formula '=A2\*2' has no stored result"):
        read_table(write_workbook([["x", "label"], [1, "a"], ["=A2*2", "b"]]))


def test_merged_cell_of_ods_sheet_applies_to_every_row():
    path = write_ods([["x", "label"], [(5, 2), "a"], [None, "b"], [1, "a"], [2, "b"]])
    assert read_raw_values(path) == pytest.approx([5, 5, 1, 2])


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_documentation_beside_tables_is_skipped_and_listed(cli, suffix):
    Path("data").mkdir()
    frame = pd.DataFrame({"x": VALUES, "label": LABELS})
    content = frame.to_csv(index=False) if suffix == "csv" else frame.to_json(orient="records", lines=True)
    Path(f"data/rows.{suffix}").write_text(content)
    for name in ("README.md", "LICENSE"):
        Path("data", name).write_text("About this data\n")
    assert "README.md" in cli("init", "data").err
    assert len(read_table("data")[1]["input"]) == len(VALUES)


def test_workbook_times_over_a_day_are_durations():
    days = np.arange(120) / 24
    write_sheet([["x", "label"], *zip(days.tolist(), LABELS, strict=True)], "h:mm")
    assert read_raw_values("t.xlsx") == pytest.approx(days, abs=1e-5)


def test_workbook_error_names_sheet_row():
    rows = list(zip(VALUES, LABELS, strict=True))
    write_sheet([[], ["Title"], [], ["x", "label"], *rows[:5], [], ["12 kg", "a"], *rows])
    with pytest.raises(InputError, match=r"sheet row 11 \(id 5\), column 'x'"):
        read_table("t.xlsx")


def test_xlsx_file_named_xls_is_read():
    assert len(read_raw_values(write_sheet([["x", "label"], *zip(VALUES, LABELS, strict=True)], path="t.xls"))) == 120


def test_vector_column_matches_separate_columns():
    vectors = np.random.default_rng(0).normal(size=(120, 4))
    pd.DataFrame(vectors).add_prefix("e").assign(label=LABELS).to_parquet("flat.parquet")
    pd.DataFrame({"e": list(vectors), "label": LABELS}).to_parquet("t.parquet")
    spec, batch = read_table("t.parquet")
    torch.testing.assert_close(batch, read_table("flat.parquet")[1])
    source = TableSource(Path("t.parquet"), "label")
    torch.testing.assert_close(source.from_items([{"e": vectors[0]}], spec)[0]["input"], batch["input"][0])
    with pytest.raises(InputError, match="is not a list of 4 numbers"):
        source.from_items([{"e": [1, 2, 3]}], spec)


def test_embedded_images_are_decoded(cli):
    def encode_image(level):
        buffer = io.BytesIO()
        Image.new("L", (16, 16), level).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    pd.DataFrame({"image": [encode_image(level) for level in range(40)], "label": LABELS[:40]}).to_parquet("t.parquet")
    cli("init", "t.parquet")
    _, batch = read_table("t.parquet", columns={"image": ImageColumn(**load_test_config().data.train.columns["image"])})
    assert (batch["input"].mean((1, 2, 3)) * 255).tolist() == pytest.approx(range(40), abs=1e-3)


def test_pandas_index_is_an_id():
    pd.DataFrame({"x": VALUES, "label": LABELS}).sample(frac=0.9, random_state=0).to_parquet("t.parquet")
    assert list(read_table("t.parquet")[0].inputs) == ["x"]


@pytest.mark.parametrize(
    ("build_row", "target", "cause"),
    [
        (
            lambda words: {"tokens": words, "ner_tags": [len(word) for word in words]},
            "ner_tags",
            "tag_names",
        ),
        (lambda words: {"text": " ".join(words), "tags": " O" * len(words)}, "tags", "token classification"),
        (lambda words: {"query": "a b", "passage": " ".join(words), "y": len(words) % 2}, "y", "pairs of texts"),
        (lambda words: {"chosen": " ".join(words), "rejected": "a b", "y": len(words) % 2}, "y", "preference pairs"),
    ],
)
def test_init_rejects_unsupported_layout(cli, build_row, target, cause):
    rows = [build_row([f"w{index}", ",", *["word"] * (index % 5)]) for index in range(40)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert cause in cli("init", "t.jsonl", f"--target={target}", code=2).err


def test_second_text_column_beside_kept_text_raises_error_until_configured():
    write_table(query=["a b"] * 120, passage=[f"passage number {index}" for index in range(120)], label=LABELS)
    with pytest.raises(InputError, match="'passage' would be excluded"):
        read_table("t.csv", keep=["query"])
    read_table("t.csv", keep=["query"], columns={"passage": "ignore"})


def test_corrupt_gzip_stream_raises_input_error():
    content = gzip.compress(b"x,label\n1,a\n")
    Path("t.csv.gz").write_bytes(content[:10] + b"\xff" * 20)
    with pytest.raises(InputError, match="Cannot decompress"):
        read_table("t.csv.gz")
