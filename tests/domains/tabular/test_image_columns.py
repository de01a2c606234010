import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_resumes_exactly,
    load_test_config,
    predict_columns,
    run_training,
    write_image_directory,
    write_table,
)
from PIL import Image
from tiny_backbones import write_tiny_image_model

SMALL_CNN = "model.channels=[8]"


def write_image_table(suffix=".png", **extra_columns):
    """Write data/labels.csv, which lists the 36 images in data/pics with `suffix`."""
    write_image_directory("sorted", 12)
    Path("data/pics").mkdir(parents=True)
    files = sorted(Path("sorted").rglob("*.png"))
    for index, file in enumerate(files):
        shutil.copy(file, f"data/pics/im{index}.png")
    names = [f"im{index}{suffix}" for index in range(len(files))]
    write_table("data/labels.csv", file=names, label=[file.parent.name for file in files], **extra_columns)


@pytest.mark.parametrize(("path", "suffix"), [("data", ".png"), ("data/labels.csv", "")])
def test_table_of_image_files_trains_a_cnn_and_tracks_the_files(cli, path, suffix):
    write_image_table(suffix)
    cli("init", path)
    assert load_test_config().model.type == "cnn"
    settings = [SMALL_CNN, "train.num_passes=2", "data.repeat=12"]
    assert run_training(*settings, save_dir="run").metrics["val/accuracy"] == 1
    assert set(predict_columns(cli, "sorted/red", "--init-model-path=run", SMALL_CNN)["prediction"]) == {"red"}
    Image.new("RGB", (20, 16)).save("data/pics/im3.png")
    assert "contents have changed" in cli("train", *settings, "--save-dir=run", code=2).err
    Path("data/pics/im3.png").unlink()
    assert "data row 4" in cli("train", "--save-dir=other", code=2).err


@pytest.mark.parametrize("flags", [pytest.param([], marks=pytest.mark.slow), ["--model=tiny"]])
def test_image_column_beside_a_numeric_column_resumes_and_exports(cli, flags):
    write_image_table(size=np.arange(36) % 5 + 0.5)
    write_tiny_image_model("resnet")
    cli("init", "data/labels.csv", *flags)
    runner = assert_resumes_exactly("train.num_passes=2", "data.repeat=8", stops=(3,))
    assert runner.metrics["val/accuracy"] > 0.7
    assert list(runner.task.spec.inputs) == ["file", "size"]
    cli("inspect", "--output=grid.png")
    cli("export", "--init-model-path=resumed", "--output=model.pt2")


@pytest.mark.parametrize("name_format", ["{}.png", "test/{}.png", "{}"])
def test_test_table_reads_test_directory_if_training_files_have_the_same_names(cli, name_format):
    for split, colors in (("train", ["red", "blue"]), ("test", ["blue", "red"])):
        Path("set", split).mkdir(parents=True)
        for index in range(12):
            Image.new("RGB", (8, 8), colors[index % 2]).save(f"set/{split}/{index}.png")
        names = [(name_format if split == "test" else "{}").format(index) for index in range(12)]
        write_table(f"set/{split}.csv", image=names, label=colors * 6)
    cli("init", "set/train.csv")
    cli("train", "--num-passes=1", "data.repeat=50", "data.batch_size=16", "data.ops=[]", SMALL_CNN)
    assert predict_columns(cli, "set/test.csv", SMALL_CNN)["prediction"] == ["blue", "red"] * 6
