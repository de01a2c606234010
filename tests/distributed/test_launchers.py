"""The command under `--nproc` and under torchrun."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch
from forked_processes import ForkedProcess, run_cli_forked
from helpers import run_cli_subprocess, run_training, wait_until, write_blobs
from rank_worker import assert_close_run

from trainer_cli import Model

TORCHRUN_MODULE = "torch.distributed.run"


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    ("strategy", "run_cli"), [("ddp", run_cli_forked), pytest.param("fsdp", run_cli_subprocess, marks=pytest.mark.slow)]
)
def test_only_rank_zero_prints(mlp_config, strategy, run_cli):
    """One case starts new interpreters, since an import can print a warning too."""
    result = run_cli("train", "--nproc=2", f"train.strategy={strategy}")
    assert result.stderr.count("pass 1 ") == 1
    assert result.stdout.count("\nmodel ") == 1
    assert "Warning" not in result.stderr


def test_rank_that_exits_with_code_zero_stops_other_ranks(mlp_config):
    hook = "hooks.exit=distributed_code.ExitOnSecondRank"
    result = run_cli_forked("train", "--nproc=2", hook, "data.val_fraction=null", code=1)
    assert "Rank 1 exited" in result.stderr


def test_launcher_forwards_signal_and_listens_only_on_loopback(mlp_config):
    command = ["trainer_cli", "train", "--nproc=2", "--num-passes=100000", "hooks.checkpoint.every_passes=null"]
    launcher = ForkedProcess(command, stderr_path=os.devnull)
    try:
        wait_until(Path("run/last").exists)
        processes = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children()]
        connections = [connection for process in processes for connection in process.net_connections()]
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(60) == 143
    finally:
        launcher.kill()
    assert len(processes) == 3
    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} <= {"127.0.0.1", "::1"}


def test_error_on_one_rank_is_the_only_error_printed(mlp_config):
    stderr = run_cli_forked("train", "--nproc=2", "hooks.fail={type: user_code.FailAt, step: 2}", code=1).stderr
    assert stderr.count("Traceback") == 1, stderr
    assert stderr.strip().endswith("ZeroDivisionError: the hook failed")


def test_eval_on_three_ranks_counts_each_sample_once(cli, mlp_config):
    write_blobs("test.npz", 7, seed=1)
    cli("train")
    expected = cli("eval", "--json").json
    actual = json.loads(run_cli_forked("eval", "--json", "--nproc=3", "data.batch_size=5").stdout)
    assert expected["samples"] == 7
    assert actual == expected | {"loss": pytest.approx(expected["loss"])}


@pytest.mark.slow
def test_two_torchrun_agents_finish_after_a_worker_is_killed(mlp_config):
    command = [TORCHRUN_MODULE, "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint=127.0.0.1:{find_free_port()}", "-m", "trainer_cli", "train"]
    command += ["hooks.kill={type: user_code.ExitDuringCollective, step: 5, rank: 1, name: SIGKILL}"]
    agents = [ForkedProcess(command) for _ in range(2)]
    try:
        assert [agent.wait(150) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert Path("signalled").exists()
    run_training(save_dir="single")
    assert_close_run("run", "single")


def test_time_limit_under_torchrun_pauses_without_restart(mlp_config):
    options = ["--nproc-per-node=1", "--max-restarts=3", "--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    command = [TORCHRUN_MODULE, *options, "-m", "trainer_cli", "train", "hooks.time_limit.seconds=0.01"]
    assert ForkedProcess(command, stderr_path="stderr.txt").wait(150) == 0
    assert Path("stderr.txt").read_text().count("Paused") == 1


@pytest.mark.slow
def test_fsdp_rank_never_materializes_the_full_model_to_start_save_or_resume(mlp_config):
    settings = ["model={type: user_code.LargeResidualNet, blocks: 60}", "data.batch_size=50", "optimizer={type: sgd}"]
    settings += ["data.val_fraction=null", "data.test=null"]
    model_kilobytes = 240 * 1024
    for epoch_count in (1, 2):
        options = ["--nproc=3", "train.strategy=fsdp", "hooks.peak=user_code.PeakMemory", f"--num-passes={epoch_count}"]
        run_cli_subprocess("train", *options, *settings)
        assert max(int(path.read_text()) for path in Path().glob("peak-*")) < 0.75 * model_kilobytes
    run_training(*settings, num_passes=2, save_dir="single")
    actual = Model.load("run/last", trust_code=True).weights()
    expected = Model.load("single/last", trust_code=True).weights()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
