"""The time to a target metric: Lightning on a standard AdamW recipe, and trainer on the config that `init` writes.

Unlike in the other rows, the work differs. The target is Lightning's final value. A schedule spans its run, so trainer
restarts with increasing step counts, and the reported time is that of the first run that reaches the target.
"""

import contextlib
import io
import math
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from scripts.bench import datasets, models, peers
from scripts.bench.measuring import compute_loss
from scripts.bench.running import Measurement, build_measurement, measure_interleaved, print_results, write_result
from scripts.bench.workloads import WORKLOADS
from trainer_cli import Hook, Runner, TrainerConfigHelper, build_runner
from trainer_cli.commands.init import write_config

DATA_DIRECTORY = Path("data/bench/recipes").absolute()
_GPT_OPTIONS = WORKLOADS["gpt"].model_options
_BLOCK_SIZE = _GPT_OPTIONS["block_size"]
_TRAIN_IMAGE_COUNT = 6000
_TEST_IMAGE_COUNT = 5000
_PEER_GPT_OVERRIDES = {
    "model": {"type": f"{models.__name__}.Gpt", **_GPT_OPTIONS},
    "optimizer.groups": [{"match": name, "muon": False} for name in ("tokens", "positions")],
}


@dataclass(frozen=True)
class Comparison:
    metric_name: str  # Lower is better.
    peer_step_count: int
    step_counts: range
    variants: dict[str, dict[str, Any]]  # Overrides of the config that `init` writes.


COMPARISONS = {
    "text": Comparison("loss", 1200, range(300, 1201, 50), {"the same model": _PEER_GPT_OVERRIDES, "init's model": {}}),
    "images": Comparison("error", 2500, range(500, 2501, 125), {"the same model": {}}),
}


def _load_splits(name: str) -> dict[str, tuple[Tensor, Tensor]]:
    if name == "images":
        images, labels = map(torch.tensor, datasets.load_fashion_mnist(60_000))
        return {
            "train": (images[:_TRAIN_IMAGE_COUNT], labels[:_TRAIN_IMAGE_COUNT]),
            "test": (images[-_TEST_IMAGE_COUNT:], labels[-_TEST_IMAGE_COUNT:]),
        }
    splits = {}
    for split in ("train", "test"):
        tokens = torch.from_numpy(np.fromfile(DATA_DIRECTORY / f"text/{split}.txt", "u1")).long()
        blocks = tokens.unfold(0, _BLOCK_SIZE + 1, _BLOCK_SIZE)
        splits[split] = (blocks[:, :-1], blocks[:, 1:])
    return splits


def _write_data_and_config(name: str) -> None:
    config_path = DATA_DIRECTORY / f"{name}.yaml"
    if config_path.exists():
        return
    directory = DATA_DIRECTORY / name
    if name == "text":  # Every fiftieth chunk is held out.
        text = datasets.read_standard_library_source().decode().encode("ascii", "ignore")
        chunks = [text[start : start + 4096] for start in range(0, len(text), 4096)]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "test.txt").write_bytes(b"".join(chunks[::50]))
        (directory / "train.txt").write_bytes(b"".join(chunk for index, chunk in enumerate(chunks) if index % 50))
    else:
        for split, (images, labels) in _load_splits(name).items():
            for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
                class_directory = directory / split / str(label)
                class_directory.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image[0].numpy()).save(class_directory / f"{index}.png")
    data_path = directory / "train.txt" if name == "text" else directory
    with contextlib.redirect_stdout(io.StringIO()):
        write_config(data_path, config_path, targets=[], task=None, pretrained=False, model=None, source_options=[])


def _build_peer_optimizer(name: str, network: nn.Module, step_count: int) -> tuple[Optimizer, lr_scheduler.LRScheduler]:
    """Return nanoGPT's optimizer and schedule for text, and AdamW with a one-cycle schedule for images."""
    matrices = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in network.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    if name == "images":
        optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.003, step_count)
    optimizer = torch.optim.AdamW(groups, 0.003, (0.9, 0.99), weight_decay=0.1)
    warmup_steps = step_count // 10

    def compute_lr_factor(step: int) -> float:
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup_steps) / (step_count - warmup_steps))

    return optimizer, lr_scheduler.LambdaLR(optimizer, compute_lr_factor)


