"""Datasets whose attributes change as they are read."""

import os
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, build_test_runner, concatenate_batches, run_training, write_config
from torch.utils.data import DataLoader, Dataset, Subset

from trainer_cli import InputError
from trainer_cli.builders.resume.behavior_changes import list_collation_changes
from trainer_cli.data.dataset_watcher import DatasetWatcher

SAMPLE_COUNT = 24


class BaseDataset(Dataset):
    classes = ["even", "odd"]

    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        return torch.tensor([self.read_value(index), 1.0]), index % 2


class Tokenizer:
    def __init__(self):
        self.vocabulary = {}

    def encode(self, word):
        return self.vocabulary.setdefault(word, len(self.vocabulary))


class GrowingVocabulary(BaseDataset):
    def __init__(self):
        self.tokenizer = Tokenizer()

    def read_value(self, index):
        return self.tokenizer.encode(f"word {index}")


def build_vocabulary_subset():
    return Subset(GrowingVocabulary(), range(20))


class ReadCounter(BaseDataset):
    def __init__(self):
        self.read_count = 0

    def read_value(self, index):
        self.read_count += 1
        return index + 1 / self.read_count


class SavedReadCounter(ReadCounter):
    def state_dict(self):
        return {"read_count": self.read_count}

    def load_state_dict(self, state):
        self.read_count = state["read_count"]


class CachedNoise(BaseDataset):
    def __init__(self):
        self.cache = {}

    def read_value(self, index):
        return self.cache.setdefault(index, index) + torch.rand(()).item()


class HandlePerProcess(BaseDataset):
    def __init__(self):
        self.process_id = None

    def read_value(self, index):
        self.process_id = os.getpid()
        return self.process_id


class ExcludedCounter(HandlePerProcess):
    not_saved = ("read_count",)
    read_count = 0

    def read_value(self, index):
        self.read_count += 1
        return super().read_value(index)


class PythonFloats(BaseDataset):
    def __init__(self, offset: float = 0.1):
        self.offset = offset

    def __getitem__(self, index):
        return {"input": [index + self.offset, 1.0], "time": 2.0**20 + self.offset, "target": index % 2}


def build_float64_model():
    return torch.nn.Linear(2, 2).double()


@pytest.fixture(autouse=True)
def dataset_config():
    write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
        model={"type": "torch.nn.Linear", "in_features": 2, "out_features": 2},
        data={"batch_size": 4, "val_fraction": None, "shuffle": False},
    )


def select_dataset(name):
    return f"data.train={__name__}.{name}"


@pytest.mark.parametrize(
    ("name", "attribute_name"),
    [
        ("GrowingVocabulary", "Tokenizer.vocabulary"),
        ("build_vocabulary_subset", "Tokenizer.vocabulary"),
        ("ReadCounter", "ReadCounter.read_count"),
    ],
)
def test_samples_that_depend_on_the_read_order_are_rejected_until_allowed(cli, name, attribute_name):
    with pytest.raises(InputError, match=f"Reading a sample changes {attribute_name}, and the samples depend"):
        build_test_runner(select_dataset(name))
    assert attribute_name in cli("check", select_dataset(name), code=2).err
    assert run_training(select_dataset(name), "train.allow=[unsaved_data_state]").status == "finished"


@pytest.mark.parametrize("name", ["CachedNoise", "SavedReadCounter"])
def test_cache_and_saved_state_resume_exactly_with_workers(name):
    assert_resumes_exactly(select_dataset(name), "data.workers=2", stops=(3,))


def test_validation_at_a_stop_does_not_advance_the_saved_state():
    assert_resumes_exactly(select_dataset("SavedReadCounter"), "data={val_fraction: 0.25, split: random}", stops=(3,))


def test_example_batch_does_not_advance_the_saved_state():
    loader = build_test_runner(select_dataset("SavedReadCounter")).train_dataloader
    state = loader.source_dataset.state_dict()
    loader.get_first_batch()
    assert loader.source_dataset.state_dict() == state


@pytest.mark.parametrize("dataset_class", [GrowingVocabulary, ReadCounter])
def test_workers_yield_the_batches_of_a_single_process_data_loader(dataset_class):
    settings = [select_dataset(dataset_class.__name__), "data.workers=2", "train.allow=[unsaved_data_state]"]
    loader = build_test_runner(*settings).train_dataloader
    vars(loader.source_dataset).update(vars(dataset_class()))
    expected = torch.cat([inputs for inputs, _ in DataLoader(dataset_class(), 4)])
    assert concatenate_batches(loader).equal(expected)


@pytest.mark.parametrize("name", ["HandlePerProcess", "ExcludedCounter"])
def test_workers_continue_if_a_change_is_specific_to_them_or_excluded(name):
    loader = build_test_runner(select_dataset(name), "data.workers=2").train_dataloader
    *_, last_batch = loader
    assert last_batch["input"][0, 0] != os.getpid()


@pytest.mark.parametrize(
    ("value", "modify_value"),
    [
        (Counter(rare=1), lambda counter: counter.update(["rare"])),
        ([*range(100)], lambda values: values.append(0)),
        (np.zeros(3), lambda array: array.fill(1)),
        (torch.zeros(3), lambda tensor: tensor.add_(1)),
    ],
)
def test_watcher_finds_a_modification_in_place(value, modify_value):
    dataset = BaseDataset()
    dataset.statistics = value
    dataset.threshold = float("nan")
    watcher = DatasetWatcher(dataset)
    assert watcher.find_change() is None
    modify_value(value)
    assert watcher.find_change() == "BaseDataset.statistics"


def test_python_floats_keep_their_precision_for_a_float64_model():
    model_setting = f"model={__name__}.build_float64_model"
    batch = next(iter(build_test_runner(select_dataset("PythonFloats"), model_setting).train_dataloader))
    assert batch["input"][:, 0].tolist() == [0.1, 1.1, 2.1, 3.1]
    assert batch["time"].tolist() == [2.0**20 + 0.1] * 4


@pytest.mark.parametrize(("format_version", "offset", "change_count"), [(2, 0.1, 1), (2, 0.5, 0), (3, 0.1, 0)])
def test_resume_of_earlier_format_reports_python_floats_that_it_rounded(format_version, offset, change_count):
    data_setting = f"data.train={{type: {__name__}.PythonFloats, offset: {offset}}}"
    loader = build_test_runner(data_setting, f"model={__name__}.build_float64_model").train_dataloader
    checkpoint = SimpleNamespace(manifest=SimpleNamespace(format_version=format_version))
    assert len(list_collation_changes(checkpoint, loader)) == change_count
