"""Loading and verifying a LoRA base on a CUDA device."""

import torch
from helpers import load_run_weights, run_training
from simulated_cuda import needs_gpu
from tiny_language import build_model, write_chat_config, write_model

from trainer_cli import Model
from trainer_cli.checkpoint.checksums import compute_checksum

pytestmark = needs_gpu


def test_checksum_is_equal_on_gpu_and_cpu():
    values = torch.randn(20_000_001).bfloat16()
    assert compute_checksum(values.cuda()) == compute_checksum(values)


def test_auto_dtype_run_trains_on_bf16_base_and_loads_on_cpu():
    write_model()
    build_model().bfloat16().save_pretrained("tiny")
    write_chat_config(lora={"rank": 4})
    runner = run_training("model.dtype=auto", "train.device=cuda", "train.precision=bf16", "train.max_steps=2")
    assert runner.model.lm_head.weight.dtype == torch.bfloat16
    assert all("lora_" in name for name in load_run_weights())
    assert Model.load("run", device="cpu").module.lm_head.weight.dtype == torch.float32
