"""Every file of an image directory or a tar shard is used, listed as unused, or an error."""

import io
import logging
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from expanding_files import write_tar
from hypothesis import given, strategies
from image_data import encode_jpeg, write_jpeg_directory, write_segmentation_directory

from trainer_cli.errors import InputError
from trainer_cli.recipes.sources import build_source
from trainer_cli.utils.log import log

SUFFIXES = strategies.sampled_from([".jpg", ".PNG", ".heic", ".txt", ".seg.txt", ".json", ""])


@contextmanager
def capture_log():
    stream = io.StringIO()
    handler = logging.StreamHandler(stream)
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield stream
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


def read_source(source_type, path):
    """Return the sample count, or None after an `InputError`, and the log."""
    with capture_log() as stream:
        try:
            source, _ = build_source(source_type, {"path": str(path), "size": 8}, {})
            sample_count = source.population("classes").count
            source.fit(np.arange(sample_count), "classes")
        except InputError:
            sample_count = None
    return sample_count, stream.getvalue()


@pytest.mark.parametrize(
    ("source_type", "write_directory", "subdirectories"),
    [
        ("image_folder", write_jpeg_directory, ["", "class0", "class1/nested", "other"]),
        ("masks", write_segmentation_directory, ["", "images", "masks", "masks/nested", "other"]),
    ],
)
@given(data=strategies.data(), suffix=SUFFIXES)
def test_extra_file_in_directory_is_accounted_for(source_type, write_directory, subdirectories, data, suffix):
    root = Path(tempfile.mkdtemp(dir="."))
    write_directory(root, 3)
    path = root / data.draw(strategies.sampled_from(subdirectories)) / f"extra{suffix}"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encode_jpeg(7))
    sample_count, logged_text = read_source(source_type, root)
    assert sample_count in (None, 4) or path.name in logged_text


def create_tar_members(key_format="{}"):
    members = {f"{key_format.format(index)}.jpg": encode_jpeg(index) for index in range(6)}
    return members | {f"{key_format.format(index)}.cls": b"%d" % (index % 2) for index in range(6)}


@given(key=strategies.sampled_from(["0", "5", "extra"]), suffix=SUFFIXES.filter(".jpg".__ne__))
def test_extra_member_of_shard_is_accounted_for(key, suffix):
    path = Path(tempfile.mkdtemp(dir="."), "data.tar")
    write_tar(create_tar_members() | {key + suffix: encode_jpeg(7)}, path)
    sample_count, logged_text = read_source("shards", path)
    assert sample_count is None or (f": *{suffix}." if suffix else f": {key}.") in logged_text


def test_shard_without_extra_members_lists_nothing():
    assert read_source("shards", write_tar(create_tar_members())) == (6, "")


@pytest.mark.parametrize("key_format", ["cat.{}", "photo{}_jpg.rf.3fa9"])
def test_error_for_dotted_names_explains_the_key(cli, key_format):
    path = write_tar(create_tar_members(key_format))
    assert "key ends at the first dot" in cli("init", path, code=2).err
