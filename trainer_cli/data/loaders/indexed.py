"""The loader for samples with random access. A batch is determined by the seed, the epoch and its index."""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor
from torch.utils.data import Subset

from trainer_cli.data.batch import Batch, select_rows
from trainer_cli.data.collate import Collator, FunctionCollator, stack_samples
from trainer_cli.data.dataset_edits import DatasetView
from trainer_cli.data.decoded_rows import DecodedRows
from trainer_cli.data.loaders.base import LoadedBatch, Loader
from trainer_cli.data.loaders.device_feeder import DeviceFeeder, can_prefetch
from trainer_cli.data.loaders.sample_reader import SampleReader
from trainer_cli.data.pipeline import REPEAT_OFFSET, Pipeline
from trainer_cli.data.rows import Rows
from trainer_cli.data.samplers import EpochOrder, Sampler, TorchSampler
from trainer_cli.data.time_split_summary import TimeSplitSummary
from trainer_cli.errors import InputError
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.state.state_methods import find_state_methods, preserve_explicit_state
from trainer_cli.utils.arrays import count_previous_occurrences
from trainer_cli.utils.randomness import derive_seed
from trainer_cli.utils.tensors import get_partition_slice

# Small batches are gathered in blocks of up to this size. On a CPU, a block fits in the processor's cache.
_GATHER_BLOCK_BYTES = {"cpu": 2**18, "cuda": 2**24}
_DUMMY_BATCH_SIZE = 2  # Batch norm needs two samples.

# Indexed and stream loaders accept each other's state keys, since the source type may change on a resume.
LOADER_STATE_KEYS = ("samples", "order", "batches", "cursor", "offset")


@dataclass(frozen=True)
class Placement:
    """The rank that receives the batches, and its device."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    world_size: int = 1

    @cached_property
    def feeder(self) -> DeviceFeeder | None:
        """The object that copies batches to `device`, or None for a CPU."""
        return None if self.device.type == "cpu" else DeviceFeeder(self.device)

    def get_local_slice(self, global_size: int) -> slice:
        """Return this rank's rows of a global batch. A rank with none gets the first rows, as a dummy batch."""
        local_slice = get_partition_slice(global_size, self.rank, self.world_size)
        return local_slice if local_slice.stop > local_slice.start else slice(0, _DUMMY_BATCH_SIZE)


