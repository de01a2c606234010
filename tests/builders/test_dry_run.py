from pathlib import Path

import pytest
import torch
from helpers import load_run_weights, load_test_config, read_metrics, run_training

from trainer_cli import Hook, InputError, build_runner
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.model import build_initial_model
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.distributed.process_group import ProcessGroup


def test_lazy_layer_shapes_are_inferred_from_data(cli, mlp_config):
    cli("train", "model={type: torch.nn.LazyLinear, out_features: 3}")
    assert load_run_weights()["weight"].shape == (3, 5)
    assert cli("eval", "--init-model-path", "run", "--json").json["loss"] == pytest.approx(
        read_metrics(split="test")[0]["loss"]
    )


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("model={type: user_code.Net, outputs: 2}", "3 classes"),
        ("model={type: torch.nn.Linear, in_features: 4, out_features: 3}", "input (16, 5)"),
        ("model=cnn", "requires images"),
        ("data.train=null", "data.train is not set"),
        ("data.train.path=trian.npz", "Did you mean 'train.npz'"),
        ("data.train=user_code.Stream", "cannot split an IterableDataset"),
        ("train.freeze=['*']", "no parameter to train"),
        ("train.device=cuda:99", "needs GPU 99"),
        ("task.loss={type: torch.nn.CrossEntropyLoss, reduction: sum}", "reduction: mean"),
        ("hooks.early_stopping.monitor=val/acc", "val/loss, val/accuracy"),
        ("data={drop_last: true, batch_size: 99}", "too few for one batch"),
    ],
)
def test_config_errors_are_raised_before_the_run_directory_exists(cli, mlp_config, override, expected_message):
    assert expected_message in cli("train", override, code=2).err
    assert not Path("run").exists()


def test_path_instead_of_a_config_is_an_input_error():
    with pytest.raises(InputError, match="must be a TrainerConfig; got str"):
        build_runner("trainer.yaml")


def test_summary_counts_the_parameters_that_are_not_frozen(cli, mlp_config):
    result = cli("train", "model={type: torch.nn.Linear, in_features: 5, out_features: 3}", "train.freeze=[bias]")
    assert "Linear (15 of 18 parameters)" in result.err


def test_error_in_user_code_keeps_its_traceback(cli, mlp_config):
    error = cli("train", "model={type: user_code.Net, inputs: 4}", code=1).err
    assert "user_code.py" in error
    assert "in forward" in error
    assert "trainer_cli" not in error


def test_batch_norm_drops_a_last_batch_of_one(cli, stochastic_cnn_config):
    assert "last batch of 1 sample" in cli("train", "data.batch_size=13").err
    assert read_metrics()[-1]["step"] == 9


def test_model_that_relies_on_a_hook_is_not_rejected(mlp_config):
    class ReplaceLayer(Hook):
        def before_train(self, runner):
            runner.model.backbone[1] = torch.nn.Linear(5, 7)

    assert (
        run_training("model={type: user_code.Net, inputs: 4}", hooks={"replace": ReplaceLayer()}).status == "finished"
    )


def test_sharded_model_is_never_moved_to_the_device_unsharded(mlp_config, monkeypatch):
    sharded_parameters = []
    config = load_test_config("train.strategy=fsdp")
    monkeypatch.setattr(
        "trainer_cli.distributed.fsdp.shard_model", lambda model, *_: sharded_parameters.extend(model.parameters())
    )
    data = DataModule(config, ProcessGroup(torch.device("cpu")))
    data.fit_preprocessing()
    monkeypatch.setattr(data, "fit_preprocessing", lambda *args, **kwargs: None)
    data.group = ProcessGroup(torch.device("meta"), size=2)
    build_initial_model(data, StartPoint(), may_shard=True)
    assert {parameter.device.type for parameter in sharded_parameters} == {"cpu"}
