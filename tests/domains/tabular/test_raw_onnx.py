"""ONNX export of a table model, with and without its preprocessing."""

import datetime
import json
import unicodedata
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import (
    generate_uniform_columns,
    predict_columns,
    run_training,
    write_table,
    write_table_config,
)

from trainer_cli import Model

CITIES = ["Köln", "New  York", "Straße", "01234", "7.5", "a.b(c", "İzmir", "Ελλάς", "", "NA"]
CITY_VARIANTS = [
    *("KÖLN ", "new york", "STRASSE", "1234", "7,5", "A.B(C", "İZMIR", "ΕΛΛΆΣ"),
    *("null", "na", "Atlantis", "axb(c", "Ko\u0308ln"),
]
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%d/%m/%Y %H:%M", "%d.%m.%Y"),
    *("%d-%b-%y", "%B %d, %Y %I:%M %p", "%Y/%m/%d"),
]
# Each case has a function from a signal to the target, and config overrides.
CASES = {
    "threshold": (
        lambda signal: np.where(signal > 1.4, "high", "low"),
        ["task.threshold=f1", "task.loss.weight=balanced"],
    ),
    "folds": (
        lambda signal: np.digitize(signal, [0.5, 1.2]) * 5,
        ["model={type: tabular, nets: 2, waves: 4, gated: true, hidden: [16]}", "data={val_fraction: null, folds: 3}"],
    ),
    "log": (
        np.exp,
        [
            "task={type: regression, target_transform: log}",
            "model={type: tabular, hidden: [16]}",
            "data={val_fraction: null, folds: 2}",
        ],
    ),
}


def generate_timestamps(row_count, seed):
    offsets = np.random.default_rng(seed).integers(0, 30 * 365 * 1440, row_count)
    return [datetime.datetime(1990, 1, 1) + datetime.timedelta(minutes=int(minutes)) for minutes in offsets]


def write_training_table(compute_target):
    values, random_values = generate_uniform_columns(300)
    timestamps = generate_timestamps(300, 0)
    time_effects = [timestamp.weekday() / 7 + timestamp.hour / 24 for timestamp in timestamps]
    signal = values + np.resize(generate_uniform_columns(10, 1)[0], 300) + time_effects
    write_table(
        **{"the x": np.where(random_values > 0.8, "", values.astype(str))},
        city=np.resize(CITIES, 300),
        when=[timestamp.strftime("%d/%m/%Y %H:%M") for timestamp in timestamps],
        y=compute_target(signal),
    )


def write_prediction_table():
    dates = [timestamp.strftime(DATE_FORMATS[index % 7]) for index, timestamp in enumerate(generate_timestamps(89, 1))]
    columns = {
        "the x": np.resize([0.3, np.nan, -0.7, np.inf, 1e30], 91),
        "city": np.resize(np.array(CITY_VARIANTS, object), 91),
        "when": np.array(["", "n/a", *dates], object),
    }
    write_table("new.csv", **columns)
    return columns


def run_session(session, columns):
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, columns), strict=True))


def export_raw_session(cli):
    cli("export", "--init-model-path=run", "--raw", "--output=m.onnx")
    return onnxruntime.InferenceSession("m.onnx")


@pytest.mark.parametrize("case", CASES)
def test_raw_graph_matches_predict_and_rejects_invalid_dates(cli, case):
    compute_target, overrides = CASES[case]
    write_training_table(compute_target)
    write_table_config()
    cli("train", "--num-passes=3", *overrides)
    session = export_raw_session(cli)
    columns = write_prediction_table()
    actual = run_session(session, columns)
    flags = [] if case == "log" else ["--probabilities"]
    expected = predict_columns(cli, "new.csv", "--init-model-path=run", *flags)
    if case == "log":
        assert actual["prediction"].tolist() == pytest.approx(expected["prediction"], rel=1e-4)
    else:
        assert actual["prediction"].tolist() == expected["prediction"]
        labels = json.loads(Path("m.onnx.json").read_text())["labels"]
        expected_probabilities = [expected[f"probability_{label}"] for label in labels]
        np.testing.assert_allclose(actual["probabilities"].T, expected_probabilities, atol=1e-5)
    first_row = {name: values[:1] for name, values in columns.items()}
    for invalid_date in ("31/02/2024", "yesterday", "13/13/2024", "2024-01-01 24:01", "2024-01-01 10:00 soon"):
        with pytest.raises(Exception, match="'when' has a value that is not a date"):
            run_session(session, first_row | {"when": np.array([invalid_date], object)})


def test_sentinel_dates_and_targets_are_missing_in_training_and_raw_graph(cli):
    values, noise = generate_uniform_columns(400)
    days = (np.datetime64("2020-01-01") + np.random.default_rng(0).permutation(400)).astype(str).astype(object)
    days[[3, 50, 200]] = ["9999-12-31", "9999-12-31", "0001-01-01"]
    targets = values + noise / 9
    targets[[7, 9, 300]] = -9999
    values[[5, 6]] = 7
    write_table(day=days, a=values, y=targets)
    write_table_config(
        "regression", source={"missing_values": {"y": [-9999], "a": [7], "day": ["?!"]}}, split={"time": "day"}
    )
    warnings = cli("train").err
    assert "9999-12-31" in warnings
    assert "Skipped 3 rows" in warnings
    assert cli("eval", "--json").json["r2"] > 0.8
    dates = [
        "9999-12-31",
        "0001-01-01",
        "2020-03-01  10:00",
        "2020-03-01 10:00:00 UTC",
        "2020Q3",
        "Q2 2020",
        "Jul 2020",
        "2020-03-01 03:15 PM",
        "2020-03-01 12:15:00am",
        "1 Mar 2020 3:15 p.m.",
        "2020-12-31 24:00",
        "31.1.2020 24:00:00",
        "20200301",
        "20200301T1015",
        "..",
        "?!",
    ]
    actual = run_session(export_raw_session(cli), {"day": np.array(dates), "a": np.arange(len(dates), dtype=float)})
    expected = predict_columns(cli, write_table("new.csv", day=dates, a=range(len(dates))))
    assert actual["prediction"].tolist() == pytest.approx(expected["prediction"], abs=1e-4)


