import math

import torch
from torch import nn
from torch.nn import functional

from trainer_cli import BatchOp, Task


class TwoViews(BatchOp):
    def __call__(self, batch):
        return batch | {"other": batch["input"].clone()}


class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)
        )


class InfoNce(Task):
    mixes_samples = True

    def __init__(self, temperature: float = 0.2):
        self.log_scale = nn.Parameter(torch.tensor(-math.log(temperature)))  # A task's parameter trains too.

    def forward(self, model, batch):
        return [functional.normalize(model(batch[view])) for view in ("input", "other")]

    def loss(self, outputs, batch):
        first_view, second_view = map(self.gather, outputs)  # With several processes, these are the global batch.
        similarities = first_view @ second_view.T * self.log_scale.exp()
        labels = torch.arange(len(first_view), device=first_view.device)
        loss = (functional.cross_entropy(similarities, labels) + functional.cross_entropy(similarities.T, labels)) / 2
        return {"loss": loss, "found": (similarities.argmax(1) == labels).float().mean()}
