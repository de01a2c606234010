"""The classes of a token classifier, which are IOB2 tags, and decoding them to entities."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.entities.documents import OUTSIDE_TAG

NO_LABEL = -1


class Entities(NamedTuple):
    """For each entity: the indices of its first and last word in the decoded sequence, and that of its label."""

    first_indices: np.ndarray
    last_indices: np.ndarray
    label_indices: np.ndarray


class TagSet:
    """`classes` has `O`, and `B-LABEL` and `I-LABEL` for each of `labels`, in any order."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self.labels = sorted({name[2:] for name in classes if name != OUTSIDE_TAG})
        self._class_indices = {name: index for index, name in enumerate(classes)}
        self.outside_index = self._class_indices[OUTSIDE_TAG]
        label_indices = {label: index for index, label in enumerate(self.labels)}
        self._label_indices = np.array([label_indices.get(name[2:], NO_LABEL) for name in classes])
        self._is_beginning = np.array([name.startswith("B-") for name in classes])

    @classmethod
    def from_spec(cls, spec: DataSpec) -> Self:
        return cls([str(name) for name in spec.classes or ()])

    @classmethod
    def from_labels(cls, labels: Iterable[str], model_config: Any = None) -> Self:
        """Return the tags of the published head in `model_config` if they cover `labels`, and otherwise new ones."""
        classes = _list_classes(labels)
        published_classes = list_published_classes(model_config)
        published_labels = (name[2:] for name in published_classes if name != OUTSIDE_TAG)
        is_iob2 = sorted(published_classes) == sorted(_list_classes(published_labels))
        return cls(published_classes if is_iob2 and set(classes) <= set(published_classes) else classes)

    def get_class_index(self, prefix: str, label: str) -> int:
        return self._class_indices[f"{prefix}-{label}"]

    def find_entities(self, class_indices: np.ndarray, document_ids: np.ndarray | None = None) -> Entities:
        """Decode the classes of consecutive words. As in seqeval, an I- tag outside an entity starts a new one."""
        labels = self._label_indices[class_indices]
        is_boundary = np.ones(len(labels) + 1, bool)
        is_boundary[1:-1] = (labels[1:] != labels[:-1]) | self._is_beginning[class_indices[1:]]
        if document_ids is not None:
            is_boundary[1:-1] |= document_ids[1:] != document_ids[:-1]
        is_entity = labels != NO_LABEL
        first_indices = np.flatnonzero(is_entity & is_boundary[:-1])
        return Entities(first_indices, np.flatnonzero(is_entity & is_boundary[1:]), labels[first_indices])


def list_published_classes(model_config: Any) -> list[str]:
    """Return the class names in a transformers config, in the order of the head's outputs."""
    return [str(name) for _, name in sorted((getattr(model_config, "id2label", None) or {}).items())]


def _list_classes(labels: Iterable[str]) -> list[str]:
    return [OUTSIDE_TAG, *(f"{prefix}-{label}" for label in sorted(set(labels)) for prefix in "BI")]
