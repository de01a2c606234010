"""Iterable datasets in the styles that users write."""

import itertools
import os
import random

import torch
from torch.utils.data import IterableDataset

GENERATED_INDICES = []  # The indices of all samples that have been generated.


def generate_sample(index):
    GENERATED_INDICES.append(index)
    return torch.randn(5, generator=torch.Generator().manual_seed(index)) + index % 3, index % 3


class StatelessDataset(IterableDataset):
    def __iter__(self):
        return map(generate_sample, range(40))


class SizedDataset(StatelessDataset):
    def __len__(self):
        return 40


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        for index in itertools.count():
            yield torch.randn(5) + index % 3, index % 3


class GlobalRngDataset(IterableDataset):
    def __iter__(self):
        return map(generate_sample, random.sample(range(40), 40))


class PrivateGenerator(IterableDataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __iter__(self):
        return map(generate_sample, self.generator.sample(range(40), 40))


class PersistentIterator(IterableDataset):
    def __init__(self):
        self.indices = itertools.cycle(range(97))

    def __iter__(self):
        return map(generate_sample, itertools.islice(self.indices, 40))


class EpochCounter(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return map(generate_sample, range(self.epoch, 40))


class StatefulDataset(IterableDataset):
    def __init__(self):
        self.position = 0
        self.epoch = 0

    def __iter__(self):
        while self.position < 40:
            self.position += 1
            yield generate_sample((self.position + self.epoch) % 40)
        self.position = 0
        self.epoch += 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class LaggingStateDataset(StatefulDataset):
    """Its `state_dict` is one sample behind, and it does not restart after an epoch."""

    def __iter__(self):
        while self.position < 40:
            yield generate_sample(self.position)
            self.position += 1


class UnseededDataset(IterableDataset):
    def __iter__(self):
        return (generate_sample(int.from_bytes(os.urandom(2))) for _ in range(40))


class ShardedByRank(IterableDataset):
    def __iter__(self):
        return map(generate_sample, range(torch.distributed.get_rank(), 40, 2))


def generate_samples():
    yield from map(generate_sample, range(40))


def _generate_rows():
    for index in range(40):
        values, label = generate_sample(index)
        yield {"input": values.tolist(), "label": label}


def build_hugging_face_stream(shuffle: bool = False):
    import datasets

    stream = datasets.Dataset.from_list(list(_generate_rows())).to_iterable_dataset(4)
    return stream.shuffle(seed=0, buffer_size=10) if shuffle else stream
