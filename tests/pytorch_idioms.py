"""Common idioms of PyTorch code, for tests/tasks/test_pytorch_idioms.py."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainer_cli import Task

PolicyAndValue = namedtuple("PolicyAndValue", "logits value")


@dataclass
class ActorCriticOutput:
    logits: torch.Tensor
    values: torch.Tensor


def generate_sequences(has_missing_items: bool = False):
    generator = torch.Generator().manual_seed(0)
    items = [(torch.randn(2 + index * 7 % 5, 3, generator=generator), index % 2) for index in range(16)]
    return [None if has_missing_items and index % 8 == 0 else item for index, item in enumerate(items)]


def collate_longest_first(items):
    inputs, targets = zip(*sorted(filter(None, items), key=lambda item: -len(item[0])), strict=True)
    return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(targets)


def collate_transposed(items):
    return tuple(zip(*items, strict=True))


class SumPoolingNet(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, inputs):
        return super().forward(torch.stack([sequence.sum(0) for sequence in inputs]))


class MeanPoolingNet(SumPoolingNet):
    def forward(self, inputs, lengths):
        return super().forward(inputs / lengths[:, None, None])


class ListTargetTask(Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, torch.tensor(batch["target"]))


class ActorCritic(nn.Module):
    def __init__(self, as_dataclass: bool = False):
        super().__init__()
        self.actor = nn.Linear(5, 3)
        self.critic = nn.Linear(5, 1)
        self.as_dataclass = as_dataclass

    def forward(self, inputs):
        return (ActorCriticOutput if self.as_dataclass else PolicyAndValue)(self.actor(inputs), self.critic(inputs))


class ValueLossTask(nn.Module, Task):
    def loss(self, outputs, batch):
        return (outputs.values if isinstance(outputs, ActorCriticOutput) else outputs[1]).square().mean()


class TargetNetworkTask(Task):
    target = None

    def training_step(self, model, batch, optimizers):
        self.target = self.target or copy.deepcopy(model.head).requires_grad_(False)
        features = model.backbone(batch["input"])
        loss = optimizers["main"].update((model.head(features) - self.target(features)).square().mean())
        self.target.weight.data.lerp_(model.head.weight.data, 0.3)
        return loss


class LazyPenaltyTask(Task):
    def training_step(self, model, batch, optimizers):
        inputs = batch["input"].requires_grad_()
        loss = model(inputs).square().mean()
        if self.step % 4 == 2:
            loss = loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().mean()
        return optimizers["main"].update(loss)


class CheckpointedTask(Task):
    def __init__(self, reentrant: bool):
        self.reentrant = reentrant

    def training_step(self, model, batch, optimizers):
        for optimizer in optimizers.values():
            outputs = checkpoint(model.head, model.backbone(batch["input"]), use_reentrant=self.reentrant)
            loss = optimizer.update(outputs.square().mean())
        return loss


class RawOptimizerTask(Task):
    def training_step(self, model, batch, optimizers):
        optimizers["main"].optimizer.zero_grad()


class NonCallableSchedule:
    def step(self):
        pass


def generate_token_rows():
    rows = [[(index + position) % 11 for position in range(3 + index % 4)] for index in range(16)]
    return [{"input_ids": row, "labels": row} for row in rows]


def build_tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))


def build_scripted_model():
    return torch.jit.script(nn.Linear(5, 3))
