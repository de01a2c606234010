"""Data callbacks."""

from functools import partial

import numpy as np
import torch
from helpers import assert_same_run, run_training
from reference import train_with_recorder

from trainer_cli import DataCallback, Model

RESIZE_SCHEDULE = [
    "data.ops=[{type: resize, size: 8}]",
    "data.callbacks.op_schedule={op: resize, option: size, values: {0: 4, 2: 8}, linear: true}",
]
RECORDED_EVENTS = []


def record_event(event, context):
    RECORDED_EVENTS.append((event, context.cur_epoch_num, context.cur_step_num_in_epoch, context.cur_step_num))


class EventRecorder(DataCallback):
    def __init__(self, step_size: int):
        super().__init__(step_size)
        for event in self.events:
            setattr(self, event, partial(record_event, event))


def list_expected_events(epoch, previous_steps):
    step_events = [
        (event, epoch, step, previous_steps + step) for step in (1, 3) for event in ("ds_step_begin", "ds_step_end")
    ]
    return [("ds_epoch_begin", epoch, 0, previous_steps), *step_events, ("ds_epoch_end", epoch, 3, previous_steps + 3)]


def record_batches(*overrides, **flags):
    _, recorder = train_with_recorder(*overrides, **flags)
    return [batch for _, _, batch, _ in recorder.steps]


def test_context_counters_start_at_one(mlp_config):
    RECORDED_EVENTS.clear()
    run_training(f"data.callbacks.events={{type: {__name__}.EventRecorder, step_size: 2}}", "train.num_passes=2")
    expected = [("ds_begin", 0, 0, 0), *list_expected_events(1, 0), *list_expected_events(2, 3), ("ds_end", 2, 3, 6)]
    assert expected == RECORDED_EVENTS


def test_changed_option_applies_to_next_batch_despite_prefetching(mlp_config):
    original_inputs = torch.from_numpy(np.load("train.npz")["input"])
    callback = (
        "data.callbacks.grow={type: user_code.IncrementOptionCallback, op: add_in_place, option: amount, step_size: 2}"
    )
    batches = record_batches("data.ops=[user_code.add_in_place]", callback, "data.workers=2", "train.num_passes=2")
    offsets = [round((batch["input"] - original_inputs[batch["id"]]).mean().item()) for batch in batches]
    assert offsets == [2, 2, 3, 4, 4, 5]


def test_op_schedule_interpolates_size_and_resumes_exactly(stochastic_cnn_config):
    batches = record_batches(*RESIZE_SCHEDULE, save_dir="uninterrupted")
    assert [batch["input"].shape[-1] for batch in batches[::4]] == [4, 6, 8]
    run_training(*RESIZE_SCHEDULE, "train.max_steps=6")
    assert Model.load("run/last").preprocess(np.zeros((1, 1, 6, 6))).shape[-1] == 6
    run_training(*RESIZE_SCHEDULE)
    assert_same_run("run", "uninterrupted")


def test_op_schedule_suggests_closest_option(cli, stochastic_cnn_config):
    result = cli("check", *RESIZE_SCHEDULE, "data.callbacks.op_schedule.option=sise", code=2)
    assert "Did you mean 'size'" in result.err
