import torch
from torch.utils.data import IterableDataset


def create_sample(index):
    return torch.randn(5, generator=torch.Generator().manual_seed(index)) + index % 3, index % 3


class Stateless(IterableDataset):
    def __iter__(self):
        return map(create_sample, range(24))


class Stateful(IterableDataset):
    def __init__(self):
        self.position = 0
        self.epoch = 0

    def __iter__(self):
        while self.position < 24:
            self.position += 1
            yield create_sample(self.position + self.epoch)
        self.position = 0
        self.epoch += 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)
