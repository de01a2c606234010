"""The interface that every data source implements."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trainer_cli import registry
from trainer_cli.config.merging import find_matching_keys
from trainer_cli.config.schema import Component, SplitChoice, SplitMethod, TrainerConfig
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.item_formats import ItemFormat, build_generic_format
from trainer_cli.data.loaders.stream import Stream
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.splits import Population
from trainer_cli.data.target_similarity import compute_duplicate_fraction, has_many_duplicates
from trainer_cli.errors import InputError
from trainer_cli.storage.transfers import download_if_remote
from trainer_cli.utils.urls import is_url


@dataclass(frozen=True)
class StreamSettings:
    """The arguments of `Source.build_stream`."""

    seed: int
    batch_size: int
    is_training: bool = False
    is_held_out: bool = False  # Whether to yield the samples that `set_validation_fraction` holds out.
    shuffle: bool = False


class Source(ABC):
    """A reader of data files. Its constructor must read nothing, because `--input` replaces its `path` option.

    Attributes:
        path_options: The options that locate data which the fingerprints cover, as dotted paths in which `*` matches
            any key. A URL in one of them is downloaded. For a built-in source they may change on resume, and the
            value must be a literal, because config comparison reads it without importing the class.
        file_options: The options that describe one particular file. They are reset when `path` is replaced.
        is_table: Whether samples are rows with named columns.
        is_stream: Whether the data has no random access. `population`, `fit` and `load` then cover a bounded sample,
            and `build_stream` yields all of it.
        supports_folds: Whether `data.folds` can cross-validate on this source.
        split_defines_samples: Whether the samples of `population` depend on the split method.
        selects_unseen_rows: Whether `load`, for any split but `train`, takes targets only from rows that the model has
            not trained on. Such a file may repeat training rows as context, and its samples are not its `population`.
        split_name: The split that the source was built for, such as `train` or `input`. It is set after construction.
    """

    path_options: ClassVar[tuple[str, ...]] = ()
    file_options: ClassVar[tuple[str, ...]] = ()
    is_table = False
    is_stream = False
    supports_folds = True
    split_defines_samples = False
    selects_unseen_rows = False
    split_name = "train"

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
        """Return the options to construct the source with, given its configured `options`.

        The default replaces each URL in `path_options` with a local copy. Override it to derive options from other
        sections of `config`. The result is not saved.
        """
        return download_path_options(options, cls.path_options)

    def bind_config(self, config: TrainerConfig) -> None:  # noqa: B027
        """Receive the config after construction, to read settings of other sections that are not source options."""

    @classmethod
    def normalizes_inputs(cls, options: Mapping[str, Any]) -> bool:
        """Return whether a source with `options` standardizes `input` itself, which makes a default `normalize` op
        redundant.
        """
        return False

    @classmethod
    def get_file_source_config(cls, source_config: Component, spec: DataSpec) -> Component:
        """Return the config of the source that reads ordinary files or in-memory items for a model with `spec`.

        It differs from `source_config` only for a source that reads a container format, or combines other sources.
        """
        return source_config

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        """Return the specs of the fields that this source's samples have under the fitted `spec`, by dotted key.

        The default covers the tensors that the encoders declare. `resolve_field_spec` has defaults for other fields.
        """
        return spec.get_extra_input_specs()

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a string that changes whenever the data does."""

    def compute_extra_fingerprints(self) -> dict[str, str]:
        """Return a digest of each additional file that the source may read, keyed by the option that names it."""
        return {}

    @abstractmethod
    def population(self, target_kind: TargetKind) -> Population:
        """Return the sample count, and the per-sample attributes that a splitter may use."""

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        """Return the split method that `data.split: auto` resolves to for this data."""
        population = self.population(target_kind)
        if compute_keys := population.near_duplicate_keys or population.duplicate_keys:
            duplicate_keys = compute_keys()
            if has_many_duplicates(duplicate_keys):
                return SplitChoice(
                    "near_duplicates" if population.near_duplicate_keys else "copies",
                    f"{compute_duplicate_fraction(duplicate_keys):.0%} of the samples are duplicates",
                )
        has_classes = target_kind == "classes" and population.get_class_indices() is not None
        return SplitChoice("stratified" if has_classes else "random")

    def set_split_method(self, method: SplitMethod) -> None:  # noqa: B027
        """Receive the split method. It is called before `population` and `fit`, and only if rows are held out."""

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        """Return whether the targets can only be multi-label, although the config's task is classification."""
        return False

    @abstractmethod
    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        """Return the fitted encoders. Statistics must come only from the row indices in `training_rows`."""

    @abstractmethod
    def load(self, spec: DataSpec) -> Rows:
        """Return all samples with their targets, encoded according to `spec`."""

    def set_validation_fraction(self, fraction: float, seed: int) -> None:
        """Configure a stream to hold out `fraction` of its samples. Raises `InputError` if it cannot be split."""
        raise InputError(
            f"data.val_fraction={fraction} cannot split an IterableDataset. Set data.val to a second dataset instead."
        )

    def build_stream(self, spec: DataSpec, settings: StreamSettings) -> Stream:
        """Return the stream of all samples. A source that sets `is_stream` must override it."""
        raise NotImplementedError

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        """Yield the samples to predict on, in order and in chunks that fit in memory. They need no targets."""
        yield self.load(spec)

    def count_histogram_bins(self, spec: DataSpec) -> dict[str, np.ndarray]:
        """Return the number of samples in each bin of each of `spec.histograms`. They need no targets."""
        raise InputError(f"`drift` needs a table, but {type(self).__name__} has no `count_histogram_bins` method.")

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        """Return samples built from in-memory `items`, for `Model.predict_raw`."""
        raise InputError(f"{type(self).__name__} has no `from_items` method, so it can only read files.")

    def get_item_format(self, spec: DataSpec) -> ItemFormat:
        """Return how a request to `trainer serve` encodes the items of `from_items`. The default is numeric arrays."""
        return build_generic_format(spec)


def download_path_options(options: Mapping[str, Any], patterns: Iterable[str]) -> dict[str, Any]:
    """Return a copy of `options` in which each URL at one of the dotted `patterns` is replaced by a local path."""
    local_options = copy.deepcopy(dict(options))
    for pattern in patterns:
        for parent, key in find_matching_keys(local_options, pattern):
            if is_url(parent[key]):
                parent[key] = str(download_if_remote(parent[key]))
    return local_options


def list_op_columns(config: TrainerConfig) -> list[str]:
    """Return the table columns whose raw text `data.ops` read. An op lists the options that name them in
    `column_options`.
    """
    column_names: list[str] = []
    for op_config in config.data.ops:
        op_factory = registry.resolve_component("op", op_config.type)
        for option_name in getattr(op_factory, "column_options", ()):
            value = op_config.options[option_name]
            column_names += [value] if isinstance(value, str) else value
    return column_names
