"""Which recipe `trainer init` selects, and the execution settings that it writes."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiny_language
import yaml
from helpers import generate_customer_rows, load_test_config, write_blobs, write_image_directory, write_rows
from hypothesis import given, settings, strategies
from PIL import Image


def write_segmentation_directory():
    generator = np.random.default_rng(0)
    for name in ("images", "masks"):
        Path("data", name).mkdir(parents=True)
    for index in range(4):
        Image.fromarray(generator.integers(0, 255, (8, 8, 3), dtype=np.uint8)).save(f"data/images/{index}.png")
        Image.fromarray(np.tri(8, dtype=np.uint8) * 255).save(f"data/masks/{index}.png")
    return ["data"]


def write_class_directories():
    write_image_directory("data")
    return ["data"]


def write_images_with_label_table():
    write_image_directory("data")
    paths = sorted(Path("data").glob("*/*.png"))
    write_rows("data/labels.csv", [["image", "y"], *([path.relative_to("data"), path.parent.name] for path in paths)])
    return ["data", "--target=y"]


def write_conversations():
    tiny_language.write_model()
    rows = [["prompt", "completion"], *([f"question {index}", f"answer {index}"] for index in range(12))]
    return [write_rows("data.csv", rows), "--model=tiny"]


def write_plain_text():
    Path("data.txt").write_text("some words\n" * 50)
    return ["data.txt"]


def write_vector_arrays():
    write_blobs("data.npz", 20)
    return ["data.npz"]


def write_image_arrays():
    write_blobs("data.npz", 20, shape=(1, 6, 6))
    return ["data.npz"]


def write_customer_table():
    return [write_rows("data.csv", generate_customer_rows())]


@pytest.mark.parametrize(
    ("write_data", "source_type", "model_type", "precision"),
    [
        (write_vector_arrays, "arrays", "mlp", "fp32"),
        (write_image_arrays, "arrays", "cnn", "auto"),
        (write_customer_table, "table", "tabular", "fp32"),
        (write_class_directories, "image_folder", "cnn", "auto"),
        (write_images_with_label_table, "table", "cnn", "auto"),
        (write_segmentation_directory, "masks", "unet", "auto"),
        (write_plain_text, "text", "gpt", "auto"),
        (write_conversations, "chat", "huggingface", "auto"),
    ],
)
def test_layout_selects_source_model_and_precision(cli, write_data, source_type, model_type, precision):
    cli("init", *write_data())
    config = load_test_config()
    assert config.data.train.type == source_type
    assert config.model.type == model_type
    assert config.train.precision == precision
    assert config.hooks["checkpoint"].keep_last in (1, 2)


def test_chat_recipe_selects_dtype_and_activation_checkpointing_automatically(cli):
    cli("init", *write_conversations())
    config = yaml.safe_load(Path("trainer.yaml").read_text())
    assert config["model"]["dtype"] == "auto"
    assert config["train"]["activation_checkpointing"] == "auto"


@pytest.mark.parametrize("content", [b"", b"\x00\xff" * 9])
def test_unrecognized_data_lists_all_layouts(cli, content):
    Path("data.bin").write_bytes(content)
    error = cli("init", "data.bin", code=2).err
    for description in ("an .npz file", "a table", "images with masks", "plain text"):
        assert description in error
    assert not Path("trainer.yaml").exists()


@settings(max_examples=12)
@given(
    suffixes=strategies.lists(strategies.sampled_from(["", ".bin", ".dat", ".xyz", ".raw"]), min_size=1, max_size=4),
    content=strategies.binary(max_size=40),
    is_directory=strategies.booleans(),
)
def test_no_config_is_written_for_unrecognized_data(cli, suffixes, content, is_directory):
    root = Path(tempfile.mkdtemp(dir="."))
    paths = [root / f"class{index % 2}" / f"{index}{suffix}" for index, suffix in enumerate(suffixes)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"\x01\0" + content)
    assert "no layout that `init` recognizes" in cli("init", root if is_directory else paths[0], code=2).err
    assert not Path("trainer.yaml").exists()


@pytest.mark.parametrize(("argument", "expected"), [("--pretrained", "plain text"), ("size=3", "size=")])
def test_argument_that_recipe_cannot_use_is_rejected(cli, argument, expected):
    assert expected in cli("init", *write_vector_arrays(), argument, code=2).err


def test_unused_target_gets_warning(cli):
    assert "--target has no effect" in cli("init", *write_vector_arrays(), "--target=y").err
