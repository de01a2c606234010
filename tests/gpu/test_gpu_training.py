import warnings

import pytest
import torch
from execution_helpers import get_speedup
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, run_cli_subprocess, run_training
from simulated_cuda import needs_gpu

from trainer_cli import Hook, Model

pytestmark = needs_gpu
CUDA = "train.device=cuda"


def test_device_resident_data_matches_cpu_result(mlp_config):
    run_training(save_dir="cpu")
    assert run_training(CUDA).train_dataloader.source.arrays["input"].is_cuda
    torch.testing.assert_close(load_run_weights(), load_run_weights("cpu"), rtol=1e-3, atol=1e-4)
    assert Model.load("run").predict(torch.zeros(2, 5, device="cuda")).is_cuda


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_default_run_resumes_bit_for_bit(stochastic_cnn_config, precision):
    runner = assert_resumes_exactly(CUDA, "data.batch_size=6", f"train.precision={precision}", stops=[9])
    assert runner.plan.determinism == "strict"


def test_compiled_and_graphed_run_matches_eager_and_resumes_bit_for_bit(stochastic_cnn_config):
    settings = [CUDA, "data.batch_size=6"]
    run_training(*settings, "train.speedups=false", save_dir="eager")
    runner = assert_resumes_exactly(*settings, "train.compile=true", stops=[9])
    assert get_speedup(runner, "compile").compiler.compiled_call_count > 0
    assert get_speedup(runner, "cuda_graph").cache.replay_count > 0
    torch.testing.assert_close(load_run_weights("uninterrupted"), load_run_weights("eager"), rtol=1e-2, atol=1e-3)


def test_steps_between_log_intervals_do_not_synchronize(stochastic_cnn_config):
    class ForbidSynchronization(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            torch.cuda.set_sync_debug_mode("error" if 2 <= batch_idx < 8 else "default")

    settings = ["data.batch_size=4", "hooks.logger.every_steps=50", "train.on_nan=skip", "train.cuda_graph=false"]
    runner = build_test_runner(CUDA, *settings, hooks={"forbid": ForbidSynchronization()})
    with warnings.catch_warnings(action="ignore"):
        runner.train()
    assert runner.status == "finished"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_with_synchronized_batch_norm_match_single_gpu(stochastic_cnn_config, strategy):
    settings = [CUDA, "model.dropout=0", "train.sync_batch_norm=true"]
    run_training(*settings, save_dir="single")
    run_cli_subprocess("train", *settings, "--nproc=2", f"train.strategy={strategy}")
    torch.testing.assert_close(load_run_weights(), load_run_weights("single"), rtol=1e-2, atol=1e-3)


def test_recurrent_dropout_resumes_bit_for_bit(mlp_config):
    assert_resumes_exactly(CUDA, "model=replayed_code.Recurrent", stops=[4])


def test_real_out_of_memory_enables_checkpointing_and_then_splits_the_batch(gpt_config):
    settings = [CUDA, "model={layers: 8, width: 256}", "data.batch_size=64", "data.train.block_size=256"]
    settings += ["train.num_steps=2", "data.val_fraction=null", "data.repeat=64"]
    settings += ["train.micro_batch_size=auto", "train.activation_checkpointing=auto"]
    runner = build_test_runner(*settings)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 400e6
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        runner.train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert runner.plan.checkpoints_activations
    assert runner.step.micro_batch_size < 64
