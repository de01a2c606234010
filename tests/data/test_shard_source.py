"""The `shards` source, on Parquet, JSON Lines and tar files."""

import gzip
import io
import itertools
import json
import tarfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas
import pytest
import torch
from forked_processes import run_cli_forked
from helpers import (
    assert_resumes_exactly,
    assert_same_run,
    build_test_runner,
    concatenate_batches,
    load_run_weights,
    load_test_config,
    predict_columns,
    read_metrics,
    run_training,
    write_config,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from trainer_cli import Model
from trainer_cli.data.loaders.indexed import Placement
from trainer_cli.data.streams import shard_order
from trainer_cli.domains.tabular import shards

SHARD_SIZES = (40, 3, 0, 25, 61, 17, 30, 24)
SHARD_FORMATS = ("parquet", "jsonl", "tar")


def write_tar(path, contents_by_name):
    with tarfile.open(path, "w") as archive:
        for name, content in contents_by_name.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def encode_image(color, image_format="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", (10, 8), color).save(buffer, image_format)
    return buffer.getvalue()


def write_table_shard(path, frame):
    if path.endswith(".parquet"):
        frame.to_parquet(path, row_group_size=16)
    else:
        frame.to_json(path, orient="records", lines=True)


def write_tar_shard(path, keys, labels):
    contents = {}
    for key, label in zip(keys, labels, strict=True):
        contents[f"{key}.png"] = encode_image((200 * label, key % 99, 9))
        contents[f"{key}.cls"] = b"%d" % label
        contents[f"{key}.key"] = b"%d" % key
    write_tar(path, contents)


def write_shards(shard_format, sizes=SHARD_SIZES, directory="shards", **source_options):
    """Write shards and trainer.yaml. Each sample's `key` is its index over all shards."""
    Path(directory).mkdir(exist_ok=True)
    for index, size in enumerate(sizes):
        keys = sum(sizes[:index]) + np.arange(size)
        path = f"{directory}/part-{index:03}.{shard_format}"
        noise = np.random.default_rng(index).normal(size=size).round(3)
        if shard_format == "tar":
            write_tar_shard(path, keys, noise > 0)
        else:
            columns = {"key": keys, "x": noise + 4 * (noise > 0), "y": np.where(noise > 0, "up", "down")}
            write_table_shard(path, pandas.DataFrame(columns))
    if shard_format == "tar":
        options = {"size": 8}
        model = {"type": "cnn", "channels": [4]}
        ops = [{"type": "random_crop", "size": 8, "padding": 1}, "normalize"]
    else:
        options = {"target": "y", "features": ["x"]}
        model = {"type": "mlp", "hidden": [8], "dropout": 0.1}
        ops = []
    source = {"type": "shards", "path": directory, "mix": 3, "keep": ["key"], **options, **source_options}
    write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
        model=model,
        optimizer={"lr": 0.03, "schedule": "cosine"},
        data={"train": source, "val_fraction": 0.2, "batch_size": 16, "ops": ops},
    )


def append_json_row(path, row):
    with Path(path).open("a") as file:
        file.write(json.dumps(row) + "\n")


