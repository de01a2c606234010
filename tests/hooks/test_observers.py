import itertools
import json
import time
from pathlib import Path
from types import SimpleNamespace

from helpers import assert_same_run, list_checkpoint_names, read_metrics, run_training


def test_time_limit_saves_and_pauses_resumably(cli, mlp_config, monkeypatch):
    cli("train", "--save-dir=uninterrupted")
    clock = itertools.count()
    monkeypatch.setattr("trainer_cli.hooks.time_limit.time", SimpleNamespace(monotonic=lambda: next(clock)))
    cli("train", "hooks.time_limit.seconds=5", code=75)
    assert list_checkpoint_names() == ["pass-00000", "step-000000004"]
    cli("train")
    assert_same_run("run", "uninterrupted")


def test_parameter_stats_are_logged(mlp_config):
    runner = run_training("hooks.parameter_stats.every_steps=9", "data.test=null")
    row = read_metrics(split="train")[-1]
    weight = runner.model.head.weight
    assert row["weight_max/head.weight"] == weight.abs().max().item()
    assert row["grad_mean/head.weight"] == weight.grad.abs().mean().item()


def test_profiler_traces_only_configured_steps(mlp_config):
    run_training("hooks.profiler={start_step: 3, steps: 2}")
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::nll_loss_forward" for event in events) == 2


def test_default_output_has_one_line_for_each_epoch_and_a_summary(cli, mlp_config):
    result = cli("train")
    assert [line.split()[0] for line in result.err.splitlines()] == ["Training", "pass", "pass", "pass"]
    assert [line.split()[0] for line in result.out.splitlines() if "better" not in line] == [
        "val",
        "baseline,",
        "test",
        "baseline,",
        "model",
    ]


def test_progress_has_no_escape_codes_without_terminal(cli, mlp_config, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(
        "trainer_cli.hooks.progress.time", SimpleNamespace(monotonic=lambda: next(clock), time=time.time)
    )
    output = cli("train", "hooks.progress.every_seconds=2").err
    assert "samples/s" in output
    assert " left" in output
    assert "\x1b" not in output
