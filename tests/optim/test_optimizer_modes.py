"""Optimizers with `train` and `eval` methods, whose evaluation weights differ from those that get gradients."""

import copy

import pytest
import torch
from helpers import assert_resumes_exactly, load_run_weights, read_metrics, run_training
from torch.nn import functional

from trainer_cli import Hook, Model

pytestmark = pytest.mark.usefixtures("mlp_config")
SETTINGS = [f"optimizer={{type: {__name__}.ScheduleFreeSgd, lr: 0.3}}", "train.num_passes=2", "data.test=null"]


class ScheduleFreeSgd(torch.optim.Optimizer):
    """Takes gradients halfway between the SGD iterate and its average, and evaluates the average."""

    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, {"lr": lr, "step": 0, "is_training": False})

    def train(self):
        self.set_mode(True, 0.5)

    def eval(self):
        self.set_mode(False, -1.0)

    @torch.no_grad()
    def set_mode(self, is_training, weight):
        (group,) = self.param_groups
        if group["is_training"] != is_training:
            group["is_training"] = is_training
            for parameter, state in self.state.items():
                parameter.lerp_(state["iterate"], weight)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["is_training"]
        group["step"] += 1
        for parameter in group["params"]:
            state = self.state[parameter] or {"iterate": parameter.clone(), "average": parameter.clone()}
            self.state[parameter] = state
            state["iterate"].sub_(parameter.grad, alpha=group["lr"])
            state["average"].lerp_(state["iterate"], 1 / group["step"])
            parameter.copy_((state["iterate"] + state["average"]) / 2)


class SwitchAroundValidation(Hook):
    def before_val(self, runner):
        runner.optimizer.eval()

    def after_val(self, runner):
        runner.optimizer.train()


class SwitchAroundEpoch(Hook):
    def before_train_epoch(self, runner):
        runner.optimizer.train()

    def after_train_epoch(self, runner):
        runner.optimizer.eval()


@pytest.mark.parametrize("hooks", [{}, {"modes": SwitchAroundValidation()}, {"modes": SwitchAroundEpoch()}])
def test_average_is_validated_and_saved(hooks):
    runner = run_training(*SETTINGS, hooks=hooks)
    averages = {name: runner.optimizer.state[value]["average"] for name, value in runner.model.named_parameters()}
    torch.testing.assert_close(load_run_weights(), averages)
    (batch,) = runner.val_dataloader
    loss = functional.cross_entropy(torch.func.functional_call(runner.model, averages, batch["input"]), batch["target"])
    assert read_metrics(split="val")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_resume_is_exact():
    assert_resumes_exactly(*SETTINGS, stops=(2, 3))


def test_model_has_the_average_between_calls_and_continues_from_the_training_weights():
    model = Model.from_config("trainer.yaml", [*SETTINGS, "hooks.checkpoint=null"])
    reference_module = copy.deepcopy(model.module)
    optimizer = ScheduleFreeSgd(reference_module.parameters(), lr=0.3)
    batch = (torch.randn(8, 5, generator=torch.Generator().manual_seed(0)), torch.arange(8) % 3)
    for uses_runner in (False, True, True, False):
        optimizer.train()
        optimizer.zero_grad()
        functional.cross_entropy(reference_module(batch[0]), batch[1]).backward()
        optimizer.step()
        if uses_runner:
            model.train(1, [batch])
        else:
            model.run_step(batch)
        averages = {name: optimizer.state[value]["average"] for name, value in reference_module.named_parameters()}
        torch.testing.assert_close(model.weights(), averages)
