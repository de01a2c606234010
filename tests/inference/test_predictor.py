"""`Predictor`: repeated and concurrent calls."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from trainer_cli import Model
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.inference.prediction.predictor import append_input_columns

ITEMS = list(np.random.default_rng(0).normal(size=(40, 1, 6, 6)).astype(np.float32))


@pytest.fixture
def model(cli, stochastic_cnn_config):
    """A model with dropout and batch norm, whose outputs would differ in training mode."""
    cli("train", "train.max_steps=2")
    return ModelFlags(init_model_path="run").load_model()


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("has_open_session", [False, True])
def test_concurrent_calls_match_sequential_calls(model, frequent_thread_switches, has_open_session):
    predictor = model.predictor
    requests = [ITEMS[:item_count] for item_count in np.random.default_rng(1).integers(1, 40, 24)]

    def predict_request(items):
        return predictor.predict_items(items, probabilities=True)

    with predictor.open_session(ITEMS) if has_open_session else nullcontext():
        expected = list(map(predict_request, requests))
        with ThreadPoolExecutor(4) as executor:
            assert list(executor.map(predict_request, requests)) == expected


def test_open_session_skips_per_call_setup(model, monkeypatch):
    expected = model.predictor.predict_items(ITEMS)
    with model.predictor.open_session(ITEMS) as predictor:
        monkeypatch.setattr("trainer_cli.inference.loaded_model.open_session", None)
        actual = predictor.predict_items(ITEMS)
        assert torch.is_grad_enabled()
    assert actual["prediction"] == expected["prediction"]
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)


def test_prediction_restores_training_mode_and_weights(model):
    module = model.model_context.forward_pass.model
    weights_before = copy.deepcopy(module.state_dict())
    with model.predictor.open_session(ITEMS) as predictor:
        predictor.predict_items(ITEMS)
        assert not module.training
    assert module.training
    torch.testing.assert_close(module.state_dict(), weights_before, rtol=0, atol=0)


def test_deep_copy_of_model_has_equal_predictions():
    model = Model(torch.nn.Linear(5, 3))
    inputs = torch.ones(2, 5)
    assert copy.deepcopy(model).predict(inputs).equal(model.predict(inputs))


def test_kept_columns_with_colliding_names_are_all_written():
    columns = append_input_columns({"id": [1]}, {"id": [2], "input_id": [3]})
    assert columns == {"id": [1], "input_input_id": [2], "input_id": [3]}
