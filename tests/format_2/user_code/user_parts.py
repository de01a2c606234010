from collections import deque

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from trainer_cli import DataCallback, Hook, Task


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(5, 4)
        self.head = nn.Linear(4, 3)
        self.mean = torch.zeros(5)
        self.recent_outputs = deque(maxlen=2)
        self.generator = np.random.default_rng(1)

    def forward(self, inputs):
        outputs = self.head(self.body(inputs - self.mean))
        if not self.training:
            return outputs
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        self.recent_outputs.append(outputs.detach().mean())
        return outputs * (1 + 0.1 * (sum(self.recent_outputs) + self.generator.random()))


class Alternating(Task):
    target_kind = "classes"

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])

    def training_step(self, model, batch, optimizers):
        self.call_count += 1
        for name in ("head", "body"):
            loss = optimizers[name].update(self.loss(model(batch["input"]), batch) * (1 + 1 / self.call_count))
        return loss


class Jitter:
    def __init__(self, scale: float = 0.1):
        self.scale = scale

    def __call__(self, sample):
        return sample | {"input": sample["input"] + self.scale * torch.randn(5)}


class GrowJitter(DataCallback):
    count = 0

    def ds_step_end(self, context):
        self.count += 1
        context.ops["Jitter"].scale = 0.1 * self.count


class Decay(Hook):
    def __init__(self):
        self.count = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.count += 1
        runner.lr_scale = 0.9**self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