def list_keys(batches):
    return [int(key) for batch in batches for key in batch["columns"]["key"]]


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(shard_order, "MAX_ROUND_ROWS", 50)


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_epoch_and_validation_partition_samples_into_full_batches(small_rounds, shard_format):
    write_shards(shard_format)
    runner = build_test_runner()
    first_epoch = list(runner.train_dataloader.iterate_batches(0))
    second_epoch = list(runner.train_dataloader.iterate_batches(1))
    validation_keys = list_keys(runner.val_dataloader)
    assert sorted(list_keys(first_epoch) + validation_keys) == list(range(sum(SHARD_SIZES)))
    assert sorted(list_keys(second_epoch) + validation_keys) == list(range(sum(SHARD_SIZES)))
    assert list_keys(first_epoch) != list_keys(second_epoch)
    assert len(validation_keys) == pytest.approx(0.2 * sum(SHARD_SIZES), abs=8)
    assert {len(batch["id"]) for batch in first_epoch[:-1]} == {16}
    assert runner.length.steps_per_epoch == pytest.approx(len(first_epoch), abs=1)


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_shards_resume_exactly_and_evaluate_consistently(cli, small_rounds, shard_format):
    # Each table round has a fixed cost, so tables get only two blocks, of which one has two rounds.
    sizes = SHARD_SIZES if shard_format == "tar" else (40, 3, 0, 70)
    write_shards(shard_format, sizes)
    assert_resumes_exactly(stops=(1, 3, 4, 10, 13) if shard_format == "tar" else (4, 9))
    accuracy = cli("eval", "--save-dir=uninterrupted", "--json").json["accuracy"]
    assert accuracy == read_metrics("uninterrupted", "val")[-1]["accuracy"]
    assert accuracy > 0.8
    assert cli("eval", "--save-dir=uninterrupted", "--input=shards", "--json").json["samples"] == sum(sizes)
    predictions = predict_columns(cli, "shards", "--save-dir=uninterrupted", "--keep=key")
    assert list(map(int, predictions["id"])) == list(range(sum(sizes)))
    assert list(map(int, predictions["key"])) == list(range(sum(sizes)))
    if shard_format == "tar":
        assert Model.load("uninterrupted").predict_raw([Image.new("RGB", (8, 8), (200, 5, 9))]) == [1]
    else:
        assert Model.load("uninterrupted").predict_raw([{"x": 5.0, "key": 0}]) == ["up"]


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_diagnostic_commands_accept_shards(cli, shard_format):
    write_shards(shard_format, (30, 0, 20))
    cli("inspect")
    cli("inspect", "--split=val")
    cli("check")
    cli("train", "--smoke")
    cli("train", "--overfit=1", "--num-passes=2")


def test_order_is_independent_of_batch_size_and_process_count():
    directory_indices = itertools.count()

    @settings(max_examples=6)
    @given(st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(2, 20), st.integers(2, 3))
    def check_order(sizes, batch_size, world_size):
        write_shards("tar", [12, *sizes], directory=f"shards{next(directory_indices)}")
        default_loader = build_test_runner("data.val_fraction=null", "model=mlp").train_dataloader
        loader = replace(default_loader, batch_size=batch_size)
        assert list_keys(loader) == list_keys(default_loader)
        placements = [Placement(rank=rank, world_size=world_size) for rank in range(world_size)]
        batches_by_rank = [list(replace(loader, placement=placement)) for placement in placements]
        for global_batch, *local_batches in zip(loader, *batches_by_rank, strict=True):
            if len(global_batch["id"]) >= world_size:
                assert torch.equal(concatenate_batches(local_batches), global_batch["input"])

    check_order()


def test_order_is_independent_of_worker_count():
    write_shards("tar", (40, 3, 0, 25), size=None)
    expected = concatenate_batches(build_test_runner("data.workers=0").train_dataloader)
    assert torch.equal(concatenate_batches(build_test_runner("data.workers=2").train_dataloader), expected)


def test_two_processes_on_shards_match_single_process():
    write_shards("parquet", (40, 3, 0, 25))
    run_training("model.dropout=0", save_dir="single_process")
    run_cli_forked("train", "--nproc=2", "model.dropout=0")
    torch.testing.assert_close(load_run_weights(), load_run_weights("single_process"), rtol=1e-3, atol=1e-5)


def test_first_round_is_parsed_once_for_the_dry_run_and_all_validations(monkeypatch):
    write_shards("jsonl", (20, 20))
    build_source = Mock(wraps=shards.build_table_source)
    monkeypatch.setattr(shards, "build_table_source", build_source)
    run_training("data.shuffle=false")
    assert build_source.call_count == 3  # The fitting sample, the training round and the validation round.


