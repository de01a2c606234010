"""Each workload's files, and the `Dataset` that a peer's documentation would use for them."""

import gzip
import math
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Sampler, TensorDataset

from scripts.bench.workloads import Workload
from scripts.fetch_fashion_mnist import download_files
from trainer_cli.utils.randomness import generate_permutation

PHOTO_SIZE = 128
CROP_PADDING = 2
FASHION_MEAN = 0.286
FASHION_STD = 0.353
_UPSCALED_SIZES = {"small_photos": 64, "larger_photos": 128}


def get_data_directory(workload: Workload) -> Path:
    return Path("data/bench", f"{workload.data}-{workload.sample_count}").absolute()


def load_fashion_mnist(sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `sample_count` training images as bytes, and their labels."""
    directory = Path("data/fashion-mnist")
    download_files(directory)
    image_bytes = gzip.decompress((directory / "train-images-idx3-ubyte.gz").read_bytes())
    label_bytes = gzip.decompress((directory / "train-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(image_bytes, "u1", offset=16).reshape(-1, 1, 28, 28)
    labels = np.frombuffer(label_bytes, "u1", offset=8)
    return images[:sample_count], labels[:sample_count].astype("i8")


def read_standard_library_source() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))


def write_data(workload: Workload) -> None:
    """Write the workload's files, unless they exist."""
    directory = get_data_directory(workload)
    if (directory / "done").exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    sample_count = workload.sample_count
    rng = np.random.default_rng(0)
    if workload.data == "points":
        inputs = rng.normal(size=(sample_count, 32)).astype("f4")
        logits = inputs[:, :8].sum(1) + inputs[:, 8] * inputs[:, 9] + rng.normal(size=sample_count)
        targets = (logits > 0).astype("i8")
    elif workload.data == "text":
        block_size = workload.model_options["block_size"]
        tokens = np.frombuffer(read_standard_library_source(), "u1")[: sample_count * block_size + 1].astype("i8")
        inputs = tokens[:-1].reshape(sample_count, block_size)
        targets = tokens[1:].reshape(sample_count, block_size)
    else:
        images, targets = load_fashion_mnist(sample_count)
        inputs = (images.astype("f4") / 255 - FASHION_MEAN) / FASHION_STD
        if workload.data == "photos":
            _write_photos(directory / "images", images, targets, rng)
        elif workload.data in _UPSCALED_SIZES:
            upscaled_pixels = functional.interpolate(torch.from_numpy(inputs), _UPSCALED_SIZES[workload.data])
            inputs = upscaled_pixels.repeat(1, 3, 1, 1).numpy()
    np.save(directory / "input.npy", inputs)
    np.save(directory / "target.npy", targets)
    (directory / "done").touch()


def _write_photos(directory: Path, images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
    """Write `images` as 1-megapixel JPEGs with added noise, so that they decode as slowly as photos."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        upscaled_pixels = np.asarray(Image.fromarray(image[0]).resize((1155, 866)).convert("RGB"))
        noisy_pixels = (upscaled_pixels * 0.8 + rng.integers(0, 40, upscaled_pixels.shape, "u1")).astype("u1")
        class_directory = directory / str(label)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy_pixels).save(class_directory / f"{index}.jpg", quality=90)


def load_tensors(workload: Workload) -> tuple[Tensor, ...]:
    """Return the workload's inputs and targets."""
    directory = get_data_directory(workload)
    return tuple(torch.from_numpy(np.load(directory / f"{name}.npy")) for name in ("input", "target"))


class AugmentedDataset(TensorDataset):
    """Applies a random crop and a random flip to each image."""

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, label = super().__getitem__(index)
        size = image.shape[-1]
        top, left = torch.randint(2 * CROP_PADDING + 1, (2,)).tolist()
        image = functional.pad(image, [CROP_PADDING] * 4)[:, top : top + size, left : left + size]
        return image.flip(2) if torch.rand(()) < 0.5 else image, label


class _PhotoDataset(Dataset):
    """The equivalent of torchvision's ImageFolder with Resize, CenterCrop and ToTensor."""

    def __init__(self, directory: Path) -> None:
        self.paths = sorted(directory.glob("*/*.jpg"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.open(self.paths[index]).convert("RGB")
        width = image.width * PHOTO_SIZE // image.height
        left = (width - PHOTO_SIZE) // 2
        image = image.resize((width, PHOTO_SIZE), Image.Resampling.BILINEAR)
        image = image.crop((left, 0, left + PHOTO_SIZE, PHOTO_SIZE))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float() / 255, int(self.paths[index].parent.name)


def build_dataset(workload: Workload) -> Dataset:
    if workload.data == "photos":
        return _PhotoDataset(get_data_directory(workload) / "images")
    dataset_class = AugmentedDataset if workload.augments else TensorDataset
    return dataset_class(*load_tensors(workload))


class _TrainerOrderSampler(Sampler[int]):
    """Repeats trainer's permutations, so that final losses can be compared closely."""

    def __init__(self, sample_count: int) -> None:
        self.sample_count = sample_count
        self.epoch = 0

    def __len__(self) -> int:
        return self.sample_count

    def __iter__(self) -> Iterator[int]:
        order = generate_permutation(self.sample_count, 0, "order", self.epoch).tolist()
        yield from order[:-1]
        self.epoch += 1  # Some peers create an iterator that they never exhaust, which must not count as an epoch.
        yield order[-1]


def build_loader(workload: Workload, **options: Any) -> DataLoader:
    sampler = _TrainerOrderSampler(workload.sample_count)
    return DataLoader(build_dataset(workload), workload.batch_size, sampler=sampler, **options)


class TensorBatchLoader:
    """Gathers each batch from tensors in memory, and augments it with batched operations."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.tensors = load_tensors(workload)
        self.epoch = 0

    def __len__(self) -> int:
        return math.ceil(self.workload.sample_count / self.workload.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = generate_permutation(self.workload.sample_count, 0, "order", self.epoch)
        self.epoch += 1
        for indices in order.split(self.workload.batch_size):
            inputs, targets = (tensor.index_select(0, indices) for tensor in self.tensors)
            yield _augment_batch(inputs) if self.workload.augments else inputs, targets


def _augment_batch(images: Tensor) -> Tensor:
    size = images.shape[-1]
    top, left = torch.randint(2 * CROP_PADDING + 1, (2, len(images)))
    windows = functional.pad(images, [CROP_PADDING] * 4).unfold(2, size, 1).unfold(3, size, 1)
    images = windows[torch.arange(len(images)), :, top, left]
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
