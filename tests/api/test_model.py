"""The `Model` class, compared with plain PyTorch."""

import copy
import datetime

import duckdb
import numpy as np
import pytest
import torch
import user_code
from helpers import generate_customer_rows, load_run_weights, run_training, write_blobs, write_rows, write_table_config
from hypothesis import given, strategies
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from trainer_cli import Hook, InputError, Model, RunError
from trainer_cli.domains.tabular import record_columns

SGD_CONFIG = {"type": "sgd", "lr": 0.1, "momentum": 0.9}


class ReferenceModel:
    """A copy of a module that is trained by a plain PyTorch loop."""

    def __init__(self, module):
        self.module = copy.deepcopy(module)
        self.optimizer = torch.optim.SGD(self.module.parameters(), SGD_CONFIG["lr"], SGD_CONFIG["momentum"])

    def run_step(self, inputs, targets):
        self.optimizer.zero_grad()
        loss = functional.cross_entropy(self.module(inputs), targets)
        loss.backward()
        self.optimizer.step()
        return loss.item()


@pytest.fixture
def data():
    return tuple(map(torch.from_numpy, write_blobs("data.npz", 24)))


@pytest.fixture
def model():
    return Model(user_code.Net(), optimizer=SGD_CONFIG)


@pytest.fixture
def reference(model):
    return ReferenceModel(model.module)


@pytest.fixture
def loaded_cnn(stochastic_cnn_config):
    run_training("train.max_steps=1")
    return Model.load("run")


@pytest.fixture
def table_model():
    write_rows("t.csv", generate_customer_rows())
    write_table_config(target="label")
    return Model.from_config("trainer.yaml")


def assert_weights_match(model, reference):
    torch.testing.assert_close(model.weights(), reference.module.state_dict())


def list_changed_weights(model, initial_weights):
    return [name for name, weight in model.weights().items() if not weight.equal(initial_weights[name])]


def test_run_step_matches_reference_losses_and_gradients(model, reference, data):
    for _ in range(3):
        assert model.run_step(data) == pytest.approx(reference.run_step(*data))
    expected_gradients = {name: parameter.grad for name, parameter in reference.module.named_parameters()}
    torch.testing.assert_close(model.gradients(), expected_gradients)
    assert_weights_match(model, reference)


def test_run_step_in_evaluation_mode_does_not_update_weights(model, reference, data):
    model.training = False
    model.run_step(data)
    assert_weights_match(model, reference)


def test_non_finite_loss_raises_and_preserves_weights(model, reference, data):
    with pytest.raises(RunError, match="nan"):
        model.run_step((data[0] * torch.nan, data[1]))
    assert_weights_match(model, reference)


def test_apply_gradients_runs_one_optimizer_step(model, reference):
    for _ in range(2):
        gradient = reference.module.head.weight.grad = torch.randn(3, 7)
        model.apply_gradients({"head.weight": gradient.T.contiguous().T.numpy()})
        reference.optimizer.step()
    assert_weights_match(model, reference)


def test_virtual_batch_updates_with_mean_gradient(model, reference, data):
    model.setup_virtual_batch(3)
    for _ in range(2):
        for rows in (slice(0, 4), slice(4, 20), slice(20, 24)):
            assert_weights_match(model, reference)
            model.run_step((data[0][rows], data[1][rows]))
        reference.run_step(*data)
    assert_weights_match(model, reference)


def test_virtual_batch_sets_learning_rate_and_batch_norm_momentum():
    model = Model(user_code.ConvNet())
    model.setup_virtual_batch(2, lr=0.5, momentum=0.01)
    assert model.learning_rate == 0.5
    assert model.module.backbone[1].momentum == 0.01


def test_layer_callbacks_receive_copies_for_each_leaf_layer(data):
    module = nn.Sequential(nn.Linear(5, 3), nn.Sequential(nn.ReLU(inplace=True)))
    calls = []
    Model(module).predict(data[0], before=lambda *call: calls.append(call), after=lambda *call: calls.append(call))
    assert [(name, class_name, outputs is None) for name, class_name, _, outputs in calls] == [
        ("0", "Linear", True),
        ("0", "Linear", False),
        ("1.0", "ReLU", True),
        ("1.0", "ReLU", False),
    ]
    hidden = functional.linear(data[0], module[0].weight, module[0].bias)
    torch.testing.assert_close([calls[1][3], calls[3][2][0], calls[3][3]], [hidden, hidden, hidden.relu()])


def test_layer_callbacks_are_removed_after_call(data):
    model = Model(nn.Sequential(nn.Linear(5, 3), nn.ReLU()))
    calls = []
    model.run_step(data, after=lambda *call: calls.append(call))
    model.predict(data[0])
    assert len(calls) == 2


