"""Gradient hooks, backward passes inside a loss, and losses whose mismatch under a split appears late."""

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, assert_same_run, load_run_weights, run_training
from torch.nn import functional

from trainer_cli import Hook, InputError, Task

pytestmark = pytest.mark.usefixtures("mlp_config")
SETTINGS = ["optimizer={type: sgd, lr: 0.1}", "train.num_passes=1", "data.test=null"]


class ClampGradients(Hook):
    def before_train(self, runner):
        runner.model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        runner.model.head.bias.register_post_accumulate_grad_hook(self.halve_gradient)

    def halve_gradient(self, parameter):
        parameter.grad.mul_(0.5)


class AdversarialInputs(Task):
    target_kind = "classes"

    def forward(self, model, batch):
        inputs = batch["input"].clone().requires_grad_()
        with torch.enable_grad():
            functional.cross_entropy(model(inputs), batch["target"]).backward()
        model.zero_grad()
        return model(batch["input"] + 0.1 * inputs.grad.sign())

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])


class RenewedHook(Task):
    target_kind = "classes"
    handle = None

    def forward(self, model, batch):
        if self.handle:
            self.handle.remove()
        self.handle = model.head.weight.register_hook(lambda gradient: gradient / 2)
        return model(batch["input"])

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])


class SeparateBackward(Task):
    target_kind = "classes"

    def loss(self, outputs, batch):
        if outputs.requires_grad:
            outputs.square().mean().backward(retain_graph=True)
        return functional.cross_entropy(outputs, batch["target"])


@pytest.mark.parametrize(
    "setting", ["hooks.clip=@ClampGradients", "task=@AdversarialInputs", "task=@RenewedHook", "task=@SeparateBackward"]
)
def test_micro_batches_match_full_batch(setting):
    setting = setting.replace("@", f"{__name__}.")
    run_training(*SETTINGS, setting, save_dir="full")
    run_training(*SETTINGS, setting, "train.micro_batch_size=5", save_dir="split")
    torch.testing.assert_close(load_run_weights("split"), load_run_weights("full"))


class LateBatchTerm(Task):
    target_kind = "classes"

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"]) + (self.step >= 2) * outputs.mean(0).square().sum()


def test_term_that_starts_late_is_rejected_and_can_be_allowed():
    settings = [f"task={__name__}.LateBatchTerm", "train.micro_batch_size=8"]
    for pattern in ("Saved a checkpoint at step 4,", ""):  # Resuming without a change repeats the check.
        with pytest.raises(InputError, match=rf"(?s)At step 4, the loss is .* for its halves.*{pattern}"):
            run_training(*settings)
    run_training(*settings, "train.allow=[local_loss]")
    run_training(*settings, "train.allow=[local_loss]", save_dir="uninterrupted")
    assert_same_run("run", "uninterrupted")


class ClassWeights(Task):
    target_kind = "classes"

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"], weight=torch.tensor([1.0, 3.0, 9.0]))


def test_class_weights_are_rejected_on_rows_sorted_by_class():
    inputs = np.random.default_rng(0).normal(size=(60, 5)).astype("float32")
    np.savez("train.npz", input=inputs, target=np.arange(60) // 20)
    with pytest.raises(InputError, match=r"^The loss is .* for its halves"):
        run_training(f"task={__name__}.ClassWeights", "train.micro_batch_size=8", "data.val_fraction=null")


class NoisyLoss(Task):
    target_kind = "classes"
    call_count = 0

    def loss(self, outputs, batch):
        self.call_count += 1
        return functional.cross_entropy(outputs + torch.randn_like(outputs), batch["target"])


class CountForwardCalls(Hook):
    call_count = 0

    def before_train(self, runner):
        runner.model.head.register_forward_hook(self.count_call)

    def count_call(self, module, inputs, output):
        self.call_count += 1


def test_rechecks_have_no_side_effects():
    settings = [f"task={__name__}.NoisyLoss", "train.micro_batch_size=8", "train.num_passes=2", "data.test=null"]
    settings.append(f"hooks.counter={__name__}.CountForwardCalls")
    checked_runner = assert_resumes_exactly(*settings, stops=(4,))
    unchecked_runner = run_training(*settings, "train.allow=[local_loss]")
    assert checked_runner.task.call_count == unchecked_runner.task.call_count
    assert checked_runner.hooks.by_name["counter"].call_count == unchecked_runner.hooks.by_name["counter"].call_count
    torch.testing.assert_close(load_run_weights("uninterrupted"), load_run_weights(), rtol=0, atol=0)


class CountingTask(Task):
    target_kind = "classes"

    def __init__(self):
        self.counter = torch.nn.Module()
        self.counter.register_buffer("count", torch.zeros(()))

    def loss(self, outputs, batch):
        self.counter.count += self.counter.training
        return functional.cross_entropy(outputs, batch["target"]) * (torch.nan if self.step == 1 else 1)


def test_skipped_step_restores_buffers_of_task():
    runner = run_training(*SETTINGS, f"task={__name__}.CountingTask", "train.on_nan=skip")
    assert (runner.iter, runner.task.counter.count) == (3, 2)
