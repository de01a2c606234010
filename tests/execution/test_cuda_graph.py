"""A CUDA graph replay is bit-identical to eager mode, or is disabled."""

from unittest import mock

import pytest
import torch
from execution_helpers import assert_replays_match_eager, get_speedup
from helpers import build_test_runner, load_test_config
from simulated_cuda import cuda_device, needs_gpu  # noqa: F401

from trainer_cli.config.diff import diff_configs
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.execution.cuda_graph import capture
from trainer_cli.execution.cuda_graph.guards import Guards

GRAPH_SETTINGS = ["train.device=cuda", "train.cuda_graph=true", "data.batch_size=6"]
MODEL_PREFIX = "model=replayed_code."
GAN_SETTINGS = [f"{MODEL_PREFIX}TwoNetworks", "task=replayed_code.AdversarialTask", "optimizer=null"]
GAN_SETTINGS += ["optimizers={generator: {match: generator}, discriminator: {match: discriminator}}"]
STATEFUL_MODELS = [
    "BufferReplacingNet",
    "AttributeCounterNet",
    "GlobalCounterNet",
    "GlobalListNet",
    "ValueBranchingNet",
]
on_any_device = pytest.mark.usefixtures("cuda_device")


def requires_gpu(test):
    for mark in needs_gpu:
        test = mark(test)
    return test


def test_cuda_graph_setting_is_not_a_config_change(mlp_config):
    assert not diff_configs(load_test_config("train.cuda_graph=false").to_dict(), load_test_config().to_dict())


def run_guarded_steps(*settings):
    runner = build_test_runner(f"{MODEL_PREFIX}PureNet", *settings)
    batch = runner.train_dataloader.get_first_batch()
    guards = Guards(runner.step)
    guards.check_batch(batch)
    runner.step(batch, len(batch["id"]))
    runner.forward_pass.context.step += 1
    guards.check_no_changes()
    guards.check_batch(runner.train_dataloader.get_first_batch())
    return guards


@pytest.mark.parametrize("settings", [[f"{MODEL_PREFIX}InPlaceBufferNet"], GAN_SETTINGS])
def test_guards_accept_code_that_launches_the_same_kernels(mlp_config, settings):
    assert run_guarded_steps(*settings)._graph_count == 1


@pytest.mark.parametrize(
    "setting", [*(MODEL_PREFIX + name for name in STATEFUL_MODELS), "task=replayed_code.StepScaledLossTask"]
)
def test_guards_reject_python_state_that_a_replay_would_skip(mlp_config, setting):
    with pytest.raises(capture.CaptureError):
        run_guarded_steps(setting)


@on_any_device
def test_replayed_run_matches_reference_loop(mlp_config):
    runner = build_test_runner(*GRAPH_SETTINGS, "optimizer={type: adam, lr: 0.01}")
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3)).cuda()
    for parameter, initial_value in zip(model.parameters(), runner.model.parameters(), strict=True):
        parameter.data.copy_(initial_value)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(3):
        for batch in runner.train_dataloader.iterate_batches(epoch):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["input"]), batch["target"]).backward()
            optimizer.step()
    runner.train()
    assert get_speedup(runner, "cuda_graph").cache.replay_count >= 16
    torch.testing.assert_close(list(runner.model.parameters()), list(model.parameters()), rtol=1e-4, atol=1e-5)


@on_any_device
@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=bf16", "hooks.ema={}", "train.val_every_steps=4"],
        ["train.precision=fp16", "train.on_nan=skip"],
        ["optimizer={type: sgd, momentum: 0.9}", "train.micro_batch_size=3"],
        ["optimizer.type=muon", "data.ops=[mixup, normalize]", "train.freeze=['*.0.*']"],
        ["optimizer.type=torch.optim.RMSprop"],
        ["train.activation_checkpointing=true", "model.dropout=0"],
    ],
    ids=lambda settings: settings[0],
)
def test_replays_match_eager_and_resume_exactly(stochastic_cnn_config, settings):
    cache = assert_replays_match_eager(*GRAPH_SETTINGS, *settings, resume_step=9)
    assert cache.replay_count >= 10, cache.disabled_reason


@on_any_device
def test_replay_with_stale_input_is_detected_and_falls_back(stochastic_cnn_config, monkeypatch):
    monkeypatch.setattr(capture, "list_device_tensors", lambda batch: [])
    cache = assert_replays_match_eager(*GRAPH_SETTINGS)
    assert "differ from eager mode" in cache.disabled_reason
    assert cache.replay_count == 0


@on_any_device
def test_step_that_reads_from_the_device_falls_back(stochastic_cnn_config):
    run_step = StandardStep.run_step

    def run_step_and_read_loss(step, batch, global_size):
        outputs = run_step(step, batch, global_size)
        outputs["loss"].item()
        return outputs

    with mock.patch.object(StandardStep, "run_step", run_step_and_read_loss):
        assert "waits for the GPU" in assert_replays_match_eager(*GRAPH_SETTINGS).disabled_reason


@requires_gpu
@pytest.mark.parametrize(
    "settings",
    [
        [f"{MODEL_PREFIX}PureNet"],
        [f"{MODEL_PREFIX}PureNet", "train.micro_batch_size=3"],
        [f"{MODEL_PREFIX}InPlaceBufferNet"],
        [f"{MODEL_PREFIX}PairInputNet", "data.train=replayed_code.Pairs", "data.test=null"],
        GAN_SETTINGS,
    ],
    ids=lambda settings: settings[0],
)
def test_user_code_is_replayed(mlp_config, settings):
    cache = assert_replays_match_eager(*GRAPH_SETTINGS, *settings)
    assert cache.replay_count >= 10, cache.disabled_reason


@requires_gpu
@pytest.mark.parametrize(
    "setting",
    [
        *(MODEL_PREFIX + name for name in STATEFUL_MODELS),
        *(MODEL_PREFIX + name for name in ("PythonRandomNet", "NumpyRandomNet", "CpuRandomNet", "EpochDependentNet")),
        "task=replayed_code.StepScaledLossTask",
        "task=replayed_code.IdReadingTask",
        "optimizer.schedule={type: OneCycleLR, max_lr: 0.05}",
    ],
)
def test_changing_step_is_not_replayed_from_a_stale_graph(mlp_config, monkeypatch, setting):
    monkeypatch.setattr("trainer_cli.execution.cuda_graph.speedup._MIN_STEPS_FOR_TRACING", 0)
    cache = assert_replays_match_eager(*GRAPH_SETTINGS, "train.cuda_graph=auto", f"{MODEL_PREFIX}PureNet", setting)
    assert cache is None or cache.replay_count <= 3


@requires_gpu
def test_run_continues_after_a_failed_capture(stochastic_cnn_config):
    run_step = StandardStep.run_step

    def fail_during_capture(step, batch, global_size):
        outputs = run_step(step, batch, global_size)
        return outputs["loss"].item() if torch.cuda.is_current_stream_capturing() else outputs

    with mock.patch.object(StandardStep, "run_step", fail_during_capture):
        assert "cannot be captured" in assert_replays_match_eager(*GRAPH_SETTINGS).disabled_reason
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
