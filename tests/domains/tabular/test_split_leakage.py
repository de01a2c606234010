"""The groups, time order, duplicates and leaking columns that `data.split: auto` and `init` detect."""

import numpy as np
import pytest
from helpers import (
    build_test_runner,
    generate_uniform_columns,
    get_validation_ids,
    load_test_config,
    run_training,
    write_blobs,
    write_table,
    write_table_config,
)
from table_helpers import SMALL_MODEL

MONTHS = [month.item() for month in np.datetime64("1990-01") + np.arange(300)]
DAYS = (np.datetime64("2020-01-01") + np.arange(300)).astype(str)
_generator = np.random.default_rng(0)


def run_init(cli):
    """Return the split that `trainer init` writes for t.csv, and its stdout and stderr."""
    result = cli("init", "t.csv")
    return load_test_config().to_dict()["data"]["split"], result.out + result.err


def write_grouped_table(group_column):
    generator = np.random.default_rng(0)
    groups = np.arange(300).repeat(6)
    write_table(
        **{group_column: [f"C{group:05}" for group in groups]},
        age=generator.normal(size=300)[groups],
        spend=generator.gamma(2, 30, 1800),
        y=generator.choice(["yes", "no"], 300)[groups],
    )
    return groups


@pytest.mark.parametrize("name", ["customer_id", "Patient", "kunde"])
def test_auto_split_keeps_groups_together_and_excludes_group_column(name):
    groups = write_grouped_table(name)
    write_table_config()
    validation_ids = get_validation_ids()
    assert len(set(groups[validation_ids])) * 6 == len(validation_ids)
    assert name not in build_test_runner().task.spec.inputs


@pytest.mark.parametrize("name", ["customer_id", "Patient", "kunde"])
def test_init_writes_group_split_that_does_not_leak(cli, name):
    write_grouped_table(name)
    split, output = run_init(cli)
    assert split == {"group": name}
    assert "are related" in output
    assert load_test_config().data.train.columns[name] == "id"
    assert run_training("train.num_passes=1", *SMALL_MODEL).metrics["val/accuracy"] < 0.6


@pytest.mark.parametrize("name", ["patientid", "CUSTOMERID", "id_patient", "cust_no", "wer"])
def test_repeated_integer_is_detected_as_group(cli, name):
    groups = np.arange(80).repeat(6)
    labels = np.random.default_rng(0).choice(["yes", "no"], 80)[groups]
    write_table(**{name: groups + 100}, a=generate_uniform_columns(480)[0], y=labels)
    assert run_init(cli)[0] == {"group": name}


def test_drifting_target_in_shuffled_file_holds_out_latest_rows(cli):
    days = np.datetime64("2020-01-01") + np.arange(500)
    random_walk = np.random.default_rng(0).normal(size=500).cumsum()
    order = np.random.default_rng(1).permutation(500)
    write_table(day=days.astype(str)[order], a=generate_uniform_columns(500, 1)[0], y=random_walk[order])
    assert run_init(cli)[0] == {"time": "day"}
    assert sorted(order[get_validation_ids()]) == list(range(400, 500))


def test_time_is_detected_across_calendar_columns(cli):
    hours = np.arange(2000)
    write_table(
        year=[2010] * 2000, month=hours // 720 + 1, day=hours // 24 % 30 + 1, hour=hours % 24, y=np.sin(hours / 50)
    )
    assert run_init(cli)[0] == {"time": ["year", "month", "day", "hour"]}
    assert get_validation_ids().tolist() == list(range(1600, 2000))


def test_long_series_are_split_by_time_and_keep_series_id(cli):
    shops = np.arange(12).repeat(60)
    days = np.tile(np.datetime64("2024-01-01") + np.arange(60), 12)
    write_table(shop_id=shops, date=days.astype(str), y=shops + generate_uniform_columns(720, 1)[0] * 3)
    assert run_init(cli)[0] == {"time": "date"}
    assert load_test_config().data.train.columns["shop_id"] == "category"


