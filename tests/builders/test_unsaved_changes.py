"""Changes outside the training steps: weights in `after_train`, forward hooks, and the state of custom ops."""

from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, load_run_weights, run_training
from torch.nn.utils import prune

from trainer_cli import Hook, Model
from trainer_cli.checkpoint.run_directory import RunDirectory
from trainer_cli.errors import InputError

pytestmark = pytest.mark.usefixtures("mlp_config")
SCALING_SETTINGS = [f"hooks.scale={{type: {__name__}.ScaleAfterTraining, factor: -1}}", "train.num_passes=2"]


class ScaleAfterTraining(Hook):
    def __init__(self, factor: float):
        self.factor = factor

    def after_train(self, runner):
        runner.model.head.weight.data.mul_(self.factor)


class PruneAfterTraining(Hook):
    def after_train(self, runner):
        prune.l1_unstructured(runner.model.head, "weight", 0.5)


class ReplaceAfterTraining(Hook):
    def after_train(self, runner):
        runner.weights_to_score = {"head.weight": -runner.model.head.weight.detach()}


@pytest.mark.parametrize("hook_type", [PruneAfterTraining, ReplaceAfterTraining])
def test_final_metrics_are_those_of_the_loaded_model(hook_type):
    runner = run_training("train.num_passes=1", hooks={"final": hook_type()})
    model = Model.from_config("trainer.yaml", ["train.init_model_path=run", "train.save_dir=null"])
    last_weight = load_run_weights()["head.weight"]
    expected_weight = -last_weight if hook_type is ReplaceAfterTraining else runner.model.head.weight
    assert not expected_weight.equal(last_weight)
    assert model.module.head.weight.equal(expected_weight)
    for split in ("val", "test"):
        assert runner.metrics[f"{split}/loss"] == pytest.approx(model.evaluate(split)["loss"])


def test_final_weights_replace_the_moving_average():
    runner = run_training(*SCALING_SETTINGS, "hooks.ema.decay=0.9")
    assert load_run_weights(name="best")["head.weight"].equal(runner.model.head.weight)
    assert run_training(*SCALING_SETTINGS, "hooks.ema.decay=0.9").metrics == runner.metrics


def test_unchanged_weights_keep_the_best_checkpoint():
    run_training("train.num_passes=1", hooks={"scale": ScaleAfterTraining(1)})
    assert Path("run/best").resolve().name == "pass-00000"


def test_extended_and_interrupted_run_continues_from_the_training_weights(monkeypatch):
    expected_runner = run_training(*SCALING_SETTINGS, save_dir="uninterrupted")
    run_training(*SCALING_SETTINGS, "train.max_steps=4")
    write_record = RunDirectory.write_record

    def fail_at_the_end(run_directory, record):
        if record.ending:
            raise KeyboardInterrupt
        write_record(run_directory, record)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "write_record", fail_at_the_end)
        run_training(*SCALING_SETTINGS)
    assert run_training(*SCALING_SETTINGS).metrics == expected_runner.metrics
    assert_same_run("run", "uninterrupted")
    assert load_run_weights(name="best")["head.weight"].equal(-load_run_weights()["head.weight"])
    assert [path.name for path in Path("run").glob("final-*")] == ["final-000000006"]


def test_final_weights_in_a_bucket_are_loaded_and_replaced_by_a_longer_run(s3, switch_cache_directory):
    run_training(*SCALING_SETTINGS, save_dir="uninterrupted")
    for epoch_count in (1, 2):
        run_training(*SCALING_SETTINGS, f"train.num_passes={epoch_count}", save_dir=f"{s3.url}/run")
        switch_cache_directory()
    weights = Model.load(f"{s3.url}/run", trust_code=True).weights()
    torch.testing.assert_close(weights, load_run_weights("uninterrupted", name="best"), rtol=0, atol=0)
    assert weights["head.weight"].equal(-load_run_weights("uninterrupted")["head.weight"])


def test_model_keeps_the_final_weights():
    model = Model.from_config("trainer.yaml")
    expected_loss = run_training(*SCALING_SETTINGS).metrics["val/loss"]
    assert model.train(2, hooks=[ScaleAfterTraining(-1)])["val/loss"] == pytest.approx(expected_loss)
    torch.testing.assert_close(model.weights(), load_run_weights(name="best"))


