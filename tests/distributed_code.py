"""Models, tasks and hooks for runs on several ranks."""

import os
from functools import partial

import torch
import user_code
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from trainer_cli import Hook, Task
from trainer_cli.utils.tensors import is_sharded


def get_rank():
    return int(os.environ.get("RANK", 0))


class ResidualNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        features = self.stem(inputs)
        for index, block in enumerate(self.blocks):
            features = self.apply_block(index, block, features)
        return self.head(features)

    def apply_block(self, index, block, features):
        return features + block(features)


class BlockSkippingNet(ResidualNet):
    """Every rank runs the same number of equally sized collectives, for different blocks."""

    def apply_block(self, index, block, features):
        return features if index == get_rank() else features + block(features)


class LastBlockSkippingNet(ResidualNet):
    def apply_block(self, index, block, features):
        return features if index == 2 and get_rank() == 1 else features + block(features)


class OutputDiscardingNet(ResidualNet):
    """All ranks run the same forward pass, but rank 1 skips block 0 in the backward pass."""

    def apply_block(self, index, block, features):
        residual = block(features)
        return features if index == 0 and get_rank() == 1 else features + residual


class ReentrantCheckpointNet(ResidualNet):
    def apply_block(self, index, block, features):
        if not self.training:
            return features + block(features)
        return features + checkpoint(block, features, use_reentrant=True)


class ScalarParameterNet(ResidualNet):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        return super().forward(inputs) * self.scale


