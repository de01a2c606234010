"""The main code paths with `device: auto`, on a simulated GPU and, if one is available, on a real GPU."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    build_test_runner,
    generate_customer_rows,
    load_run_weights,
    run_training,
    write_blobs,
    write_image_directory,
    write_rows,
)
from simulated_cuda import cuda_device  # noqa: F401

from trainer_cli import Model, RunError

pytestmark = pytest.mark.usefixtures("cuda_device")
AUTO_DEVICE = "train.device=auto"
NO_DROPOUT = "model.dropout=0"  # A GPU and a CPU sample different dropout masks.


def test_device_rejects_mixed_devices_and_numpy_conversion():
    device_tensor = torch.ones(2, device="cuda")
    assert device_tensor.is_cuda
    assert not device_tensor.cpu().is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        device_tensor + torch.ones(2)
    with pytest.raises(TypeError):
        device_tensor.numpy()


def test_default_run_is_deterministic_and_matches_the_cpu(cli, stochastic_cnn_config):
    run_training(NO_DROPOUT, "train.speedups=false", save_dir="cpu")
    assert "cuda, fp32, deterministic" in cli("train", AUTO_DEVICE, NO_DROPOUT).err
    torch.testing.assert_close(load_run_weights(), load_run_weights("cpu"), rtol=1e-3, atol=1e-4)
    runner = build_test_runner(AUTO_DEVICE, save_dir="other")
    assert all(parameter.is_cuda for parameter in runner.model.parameters())
    with runner.apply_execution_plan():
        assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()


def test_auto_determinism_is_off_for_an_operation_without_a_deterministic_kernel(cli, stochastic_cnn_config):
    log = cli("train", AUTO_DEVICE, "model=replayed_code.AdaptivePoolingNet").err
    assert "train.deterministic=auto is off, because adaptive_avg_pool2d_backward_cuda" in log


def test_required_determinism_names_an_operation_without_a_deterministic_kernel(stochastic_cnn_config):
    with pytest.raises(RunError, match=r"adaptive_avg_pool2d_backward_cuda.*train\.deterministic=false"):
        run_training(AUTO_DEVICE, "model=replayed_code.AdaptivePoolingNet", "train.deterministic=true")


def test_tf32_applies_only_during_the_run(mlp_config):
    with build_test_runner(AUTO_DEVICE, "train.precision=tf32").apply_execution_plan():
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=fp16", "train.on_nan=skip", "hooks.ema={}", "train.micro_batch_size=6"],
        ["train.precision=bf16", "optimizer.type=muon", "data.ops=[color_jitter, random_erasing, mixup, normalize]"],
        [
            "train.speedups={fused_optimizer: true, channels_last: true}",
            "task.metrics=[AUROC]",
            "data.sampler=balanced",
        ],
        [
            "hooks.keeps=research_code.TensorRetainingHook",
            "task=research_code.LearnedTemperatureTask",
            "optimizer.type=NAdam",
        ],
    ],
)
def test_features_resume_on_the_device(stochastic_cnn_config, settings):
    assert assert_resumes_exactly(AUTO_DEVICE, *settings, stops=[5]).plan.device == "cuda"


def test_manual_step_resumes_on_the_device(mlp_config):
    settings = ["model=replayed_code.TwoNetworks", "task=replayed_code.AdversarialTask", "optimizer=null"]
    settings += ["optimizers={generator: {match: generator}, discriminator: {match: discriminator}}"]
    assert_resumes_exactly(AUTO_DEVICE, *settings, "train.precision=fp16", stops=[4])


def test_deterministic_pooling_of_built_in_cnn_matches_adaptive_pooling(stochastic_cnn_config):
    write_blobs("train.npz", 50, shape=(1, 14, 14))
    run_training(NO_DROPOUT, "data.ops=[]", "train.speedups=false", save_dir="adaptive")
    run_training(AUTO_DEVICE, NO_DROPOUT, "data.ops=[]", "train.deterministic=true")
    torch.testing.assert_close(load_run_weights(), load_run_weights("adaptive"), rtol=1e-3, atol=1e-4)


def test_parameters_of_two_dtypes_share_a_fused_group(mlp_config):
    run_training("model=research_code.MixedDtypeNet", "train.speedups=false", save_dir="eager")
    assert "fused_optimizer" in run_training(AUTO_DEVICE, "model=research_code.MixedDtypeNet").plan.speedups
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"), rtol=1e-4, atol=1e-5)


def test_binary_cross_entropy_trains_under_autocast(mlp_config):
    write_blobs("train.npz", 50, classes=2)
    settings = ["model=research_code.Probability", "task.loss=torch.nn.BCELoss", "data.test=null", "optimizer.lr=0.1"]
    assert run_training(AUTO_DEVICE, *settings, "train.precision=bf16").metrics["val/accuracy"] == 1


def test_model_accepts_device_tensors(mlp_config):
    run_training(AUTO_DEVICE)
    inputs, targets = (torch.from_numpy(array).cuda() for array in write_blobs("more.npz", 30))
    model = Model.load("run")
    assert model.predict(inputs).is_cuda
    assert model.run_step((inputs, targets)) > 0
    model.train(1, (inputs, targets))
    assert model.evaluate((inputs, targets)) == model.evaluate("more.npz")


@pytest.mark.parametrize("data_path", ["customers.csv", pytest.param("photos", marks=pytest.mark.slow), "story.txt"])
def test_commands_run_from_init_to_a_bundle(cli, data_path, working_directory):
    write_rows("customers.csv", generate_customer_rows())
    write_image_directory("photos")
    (working_directory / "story.txt").write_text("once upon a time " * 20)
    cli("init", data_path)
    settings = ["train.precision=fp32", *(["model={layers: 1, width: 32}"] if data_path == "story.txt" else [])]
    assert ": cuda, " in cli("train", "--num-passes=1", *settings).err
    cli("export", "--output=model.bundle")
    assert np.isfinite(cli("eval", "--init-model-path=model.bundle", "--json").json["loss"])
    cli("predict", *(["--prompt=on", "--max-new-tokens=3"] if data_path == "story.txt" else [f"--input={data_path}"]))
    cli("check", *settings)
    cli("time", "--steps=1", *settings)