@pytest.mark.parametrize(
    ("name", "values", "is_shuffled"),
    [
        ("period", [f"{1920 + index // 4}Q{index % 4 + 1}" for index in range(300)], False),
        ("when", [month.strftime("%b %Y") for month in MONTHS], False),
        ("ts", 1_600_000_000 + 3600 * np.arange(300), False),
        ("date", [int(day.replace("-", "")) for day in DAYS], True),
        ("airborne_date", DAYS, False),
    ],
)
def test_time_is_detected_in_each_format(cli, name, values, is_shuffled):
    order = np.random.default_rng(1).permutation(300) if is_shuffled else np.arange(300)
    random_walk = np.random.default_rng(0).normal(size=300).cumsum()
    write_table(a=generate_uniform_columns(300)[0], **{name: np.asarray(values)[order]}, y=random_walk[order])
    assert run_init(cli)[0] == {"time": name}
    assert sorted(order[get_validation_ids()]) == list(range(240, 300))


def test_time_split_orders_month_names():
    write_table(
        year=[month.year for month in MONTHS[:100]],
        month=[month.strftime("%B") for month in MONTHS[:100]],
        y=generate_uniform_columns(100)[0],
    )
    write_table_config("regression", split={"time": ["year", "month"]})
    assert sorted(get_validation_ids()) == list(range(75, 100))


def test_split_override_replaces_method_and_excludes_group_column(cli):
    cities = [f"c{index % 20}" for index in range(300)]
    write_table(day=DAYS, city=cities, y=generate_uniform_columns(300)[0].cumsum())
    assert run_init(cli)[0] == {"time": "day"}
    assert list(build_test_runner("data.split={group: city}").task.spec.inputs) == ["day"]


def test_duplicate_array_samples_stay_in_one_split(mlp_config):
    original_rows = np.random.default_rng(0).permutation(600) % 200
    inputs, targets = write_blobs("train.npz", 200)
    np.savez("train.npz", input=inputs[original_rows], target=targets[original_rows])
    held_out_rows = original_rows[get_validation_ids()]
    assert len(held_out_rows) == 3 * len(set(held_out_rows))


def test_duplicate_table_rows_stay_in_one_split(cli):
    original_rows = np.random.default_rng(0).permutation(600) % 200
    first_feature, second_feature = generate_uniform_columns(200)
    labels = np.random.default_rng(1).choice(["p", "q"], 200)
    write_table(a=first_feature[original_rows], b=second_feature[original_rows], y=labels[original_rows])
    write_table_config()
    held_out_rows = original_rows[get_validation_ids()]
    assert len(held_out_rows) == 3 * len(set(held_out_rows))
    assert "67% of the rows are duplicates" in cli("init", "t.csv", "--output=new.yaml").out


@pytest.mark.parametrize(
    "columns",
    [
        {
            "a": _generator.integers(0, 3, 500),
            "b": _generator.integers(0, 4, 500),
            "c": _generator.choice(list("xyz"), 500),
        },
        {"joined": (np.datetime64("2020-01-01") + _generator.integers(0, 900, 500)).astype(str)},
        {"birth_date": (np.datetime64("1970-01-01") + np.arange(500) * 9).astype(str)},
        {"time": _generator.gamma(2, 30, 500).round(), "region_id": _generator.integers(0, 4, 500)},
        {
            "order_id": np.arange(500) + 1000,
            "city": _generator.integers(0, 60, 500).astype(str),
            "a": _generator.normal(size=500),
        },
    ],
)
def test_independent_rows_get_stratified_split_without_warning(cli, columns):
    write_table(**columns, y=np.random.default_rng(3).choice(["p", "q"], 500))
    split, output = run_init(cli)
    assert split == "stratified"
    assert "because" not in output
    assert "leaks the target" not in output
    assert "determines the target" not in output


