"""Auxiliary models, batch preparation, head specs and default hooks, with user-defined tasks."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_processes import run_cli_forked
from helpers import (
    assert_resumes_exactly,
    build_test_runner,
    load_run_weights,
    read_directory,
    run_training,
)
from task_extensions import build_teacher, compute_distillation_loss

from trainer_cli import Model

DISTILLATION = ("task=task_extensions.Distillation", "optimizer={type: sgd, lr: 0.1, momentum: 0}")


def save_teacher(seed):
    torch.manual_seed(seed)
    teacher = build_teacher().eval()
    torch.save(teacher.state_dict(), "teacher.weights")
    return teacher


def read_prepare_calls(rank=0):
    """Return (row count, gradient mode, is sharded) for each `prepare_batch` call."""
    return [tuple(line.split()) for line in Path(f"prepared-{rank}.log").read_text().splitlines()]


@pytest.fixture
def teacher(mlp_config):
    return save_teacher(seed=1)


def test_distillation_matches_plain_training_loop(teacher):
    runner = build_test_runner(*DISTILLATION)
    student = copy.deepcopy(runner.model)
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for epoch in range(3):
        for batch in runner.train_dataloader.iterate_batches(epoch):
            optimizer.zero_grad()
            compute_distillation_loss(student(batch["input"]), teacher(batch["input"]).detach()).backward()
            optimizer.step()
    runner.train()
    torch.testing.assert_close(load_run_weights(), student.state_dict())


def test_auxiliary_model_is_frozen_and_never_saved(teacher):
    auxiliary_model = run_training(*DISTILLATION).task.auxiliary_models["teacher"]
    assert not any(parameter.requires_grad for parameter in auxiliary_model.parameters())
    assert not any(module.training for module in auxiliary_model.modules())
    torch.testing.assert_close(auxiliary_model.state_dict(), teacher.state_dict(), rtol=0, atol=0)
    teacher_bytes = teacher[-1].weight.detach().numpy().tobytes()
    assert not any(teacher_bytes in contents for contents in read_directory("run").values())


def test_prepare_batch_runs_without_gradients_before_micro_batch_split(teacher):
    runner = build_test_runner(*DISTILLATION, "train.micro_batch_size=5", "data={val_fraction: null, test: null}")
    Path("prepared-0.log").unlink()
    runner.train()
    assert read_prepare_calls() == [(row_count, "False", "False") for row_count in ("16", "16", "16", "2") * 3]


@pytest.mark.parametrize("task", ["Distillation", "RandomNetworkDistillation"])
def test_task_with_auxiliary_model_resumes_exactly(teacher, task):
    assert_resumes_exactly(f"task=task_extensions.{task}", "train.micro_batch_size=5", stops=(2, 3))


def test_changed_auxiliary_model_requires_allow_changes_on_resume(cli, teacher):
    cli("train", *DISTILLATION, "train.max_steps=2")
    save_teacher(seed=2)
    assert "auxiliary models have changed: teacher" in cli("train", *DISTILLATION, code=2).err
    cli("train", *DISTILLATION, "--allow-changes", "train.max_steps=4")
    cli("train", *DISTILLATION)


def test_evaluation_builds_auxiliary_model_but_prediction_does_not(cli, teacher):
    run_training(*DISTILLATION)
    inputs = torch.from_numpy(np.load("test.npz")["input"])
    loss = cli("eval", "--init-model-path=run", "--trust-code", "--json").json["loss"]
    Path("teacher.weights").unlink()
    logits = Model.load("run", trust_code=True).predict(inputs)
    assert loss == pytest.approx(compute_distillation_loss(logits, teacher(inputs)).item())
    cli("predict", "--init-model-path=run", "--trust-code", "--input=test.npz", "--output=predictions.csv")


def test_fsdp_shards_auxiliary_model_and_matches_single_process(teacher):
    settings = [*DISTILLATION, "data.batch_size=13", "train.num_passes=1"]  # One rank's last batch is empty.
    run_training(*settings)
    run_cli_forked("train", *settings, "train.strategy=fsdp", "--nproc=2", "--save-dir=sharded", "-c", "trainer.yaml")
    assert {is_sharded for _, _, is_sharded in read_prepare_calls(rank=1)} == {"True"}
    torch.testing.assert_close(Model.load("sharded/last", trust_code=True).weights(), load_run_weights())


def test_auxiliary_models_must_be_a_mapping(cli, teacher):
    assert "must return a mapping" in cli("train", "task=task_extensions.InvalidAuxiliaryModels", code=2).err


def test_built_in_model_is_sized_by_head_spec(mlp_config):
    run_training("task=task_extensions.GaussianRegression", "train.num_passes=1")
    assert Model.load("run", trust_code=True).predict(torch.zeros(4, 5)).shape == (4, 2)


def test_built_in_source_rejects_unknown_target_kind(cli, mlp_config):
    assert "Did you mean 'numbers'?" in cli("train", "task=task_extensions.MisspelledTargetKind", code=2).err


@pytest.mark.parametrize(("overrides", "is_expected_to_run"), [([], True), (["hooks.marker=null"], False)])
def test_default_hook_runs_unless_config_removes_it(mlp_config, overrides, is_expected_to_run):
    run_training("task=task_extensions.TaskWithDefaultHook", "train.num_passes=1", *overrides)
    assert Path("marker").exists() == is_expected_to_run