@dataclass(eq=False)
class IndexedLoader(Loader):
    """Reads batches from `source` in the order of `sampler`, and applies `pipeline` to them."""

    state_keys = LOADER_STATE_KEYS

    source: Rows
    pipeline: Pipeline
    batch_size: int
    rows: Tensor | None = None  # The rows of `source` in this split. None means all.
    sampler: Sampler = field(default_factory=Sampler)
    collator: Collator = stack_samples
    placement: Placement = field(default_factory=Placement)
    seed: int = 0
    training: bool = False
    min_batch_size: int = 1  # A last batch below this size is dropped.
    workers: int | Literal["auto"] = 0
    time_split: TimeSplitSummary | None = None  # Set for the validation rows of a split by time.

    def __post_init__(self) -> None:
        self._active_order: tuple[int, EpochOrder] | None = None  # For a stateful sampler: the epoch and its order.
        self._source_length = len(self.source)

    @property
    def sample_count(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    @property
    def samples_per_epoch(self) -> int:
        return self.sampler.get_epoch_length(self.sample_count)

    @property
    def dataset(self) -> Any:
        """The samples of this split before the ops, as a map-style dataset with the attributes of the user's."""
        if self.source.edits:
            indices: Any = range(len(self.source)) if self.rows is None else self.rows.numpy()
            return DatasetView(self.source, indices, self.source.edits)
        return self.source if self.rows is None else Subset(self.source, self.rows.numpy())  # type: ignore[arg-type]

    @cached_property
    def steps_per_epoch(self) -> int:
        if self.sampler.has_state:
            return len(self._compute_batch_bounds(self._get_order(0))) - 1
        full_batch_count, remainder = divmod(self.samples_per_epoch, self.batch_size)
        return full_batch_count + (remainder >= self.min_batch_size)

    @property
    def has_fixed_epoch_length(self) -> bool:
        return not self.sampler.has_state

    @property
    def is_repeatable(self) -> bool:
        return self.source.is_deterministic and not (self.collator.needs_raw_items or self.sampler.has_state)

    @property
    def source_dataset(self) -> Any:
        return self.source.dataset

    def get_user_components(self) -> dict[str, Any]:
        components = super().get_user_components()
        if isinstance(self.sampler, TorchSampler):
            components["sampler"] = self.sampler.sampler
        if isinstance(self.collator, FunctionCollator):
            components["collate"] = self.collator.function
        return components

    def get_row_indices(self) -> Tensor:
        """Return the rows of `source` that belong to this split."""
        return torch.arange(self.sample_count) if self.rows is None else self.rows

    def create_sequential_loader(self, batch_size: int | None = None) -> Self:
        """Return a single-process loader of the same samples in order, without debug ops."""
        return replace(
            self,
            pipeline=self.pipeline.drop_debug_ops(),
            batch_size=batch_size or self.batch_size,
            sampler=Sampler(),
            placement=Placement(self.placement.device),
            min_batch_size=1,
            workers=0,
        )

    def get_first_batch(self, size: int | None = None) -> Batch:
        dataset = self.source.dataset
        with rollback_changes(self.get_user_components(), {"dataset": dataset}), preserve_explicit_state(dataset):
            if not size:
                return self._read_first_rank_zero_batch()
            # A collate function may drop every sample of a batch.
            return next(batch for batch in self.create_sequential_loader(size) if len(batch["id"]))

    def read_random_batch(self, size: int, seed: int) -> Batch | None:
        if find_state_methods(self.source_dataset):  # Reading may change its state.
            return None
        if self.sampler.has_state:  # The loss may rely on how a batch sampler composes a batch.
            return self.get_first_batch(size)
        order = torch.randperm(self.sample_count, generator=torch.Generator().manual_seed(seed))
        return replace(self, rows=self.get_row_indices()[order]).get_first_batch(size)

    def _read_first_rank_zero_batch(self) -> Batch:
        # The loss may rely on how a batch sampler composes a batch, as with pairs, so its first batch is used.
        order = self._get_order(0) if self.sampler.has_state else EpochOrder(self.get_row_indices())
        rows = order.indices[: self._compute_batch_bounds(order)[1]] % REPEAT_OFFSET
        rows = rows[replace(self.placement, rank=0).get_local_slice(len(rows))]
        return next(replace(self.create_sequential_loader(len(rows)), rows=rows).iterate_batches())

    def continue_epoch(self, epoch: int) -> Generator[LoadedBatch, None, None]:
        if len(self.source) != self._source_length and not self.sampler.has_state:
            raise InputError(
                f"The length of {type(self.source_dataset).__name__} changed from {self._source_length:,} to "
                f"{len(self.source):,}, but the validation split, the schedule and resume depend on it. Keep it "
                "constant, and select each epoch's samples with a custom data.sampler."
            )
        if self.sampler.has_state and not (self._active_order and self._active_order[0] == epoch):
            self._active_order = (epoch, self.sampler.get_epoch_order(self.get_row_indices(), self.seed, epoch))
        return super().continue_epoch(epoch)

    def read_epoch(self, epoch: int = 0, start: int = 0) -> Generator[LoadedBatch, None, None]:
        placement = self.placement
        pipeline = self.pipeline if self.training else self.pipeline.drop_training_ops()
        sample_ops, batch_ops = pipeline.split_ops(self.source, all_by_sample=self.collator.needs_raw_items)
        epoch_seed = derive_seed(self.seed, epoch if self.training else "evaluation")
        order = self._get_order(epoch)
        bounds = self._compute_batch_bounds(order)
        batch_indices = range(start, len(bounds) - 1)
        occurrence_ids = _offset_repeated_rows(order.indices) if self.sampler.may_repeat else order.indices
        # An op that mixes samples needs the global batch, so each rank selects its rows after the ops.
        slices_after_ops = placement.world_size > 1 and any(named_op.op.mixes_samples for named_op in batch_ops)

        def get_occurrence_ids(batch_index: int) -> Tensor:
            global_ids = occurrence_ids[bounds[batch_index] : bounds[batch_index + 1]]
            if slices_after_ops or placement.world_size == 1:
                return global_ids
            return global_ids[placement.get_local_slice(len(global_ids))]

        if sample_ops or self.source.reads_per_sample or self.collator.needs_raw_items:
            reader = SampleReader(self.source, sample_ops, self.collator, epoch_seed)
            batches = reader.read_batches(get_occurrence_ids, batch_indices, self.workers, placement.device)
        elif placement.world_size == 1 and self.source.row_bytes and not order.batch_sizes:
            batches = self._gather_in_blocks(order.indices[: bounds[-1]], start)
        else:
            batches = self._read_source_batches(get_occurrence_ids, batch_indices)
        feeder = placement.feeder
        with closing(batches):
            for batch_index, batch in zip(batch_indices, batches, strict=True):
                global_size = bounds[batch_index + 1] - bounds[batch_index]
                if feeder:
                    batch = feeder.move_batch(batch)
                for named_op in batch_ops:
                    batch = named_op.apply_to_batch(batch, get_occurrence_ids(batch_index), epoch_seed)
                if slices_after_ops:
                    batch = select_rows(batch, placement.get_local_slice(global_size))
                yield LoadedBatch(batch, global_size, batch_index == batch_indices[-1])

    def state_dict(self) -> dict[str, Any]:
        # A stateful sampler has advanced since it produced this epoch's order, and cannot reproduce it.
        saved_order = None
        if self._active_order and self.position:
            epoch, order = self._active_order
            saved_order = [epoch, *order]
        return super().state_dict() | {"order": saved_order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if self.sampler.has_state and state.get("order"):
            epoch, *order_fields = state["order"]
            self._active_order = (epoch, EpochOrder(*order_fields))

    def _get_order(self, epoch: int) -> EpochOrder:
        """Return the order of `epoch` without advancing the sampler's state."""
        if self._active_order and self._active_order[0] == epoch:
            return self._active_order[1]
        if not self.sampler.has_state:
            return self.sampler.get_epoch_order(self.get_row_indices(), self.seed, epoch)
        with rollback_changes({"sampler": self.sampler}, {"dataset": self.source.dataset}):
            return self.sampler.get_epoch_order(self.get_row_indices(), self.seed, epoch)

    def _compute_batch_bounds(self, order: EpochOrder) -> Sequence[int]:
        """Return the offset in `order` at which each batch starts, followed by the end of the last batch."""
        if order.batch_sizes is not None:
            return [0, *itertools.accumulate(order.batch_sizes)]
        row_count = len(order.indices)
        bounds = list(range(0, row_count + 1, self.batch_size))
        if row_count % self.batch_size >= self.min_batch_size:
            bounds.append(row_count)
        return bounds

    def _read_source_batches(
        self, get_occurrence_ids: Callable[[int], Tensor], batch_indices: range
    ) -> Generator[Batch, None, None]:
        row_batches = (get_occurrence_ids(batch_index) % REPEAT_OFFSET for batch_index in batch_indices)
        feeder = self.placement.feeder
        if feeder and can_prefetch(self.source):
            return feeder.read_batches(cast(DecodedRows, self.source), list(row_batches), self.workers)
        return self.source.read_batches(row_batches)

    def _gather_in_blocks(self, rows: Tensor, start: int) -> Generator[Batch, None, None]:
        """Yield the batches from index `start`, reading several with each gather."""
        batch_bytes = self.source.row_bytes * self.batch_size
        batches_per_block = max(1, _GATHER_BLOCK_BYTES[self.placement.device.type] // batch_bytes)
        batch_count = math.ceil(len(rows) / self.batch_size)
        # Blocks do not depend on `start`, since the last bit of a matmul can depend on the alignment of its input.
        for first_index in range(start - start % batches_per_block, batch_count, batches_per_block):
            first_row = first_index * self.batch_size
            block = self.source.read_batch(rows[first_row : first_row + batches_per_block * self.batch_size])
            if batches_per_block == 1:
                yield block
                continue
            # unsafe_split gives each batch its own version counter, so a model may modify its input in place.
            split_fields = [tensor.unsafe_split(self.batch_size) for tensor in block.values()]
            for tensors in itertools.islice(zip(*split_fields, strict=True), max(0, start - first_index), None):
                yield dict(zip(block, tensors, strict=True))


def _offset_repeated_rows(rows: Tensor) -> Tensor:
    """Add REPEAT_OFFSET to a row for each previous occurrence, so that each occurrence gets a distinct random seed."""
    return rows + torch.from_numpy(count_previous_occurrences(rows.numpy())) * REPEAT_OFFSET
