"""The encoders of classification and regression targets."""

from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.label_alignment import align_label_values
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import format_count

Label = str | int | bool | float

MAX_CLASSES = 100_000
MAX_SEPARATE_TARGETS = 64  # Up to this many regression targets per sample are scaled and evaluated separately.
IGNORED_TARGET = -100  # torch's default `ignore_index`.
_MASK_VOID_VALUE = 255  # By convention, it marks the pixels of a segmentation mask that the loss ignores.
_MAX_FITTED_VALUES = 2**22


@declare_capabilities(Capability.BUILT_IN)
class ClassLabels(Encoder):
    """The model has one output per label in `classes`, and a target is an index into that list."""

    classes: list[Label]
    has_ignored: bool = False  # Whether a target may be `IGNORED_TARGET`.
    ignored_value: int | None = None  # A raw value that is mapped to `IGNORED_TARGET`, such as 255 in masks.
    counts: list[float] | None = None  # The number of training samples in each class, if they were counted.
    minority_index: int | None = None  # For a binary target, the previous model's minority class.

    def count_classes(self, training_targets: np.ndarray) -> Self:
        """Return a copy whose `counts` are those of the raw `training_targets`."""
        class_indices = self.transform(training_targets)
        if class_indices.dtype.kind == "f":
            return self.model_copy(update={"counts": class_indices.sum(0).tolist()})
        counts = np.bincount(class_indices[class_indices != IGNORED_TARGET], minlength=len(self.classes))
        return self.model_copy(update={"counts": counts.astype(float).tolist()})

    def transform(self, targets: np.ndarray, origin: str = "The data") -> np.ndarray:
        """Return the class indices of raw `targets`. Rows of class probabilities are only cast to float32.

        Raises `InputError`, naming `origin`, for a label that is not in `classes`.
        """
        targets = _normalize_labels(targets)
        if _is_class_distribution(targets):
            return targets.astype(np.float32)
        unique_labels, inverse_indices = np.unique(targets, return_inverse=True)
        labels = unique_labels.tolist()
        class_indices = {label: index for index, label in enumerate(self.classes)}
        class_indices |= dict.fromkeys((IGNORED_TARGET, self.ignored_value or IGNORED_TARGET), IGNORED_TARGET)
        if unknown_labels := [label for label in labels if label not in class_indices]:
            raise build_unknown_labels_error(origin, unknown_labels, self.classes)
        return np.array([class_indices[label] for label in labels], np.int64)[inverse_indices].reshape(targets.shape)

    def get_minority_class(self, first_index: int, second_index: int) -> int:
        """Return the less frequent class index, or `second_index` for a tie. `minority_index` takes precedence."""
        if self.minority_index in (first_index, second_index):
            return self.minority_index or 0
        counts = dict(enumerate(self.counts or ()))
        return first_index if counts.get(first_index, 0) < counts.get(second_index, 0) else second_index

    def inherit_target(self, previous_encoder: Encoder, has_same_inputs: bool) -> Self:
        """Return a copy with the classes of `previous_encoder` if they include all of `classes`, or else `self`."""
        if not isinstance(previous_encoder, type(self)) or not self.counts:
            return self
        # Numeric labels from unrelated data can be equal by coincidence.
        if not (has_same_inputs or all(isinstance(label, str) for label in self.classes)):
            return self
        counts = align_label_values(self.classes, self.counts, previous_encoder.classes)
        if not counts:
            return self
        # The minority class is the positive class of binary metrics, so it must not change.
        minority_index = previous_encoder.get_minority_class(0, 1) if len(counts) == 2 else None
        return self.model_copy(
            update={"classes": previous_encoder.classes, "counts": counts, "minority_index": minority_index}
        )

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"labels": self.classes}

    def format_summary(self) -> str:
        return f"{format_count(len(self.classes), 'class')}: {format_truncated_list(self.classes)}"


class LogScale(BaseModel):
    """The mean and standard deviation of `log(target + shift)`."""

    model_config = ConfigDict(extra="forbid")

    shift: float
    mean: float | list[float]
    std: float | list[float]


