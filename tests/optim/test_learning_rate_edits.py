"""The learning rates that updates use, when hooks, the caller or a torch scheduler's constructor change them."""

import pytest
import torch
from helpers import assert_resumes_exactly, run_training

from trainer_cli import Hook, Model

pytestmark = pytest.mark.usefixtures("mlp_config")
SETTINGS = ["optimizer={type: adamw, lr: 0.1, schedule: constant}", "train.num_passes=1", "data.test=null"]


class RecordRates(Hook):
    priority = "HIGHEST"

    def __init__(self):
        self.rates = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.rates += [group["lr"] for group in runner.optimizer.param_groups]


class WarmUpScale(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.lr_scale = (runner.iter + 1) / 4


class WarmUpFirstGroup(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.optimizer.param_groups[0]["lr"] = 0.1 * (runner.iter + 1) / 4


class WarmUpAfterEachStep(Hook):
    def before_train(self, runner):
        runner.optimizer.param_groups[0]["lr"] = 0.025

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.optimizer.param_groups[0]["lr"] += 0.025


class CycleWithOwnScheduler(Hook):
    def before_train(self, runner):
        self.scheduler = torch.optim.lr_scheduler.CyclicLR(runner.optimizer, 0.025, 0.125, step_size_up=4)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.scheduler.step()


class WarmUpFromAssignedRate(CycleWithOwnScheduler):
    def before_train(self, runner):
        for group in runner.optimizer.param_groups:
            group["lr"] = 0.025
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(runner.optimizer, lambda step: step + 1)


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize(
    "setting",
    [
        "hooks.warmup=@WarmUpScale",
        "hooks.warmup=@WarmUpFirstGroup",
        "hooks.warmup=@WarmUpAfterEachStep",
        "hooks.warmup=@CycleWithOwnScheduler",
        "hooks.warmup=@WarmUpFromAssignedRate",
        "optimizer.schedule={type: CyclicLR, base_lr: 0.025, max_lr: 0.125, step_size_up: 4}",
    ],
)
def test_every_group_warms_up_from_the_first_step(setting):
    settings = [text.replace("@", f"{__name__}.") for text in (setting, "hooks.record=@RecordRates")]
    runner = assert_resumes_exactly(*SETTINGS, *settings, stops=(1,))
    assert runner.hooks.by_name["record"].rates == pytest.approx([0.025, 0.025, 0.05, 0.05, 0.075, 0.075])


class EditOptions(Hook):
    """Edits the first `group_count` groups after each step."""

    def __init__(self, group_count: int):
        self.group_count = group_count

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for group in runner.optimizer.param_groups[: self.group_count]:
            group["betas"] = (group["betas"][0] * 0.8, 0.9)
            group["eps"] *= 100


@pytest.mark.parametrize("optimizer_type", ["adamw", "muon"])
def test_options_of_the_first_group_apply_to_the_biases(optimizer_type):
    settings = [*SETTINGS, f"optimizer.type={optimizer_type}", f"hooks.edit.type={__name__}.EditOptions"]
    expected_weights = run_training(*settings, "hooks.edit.group_count=2", save_dir="all_groups").model.state_dict()
    runner = assert_resumes_exactly(*settings, "hooks.edit.group_count=1", stops=(1, 2))
    torch.testing.assert_close(runner.model.state_dict(), expected_weights, rtol=0, atol=0)


def test_biases_keep_their_own_options_and_have_no_decay():
    model = Model.from_config("trainer.yaml", [*SETTINGS, "optimizer.weight_decay=0"])
    matrix_group, vector_group = model.optimizer.param_groups
    vector_group["eps"] = 1e-3
    matrix_group.update(eps=1e-5, weight_decay=0.1, betas=(0.5, 0.6))
    model.train()
    assert [vector_group[name] for name in ("eps", "weight_decay", "betas")] == [1e-3, 0, (0.5, 0.6)]


def test_configured_group_keeps_its_rate():
    recorder = RecordRates()
    run_training(
        *SETTINGS, "optimizer.groups=[{match: head}]", hooks={"warmup": WarmUpFirstGroup(), "record": recorder}
    )
    assert recorder.rates[-2:] == [0.1, 0.1]


def test_torch_scheduler_starts_from_the_assigned_rate():
    model = Model.from_config(
        "trainer.yaml", [*SETTINGS, "optimizer.schedule={type: CosineAnnealingWarmRestarts, T_0: 2}"]
    )
    model.learning_rate = 0.02
    recorder = RecordRates()
    model.train(hooks=[recorder])
    assert recorder.rates[::2] == pytest.approx([0.02, 0.01, 0.02])
    assert model.learning_rate == pytest.approx(0.02)