def _time_peer(name: str, directory: str) -> None:
    import lightning

    torch.manual_seed(0)
    splits = _load_splits(name)
    step_count = COMPARISONS[name].peer_step_count
    network: nn.Module
    if name == "text":
        network = models.Gpt(**_GPT_OPTIONS)
        loader = DataLoader(TensorDataset(*splits["train"]), 16, shuffle=True)
    else:
        splits = {
            split: ((images / 255 - datasets.FASHION_MEAN) / datasets.FASHION_STD, labels)
            for split, (images, labels) in splits.items()
        }
        *layers, head = models.build_cnn([1, 32, 64, 128], 28)
        network = nn.Sequential(*layers, nn.Dropout(0.2), head)
        loader = DataLoader(datasets.AugmentedDataset(*splits["train"]), 32, shuffle=True)
    module = peers.build_lightning_module(network)
    optimizer, scheduler = _build_peer_optimizer(name, network, step_count)
    module.configure_optimizers = lambda: ([optimizer], [{"scheduler": scheduler, "interval": "step"}])
    clip_norm = 1.0 if name == "text" else None
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=step_count, gradient_clip_val=clip_norm, default_root_dir=directory
    )
    start_time = time.perf_counter()
    trainer.fit(module, loader)
    seconds = time.perf_counter() - start_time
    inputs, targets = splits["test"]
    with torch.no_grad():
        outputs = torch.cat([network.eval()(batch) for batch in inputs.split(64)])
    metric = compute_loss(outputs, targets) if name == "text" else (outputs.argmax(1) != targets).float().mean()
    write_result(seconds=seconds, metric=metric.item())


class _EndTimeRecorder(Hook):
    observes_only = True

    def after_train(self, runner: Runner) -> None:
        self.end_time = time.perf_counter()


def _time_trainer(name: str, variant: str, step_count: str, directory: str) -> None:
    """The time includes reading the files and the dry run."""
    overrides = COMPARISONS[name].variants[variant] | {"train.num_steps": int(step_count), "data.val_fraction": None}
    if name == "text":
        test_path = DATA_DIRECTORY / "text/test.txt"
        overrides["data.test"] = {"type": "text", "path": str(test_path), "block_size": _BLOCK_SIZE}
    config_path = DATA_DIRECTORY / f"{name}.yaml"
    config = TrainerConfigHelper.from_flags(config_path, save_dir=f"{directory}/run", overrides=overrides).config
    recorder = _EndTimeRecorder()
    start_time = time.perf_counter()
    metrics = build_runner(config, hooks={"end_time": recorder}).train()
    metric = metrics["test/loss"] if name == "text" else 1 - metrics["test/accuracy"]
    write_result(seconds=recorder.end_time - start_time, metric=metric)


def _search_step_count(name: str, variant: str, target: float) -> Measurement | None:
    """Return the measurement of the shortest run that reaches `target`, or None if none does."""
    for step_count in COMPARISONS[name].step_counts:
        measurement = build_measurement("-m", __name__, "trainer", name, variant, step_count, "{temporary}")
        metric = measurement()["metric"]
        print(f"  {f'trainer, {variant}':28}{step_count:6} steps{metric:8.4f}", flush=True)
        if metric <= target:
            return measurement
    return None


def measure_time_to_target(name: str, repeat_count: int) -> None:
    """Find the step counts, and then time those runs in turn with the peer's."""
    _write_data_and_config(name)
    comparison = COMPARISONS[name]
    measurements = {"Lightning": build_measurement("-m", __name__, "peer", name, "{temporary}")}
    target = measurements["Lightning"]()["metric"]
    print(f"\n{name}: Lightning's held-out {comparison.metric_name} is {target:.4f}", flush=True)
    for variant in comparison.variants:
        if measurement := _search_step_count(name, variant, target):
            measurements[f"trainer, {variant}"] = measurement
    print_results("The time to reach it", measure_interleaved(measurements, repeat_count), "seconds")


ROWS = {f"{name}-to-score": partial(measure_time_to_target, name) for name in COMPARISONS}

if __name__ == "__main__":
    {"peer": _time_peer, "trainer": _time_trainer}[sys.argv[1]](*sys.argv[2:])
