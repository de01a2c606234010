from collections import deque

import numpy as np
import torch
from torch import nn

from trainer_cli import Hook


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return torch.randn(5) + index % 3, index % 3


def jitter(sample, scale: float = 0.1):
    return sample | {"input": sample["input"] + scale * torch.randn(5)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.dropout, self.head = nn.Linear(5, 4), nn.Dropout(0.3), nn.Linear(4, 3)
        self.temperature, self.mean, self.recent = 1.0, torch.zeros(5), deque(maxlen=2)
        self.noise, self.extra = np.random.default_rng(1), 0

    def forward(self, inputs):
        outputs = self.head(self.dropout(self.front(inputs - self.mean))) / self.temperature
        if not self.training:
            return outputs
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        self.recent.append(outputs.detach().mean())
        self.extra += 1
        return outputs * (1 + 0.1 * (sum(self.recent) + self.noise.random() + self.extra))

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Cool(Hook):
    def __init__(self):
        self.calls = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.calls += 1
        runner.model.temperature = 1 + 1 / self.calls
        if self.calls == 2:
            runner.model.front.requires_grad_(True)
            runner.optimizer.param_groups[0]["lr"] = 0.03
            runner.lr_scale = 0.5
        if self.calls == 4:
            runner.model.dropout.eval()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
