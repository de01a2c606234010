import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_same_run,
    build_test_runner,
    concatenate_batches,
    load_run_weights,
    load_test_config,
    read_directory,
    read_rows,
    run_training,
    write_config,
    write_image_directory,
)
from PIL import Image

from trainer_cli import Model
from trainer_cli.domains.vision.encoders.images import ImageEncoder


@pytest.fixture
def image_config():
    write_image_directory("photos")
    return write_config(
        train={"save_dir": "run", "num_passes": 2},
        model={"type": "cnn", "channels": [4]},
        data={"train": {"type": "image_folder", "path": "photos", "size": 12}, "shuffle": False},
    )


def read_inputs(*overrides):
    return next(iter(build_test_runner(*overrides).train_dataloader))["input"]


def test_system_files_are_skipped_and_upper_case_suffixes_are_read(image_config):
    expected = read_inputs()
    assert expected.shape == (18, 3, 12, 12)
    assert expected.max() <= 1
    for name in (".DS_Store", "red/._a.jpg", "blue/Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/red/a.png"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Path("photos", name).write_text("junk")
    Path("photos/red/1.png").rename("photos/red/1.JPG")
    assert read_inputs().equal(expected)


def test_truncated_image_is_reported_before_the_run_directory_is_created(cli, image_config):
    path = Path("photos/green/4.png")
    path.write_bytes(path.read_bytes()[:300])
    assert "green/4.png" in cli("train", code=2).err
    assert not Path("run").exists()


def test_cached_pixels_equal_decoded_pixels_and_leave_the_source_unchanged(image_config, monkeypatch):
    source_files = read_directory("photos")
    cached_inputs = read_inputs()
    assert read_directory("photos") == source_files
    monkeypatch.setenv("TRAINER_CACHE_GB", "0")
    assert read_inputs().equal(cached_inputs)


def test_cached_images_are_not_decoded_again(image_config, monkeypatch):
    expected = read_inputs()
    decoded_items = set()
    transform = ImageEncoder.transform

    def record_transform(encoder, item):
        decoded_items.add(item)
        return transform(encoder, item)

    monkeypatch.setattr(ImageEncoder, "transform", record_transform)
    assert read_inputs().equal(expected)
    assert len(decoded_items) <= 1


def test_changed_image_invalidates_the_cache(image_config):
    previous_inputs = read_inputs()
    Image.new("RGB", (20, 16), "white").save("photos/blue/0.png")
    inputs = read_inputs()
    assert inputs[0].eq(1).all()
    assert inputs[1:].equal(previous_inputs[1:])


def test_changed_resize_op_invalidates_the_cache(image_config):
    for size in (8, 9):
        assert read_inputs("data.train.size=null", f"data.ops=[{{type: resize, size: {size}}}]").shape[-1] == size


def test_images_of_different_sizes_require_a_size(cli, image_config):
    Image.new("RGB", (9, 30)).save("photos/red/odd.png")
    assert "`size`" in cli("train", "data.train.size=null", code=2).err


def test_per_sample_crops_do_not_depend_on_the_worker_count(image_config):
    Image.new("RGB", (9, 30)).save("photos/red/odd.png")
    settings = ["data.train.size=null", "data.ops=[{type: random_resized_crop, size: 8}, {type: resize, size: 8}]"]
    run_training(*settings)
    run_training(*settings, "data.workers=2", save_dir="workers")
    assert_same_run("run", "workers")


def test_predictions_after_init_reproduce_the_evaluated_accuracy(cli):
    write_image_directory("photos", suffix="jpg")
    cli("init", "photos")
    cli("train", "--num-passes=6")
    cli("predict", "--input", "photos", "--output", "predictions.csv")
    accuracy = np.mean([row["id"].split("/")[0] == row["prediction"] for row in read_rows("predictions.csv")])
    assert accuracy == cli("eval", "--input", "photos", "--json").json["accuracy"]
    assert accuracy > 0.9
    items = ["photos/blue/0.jpg", Image.open("photos/red/1.jpg")]
    assert Model.load("runs/photos").predict_raw(items) == ["blue", "red"]


def test_renamed_class_requires_a_new_head(cli, image_config):
    cli("train")
    shutil.move("photos/red", "photos/crimson")
    command = ["train", "-c", image_config, "--init-model-path=run", "--save-dir=next", "optimizer.lr=0"]
    assert "head.weight: trained for other classes" in cli(*command, code=2).err
    assert "not loaded (zero): head.bias" in cli(*command, "train.missing_parameters=zero").err
    weights = load_run_weights("next")
    assert not weights["head.weight"].any()
    assert weights["backbone.0.0.weight"].equal(load_run_weights()["backbone.0.0.weight"])


def test_inspect_prints_and_draws_the_result_of_each_op(cli, image_config):
    ops = "data.ops=[random_flip, {type: center_crop, size: 8}, mixup]"
    output = cli("inspect", ops, "--samples=3", "--output", "grid.png").out
    assert output.count("float32 (3, 12, 12)") == 6
    assert output.count("float32 (3, 8, 8)") == 6
    assert "# after center_crop" in output
    assert Image.open("grid.png").height > 4 * 128


def test_source_rejects_split_directories_as_classes(cli, image_config):
    for split in ("seg_train", "test"):
        write_image_directory(f"all/{split}", 2)
    assert "If these are splits" in cli("train", "data.train.path=all", code=2).err


@pytest.mark.parametrize(
    "names",
    [
        {"train": "train", "val": "valid", "test": "test1"},
        {"train": "Training", "val": "val"},
        {"train": "seg_train/seg_train", "test": "seg_test/seg_test"},
    ],
)
def test_init_maps_split_directories_to_splits(cli, names):
    for name in names.values():
        write_image_directory(f"pets/archive/{name}", 3)
    assert "3 classes" in cli("init", "pets").out
    sources = load_test_config().data.get_sources()
    paths = {split: Path(source.options["path"]) for split, source in sources.items()}
    assert paths == {split: Path.cwd() / "pets/archive" / name for split, name in names.items()}
    runner = run_training("train.num_passes=1", "data.train.size=24", "optimizer.type=adamw", "model.channels=[4]")
    assert runner.task.spec.classes == ["blue", "green", "red"]
    assert runner.train_dataloader.get_first_batch()["input"].shape[-1] == 24
    assert runner.val_dataloader.get_first_batch()["input"].shape[-1] == 24


def test_init_accepts_a_class_named_train(cli):
    write_image_directory("vehicles", 3)
    Path("vehicles/red").rename("vehicles/train")
    assert "blue, green, train" in cli("init", "vehicles").out


def test_init_rejects_two_training_directories(cli):
    for name in ("train1", "train2", "val"):
        write_image_directory(f"photos/{name}", 2)
    assert "splits are ambiguous" in cli("init", "photos", code=2).err


def test_init_requires_a_task_if_directories_have_the_same_subdirectories(cli):
    for fold in ("fold0", "fold1"):
        write_image_directory(f"photos/{fold}", 2)
    assert "ambiguous which are the classes" in cli("init", "photos", code=2).err
    assert "fold0, fold1" in cli("init", "photos", "--task=classification").out


@pytest.mark.parametrize(
    ("dtype", "min_value", "suffix"), [(np.uint16, 29000, "png"), (np.uint16, 900, "tif"), (np.int32, 70000, "tif")]
)
def test_high_bit_depth_images_keep_every_level(cli, dtype, min_value, suffix):
    generator = np.random.default_rng(0)
    for class_index, name in enumerate(["cold", "warm"]):
        Path("thermal", name).mkdir(parents=True)
        for index in range(10):
            pixels = min_value + 40 * class_index + generator.integers(0, 40, (12, 12))
            Image.fromarray(pixels.astype(dtype)).save(f"thermal/{name}/{index}.{suffix}")
    cli("init", "thermal")
    inputs = concatenate_batches(list(build_test_runner("data.ops=[]").train_dataloader))
    assert inputs.shape[1] == 1
    assert len(inputs.unique()) == 80
    assert inputs.min() == 0
    assert inputs.max() == 1
    runner = run_training("train.num_passes=3", "data.repeat=10", "data.batch_size=16", "model.channels=[8]")
    assert runner.metrics["val/accuracy"] == 1


def test_augmented_duplicates_of_an_image_stay_in_one_split():
    write_image_directory("photos", per_class=12)
    for path in list(Path("photos").glob("*/*.png")):
        path.rename(path.with_name(f"{int(path.stem) // 3:02}_jpg.rf.{int(path.stem):032x}.png"))
    write_config(model="cnn", data={"train": {"type": "image_folder", "path": "photos"}, "val_fraction": 0.25})
    image_names = [path.partition(".rf.")[0] for batch in build_test_runner().val_dataloader for path in batch["id"]]
    _, duplicate_counts = np.unique(image_names, return_counts=True)
    assert set(duplicate_counts) == {3}
