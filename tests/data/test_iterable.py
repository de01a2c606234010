"""IterableDatasets and generator functions as sources."""

import iterable_datasets
import pytest
import torch
from forked_processes import run_cli_forked
from helpers import (
    assert_resumes_exactly,
    concatenate_batches,
    load_run_weights,
    read_metrics,
    run_training,
    write_config,
)
from reference import train_with_recorder

from trainer_cli import Model
from trainer_cli.data.streams import iterable


@pytest.fixture(autouse=True)
def stream_config():
    source = {"type": "iterable_datasets.StatelessDataset"}
    write_config(
        train={"save_dir": "run", "num_passes": 3, "device": "cpu"},
        model={"type": "mlp", "hidden": [8], "dropout": 0.1},
        data={"train": source, "val": dict(source), "batch_size": 8},
    )


def record_training_inputs(*overrides):
    _, recorder = train_with_recorder(*overrides)
    return concatenate_batches(batch for _, _, batch, _ in recorder.steps)


@pytest.mark.parametrize(
    "source",
    [
        "StatelessDataset",
        "SizedDataset",
        "GlobalRngDataset",
        "PrivateGenerator",
        "EpochCounter",
        "StatefulDataset",
        "LaggingStateDataset",
        "PersistentIterator",
        "generate_samples",
        "build_hugging_face_stream",
        "build_hugging_face_stream, shuffle: true",
    ],
)
def test_iterable_dataset_resumes_exactly(source):
    runner = assert_resumes_exactly(f"data.train={{type: iterable_datasets.{source}}}", stops=(2, 5, 7, 10, 11))
    assert runner.epoch == 3
    assert runner.iter == 15


@pytest.mark.parametrize("class_name", ["StatelessDataset", "PrivateGenerator", "EpochCounter", "StatefulDataset"])
def test_samples_match_direct_iteration(class_name):
    actual = record_training_inputs(f"data.train=iterable_datasets.{class_name}")
    dataset = getattr(iterable_datasets, class_name)()
    assert torch.equal(actual, torch.stack([inputs for _ in range(3) for inputs, _ in dataset]))


def test_shuffled_hugging_face_stream_is_reshuffled_each_epoch():
    actual = record_training_inputs("data.train={type: iterable_datasets.build_hugging_face_stream, shuffle: true}")
    dataset = iterable_datasets.build_hugging_face_stream(shuffle=True)
    expected = []
    for epoch in range(3):
        dataset.set_epoch(epoch)
        expected += [row["input"] for row in dataset]
    assert actual.tolist() == expected


def test_resume_from_state_dict_skips_replay():
    overrides = ["data.train=iterable_datasets.StatefulDataset", "data.val=null", "train.num_passes=1"]
    run_training(*overrides, "train.max_steps=3")
    iterable_datasets.GENERATED_INDICES.clear()
    run_training(*overrides)
    assert [*range(25, 40), 0] == iterable_datasets.GENERATED_INDICES


INFINITE_STREAM = [
    "data.train=iterable_datasets.InfiniteDataset",
    "optimizer.schedule=cosine",
    "train.val_every_steps=4",
]


def test_schedule_on_infinite_stream_requires_num_steps(cli):
    assert "train.num_steps" in cli("train", *INFINITE_STREAM, code=2).err


def test_infinite_stream_trains_for_num_steps():
    assert_resumes_exactly(*INFINITE_STREAM, "train.num_steps=12")
    assert [row["step"] for row in read_metrics("uninterrupted", "val")] == [4, 8, 12]
    assert read_metrics("uninterrupted", "train")[-1]["lr"] < 0.0001


def test_infinite_validation_stream_is_rejected(cli, monkeypatch):
    monkeypatch.setattr(iterable, "MAX_EVALUATION_SAMPLES", 100)
    assert "may never end" in cli("train", "data.val=iterable_datasets.InfiniteDataset", code=2).err


def test_progress_omits_total_for_stream_without_length(cli):
    output = cli("train", "hooks.progress.every_seconds=1e-9", "train.num_passes=1").err
    assert "on a stream for 1 " in output
    assert "pass 0  step 2  " in output
    assert "left" not in output


def test_unseeded_stream_warns_and_needs_allow_changes_to_resume(cli):
    source = "data.train=iterable_datasets.UnseededDataset"
    assert "Seed its random generator" in cli("train", source, "train.max_steps=2").err
    assert "yields different samples after sample 16" in cli("train", source, code=2).err
    cli("train", source, "--allow-changes")


def test_two_processes_on_iterable_dataset_match_single_process():
    overrides = ["model.dropout=0", "data.batch_size=13"]
    run_training(*overrides, save_dir="single_process")
    run_cli_forked("train", "--nproc=2", *overrides)
    torch.testing.assert_close(load_run_weights(), load_run_weights("single_process"), rtol=1e-3, atol=1e-5)


def test_dataset_that_shards_by_rank_is_rejected():
    process = run_cli_forked("train", "--nproc=2", "data.train=iterable_datasets.ShardedByRank", code=2)
    assert "must not shard by rank" in process.stderr


def test_model_trains_and_evaluates_on_streams():
    model = Model(torch.nn.Linear(5, 3))
    model.train(2, iterable_datasets.StatefulDataset(), batch_size=8)
    inputs, targets = zip(*iterable_datasets.StatelessDataset(), strict=True)
    expected = torch.nn.functional.cross_entropy(model.predict(torch.stack(inputs)), torch.tensor(targets))
    assert model.evaluate(iterable_datasets.StatelessDataset(), batch_size=7)["loss"] == pytest.approx(expected.item())


def test_predict_writes_one_row_per_stream_sample(cli):
    cli("train", "train.num_passes=1")
    assert len(cli("predict", "--split=val").out.splitlines()) == 1 + 40