def test_predict_reads_dlpack_input_without_copy(model, data):
    class DlpackArray:
        __dlpack__ = data[0].__dlpack__
        __dlpack_device__ = data[0].__dlpack_device__

    input_pointers = []
    model.module.register_forward_pre_hook(lambda _, inputs: input_pointers.append(inputs[0].data_ptr()))
    model.predict(DlpackArray())
    assert input_pointers == [data[0].data_ptr()]


def test_predict_fills_output_buffer(model, reference, data):
    buffer = np.zeros((24, 3), np.float32)
    assert model.predict(data[0], out=buffer) is buffer
    torch.testing.assert_close(torch.from_numpy(buffer), reference.module(data[0]))


def test_train_on_data_loader_matches_reference(model, reference, data):
    loader = DataLoader(TensorDataset(*data), batch_size=10)
    model.train(2, loader)
    for batch in [*loader, *loader]:
        reference.run_step(*batch)
    assert_weights_match(model, reference)


def test_evaluate_returns_same_metrics_for_all_data_formats(model, reference, data):
    logits = reference.module(data[0])
    expected = {
        "loss": functional.cross_entropy(logits, data[1]).item(),
        "accuracy": (logits.argmax(1) == data[1]).double().mean().item(),
    }
    for data_source in (
        data,
        "data.npz",
        TensorDataset(*data),
        user_code.StoredData("data.npz"),
        [data],
        list(zip(*data, strict=True)),
        {"type": "arrays", "path": "data.npz"},
    ):
        assert model.evaluate(data_source, batch_size=7) == pytest.approx(expected)
        assert model.metrics == pytest.approx(expected)


@pytest.mark.parametrize("override", ["model.dropout=0", "hooks.ema.decay=0.9"])
def test_from_config_trains_like_train_command(stochastic_cnn_config, override):
    run_training(override)
    model = Model.from_config(stochastic_cnn_config, overrides=[override])
    model.train()
    torch.testing.assert_close(model.weights(), load_run_weights(), rtol=0, atol=0)


def test_second_train_call_uses_new_sample_order(stochastic_cnn_config):
    model = Model.from_config(stochastic_cnn_config)
    recorder = user_code.BatchRecorder()
    for _ in range(2):
        model.train(1, hooks=[recorder])
    assert len(recorder.batches) == 8
    assert not recorder.batches[0]["id"].equal(recorder.batches[4]["id"])


def test_custom_optimizer_updates_only_its_parameters(data):
    module = user_code.Net()
    model = Model(module, optimizer=torch.optim.SGD(module.head.parameters(), 0.1))
    initial_weights = model.weights()
    model.train(1, data)
    assert list_changed_weights(model, initial_weights) == ["head.weight", "head.bias"]


def test_transfer_trains_only_head(data):
    model = Model.transfer(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8)), nn.Linear(8, 3), optimizer=SGD_CONFIG)
    initial_weights = model.weights()
    model.train(5, data)
    model.run_step(data)
    assert list_changed_weights(model, initial_weights) == ["head.weight", "head.bias"]


def test_transfer_validates_on_data_loader(data):
    model = Model.transfer(nn.Sequential(nn.Linear(5, 8)), nn.Linear(8, 3))
    metrics = model.train(3, data, val=DataLoader(TensorDataset(*data), batch_size=10))
    assert metrics["val/loss"] == pytest.approx(model.evaluate(data)["loss"])


@pytest.mark.parametrize(
    ("weights", "allow_reshape"),
    [
        ({"head.bias": torch.ones(3), "missing": torch.ones(1)}, False),
        ({"head.bias": torch.ones(4)}, False),
        ({"head.bias": torch.ones(4)}, True),
    ],
)
def test_invalid_weight_update_changes_nothing(model, reference, data, weights, allow_reshape):
    model.predict(data[0])
    with pytest.raises(InputError):
        model.update_weights(weights, allow_reshape=allow_reshape)
    assert_weights_match(model, reference)


def test_reshaped_head_can_be_trained(model, data):
    model.run_step(data)
    model.update_weights({"head.weight": np.zeros((4, 7)), "head.bias": torch.ones(4)}, allow_reshape=True)
    assert model.outputs["output"].shape == (None, 4)
    assert model.run_step(data) == pytest.approx(np.log(4))


def test_input_spec_is_indexed_by_position_and_name(loaded_cnn):
    assert loaded_cnn.inputs[0] == loaded_cnn.inputs["input"]
    assert loaded_cnn.inputs[0].shape == (None, 1, 6, 6)
    assert loaded_cnn.inputs[0].dtype == "float32"


def test_predict_raw_equals_predict_on_preprocessed_items(loaded_cnn):
    images = np.load("train.npz")["input"]
    assert loaded_cnn.has_preprocess
    assert loaded_cnn.predict_raw(images) == loaded_cnn.predict(loaded_cnn.preprocess(images)).argmax(1).tolist()


