"""User-defined models, datasets, ops and hooks that test configs refer to."""

import importlib
import os
import random
import signal
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from trainer_cli import DataCallback, Hook, Task


class Net(nn.Module):
    def __init__(self, width: int = 7, inputs: int = 5, outputs: int = 3):
        super().__init__()
        self.backbone = nn.Sequential(nn.Flatten(), nn.Linear(inputs, width), nn.Tanh())
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs):
        return self.head(self.backbone(inputs))


class ConvNet(nn.Module):
    def __init__(self, view: bool = False, skip: bool = False, dropout: float = 0.0, statistics: bool = True):
        super().__init__()
        self.view = view
        self.skip = skip
        self.backbone = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.BatchNorm2d(4, track_running_stats=statistics),
            nn.Dropout(dropout),
            nn.ReLU(),
        )
        self.head = nn.Linear(4 * 36, 3)

    def forward(self, inputs):
        features = self.backbone(inputs) + (inputs if self.skip else 0)
        return self.head(features.view(len(inputs), -1) if self.view else features.flatten(1))


class CountingNet(Net):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) / self.calls


class TemperedNet(Net):
    temperature = 1.0

    def forward(self, inputs):
        return super().forward(inputs) / self.temperature


class TemperatureScheduleHook(Hook):
    def before_train_epoch(self, runner):
        runner.model.temperature = 1 / (1 + runner.epoch)


class OutOfMemoryNet(Net):
    def forward(self, inputs):
        if len(inputs) > 5 and self.training:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(inputs)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class WrongBackwardNet(Net):
    def forward(self, inputs):
        return self.head(_Doubled.apply(self.backbone(inputs)))


class RandomData(Dataset):
    """Samples from all three global generators."""

    def __init__(self, count: int = 30, log: str | None = None, seconds: float = 0):
        self.count = count
        self.log = log
        self.seconds = seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{index}\n")
        time.sleep(self.seconds)
        random_values = [torch.rand(()).item(), np.random.rand(), random.random()]
        return torch.tensor([*random_values, index % 3, 1.0]), index % 3


class StoredData(Dataset):
    def __init__(self, path: str):
        self.arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}

    def __len__(self):
        return len(self.arrays["input"])

    def __getitem__(self, index):
        return self.arrays["input"][index], self.arrays["target"][index]


class Stream(IterableDataset):
    def __iter__(self):
        yield torch.zeros(5), 0


