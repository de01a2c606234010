"""Lists, booleans, codes and dates as databases, survey tools and statistics packages export them."""

import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import read_table, write_rows, write_table
from PIL import Image

from trainer_cli import InputError
from trainer_cli.config.schema import TimeSplit
from trainer_cli.data.tables.cell_parsing import parse_date, parse_utc_offset
from trainer_cli.domains.tabular.label_lists import split_labels
from trainer_cli.domains.tabular.source import TableSource

ROW_COUNT = 120
_generator = np.random.default_rng(0)
AMOUNTS = _generator.uniform(50, 500, ROW_COUNT).round(2)
LABELS = _generator.choice(["p", "q"], ROW_COUNT)
FLAGS = _generator.integers(0, 2, ROW_COUNT)
TIMESTAMPS = [datetime.datetime(2024, 3, 4, 15, 15) + datetime.timedelta(days=index) for index in range(ROW_COUNT)]
DAYS = np.array([(timestamp - datetime.datetime(1970, 1, 1)) / datetime.timedelta(days=1) for timestamp in TIMESTAMPS])


@pytest.mark.parametrize(
    ("raw_value", "expected"),
    [
        ('{red,"big, heavy"}', ["red", "big, heavy"]),
        ("{}", []),
        ("['red' 'very big']", ["red", "very big"]),
        ("['Rock, Pop', \"Children's\"]", ["Rock, Pop", "Children's"]),
        (r"[red, 'Children\'s']", ["red", "Children's"]),
        ("('red',)", ["red"]),
        ("{'red', 'big'}", ["red", "big"]),
        ("set()", []),
        ("(none);red", ["(none)", "red"]),
    ],
)
def test_list_literal_is_split_into_its_labels(raw_value, expected):
    assert split_labels(raw_value, ";") == expected


@pytest.mark.parametrize(
    ("date_format", "offset_hours"),
    [
        ("%Y/%m/%d %I:%M:%S %p GMT+1", 1),
        ("%Y/%m/%d %I:%M:%S %p GMT-3:30", -3.5),
        ("%a %b %d %Y %H:%M:%S GMT+0100 (Central European Time)", 1),
        ("%a, %d %b %Y %H:%M:%S +0200", 2),
        ("%A, %B %d, %Y at %I:%M %p", np.nan),
        ("%d%b%Y:%H:%M:%S", np.nan),
        ("%d%b%Y %H:%M:%S", np.nan),
    ],
)
def test_timestamp_column_is_parsed(date_format, offset_hours):
    raw_values = [timestamp.strftime(date_format) for timestamp in TIMESTAMPS]
    source = TableSource(Path(write_table(at=raw_values, label=LABELS)), "label")
    assert source.get_column_types() == {"at": "date"}
    assert source.profile.parse_values("at", "date", None, range(ROW_COUNT)) == pytest.approx(DAYS, abs=1e-7)
    assert [parse_date(raw_value)[0] for raw_value in raw_values] == pytest.approx(DAYS, abs=1e-7)
    np.testing.assert_equal(parse_utc_offset(raw_values[0]), offset_hours)


@pytest.mark.parametrize(
    "date_format",
    ["%a %b %d %H:%M:%S +0000 %Y", "%d-%b-%y %I.%M.%S.%f %p", "%d févr. %Y", "%Y년 %m월 %d일 오후 %I:%M", "%b-%y"],
)
def test_unsupported_date_format_raises_error(date_format):
    write_table(at=[timestamp.strftime(date_format) for timestamp in TIMESTAMPS], amount=AMOUNTS, label=LABELS)
    with pytest.raises(InputError, match="is not a date"):
        read_table("t.csv")


def test_text_that_starts_with_timestamp_is_not_a_date():
    write_table(line=[f"{timestamp} disk is full" for timestamp in TIMESTAMPS], label=LABELS)
    assert TableSource(Path("t.csv"), "label").get_column_types() == {"line": "text"}


