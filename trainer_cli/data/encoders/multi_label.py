"""The encoder of multi-label targets."""

from typing import Any, Self

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.label_alignment import align_label_values
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count


@declare_capabilities(Capability.BUILT_IN)
class MultiLabelEncoder(Encoder):
    """The model has one output per label in `tags`, and a target is a multi-hot row."""

    tags: list[str | int]
    frequencies: list[float] | None = None  # The fraction of training rows that have each label.
    separator: str | None = None  # Set if a table lists a row's labels in one column.

    @classmethod
    def fit(cls, targets: np.ndarray, weights: np.ndarray | None = None, **fields: Any) -> Self:
        """Fit on the training `targets` and their sample `weights`. `fields` overrides the fitted fields."""
        if not is_in_unit_interval(targets):
            raise InputError(
                "task.type=multi_label requires multi-hot targets with values between 0 and 1; "
                f"got {targets.dtype} targets with the values {format_truncated_list(np.unique(targets))}."
            )
        targets = targets.reshape(len(targets), -1)
        frequencies = targets.mean(0) if weights is None else weights @ targets / weights.sum()
        return cls(**{"tags": list(range(targets.shape[1])), "frequencies": frequencies.tolist()} | fields)

    def inherit_target(self, previous_encoder: Encoder, has_same_inputs: bool) -> Self:
        """Return a copy with the labels of `previous_encoder` if they include all of `tags`, and otherwise `self`."""
        if not isinstance(previous_encoder, MultiLabelEncoder) or not (
            self.separator or len(self.tags) == len(previous_encoder.tags)
        ):
            return self
        frequencies = align_label_values(self.tags, self.frequencies or [], previous_encoder.tags)
        return (
            self.model_copy(update={"tags": previous_encoder.tags, "frequencies": frequencies}) if frequencies else self
        )

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"labels": self.tags}

    def format_summary(self) -> str:
        return f"{format_count(len(self.tags), 'tag')}: {format_truncated_list(self.tags)}"


def is_in_unit_interval(targets: np.ndarray) -> bool:
    """Return whether `targets` is numeric, with all values in [0, 1]."""
    return targets.dtype.kind in "biuf" and bool(targets.min() >= 0 and targets.max() <= 1)


def is_multi_hot(targets: np.ndarray) -> bool:
    """Return whether `targets` consists of rows of 0 and 1 that are not all one-hot."""
    if targets.ndim != 2 or targets.shape[1] < 2 or not is_in_unit_interval(targets):
        return False
    return bool(((targets == 0) | (targets == 1)).all() and (targets.sum(1) != 1).any())
