"""A resumed run equals an uninterrupted one, bit for bit."""

import tempfile
from pathlib import Path

import pytest
import torch
import user_code
from helpers import assert_resumes_exactly, assert_same_run, load_run_weights, run_training
from hypothesis import given
from hypothesis import strategies as st

CUSTOM_DATA = [
    "data.train={type: user_code.RandomData, count: 50}",
    "data.ops=[user_code.add_jitter]",
    "model={type: mlp, dropout: 0.3}",
]

OPTIONAL_SETTINGS = [
    "hooks.ema={}",
    "hooks.mutator=user_code.MutatingHook",
    "hooks.reduce_on_plateau={patience: 1, min_delta: 10}",
    "train.val_every_steps=5",
    "train.micro_batch_size=5",
    "train.precision=fp16",
    "optimizer.type=torch.optim.NAdam",
    "data.ops=[color_jitter, random_erasing, mixup, normalize]",
]


@given(
    stop_steps=st.sets(st.integers(1, 11), min_size=1, max_size=3),
    optional_settings=st.sets(st.sampled_from(OPTIONAL_SETTINGS)),
    seed=st.integers(0, 9),
)
def test_resume_from_any_step_is_exact(stochastic_cnn_config, stop_steps, optional_settings, seed):
    directory = Path(tempfile.mkdtemp(dir="."))
    settings = [*sorted(optional_settings), f"train.seed={seed}"]
    run_training(*settings, save_dir=directory / "uninterrupted")
    for stop_step in sorted(stop_steps):
        assert (
            run_training(*settings, hooks={"pause": user_code.PauseAt(stop_step)}, save_dir=directory / "run").iter
            == stop_step
        )
    run_training(*settings, save_dir=directory / "run")
    assert_same_run(directory / "run", directory / "uninterrupted")


@pytest.mark.parametrize(("initial_workers", "resumed_workers"), [(0, 2), pytest.param(2, 0, marks=pytest.mark.slow)])
def test_custom_dataset_and_callbacks_resume_with_different_worker_count(
    stochastic_cnn_config, initial_workers, resumed_workers
):
    settings = [
        *CUSTOM_DATA,
        "data.callbacks.grow={type: user_code.IncrementOptionCallback, op: add_jitter, option: scale, step_size: 3}",
    ]
    run_training(*settings, "data.workers=0", save_dir="uninterrupted")
    run_training(*settings, f"data.workers={initial_workers}", "train.max_steps=6")
    run_training(*settings, f"data.workers={resumed_workers}")
    assert_same_run("run", "uninterrupted")


def test_resume_does_not_read_skipped_samples(stochastic_cnn_config):
    settings = [
        *CUSTOM_DATA,
        "data.train.log=reads",
        "data.val_fraction=null",
        "data.shuffle=false",
        "train.num_passes=1",
    ]
    run_training(*settings, "train.max_steps=3")
    Path("reads").unlink()
    run_training(*settings)
    assert Path("reads").read_text().split() == [str(index) for index in range(36, 50)]


@pytest.mark.parametrize("stop_step", [pytest.param(3, marks=pytest.mark.slow), 4])
def test_state_outside_state_dicts_is_restored(mlp_config, stop_step):
    settings = [
        "model=user_code.StatefulNet",
        "data.train=user_code.CustomGeneratorData",
        "hooks.switch=user_code.DropoutChangeHook",
    ]
    run_training(*settings, save_dir="uninterrupted")
    run_training(*settings, f"train.max_steps={stop_step}")
    run_training(*settings, "data.workers=2")
    assert_same_run("run", "uninterrupted")


def test_layer_frozen_mid_epoch_keeps_its_running_statistics(cli, stochastic_cnn_config):
    cli("train", "train.max_steps=5")
    original_weights = load_run_weights()
    cli("train", "train.freeze=[backbone]", "--allow-changes")
    assert all(
        value.equal(original_weights[name]) for name, value in load_run_weights().items() if name.startswith("backbone")
    )


def test_model_containers_arrays_and_generators_are_restored(mlp_config):
    run_training("model=user_code.ContainerStateNet", save_dir="uninterrupted")
    for stop_step in (2, 6, "null"):
        run_training("model=user_code.ContainerStateNet", f"train.max_steps={stop_step}")
    assert_same_run("run", "uninterrupted")


class GrowingBufferNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.register_buffer("history", torch.zeros(1), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.history.resize_(len(self.history) + 1)[-1] = inputs.mean()
        return super().forward(inputs) + self.history.sum()


def test_buffer_resized_in_place_is_restored(mlp_config):
    assert_resumes_exactly(f"model={__name__}.GrowingBufferNet")
