"""A run whose directory is in a bucket."""

import itertools
import json
import os
import signal
import time
from pathlib import Path
from socket import create_server

import pytest
import torch
from forked_processes import ForkedProcess, run_cli_forked
from helpers import (
    assert_same_run,
    build_test_runner,
    generate_customer_rows,
    read_rows,
    run_training,
    wait_until,
    write_rows,
)

from trainer_cli import Hook, Model
from trainer_cli.checkpoint.remote import lease
from trainer_cli.checkpoint.remote.uploader import Uploader
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.errors import InputError, SaveError


def assert_same_in_bucket(s3, local_directory="uninterrupted", remote_directory="run"):
    s3.files.get(f"{s3.url}/{remote_directory}/", "copy/", recursive=True)
    assert {path.name for path in Path("copy").glob("*-0*")} == {
        path.name for path in Path(local_directory).glob("*-0*")
    }
    Path("copy/last").symlink_to(Path(local_directory, "last").readlink())
    assert_same_run("copy", local_directory)


class StepActionHook(Hook):
    observes_only = True

    def __init__(self, **actions):
        self.actions = actions

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.actions.get(f"step{runner.iter}", lambda: None)()


def test_resume_with_empty_cache_is_exact_and_uploads_manifest_last(s3, stochastic_cnn_config, switch_cache_directory):
    settings = ["hooks.checkpoint={every_steps: 1, keep_last: 1}", "hooks.ema={}"]
    run_training(*settings, save_dir="uninterrupted")
    for max_steps in (2, 4, 7, "null"):
        switch_cache_directory()
        run_training(*settings, f"train.max_steps={max_steps}", save_dir=f"{s3.url}/run")
    assert_same_in_bucket(s3)
    uploads = [path.split("/")[3:] for method, path in s3.requests if method == "PUT" and "/pass-00002/" in path]
    assert uploads[-1] == ["pass-00002", "manifest.json"]
    assert uploads[-2] != uploads[-1]
    assert not list(Path().glob("*:"))
    assert not any(b"test-secret" in path.read_bytes() for path in Path("copy").rglob("*") if path.is_file())


@pytest.mark.slow
def test_every_command_accepts_urls(cli, s3, switch_cache_directory):
    write_rows("customers.csv", generate_customer_rows())
    data_url = f"{s3.url}/data/customers.csv"
    s3.files.put("customers.csv", data_url)
    cli("init", data_url, "--target=label")
    assert f"path: {data_url}" in Path("trainer.yaml").read_text().replace("'", "")
    small_model = ["model={type: mlp, hidden: [8]}", "optimizer={lr: 0.01}", "data.folds=2"]
    assert f"model {s3.url}/run/" in cli("train", f"--save-dir={s3.url}/run", "--num-passes=2", *small_model).out
    Path("trainer.yaml").unlink()
    switch_cache_directory()
    assert f"Resuming from {s3.url}/run/pass-00001" in cli("train", f"--save-dir={s3.url}/run", "--num-passes=3").err
    model_flag = f"--init-model-path={s3.url}/run"
    assert cli("eval", model_flag, "--json").json == cli("eval", f"{model_flag}/best", "--json").json
    assert cli("eval", model_flag, "--all-passes").out.startswith(f"{s3.url}/run/pass-")
    cli("predict", model_flag, f"--input={data_url}", f"--output={s3.url}/out/p.csv")
    cli("export", model_flag, f"--output={s3.url}/out/m.bundle")
    cli("export", model_flag, f"--output={s3.url}/out/m.pt2")
    cli("report", f"{s3.url}/run", f"--output={s3.url}/out/r.html")
    assert s3.list_names("out") == ["m.bundle", "m.pt2", "m.pt2.json", "p.csv", "r.html"]
    s3.files.get(f"{s3.url}/out/p.csv", "p.csv")
    expected = [row["prediction"] for row in read_rows("p.csv")]
    assert Model.load(f"{s3.url}/out/m.bundle").predict_raw(read_rows("customers.csv")) == expected
    cli("train", f"{model_flag}/last", "--save-dir=tuned", "--num-passes=1")
    assert (
        "belongs to a run"
        in cli("predict", model_flag, f"--input={data_url}", f"-o{s3.url}/run/metrics.jsonl", code=2).err
    )
    assert "is the input" in cli("predict", model_flag, f"--input={data_url}", f"--output={data_url}", code=2).err
    assert "no saved model" in cli("eval", f"--init-model-path={s3.url}/nothing", code=2).err
    assert not list(Path().glob("*:"))


