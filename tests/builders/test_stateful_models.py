"""Momentum encoders, forward passes that write through `.data`, and losses with a term of the whole batch."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights
from reference import build_with_seed, run_reference_loop, train_with_recorder
from torch import nn
from torch.nn import functional

from trainer_cli import Hook, InputError, Task
from trainer_cli.builders.resume.behavior_changes import list_task_changes

pytestmark = pytest.mark.usefixtures("mlp_config")
SGD = "optimizer={type: sgd, lr: 0.1}"


def build_encoder():
    return nn.Sequential(nn.Linear(5, 3, bias=False), nn.BatchNorm1d(3))


class TeacherNet(nn.Module):
    def __init__(self, is_copy: bool = True):
        super().__init__()
        self.student = build_encoder()
        self.teacher = (copy.deepcopy(self.student) if is_copy else build_encoder()).requires_grad_(False)

    def forward(self, inputs):
        return self.student(inputs) + self.teacher(inputs)


class MomentumUpdate(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for teacher, student in zip(runner.model.teacher.parameters(), runner.model.student.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.2)


def test_momentum_encoder_with_batch_norm_matches_reference_loop():
    settings = [f"model={__name__}.TeacherNet", f"hooks.momentum={__name__}.MomentumUpdate", SGD]
    _, recorder = train_with_recorder(*settings)
    model = build_with_seed(TeacherNet)
    expected = run_reference_loop(
        recorder,
        model,
        torch.optim.SGD(model.parameters(), 0.1),
        lambda batch: functional.cross_entropy(model(batch["input"]), batch["target"]),
        MomentumUpdate(),
    )
    torch.testing.assert_close(load_run_weights(), expected)
    assert_resumes_exactly(*settings, stops=(2,))  # The restored teacher no longer equals the student.


@pytest.mark.parametrize("setting", ["model.is_copy=false", "train.freeze=[teacher]"])
def test_other_frozen_batch_norm_keeps_its_running_statistics(setting):
    runner, _ = train_with_recorder(f"model={__name__}.TeacherNet", setting, "train.max_steps=2")
    assert runner.model.teacher[1].num_batches_tracked == 0


@pytest.mark.parametrize(("format_version", "is_copy", "change_count"), [(2, True, 1), (2, False, 0), (3, True, 0)])
def test_resume_of_earlier_format_reports_momentum_encoder(format_version, is_copy, change_count):
    runner = build_test_runner(f"model={{type: {__name__}.TeacherNet, is_copy: {is_copy}}}")
    checkpoint = SimpleNamespace(manifest=SimpleNamespace(format_version=format_version))
    changes, _ = list_task_changes(checkpoint, runner.step, runner.hooks)
    assert [change.partition(":")[0] for change in changes] == ["teacher.1"] * change_count


class RunningMeanBlock(nn.Sequential):
    def __init__(self, style):
        super().__init__(nn.Linear(5, 3))
        self.style = style
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, inputs):
        outputs = super().forward(inputs)
        mean = outputs.detach().mean(0)
        if self.training and self.style == "method":
            self.mean.data.lerp_(mean, 0.1)
        elif self.training and self.style == "index":
            self.mean.data[0] = mean[0]
        elif self.training and self.style == "assignment":
            self.mean.data = mean
        return (outputs - self.mean.data).tanh()


def build_running_mean_net(style: str):
    return nn.Sequential(RunningMeanBlock(style))


@pytest.mark.parametrize("style", ["method", "index", "assignment"])
def test_block_that_writes_through_data_cannot_be_checkpointed(style):
    model = f"model={{type: {__name__}.build_running_mean_net, style: {style}}}"
    with pytest.raises(InputError, match=r"a block changes model\.0\.mean"):
        build_test_runner(model, "train.activation_checkpointing=true")


def test_block_that_reads_through_data_can_be_checkpointed():
    model = f"model={{type: {__name__}.build_running_mean_net, style: read}}"
    assert build_test_runner(model, "train.activation_checkpointing=true").plan.checkpoints_activations


class CenteredLoss(Task):
    target_kind = "classes"

    def __init__(self, is_persistent: bool):
        self.statistics = nn.Module()
        self.statistics.register_buffer("center", torch.zeros(3), persistent=is_persistent)

    def loss(self, outputs, batch):
        loss = functional.cross_entropy(outputs - self.statistics.center, batch["target"])
        self.statistics.center = outputs.detach().mean(0)
        return loss


@pytest.mark.parametrize("is_persistent", [True, False])
def test_reassigned_buffer_is_reported_for_micro_batches(cli, is_persistent):
    task = f"task={{type: {__name__}.CenteredLoss, is_persistent: {is_persistent}}}"
    messages = cli("train", task, "train={micro_batch_size: 4, max_steps: 1}").err
    assert ("writes to task.statistics.center." in messages) == is_persistent


class LoadBalancing(Task):
    target_kind = "classes"

    def __init__(self, factor: float = 1.0):
        self.factor = factor

    def loss(self, outputs, batch):
        balance = outputs.softmax(1).mean(0).square().sum()
        return {"loss": functional.cross_entropy(outputs, batch["target"]) + self.factor * balance, "balance": balance}


BALANCED_MICRO_BATCHES = [f"task={__name__}.LoadBalancing", "train.micro_batch_size=4", SGD]


def test_error_names_the_term_that_depends_on_the_split():
    with pytest.raises(InputError, match=r"`balance` is .* train\.allow: \[local_loss\]"):
        build_test_runner(*BALANCED_MICRO_BATCHES, "task.factor=100")


def test_logged_value_that_depends_on_the_split_is_reported(cli):
    assert "own rows: `balance` is" in cli("train", *BALANCED_MICRO_BATCHES, "task.factor=0", "train.max_steps=1").err


def test_allowed_local_loss_is_the_mean_over_micro_batches():
    model_setting = "model={type: torch.nn.Linear, in_features: 5, out_features: 3}"
    _, recorder = train_with_recorder(
        *BALANCED_MICRO_BATCHES, model_setting, "train.allow=[local_loss]", "data={batch_size: 8, drop_last: true}"
    )
    model = build_with_seed(lambda: nn.Linear(5, 3))

    def compute_loss(batch):
        parts = zip(batch["input"].split(4), batch["target"].split(4), strict=True)
        return sum(LoadBalancing().loss(model(inputs), {"target": targets})["loss"] for inputs, targets in parts) / 2

    expected = run_reference_loop(recorder, model, torch.optim.SGD(model.parameters(), 0.1), compute_loss)
    torch.testing.assert_close(load_run_weights(), expected)
