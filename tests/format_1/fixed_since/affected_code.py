import torch
from torch import nn

from trainer_cli import Task


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(5), requires_grad=False)
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, inputs):
        if self.training:
            self.mean.lerp_(inputs.mean(0), 0.1)
        return (inputs - self.mean) * self.scale


class Net(nn.Sequential):
    def __init__(self):
        teacher = nn.Sequential(nn.Linear(5, 5), nn.Dropout()).requires_grad_(False).eval()
        super().__init__(Centre(), teacher, nn.Linear(5, 3))


class Annealed(Task):
    target_kind = "classes"

    def __init__(self):
        self.calls, self.temperature = 0, nn.Parameter(torch.ones(()))

    def loss(self, outputs, batch):
        self.calls += torch.is_grad_enabled()
        penalty = self.calls / 20 * outputs.square().mean()
        return nn.functional.cross_entropy(outputs / self.temperature, batch["target"]) + penalty
