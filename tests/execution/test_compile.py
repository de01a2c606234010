import copy
import math
import shutil

import pytest
import torch
from helpers import assert_same_run, build_test_runner, load_run_weights, run_training, write_blobs
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

from trainer_cli.execution.compile.update import TraceableUpdate
from trainer_cli.optim.adam import Adam, AdamW
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.optim.sgd import Sgd

OPTIMIZER_CLASSES = {"sgd": (Sgd, optim.SGD), "adam": (Adam, optim.Adam), "adamw": (AdamW, optim.AdamW)}
# Two tests use these settings with the temperatures 1 and 0.5, so the second finds both graphs in the compiler's cache.
TEMPERED_SETTINGS = ["optimizer={type: sgd, lr: 0.1}", "data.batch_size=8"]
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def is_compiled(runner):
    return bool(runner.plan.speedups.get("compile", {}).get("graphs"))


@needs_compiler
def test_compiled_step_matches_eager_and_resumes_exactly(stochastic_cnn_config):
    run_training(save_dir="eager")
    assert is_compiled(run_training("train.compile=true", save_dir="uninterrupted"))
    torch.testing.assert_close(load_run_weights("uninterrupted"), load_run_weights("eager"), rtol=1e-3, atol=1e-4)
    run_training("train.compile=true", "train.max_steps=6")
    assert is_compiled(run_training("train.compile=true"))
    assert_same_run("run", "uninterrupted")


@needs_compiler
def test_compiled_step_reads_attribute_modified_by_hook(mlp_config):
    settings = [
        "model=user_code.TemperedNet",
        "hooks.temperature=user_code.TemperatureScheduleHook",
        "train.num_passes=2",
    ]
    settings += TEMPERED_SETTINGS
    run_training(*settings, save_dir="eager")
    assert is_compiled(run_training(*settings, "train.compile=true"))
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"))


@needs_compiler
def test_compiled_step_reads_attribute_modified_by_model(mlp_config):
    settings = ["model=user_code.EvalTemperatureNet", *TEMPERED_SETTINGS]
    run_training(*settings, save_dir="eager")
    assert is_compiled(run_training(*settings, "train.compile=true"))
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"))


@needs_compiler
@pytest.mark.parametrize(("model", "reason"), [("MaskedNet", "gradient hook"), ("CountingNet", "Python state")])
def test_step_with_side_effects_is_not_compiled(mlp_config, model, reason):
    plan = build_test_runner(f"model=user_code.{model}", "train.compile=true").plan
    assert "compile" not in plan.speedups
    assert reason in plan.disabled_reasons["compile"]


def test_step_stays_eager_without_a_compiler(cli, mlp_config, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler is not installed" in cli("train", "train.compile=true").err


@given(
    st.sampled_from(["sgd", "adam", "adamw"]),
    st.sampled_from([0, 0.9]),
    st.booleans(),
    st.sampled_from([None, 0.1]),
)
def test_traceable_update_matches_torch_optimizers(optimizer_type, momentum, nesterov, clip_norm):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(3, 2) for _ in range(3))
    reference_model = copy.deepcopy(model)
    options = (
        {"momentum": momentum, "nesterov": nesterov and momentum > 0} if optimizer_type == "sgd" else {"eps": 1e-3}
    )
    built_in_class, torch_class = OPTIMIZER_CLASSES[optimizer_type]
    optimizer = built_in_class([{"params": list(model)}], 0.1, weight_decay=0.2, **options)
    wrapper = OptimizerWrapper(optimizer, math.cos, clip_norm)
    reference = torch_class(reference_model, 0.1, weight_decay=0.2, **options)
    update = TraceableUpdate(wrapper)
    for step in (0.0, 0.5, 1.0, 1.5):
        gradients = [torch.randn(3, 2), None if step < 1 else torch.randn(3, 2), None]
        for parameter, gradient in zip(reference_model, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.clone()
        nn.utils.clip_grad_norm_(reference_model, clip_norm or math.inf)
        reference.param_groups[0]["lr"] = 0.1 * math.cos(step)
        reference.step()
        wrapper.set_learning_rate(step)
        update.read_settings()
        with torch.no_grad():
            torch.testing.assert_close(update(gradients), [parameter.grad for parameter in reference_model])
    torch.testing.assert_close(list(model), list(reference_model))


@needs_compiler
def test_compiled_update_matches_torch_after_unfreeze_and_moment_reset(mlp_config):
    settings = ["train.freeze=[backbone]", "hooks={thaw: user_code.UnfreezeHook, reset: user_code.ResetMoments}"]
    run_training(*settings, "optimizer.type=torch.optim.Adam", save_dir="plain")
    for directory, setting in (("eager", "false"), ("run", "true")):
        runner = run_training(*settings, "optimizer.type=adam", f"train.compile={setting}", save_dir=directory)
        torch.testing.assert_close(load_run_weights(directory), load_run_weights("plain"))
    assert is_compiled(runner)


@needs_compiler
def test_larger_compiled_model_matches_eager(mlp_config):
    write_blobs("train.npz", 250, shape=(400,))
    settings = ["model.hidden=[300]", "data={batch_size: 64, test: null}", "optimizer={type: sgd, lr: 0.001}"]
    run_training(*settings, save_dir="eager")
    runner = run_training(*settings, "train.compile=true")
    assert is_compiled(runner)
    assert not runner.plan.is_tiny
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"))