def test_rare_class_is_in_both_splits_for_every_seed():
    first_feature, second_feature = generate_uniform_columns(555)
    write_table(a=first_feature, b=second_feature, y=np.where(np.arange(555) % 111, "fine", "fraud"))
    write_table_config(val_fraction=0.2)
    for seed in range(8):
        validation_ids = get_validation_ids(f"train.seed={seed}")
        assert len(validation_ids) == 111
        assert sum(validation_ids % 111 == 0) == 1


def test_leaking_columns_are_reported_by_init_and_train(cli):
    first_feature, second_feature = generate_uniform_columns(300)
    labels = np.random.default_rng(2).choice(["left", "stayed"], 300)
    notice_days = np.where(labels == "left", second_feature.astype(str), "")
    statuses = np.where(labels == "left", np.where(first_feature > 0, "closed", "archived"), "open")
    write_table(a=first_feature, notice_days=notice_days, status=statuses, y=labels)
    _, output = run_init(cli)
    assert "filled for one class only" in output
    assert load_test_config().data.train.columns["notice_days"] == "ignore"
    assert "'status' alone determines the target" in output
    assert "'a'" not in output
    write_table_config()
    output = cli("train", "--num-passes=1").err
    assert "notice_days (filled for one class only" in output
    assert "'status' alone" in output


def test_column_filled_for_one_of_several_labels_is_excluded():
    first_feature, second_feature = generate_uniform_columns(400)
    write_table(
        a=first_feature,
        delay=np.where(second_feature > 0.5, "3", ""),
        late=second_feature > 0.5,
        lost=first_feature > 0,
    )
    write_table_config("multi_label", target=["lost", "late"])
    assert list(build_test_runner().task.spec.inputs) == ["a"]


def test_repeated_email_addresses_define_groups(cli):
    generator = np.random.default_rng(0)
    user_indices = generator.integers(35, size=400)
    labels = generator.choice(["yes", "no"], 35)[user_indices]
    write_table(
        contact=[f"user{user_index}@example.com" for user_index in user_indices], a=generator.normal(size=400), y=labels
    )
    assert run_init(cli)[0] == {"group": "contact"}


@pytest.mark.parametrize(("has_same_target", "expected"), [(True, {"group": "order_no"}), (False, "stratified")])
def test_repeated_serial_numbers_define_groups_if_they_determine_the_target(cli, has_same_target, expected):
    generator = np.random.default_rng(0)
    orders = np.concatenate([np.arange(110), np.arange(80, 190)])
    labels = generator.choice(["yes", "no"], 220)
    write_table(order_no=5000 + orders, a=generator.normal(size=220), y=labels[orders] if has_same_target else labels)
    assert run_init(cli)[0] == expected


@pytest.mark.parametrize(
    ("name", "unit", "expected"),
    [("created", 1000, {"time": "created"}), ("sentAt", 1, {"time": "sentAt"}), ("revenue", 1, "stratified")],
)
def test_unix_timestamp_column_selects_time_split(cli, name, unit, expected):
    generator = np.random.default_rng(0)
    times = (1_672_531_200 + generator.integers(1, 90_000, 300).cumsum()) * unit
    write_table(**{name: times}, a=generator.normal(size=300), y=generator.choice(["yes", "no"], 300))
    assert run_init(cli)[0] == expected


@pytest.mark.parametrize("has_related_labels", [True, False])
def test_text_with_a_row_for_each_annotator_is_split_by_text(cli, has_related_labels):
    generator = np.random.default_rng(0)
    words = ["river", "stone", "cloud", "paper", "engine", "garden", "window", "silver"]
    texts = np.repeat([" ".join(generator.choice(words, 12)) for _ in range(60)], 3)
    labels = np.repeat(generator.choice(["ok", "toxic"], 60), 3)
    labels = labels if has_related_labels else generator.permutation(labels)
    write_table(comment=texts, annotator=["first", "second", "third"] * 60, label=labels)
    assert ("data.split is {group: comment}" in cli("init", "t.csv").out) == has_related_labels
