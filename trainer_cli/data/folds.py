"""Cross-validation data. A batch contains separate rows for each ensemble member, labelled by `MEMBER_KEY`."""

from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import MEMBER_KEY, Batch, Sample
from trainer_cli.data.rows import Rows
from trainer_cli.data.samplers import EpochOrder, Sampler
from trainer_cli.data.splits import NO_FOLD, Folds
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import derive_seed


class MemberRows(Rows):
    """`source` repeated for each fold model: index `fold * len(source) + i` is row i of `source`, for that model."""

    def __init__(self, source: Rows, folds: Folds) -> None:
        self.source = source
        self.folds = folds
        self._source_size = len(source)
        self.reads_per_sample = source.reads_per_sample
        self.row_bytes = source.row_bytes
        self.is_deterministic = source.is_deterministic
        self.generators = source.generators
        self.float_dtype = source.float_dtype
        self.edits = source.edits

    @property
    def dataset(self) -> Any:
        return self.source.dataset

    def __len__(self) -> int:
        return self._source_size * len(self.folds.training_indices)

    def read_batch(self, indices: Tensor) -> Batch:
        return self.source.read_batch(indices % self._source_size) | {MEMBER_KEY: indices // self._source_size}

    def read_sample(self, index: int) -> Sample:
        return self.source.read_sample(index % self._source_size) | {MEMBER_KEY: index // self._source_size}

    def get_held_out_indices(self) -> Tensor:
        """Return, for each source row that has a fold, its index for the fold model that does not train on it."""
        row_folds = torch.from_numpy(self.folds.row_folds)
        return (row_folds * self._source_size + torch.arange(self._source_size))[row_folds != NO_FOLD]

    def interleave_indices(self, indices_by_member: list[Tensor]) -> Tensor:
        """Merge the fold models' source indices round-robin, cycling through the shorter sequences."""
        positions = torch.arange(max(map(len, indices_by_member)))
        columns = [
            indices[positions % len(indices)] + member_index * self._source_size
            for member_index, indices in enumerate(indices_by_member)
        ]
        return torch.stack(columns, 1).flatten()


@declare_capabilities(Capability.BUILT_IN)
class MemberSampler(Sampler):
    """Orders each fold model's training rows with that model's sampler and seed, and interleaves the results."""

    may_repeat = True

    def __init__(self, source: MemberRows, samplers: list[Sampler], batch_size: int, repeat_count: int) -> None:
        self.source = source
        self.samplers = samplers
        self.rows = [torch.from_numpy(indices).repeat(repeat_count) for indices in source.folds.training_indices]
        for sampler, indices in zip(samplers, self.rows, strict=True):
            sampler.bind_source(source.source, indices, batch_size)

    def get_epoch_length(self, row_count: int) -> int:
        lengths = [sampler.get_epoch_length(len(rows)) for sampler, rows in zip(self.samplers, self.rows, strict=True)]
        return max(lengths) * len(lengths)

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        indices_by_member = [
            sampler.get_epoch_order(self.rows[member_index], derive_seed(seed, "member", member_index), epoch).indices
            for member_index, sampler in enumerate(self.samplers)
        ]
        return EpochOrder(self.source.interleave_indices(indices_by_member))
