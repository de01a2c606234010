"""Image jobs on a GPU. Tests that take the `cuda` fixture also run on the simulated device."""

import signal
import subprocess
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    TRAINER_COMMAND,
    assert_resumes_exactly,
    assert_same_run,
    build_test_runner,
    load_run_weights,
    run_training,
    write_config,
)
from image_data import write_jpeg_directory, write_jpeg_shards, write_segmentation_directory
from PIL import Image
from simulated_cuda import needs_gpu, simulate_cuda

from trainer_cli import InputError
from trainer_cli.data import process_pool, rows
from trainer_cli.data.loaders import device_feeder

CUDA = "train.device=cuda"
IMAGE_OPS = [
    {"type": "random_resized_crop", "size": 24},
    {"type": "random_crop", "size": 24, "padding": 2},
    "random_flip",
    "color_jitter",
    "normalize",
    "random_erasing",
    "mixup",
]
MASK_OPS = [
    {"type": "random_resized_crop", "size": 24, "keys": ["input", "target"]},
    {"type": "random_flip", "keys": ["input", "target"]},
    "normalize",
]
JOBS = ["image_folder", "shards", "masks"]


def requires_gpu(test):
    for mark in needs_gpu:
        test = mark(test)
    return test


@pytest.fixture(autouse=True)
def large_data_thresholds(monkeypatch):
    """Lower the thresholds, so that small data uses worker processes, several tasks per batch and the side stream."""
    monkeypatch.setattr(device_feeder, "_MIN_ROWS_FOR_PROCESSES", 16)
    monkeypatch.setattr(device_feeder, "_DECODED_ROWS_PER_TASK", 3)
    monkeypatch.setattr(device_feeder, "_CACHED_BYTES_PER_TASK", 2**13)
    monkeypatch.setattr(device_feeder, "_MIN_SIDE_STREAM_BYTES", 1)


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def cuda(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Its rounding would hide a difference from the CPU.
    with simulate_cuda() if request.param == "simulated" else nullcontext():
        yield


@pytest.fixture(params=["resident", "mapped", "uncached"])
def storage(request, monkeypatch):
    """The storage mode of decoded pixels: device-resident, memory-mapped or uncached."""
    if request.param == "mapped":
        monkeypatch.setattr(rows, "MAX_RESIDENT_BYTES", 0)
    if request.param == "uncached":
        monkeypatch.setenv("TRAINER_CACHE_GB", "0")


def write_job(job, **sections):
    """Write data and trainer.yaml for 60 images, in batches of 8. A batch spans two blocks of the shards."""
    config = {"model": {"type": "cnn", "channels": [8, 8], "dropout": 0.1}}
    ops = IMAGE_OPS
    if job == "image_folder":
        write_jpeg_directory("data", 60)
        source = {"type": job, "path": "data", "size": 28}
    elif job == "shards":
        write_jpeg_shards("data", 4, 15)
        source = {"type": job, "path": "data", "size": 28, "mix": 2}
    else:
        write_segmentation_directory("data", 60)
        source = {"type": job, "path": "data", "size": 24}
        config = {"model": {"type": "unet", "channels": [8, 8]}, "task": "segmentation"}
        ops = MASK_OPS
    write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
        optimizer={"type": "sgd", "lr": 0.01},
        data={"train": source, "batch_size": 8, "workers": 2, "ops": ops},
        **config | sections,
    )


def read_epoch(*overrides):
    return list(build_test_runner(*overrides).train_dataloader.iterate_batches(1))


def assert_batches_close(device_batches, host_batches, tolerance):
    assert [batch["id"] for batch in device_batches] == [batch["id"] for batch in host_batches]
    for device_batch, host_batch in zip(device_batches, host_batches, strict=True):
        assert list(device_batch) == list(host_batch)
        assert device_batch["input"].is_cuda
        torch.testing.assert_close(device_batch["input"].cpu(), host_batch["input"], rtol=0, atol=tolerance)
        torch.testing.assert_close(device_batch["target"].cpu(), host_batch["target"])


@contextmanager
def forbid_synchronization():
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("job", ["image_folder", "masks"])
def test_directory_batches_equal_the_cpu_batches(cuda, storage, job):
    write_job(job)
    assert_batches_close(read_epoch(CUDA, "data.ops=[]"), read_epoch("data.ops=[]"), tolerance=0)


@pytest.mark.parametrize("workers", [0, 2])
def test_shard_batches_equal_the_cpu_batches(cuda, workers):
    write_job("shards")
    device_batches = read_epoch(CUDA, "data.ops=[]", f"data.workers={workers}")
    assert_batches_close(device_batches, read_epoch("data.ops=[]"), tolerance=0)


def test_augmentation_on_the_device_matches_the_cpu(cuda):
    write_job("image_folder")
    assert_batches_close(read_epoch(CUDA), read_epoch(), tolerance=2e-3)


