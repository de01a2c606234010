"""`model.clip_quantiles`, and when `init` writes it for the time column."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import write_rows

from trainer_cli import InputError, Model

DAYS = np.arange(1000)
NOISE = np.random.default_rng(0).normal(size=len(DAYS))
FLUCTUATION = np.random.default_rng(1).normal(size=50).repeat(20) + 0.3 * NOISE
SEASON = 5 * np.sin(DAYS * 2 * np.pi / 365)


def init_config(cli, targets):
    dates = np.datetime64("2020-01-01") + DAYS
    write_rows("table.csv", [("date", "load", "y"), *zip(dates, NOISE[::-1], targets, strict=True)])
    cli("init", "table.csv", "--target=y")
    return yaml.safe_load(Path("trainer.yaml").read_text())


@pytest.mark.parametrize(
    ("targets", "is_clipped"),
    [
        pytest.param(FLUCTUATION, True, id="fluctuation"),
        pytest.param(FLUCTUATION + SEASON, True, id="seasonal fluctuation"),
        pytest.param(FLUCTUATION + DAYS / 50, False, id="trend"),
        pytest.param(FLUCTUATION + 8 * (DAYS >= 980), False, id="recent step"),
        pytest.param(NOISE, False, id="noise"),
    ],
)
def test_init_clips_the_time_only_if_level_shifts_are_transient(cli, targets, is_clipped):
    config = init_config(cli, targets)
    assert config["data"]["split"] == {"time": "date"}
    assert ("date" in config["model"].get("clip_quantiles", {})) == is_clipped


def test_values_above_the_quantile_produce_equal_predictions(cli):
    init_config(cli, FLUCTUATION)
    model = Model.from_config("trainer.yaml", ["model.clip_quantiles={load: 0.5}"])
    low_prediction, high_prediction, highest_prediction = model.predict_raw(
        [{"date": "2020-05-01", "load": load} for load in (-1, 0.5, 2)]
    )
    assert high_prediction == highest_prediction
    assert low_prediction != high_prediction


@pytest.mark.slow
def test_raw_onnx_export_clips_the_time(cli):
    import onnxruntime

    init_config(cli, FLUCTUATION)
    cli("train", "--num-passes=1")
    cli("export", "--output=model.onnx", "--raw")
    inputs = {"date": np.array(["2024-05-01"]), "load": np.array([0.5])}
    (actual,) = onnxruntime.InferenceSession("model.onnx").run(["prediction"], inputs)
    expected = Model.load("runs/table").predict_raw([{"date": "2024-05-01", "load": 0.5}])
    assert actual.ravel().tolist() == pytest.approx(expected, abs=1e-4)


def test_unknown_column_is_rejected(cli):
    init_config(cli, FLUCTUATION)
    with pytest.raises(InputError, match="clip_quantiles names 'day'"):
        Model.from_config("trainer.yaml", ["model.clip_quantiles={day: 0.5}"])
