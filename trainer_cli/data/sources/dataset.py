"""The source that adapts a user's map-style or iterable dataset."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from trainer_cli.config.schema import SplitChoice
from trainer_cli.data.batch import TARGET_KEYS, get_field
from trainer_cli.data.encoders.multi_label import is_multi_hot
from trainer_cli.data.encoders.targets import (
    IGNORED_TARGET,
    ClassLabels,
    NumberTarget,
    build_unknown_labels_error,
    fit_target_encoder,
)
from trainer_cli.data.loaders.stream import Stream
from trainer_cli.data.rows import ArrayRows, Rows, SubsetRows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source, StreamSettings
from trainer_cli.data.sources.dataset_rows import DatasetRows
from trainer_cli.data.sources.paths import OutputOptionMonitor, digest_named_files, list_option_files
from trainer_cli.data.sources.sliding_windows import choose_window_split, compute_index_times
from trainer_cli.data.splits import Population
from trainer_cli.data.streams.iterable import IterableStream, is_hugging_face_dataset, iterate_lazily, read_items
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_bytes, digest_files, digest_values
from trainer_cli.utils.randomness import fork_global_rngs
from trainer_cli.utils.tensors import view_as_bytes

_MAX_FITTING_SAMPLES = 10_000
_MAX_FITTING_BYTES = 2**26
_FITTING_CHUNK_SIZE = 50
_PREDICTION_CHUNK_SIZE = 1024
_MAX_FINGERPRINT_DEPTH = 8
_LOCATION_OPTIONS = ("path", "root", "folder", "file", "data_dir", "data_path")


@declare_capabilities(Capability.BUILT_IN)
class DatasetSource(Source):
    """Presents a user's dataset as a source.

    Args:
        create_dataset: Constructs the dataset. A stream calls it again to restart.
        options: The dataset's config options, whose files are fingerprinted.
        copy_items: See `DatasetRows`.
        keep_raw_items: See `DatasetRows`.
        needs_output_size: Whether the model takes its output size from the data, which may read every target.
        needs_class_counts: Whether the loss needs the class counts, which reads every target.
    """

    def __init__(
        self,
        create_dataset: Callable[[], Any],
        options: dict[str, Any],
        *,
        copy_items: bool,
        keep_raw_items: bool,
        needs_output_size: bool,
        needs_class_counts: bool,
    ) -> None:
        self._create_dataset = create_dataset
        self._options = options
        self._output_monitor = OutputOptionMonitor(options)
        self._copy_items = copy_items
        self._keep_raw_items = keep_raw_items
        self._needs_output_size = needs_output_size
        self._needs_class_counts = needs_class_counts
        self._initial_state: Any = None

    @cached_property
    def _full_dataset(self) -> Any:
        dataset = self._create_dataset()
        if not (isinstance(dataset, Iterable) or _has_random_access(dataset)):
            raise InputError(
                f"{type(dataset).__name__} is not a dataset: it must define `__getitem__` and `__len__`, or `__iter__`."
            )
        if isinstance(dataset, DataLoader):
            raise InputError(
                f"A source must yield samples, but got a {type(dataset).__name__}, which yields batches. "
                "Pass its dataset instead."
            )
        if hasattr(dataset, "load_state_dict") and not _has_random_access(dataset):
            self._initial_state = copy.deepcopy(dataset.state_dict())
        return dataset

    def create_fresh_dataset(self) -> Any:
        """Construct the dataset again. If that returns the same object, reset it to its initial `state_dict`."""
        full_dataset = self._full_dataset
        with fork_global_rngs():
            dataset = self._create_dataset()
            if dataset is full_dataset and self._initial_state is not None:
                dataset.load_state_dict(copy.deepcopy(self._initial_state))
        return dataset

    @property
    def is_stream(self) -> bool:  # type: ignore[override]
        return not _has_random_access(self._full_dataset)

    @cached_property
    def dataset(self) -> Any:
        """The map-style dataset, or a list of a stream's first items."""
        return _StreamPrefix(self.create_fresh_dataset()) if self.is_stream else self._full_dataset

    def build_stream(self, spec: DataSpec, settings: StreamSettings) -> Stream:
        build_rows = partial(
            DatasetRows,
            class_indices=self._map_class_indices(spec),
            copy_items=self._copy_items,
            keep_raw_items=self._keep_raw_items,
        )
        return IterableStream(self.create_fresh_dataset, build_rows, settings.seed, settings.batch_size)

    def _get_class_names(self) -> list[str]:
        """Return the dataset's `classes`, or the label names in a Hugging Face dataset's `features`."""
        classes = getattr(self._full_dataset, "classes", None)
        features = getattr(self._full_dataset, "features", None)
        if isinstance(features, Mapping) and not classes:
            classes = next((getattr(features[key], "names", None) for key in TARGET_KEYS if key in features), None)
        return [str(name) for name in classes] if isinstance(classes, list | tuple) else []

    def fingerprint(self) -> str:
        """Digest the dataset's attributes and files, because reading its samples could take as long as an epoch."""
        if hasattr(self._full_dataset, "fingerprint"):
            return digest_values(self._full_dataset.fingerprint())
        locations = [value for key, value in self._options.items() if key in _LOCATION_OPTIONS]
        files_digest = digest_files([file for location in locations for file in list_option_files(location)])
        if self.is_stream:  # Its attributes may change while it is read. A resume verifies the samples themselves.
            return files_digest
        if is_hugging_face_dataset(self.dataset):
            return digest_values(_digest_arrow_batches(self.dataset), files_digest)
        return digest_values(len(self.dataset), _digest_contents(self.dataset), files_digest)

    def compute_extra_fingerprints(self) -> dict[str, str]:
        if hasattr(self._full_dataset, "fingerprint"):
            return {}
        covered_keys = {key for key in _LOCATION_OPTIONS if not isinstance(self._options.get(key), list | dict)}
        digests = digest_named_files({key: value for key, value in self._options.items() if key not in covered_keys})
        written_keys = self._output_monitor.find_written_options()
        return {key: digest for key, digest in digests.items() if key not in written_keys}

    def population(self, target_kind: TargetKind) -> Population:
        labels = None if target_kind in ("numbers", "tags") else self._read_labels
        times = None if self.is_stream else partial(compute_index_times, len(self.dataset))
        return Population(len(self.dataset), labels, times=times)

    def _read_labels(self) -> np.ndarray:
        labels = self._get_exposed_labels()
        if labels is not None:
            return labels
        targets = self._all_targets
        return np.stack(targets) if all(target.size == 1 for target in targets) else np.empty(0)

    def _get_exposed_labels(self) -> np.ndarray | None:
        """Return the labels if they are accessible without reading samples, as in torchvision and Hugging Face."""
        dataset = self.dataset
        values: object
        if is_hugging_face_dataset(dataset):
            label_keys = [key for key in TARGET_KEYS if hasattr(dataset.features.get(key), "names")]
            values = list(dataset[label_keys[0]]) if label_keys else None
        elif type(dataset) is TensorDataset:
            values = dataset.tensors[-1]
        else:
            values = getattr(dataset, "targets", None)
        if not isinstance(values, list | np.ndarray | torch.Tensor):
            return None
        if len(values) != len(dataset) or np.ndim(values[0]):
            return None
        labels = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
        return labels if labels.dtype.kind in "biuU" else None

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        """Return a split by time for windows. Stratify only if that needs no extra read of the entire dataset."""
        if not self.is_stream:
            choice = choose_window_split(self.population(target_kind), self._read_input, target_kind == "classes")
            if choice:
                return choice
        if target_kind == "classes" and (self._get_exposed_labels() is not None or self._needs_targets(target_kind)):
            return super().choose_split(target_kind)
        return SplitChoice("random")

    def _read_input(self, index: int) -> np.ndarray | None:
        """Return the first array of a sample that is not its target, or None unless that has one or two axes."""
        with fork_global_rngs(0):
            sample = DatasetRows(self.dataset, keep_raw_items=self._keep_raw_items).read_sample(index)
        fields = [value for key, value in sample.items() if key not in TARGET_KEYS]
        values = (value for field in fields for value in (field if isinstance(field, tuple) else [field]))
        array = next((value for value in values if isinstance(value, np.ndarray | torch.Tensor)), None)
        if array is None or array.ndim not in (1, 2):
            return None
        if isinstance(array, np.ndarray):
            return array.copy()
        return np.array(array.tolist()) if array.layout == torch.strided else None

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        first_target = self._read_first_target()
        if np.ndim(first_target) != 1:
            return False
        if has_binary_loss:
            return len(first_target) > 1
        return len({target.shape for target in self._all_targets}) == 1 and is_multi_hot(np.stack(self._all_targets))

    def _needs_targets(self, target_kind: TargetKind) -> bool:
        """Return whether `fit` reads the samples' targets."""
        if target_kind == "raw":
            return False
        if target_kind == "classes" and self._get_class_names():
            return self._needs_class_counts
        if self._needs_output_size or self._needs_class_counts:
            return True
        return target_kind == "classes" and isinstance(self._read_first_target(), str)

    def _read_first_target(self) -> Any:
        """Return the first sample's target, or None if it has none or a collate function produces the targets."""
        if self._keep_raw_items or not len(self.dataset):
            return None
        with fork_global_rngs(0):
            sample = DatasetRows(self.dataset).read_sample(0)
        return get_field(sample, "target") if any(key in sample for key in TARGET_KEYS) else None

    def _read_targets(self, sample_count: int) -> list[np.ndarray]:
        return DatasetRows(self.dataset).read_field_values("target", torch.arange(sample_count), np.asarray)

    @cached_property
    def _all_targets(self) -> list[np.ndarray]:
        return self._read_targets(len(self.dataset))

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        if target_kind == "classes" and self._get_class_names():
            return DataSpec(targets={"target": self._fit_named_classes(training_rows)})
        if not self._needs_targets(target_kind):
            return DataSpec()
        if target_kind == "numbers":
            return DataSpec(targets={"target": NumberTarget(size=self._read_targets(1)[0].size)})
        if len({target.shape for target in self._all_targets}) > 1:
            flat_targets = np.concatenate(self._all_targets, axis=None)
            encoder = fit_target_encoder(flat_targets, target_kind, np.arange(len(flat_targets)))
        else:
            encoder = fit_target_encoder(np.stack(self._all_targets), target_kind, training_rows)
        if isinstance(encoder, ClassLabels):
            first_label = encoder.classes[0]
            if not isinstance(first_label, str) and encoder.classes != list(range(len(encoder.classes))):
                raise InputError(
                    f"{type(self.dataset).__name__} should return class indices from 0, not {first_label!r}."
                )
        return DataSpec(targets={"target": encoder})

    def _fit_named_classes(self, training_rows: np.ndarray) -> ClassLabels:
        encoder = ClassLabels(classes=[*self._get_class_names()], has_ignored=True)
        if not self._needs_class_counts:
            return encoder
        rows = self.load(DataSpec(targets={"target": encoder}))
        class_indices = rows.read_field_values("target", torch.from_numpy(training_rows))
        counts = np.bincount(class_indices, minlength=len(encoder.classes))
        return encoder.model_copy(update={"counts": counts.tolist()})

    def load(self, spec: DataSpec) -> Rows:
        if type(self.dataset) is TensorDataset and len(self.dataset.tensors) == 2 and not self._keep_raw_items:
            return ArrayRows(dict(zip(("input", "target"), self.dataset.tensors, strict=True)))
        return DatasetRows(self.dataset, self._map_class_indices(spec), self._copy_items, self._keep_raw_items)

    def _map_class_indices(self, spec: DataSpec) -> dict[Any, int]:
        """Map this dataset's class names and indices to the indices in `spec`, whose order may differ."""
        if not (spec.classes and isinstance(spec.classes[0], str)):
            return {}
        class_names = self._get_class_names()
        if unknown_names := [name for name in class_names if name not in spec.classes]:
            raise build_unknown_labels_error(type(self.dataset).__name__, [*unknown_names], spec.classes)
        class_indices: dict[Any, int] = {name: index for index, name in enumerate(spec.classes)}
        class_indices[IGNORED_TARGET] = IGNORED_TARGET
        return class_indices | {index: class_indices[name] for index, name in enumerate(class_names)}

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        if not self.is_stream:
            yield self.load(spec)
            return
        stream = self.build_stream(spec, StreamSettings(seed=0, batch_size=_PREDICTION_CHUNK_SIZE))
        for chunk in stream.iterate_chunks(0, is_training=False):
            yield SubsetRows(chunk.rows, chunk.order)

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        if self._keep_raw_items:
            return DatasetRows(items, copy_items=True, keep_raw_items=True)
        return DatasetRows([item if isinstance(item, Mapping) else {"input": item} for item in items], copy_items=True)


