"""The on-disk cache."""

from pathlib import Path

import pytest
from helpers import build_test_runner, concatenate_batches, write_image_directory

from trainer_cli.utils import cache


def write_zeros(file):
    file.write(bytes(100))


def fail_while_writing(file):
    file.write(b"partial")
    raise OSError("The disk is full.")


def list_entry_keys():
    paths = cache.get_cache_directory().rglob("*.*")
    return sorted(path.name.partition(".")[0] for path in paths if path.suffix != ".lock")


def truncate_only_entry():
    (entry,) = cache.get_cache_directory().glob("data/*.bin")
    entry.write_bytes(entry.read_bytes()[:100])


def test_cache_evicts_entries_beyond_size_limit(monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE_GB", str(250 / 2**30))
    for key in "abc":
        assert cache.load_or_create_entry(key, write_zeros, Path.read_bytes) == bytes(100)
    assert len(list_entry_keys()) == 2
    assert cache.load_or_create_entry("c", fail_while_writing, Path.read_bytes) == bytes(100)


def test_failed_write_leaves_no_entry():
    cache.load_or_create_entry("a", write_zeros, Path.read_bytes)
    with pytest.raises(OSError, match="disk is full"):
        cache.load_or_create_entry("b", fail_while_writing, Path.read_bytes)
    assert list_entry_keys() == ["a"]


def test_truncated_token_cache_is_rebuilt(gpt_config):
    expected_count = build_test_runner().train_dataloader.sample_count
    truncate_only_entry()
    assert build_test_runner().train_dataloader.sample_count == expected_count


def test_truncated_image_cache_is_rebuilt(mlp_config):
    write_image_directory("photos")
    data_setting = "data={train: {type: image_folder, path: photos, size: 8}, test: null}"
    expected_pixels = concatenate_batches(build_test_runner(data_setting).train_dataloader)
    truncate_only_entry()
    assert concatenate_batches(build_test_runner(data_setting).train_dataloader).equal(expected_pixels)