class ScaleInForwardHook(Hook):
    def __init__(self, factor: float):
        self.factor = factor
        self.call_count = 0

    def before_train(self, runner):
        runner.model.head.register_forward_hook(self.scale_output)

    def scale_output(self, module, inputs, output):
        self.call_count += 1
        return self.factor * output


def test_forward_hook_that_changes_outputs_stops_the_run_until_it_is_allowed():
    settings = [f"hooks.scale={{type: {__name__}.ScaleInForwardHook, factor: 0.5}}", "train.num_passes=2"]
    with pytest.raises(InputError, match=r"(?s)registered on model\.head.*Saved a checkpoint at step 3,"):
        run_training(*settings)
    with pytest.raises(InputError, match=r"registered on model\.head"):
        run_training(*settings)
    settings.append("train.allow=[unsaved_forward_hooks]")
    run_training(*settings)
    run_training(*settings, save_dir="uninterrupted")
    assert_same_run("run", "uninterrupted")


def test_forward_hook_is_rejected_in_a_run_shorter_than_an_epoch():
    with pytest.raises(InputError, match=r"registered on model\.head"):
        run_training("train.max_steps=2", hooks={"scale": ScaleInForwardHook(0.5)})


def test_forward_hook_that_only_records_is_accepted_and_sees_no_check():
    checked_hook = ScaleInForwardHook(1)
    unchecked_hook = ScaleInForwardHook(1)
    run_training(hooks={"scale": checked_hook})
    run_training("train.allow=[unsaved_forward_hooks]", hooks={"scale": unchecked_hook}, save_dir="unchecked")
    assert checked_hook.call_count == unchecked_hook.call_count


@pytest.mark.parametrize("factor", [1, 0.5])
def test_bundle_rejects_only_a_forward_hook_that_changes_outputs(factor):
    model = Model.from_config("trainer.yaml")
    model.train(1, hooks=[ScaleInForwardHook(factor)])
    if factor != 1:
        with pytest.raises(InputError, match=r"registered on model\.head"):
            model.export("model.bundle")
        assert not Path("model.bundle").exists()
        return
    model.export("model.bundle")
    assert Model.load("model.bundle", trust_code=True).evaluate("val") == model.evaluate("val")


class SubtractRunningMean:
    def __init__(self):
        self.mean = torch.zeros(5)

    def __call__(self, sample):
        self.mean.lerp_(torch.as_tensor(sample["input"]), 0.1)
        return sample | {"input": torch.as_tensor(sample["input"]) - self.mean}


class CacheAndCount:
    def __init__(self):
        self.cache = {}
        self.count = 0

    def __call__(self, sample):
        self.count += 1
        inputs = torch.as_tensor(sample["input"])
        return sample | {"input": self.cache.setdefault(str(inputs.tolist()), inputs.tanh()) + 1 / self.count}


def test_op_state_that_a_loaded_model_would_lack_stops_the_run_until_it_is_allowed():
    settings = [f"data.ops=[{__name__}.SubtractRunningMean]", "train.num_passes=2"]
    with pytest.raises(InputError, match=r"(?s)SubtractRunningMean has changed.*Saved a checkpoint at step 3,"):
        run_training(*settings)
    with pytest.raises(InputError, match="SubtractRunningMean has changed"):
        run_training(*settings, "train.max_steps=2", save_dir="short")
    settings.append("train.allow=[unsaved_data_state]")
    run_training(*settings)
    run_training(*settings, save_dir="uninterrupted")
    assert_same_run("run", "uninterrupted")


@pytest.mark.parametrize("op", ["{type: @CacheAndCount}", "{type: @SubtractRunningMean, training_only: true}"])
def test_op_state_that_a_loaded_model_does_not_need_is_accepted_and_sees_no_check(op):
    setting = f"data.ops=[{op}]".replace("@", f"{__name__}.")
    run_training(setting)
    run_training(setting, "train.allow=[unsaved_data_state]", save_dir="unchecked")
    assert_same_run("run", "unchecked")