def test_resize_keeps_only_shapes_that_model_accepts(loaded_cnn):
    loaded_cnn.resize({"input": (5, 1, 12, 12)})
    with pytest.raises(InputError):
        loaded_cnn.resize([(5, 2, 12, 12)])
    assert loaded_cnn.inputs[0].shape == (5, 1, 12, 12)
    assert loaded_cnn.outputs[0].shape == (5, 3)


def test_optimizer_hyperparameters_can_be_set(model, reference, data):
    model.learning_rate = 0.02
    model.optimizer_params = {"weight_decay": 0.3}
    reference.optimizer.param_groups[0].update(lr=0.02, weight_decay=0.3)
    model.train(1, [data])
    reference.run_step(*data)
    assert_weights_match(model, reference)
    assert model.learning_rate == 0.02
    assert model.optimizer_params["momentum"] == 0.9


def test_unknown_optimizer_hyperparameter_is_rejected(model):
    with pytest.raises(InputError, match="momentum"):
        model.optimizer_params = {"momentun": 0}


@pytest.mark.parametrize(
    ("device", "export_format", "expected"),
    [("cpu", "onnx", True), ("cpu", "checkpoint", True), ("cpu", "tflite", False), ("cuda:99", "pt2", False)],
)
def test_supports_checks_device_and_format(device, export_format, expected):
    assert Model.supports(device, export_format) is expected


def test_supports_is_false_without_required_package(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "peft")
    assert not Model.supports("cpu", "adapter")


def test_generate_requires_language_model(model):
    with pytest.raises(InputError, match="requires a language model"):
        model.generate("hello")


def test_list_of_samples_with_vector_targets_is_batched():
    model = Model(nn.Linear(5, 2), task="regression")
    recorder = user_code.BatchRecorder()
    model.train(1, [(torch.randn(5), torch.randn(2)) for _ in range(64)], hooks=[recorder], batch_size=32)
    assert [batch["target"].shape for batch in recorder.batches] == [(32, 2)] * 2


def test_hook_can_read_run_length_during_evaluation(model, data):
    class RunLengthRecorder(Hook):
        def before_run(self, runner):
            self.run_length = (runner.max_iters, runner.max_epochs)

    recorder = RunLengthRecorder()
    model.evaluate(data, hooks=[recorder])
    assert recorder.run_length == (0, 0)


def test_prediction_builds_no_optimizer_and_keeps_thread_count(stochastic_cnn_config, monkeypatch):
    run_training("train.max_steps=1")
    monkeypatch.setattr(torch.optim.Optimizer, "__init__", None)
    monkeypatch.setattr(torch, "set_num_threads", None)
    assert len(Model.load("run").predict_raw(np.load("train.npz")["input"])) == 50


def test_record_fast_path_equals_duckdb_path(table_model, monkeypatch):
    numeric_values = strategies.one_of(
        strategies.none(),
        strategies.integers(-99, 9999),
        strategies.floats(-1e4, 1e4),
        strategies.sampled_from(["12.5", "", "-7", "0.12345", "1.234", "5%"]),
    )
    dates = strategies.one_of(
        strategies.none(),
        strategies.dates(datetime.date(1950, 1, 1), datetime.date(2039, 1, 1)),
        strategies.sampled_from(["2024-02-03 04:05:06", "3 May 2024"]),
    )
    cities = strategies.sampled_from([None, " OSLO", "Köln", "n/a", 7, 7.0, "new"])
    record = strategies.fixed_dictionaries(
        {"Age": numeric_values, "spend": numeric_values, "city": cities, "joined": dates}
    )

    def preprocess_or_get_error(records):
        try:
            return table_model.preprocess(records).tolist()
        except InputError as error:
            return str(error)

    @given(strategies.lists(record, min_size=1, max_size=2))
    def assert_paths_agree(records):
        fast_path_result = preprocess_or_get_error(records)
        with monkeypatch.context() as patch:
            patch.setattr(record_columns, "_MAX_CELLS", 0)
            assert preprocess_or_get_error(records) == fast_path_result

    assert_paths_agree()


def test_record_fast_path_does_not_connect_to_duckdb(table_model, monkeypatch):
    monkeypatch.setattr(duckdb, "connect", None)
    assert len(table_model.predict_raw([{"age": 30, "spend": "12.5", "city": "Oslo", "joined": "2024-01-05"}])) == 1


class RecurrentNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(5, 3, num_layers=2, batch_first=True)

    def forward(self, inputs):
        outputs, state = self.recurrent(inputs[:, None])
        return {"logits": outputs[:, 0], "state": state}


def test_predict_on_many_rows_keeps_an_output_whose_first_axis_is_not_the_batch(mlp_config):
    model = Model.from_config("trainer.yaml", [f"model={__name__}.RecurrentNet", "task=user_code.ReconstructionTask"])
    inputs = torch.randn(5000, 5)
    torch.testing.assert_close(model.predict(inputs), model.module(inputs))
