from functools import partial

import pytest
import research_code
import torch
from helpers import assert_resumes_exactly, read_metrics
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from trainer_cli.optim import schedules


@given(st.integers(10, 300))
def test_built_in_schedules_match_torch_schedulers(step_count):
    scheduler_builders = {
        schedules.cosine(step_count): partial(lr_scheduler.CosineAnnealingLR, T_max=step_count),
        schedules.linear(step_count): partial(
            lr_scheduler.LinearLR, start_factor=1, end_factor=0, total_iters=step_count
        ),
        schedules.step(3, every_passes=2, gamma=0.5): partial(lr_scheduler.StepLR, step_size=6, gamma=0.5),
        schedules.one_cycle(step_count): partial(
            lr_scheduler.OneCycleLR, max_lr=1, total_steps=step_count, cycle_momentum=False
        ),
    }
    for schedule, build_scheduler in scheduler_builders.items():
        optimizer = torch.optim.SGD([torch.zeros(1)], 1)
        scheduler = build_scheduler(optimizer)
        for step in range(step_count):
            assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0], abs=1e-9)
            optimizer.step()
            scheduler.step()


def build_sequential_scheduler(optimizer):
    schedulers = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, schedulers, milestones=[3])


@pytest.mark.parametrize(
    ("schedule_config", "build_scheduler", "step_interval"),
    [
        ("{type: CosineAnnealingLR}", partial(lr_scheduler.CosineAnnealingLR, T_max=9), 1),
        ("{type: OneCycleLR, max_lr: 0.1}", partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9), 1),
        ("{type: StepLR, step_size: 1, interval: pass}", partial(lr_scheduler.StepLR, step_size=1), 3),
        (
            "{type: LambdaLR, lr_lambda: research_code.compute_inverse_decay}",
            partial(lr_scheduler.LambdaLR, lr_lambda=research_code.compute_inverse_decay),
            1,
        ),
        (
            "{type: SequentialLR, milestones: [3], schedulers: [{type: LinearLR}, {type: ExponentialLR, gamma: 0.5}]}",
            build_sequential_scheduler,
            1,
        ),
    ],
)
def test_torch_scheduler_matches_plain_loop_and_resumes(mlp_config, schedule_config, build_scheduler, step_interval):
    runner = assert_resumes_exactly(f"optimizer.schedule={schedule_config}", "hooks.logger.every_steps=1")
    optimizer = torch.optim.Adam([torch.zeros(1)], 0.01)
    scheduler = build_scheduler(optimizer)
    expected_learning_rates = []
    for step in range(1, 10):
        expected_learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step % step_interval == 0:
            scheduler.step()
    assert [row["lr"] for row in read_metrics(runner.work_dir, "train")] == expected_learning_rates


def test_plateau_scheduler_uses_monitored_metric(mlp_config):
    hook = "hooks.script={type: user_code.ScriptedMetricHook, scores: [1, 2, 3, 0]}"
    schedule = "optimizer.schedule={type: ReduceLROnPlateau, patience: 0, monitor: val/score}"
    runner = assert_resumes_exactly(hook, schedule, "train.num_passes=4", stops=(5, 6))
    assert [row["lr"] for row in read_metrics(runner.work_dir, "train")] == pytest.approx([0.01, 0.01, 0.001, 0.0001])
