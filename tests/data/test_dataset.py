"""Map-style datasets as sources."""

import torch
import user_code
from helpers import build_test_runner, concatenate_batches

NAMED_CLASSES = f"{__name__}.NamedClassDataset"
TRAINING_DATA = f"data={{train: {{type: {NAMED_CLASSES}, classes: [a, b, c]}}, val_fraction: null}}"


class NamedClassDataset(user_code.RandomData):
    def __init__(self, classes: list[str]):
        super().__init__(count=len(classes))
        self.classes = classes


def read_random_values(epoch, *overrides):
    runner = build_test_runner("data={train: user_code.RandomData, test: null, shuffle: false}", *overrides)
    return concatenate_batches(runner.train_dataloader.iterate_batches(epoch))[:, :3]


def test_random_values_differ_by_sample_and_epoch(mlp_config):
    assert len(torch.cat([read_random_values(0), read_random_values(1)]).unique()) == 2 * 24 * 3


def test_random_values_depend_on_seed_but_not_on_workers_or_batch_size(mlp_config):
    expected = read_random_values(1)
    assert read_random_values(1, "data.workers=2", "data.batch_size=5").equal(expected)
    assert not read_random_values(1, "train.seed=1").equal(expected)


def test_dataset_with_fewer_classes_uses_training_class_indices(mlp_config):
    runner = build_test_runner(TRAINING_DATA, f"data.test={{type: {NAMED_CLASSES}, classes: [b, c]}}")
    assert concatenate_batches(runner.test_dataloader, "target").tolist() == [1, 2]


def test_dataset_with_unknown_class_is_rejected(cli, mlp_config):
    assert (
        "missing from the training split: 'z'"
        in cli("train", TRAINING_DATA, f"data.test={{type: {NAMED_CLASSES}, classes: [z]}}", code=2).err
    )