@pytest.mark.parametrize("job", ["image_folder", "shards"])
def test_uncached_images_are_decoded_in_workers_and_sent_as_uint8(cuda, monkeypatch, job):
    write_job(job)
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    loader = build_test_runner(CUDA, "data.ops=[]").train_dataloader
    decoded_counts = []
    copied_dtypes = set()
    run_call = process_pool._Worker.run_call
    copy_on_side_stream = device_feeder.DeviceFeeder._copy_on_side_stream

    def record_call(worker, argument):
        result = run_call(worker, argument)
        decoded_counts.append(len(result) if isinstance(result, np.ndarray) else 0)
        return result

    def record_copy(feeder, tensor):
        copied_dtypes.add(tensor.dtype)
        return copy_on_side_stream(feeder, tensor)

    monkeypatch.setattr(process_pool._Worker, "run_call", record_call)
    monkeypatch.setattr(device_feeder.DeviceFeeder, "_copy_on_side_stream", record_copy)
    list(loader)
    assert sum(decoded_counts) >= 60  # The partial batch at the end of a block of shards is decoded twice.
    assert copied_dtypes == {torch.uint8}


def test_mixed_bit_depths_equal_the_cpu_batches(cuda, monkeypatch):
    write_job("image_folder")
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    Image.fromarray(np.arange(0, 2**16, 64, np.uint16).reshape(32, 32)).save("data/class0/16_bit.png")
    assert_batches_close(read_epoch(CUDA, "data.ops=[]"), read_epoch("data.ops=[]"), tolerance=0)


def test_corrupt_image_error_from_worker_includes_path(cuda, monkeypatch):
    write_job("image_folder")
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    loader = build_test_runner(CUDA, "data.ops=[]").train_dataloader
    Path("data/class1/31.jpg").write_bytes(b"not an image")
    with pytest.raises(InputError, match=r"Cannot read the image .*31\.jpg"):
        list(loader)


@pytest.mark.parametrize("job", JOBS)
def test_job_resumes_bit_for_bit(cuda, monkeypatch, job):
    write_job(job)
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    runner = assert_resumes_exactly(CUDA, "train.deterministic=true", stops=[5])
    assert runner.plan.device == "cuda"


@pytest.mark.parametrize("job", ["image_folder", "masks"])
def test_training_with_channels_last_matches_the_cpu(cuda, job):
    write_job(job)
    settings = ["data.ops=[]", "train.num_passes=1", *(["model.dropout=0"] if job == "image_folder" else [])]
    run_training(*settings, "train.speedups=false", save_dir="cpu")
    runner = run_training(*settings, CUDA, "train.compile=false", "train.speedups.channels_last=true")
    assert "channels_last" in runner.plan.speedups
    torch.testing.assert_close(load_run_weights(), load_run_weights("cpu"), rtol=1e-2, atol=1e-3)


def test_channels_last_applies_to_convolutions_but_not_outputs_or_weights(cuda, monkeypatch):
    write_job("masks")
    layouts = set()
    run_convolution = torch.nn.Conv2d._conv_forward

    def record_layout(layer, images, *arguments):
        layouts.add(images.is_contiguous(memory_format=torch.channels_last))
        return run_convolution(layer, images, *arguments)

    runner = build_test_runner(CUDA, "train.compile=false", "train.speedups.channels_last=true")
    monkeypatch.setattr(torch.nn.Conv2d, "_conv_forward", record_layout)
    with runner.apply_execution_plan():
        outputs = runner.forward_pass.compute_outputs(runner.train_dataloader.get_first_batch())
    assert layouts == {True}
    assert outputs.is_contiguous()
    assert all(parameter.is_contiguous() for parameter in runner.model.parameters())


def test_channels_last_is_disabled_for_a_custom_model(cuda):
    write_job("image_folder", model="image_data.ViewingModel")
    plan = build_test_runner(CUDA, "train.compile=false").plan
    assert "on CUDA it requires" in plan.disabled_reasons["channels_last"]


@requires_gpu
@pytest.mark.parametrize("job", JOBS)
def test_loading_and_augmentation_do_not_synchronize(storage, job):
    write_job(job)
    loader = build_test_runner(CUDA).train_dataloader
    with forbid_synchronization():
        batches = list(loader)
    assert len(batches) == 8


@requires_gpu
def test_side_stream_copies_are_not_overwritten_while_compute_stream_is_busy():
    feeder = device_feeder.DeviceFeeder(torch.device("cuda", 0))
    sums = []
    for value in range(12):
        pixels = feeder.move_batch({"input": torch.full((4, 3, 512, 512), value, dtype=torch.uint8)})["input"]
        torch.cuda._sleep(20_000_000)  # Without record_stream, the next copy would reuse this memory meanwhile.
        sums.append(pixels.sum())
        del pixels
    assert torch.stack(sums).tolist() == [value * 4 * 3 * 512 * 512 for value in range(12)]


@requires_gpu
@pytest.mark.parametrize("job", JOBS)
def test_killed_job_resumes_bit_for_bit_with_default_settings(monkeypatch, job):
    sections = {"model": {"type": "resnet"}} if job == "image_folder" else {}
    write_job(job, hooks={"checkpoint": {"every_steps": 3}, "kill": {"type": "image_data.KillAtStep"}}, **sections)
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    settings = [CUDA, "train.precision=bf16"]
    run_training(*settings, save_dir="uninterrupted")
    Path("kill").touch()
    process = subprocess.run([*TRAINER_COMMAND, "train", *settings], capture_output=True, text=True, timeout=240)
    assert process.returncode == -signal.SIGKILL, process.stderr
    run_training(*settings)
    assert_same_run("run", "uninterrupted")
