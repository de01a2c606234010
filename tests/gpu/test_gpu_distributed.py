"""DDP and FSDP through NCCL, with the single rank that `torchrun --nproc-per-node 1` would start."""

import socket
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_run, load_run_weights, run_training
from simulated_cuda import needs_gpu

from trainer_cli import Hook
from trainer_cli.distributed import rendezvous
from trainer_cli.optim.muon import Muon
from trainer_cli.utils.tensors import is_sharded

pytestmark = needs_gpu
CUDA = "train.device=cuda"
EAGER = ["train.cuda_graph=false", "train.compile=false"]
GPT = "model={type: gpt, layers: 2, width: 32}"


@pytest.fixture(scope="module")
def launcher_environment():
    """Return a context manager that sets torchrun's variables. The process group lasts for the entire module."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

    @contextmanager
    def set_variables():
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            yield

    yield set_variables
    rendezvous._initialize_process_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


class ForbidSynchronization(Hook):
    """Makes a synchronizing CUDA call an error, in the batches of one stage whose index is in `indices`."""

    observes_only = True

    def __init__(self, mode, indices):
        self.mode = mode
        self.indices = indices
        self.checked_batch_count = 0

    def _before_iter(self, runner, batch_idx, data_batch=None, mode="train"):
        if mode == self.mode and batch_idx in self.indices:
            self.checked_batch_count += 1
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")

    def _after_iter(self, runner, batch_idx, data_batch=None, outputs=None, mode="train"):
        torch.cuda.set_sync_debug_mode("default")

    def after_run(self, runner):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_single_nccl_rank_matches_non_distributed_run(gpt_config, launcher_environment, strategy):
    settings = [CUDA, *EAGER, GPT, "optimizer={type: sgd, clip_norm: 1}", "train.micro_batch_size=5"]
    run_training(*settings, save_dir="plain")
    with launcher_environment():
        runner = run_training(*settings, f"train.strategy={strategy}")
    assert "nccl" in dist.get_backend_config()
    assert (runner.step.data_parallel.ddp is not None) == (strategy == "ddp")
    assert any(map(is_sharded, runner.model.parameters())) == (strategy == "fsdp")
    torch.testing.assert_close(load_run_weights(), load_run_weights("plain"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("strategy", "precision"), [("ddp", "fp16"), ("ddp", "bf16"), ("fsdp", "bf16")])
def test_single_nccl_rank_resumes_bit_for_bit(gpt_config, launcher_environment, strategy, precision):
    settings = [CUDA, GPT, "train.deterministic=true", f"train.strategy={strategy}", f"train.precision={precision}"]
    with launcher_environment():
        run_training(*settings, save_dir="uninterrupted")
        run_training(*settings, "train.max_steps=4")
        run_training(*settings)
    assert_same_run("run", "uninterrupted")


def test_fsdp_in_bf16_trains_model_with_batch_norm(stochastic_cnn_config, launcher_environment):
    settings = [CUDA, *EAGER, "model.dropout=0", "optimizer.type=sgd", "train.precision=bf16"]
    run_training(*settings, save_dir="plain")
    with launcher_environment():
        run_training(*settings, "train.strategy=fsdp")
    torch.testing.assert_close(load_run_weights(), load_run_weights("plain"), rtol=5e-2, atol=1e-2)


def test_fsdp_order_check_accepts_custom_model(mlp_config, launcher_environment):
    settings = [CUDA, *EAGER, "model={type: user_code.LargeResidualNet, blocks: 2}", "optimizer.type=sgd"]
    run_training(*settings, save_dir="plain")
    with launcher_environment():
        run_training(*settings, "train.strategy=fsdp")
    torch.testing.assert_close(load_run_weights(), load_run_weights("plain"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("setting", ["train.strategy=ddp", "train.strategy=fsdp", "optimizer.type=muon"])
def test_distributed_step_does_not_synchronize(gpt_config, launcher_environment, setting):
    hook = ForbidSynchronization("train", range(2, 6))
    with launcher_environment():
        run_training(CUDA, *EAGER, GPT, "train.micro_batch_size=8", "train.on_nan=skip", setting, hooks={"check": hook})
    assert hook.checked_batch_count > 0


def test_evaluation_does_not_synchronize_on_each_batch(mlp_config):
    hook = ForbidSynchronization("test", range(1, 6))
    run_training(CUDA, "data.batch_size=4", "train.num_passes=1", hooks={"check": hook})
    assert hook.checked_batch_count == 5


def test_muon_update_in_cuda_graph_matches_cpu():
    generator = torch.Generator().manual_seed(0)
    shapes = [(16, 48), (16, 48), (48, 16), (8, 4, 3, 3), (8, 4, 3, 3)]
    cpu_parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    cuda_parameters = [torch.zeros(shape, device="cuda", requires_grad=True) for shape in shapes]
    for cpu_parameter, cuda_parameter in zip(cpu_parameters, cuda_parameters, strict=True):
        cpu_parameter.grad = torch.randn(cpu_parameter.shape, generator=generator)
        cuda_parameter.grad = cpu_parameter.grad.cuda()
    cpu_optimizer = Muon(cpu_parameters, lr=0.1)
    cuda_optimizer = Muon(cuda_parameters, lr=torch.tensor(0.1, device="cuda"))
    skip_flag = torch.zeros((), device="cuda")
    cuda_optimizer.update(skip_flag)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cuda_optimizer.update(skip_flag)
    graph.replay()
    skip_flag.fill_(1)
    graph.replay()
    cpu_optimizer.update()
    cpu_optimizer.update()
    for cpu_parameter, cuda_parameter in zip(cpu_parameters, cuda_parameters, strict=True):
        assert (cuda_parameter.cpu() - cpu_parameter).norm() < 0.1 * cpu_parameter.norm()
