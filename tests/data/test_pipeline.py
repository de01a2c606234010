import numpy as np
import pytest
import torch
from helpers import assert_same_run, build_image_loader, build_test_runner, concatenate_batches
from torch.nn import functional

from trainer_cli import DebugOp, Model
from trainer_cli.data.ops.mixup import Mixup


def load_training_inputs():
    return torch.from_numpy(np.load("train.npz")["input"])


def test_mixup_interpolates_the_inputs_and_the_loss_with_the_same_weights():
    loader, images = build_image_loader([Mixup(1.0)], 6, 6)
    batch = next(iter(loader))
    weights = batch["mix"]["share"]
    torch.testing.assert_close(batch["input"], images + weights.view(-1, 1, 1, 1) * (images.roll(1, 0) - images))
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(126, 6))
    logits = module(batch["input"])
    original_losses = functional.cross_entropy(logits, torch.arange(6), reduction="none")
    neighbour_losses = functional.cross_entropy(logits, torch.arange(6).roll(1), reduction="none")
    expected_loss = ((1 - weights) * original_losses + weights * neighbour_losses).mean().item()
    assert Model(module).run_step(batch) == pytest.approx(expected_loss)


@pytest.mark.parametrize(
    ("task", "should_warn"), [("classification", False), ("research_code.ClassificationTask", True)]
)
def test_task_that_ignores_mixup_gets_a_warning(mlp_config, caplog, task, should_warn):
    build_test_runner("data.ops=[mixup]", f"task={task}")
    assert ("does not blend the targets" in caplog.text) == should_warn


def test_split_loaders_partition_the_rows_and_expose_datasets(stochastic_cnn_config):
    runner = build_test_runner()
    validation_rows = runner.val_dataloader.rows
    assert len(runner.train_dataloader.dataset) == 40
    assert runner.val_dataloader.dataset[0]["id"] == validation_rows[0]
    assert sorted([*runner.train_dataloader.rows.tolist(), *validation_rows.tolist()]) == list(range(50))


def test_validation_is_normalized_with_training_statistics_and_not_augmented(stochastic_cnn_config):
    runner = build_test_runner()
    training_inputs = load_training_inputs()[runner.train_dataloader.rows]
    validation_inputs = load_training_inputs()[runner.val_dataloader.rows]
    expected = (validation_inputs - training_inputs.mean()) / training_inputs.std(correction=0)
    torch.testing.assert_close(concatenate_batches(runner.val_dataloader), expected)


@pytest.mark.parametrize("source", ["arrays", "user_code.StoredData"])
def test_in_place_op_does_not_modify_the_source(mlp_config, source):
    settings = [f"data.train={{type: {source}, path: train.npz}}", "data.ops=[user_code.add_in_place]"]
    loader = build_test_runner(*settings, "data.shuffle=false").train_dataloader
    for _ in range(2):
        torch.testing.assert_close(concatenate_batches(loader), load_training_inputs()[loader.rows] + 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_op_error_names_the_op_and_the_sample(cli, mlp_config, workers):
    error = cli("train", "data.ops=[user_code.fail_on_seven]", f"data.workers={workers}", code=1).err
    assert "op fail_on_seven, sample 7" in error
    assert "user_code.py" in error


@pytest.mark.parametrize("workers", [0, 2])
def test_debug_ops_print_num_samples_in_total_and_change_no_result(cli, mlp_config, workers):
    cli("train", "data.ops=[user_code.add_jitter]", "--num-passes=2", "--save-dir=baseline")
    first_op = "{type: print_shapes, name: early, num_samples: 20}"
    last_op = "{type: print_content, name: late, sample_ids: [3], keys: [target, nope]}"
    ops = f"data.ops=[{first_op}, user_code.add_jitter, {last_op}]"
    output = cli("train", ops, "--num-passes=2", f"data.workers={workers}").err
    assert output.count("[early] sample") == 20
    assert output.count("input: (5,)") == 20
    assert output.count("[late] sample") == 1
    assert "[late] sample 3\n  target: 0\n  Warning: the sample has no key 'nope'" in output
    assert_same_run("run", "baseline")


def test_custom_debug_op_runs_again_only_after_reset():
    sample_ids = []

    class CollectIds(DebugOp):
        def call_debug(self, sample):
            sample_ids.append(sample["id"])

    op = CollectIds(num_samples=2)
    loader, _ = build_image_loader([op], 5, 3)
    list(loader)
    list(loader)
    assert sample_ids == [0, 1]
    op.reset()
    list(loader)
    assert sample_ids == [0, 1, 0, 1]
