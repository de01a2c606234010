"""Training, backtesting and using a forecasting model."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, read_rows, run_training, write_rows
from series_data import HORIZON, STORES, generate_sales_rows, write_sales_config
from serving_helpers import run_server
from simulated_cuda import simulate_cuda

from trainer_cli import Model
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.domains.timeseries.evaluator import ForecastEvaluator
from trainer_cli.domains.timeseries.interval_adaptation import compute_width_factors
from trainer_cli.domains.timeseries.source import TimeSeriesSource
from trainer_cli.domains.timeseries.statistical import build_normal_quantiles, decompose_history
from trainer_cli.errors import InputError
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.predictions import Predictions

HEADER, *ROWS = generate_sales_rows(90)


def select_records(first_day, last_day, is_future=False, stores=STORES):
    """Return the rows of these days from 2024-01-01. The training data has the days 0 to 69."""
    first_date, last_date = (str(np.datetime64("2024-01-01") + day) for day in (first_day, last_day))
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS if first_date <= row[1] <= last_date]
    return [record | ({"units": None} if is_future else {}) for record in records if record["store"] in stores]


def write_records(path, records):
    return write_rows(path, [list(records[0]), *(record.values() for record in records)])


@pytest.fixture
def trained_run(shared_directory):
    def train_model():
        write_sales_config()
        run_training("train.refit=true", "train.num_passes=1", "data.repeat=8")

    shared_directory("forecasting", train_model)


@pytest.fixture
def model(trained_run):
    return ModelFlags(init_model_path="run").load_model()


def predict_values(model, records):
    return np.array(model.predictor.predict_items(records)["prediction"])


def test_predict_continues_the_training_data_without_its_file(cli, trained_run):
    Path("sales.csv").unlink()
    write_records("future.csv", select_records(60, 80, is_future=True))
    cli("predict", "--future=future.csv", "--interval=0.8", "--output=forecast.csv")
    rows = read_rows("forecast.csv")
    expected = select_records(70, 73)
    assert list(rows[0]) == ["store", "date", "prediction", "lower", "upper"]
    assert [(row["store"], row["date"]) for row in rows] == [(row["store"], row["date"]) for row in expected]
    assert [float(row["prediction"]) for row in rows] == pytest.approx([row["units"] for row in expected], rel=0.3)


def test_missing_known_covariates_are_an_error(cli, trained_run):
    write_records("future.csv", select_records(70, 72, is_future=True))
    assert "store='north' has no row for 2024-03-14" in cli("predict", "--future=future.csv", code=2).err


def test_forecast_from_new_rows_matches_forecast_from_full_history(model):
    future = select_records(80, 83, is_future=True)
    expected = predict_values(model, select_records(0, 79) + future)
    np.testing.assert_array_equal(predict_values(model, select_records(70, 79) + future), expected)


def test_constant_series_is_forecast_at_its_value(model):
    history = [record | {"units": 7.5} for record in select_records(0, 69)]
    records = [record | {"store": f"new {record['store']}"} for record in history + select_records(70, 73, True)]
    np.testing.assert_allclose(predict_values(model, records), 7.5, rtol=1e-4)


def test_past_input_is_not_extended_with_later_training_rows(model):
    records = select_records(0, 29) + select_records(30, 33, is_future=True)
    renamed_records = [record | {"store": f"new {record['store']}"} for record in records]
    np.testing.assert_array_equal(predict_values(model, records), predict_values(model, renamed_records))


@pytest.mark.parametrize(("column", "has_effect"), [("visitors", False), ("units", False), ("promo", True)])
def test_only_known_covariates_reach_the_model_from_the_horizon(trained_run, column, has_effect):
    model = ModelFlags(init_model_path="run/best").load_model()
    outputs = []
    for change in (0, 1):
        future = [record | {column: record[column] + change} for record in select_records(70, 73)]
        write_records("test.csv", select_records(0, 69) + future)
        ((_, output),) = model.iterate_outputs(model.build_source_loader(model.build_source_for_path("test.csv")))
        outputs.append(output)
    assert torch.equal(*outputs) != has_effect


def test_held_out_rows_do_not_affect_the_weights():
    write_sales_config()
    run_training("train.num_passes=1", save_dir="original")
    header, *rows = generate_sales_rows()
    write_sales_config([header, *([*row[:2], -5, 7, 0, row[5]] if row[1] >= "2024-02-26" else row for row in rows)])
    run_training("train.num_passes=1", save_dir="changed")
    torch.testing.assert_close(load_run_weights("changed"), load_run_weights("original"), rtol=0, atol=0)


@pytest.mark.parametrize("values", [[5.0], [0.0] * 30, [-3.0, 1e12], [0, 0, 4, None, 0, 1]])
def test_new_series_gets_finite_nested_intervals(model, values):
    records = select_records(0, len(values) + HORIZON - 1, stores=["north"])
    targets = [*values, *[None] * HORIZON]
    records = [record | {"store": "new", "units": target} for record, target in zip(records, targets, strict=True)]
    narrow_forecast, wide_forecast = (model.predictor.predict_items(records, interval=level) for level in (0.3, 0.99))
    bounds = np.array(
        [
            wide_forecast["lower"],
            narrow_forecast["lower"],
            narrow_forecast["prediction"],
            narrow_forecast["upper"],
            wide_forecast["upper"],
        ]
    )
    assert np.isfinite(bounds).all()
    assert (np.diff(bounds, axis=0) >= 0).all()


def test_history_of_another_frequency_is_an_error(model):
    with pytest.raises(InputError, match="at least 7 steps apart"):
        predict_values(model, select_records(0, 69, stores=["north"])[::7])


def test_misnamed_target_is_not_read_as_future_rows(model):
    records = [{name.replace("units", "sold"): value for name, value in row.items()} for row in select_records(70, 79)]
    with pytest.raises(InputError, match="no column 'units'"):
        predict_values(model, records)


def test_eval_metrics_match_their_definitions(cli, model):
    write_records("test.csv", select_records(0, 73))
    metrics = cli("eval", "--input=test.csv", "--json").json
    units = np.array([record["units"] for record in select_records(0, 73)]).reshape(3, -1)
    errors = np.abs(predict_values(model, select_records(70, 73, is_future=True)).reshape(3, -1) - units[:, 70:])
    scales = np.abs(units[:, 7:70] - units[:, :63]).mean(1)
    assert metrics["mase"] == pytest.approx((errors.mean(1) / scales).mean(), rel=1e-4)
    assert metrics["baseline"]["mae"] == pytest.approx(np.abs(units[:, 70:] - units[:, 63:67]).mean(), rel=1e-4)
    assert metrics["last_value_baseline"]["mae"] == pytest.approx(np.abs(units[:, 70:] - units[:, 69:70]).mean(), 1e-4)


def test_mase_denominator_covers_the_rows_before_the_stored_history():
    values = np.random.default_rng(0).normal(size=202) * np.linspace(9, 1, 202)
    write_rows("t.csv", [("step", "y"), *enumerate(values[:200])])
    source = TimeSeriesSource(Path("t.csv"), "y", "step", 2, season_lengths=[])
    spec = source.fit(np.arange(200), "numbers")
    write_rows("t.csv", [("step", "y"), *enumerate(values[200:], 200)])
    source.split_name = "test"
    assert source.load(spec).error_scales == pytest.approx([np.abs(np.diff(values[:200])).mean()])


def test_empty_known_covariate_in_the_horizon_is_an_error(model):
    records = select_records(70, 73, is_future=True)
    records[-1]["promo"] = None
    with pytest.raises(InputError, match=r"no value for 'promo' in 1 of .*store='east' for 2024-03-14"):
        predict_values(model, records)


def test_key_in_another_letter_case_continues_its_series(model):
    records = select_records(70, 71) + select_records(72, 75, is_future=True)
    renamed_records = [record | {"store": record["store"].upper()} for record in records]
    assert model.predictor.predict_items(renamed_records) == model.predictor.predict_items(records)


def test_new_numeric_key_stays_a_string_like_the_training_keys(model):
    records = select_records(70, 71, stores=["north"]) + select_records(72, 75, is_future=True, stores=["north"])
    assert set(model.predictor.predict_items([record | {"store": "9"} for record in records])["store"]) == {"9"}


def test_inspect_summarizes_a_padded_history(cli):
    write_sales_config()
    lines = [line for line in cli("inspect").out.splitlines() if "input.history" in line]
    assert any(line.endswith(" NaN") for line in lines)
    assert not any("nan" in line for line in lines)


def test_series_absent_from_a_sales_log_are_reported(cli):
    write_sales_config()
    run_training("train.num_steps=1", "data.train.gaps=zero")
    write_records("new.csv", select_records(70, 70, stores=["north"]) + select_records(71, 74, True, ["north"]))
    assert "2 training series have no row in new.csv" in cli("predict", "--input=new.csv").err
    assert "2 training series have no row in new.csv" in cli("eval", "--input=new.csv").err


def test_eval_rejects_a_file_with_only_training_rows(cli, trained_run):
    assert "no rows to evaluate" in cli("eval", "--input=sales.csv", code=2).err


def test_interval_factors_and_combination_weights_are_fitted_on_backtests(model):
    generator = torch.Generator().manual_seed(0)
    deviations = torch.tensor([0.5, 1, 2, 4])
    targets = 100 + deviations * torch.randn(4000, HORIZON, generator=generator)
    medians = torch.tensor([130.0, 100, 150, 100])[:, None].expand(4000, -1, HORIZON)
    outputs = build_normal_quantiles(medians, torch.ones(()))
    rows = Predictions.from_batch(outputs, torch.nn.functional.pad(targets, (0, 1), value=1), {}, 0)
    result = ForecastEvaluator(model.predictor.encoder, combines_forecasts=True).evaluate_predictions(rows, None)
    assert result.postprocessing.combination_weights == pytest.approx([0, 1, 0], abs=1e-3)
    assert result.postprocessing.interval_factors[1] == pytest.approx(deviations.tolist(), rel=0.05)
    assert result.details["coverage_by_step"] == pytest.approx([0.8] * HORIZON, abs=0.02)


def test_refit_keeps_the_interval_factors(model):
    validated_factors, refitted_factors = (
        np.array(PostprocessingParameters.from_saved(saved_model).interval_factors)
        for saved_model in (model.validated_model.saved_model, model.saved_model)
    )
    assert validated_factors.shape == (3, HORIZON)
    np.testing.assert_array_equal(refitted_factors, validated_factors)


def compute_factors(model, records):
    return compute_width_factors(model, model.predictor.encoder, model.encode_items(records).panel)


def test_width_factors_follow_the_coverage_of_earlier_forecasts(model):
    records = [record | {"units": record["units"] * 1.4} for record in select_records(70, 81, stores=["north"])]
    log_factor = 0
    for start in range(0, len(records), HORIZON):
        window = records[start : start + HORIZON]
        forecast = model.predictor.predict_items(
            records[:start] + [record | {"units": None} for record in window], interval=0.8
        )
        units = np.array([record["units"] for record in window])
        assert min(forecast["lower"]) > 0
        log_factor += 0.4 * (((units < forecast["lower"]) | (units > forecast["upper"])) - 0.2).sum() / 24
    assert log_factor > 0
    assert compute_factors(model, records + select_records(70, 72, stores=["south"])) == pytest.approx(
        [np.exp(log_factor), 1]
    )


def test_width_factors_ignore_training_rows_and_new_series(model):
    new_records = [record | {"store": "new"} for record in select_records(0, 89, stores=["north"])]
    assert compute_factors(model, select_records(0, 69) + new_records).tolist() == [1] * 4


def test_width_factors_scale_the_interval_around_the_same_prediction(model):
    records = select_records(0, 81, stores=["north"]) + select_records(82, 85, is_future=True, stores=["north"])
    adapted_forecast, unadapted_forecast = (
        pd.DataFrame(model.predictor.predict_items([record | {"store": name} for record in records], interval=0.5))
        for name in ("north", "new")
    )
    (factor,) = compute_factors(model, records)
    assert factor != 1
    np.testing.assert_array_equal(adapted_forecast.prediction, unadapted_forecast.prediction)
    np.testing.assert_allclose(
        adapted_forecast.upper - adapted_forecast.lower,
        factor * (unadapted_forecast.upper - unadapted_forecast.lower),
        rtol=1e-4,
    )


def test_single_count_has_at_least_poisson_deviation(model):
    encoder = model.predictor.encoder
    history = torch.full((1, encoder.history_length), torch.nan)
    history[0, -1] = 9
    state = decompose_history(history, encoder)
    assert (state.deviations * state.magnitude).min() >= 3


def test_run_resumes_exactly():
    write_sales_config()
    assert_resumes_exactly("model.dropout=0.2", stops=(7,))


def test_fine_tuning_validates_only_on_rows_after_the_refit(trained_run):
    write_rows("sales.csv", generate_sales_rows(76, ["north", "south", "east", "west"])[: 1 + 76 * 3])
    rows = build_test_runner(save_dir="tuned", init_model_path="run").val_dataloader.source
    assert rows.origins.min() == 70


def test_training_on_simulated_device_matches_cpu():
    write_sales_config()
    settings = ("train={num_passes: 1, compile: false}", "optimizer={type: sgd}")
    run_training(*settings, save_dir="cpu")
    with simulate_cuda():
        run_training(*settings, "train.device=cuda", save_dir="cuda")
    torch.testing.assert_close(load_run_weights("cuda"), load_run_weights("cpu"), rtol=1e-4, atol=1e-5)


def test_server_forecasts_request_rows_like_a_data_frame(trained_run):
    records = select_records(70, 71) + select_records(72, 75, is_future=True)
    expected = Model.load("run").predict_raw(pd.DataFrame(records), interval=0.8)
    with run_server() as server:
        assert server.predict(records, interval=0.8) == [{"id": index} | row for index, row in enumerate(expected)]
        assert "is a duplicate" in server.post_invalid({"inputs": records + records[:1]})["message"]
        assert "not in the training data" in server.post_invalid({"inputs": [{"store": "west"}]})["message"]


@pytest.mark.slow
def test_report_plots_each_series(cli, trained_run):
    cli("report", "run", "--output=report.html")
    page = Path("report.html").read_text()
    assert all(f": {store}</text>" in page for store in STORES)


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["onnx", "pt2"])
def test_exported_graph_outputs_the_calibrated_quantiles(cli, model, export_format):
    cli("export", f"--format={export_format}", f"--output=model.{export_format}")
    records = select_records(40, 72, stores=["south"]) + select_records(73, 76, is_future=True, stores=["south"])
    inputs = model.encode_items(records).read_batch(torch.tensor([0]))["input"]
    if export_format == "onnx":
        session = onnxruntime.InferenceSession("model.onnx")
        (quantiles,) = session.run(None, {name: inputs[name].numpy() for name in inputs})
    else:
        quantiles = torch.export.load("model.pt2").module()(*inputs.values()).detach().numpy()
    levels = json.loads(next(Path().glob("model*.json")).read_text())["target"]["quantile_levels"]
    expected = model.predictor.predict_items(records, interval=0.8)
    for name, level in {"lower": 0.1, "prediction": 0.5, "upper": 0.9}.items():
        assert quantiles[0, :, levels.index(level)] == pytest.approx(expected[name], rel=1e-4)
