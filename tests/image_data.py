"""Generated image data sets, and custom components for the image tests."""

import io
import signal
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from trainer_cli import Hook


def encode_jpeg(seed, size=(40, 32)):
    """Return a noisy JPEG whose brightest channel is `seed % 3`."""
    pixels = np.random.default_rng(seed).integers(0, 120, (*size[::-1], 3), np.uint8)
    pixels[..., seed % 3] += 130
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG")
    return content.getvalue()


def write_jpeg_directory(directory, image_count):
    for index in range(image_count):
        path = Path(directory, f"class{index % 3}", f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_jpeg(index))


def write_jpeg_shards(directory, shard_count, samples_per_shard):
    Path(directory).mkdir()
    for shard_index in range(shard_count):
        with tarfile.open(Path(directory, f"{shard_index}.tar"), "w") as archive:
            for index in range(shard_index * samples_per_shard, (shard_index + 1) * samples_per_shard):
                for suffix, content in (("jpg", encode_jpeg(index)), ("cls", str(index % 3).encode())):
                    member = tarfile.TarInfo(f"{index}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def write_segmentation_directory(directory, image_count, side_length=24):
    """Write `images` with one bright square each, and `masks` that mark it."""
    generator = np.random.default_rng(0)
    for name in ("images", "masks"):
        Path(directory, name).mkdir(parents=True)
    for index in range(image_count):
        top, left = generator.integers(0, side_length // 2, 2)
        mask = np.zeros((side_length, side_length), np.uint8)
        mask[top : top + side_length // 3, left : left + side_length // 3] = 1
        pixels = generator.integers(0, 100, (side_length, side_length, 3), np.uint8) + mask[..., None] * np.uint8(150)
        Image.fromarray(pixels).save(Path(directory, "images", f"{index}.png"))
        Image.fromarray(mask).save(Path(directory, "masks", f"{index}.png"))


class ViewingModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 2, 12, 12)

    def forward(self, images):
        return self.conv(images).view(len(images), -1)


class KillAtStep(Hook):
    """Sends SIGKILL to its own process at step 11, if the file `kill` exists."""

    observes_only = True

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 10 and Path("kill").exists():
            Path("kill").unlink()
            signal.raise_signal(signal.SIGKILL)