def test_training_continues_during_outage_and_skips_superseded_uploads(s3, stochastic_cnn_config):
    def set_failure(status):
        return lambda: setattr(s3, "failure", lambda *_: status)

    settings = ["hooks.checkpoint={every_steps: 1}"]
    run_training(*settings, save_dir="uninterrupted")
    run_training(
        *settings,
        save_dir=f"{s3.url}/run",
        hooks={"actions": StepActionHook(step1=set_failure(503), step11=set_failure(None))},
    )
    assert_same_in_bucket(s3)
    assert not any("step-000000005/manifest" in path for _, path in s3.requests)


@pytest.mark.parametrize("status", [503, 403])
def test_failed_upload_fails_run_and_preserves_previous_checkpoints(
    s3, stochastic_cnn_config, monkeypatch, switch_cache_directory, status
):
    monkeypatch.setenv("TRAINER_OUTAGE_SECONDS", "0.3")
    s3.failure = lambda method, path: status if "pass-00001/state.json" in path else None
    with pytest.raises(SaveError, match="Cannot save checkpoint pass-00001"):
        run_training(save_dir=f"{s3.url}/run")
    assert "pass-00001/manifest.json" not in s3.list_names()
    s3.failure = lambda *_: None
    switch_cache_directory()
    run_training(save_dir="uninterrupted")
    run_training(save_dir=f"{s3.url}/run")
    assert_same_in_bucket(s3)


@pytest.mark.slow
def test_corruption_branch_and_restart_archive_checkpoints_in_bucket(cli, s3, mlp_config, switch_cache_directory):
    save_dir_flag = f"--save-dir={s3.url}/run"
    cli("train", save_dir_flag)
    s3.files.pipe_file(f"{s3.url}/run/pass-00002/model.safetensors", b"junk")
    switch_cache_directory()
    assert "corrupt" in cli("train", save_dir_flag).err
    cli("train", "--save-dir=uninterrupted")
    assert_same_in_bucket(s3)
    cli("train", save_dir_flag, "--start-pass=2", "optimizer.lr=0.5")
    cli("train", save_dir_flag, "--restart", "--num-passes=1")
    names = s3.list_names()
    assert {"set-aside-1/pass-00002/state.json", "set-aside-2/pass-00002/state.json", "set-aside-3/run.json"} <= {
        *names
    }
    assert not any(name.startswith("pass-00001") for name in names)
    assert len(s3.files.cat(f"{s3.url}/run/metrics.jsonl").splitlines()) == 3
    cli("eval", f"--init-model-path={s3.url}/run/set-aside-3")


def test_lease_rejects_second_writer_stops_replaced_writer_and_expires(s3, mlp_config, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1.0)

    def assert_second_writer_rejected():
        with pytest.raises(InputError, match="Another command is training"):
            build_test_runner(save_dir=run_url)

    def steal_lease():
        s3.files.pipe_file(f"{run_url}/.writers/00000009", json.dumps({"machine": "another", "pid": 1}).encode())

    run_url = f"{s3.url}/run"
    with pytest.raises(SaveError, match="taken over"):
        run_training(
            save_dir=run_url, hooks={"actions": StepActionHook(step1=assert_second_writer_rejected, step2=steal_lease)}
        )
    assert not any("manifest" in name for name in s3.list_names())
    start_time = time.monotonic()
    assert run_training(save_dir=run_url).status == "finished"
    assert time.monotonic() - start_time > 1


def test_stop_signal_waits_for_upload(s3, stochastic_cnn_config):
    def delay_weights_upload(method, path):
        time.sleep(0.2 * ("model.safetensors" in path))

    s3.failure = delay_weights_upload
    with pytest.raises(SystemExit):
        run_training(
            save_dir=f"{s3.url}/run",
            hooks={"actions": StepActionHook(step2=lambda: os.kill(os.getpid(), signal.SIGTERM))},
        )
    assert "step-000000003/manifest.json" in s3.list_names()