@declare_capabilities(Capability.BUILT_IN)
class NumberTarget(Encoder):
    """The model predicts `size` values as `(target - mean) / std`. Samples keep their original units."""

    size: int = 1
    mean: float | list[float] = 0.0  # A list has one entry per value.
    std: float | list[float] = 1.0
    training_mean: list[float] | None = None  # Set even if the targets are not scaled.
    log_scale: LogScale | None = None  # Set if no training target is negative.
    names: list[str] | None = None
    in_percent: list[bool] | None = None  # Whether each column's values have a % sign.
    value_range: tuple[float, float] | None = None  # The smallest and the largest training target.

    @classmethod
    def fit(
        cls,
        targets: np.ndarray,
        is_scaled: bool,
        weights: np.ndarray | None = None,
        names: list[str] | None = None,
        minimum: float | None = None,
    ) -> Self:
        """Fit on the training `targets` and their sample `weights`.

        `mean` and `std` are fitted only if `is_scaled`. `minimum` overrides `targets.min()` when determining
        whether a log scale applies.
        """
        size = targets[0].size
        is_separate = targets.ndim == 2 and size <= MAX_SEPARATE_TARGETS
        values = targets.astype(np.float64).reshape(-1, size if is_separate else 1)
        training_mean = np.average(values, 0, weights if len(values) == len(targets) else None)
        min_value = values.min() if minimum is None else minimum
        log_scale = None
        if min_value >= 0:
            shift = 0.0 if min_value > 0 else 1.0
            log_scale = LogScale(shift=shift, **_compute_mean_and_std(np.log(values + shift)))
        scale = _compute_mean_and_std(values) if is_scaled else {}
        return cls(
            size=size,
            training_mean=training_mean.tolist(),
            log_scale=log_scale,
            names=names,
            value_range=(values.min().item(), values.max().item()),
            **scale,
        )

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.std) != (0, 1)

    def inherit_target(self, previous_encoder: Encoder, has_same_inputs: bool) -> Self:
        """Return a copy with the scale and target order of `previous_encoder`. It keeps `training_mean`."""
        if not isinstance(previous_encoder, type(self)) or previous_encoder.size != self.size:
            return self
        training_mean = self.training_mean
        if previous_encoder.names and self.names:
            training_mean = align_label_values(self.names, training_mean or [], previous_encoder.names) or training_mean
        log_scale = self.log_scale
        if log_scale and previous_encoder.log_scale:  # Keep the previous mean and std, but use the larger shift.
            log_scale = previous_encoder.log_scale.model_copy(
                update={"shift": max(log_scale.shift, previous_encoder.log_scale.shift)}
            )
        names = previous_encoder.names or self.names
        fitted_fields = {"training_mean": training_mean, "log_scale": log_scale, "value_range": self.value_range}
        return previous_encoder.model_copy(update=fitted_fields | {"names": names})

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        return {"target": {"mean": self.mean, "std": self.std}}

    def format_summary(self) -> str:
        return "a number to predict" if self.size == 1 else f"{self.size} numbers to predict"


def _compute_mean_and_std(values: np.ndarray) -> dict[str, Any]:
    means = values.mean(0).tolist()
    stds = [std or 1.0 for std in values.std(0).tolist()]
    return {"mean": means, "std": stds} if len(means) > 1 else {"mean": means[0], "std": stds[0]}


