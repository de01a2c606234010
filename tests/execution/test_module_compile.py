"""Compilation by block. Most tests run the traced graphs without the C++ compiler, which is slow."""

import pytest
import torch
from execution_helpers import get_speedup
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, run_training
from simulated_cuda import simulate_cuda
from tiny_language import write_chat_config, write_model

from trainer_cli import Hook

COMPILE = ["train.compile=true", "train.micro_batch_size=8"]


@pytest.fixture(autouse=True)
def skip_code_generation(monkeypatch):
    monkeypatch.setattr("trainer_cli.execution.compile.modules.compile_graph", lambda graph, *_, **__: graph.forward)


def test_all_blocks_share_one_graph_and_compose_with_checkpointing(gpt_config):
    settings = ["model.layers=3", "model.dropout=0.1", "train.num_steps=4", "train.micro_batch_size=8"]
    run_training(*settings, "train.speedups=false", save_dir="eager")
    runner = assert_resumes_exactly(*settings, *COMPILE, "train.activation_checkpointing=true", stops=[2])
    compiler = get_speedup(runner, "compile").compiler
    assert compiler.graph_count == 1
    assert compiler.compiled_call_count >= 3 * 2 * 2 * 3  # Blocks, runs of each, micro-batches and full steps.
    torch.testing.assert_close(load_run_weights("uninterrupted"), load_run_weights("eager"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma3_text", marks=pytest.mark.slow)])
def test_lora_blocks_and_loss_compile_once_for_all_lengths(family):
    write_model(family)
    write_chat_config(lora={"rank": 2})
    settings = ["data.val=null", "train.num_passes=1", "train.micro_batch_size=auto"]
    run_training(*settings, "train.speedups=false", save_dir="eager")
    runner = run_training(*settings, "train.compile=true")
    assert "compile" in runner.plan.speedups, runner.plan.disabled_reasons["compile"]
    compiler = get_speedup(runner, "compile").compiler
    assert compiler.graph_count == 2
    assert compiler.compiled_call_count == (1 + runner.iter) * 3  # Two blocks and the loss, also in the first trial.
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"), rtol=1e-2, atol=1e-4)


def test_change_to_a_compiled_block_runs_eagerly_without_recompiling(gpt_config):
    class AddLayerHook(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter == 2:
                runner.model.blocks[0].mlp_in.register_forward_hook(lambda module, inputs, output: 0.5 * output)

    settings = ["train.num_steps=4", "train.micro_batch_size=8", "hooks.checkpoint=null"]
    settings.append("train.allow=[unsaved_forward_hooks]")
    eager_runner = run_training(*settings, "train.speedups=false", hooks={"add": AddLayerHook()}, save_dir="eager")
    runner = run_training(*settings, *COMPILE, hooks={"add": AddLayerHook()})
    assert get_speedup(runner, "compile").compiler.graph_count == 1
    torch.testing.assert_close(runner.model.state_dict(), eager_runner.model.state_dict(), rtol=1e-3, atol=1e-4)


def test_model_with_a_graph_break_trains_eagerly(cli, mlp_config):
    log = cli("train", "model=replayed_code.ValueBranchingNet", *COMPILE, "train.micro_batch_size=16").err
    assert "Disabled compile: compilation failed" in log


@pytest.mark.parametrize(("step_count", "is_compiled"), [(100, False), (10_000_000, True)])
def test_auto_compiles_on_a_gpu_only_above_min_step_count(gpt_config, step_count, is_compiled):
    with simulate_cuda():
        plan = build_test_runner(f"train.num_steps={step_count}").plan
    assert ("compile" in plan.speedups) == is_compiled
