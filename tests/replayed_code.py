"""Users' code that a CUDA graph may replay, and code that it must not."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from trainer_cli import Task

RECORDED_MEANS = []
GLOBAL_STATE = {"calls": 0}


class PureNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 8)
        self.second = nn.Linear(8, 3)
        self.register_buffer("running_mean", torch.zeros(()))
        self.factor = 1.0

    def forward(self, inputs):
        hidden = functional.dropout(functional.relu(self.first(inputs)), 0.2, self.training)
        return self.second(self.transform_hidden(hidden) * self.factor)

    def transform_hidden(self, hidden):
        return hidden


class InPlaceBufferNet(PureNet):
    def transform_hidden(self, hidden):
        if self.training:
            self.running_mean.lerp_(hidden.detach().mean(), 0.1)
        return hidden - self.running_mean


class BufferReplacingNet(PureNet):
    def transform_hidden(self, hidden):
        self.running_mean = 0.9 * self.running_mean + 0.1 * hidden.detach().mean()
        return hidden - self.running_mean


class AttributeCounterNet(PureNet):
    def transform_hidden(self, hidden):
        self.factor += 0.01
        return hidden


class GlobalCounterNet(PureNet):
    def transform_hidden(self, hidden):
        GLOBAL_STATE["calls"] += 1
        return hidden * (1 + GLOBAL_STATE["calls"] // 8)


class GlobalListNet(PureNet):
    def transform_hidden(self, hidden):
        RECORDED_MEANS.append(hidden.detach().mean())
        return hidden


class PythonRandomNet(PureNet):
    def transform_hidden(self, hidden):
        return hidden * random.random()


class NumpyRandomNet(PureNet):
    def transform_hidden(self, hidden):
        return hidden * np.random.rand()


class CpuRandomNet(PureNet):
    def transform_hidden(self, hidden):
        return hidden * torch.rand(())


class ValueBranchingNet(PureNet):
    def transform_hidden(self, hidden):
        return hidden if hidden.mean() > 0.5 else 2 * hidden


class EpochDependentNet(PureNet):
    def train(self, mode=True):
        self.factor += 0.1 * mode
        return super().train(mode)


class StepScaledLossTask(Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"]) * (1 if self.step < 10 else 0.1)


class IdReadingTask(Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"]) * (1 + batch["id"][0] % 2)


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.values = torch.randn(40, 2, 5, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"input": tuple(self.values[index]), "target": index % 3}


class PairInputNet(PureNet):
    def forward(self, left, right):
        return super().forward(left - right)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(1, 8, 2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.layers(inputs[..., None])[0][:, -1])


class TwoNetworks(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 5))
        self.discriminator = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, inputs):
        return self.discriminator(inputs)


class AdversarialTask(Task):
    def training_step(self, model, batch, optimizers):
        real_samples = batch["input"]
        generated_samples = model.generator(torch.randn(len(real_samples), 2, device=real_samples.device))
        discriminator_loss = (
            functional.softplus(-model(real_samples)).mean()
            + functional.softplus(model(generated_samples.detach())).mean()
        )
        optimizers["discriminator"].update(discriminator_loss)
        return optimizers["generator"].update(functional.softplus(-model(generated_samples)).mean())


class AdaptivePoolingNet(nn.Sequential):
    """Its backward pass has no deterministic CUDA kernel."""

    def __init__(self):
        super().__init__(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(32, 3))
