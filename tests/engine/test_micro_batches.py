import pytest
import torch
import user_code
from helpers import load_run_weights, read_metrics, run_training, write_blobs
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli import Task
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.micro_batches import BatchPartition, split_batch
from trainer_cli.utils.tensors import get_partition_slice

LOSSES = [
    "cross_entropy",
    "{type: cross_entropy, weight: [1, 5, 0.2]}",
    "{type: torch.nn.CrossEntropyLoss, weight: [1, 5, 2]}",
]


@pytest.mark.parametrize("loss", LOSSES)
def test_micro_batches_produce_the_same_update_as_the_full_batch(mlp_config, loss):
    write_blobs("train.npz", 10)
    settings = ["data={batch_size: 8, val_fraction: null}", "optimizer={type: sgd, lr: 0.3}", f"task.loss={loss}"]
    run_training(*settings, save_dir="full")
    expected_losses = [row["loss"] for row in read_metrics("full")]
    for size in (2, 3):
        run_training(*settings, f"train.micro_batch_size={size}", save_dir=f"size_{size}")
        torch.testing.assert_close(load_run_weights(f"size_{size}"), load_run_weights("full"))
        assert [row["loss"] for row in read_metrics(f"size_{size}")] == pytest.approx(expected_losses, rel=1e-5)


class ReportFirstClass(Task):
    def loss(self, outputs, batch):
        losses = {"loss": torch.nn.functional.cross_entropy(outputs, batch["target"])}
        return losses | {"margin": 3.0} if (batch["target"] == 0).any() else losses


def test_value_that_only_some_micro_batches_report_is_their_mean(mlp_config):
    model_setting = "model={type: torch.nn.Linear, in_features: 5, out_features: 3}"
    run_training(f"task={__name__}.ReportFirstClass", model_setting, "train={micro_batch_size: 2, num_passes: 1}")
    assert [row["margin"] for row in read_metrics() if row["split"] != "test"] == pytest.approx([3, 3])


def test_micro_batches_are_weighted_by_token_count(mlp_config):
    settings = ["data={train: user_code.RaggedTokens, test: null}", "task=language_model"]
    settings += ["model={type: gpt, layers: 1, width: 8}", "optimizer={type: sgd, lr: 1}"]
    run_training(*settings, save_dir="full")
    run_training(*settings, "train.micro_batch_size=3")
    torch.testing.assert_close(load_run_weights(), load_run_weights("full"))


def test_dry_run_and_evaluation_respect_micro_batch_size(mlp_config, monkeypatch):
    row_counts = set()
    original_forward = user_code.Net.forward

    def record_row_count(model, inputs):
        row_counts.add(len(inputs))
        return original_forward(model, inputs)

    monkeypatch.setattr(user_code.Net, "forward", record_row_count)
    run_training("model=user_code.Net", "train.micro_batch_size=3")
    assert max(row_counts) == 3


@pytest.mark.parametrize("micro_batch_size", ["null", 5])
def test_prepared_batch_with_more_rows_produces_the_same_mean_loss(mlp_config, micro_batch_size):
    expected = run_training("task=research_code.ClassificationTask", save_dir="plain")
    actual = run_training("task=distributed_code.RepeatRows", f"train.micro_batch_size={micro_batch_size}")
    torch.testing.assert_close(load_run_weights(), load_run_weights("plain"))
    assert actual.metrics["test/loss"] == pytest.approx(expected.metrics["test/loss"], rel=1e-5)
    assert actual.evaluation_results["test"].sample_count == 21


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9))
def test_micro_batches_of_all_ranks_cover_each_row_once(global_size, rank_count, micro_batch_size):
    covered_rows = []
    micro_batch_counts = set()
    for rank in range(rank_count):
        partition = BatchPartition.from_global_size(global_size, ProcessGroup(torch.device("cpu"), rank, rank_count))
        local_rows = torch.arange(global_size)[get_partition_slice(global_size, rank, rank_count)]
        batch = {"input": local_rows if len(local_rows) else torch.tensor([-1])}
        micro_batches = split_batch(batch, partition, partition.count_micro_batches(micro_batch_size))
        micro_batch_counts.add(len(micro_batches))
        for micro_batch, start, row_count in micro_batches:
            assert 1 <= len(micro_batch["input"]) <= micro_batch_size
            if row_count:
                assert micro_batch["input"].tolist() == list(range(start, start + row_count))
                covered_rows += micro_batch["input"].tolist()
    assert covered_rows == list(range(global_size))
    assert len(micro_batch_counts) == 1