def _has_random_access(dataset: object) -> bool:
    is_iterable_only = isinstance(dataset, IterableDataset) or type(dataset).__name__ == "IterableDataset"
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not is_iterable_only


class _StreamPrefix(list[Any]):
    """The first items of an iterable dataset, up to `_MAX_FITTING_SAMPLES` and `_MAX_FITTING_BYTES`."""

    def __init__(self, dataset: Any) -> None:
        iterator = iterate_lazily(dataset)
        total_bytes = 0
        while len(self) < _MAX_FITTING_SAMPLES and total_bytes < _MAX_FITTING_BYTES:
            items = read_items(dataset, iterator, _FITTING_CHUNK_SIZE, seed=len(self))
            if not items:
                break
            self.extend(items)
            total_bytes += _estimate_bytes(items)
        if not self:
            raise InputError(f"{type(dataset).__name__} yields no samples.")


def _estimate_bytes(item: Any) -> int:
    if isinstance(item, Mapping | list | tuple):
        return sum(map(_estimate_bytes, item.values() if isinstance(item, Mapping) else item))
    if hasattr(item, "getbands"):  # It is a Pillow image.
        return 4 * item.width * item.height
    return getattr(item, "nbytes", None) or sys.getsizeof(item)


def _digest_arrow_batches(dataset: Any) -> list[str]:
    """Digest a Hugging Face dataset's rows. Its `_fingerprint` differs between processes after some `map` calls."""
    tables = dataset.with_format("arrow").iter(batch_size=10_000)
    return [digest_bytes(batch.serialize()) for table in tables for batch in table.combine_chunks().to_batches()]


def _digest_contents(value: Any, depth: int = 0) -> Any:
    """Return a digest of the arrays, data frames and containers in a dataset. A scalar is returned unchanged."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return digest_bytes(view_as_bytes(value))
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.memmap) and value.filename:
        return digest_files([Path(value.filename)])
    if isinstance(value, np.ndarray):
        return _digest_contents(value.tolist(), depth) if value.dtype.hasobject else digest_bytes(value.tobytes())
    if isinstance(value, Dataset) or (depth == 0 and hasattr(value, "__dict__")):
        attributes = [child for child in vars(value).values() if not isinstance(child, str | Path | int | float)]
        return _digest_contents(attributes, depth + 1)
    if isinstance(value, Mapping | list | tuple) and depth < _MAX_FINGERPRINT_DEPTH:
        children = value.values() if isinstance(value, Mapping) else value
        return digest_values([_digest_contents(child, depth + 1) for child in children])
    return value if isinstance(value, str | Path | int | float) else None