class InPlaceViewNet(ResidualNet):
    """Its blocks return views, which it modifies in place."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Unflatten(1, (2, 4))) for _ in range(3))

    def apply_block(self, index, block, features):
        return block(features).add_(features.view(-1, 2, 4)).flatten(1)


class ShardingProbeNet(ResidualNet):
    """Asserts that weights are gathered in the autocast dtype, and that no full gradient outlives a micro-batch."""

    def forward(self, inputs):
        if "RANK" in os.environ:
            assert self.stem.weight.dtype == (torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32)
            assert not is_sharded(self.stem.weight)
            assert self.stem.weight.grad is None
        return super().forward(inputs)


class ForwardWriteNet(ResidualNet):
    def forward(self, inputs):
        self.head.weight.data.mul_(0.99)
        return super().forward(inputs)


class DataAssignmentNet(ResidualNet):
    def forward(self, inputs):
        layer = self.blocks[0][0]
        layer.weight.data = layer.weight.data * 0.99
        return super().forward(inputs)


class ShrinkWeights(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        runner.model.head.weight.data *= 0.9
        runner.model.stem.weight.data.mul_(0.9)


class LogWeightNorm(Hook):
    def __init__(self, completes_norm: bool = True):
        self.completes_norm = completes_norm

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        norm = runner.model.head.weight.detach().norm()
        runner.log({"norm": norm.full_tensor() if self.completes_norm and is_sharded(norm) else norm})


class WeightPenalty(Task):
    target_kind = "classes"

    def forward(self, model, batch):
        return model(batch["input"]), model.head.weight.square().sum()

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs[0], batch["target"]) + outputs[1]


class RankDependentMetric(Hook):
    """Provides a metric that improves on rank 0, and gets worse on the other ranks."""

    provides = ("val/score",)

    def after_val_epoch(self, runner, metrics=None):
        metrics["score"] = runner.epoch if get_rank() else -runner.epoch


class MainProcessMetric(RankDependentMetric):
    main_process_only = True


class RankDependentBuffer(Task):
    """Stores the rank in a buffer in training, and reports that buffer in evaluation."""

    target_kind = "classes"

    def __init__(self):
        self.statistics = nn.Module()
        self.statistics.register_buffer("rank", torch.zeros(()))

    def loss(self, outputs, batch):
        loss = functional.cross_entropy(outputs, batch["target"])
        if not self.statistics.training:
            return loss + self.statistics.rank
        assert self.step == 0 or self.statistics.rank == get_rank()
        self.statistics.rank.fill_(get_rank())
        return loss


class SparseEmbeddingNet(user_code.Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(8, 3))

    def forward(self, inputs):
        indices = inputs[:, 0].abs().long().clamp(max=7)
        return super().forward(inputs) + functional.embedding(indices, self.table, sparse=True)


class RankSizedBufferNet(user_code.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(1 + get_rank()))


class LocalMaximum:
    maximum = 0.0

    def update(self, predictions, targets):
        self.maximum = max(self.maximum, predictions.abs().max().item())

    def compute(self):
        return self.maximum


class LocalMetricTask(Task):
    target_kind = "classes"

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])

    def metrics(self):
        return {"maximum": LocalMaximum()}


class FirstClassOnly(Task):
    """A rank whose rows have no sample of class 0 returns a loss that depends on no parameter."""

    target_kind = "classes"

    def loss(self, outputs, batch):
        is_selected = batch["target"] == 0
        if not is_selected.any():
            return torch.zeros((), requires_grad=True)
        return (functional.cross_entropy(outputs, batch["target"], reduction="none") * is_selected).mean()


class RepeatRows(Task):
    """Triples every row in `prepare_batch`, which leaves the mean loss unchanged."""

    target_kind = "classes"

    def prepare_batch(self, model, batch):
        return {key: batch[key].repeat_interleave(3, dim=0) for key in ("input", "target")}

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])


class OverrideBackward(Hook):
    """From the second epoch on, accumulates gradients without firing autograd hooks, as a graph replay does."""

    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            runner.step.backward_override = partial(accumulate_gradients, runner.forward_pass)


def accumulate_gradients(forward_pass, batch, factor):
    loss, reported_values, _ = forward_pass.compute_losses(batch)
    parameters = list(forward_pass.model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss * factor, parameters), strict=True):
        parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
    return reported_values


class AddBias(Hook):
    """Adds a parameter to the model and the optimizer in the second epoch."""

    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            runner.model.head.extra_bias = nn.Parameter(torch.zeros(3))
            runner.model.head.register_forward_hook(add_extra_bias)
            runner.optimizer.add_param_group({"params": [runner.model.head.extra_bias]})


def add_extra_bias(layer, inputs, outputs):
    return outputs + layer.extra_bias


class FreezeStem(Hook):
    def before_train_epoch(self, runner):
        runner.model.stem.requires_grad_(runner.epoch == 0)


class ExitOnSecondRank(Hook):
    def after_train_epoch(self, runner):
        if runner.group.rank == 1:
            os._exit(0)


def clamp_gradient(gradient):
    return gradient.clamp(-0.02, 0.02)


class ClampedGradientNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
        for parameter in self.parameters():
            parameter.register_hook(clamp_gradient)


class SingleUpdate(Task):
    target_kind = "classes"

    def training_step(self, model, batch, optimizers):
        return optimizers["main"].update(functional.cross_entropy(model(batch["input"]), batch["target"]))


class InPlaceUpdate(Task):
    target_kind = "classes"

    def training_step(self, model, batch, optimizers):
        loss = functional.cross_entropy(model(batch["input"]), batch["target"])
        for parameter in model.parameters():
            parameter.data.sub_(0.1 * torch.autograd.grad(loss, parameter, retain_graph=True)[0])
        return loss


class AddWeightNoise(Hook):
    """Draws from the global generator, whose seed differs between the ranks."""

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for parameter in runner.model.parameters():
            parameter.data.add_(0.05 * torch.randn_like(parameter))


class ParametrizeHead(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 1:
            nn.utils.parametrize.register_parametrization(runner.model.head, "weight", nn.Tanh())


class CopyModel(Hook):
    def before_train(self, runner):
        self.average = torch.optim.swa_utils.AveragedModel(runner.model)


class PruneHead(Hook):
    def before_train(self, runner):
        prune.l1_unstructured(runner.model.head, "weight", 0.5)


class MixedDtypeNet(ResidualNet):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def forward(self, inputs):
        return super().forward(inputs) + self.offset.float()
