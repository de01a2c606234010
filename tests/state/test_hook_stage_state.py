"""State that hooks create in a run's setup and teardown stages, and the code that a saved model may refer to."""

import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, run_training

from trainer_cli import Hook, Model
from trainer_cli.errors import InputError
from trainer_cli.state import tree


def add_noise(module, inputs, output):
    return output + 5 * torch.randn_like(output)


class TrainingNoiseHook(Hook):
    def before_train(self, runner):
        self.handle = runner.model.head.register_forward_hook(add_noise)

    def after_train(self, runner):
        self.handle.remove()


class DoublingLayer(torch.nn.Module):
    def forward(self, values):
        return 2 * values


class AppendLayerHook(Hook):
    def before_train(self, runner):
        runner.model.backbone.append(DoublingLayer())


class RecordStartHook(Hook):
    def before_run(self, runner):
        self.path = runner.work_dir / "notes.txt"
        self.start_time = time.time()
        self.random_value = torch.rand(()).item()


def test_final_evaluation_includes_changes_made_in_after_train(mlp_config):
    runner = run_training("train.allow=[unsaved_forward_hooks]", hooks={"custom": TrainingNoiseHook()})
    unhooked_model = Model.from_config("trainer.yaml", ["train.init_model_path=run/best", "train.save_dir=null"])
    assert runner.metrics["test/loss"] == pytest.approx(unhooked_model.evaluate()["loss"])


def test_resume_restores_random_values_but_not_paths_or_timestamps(mlp_config):
    initial_hook = RecordStartHook()
    resumed_hook = RecordStartHook()
    run_training("train.max_steps=4", hooks={"custom": initial_hook})
    shutil.copytree("run", "copy", symlinks=True)
    resume_time = time.time()
    run_training(hooks={"custom": resumed_hook}, save_dir="copy")
    assert resumed_hook.path.parent.name == "copy"
    assert resumed_hook.start_time > resume_time
    assert resumed_hook.random_value == initial_hook.random_value


def test_layer_from_lazily_imported_module_is_restored(mlp_config):
    Path("late_layer.py").write_text(
        "import torch\nclass Half(torch.nn.Module):\n    def forward(self, x):\n        return x / 2\n"
    )
    Path("adds_layer.py").write_text(
        "from trainer_cli import Hook\nclass Adds(Hook):\n    def after_train_epoch(self, runner):\n"
        "        if runner.epoch == 0:\n            from late_layer import Half\n"
        "            runner.model.backbone.append(Half())\n"
    )
    settings = ["imports=[adds_layer.py]", "hooks.adds=adds_layer.Adds"]
    run_training(*settings, save_dir="uninterrupted")
    run_training(*settings, "train.max_steps=4")
    del sys.modules["late_layer"]
    run_training(*settings)
    assert_same_run("uninterrupted", "run")


def test_saved_model_with_user_class_requires_trust_code(mlp_config):
    run_training(hooks={"custom": AppendLayerHook()})
    with pytest.raises(InputError, match=r"(?s)trust.*DoublingLayer|DoublingLayer.*trust"):
        Model.load("run")
    assert isinstance(Model.load("run", trust_code=True).module.backbone[-1], DoublingLayer)


def test_stored_dtype_cannot_name_other_torch_attributes():
    assert tree.decode_tree(tree.encode_tree(torch.bfloat16, {}), {}) is torch.bfloat16
    with pytest.raises(KeyError):
        tree.decode_tree({"$": "dtype", "of": "torch.save"}, {})
