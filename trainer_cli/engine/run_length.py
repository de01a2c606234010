"""The length of a run, in steps and epochs."""

import math
from dataclasses import dataclass

from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.loaders.base import Loader

UNKNOWN_STEP_COUNT = 2**40  # The steps per epoch of a stream whose length is unknown.


@dataclass(frozen=True)
class RunLength:
    max_steps: float  # Infinite if the run is limited only by epochs.
    max_epochs: float  # Infinite if `train.num_steps` is set.
    steps_per_epoch: int  # An estimate if epochs differ in length.
    scheduled_steps: int  # The span of a learning-rate schedule, which `train.max_steps` does not shorten.
    is_epoch_length_known: bool = True

    @classmethod
    def from_config(cls, train_config: TrainConfig, loader: Loader) -> "RunLength":
        """Return the length of a run that trains on `loader`."""
        steps_per_epoch = loader.steps_per_epoch or train_config.num_steps or UNKNOWN_STEP_COUNT
        return cls(
            max_steps=min(train_config.num_steps or math.inf, train_config.max_steps or math.inf),
            max_epochs=math.inf if train_config.num_steps else train_config.num_passes,
            steps_per_epoch=steps_per_epoch,
            scheduled_steps=train_config.num_steps or train_config.num_passes * steps_per_epoch,
            is_epoch_length_known=loader.steps_per_epoch is not None,
        )

    @property
    def epoch_count(self) -> int:
        """The number of epochs that the schedule spans, including a partial last one."""
        return math.ceil(self.scheduled_steps / self.steps_per_epoch)

    def compute_final_step(self, epoch: int, step: int, batch_index: int) -> int:
        """Return the step at which a run that is at this position will end."""
        remaining_steps = max(0, (self.max_epochs - epoch) * self.steps_per_epoch - batch_index)
        return int(min(step + remaining_steps, self.max_steps))
