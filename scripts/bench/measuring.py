"""What every contender shares: the model, the optimizer, the loss and the timer."""

import math
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torch.utils.flop_counter import FlopCounterMode

from scripts.bench import datasets, models
from scripts.bench.running import write_result
from scripts.bench.workloads import Workload

LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.01


def build_model(workload: Workload) -> nn.Module:
    torch.manual_seed(0)
    return getattr(models, workload.model)(**workload.model_options)


def build_optimizer(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, **options)


def compute_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.shape[1:] == (1,):  # These are a discriminator's logits for real images.
        return nn.functional.softplus(-outputs).mean()
    if outputs.ndim == 2:
        return nn.functional.cross_entropy(outputs, targets)
    return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())


def count_step_flops(workload: Workload) -> int:
    """Return the floating-point operations in the matmuls and convolutions of one forward and backward pass."""
    inputs, targets = (tensor[: workload.batch_size].to("meta") for tensor in datasets.load_tensors(workload))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        compute_loss(build_model(workload)(inputs), targets).backward()
    return counter.get_total_flops()


class TrainingTimer:
    """Measures the milliseconds per step, from its construction or from the second epoch."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.start_time = time.perf_counter()
        self.started_epoch_count = 0

    def start_epoch(self) -> None:
        self.started_epoch_count += 1
        if self.started_epoch_count == 2 and not self.workload.includes_setup:
            self.start_time = time.perf_counter()

    def report_result(self, model: nn.Module) -> None:
        """Write the time and the loss of `model`. Call it once the last checkpoint is written."""
        seconds = time.perf_counter() - self.start_time
        workload = self.workload
        timed_epoch_count = workload.epoch_count if workload.includes_setup else workload.epoch_count - 1
        step_count = math.ceil(workload.sample_count / workload.batch_size) * timed_epoch_count
        write_result(ms=1000 * seconds / step_count, loss=_evaluate_loss(model, workload))


def _evaluate_loss(model: nn.Module, workload: Workload) -> float:
    """Return the mean loss on about four batches of evenly spaced training samples."""
    model.eval()
    stride = max(1, workload.sample_count // (4 * workload.batch_size))
    subset = Subset(datasets.build_dataset(workload), range(0, workload.sample_count, stride))
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        loader = DataLoader(subset, workload.batch_size, drop_last=True)
        losses = [compute_loss(model(inputs), targets) for inputs, targets in loader]
    return torch.stack(losses).mean().item()
