import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from trainer_cli import Task


class Pairs(Dataset):
    def __init__(self, path: str):
        arrays = np.load(path)
        self.images = torch.tensor(arrays["input"]) / 16
        self.digits = arrays["target"]

    def __len__(self):
        return len(self.digits)

    def __getitem__(self, index):
        # Half of the pairs show the same digit. A dataset's RNG is seeded for each sample and epoch.
        candidates = np.flatnonzero(self.digits == self.digits[index]) if np.random.rand() < 0.5 else len(self)
        other_index = np.random.choice(candidates)
        digit = int(self.digits[index])
        other_digit = int(self.digits[other_index])
        targets = {"same": float(digit == other_digit), "sum": float(digit + other_digit)}
        return (self.images[index], self.images[other_index]), targets


class PairNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.same = nn.Linear(64, 1)
        self.sum = nn.Linear(64, 1)

    def forward(self, left, right):
        left = self.encoder(left)
        right = self.encoder(right)
        return {"same": self.same((left - right).abs())[:, 0], "sum": self.sum(left + right)[:, 0]}


class SameAndSum(Task):
    def loss(self, outputs, batch):
        same_loss = functional.binary_cross_entropy_with_logits(outputs["same"], batch["target"]["same"])
        sum_loss = functional.huber_loss(outputs["sum"], batch["target"]["sum"])
        return {"loss": same_loss + sum_loss, "same_loss": same_loss, "sum_loss": sum_loss}
