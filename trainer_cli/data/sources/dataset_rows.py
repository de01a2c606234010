"""A user's map-style dataset as `Rows`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trainer_cli.data.batch import TARGET_KEYS, Sample, to_named_fields
from trainer_cli.data.collate import RAW_ITEM_KEY
from trainer_cli.data.dataset_edits import DatasetEdits
from trainer_cli.data.encoders.targets import build_unknown_labels_error
from trainer_cli.data.rows import Rows
from trainer_cli.errors import InputError


class DatasetRows(Rows):
    """Reads `dataset[index]` and names its fields.

    Args:
        dataset: An object with `__getitem__` and `__len__`.
        class_indices: The class index of each label, if the dataset's labels are not those indices.
        copy_items: Whether to copy each item's arrays. An item is often a view of the dataset's own tensors, which an
            in-place op would modify.
        keep_raw_items: Whether a sample also contains the unmodified item, for a user's collate function.
    """

    reads_per_sample = True
    is_deterministic = False

    def __init__(
        self,
        dataset: Any,
        class_indices: dict[Any, int] | None = None,
        copy_items: bool = False,
        keep_raw_items: bool = False,
    ) -> None:
        self.edits = DatasetEdits(dataset)
        self.generators = self.edits.generators
        self._dataset = dataset
        self._class_indices = class_indices or {}
        self._copy_items = copy_items
        self._keep_raw_items = keep_raw_items

    @property
    def dataset(self) -> Any:
        return self._dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def read_sample(self, index: int) -> Sample:
        try:
            item = self._dataset[index]
        except Exception as error:
            error.add_note(f"In {type(self._dataset).__name__}, sample {index}.")
            raise
        if item is None and not self._keep_raw_items:
            raise InputError(f"{type(self._dataset).__name__} returns None for sample {index}.")
        sample = {"id": index, **to_named_fields(_copy_arrays(item) if self._copy_items else item)}
        if self._class_indices and (target_key := next((key for key in TARGET_KEYS if key in sample), None)):
            sample[target_key] = self._encode_label(sample[target_key])
        return sample | {RAW_ITEM_KEY: item} if self._keep_raw_items else sample

    def _encode_label(self, label: Any) -> Any:
        if np.ndim(label):
            return label
        label = np.asarray(label).item()
        if isinstance(label, str) and label not in self._class_indices:
            class_names = [name for name in self._class_indices if isinstance(name, str)]
            raise build_unknown_labels_error(type(self._dataset).__name__, [label], [*class_names])
        return self._class_indices.get(label, label)


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy_arrays(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_arrays, value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