class RaggedTokens(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        tokens = torch.randint(11, (7,), generator=torch.Generator().manual_seed(index))
        return tokens[:-1], tokens[1:].where(torch.arange(6) <= index % 6, -100)


class ReconstructionTask(Task):
    def loss(self, outputs, batch):
        return (outputs - batch["input"]).square().mean()


def add_in_place(sample, amount: float = 1.0):
    sample["input"] += amount
    return sample


def add_jitter(sample, scale: float = 0.1):
    return sample | {"input": sample["input"] + scale * float(np.random.rand()) * torch.randn(sample["input"].shape)}


def fail_on_seven(sample):
    if sample["id"] == 7:
        raise KeyError("no such thing")
    return sample


class PauseAt(Hook):
    observes_only = True

    def __init__(self, step: int):
        self.step = step

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == self.step:
            runner.request_stop(finished=False)


class FailAt(PauseAt):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == self.step and runner.group.rank == runner.group.size - 1:
            raise ZeroDivisionError("the hook failed")


class SignalAt(Hook):
    """Signals this process, or its process group, once. It first creates the marker file `signalled`."""

    observes_only = True

    def __init__(self, step: int, name: str = "SIGTERM", rank: int = 0, signal_group: bool = False):
        self.step = step
        self.signal_number = getattr(signal, name)
        self.rank = rank
        self.signal_group = signal_group

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == self.step and runner.group.rank == self.rank and not Path("signalled").exists():
            Path("signalled").touch()
            if self.signal_group:
                os.killpg(os.getpgrp(), self.signal_number)
            else:
                os.kill(os.getpid(), self.signal_number)


class HangAt(PauseAt):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == self.step:
            Path("hanging").touch()
            time.sleep(120)


class BatchRecorder(Hook):
    observes_only = True

    def __init__(self, file: str | None = None):
        self.batches = []
        self.file = file

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.batches.append(data_batch)
        if self.file:
            with Path(self.file).open("a") as file:
                file.writelines(f"{runner.epoch} {sample_id}\n" for sample_id in data_batch["id"].tolist())


class ScriptedMetricHook(Hook):
    """Reports the next of `scores` as val/score at each validation."""

    provides = ("val/score",)

    def __init__(self, scores: list[float]):
        self.scores = scores

    def after_val_epoch(self, runner, metrics=None):
        metrics["score"] = self.scores[runner.epoch - 1]


class MutatingHook(Hook):
    """Has state, resets it at each epoch, consumes random numbers, and changes the learning rate and the weights."""

    def before_train(self, runner):
        self.total = 0.0

    def before_train_epoch(self, runner):
        self.steps = np.zeros(1)
        runner.lr_scale *= 0.5 + random.random() / 2
        for parameter in runner.model.parameters():
            parameter.data.mul_(0.99)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.steps += 1
        self.total += outputs["loss"].item() * np.random.rand()
        runner.log({"total": self.total, "steps": self.steps[0]})

    def state_dict(self):
        return {"total": self.total, "steps": self.steps}

    def load_state_dict(self, state):
        self.total = state["total"]
        self.steps = state["steps"]


class IncrementOptionCallback(DataCallback):
    def __init__(self, op: str, option: str, step_size: int = 1):
        super().__init__(step_size)
        self.op = op
        self.option = option

    def ds_step_begin(self, context):
        op = context.ops[self.op]
        setattr(op, self.option, getattr(op, self.option) + 1)


class StatefulNet(Net):
    """Keeps state that is in no state_dict."""

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)
        self.mean = torch.zeros(5)
        self._calls = 0
        self.register_buffer("level", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        if self.training:
            self._calls += 1
            self.level += 0.1
            self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        return super().forward(self.dropout(inputs - self.mean) + self.level) / (1 + 1 / (1 + self._calls))


class DropoutChangeHook(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if runner.iter == 1:
            runner.model.dropout.p = 0.2
        if runner.iter == 3:
            runner.model.dropout.eval()


class CustomGeneratorData(RandomData):
    def __init__(self):
        super().__init__(count=50)
        self.numpy = np.random.default_rng(0)
        self.inner = [random.Random(0), torch.Generator()]

    def __getitem__(self, index):
        random_values = [self.numpy.random(), self.inner[0].random(), torch.rand((), generator=self.inner[1]).item()]
        return torch.tensor([*random_values, index % 3, 1.0]), index % 3


class UnfreezeHook(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            runner.model.requires_grad_(True)


class EvalTemperatureNet(TemperedNet):
    def forward(self, inputs):
        if not self.training:
            self.temperature = 0.5
        return super().forward(inputs)


class MaskedNet(Net):
    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda gradient: 0 * gradient)


class ViewWritingNet(ConvNet):
    def forward(self, inputs):
        features = self.backbone(inputs) + 1
        features.view(len(inputs), -1)[:, :50] = 0
        return self.head(features.flatten(1))


class BranchingNet(Net):
    """Large enough for gradients to span several buckets. One layer is never used, and one only for the first class."""

    def __init__(self):
        super().__init__(width=40_000)
        self.rare = nn.Linear(5, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, inputs):
        outputs = super().forward(inputs)
        is_selected = inputs[:, :1] > 1.5
        return outputs + is_selected * self.rare(inputs) if is_selected.any() else outputs


class ResetMoments(Hook):
    def before_train(self, runner):
        self.state = runner.optimizer.state

    def before_train_epoch(self, runner):
        self.state.clear()


class ContainerStateNet(Net):
    def __init__(self):
        super().__init__()
        self.notes = {"recent": deque(maxlen=3), "by_size": defaultdict(int)}
        self.centre = np.zeros(3)
        self.weights = [self.head.weight]
        self.register_buffer("level", torch.zeros(()))
        self.levels = [self.level]
        self.head.centre = self.centre
        self.edge_case_arrays = [torch.ones(1, 3)[:, 0]], [torch.eye(2).to_sparse()], np.zeros(2, ">f4")
        self.cyclic_dict = {}
        self.cyclic_dict["self"] = self.cyclic_dict
        self.column = [torch.ones(1, 3)[:, 0]]
        self.generators = [torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)]

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if not self.training:
            return outputs
        self.notes["recent"].append(outputs.detach().mean())
        self.notes["by_size"][len(inputs)] += 1
        self.levels[0].add_(0.1)
        self.centre += 0.1 * outputs.detach().mean(0).numpy()
        noise = torch.rand((), generator=self.generators[0]) + sum(rng.random() for rng in self.generators[1:])
        scale = sum(self.notes["recent"]) + sum(self.notes["by_size"].values()) / 9 + noise
        return outputs * scale + torch.from_numpy(self.head.centre).float() * self.level.item() + self.weights[0].sum(1)


class NamedFiles(Dataset):
    def __init__(self, root: str = ".", labels_file: str = "labels.txt", cache_dir: str = "scratch"):
        self.labels_file = labels_file
        self.cache_dir = cache_dir

    def __len__(self):
        return 20

    def __getitem__(self, index):
        Path(self.cache_dir, str(time.time_ns())).touch()
        return torch.full((5,), index / 20), int(Path(self.labels_file).read_text()[index % 3])


class ExitDuringCollective(SignalAt):
    """Signals `rank` while other ranks block. torchrun treats this as a membership change, not as a restart."""

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter + 1 == self.step and runner.group.rank != self.rank and not Path("waited").exists():
            Path("waited").touch()
            signal.pause()
        super().after_train_iter(runner, batch_idx, data_batch, outputs)


def compute_percentage_error(outputs, targets):
    return ((outputs - targets).abs() / targets.abs()).mean()


def compute_poisson_loss(log_rates, counts):
    return (log_rates.exp() - counts * log_rates).mean()


class NanMaskingNet(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, inputs):
        return super().forward(inputs.nan_to_num())


def return_sample_unchanged(sample):
    return sample


class LargeResidualNet(nn.Module):
    """Each block has 4 MB. The weights are initialized twice, as many constructors do."""

    def __init__(self, blocks: int):
        super().__init__()
        self.first = nn.Linear(5, 1024)
        self.head = nn.Linear(1024, 3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(blocks))
        for block in self.blocks.requires_grad_(False):
            nn.init.normal_(block[0].weight, std=0.01)

    def forward(self, inputs):
        hidden_states = self.first(inputs)
        for block in self.blocks:
            hidden_states = hidden_states + block(hidden_states)
        return self.head(hidden_states)


class PeakMemory(Hook):
    """Writes the increase in peak resident memory, in KB, since before the model was built."""

    observes_only = True
    not_saved = ("initial_peak",)

    def __init__(self):
        importlib.import_module("torch.distributed.fsdp")
        importlib.import_module("torch._dynamo")
        self.initial_peak = self.read_peak_memory()

    def read_peak_memory(self):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    def after_run(self, runner):
        Path(f"peak-{runner.group.rank}").write_text(str(self.read_peak_memory() - self.initial_peak))
