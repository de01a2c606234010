"""`trainer init` writes no recipe for unsupported data, and its error names the detected format."""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from helpers import write_image_directory
from hypothesis import given, strategies
from image_data import encode_jpeg, write_segmentation_directory

from trainer_cli.commands.init import write_config
from trainer_cli.errors import InputError

YOLO_LABEL = b"0 0.5 0.25 0.1 0.2\n1 0.4 0.4 0.3 0.3\n"
VOC_LABEL = b"<annotation><object><name>cat</name><bndbox><xmin>1</xmin></bndbox></object></annotation>"
COCO_LABELS = json.dumps({"images": [{"id": 0}], "annotations": [{"category_id": 1, "bbox": [0, 0, 2, 2]}]}).encode()
IMAGE = encode_jpeg(0)
# Each layout maps a path to its content. `{}` stands for the index of a sample.
LAYOUTS = [
    ("audio", {"yes/{}.wav": b"RIFF" + b"~" * 99, "no/{}.WAV": b"RIFF" + b"~" * 99}),
    ("audio", {"{}.flac": b"fLaC", "{}.txt": b"a transcript"}),
    ("audio", {"clips/{}.mp3": b"ID3", "a_labels.csv": b"file,label\n0.mp3,a\n"}),
    ("video", {"run/{}.mp4": b"\0ftyp"}),
    ("document format", {"{}.pdf": b"%PDF-1.4"}),
    ("YOLO", {"images/train/{}.jpg": IMAGE, "images/val/{}.jpg": IMAGE, "labels/train/{}.txt": YOLO_LABEL}),
    ("YOLO", {"train/images/{}.jpg": IMAGE, "train/labels/{}.txt": YOLO_LABEL, "valid/images/{}.jpg": IMAGE}),
    ("YOLO", {"day/{}.jpg": IMAGE, "day/{}.txt": YOLO_LABEL, "night/{}.jpg": IMAGE}),
    ("COCO", {"train2017/{}.jpg": IMAGE, "val2017/{}.jpg": IMAGE, "annotations/instances.json": COCO_LABELS}),
    ("COCO", {"instances.json": COCO_LABELS}),
    ("Pascal VOC", {"JPEGImages/{}.jpg": IMAGE, "Annotations/{}.xml": VOC_LABEL, "ImageSets/train.txt": b"0\n"}),
]


def write_layout(directory, layout, sample_count):
    for pattern, content in layout.items():
        for index in range(sample_count):
            path = Path(directory, pattern.format(index))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


@pytest.mark.parametrize(("expected_name", "layout"), LAYOUTS)
def test_unsupported_layout_error_names_the_format(cli, expected_name, layout):
    write_layout("data", layout, 4)
    error = cli("init", "data", code=2).err
    assert expected_name in error
    assert "not supported" in error


@given(
    named_layout=strategies.sampled_from(LAYOUTS),
    sample_count=strategies.integers(3, 9),
    subdirectory=strategies.sampled_from(["", "archive/v1"]),
    readme_name=strategies.sampled_from(["LICENSE", "A_README.txt", "notes.md"]),
)
def test_no_config_is_written_for_unsupported_layout(named_layout, sample_count, subdirectory, readme_name):
    expected_name, layout = named_layout
    root = Path(tempfile.mkdtemp(dir="."))
    write_layout(root / subdirectory, layout | {readme_name: b"Some words about this data.\n"}, sample_count)
    with pytest.raises(InputError, match=expected_name):
        write_config(root, Path("trainer.yaml"), [], None, False, None, [])
    assert not Path("trainer.yaml").exists()


@pytest.mark.parametrize("arguments", [["shop.db"], ["shop.sqlite", "--target=price"]])
def test_sqlite_database_error_names_the_format(cli, arguments):
    with closing(sqlite3.connect(arguments[0])) as connection:
        connection.execute("CREATE TABLE items (price)")
    assert "is a SQLite database" in cli("init", *arguments, code=2).err


def test_task_flag_selects_class_directories_despite_box_annotations(cli):
    write_image_directory("data")
    write_layout("data", {"boxes/{}.xml": VOC_LABEL}, 3)
    cli("init", "data", code=2)
    assert "3 classes" in cli("init", "data", "--task=classification").out


def test_masks_are_used_despite_box_annotations(cli):
    write_segmentation_directory("data", 5)
    write_layout("data", {"boxes/{}.xml": VOC_LABEL}, 5)
    assert "with masks" in cli("init", "data").out
    assert "# Not used: 5 files in data/boxes." in Path("trainer.yaml").read_text()
