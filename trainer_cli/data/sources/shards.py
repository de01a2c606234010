"""The `shards` source, which streams data from many files."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field

from trainer_cli.config.schema import Component, Count, GroupSplit, SplitChoice, SplitMethod, TrainerConfig
from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.data.images import FitMode
from trainer_cli.data.loaders.stream import Stream
from trainer_cli.data.ops.base import Size
from trainer_cli.data.rows import ArrayRows, Rows, SubsetRows
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source, StreamSettings, download_path_options, list_op_columns
from trainer_cli.data.splits import Population
from trainer_cli.data.streams.shard_files import ShardFile, compute_shard_fingerprints, find_shards, run_in_background
from trainer_cli.data.streams.shard_order import Shard, ShardSlice, ShardStream, ShardValidationSplit, count_slice_rows
from trainer_cli.data.streams.shard_reader import ShardReader, create_shard_reader, get_option_type, list_reader_types
from trainer_cli.data.tables.options import MissingValuesOption
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log, set_terminal_log_level

T = TypeVar("T")

if TYPE_CHECKING:
    ColumnsOption = dict[str, Any]
else:
    ColumnsOption = get_option_type("columns")

# Preprocessing is fitted on a sample within these limits.
_MAX_FITTING_SAMPLES = 100_000
_MAX_FITTING_BYTES = 2**26
_MAX_FITTING_DOWNLOAD_BYTES = 2**29
_MIN_FITTING_SHARDS = 4
_MAX_FITTING_SHARDS = 32
_MIN_FITTING_SLICES = 32
_UNSEEN_CLASS_COUNT = 0.5  # The count of a class in `classes` that the fitting sample does not contain.
_MAX_FINGERPRINTS = 1000


@declare_capabilities(Capability.BUILT_IN)
class ShardSource(Source):
    """Parquet, JSON Lines or WebDataset tar files, local or at a URL. `mix` shards are shuffled together.

    Tables take the options of `table`. In a tar file, `input` and `target` are suffixes, and images take the options
    of `image_folder`. `classes` lists all labels, if some are too rare to be in the fitting sample.
    """

    path_options = ("path", "columns.*.root")
    is_stream = True

    def __init__(
        self,
        path: Path,
        target: str | Annotated[list[str], Field(min_length=1)] | None = None,
        mix: Count = 16,
        classes: list[int] | list[str] | None = None,
        features: list[str] | None = None,
        columns: ColumnsOption | None = None,
        keep: list[str] | None = None,
        weight: str | None = None,
        label_separator: Annotated[str, Field(min_length=1)] | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        label_case: Literal["keep", "ignore"] | None = None,
        input: str | None = None,
        size: Size | None = None,
        fit: FitMode = "crop",
        channels: Literal[1, 3] = 3,
        missing_values: MissingValuesOption | None = None,
    ) -> None:
        self.path = path
        self._shards_per_block = mix
        self._classes = classes
        self._reader_options = {
            "target": target,
            "features": features,
            "columns": columns,
            "keep": keep,
            "weight": weight,
            "label_separator": label_separator,
            "decimal": decimal,
            "day_first": day_first,
            "label_case": label_case,
            "missing_values": missing_values,
            "input": input,
            "size": size,
            "fit": fit,
            "channels": channels,
        }
        self._validation_fraction = 0.0
        self._split_seed = 0
        self._split_method: SplitMethod = "random"
        self._open_shards: dict[ShardFile, Future[Shard]] = {}
        self._has_logged_unlabelled_rows = False

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
        """Return `options` with all paths but `path` downloaded, and the columns that ops read added to `keep`."""
        resolved_options = download_path_options(
            options, [pattern for pattern in cls.path_options if pattern != "path"]
        )
        return resolved_options | {"keep": [*(options.get("keep") or []), *list_op_columns(config)]}

    @classmethod
    def get_file_source_config(cls, source_config: Component, spec: DataSpec) -> Component:
        # A table reader accepts any spec, so it is checked last.
        for reader_type in sorted(list_reader_types(), key=lambda reader_type: reader_type.is_table):
            if file_source_config := reader_type.get_file_source_config(source_config.options, spec):
                return file_source_config
        return source_config

    @cached_property
    def files(self) -> list[ShardFile]:
        """The shards at `path`, which all have the same format."""
        return find_shards(self.path)

    @cached_property
    def _reader(self) -> ShardReader:
        return create_shard_reader(str(self.files[0].format), self.path, self._reader_options)

    @property
    def is_table(self) -> bool:  # type: ignore[override]
        return self._reader.is_table

    def fingerprint(self) -> str:
        return digest_values([file.name for file in self.files])

    def compute_extra_fingerprints(self) -> dict[str, str]:
        """Return a digest for each shard or, above `_MAX_FINGERPRINTS` shards, for each range of shards."""
        digests = compute_shard_fingerprints(self.files)
        range_size = math.ceil(len(self.files) / _MAX_FINGERPRINTS)
        fingerprints = {}
        for start in range(0, len(self.files), range_size):
            files = self.files[start : start + range_size]
            key = files[0].name if len(files) == 1 else f"{files[0].name} to {files[-1].name}"
            fingerprints[key] = digest_values(digests[start : start + range_size])[:16]
        return fingerprints

    def set_validation_fraction(self, fraction: float, seed: int) -> None:
        self._validation_fraction = fraction
        self._split_seed = seed

    def set_split_method(self, method: SplitMethod) -> None:
        self._split_method = method

    @cached_property
    def _validation_split(self) -> ShardValidationSplit:
        return ShardValidationSplit(self.files, self._validation_fraction, self._split_seed)

    @property
    def _splits_by_key(self) -> bool:
        """Whether validation rows are selected by a hash of their columns, and not by their position."""
        return bool(self._validation_fraction) and self._split_method not in ("random", "stratified")

    @cached_property
    def fitting_sample(self) -> tuple[Source, int]:
        """A source of training samples from evenly spaced shards, and the estimated total of training samples."""
        total_bytes = sum(file.size for file in self.files)
        shards = self._open_fitting_shards(total_bytes)
        training_slices = [(shard, self._validation_split.select_rows(shard, False)) for shard in shards]
        row_count = count_slice_rows(training_slices)
        if not row_count:
            raise InputError(f"The shards of {self.path} contain no samples.")
        opened_bytes = sum(shard.file.size for shard in shards)
        fraction = min(1, _MAX_FITTING_SAMPLES / row_count, _MAX_FITTING_BYTES / opened_bytes if self.is_table else 1)
        source = self._read_slices(_subsample_slices(training_slices, fraction), self._parse_source)
        if len(shards) == len(self.files):
            return source, row_count
        return source, round(sum(map(len, shards)) * total_bytes / opened_bytes * (1 - self._validation_fraction))

    def _open_fitting_shards(self, total_bytes: int) -> list[Shard]:
        max_download_count = _MAX_FITTING_DOWNLOAD_BYTES * len(self.files) // max(1, total_bytes)
        shard_count = min(max(max_download_count, _MIN_FITTING_SHARDS), _MAX_FITTING_SHARDS, len(self.files))
        indices = np.unique(np.linspace(0, len(self.files) - 1, shard_count).round().astype(int))
        files = [self.files[index] for index in indices]
        self._open_shards = {file: run_in_background(self._reader.open_shard, file) for file in files}
        return [future.result() for future in self._open_shards.values()]

    def _parse_source(self, source: Source) -> Source:
        self._reader.parse_source(source)
        return source

    def population(self, target_kind: TargetKind) -> Population:
        return self.fitting_sample[0].population(target_kind)

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        choice = self.fitting_sample[0].choose_split(target_kind)
        return choice.stream_choice or choice

    def has_multi_label_targets(self, has_binary_loss: bool) -> bool:
        return self._reader.has_multi_label_targets(has_binary_loss)

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        source, sample_count = self.fitting_sample
        self._warn_if_sorted_by_class(source.population(target_kind))
        source.set_split_method(self._split_method)
        if self.is_table and self._splits_by_key:
            # The split keys depend on the columns that the spec uses, so a preliminary fit determines those.
            with set_terminal_log_level(logging.ERROR):
                training_rows = np.flatnonzero(~self._get_held_out_mask(source, source.fit(training_rows, target_kind)))
        spec = source.fit(training_rows, target_kind).replace(sample_count=sample_count)
        return self._apply_configured_classes(spec)

    def _apply_configured_classes(self, spec: DataSpec) -> DataSpec:
        encoder = spec.get_target_encoder(ClassLabels)
        if not self._classes or not encoder:
            return spec
        class_names = [str(label) for label in self._classes]
        counts = dict(zip(map(str, encoder.classes), encoder.counts or (), strict=False))
        if unlisted_names := [name for name, count in counts.items() if count and name not in class_names]:
            raise InputError(f"{self.path} has labels missing from `classes`: {format_truncated_list(unlisted_names)}.")
        class_counts = [counts.get(name) or _UNSEEN_CLASS_COUNT for name in class_names]
        encoder = encoder.model_copy(update={"classes": self._classes, "counts": class_counts})
        return spec.replace(targets={next(iter(spec.targets)): encoder})

    def _warn_if_sorted_by_class(self, population: Population) -> None:
        class_indices = population.get_class_indices() if len(self.files) > self._shards_per_block else None
        if class_indices is None or len(class_indices) <= 100 or not class_indices.any():
            return
        change_rate_if_shuffled = 1 - np.square(np.bincount(class_indices) / len(class_indices)).sum()
        if (class_indices[1:] != class_indices[:-1]).mean() < change_rate_if_shuffled / 5:
            log.warning(
                f"The shards of {self.path} are sorted by class, and only mix={self._shards_per_block} are "
                "shuffled together. Increase the source's `mix`, or shuffle the samples before you write them."
            )

    def load(self, spec: DataSpec) -> Rows:
        with set_terminal_log_level():
            return self._load_rows(self.fitting_sample[0], spec, is_held_out=False, row_offset=0)

    def _get_held_out_mask(self, source: Source, spec: DataSpec) -> np.ndarray:
        columns = [self._split_method.group] if isinstance(self._split_method, GroupSplit) else spec.get_used_columns()
        return self._validation_split.get_held_out_mask(self._reader.compute_split_keys(source, spec, columns))

    def _load_rows(self, source: Source, spec: DataSpec, is_held_out: bool, row_offset: int) -> Rows:
        if not (self.is_table and self._splits_by_key):
            return _offset_row_ids(source.load(spec), row_offset)
        indices = torch.from_numpy(np.flatnonzero(self._get_held_out_mask(source, spec) == is_held_out))
        return SubsetRows(_offset_row_ids(source.load(spec), row_offset), indices)

    def build_stream(self, spec: DataSpec, settings: StreamSettings) -> Stream:
        files = self.files
        select_rows: Callable[[Shard], np.ndarray] = _select_all_rows
        if not self._splits_by_key:  # With keys, a held-out group can have rows in any shard.
            select_rows = partial(self._validation_split.select_rows, is_held_out=settings.is_held_out)
            if settings.is_held_out:
                files = [file for file in files if file.name in self._validation_split.shard_names]
        read_round = partial(self._read_round, spec, settings.is_held_out)
        seed = settings.seed if settings.shuffle else None
        stream = ShardStream(files, self._reader.open_shard, select_rows, read_round, self._shards_per_block, seed)
        # The fitting sample is released, and its open shards are transferred to the stream.
        vars(self).pop("fitting_sample", None)
        stream.open_shards = self._open_shards
        self._open_shards = {}
        if settings.is_held_out and spec.sample_count:
            stream.sample_count = round(spec.sample_count / (1 / self._validation_fraction - 1)) or 1
        elif settings.is_training and spec.sample_count:
            stream.sample_count = spec.sample_count
        else:
            stream.sample_count = stream.estimate_sample_count()
        return stream

    def _read_round(self, spec: DataSpec, is_held_out: bool, slices: list[ShardSlice], row_offset: int) -> Rows:
        def load_source(source: Source) -> tuple[Rows, int]:
            self._reader.check_slices(source, slices, spec)
            unlabelled_count = self._reader.count_unlabelled_rows(source, spec)
            return self._load_rows(source, spec, is_held_out, row_offset), unlabelled_count

        rows, unlabelled_count = self._read_slices(slices, load_source)
        if unlabelled_count and not self._has_logged_unlabelled_rows:
            self._has_logged_unlabelled_rows = True
            log.info(
                f"Skipping the rows of {self.path} that have no target: {unlabelled_count:,} of "
                f"{count_slice_rows(slices):,} so far."
            )
        return rows

    def _read_slices(self, slices: list[ShardSlice], read_source: Callable[[Source], T]) -> T:
        """Apply `read_source` to a source of all `slices`. On an error, retry each one to name the invalid shard."""
        with set_terminal_log_level():
            try:
                return read_source(self._reader.build_source(slices, str(self.path)))
            except InputError as error:
                for shard, indices in slices:
                    try:
                        read_source(self._reader.build_source([(shard, indices)], "the shard"))
                    except InputError as shard_error:
                        raise self._attribute_error_to_shard(shard_error, shard, int(indices[0])) from None
                raise InputError(self._reader.replace_temporary_paths(str(error), "a shard")) from None

    def _attribute_error_to_shard(self, error: InputError, shard: Shard, first_row: int) -> InputError:
        if shard.file.location in str(error):
            return error
        location = shard.file.location
        if self.is_table and first_row:
            location += f" (row numbers exclude its first {first_row:,} rows)"
        message = self._reader.replace_temporary_paths(str(error), shard.file.name)
        if " label" in message:
            message += " Preprocessing is fitted on a sample, so list all labels in `classes`."
        return InputError(f"In {location}: {message}")

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        def read_round(slices: list[ShardSlice], row_offset: int) -> Any:
            return self._read_slices(
                slices, lambda source: [_offset_row_ids(rows, row_offset) for rows in source.load_unlabelled_rows(spec)]
            )

        open_shard = self._reader.open_shard
        stream = ShardStream(self.files, open_shard, _select_all_rows, read_round, self._shards_per_block, None)
        for chunk in stream.iterate_chunks(0, is_training=False):
            yield from chunk.rows  # type: ignore[misc]


def _subsample_slices(slices: list[ShardSlice], fraction: float) -> list[ShardSlice]:
    """Return about `fraction` of each slice, as ranges of consecutive rows that are evenly spaced in it."""
    ranges_per_slice = 1 if fraction == 1 else math.ceil(_MIN_FITTING_SLICES / len(slices))
    return [
        (shard, row_range[: max(1, round(fraction * len(row_range)))])
        for shard, indices in slices
        for row_range in np.array_split(indices, ranges_per_slice)
        if len(row_range)
    ]


def _select_all_rows(shard: Shard) -> np.ndarray:
    return np.arange(len(shard))


def _offset_row_ids(rows: Rows, offset: int) -> Rows:
    """Add `offset` to a table's row ids in place, so that they are consecutive across all shards."""
    if isinstance(rows, ArrayRows):
        rows.arrays["id"] = rows.arrays["id"] + offset
    return rows
