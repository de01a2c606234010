"""The first epoch over JPEG shards from an S3 server on loopback, compared with WebDataset and LitData."""

import importlib
import io
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from scripts import seaweed
from scripts.bench import datasets, models
from scripts.bench.datasets import PHOTO_SIZE
from scripts.bench.running import (
    build_measurement,
    exclude_slow_peers,
    measure_interleaved,
    print_results,
    print_speedup,
    write_elapsed_seconds,
)
from scripts.seaweed import BUCKET

BATCH_SIZE = 32
SHARD_COUNT = 20
GOAL = 2
# The width, height and number of each dataset's photos. The second has ImageNet's typical size.
PHOTO_SETS = {"megapixel": (1155, 866, 1600), "small": (500, 375, 4000)}


def generate_photos(dataset_name: str) -> Iterator[tuple[bytes, int]]:
    """Yield JPEGs and their labels. They have noise, so they decode as slowly as photos."""
    width, height, photo_count = PHOTO_SETS[dataset_name]
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 40, (height, width, 3), "u1")
    for image, label in zip(*datasets.load_fashion_mnist(photo_count), strict=True):
        upscaled_pixels = np.asarray(Image.fromarray(image[0] // 5 * 4).resize((width, height)).convert("RGB"))
        buffer = io.BytesIO()
        Image.fromarray(upscaled_pixels + np.roll(noise, rng.integers(height), 0)).save(buffer, "JPEG", quality=90)
        yield buffer.getvalue(), int(label)


def write_shards(dataset_name: str) -> Path:
    """Write the photos as tar shards and as LitData chunks, unless they exist, and return their directory."""
    from litdata.streaming.cache import Cache

    directory = Path("data/bench", f"shards-{dataset_name}")
    if (directory / "lit/index.json").exists():
        return directory
    (directory / "tar").mkdir(parents=True, exist_ok=True)
    _, _, photo_count = PHOTO_SETS[dataset_name]
    photos_per_shard = photo_count // SHARD_COUNT
    chunks = Cache(str(directory / "lit"), chunk_size=photos_per_shard)
    with ExitStack() as stack:
        archives = [
            stack.enter_context(tarfile.open(directory / f"tar/{index:02}.tar", "w")) for index in range(SHARD_COUNT)
        ]
        for index, (jpeg, label) in enumerate(generate_photos(dataset_name)):
            chunks[index] = {"jpg": jpeg, "cls": label}
            for suffix, content in (("jpg", jpeg), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(content)
                archives[index // photos_per_shard].addfile(member, io.BytesIO(content))
    chunks.done()
    chunks.merge()
    return directory


def decode_sample(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    image = ImageOps.fit(image, (PHOTO_SIZE, PHOTO_SIZE), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, int(sample["cls"])


def _time_peer(library_name: str, dataset_name: str, worker_count: str, mode: str, directory: str) -> None:
    library = importlib.import_module(library_name)
    filesystem = fsspec.filesystem("s3")
    model = models.build_photo_cnn()
    optimizer = torch.optim.AdamW(model.parameters())
    start_time = time.perf_counter()
    if library_name == "webdataset":
        urls = [filesystem.sign(path) for path in filesystem.ls(f"{BUCKET}/{dataset_name}/tar")]
        dataset = library.WebDataset(urls, shardshuffle=SHARD_COUNT).shuffle(200).map(decode_sample)
        loader = DataLoader(dataset, BATCH_SIZE, num_workers=int(worker_count))
    else:
        library.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # It has no setting for this.
        url = f"{BUCKET}/{dataset_name}/lit"
        dataset = library.StreamingDataset(url, directory, shuffle=True, transform=decode_sample)
        loader = library.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=int(worker_count))
    for inputs, targets in loader:
        if mode == "train":
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    torch.save([model.state_dict(), optimizer.state_dict()], f"{directory}/last.pt")
    write_elapsed_seconds(start_time)


def _time_trainer(dataset_name: str, mode: str, directory: str) -> None:
    """The time includes listing the shards, fitting the preprocessing and the dry run."""
    from trainer_cli import TrainerConfigHelper, build_runner

    source = {"type": "shards", "path": f"{BUCKET}/{dataset_name}/tar", "size": PHOTO_SIZE}
    settings = {"model": f"{models.__name__}.build_photo_cnn", "data": {"train": source, "batch_size": BATCH_SIZE}}
    config = TrainerConfigHelper.from_flags(settings, save_dir=f"{directory}/run", num_passes=1).config
    fsspec.filesystem("s3")  # The peers' times also exclude this import.
    start_time = time.perf_counter()
    runner = build_runner(config)
    if mode == "train":
        runner.train()
    else:
        for _ in runner.train_dataloader:
            pass
    write_elapsed_seconds(start_time)


def measure_first_epoch(repeat_count: int) -> None:
    with seaweed.run_server() as server:
        for name, (width, height, photo_count) in PHOTO_SETS.items():
            server.filesystem.put(f"{write_shards(name)}/", f"{BUCKET}/{name}/", recursive=True, batch_size=1)
            for mode, title in (("train", "training on"), ("read", "only reading")):
                peers = {
                    f"{library_name}, {worker_count} workers": build_measurement(
                        "-m", __name__, "peer", library_name, name, worker_count, mode, "{temporary}"
                    )
                    for library_name in ("webdataset", "litdata")
                    for worker_count in (0, 2)
                }
                trainer = build_measurement("-m", __name__, "trainer", name, mode, "{temporary}")
                select_repeated = partial(exclude_slow_peers, peers, "seconds")
                results = measure_interleaved({"trainer": trainer, **peers}, repeat_count, select_repeated)
                print_results(f"{title} {photo_count:,} JPEGs of {width}x{height} from S3", results, "seconds")
                peer_seconds = min(results[peer]["seconds"] for peer in peers)
                print_speedup(peer_seconds / results["trainer"]["seconds"], GOAL, "the fastest peer")


if __name__ == "__main__":
    {"peer": _time_peer, "trainer": _time_trainer}[sys.argv[1]](*sys.argv[2:])