def fit_target_encoder(
    targets: np.ndarray, target_kind: str, training_rows: np.ndarray, scale_target: bool = False
) -> Encoder:
    """Return the encoder for `target_kind`. Classes come from all `targets`, and statistics from `training_rows`.

    Raises `InputError` if the targets are invalid for `target_kind`.
    """
    if target_kind == "tokens":
        return Tokens(vocab_size=int(targets.max()) + 1, is_text=False)
    # For many large targets, such as images, a subsample suffices.
    stride = max(1, len(training_rows) * targets[0].size // _MAX_FITTED_VALUES)
    training_targets = targets[training_rows[::stride]]
    if target_kind == "tags":
        return MultiLabelEncoder.fit(training_targets)
    if target_kind == "classes" or (target_kind == "raw" and targets.dtype.kind != "f"):
        return _build_class_labels(targets).count_classes(training_targets)
    if targets.dtype.kind not in "biuf":
        raise InputError(f"task.type=regression requires numeric targets; got {str(targets.flat[0])!r}.")
    if not np.isfinite(training_targets).all():  # A user's loss may mask such targets.
        if scale_target:
            non_finite_count = int((~np.isfinite(training_targets)).sum())
            raise InputError(f"scale_target=true requires finite targets; got {non_finite_count} non-finite values.")
        return NumberTarget(size=targets[0].size)
    return NumberTarget.fit(training_targets, scale_target)


def _build_class_labels(targets: np.ndarray) -> ClassLabels:
    if targets.ndim > 2 and targets.dtype.kind in "iu":
        values = np.unique(targets)
        if _MASK_VOID_VALUE in values:
            ignored_value = infer_ignored_value(values)
            classes = _find_classes(values[:-1]) if ignored_value else values.tolist()
            return ClassLabels(classes=classes, ignored_value=ignored_value, has_ignored=bool(ignored_value))
    has_ignored = targets.dtype.kind in "if" and bool((targets == IGNORED_TARGET).any())
    return ClassLabels(classes=_find_classes(_normalize_labels(targets)), has_ignored=has_ignored)


def infer_ignored_value(values: np.ndarray) -> int | None:
    """Return 255 if it marks ignored pixels among a mask's sorted unique `values`, and otherwise None.

    255 is ignored if the other values are small class indices. In a binary or grayscale mask, it is a class.
    """
    other_values = values[:-1]
    are_class_indices = len(other_values) > 1 and other_values[-1] < min(max(4 * len(other_values), 24), 224)
    return _MASK_VOID_VALUE if values[-1] == _MASK_VOID_VALUE and are_class_indices else None


def is_continuous(targets: np.ndarray) -> bool:
    """Return whether `targets` has fractional values, or large integers that rarely repeat."""
    if targets.dtype.kind not in "iuf":
        return False
    values = np.unique(targets)
    if (values != values.round()).any():
        return True
    return bool(len(values) > max(20, len(targets) / 2) and values[-1] > 20 * len(targets))


def build_unknown_labels_error(origin: str, unknown_labels: list[Label], classes: list[Label]) -> InputError:
    """Return the error for labels in the data `origin` that are not among the fitted `classes`."""
    return InputError(
        f"{origin} has labels missing from the training split: {format_truncated_list(map(repr, unknown_labels))}. "
        f"The training classes are {format_truncated_list(map(repr, classes))}."
    )


def _normalize_labels(targets: np.ndarray) -> np.ndarray:
    """Flatten a single column of labels, and decode byte strings."""
    targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
    return targets.astype(str) if targets.dtype.kind == "S" else targets


def _is_class_distribution(targets: np.ndarray) -> bool:
    """Return whether each target is a one-hot row or a row of class probabilities."""
    if targets.ndim != 2 or targets.dtype.kind not in "biuf":
        return False
    return targets.dtype.kind == "f" or bool(targets.min() == 0 and (targets.sum(1) == 1).all())


def build_target_sum_error(target_sum: float) -> InputError:
    """Return the error for a classification target that is a vector but not a probability distribution."""
    return InputError(
        f"task.type=classification requires target vectors that sum to 1, but one sums to {target_sum:g}. "
        "Set task.type to multi_label or regression."
    )


def _find_classes(targets: np.ndarray) -> list[Label]:
    if _is_class_distribution(targets):
        sums = targets.sum(1)
        if not np.allclose(sums, 1, atol=0.01):
            raise build_target_sum_error(sums[np.abs(sums - 1).argmax()])
        return list(range(targets.shape[1]))
    labels = np.unique(targets)
    if labels.dtype.kind in "iuf":
        if is_continuous(targets):
            raise InputError(
                f"The targets are continuous ({len(labels):,} distinct values from {labels[0]:g} to {labels[-1]:g}), "
                "so they are not classes. Set task.type: regression."
            )
        labels = labels[labels != IGNORED_TARGET].astype(np.int64)
        if labels[0] >= 0 and labels[-1] < MAX_CLASSES:
            return list(range(labels[-1] + 1))  # They are already class indices, and a user's model relies on them.
    return labels.tolist()
