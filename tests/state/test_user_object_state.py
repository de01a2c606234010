"""The state of user-defined objects resumes bit for bit, or is rejected with its name."""

import datetime
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, load_run_weights, run_training
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli import Hook, Model
from trainer_cli.state import tree

CNN = "model=research_code.Cnn"


@pytest.mark.parametrize(
    "settings",
    [
        ["task=research_code.AnnealedPenaltyTask"],
        ["task.loss=research_code.CountingLoss"],
        ["data.ops=[research_code.DriftingOp]", "data.workers=2", "train.allow=[unsaved_data_state]"],
        ["data.sampler=research_code.Curriculum"],
        ["optimizer.schedule=research_code.build_exponential_decay_schedule"],
        ["optimizer.type=program_components.CompositeOptimizer"],
        [CNN, "hooks.new=research_code.HeadReplacementHook", "hooks.ema={}"],
        [CNN, "hooks.data=research_code.DataAssignmentHook"],
        [CNN, "hooks.clip=research_code.ViewClippingHook"],
        [CNN, "hooks.scale=research_code.EpochScalingHook"],
        [CNN, "hooks.write=research_code.EpochWriterHook"],
        ["model=research_code.InnerFeatures"],
        ["model=research_code.SelfUnfreezingNet"],
        ["model=research_code.SparseBag", "optimizer={type: torch.optim.SGD, momentum: 0.9, clip_norm: 1}"],
    ],
    ids=" ".join,
)
def test_state_of_any_component_resumes_exactly(image_array_config, settings):
    assert_resumes_exactly(*settings, "data.val_fraction=0.25", "data.batch_size=12", stops=(2, 3, 5))


def test_pruned_model_resumes_evaluates_and_exports(cli, image_array_config):
    settings = [CNN, "hooks.prune=research_code.PruningHook", "data.test={type: arrays, path: train.npz}"]
    runner = assert_resumes_exactly(*settings, stops=(2, 4, 6))
    assert load_run_weights("resumed")["head.weight_mask"].mean() == 0.5
    cli("export", "--init-model-path=resumed", "--trust-code", "--output=model.bundle")
    assert Model.load("model.bundle", trust_code=True).evaluate()["loss"] == pytest.approx(runner.metrics["test/loss"])


def test_attribute_set_by_hook_is_restored_for_evaluation(cli, mlp_config):
    runner = run_training("model=user_code.TemperedNet", "hooks.cool=user_code.TemperatureScheduleHook")
    assert Model.load("run", trust_code=True).module.temperature == pytest.approx(1 / 3)
    assert cli("eval", "--init-model-path=run", "--trust-code", "--json").json["loss"] == runner.metrics["test/loss"]


def test_iterator_attribute_is_rejected_before_training(cli, image_array_config):
    assert "task.weights: an iterator" in cli("train", "task=research_code.IteratorStateTask", code=2).err
    assert not Path("run").exists()


def test_unserializable_state_created_mid_run_requires_allow_changes(cli, image_array_config):
    command = ["train", "hooks.late=research_code.IteratorCreatingHook"]
    assert "Cannot save hooks.late.numbers" in cli(*command, "train.max_steps=7").err
    assert "hooks.late.numbers" in cli(*command, code=2).err
    cli(*command, "--allow-changes")


class CountingHook(Hook):
    not_saved = ("call_count",)

    def __init__(self):
        self.call_count = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.call_count += 1


def test_scalar_attribute_in_not_saved_is_not_restored(mlp_config):
    run_training("train.max_steps=2", hooks={"count": CountingHook()})
    resumed_hook = CountingHook()
    run_training("train.max_steps=3", hooks={"count": resumed_hook})
    assert resumed_hook.call_count == 1


class EditBuiltInsHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 0:
            runner.model.dropout.p = 0.6
            runner.train_dataloader.pipeline.get_ops_by_name()["random_flip"].p = 1.0
            runner.optimizer.param_groups[0]["weight_decay"] = 0.5


def test_edits_to_built_in_objects_resume_exactly(stochastic_cnn_config):
    runner = assert_resumes_exactly(f"hooks.edit={__name__}.EditBuiltInsHook", "train.num_passes=1", stops=(2,))
    assert runner.model.dropout.p == 0.6


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(max_size=4)
TAGGED_VALUES = st.sampled_from(
    [Counter("aab"), deque([1], 3), datetime.date(2020, 1, 2), range(3), {1, 2}, np.float32(2), 1j]
)


@given(
    st.recursive(
        SCALARS | TAGGED_VALUES,
        lambda children: (
            st.lists(children) | st.tuples(children) | st.dictionaries(st.text() | st.integers(), children)
        ),
    )
)
def test_tree_encoding_round_trips(node):
    tensors: dict[str, torch.Tensor] = {}
    assert tree.decode_tree(tree.encode_tree(node, tensors), tensors) == node
