"""The class labels, training counts and positive class for evaluating a classifier."""

from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.tasks.metrics.classification import BinaryClasses

_DEFAULT_POSITIVE_LABELS = ("1", "1.0", "true", "yes")


def get_class_labels(spec: DataSpec, class_count: int) -> list[Any]:
    """Return a label for each of the model's outputs. Outputs beyond the data's classes are labelled by index."""
    classes = spec.classes or []
    return [*classes, *range(len(classes), class_count)]


def get_training_counts(spec: DataSpec, class_count: int) -> Tensor | None:
    """Return the number of training samples in each class, or None if the source did not count them."""
    encoder = spec.get_target_encoder(ClassLabels)
    if not (encoder and encoder.counts):
        return None
    padding = [0] * (class_count - len(encoder.counts))
    return torch.tensor([*encoder.counts, *padding], dtype=torch.float64)


def find_binary_classes(spec: DataSpec, class_count: int, positive_label: str | None) -> BinaryClasses | None:
    """Return the negative and positive class, or None unless there are exactly two.

    Without `positive_label`, the positive class is the one labelled 1, true or yes, or else the minority class.
    Raise `InputError` if `positive_label` matches neither class.
    """
    counts = get_training_counts(spec, class_count)
    indices = list(range(class_count))
    if counts is not None and class_count != 2:
        indices = counts.nonzero().flatten().tolist()
    if len(indices) != 2:
        return None
    labels = get_class_labels(spec, class_count)
    index_by_label = {str(labels[index]).strip().casefold(): index for index in indices}
    if positive_label is not None and positive_label.strip().casefold() not in index_by_label:
        raise InputError(
            f"task.positive: there is no class '{positive_label}'. {format_suggestion(positive_label, index_by_label)}"
        )
    candidates = (positive_label.strip().casefold(),) if positive_label else _DEFAULT_POSITIVE_LABELS
    encoder = spec.get_target_encoder(ClassLabels)
    minority_index = encoder.get_minority_class(*indices) if encoder else indices[1]
    positive_index = next((index_by_label[label] for label in candidates if label in index_by_label), minority_index)
    return BinaryClasses(negative=sum(indices) - positive_index, positive=positive_index)
