import numpy as np
import pytest
import torch
from helpers import build_test_runner, load_run_weights, run_training, write_blobs


@pytest.mark.parametrize("precision", ["bf16", "fp16", "auto"])
def test_lower_precision_is_used_and_matches_fp32_metrics(mlp_config, precision):
    fp32_loss = run_training("train.num_passes=8", save_dir="fp32").metrics["test/loss"]
    dtypes = set()
    runner = build_test_runner("train.num_passes=8", f"train.precision={precision}")
    runner.model.head.register_forward_hook(lambda layer, inputs, output: dtypes.add(output.dtype))
    assert runner.train()["test/loss"] == pytest.approx(fp32_loss, rel=0.1)
    assert precision in ("auto", runner.plan.precision)
    assert dtypes == {{"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[runner.plan.precision]}


def test_fp16_overflow_skips_the_step_and_lowers_the_scale(mlp_config):
    inputs, targets = write_blobs("train.npz", 50)
    np.savez("train.npz", input=inputs * 300, target=targets)
    runner = run_training("train.precision=fp16", "train.num_passes=6")
    assert runner.status == "finished"
    assert runner.step.loss_scalers["main"].value < 65536
    assert all(value.isfinite().all() for value in load_run_weights().values())
