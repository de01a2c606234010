"""Hooks that change the user's dataset through `runner.train_dataloader.dataset`."""

import pytest
import torch
from helpers import assert_resumes_exactly, build_test_runner, run_training, write_config

from trainer_cli import Hook, InputError


class Scale:
    def __init__(self, factor):
        self.factor = factor


class ScaledOnes(torch.utils.data.Dataset):
    def __init__(self):
        self.size = 12
        self.level = 1
        self.values = torch.ones(12, 2)
        self.transform = Scale(1)
        self.cache = {}

    def set_level(self, level):
        self.level = level

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        offset = self.cache.setdefault(index, torch.tensor([0, index]))
        return self.values[index] * self.level * self.transform.factor + offset, index % 2


EDITS = {
    "assignment": lambda dataset: setattr(dataset, "level", 2),
    "method": lambda dataset: dataset.set_level(2),
    "in_place": lambda dataset: dataset.values.mul_(2),
    "new_object": lambda dataset: setattr(dataset, "transform", Scale(2)),
    "nested": lambda dataset: setattr(dataset.transform, "factor", 2),
    "subset_idiom": lambda dataset: setattr(dataset.dataset, "level", 2),
    "length": lambda dataset: setattr(dataset, "size", 8),
}


class EditAfterFirstStep(Hook):
    def __init__(self, edit: str):
        self.edit = edit
        self.first_inputs = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.first_inputs.append(data_batch["input"][0, 0].item())
        if runner.iter == 0:
            EDITS[self.edit](runner.train_dataloader.dataset)


@pytest.fixture(autouse=True)
def dataset_config():
    write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
        model={"type": "mlp", "hidden": [4]},
        data={"train": f"{__name__}.ScaledOnes", "batch_size": 4, "val_fraction": None},
        hooks={"edit": {"type": f"{__name__}.EditAfterFirstStep", "edit": "assignment"}},
    )


@pytest.mark.parametrize("edit", ["assignment", "method", "in_place", "new_object", "nested", "subset_idiom"])
def test_edit_applies_to_next_batch_and_is_saved(edit):
    runner = assert_resumes_exactly(f"hooks.edit.edit={edit}", stops=(2,))
    assert runner.hooks.by_name["edit"].first_inputs == [1, 2, 2, 2, 2, 2]


def test_edit_is_saved_with_validation_split_and_cache_is_not():
    loader = assert_resumes_exactly("data={val_fraction: 0.25, split: random}", stops=(2,)).train_dataloader
    assert len(loader.dataset) == 9
    assert loader.source.edits.changed_attributes == {"level": 2}


@pytest.mark.slow
def test_edit_discards_batches_that_workers_have_prefetched():
    assert run_training("data.workers=1").hooks.by_name["edit"].first_inputs == [1, 2, 2, 2, 2, 2]


def test_changed_length_is_rejected():
    with pytest.raises(InputError, match="length of ScaledOnes changed from 12 to 8"):
        run_training("hooks.edit.edit=length")


def build_subset():
    return torch.utils.data.Subset(ScaledOnes(), range(12))


def test_edit_of_dataset_inside_users_subset_is_applied_and_saved():
    runner = assert_resumes_exactly(f"data.train={__name__}.build_subset", "hooks.edit.edit=subset_idiom", stops=(2,))
    assert runner.hooks.by_name["edit"].first_inputs == [1, 2, 2, 2, 2, 2]


class PrefixSampler:
    def __init__(self):
        self.row_count = 4

    def __iter__(self):
        return iter(range(self.row_count))


class GrowSampler(Hook):
    def after_train_epoch(self, runner):
        runner.train_dataloader.sampler.row_count += 8


def test_edit_of_sampler_is_applied_and_saved():
    settings = [f"data.sampler={__name__}.PrefixSampler", f"hooks.edit={__name__}.GrowSampler"]
    assert assert_resumes_exactly(*settings, stops=(2,)).iter == 1 + 3


class OnesStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([ScaledOnes()[0]] * 4)


def test_dataset_of_stream_is_rejected():
    loader = build_test_runner(f"data.train={__name__}.OnesStream").train_dataloader
    assert not hasattr(loader, "dataset")
    with pytest.raises(InputError, match="Define `set_epoch`"):
        len(loader.dataset)


def test_assignment_of_optimizer_is_rejected():
    runner = build_test_runner()
    with pytest.raises(InputError, match="Modify it in place"):
        runner.optimizer = torch.optim.SGD(runner.model.parameters())


@pytest.mark.parametrize("name", ["batch_size", "sampler", "collate_fn"])
def test_assignment_to_loader_is_rejected(name):
    with pytest.raises(InputError, match=f"loader's {name} cannot be assigned"):
        setattr(build_test_runner().train_dataloader, name, None)
