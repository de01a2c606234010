import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainer_cli import Task


class Times(TensorDataset):
    def __init__(self, count: int):
        super().__init__(torch.linspace(0, 1, count)[:, None])


class Solution(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, time):
        return 1 + time.square() * self.net(4 * time - 2) * 10  # This enforces x(0) = 1 and x'(0) = 0.


def compute_derivative(values, time):
    return torch.autograd.grad(values.sum(), time, create_graph=True)[0]


class Oscillator(Task):
    def __init__(self, damping: float, frequency: float):
        self.damping = damping
        self.frequency = frequency

    def forward(self, model, batch):
        return model(batch["input"].requires_grad_())

    def loss(self, position, batch):
        time = batch["input"]
        damping = self.damping
        velocity = compute_derivative(position, time)
        residual = (compute_derivative(velocity, time) + 2 * damping * velocity) / self.frequency**2 + position
        damped_frequency = (self.frequency**2 - damping**2) ** 0.5
        exact = (-damping * time).exp() * (
            (damped_frequency * time).cos() + damping / damped_frequency * (damped_frequency * time).sin()
        )
        return {"loss": residual.square().mean(), "error": (position - exact).abs().mean()}