def test_each_batch_mixes_most_shards(monkeypatch):
    monkeypatch.setattr(shard_order, "MAX_ROUND_ROWS", 400)
    write_shards("parquet", [200] * 8, mix=16)
    for batch in build_test_runner("data.batch_size=64", "data.val_fraction=null").train_dataloader:
        assert len({key // 200 for key in list_keys([batch])}) >= 7


@pytest.mark.slow
def test_resume_downloads_only_unfinished_shards(s3, switch_cache_directory, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE_GB", "0.00001")
    write_shards("tar", [20] * 12)
    s3.files.put("shards", f"{s3.url}/shards", recursive=True)
    overrides = ["data.val_fraction=null", "train.num_passes=1"]
    keys = list_keys(run_training(*overrides, save_dir="local").train_dataloader)
    remote_path = f"data.train.path={s3.url}/shards/part-{{000..011}}.tar"
    run_training(*overrides, remote_path, "train.max_steps=9")
    switch_cache_directory()
    s3.requests.clear()
    run_training(*overrides, remote_path)
    downloaded_shards = {int(path[-7:-4]) for method, path in s3.requests if method == "GET" and path.endswith(".tar")}
    assert downloaded_shards == {key // 20 for key in keys[9 * 16 :]}
    assert len(downloaded_shards) == 6
    torch.testing.assert_close(load_run_weights(), load_run_weights("local"), rtol=0, atol=0)


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_error_names_truncated_shard(cli, shard_format):
    write_shards(shard_format, (20, 61))
    cli("train", "train.max_steps=2")
    path = Path(f"shards/part-001.{shard_format}")
    path.write_bytes(path.read_bytes()[: 2048 if shard_format == "tar" else 700])
    assert f"{path.name}: the contents have changed" in cli("train", code=2).err
    assert str(path) in cli("train", "--save-dir=new", code=2).err


def test_error_names_shard_and_sample_of_corrupt_image(cli):
    write_shards("tar")
    write_tar("shards/part-009.tar", {"bad.jpg": encode_image("red", "JPEG")[:-200], "bad.cls": b"0", "bad.key": b"1"})
    assert "part-009.tar, sample bad" in cli("train", code=2).err


def test_label_outside_fitting_sample_needs_classes_option(cli, monkeypatch):
    monkeypatch.setattr("trainer_cli.data.sources.shards._MAX_FITTING_SHARDS", 4)
    write_shards("jsonl", [5] * 10, mix=5)
    append_json_row("shards/part-001.jsonl", {"key": 1, "x": 0, "y": "level"})
    error = cli("train", code=2).err
    assert "part-001.jsonl" in error
    assert "`classes`" in error
    runner = run_training("data.train.classes=[down, level, up]", "train.num_passes=1", save_dir="all")
    assert runner.task.spec.classes == ["down", "level", "up"]


def test_gzipped_shards_train_identically_to_table_source():
    write_shards("jsonl", [30, 30])
    for path in sorted(Path("shards").iterdir()):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        text = "\r\n\r\n".join(json.dumps(row | {"note": "so " * (row["key"] // 20) + row["y"]}) for row in rows)
        Path(f"{path}.gz").write_bytes(gzip.compress(text.encode()))
        path.unlink()
    options = "path: shards, target: y, columns: {note: {kind: text}, key: ignore}"
    overrides = ["data.val_fraction=null", "data.shuffle=false", "model=tabular"]
    run_training(*overrides, f"data.train={{type: table, {options}}}", save_dir="table")
    run_training(*overrides, "data.train.mix=1", "data.train.features=null", f"data.train={{{options}}}")
    assert_same_run("run", "table")


def test_tar_samples_support_npy_inputs_and_nested_json_targets(cli):
    contents = {}
    for key in range(40):
        buffer = io.BytesIO()
        np.save(buffer, np.array([key / 40, 1.0]))
        contents[f"a.b/{key}.npy"] = buffer.getvalue()
        contents[f"a.b/{key}.json"] = json.dumps({"meta": {"age": key / 10}}).encode()
    write_tar("one.tar", contents)
    source = {"type": "shards", "path": "one.tar", "target": "json.meta.age"}
    write_config(task="regression", data={"train": source, "batch_size": 40, "shuffle": False})
    batch = build_test_runner().train_dataloader.get_first_batch()
    torch.testing.assert_close(batch["target"].flatten(), batch["input"][:, 0] * 4)
    assert "has no key `weight`" in cli("check", "data.train.target=json.weight", code=2).err


@pytest.mark.parametrize("split", ["auto", "{group: customer}"])
def test_group_split_across_shards_has_disjoint_groups(split):
    write_shards("parquet", [200] * 3, features=None, columns={"key": "ignore"}, mix=2)
    for path in Path("shards").iterdir():
        frame = pandas.read_parquet(path)
        customers = frame.key % 150
        labels = np.where(customers % 7 < 3, "a", "b")
        frame.assign(customer=[f"c{customer}" for customer in customers], y=labels).to_parquet(path)
    runner = assert_resumes_exactly(f"data.split={split}", "data.batch_size=64", stops=[3])
    training_keys = list_keys(runner.train_dataloader)
    validation_keys = list_keys(runner.val_dataloader)
    assert sorted(training_keys + validation_keys) == list(range(600))
    assert {key % 150 for key in training_keys}.isdisjoint(key % 150 for key in validation_keys)
    assert runner.task.spec.get_used_columns() == ["x"]


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("data.sampler=balanced", "data.sampler"),
        ("data.split={time: key}", "cannot be split"),
        ("data.train.size=4", "do not support the option `size`"),
    ],
)
def test_unsupported_option_is_rejected(cli, override, expected_message):
    write_shards("parquet", (20, 20))
    assert expected_message in cli("train", override, code=2).err


@pytest.mark.parametrize("shard_format", SHARD_FORMATS)
def test_init_streams_tar_files_and_large_tables(cli, shard_format, monkeypatch):
    write_shards(shard_format, (40, 3, 0, 25))
    monkeypatch.setattr("trainer_cli.recipes.request.MAX_IN_MEMORY_TABLE_BYTES", 0)
    options = ["size=8"] if shard_format == "tar" else ["--target=y", "columns.key=ignore"]
    cli("init", "shards", *options, "--output=new.yaml")
    assert load_test_config(file="new.yaml").data.train.type == "shards"
    cli("train", "--config=new.yaml", "train.max_steps=2")


def test_group_split_over_many_shards_uses_every_row():
    write_shards("jsonl", [8] * 24, mix=24)
    runner = build_test_runner("data.split={group: key}")
    assert sorted(list_keys(runner.train_dataloader) + list_keys(runner.val_dataloader)) == list(range(8 * 24))


@pytest.mark.parametrize(("shard_format", "column"), [("parquet", "y"), ("jsonl", "x"), ("jsonl", "y")])
def test_error_names_shard_with_missing_column(cli, shard_format, column):
    write_shards(shard_format, [20] * 3)
    path = f"shards/part-001.{shard_format}"
    write_table_shard(path, pandas.DataFrame({"key": [1, 2], "x": 0.5, "y": "up"}).rename(columns={column: "other"}))
    assert f"{path} has no column '{column}'" in cli("train", code=2).err


def test_skipped_rows_and_files_are_logged(cli):
    write_shards("jsonl", [20] * 3)
    append_json_row("shards/part-001.jsonl", {"key": 1, "x": 0})
    Path("shards/sizes.json").write_text("{}")
    output = cli("train", "data.val_fraction=null").err
    assert "have no target: 1 of 61" in output
    assert "shards: sizes.json." in output


def test_unsupported_compression_is_rejected(cli):
    write_shards("jsonl", [20])
    Path("shards/part-003.jsonl.zst").write_text("")
    assert "part-003.jsonl.zst" in cli("check", code=2).err


def test_tar_hard_links_are_samples_and_labels_keep_their_text():
    write_shards("tar", [], mix=1, keep=None)
    for shard_index, labels in enumerate([["01", "1", "10", "1_0"], ["01", "A1"]]):
        contents = {f"{index}.cls": label.encode() for index, label in enumerate(labels)}
        write_tar(f"shards/{shard_index}.tar", contents | {"0.png": encode_image("red")})
        with tarfile.open(f"shards/{shard_index}.tar", "a") as archive:
            for index in range(1, len(labels)):
                link = tarfile.TarInfo(f"{index}.png")
                link.type = tarfile.LNKTYPE
                link.linkname = "0.png"
                archive.addfile(link)
    runner = build_test_runner("data.val_fraction=null", "data.shuffle=false")
    class_indices = concatenate_batches(runner.train_dataloader, "target").tolist()
    assert [runner.task.spec.classes[index] for index in class_indices] == ["01", "1", "10", "1_0", "01", "A1"]
