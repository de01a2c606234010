"""The interface between the runner and a loader."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, ClassVar, NamedTuple

from trainer_cli.data.batch import Batch
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.errors import InputError


class LoadedBatch(NamedTuple):
    batch: Batch  # This rank's rows. If it has none, this is a dummy batch that must get zero weight.
    global_size: int  # The number of samples over all ranks.
    ends_epoch: bool


class Loader(ABC):
    """Yields batches and tracks its position in the epoch. The epoch length may be unknown."""

    state_keys: ClassVar[tuple[str, ...]] = ("samples",)

    pipeline: Pipeline
    batch_size: int  # Over all ranks.
    position = 0  # The number of batches that the runner has consumed in the current epoch.

    def __setattr__(self, name: str, value: Any) -> None:
        """Reject an assignment that ported DataLoader code may make, and that would corrupt the epoch or be ignored."""
        if name == "collate_fn" or (name in ("batch_size", "sampler") and name in vars(self)):
            raise InputError(
                f"The loader's {name} cannot be assigned during a run. Name a custom class in data.collate or "
                "data.sampler, and change its attributes instead. A sampler that yields lists sets the batch size."
            )
        super().__setattr__(name, value)

    @property
    @abstractmethod
    def sample_count(self) -> int | None:
        """The number of samples in the split, or None if it is unknown."""

    @property
    def samples_per_epoch(self) -> int | None:
        """The number of samples in an epoch, which a sampler may reduce, or None if it is unknown."""
        return self.sample_count

    @property
    @abstractmethod
    def steps_per_epoch(self) -> int | None:
        """The number of batches in the first epoch, or None if it is unknown."""

    @property
    def has_fixed_epoch_length(self) -> bool:
        return self.steps_per_epoch is not None

    @property
    def is_repeatable(self) -> bool:
        """Whether a sample, before the ops, is known to be identical at every read."""
        return False

    @property
    def source_dataset(self) -> Any:
        """The object that provides the samples. It is saved only if it has a `state_dict`."""
        return None

    def get_user_components(self) -> dict[str, Any]:
        """Return the user-defined ops, sampler and collate function by name, since they may have state."""
        named_ops = self.pipeline.drop_debug_ops().ops
        return {f"ops.{named_op.name}": named_op.op for named_op in named_ops if named_op.is_user_defined}

    @abstractmethod
    def read_epoch(self, epoch: int = 0, start: int = 0) -> Generator[LoadedBatch, None, None]:
        """Yield the batches of `epoch` from index `start`, without changing `position`."""

    @abstractmethod
    def get_first_batch(self, size: int | None = None) -> Batch:
        """Return an example batch of `size` rows, by default rank 0's batch size, with no side effects.

        Every rank gets the same rows, so that a check on them makes the same calls to a sharded model.
        """

    def read_random_batch(self, size: int, seed: int) -> Batch | None:
        """Return a batch as `get_first_batch` does, of rows drawn with `seed`, or None if that is unsupported."""
        return None

    def continue_epoch(self, epoch: int) -> Generator[LoadedBatch, None, None]:
        """Yield the remaining batches of `epoch`, and advance `position`."""
        with closing(self.read_epoch(epoch, self.position)) as batches:
            for loaded_batch in batches:
                self.position = 0 if loaded_batch.ends_epoch else self.position + 1
                yield loaded_batch

    def seek(self, epoch: int) -> list[str]:
        """Prepare to resume `epoch` from the loaded state. Return any reasons why the resume will not be exact."""
        return []

    def iterate_batches(self, epoch: int = 0) -> Iterator[Batch]:
        return (loaded_batch.batch for loaded_batch in self.read_epoch(epoch))

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate_batches()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if self.steps_per_epoch is None:
            raise TypeError(f"{type(self).__name__} has no len(): the number of batches in an epoch is unknown.")
        return self.steps_per_epoch

    def state_dict(self) -> dict[str, Any]:
        # The position is stored in samples, so that it stays valid if the batch size changes.
        return {"samples": self.position * self.batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state.get("samples", 0) // self.batch_size
        if self.has_fixed_epoch_length:
            self.position = min(self.position, len(self) - 1)