def test_raw_graph_has_one_column_for_each_numeric_target(cli):
    first_feature, second_feature = generate_uniform_columns(80)
    write_table(
        a=first_feature, b=second_feature, y=first_feature + second_feature, z=100 * (first_feature - second_feature)
    )
    write_table_config("regression", target=["y", "z"])
    cli("train", "--num-passes=1")
    actual = run_session(export_raw_session(cli), {"a": np.array([0.5]), "b": np.array([-0.25])})
    expected = [row["prediction"] for row in Model.load("run").predict_raw([{"a": 0.5, "b": -0.25}], details=True)]
    np.testing.assert_allclose(actual["prediction"], expected, rtol=1e-4)


@pytest.mark.slow
def test_raw_graph_supports_many_categories_and_multiple_labels(cli):
    shops = np.array([f"Shop {number}" for number in range(1500)]).repeat(2)
    write_table(shop=shops, y=np.resize(["a;b", "b", "", "a"], 3000))
    source_options = {"label_separator": ";", "columns": {"shop": "category"}}
    write_table_config("multi_label", source=source_options, split="random", batch_size=512)
    cli("train", "--num-passes=1")
    actual = run_session(export_raw_session(cli), {"shop": np.char.upper(shops).astype(object)})
    expected = predict_columns(cli, "t.csv", "--probabilities")
    np.testing.assert_allclose(actual["probabilities"][:, 0], expected["probability_a"], atol=1e-5)
    assert actual["prediction"][:, 1].tolist() == ["b" in labels for labels in expected["prediction"]]


def test_raw_export_of_array_model_raises_error(cli, trained_run_args):
    error = cli("export", *trained_run_args, "--raw", "--output=m.onnx", code=2).err
    assert "inputs other than a table's columns" in error


def test_raw_export_with_op_raises_error(cli):
    Path("table_ops.py").write_text("def keep_sample(sample):\n    return sample\n")
    write_training_table(np.exp)
    write_table_config("regression", ops=["table_ops.keep_sample"])
    cli("train", "--num-passes=1")
    assert "the op keep_sample" in cli("export", "--config=trainer.yaml", "--raw", "--output=m.onnx", code=2).err


def test_description_explains_single_logit_decoding(cli):
    Path("one_logit.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(1, 1)\n")
    (values,) = generate_uniform_columns(400, 1)
    write_table(a=values, y=values > 0)
    write_table_config()
    run_training("model={type: one_logit.build}", "train.num_passes=1")
    cli("export", "--output=m.pt2", "model={type: one_logit.build}")
    decoding = json.loads(Path("m.pt2.json").read_text())["decoding"]
    assert "output = [0, output]" in decoding["rule"]
    assert str(decoding["positive"]) == "True"


def encode_row_from_description(preprocessing, number, city, timestamp):
    """Apply the rules that an exported graph's description states."""
    minimum, maximum = preprocessing["numbers"][0]["bounds"]
    if number is not None and not minimum <= number <= maximum:
        number = None
    days = (timestamp - datetime.datetime(1970, 1, 1)) / datetime.timedelta(days=1)
    raw_features = {
        "the x": {"value": number, "missing": number is None},
        "when": {
            "value": days,
            "month": timestamp.month - 1,
            "day": timestamp.day - 1,
            "weekday": timestamp.weekday(),
            "hour": days % 1 * 24,
        },
    }
    row = []
    for feature in preprocessing["numbers"]:
        value = raw_features[feature["column"]][feature["part"]]
        row.append(((feature["fill"] if value is None else value) - feature["mean"]) / feature["std"])
    category = " ".join(unicodedata.normalize("NFC", city).casefold().split())
    if category in preprocessing["rules"]["blanks"]:
        category = ""
    categories = preprocessing["categories"]["city"]
    return [*row, categories.index(category) + 1 if category in categories else 0]


def test_description_is_sufficient_to_reproduce_predictions(cli):
    write_training_table(np.exp)
    write_table_config({"type": "regression", "target_transform": "log"})
    cli("train", "--num-passes=3")
    cli("export", "--output=m.onnx")
    description = json.loads(Path("m.onnx.json").read_text())
    for phrase in ("casefold", "0 for Monday", "0 for January", "1970"):
        assert phrase in json.dumps(description["preprocessing"]["rules"])
    assert description["decoding"]["rule"] == "prediction = exp(output * std + mean)"
    numbers = [0.2, None, 1e30, -1]
    cities = ["KÖLN", " new york", "null", "Atlantis"]
    timestamps = generate_timestamps(4, 2)
    rows = zip(numbers, cities, timestamps, strict=True)
    inputs = np.array([encode_row_from_description(description["preprocessing"], *row) for row in rows], np.float32)
    (outputs,) = onnxruntime.InferenceSession("m.onnx").run(None, {"input": inputs})
    actual = np.exp(outputs[:, 0] * description["target"]["std"] + description["target"]["mean"])
    write_table("new.csv", **{"the x": numbers}, city=cities, when=list(map(str, timestamps)))
    assert actual == pytest.approx(predict_columns(cli, "new.csv")["prediction"], rel=1e-4)