def test_no_collective_follows_an_upload_wait_directly(s3, mlp_config, monkeypatch):
    calls = []

    def record_calls(cls, name):
        original_method = getattr(cls, name)

        def call_and_record(*arguments):
            calls.append(name)
            return original_method(*arguments)

        monkeypatch.setattr(cls, name, call_and_record)

    record_calls(Uploader, "wait_for_uploads")
    for name in ("wait_for_storage", "barrier", "all_gather_object", "all_reduce_sum", "broadcast_from_rank_zero"):
        record_calls(ProcessGroup, name)
    run_training(save_dir=f"{s3.url}/run", num_passes=1)
    next_calls = [next_call for call, next_call in itertools.pairwise(calls) if call == "wait_for_uploads"]
    assert len(next_calls) >= 2
    assert set(next_calls) == {"wait_for_storage"}


@pytest.mark.slow
def test_killed_process_does_not_block_next_writer(s3, stochastic_cnn_config, switch_cache_directory):
    command = ["train", "--num-passes=15", "hooks.checkpoint.keep_last=1"]
    process = ForkedProcess(["trainer_cli", *command, f"--save-dir={s3.url}/run"], stderr_path=os.devnull)
    wait_until(lambda: any(path.endswith("manifest.json") for _, path in s3.requests))
    process.kill()
    process.wait()
    switch_cache_directory()
    run_training(*command[2:], num_passes=15, save_dir=f"{s3.url}/run")
    run_training(*command[2:], num_passes=15, save_dir="uninterrupted")
    assert_same_in_bucket(s3)


def test_untrusted_checkpoint_requests_no_url(cli, s3, mlp_config):
    s3.files.put("train.npz", f"{s3.url}/train.npz")
    cli("train", f"data.train.path={s3.url}/train.npz", "data.test=null")
    Path("trainer.yaml").unlink()
    s3.requests.clear()
    for command in (["eval", "--init-model-path=run"], ["train", "--init-model-path=run", "--save-dir=x"]):
        assert "--trust-code" in cli(*command, code=2).err
    cli("predict", "--init-model-path=run", "--input=test.npz")
    cli("eval", "--init-model-path=run", "--input=test.npz")
    cli("report", "run")
    assert not s3.requests
    cli("eval", "--init-model-path=run", "--trust-code")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("--save-dir=s3://key:secret@bucket/run", "must not contain a password"),
        ("data.train.path=https://127.0.0.1/a.npz?X-Amz-Signature=1", "must not contain a password"),
        ("--save-dir=s3://no-such-bucket/run", "Cannot write"),
        ("data.train.path=s3://no-such-bucket/a.npz", "There are no files at"),
    ],
)
def test_invalid_url_is_rejected(cli, s3, mlp_config, setting, message):
    assert message in cli("train", setting, code=2).err


@pytest.mark.slow
def test_two_nodes_sharing_only_the_bucket_resume_exactly(s3, mlp_config, tmp_path):
    def run_agents(*overrides):
        with create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        log_path = tmp_path / f"{port}.log"
        agents = [
            ForkedProcess(
                [*torchrun, f"--node-rank={rank}", "-m", "trainer_cli", "train", *settings, *overrides],
                os.environ | {"TRAINER_CACHE_DIR": str(tmp_path / f"{port}-{rank}"), "GLOO_SOCKET_IFNAME": "lo"},
                stderr_path=log_path,
            )
            for rank in range(2)
        ]
        assert [agent.wait(200) for agent in agents] == [0, 0], log_path.read_text()

    Path("never_gather.py").write_text("from trainer_cli.checkpoint import writer\nwriter.MAX_GATHERED_BYTES = 0\n")
    settings = ["train.strategy=fsdp", "imports=[never_gather.py]", "optimizer.type=sgd", "data.batch_size=20"]
    settings += ["--config=trainer.yaml", "--num-passes=2", "optimizer.lr=0.0001"]
    run_agents(f"--save-dir={s3.url}/run", "train.max_steps=1")
    run_agents(f"--save-dir={s3.url}/run")
    run_cli_forked("train", "--nproc=2", *settings, "--save-dir=uninterrupted")
    assert "pass-00001/model.shards.json" in s3.list_names()
    torch.testing.assert_close(
        Model.load(f"{s3.url}/run/last", trust_code=True).weights(),
        Model.load("uninterrupted/last", trust_code=True).weights(),
        rtol=0,
        atol=0,
    )
    assert s3.files.cat(f"{s3.url}/run/metrics.jsonl") == Path("uninterrupted/metrics.jsonl").read_bytes()
