from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import list_checkpoint_names, load_run_weights, run_training, write_blobs

SEQUENTIAL_STEPS = ["data.shuffle=false", "data.val_fraction=null", "hooks.checkpoint.every_steps=1"]


def write_data_with_nan(row_index):
    inputs, targets = write_blobs("train.npz", 50, shape=(1, 6, 6))
    inputs[row_index] = np.nan
    np.savez("train.npz", input=inputs, target=targets)


def test_nan_loss_fails_with_the_step_and_is_never_saved(cli, stochastic_cnn_config):
    write_data_with_nan(row_index=30)
    assert "NaN at step 3" in cli("train", *SEQUENTIAL_STEPS, code=1).err
    assert "NaN at step 3" in Path("run/train.log").read_text()
    assert list_checkpoint_names() == ["step-000000001", "step-000000002"]
    assert all(tensor.isfinite().all() for tensor in load_run_weights().values())


@pytest.mark.parametrize("optimizer", ["adamw", "torch.optim.Adam", "muon"])
def test_skipped_step_equals_dropping_its_batch(stochastic_cnn_config, optimizer):
    write_data_with_nan(row_index=49)
    settings = [*SEQUENTIAL_STEPS, "optimizer.schedule=constant", "model.dropout=0", "data.ops=[]"]
    settings += [f"optimizer.type={optimizer}"]
    run_training(*settings, "train.on_nan=skip")
    run_training(*settings, "data.drop_last=true", save_dir="dropped")
    torch.testing.assert_close(load_run_weights(), load_run_weights("dropped"))


def test_weights_that_overflow_in_the_last_step_are_not_saved(cli, mlp_config):
    settings = ["optimizer.type=sgd", "optimizer.lr=1e39", "train.max_steps=1", "data.val_fraction=null"]
    assert "NaN or infinite" in cli("train", *settings, code=1).err
    assert list_checkpoint_names() == []