def test_date_serials_are_split_by_time():
    serials = 45_000 + np.tile(np.arange(ROW_COUNT // 4), 4)
    write_table(order_date=serials, amount=AMOUNTS, label=LABELS)
    assert TableSource(Path("t.csv"), "label").choose_split("classes").method == TimeSplit(time="order_date")


def encode_with_other_format(column, training_values, other_values, **options):
    """Return the samples of a table whose `column` has `training_values`, and of the same with `other_values`."""
    columns = {"amount": AMOUNTS, "label": LABELS}
    write_table(**columns | {column: np.array(training_values)[FLAGS]})
    spec, expected = read_table("t.csv")
    write_table("other.csv", **columns | {column: np.array(other_values)[FLAGS]})
    return TableSource(Path("other.csv"), "label", **options).load(spec).read_batch(torch.arange(ROW_COUNT)), expected


@pytest.mark.parametrize(
    ("column", "training_values", "other_values"),
    [
        ("active", ["False", "True"], ["0", "1"]),
        ("active", ["f", "t"], ["No", "Yes"]),
        ("zip", ["2134", "10001"], ["02134", "10001"]),
        ("label", ["0", "1"], ["FALSE", "TRUE"]),
    ],
)
def test_other_value_format_produces_same_samples(column, training_values, other_values):
    torch.testing.assert_close(*encode_with_other_format(column, training_values, other_values))


def test_recoded_categories_raise_error():
    with pytest.raises(InputError, match=r"has the categories f, m, .* `allow_shift: \[sex\]`"):
        encode_with_other_format("sex", ["female", "male"], ["F", "M"])


def test_allow_shift_accepts_new_categories():
    actual, _ = encode_with_other_format("term", ["spring", "summer"], ["fall", "winter"], allow_shift=["term"])
    assert actual["input"][:, -1].tolist() == [0] * ROW_COUNT


@pytest.mark.parametrize(("target_kind", "code"), [("classes", -99), ("numbers", -9), ("numbers", 99)])
def test_survey_code_in_target_raises_error(target_kind, code):
    ratings = np.where(np.arange(ROW_COUNT) < 10, code, 1 + np.arange(ROW_COUNT) % 5)
    write_table(amount=AMOUNTS, label=ratings)
    with pytest.raises(InputError, match=rf"missing_values: {{label: \['{code}'\]}}"):
        read_table("t.csv", target_kind=target_kind)


def test_target_of_99_among_similar_values_is_read():
    write_table(amount=AMOUNTS, label=np.resize([60, 75, 88, 99], ROW_COUNT))
    assert len(read_table("t.csv", target_kind="numbers")[1]["id"]) == ROW_COUNT


def test_error_for_unnamed_row_names_suggests_valid_option():
    write_rows("t.csv", [["amount", "label"], *zip(range(ROW_COUNT), AMOUNTS, LABELS, strict=True)])
    with pytest.raises(InputError, match="row names") as error:
        read_table("t.csv")
    spec, batch = read_table("t.csv", **yaml.safe_load(str(error.value).split("`")[-2]))
    assert (list(spec.inputs), spec.classes, len(batch["id"])) == (["amount"], ["p", "q"], ROW_COUNT)


def test_unlabelled_subtotals_raise_error():
    rows = [["shop", "amount", "label"]]
    for shop, amounts in zip("abcd", AMOUNTS.reshape(4, -1), strict=True):
        rows += [*([shop, amount, amount + 1] for amount in amounts), ["", amounts.sum(), (amounts + 1).sum()]]
    with pytest.raises(InputError, match="contains the totals"):
        read_table(write_rows("t.csv", rows), target_kind="numbers")


def test_unlabelled_mean_in_last_row_raises_error():
    write_table(shop=[*LABELS, ""], label=[*AMOUNTS, AMOUNTS.mean().round(2)])
    with pytest.raises(InputError, match="summary statistics"):
        read_table("t.csv", target_kind="numbers")


def test_init_finds_images_named_by_id_beside_other_features(cli):
    Path("images").mkdir()
    for index in range(30):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(f"images/{index:04d}.png")
    write_table(id=[f"{index:04d}" for index in range(30)], amount=AMOUNTS[:30], label=LABELS[:30])
    cli("init", "t.csv")
    assert yaml.safe_load(Path("trainer.yaml").read_text())["data"]["train"]["columns"]["id"]["kind"] == "image"


@pytest.mark.parametrize("value_format", ["{:.0f} bhp", "{:.1f}K", "'{}", "{}°C"])
def test_numbers_with_unsupported_unit_raise_error(value_format):
    write_table(power=list(map(value_format.format, AMOUNTS)), amount=AMOUNTS, label=LABELS)
    with pytest.raises(InputError, match=r"column 'power': .* is not a number"):
        read_table("t.csv")


def test_seat_numbers_are_categories():
    write_table(seat=[f"{index % 9}{'ABCDEF'[index // 20]}" for index in range(ROW_COUNT)], label=LABELS)
    assert TableSource(Path("t.csv"), "label").get_column_types() == {"seat": "category"}


def test_repeated_medical_record_numbers_are_a_group():
    write_table(MRN=10**6 + np.arange(ROW_COUNT) // 4, amount=AMOUNTS, label=LABELS)
    assert TableSource(Path("t.csv"), "label").choose_split("classes").method.group == "MRN"


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["0", "1", "False", "True"], "several spellings"), (["-1", *"012" * 10], "the label '-1'")],
)
def test_labels_that_are_not_distinct_classes_raise_error(labels, message):
    write_table(amount=AMOUNTS, label=np.resize(labels, ROW_COUNT))
    with pytest.raises(InputError, match=message):
        read_table("t.csv")


def test_invisible_characters_do_not_create_a_class():
    write_table(amount=AMOUNTS, label=np.resize(["p", "q", "p", "q", "p\u200b", "q\u00a0\u200e"], ROW_COUNT))
    assert read_table("t.csv")[0].classes == ["p", "q"]
