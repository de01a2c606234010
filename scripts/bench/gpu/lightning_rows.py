"""The rows whose peer is Lightning: small models, a GAN, a GPT of 124M parameters, and ResNet-50 on JPEG files."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from scripts.bench import models
from scripts.bench.gpu.harness import OURS, Options, Row, build_train_command, run_trainer
from scripts.bench.gpu.timing import DEVICE, StepTimer
from trainer_cli.config import yaml_io

# For each small row: the model in `models.py`, its options, and the batch size.
SMALL_MODELS: dict[str, tuple[str, dict[str, Any], int]] = {
    "mlp": ("build_mlp", {"widths": [784, 256, 128, 10]}, 64),
    "cnn": ("build_cnn", {"widths": [1, 32, 64, 128], "image_size": 28}, 128),
    "gan": ("Gan", {}, 64),
}
_SMALL_STEP_COUNT = 2000
_SMALL_EPOCH_COUNT = 4
_GPT_SHAPE = {"layers": 12, "width": 768, "heads": 12}
_GPT_BLOCK_SIZE = 1024
_GPT_VOCABULARY_SIZE = 50304
_GPT_BATCH_SIZE = 16
_GPT_STEP_COUNT = 80
_PHOTO_BATCH_SIZE = 256
_PHOTO_STEPS_PER_EPOCH = 40
_LEARNING_RATE = 1e-3
_WEIGHT_DECAY = 0.01
_OPTIMIZER = {"type": "adamw", "lr": _LEARNING_RATE, "weight_decay": _WEIGHT_DECAY}


def build_small_row(name: str, options: Options) -> Row:
    """Return the row that trains the user-defined module `name` on arrays of Fashion-MNIST's shape."""
    factory, model_options, batch_size = SMALL_MODELS[name]
    step_count = 8 if options.is_smoke_test else _SMALL_STEP_COUNT
    generator = np.random.default_rng(0)
    targets = generator.integers(0, 10, step_count // _SMALL_EPOCH_COUNT * batch_size)
    inputs = generator.standard_normal((len(targets), 1, 28, 28), np.float32)
    inputs += 0.1 * generator.standard_normal((10, 1, 28, 28), np.float32)[targets]
    data_path = options.directory / f"{name}.npz"
    np.savez(data_path, input=inputs, target=targets)
    config: dict[str, Any] = {
        "model": {"type": f"scripts.bench.models.{factory}", **model_options},
        "data": {"train": {"type": "arrays", "path": str(data_path)}, "batch_size": batch_size},
    }
    if name == "gan":
        config["task"] = "scripts.bench.ours.Adversarial"
        config["optimizers"] = {
            network_name: _OPTIMIZER | {"match": network_name} for network_name in ("generator", "discriminator")
        }
    else:
        config["optimizer"] = _OPTIMIZER
    config_path = data_path.with_suffix(".yaml")
    config_path.write_text(yaml_io.dump_yaml(config))
    command = build_train_command(config_path, step_count)
    contenders = {OURS: command, f"{OURS}, nondeterministic": [*command, "train.deterministic=false"]}
    for peer in ("Lightning", "Lightning, tuned"):
        contenders[peer] = ["-m", __name__, name, peer, str(data_path), str(step_count), "{run}"]
    return Row(contenders, {"Lightning": 3 if name == "gan" else 5})


def build_gpt_row(options: Options) -> Row:
    from scripts.bench.gpu.synthetic_text import write_tokenizer

    step_count = 2 if options.is_smoke_test else _GPT_STEP_COUNT
    shape, block_size, vocabulary_size = _get_gpt_sizes(step_count)
    word_indices = np.random.default_rng(0).zipf(1.2, step_count * _GPT_BATCH_SIZE * block_size + 1) % 500
    text_path = options.directory / "corpus.txt"
    text_path.write_text(" ".join(f"w{index}" for index in word_indices))
    np.save(options.directory / "corpus.npy", word_indices)
    write_tokenizer(options.directory / "gpt-tokenizer", vocabulary_size)
    config_path = options.directory / "gpt.yaml"
    run_trainer(options.directory, "init", str(text_path), f"--output={config_path}")
    overrides = [f"model.{key}={value}" for key, value in shape.items()]
    overrides += [f"data.train.tokenizer={options.directory / 'gpt-tokenizer'}", f"data.train.block_size={block_size}"]
    overrides += ["model.rotary=false", f"data.batch_size={_GPT_BATCH_SIZE}", "train.compile=true"]
    overrides += [f"optimizer.{key}={value}" for key, value in (_OPTIMIZER | {"groups": []}).items()]
    overrides += ["optimizer.betas=[0.9, 0.999]", "optimizer.clip_norm=null", "optimizer.schedule=constant"]
    command = build_train_command(config_path, step_count, *overrides)
    peer = "Lightning, tuned, compiled"
    contenders = {
        f"{OURS}, compiled": command,
        f"{OURS}, compiled, nondeterministic": [*command, "train.deterministic=false"],
        peer: ["-m", __name__, "gpt", peer, str(options.directory / "corpus.npy"), str(step_count), "{run}"],
    }
    layer_width = shape["layers"] * shape["width"]
    weight_count = 12 * layer_width * shape["width"] + vocabulary_size * shape["width"]
    flops_per_token = 6 * weight_count + 12 * layer_width * block_size  # As PaLM counts them (Chowdhery et al., 2022).
    return Row(contenders, {peer: 1.2}, flops_per_token * _GPT_BATCH_SIZE * block_size)


def _get_gpt_sizes(step_count: int) -> tuple[dict[str, int], int, int]:
    """Return the model's options, the block size and the vocabulary size."""
    if step_count == _GPT_STEP_COUNT:
        return _GPT_SHAPE, _GPT_BLOCK_SIZE, _GPT_VOCABULARY_SIZE
    return {"layers": 1, "width": 32, "heads": 2}, 16, 512


def build_resnet_row(options: Options) -> Row:
    """Return a row of two epochs. Only the second is timed, in which `trainer` reads decoded images from its cache."""
    batch_size = 4 if options.is_smoke_test else _PHOTO_BATCH_SIZE
    steps_per_epoch = 5 if options.is_smoke_test else _PHOTO_STEPS_PER_EPOCH
    image_directory = options.directory / "photos"
    with ThreadPoolExecutor() as executor:
        list(executor.map(partial(_write_photo, image_directory), range(batch_size * steps_per_epoch)))
    config_path = options.directory / "resnet.yaml"
    run_trainer(options.directory, "init", str(image_directory), "size=256", f"--output={config_path}")
    overrides = [
        "model={type: resnet, depth: 50}",
        "data.ops=[{type: random_resized_crop, size: 224, scale: [0.08, 1.0]}, random_flip, normalize]",
        f"data.batch_size={batch_size}",
        "optimizer.schedule=constant",
        *(f"optimizer.{key}={value}" for key, value in (_OPTIMIZER | {"groups": []}).items()),
    ]
    command = build_train_command(config_path, 2 * steps_per_epoch, *overrides)
    peer = "Lightning, channels-last, workers"
    contenders = {
        OURS: command,
        f"{OURS}, compiled": [*command, "train.compile=true"],
        f"{OURS}, nondeterministic": [*command, "train.deterministic=false"],
        peer: ["-m", __name__, "resnet", peer, str(image_directory), str(2 * steps_per_epoch), "{run}"],
    }
    return Row(contenders, {peer: 2})


def _write_photo(directory: Path, index: int) -> None:
    """Write a JPEG of ImageNet's typical size, with enough detail to take as long to decode."""
    generator = np.random.default_rng(index)
    pixels = generator.integers(0, 200, (125, 166, 3), np.uint8) + np.uint8(5 * (index % 10))
    path = directory / f"class{index % 10}" / f"{index}.jpg"
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize((500, 375)).save(path, quality=90)


def _build_peer_inputs(name: str, is_tuned: bool, data_path: Path, step_count: int) -> tuple[nn.Module, Any]:
    """Return the model and the batches. A tuned peer has its batches on the device already."""
    torch.manual_seed(0)
    if name == "resnet":
        from torchvision import datasets, transforms
        from torchvision.models import resnet50

        augmentations = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        dataset = datasets.ImageFolder(data_path, transforms.Compose([*augmentations, transforms.Normalize(0.5, 0.25)]))
        worker_options = {"num_workers": len(os.sched_getaffinity(0)), "persistent_workers": True, "pin_memory": True}
        loader = DataLoader(dataset, 2 * len(dataset) // step_count, shuffle=True, **worker_options)
        return resnet50(num_classes=10).to(memory_format=torch.channels_last), loader
    if name == "gpt":
        shape, block_size, vocabulary_size = _get_gpt_sizes(step_count)
        model: nn.Module = models.Gpt(**shape, block_size=block_size, vocabulary_size=vocabulary_size)
        tokens = torch.from_numpy(np.load(data_path))
        tensors = [tokens[:-1].view(-1, block_size), tokens[1:].view(-1, block_size)]
        batch_size = _GPT_BATCH_SIZE
    else:
        factory, model_options, batch_size = SMALL_MODELS[name]
        model = getattr(models, factory)(**model_options)
        tensors = [torch.from_numpy(array) for array in np.load(data_path).values()]
    if is_tuned:
        batches = list(zip(*(tensor.to(DEVICE).split(batch_size) for tensor in tensors), strict=True))
        return model.to(memory_format=torch.channels_last), DataLoader(batches, None)  # type: ignore[arg-type]
    worker_options = {"num_workers": 4, "persistent_workers": True, "pin_memory": True}
    return model, DataLoader(TensorDataset(*tensors), batch_size, shuffle=True, **worker_options)


def run_lightning(name: str, peer: str, data_path: str, step_count: str, output_directory: str) -> None:
    """The tuned peer has a fused optimizer, and no logging, progress bar or checkpoints."""
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    is_tuned = "tuned" in peer
    timer = StepTimer(int(step_count))
    model, loader = _build_peer_inputs(name, is_tuned, Path(data_path), int(step_count))

    def compute_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    loss_function = torch.compile(compute_loss) if "compiled" in peer else compute_loss

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.automatic_optimization = name != "gan"

        def training_step(self, batch: Any, batch_index: int) -> Any:
            loss = model.run_step(batch[0], self.update_network) if name == "gan" else loss_function(*batch)
            if not is_tuned:
                self.log("loss", loss)
            return loss

        def update_network(self, network_name: str, loss: torch.Tensor) -> None:
            optimizer = self.optimizers()[network_name == "discriminator"]
            optimizer.zero_grad()
            self.manual_backward(loss, inputs=list(model.get_submodule(network_name).parameters()))
            optimizer.step()

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_index: int) -> None:
            timer.record_step(outputs["loss"])

        def configure_optimizers(self) -> Any:
            options = {"lr": _LEARNING_RATE, "weight_decay": _WEIGHT_DECAY, "fused": is_tuned or None}
            networks = model.children() if name == "gan" else [model]
            return [torch.optim.AdamW(network.parameters(), **options) for network in networks]

    lightning.Trainer(
        max_epochs=int(step_count) // len(loader),
        devices=1,
        precision="32-true" if name in SMALL_MODELS else "bf16-mixed",
        default_root_dir=output_directory,
        benchmark=name == "resnet" or is_tuned,
        **{"barebones": True} if is_tuned else {"logger": CSVLogger(output_directory)},
    ).fit(Module(), loader)


if __name__ == "__main__":
    run_lightning(*sys.argv[1:])
