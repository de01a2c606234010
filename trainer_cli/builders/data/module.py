"""Building a config's sources, preprocessing and loaders."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer_cli.builders.components import requires_data_spec, select_target_kind
from trainer_cli.builders.data import components
from trainer_cli.builders.data.sampling import attach_fold_samplers, attach_sampler
from trainer_cli.builders.data.sources import LazySources, is_source_class, resolve_source_entry
from trainer_cli.builders.data.validation_split import ValidationSplit
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.config.options import build_component
from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.data.batch import Batch, flatten_fields
from trainer_cli.data.collate import PaddingCollator
from trainer_cli.data.folds import MemberRows
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader, Placement
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.ops.base import BatchOp
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind, check_class_count
from trainer_cli.data.sources.base import Source, StreamSettings, list_op_columns
from trainer_cli.data.sources.dataset import DatasetSource
from trainer_cli.data.streams.iterable import IterableStream
from trainer_cli.data.tensor_specs import describe_inputs
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.errors import InputError
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs, generate_permutation

AnyLoader = IndexedLoader | StreamLoader
_MAX_STREAM_PREFIX_SAMPLES = 1000
# These bound the data that ops are fitted on.
_MAX_FIT_VALUES = 2**24
_MIN_FIT_SAMPLES = 256
_MAX_UNBATCHED_FIT_SAMPLES = 2000
_FIT_VALUES_PER_BATCH = 2**18


class DataModule:
    """A config's data. Sources are built and read only when they are first needed.

    `is_refit` means that the model trains on all rows of `data.train`, so that there is no validation split.
    """

    def __init__(self, config: TrainerConfig, group: ProcessGroup, is_refit: bool = False) -> None:
        self.config = config
        self.is_refit = is_refit
        self.group = group
        self.spec = DataSpec()
        with fork_global_rngs(config.train.seed):
            self.pipeline = components.build_pipeline(config.data)
            self.collator = components.build_collator(config, self.pipeline)
        self.validation_split = ValidationSplit(
            config, lambda: self.sources["train"], lambda: self.target_kind, is_refit
        )
        self._fingerprints: dict[str, str] = {}
        self._extra_fingerprints: dict[str, dict[str, str]] = {}
        self._source_loaders: dict[str, IndexedLoader] = {}  # Each covers all rows of one source.

    @property
    def float_dtype(self) -> torch.dtype:
        """The model's dtype, to which floating-point inputs are cast."""
        return self.collator.float_dtype

    @float_dtype.setter
    def float_dtype(self, dtype: torch.dtype) -> None:
        self.collator.float_dtype = dtype

    @cached_property
    def sources(self) -> LazySources:
        return LazySources(self.config.data.get_sources(), self.build_source)

    @property
    def split_names(self) -> list[str]:
        """The config's splits: `train`, `val` or `val/NAME`, and `test`."""
        names = list(self.config.data.get_sources())
        return ["train", "val", *names[1:]] if self.validation_split.holds_out and "train" in names else names

    def get_split_names(self, prefix: str) -> list[str]:
        """Return the splits named `prefix` or `prefix/NAME`."""
        return [split for split in self.split_names if prefix in (split, split.partition("/")[0])]

    def build_source(self, source_config: Component, split: str) -> Source:
        """Build the source for `split`. A user's dataset is wrapped in a `DatasetSource`."""
        source_config = resolve_source_entry(source_config, self.config)

        def call_factory() -> Any:
            with fork_global_rngs(derive_seed(self.config.train.seed, "source", split)):
                return build_component("source", source_config, f"data.{split.replace('/', '.')}")

        if is_source_class(source_config):
            source = call_factory()
            source.split_name = split
            source.bind_config(self.config)
        else:
            source = self.build_dataset_source(call_factory, source_config.options)
        if split == "train" and self.config.data.val_fraction and source.is_stream and not self.is_refit:
            source.set_validation_fraction(self.config.data.val_fraction, components.get_split_seed(self.config))
        return source

    def build_dataset_source(self, build_dataset: Callable[[], Any], options: dict[str, Any]) -> Source:
        """Return a source over the result of `build_dataset`. `options` identify it in the fingerprint."""
        has_sample_ops = any(not isinstance(stage.op, BatchOp) for stage in self.pipeline.ops)
        loss_option = self.config.task.options.get("loss")
        return DatasetSource(
            build_dataset,
            options,
            copy_items=has_sample_ops or self.collator.needs_raw_items,
            keep_raw_items=self.collator.needs_raw_items,
            needs_output_size=requires_data_spec(self.config),
            needs_class_counts=isinstance(loss_option, dict) and loss_option.get("weight") == "balanced",
        )

    @cached_property
    def target_kind(self) -> TargetKind:
        return select_target_kind(self.config, self.sources["train"])

    def get_fingerprint(self, split: str) -> str:
        """Return a string that changes whenever the samples of `split` do."""
        if split not in self.sources:  # It is held out from the training source.
            data = self.config.data
            settings: list[Any] = [data.val_fraction, components.get_split_seed(self.config)]
            if data.split != "auto":
                settings.append(data.model_dump()["split"])
            if data.folds:
                settings.append(data.folds)
            return digest_values(self.get_fingerprint("train"), *settings)
        if split not in self._fingerprints:
            self._fingerprints[split] = self.sources[split].fingerprint()
        return self._fingerprints[split]

    def get_fingerprints(self) -> dict[str, str]:
        """Return a fingerprint for each split, and under `split.option` for each extra file that a source reads."""
        fingerprints = {split: self.get_fingerprint(split) for split in self.split_names}
        for split in self.sources:
            fingerprints |= self._get_extra_fingerprints(split)
        return fingerprints

    def get_training_fingerprints(self) -> dict[str, str]:
        """Return the entries of `get_fingerprints` that describe the training source."""
        return {"train": self.get_fingerprint("train")} | self._get_extra_fingerprints("train")

    def _get_extra_fingerprints(self, split: str) -> dict[str, str]:
        if split not in self._extra_fingerprints:
            digests = self.sources[split].compute_extra_fingerprints()
            self._extra_fingerprints[split] = {f"{split}.{option}": digest for option, digest in digests.items()}
        return self._extra_fingerprints[split]

    def load_preprocessing(self, preprocessing: Preprocessing) -> None:
        """Use a saved model's preprocessing. Ops that it has no state for are fitted on the training split."""
        self.validation_split.load_preprocessing(preprocessing)
        self._set_spec(preprocessing.spec)
        self.pipeline.load_state_dict(preprocessing.ops)
        self.pipeline.fit(self._iterate_fit_batches)

    def fit_preprocessing(
        self, inherited_preprocessing: Preprocessing | None = None, allow_new_categories: bool = False
    ) -> None:
        """Fit the encoders and ops on the training split, reusing the valid ones of `inherited_preprocessing`.

        `allow_new_categories` means that the model accepts categories that `inherited_preprocessing` does not have.
        """
        if "train" not in self.sources:
            if requires_data_spec(self.config) and not inherited_preprocessing:
                raise InputError(
                    f"The config has no training data, from which model.type={self.config.model.type} derives its "
                    "sizes. Set data.train."
                )
            self.load_preprocessing(inherited_preprocessing or Preprocessing())
            return
        source = self.sources["train"]
        if source.is_stream:
            components.check_stream_options(self.config.data)
        spec = source.fit(self.validation_split.split.training, self.target_kind)
        spec = spec.replace(fold_count=self.config.data.folds)
        components.check_category_codes_preserved(self.pipeline, spec)
        if inherited_preprocessing:
            spec = spec.inherit_encoders(inherited_preprocessing.spec, allow_new_categories)
            self.pipeline.load_state_dict(inherited_preprocessing.ops, fitted_only=True)
        if op_columns := {name.casefold() for name in list_op_columns(self.config)}:
            context_columns = [name for name in spec.get_used_columns() if name.casefold() not in op_columns]
            spec = spec.replace(text_context_columns=context_columns)
        if source.is_table:
            check_class_count(spec)
        self._set_spec(spec.replace(field_specs=source.get_field_specs(spec)))
        self.pipeline.fit(self._iterate_fit_batches)
        first_batch = self.build_indexed_loader("train").get_first_batch(1)
        if not spec.tensors:  # A source declares them if its task reshapes a batch before it calls the model.
            self._record_input_tensors(first_batch)

    def _set_spec(self, spec: DataSpec) -> None:
        self.spec = spec
        self.collator.field_specs = spec.field_specs
        self.pipeline.set_field_specs(spec.field_specs)

    def _record_input_tensors(self, batch: Batch) -> None:
        has_padding_op = any(getattr(stage.op, "pads_sequences", False) for stage in self.pipeline.ops)
        is_padded = has_padding_op or isinstance(self.collator, PaddingCollator)
        tensors = []
        for tensor in describe_inputs(batch):
            dynamic_axes = (1,) if is_padded else self.spec.get_field_spec(tensor.name).dynamic_axes
            shape = tuple(None if axis in dynamic_axes else size for axis, size in enumerate(tensor.shape))
            tensors.append(tensor.model_copy(update={"shape": shape}))
        self.spec = self.spec.replace(tensors=tensors, has_input="input" in batch)

    def build_loader(self, split: str) -> AnyLoader:
        """Return the training loader for `train`, and an evaluation loader for any other split."""
        if split == "train":
            return self.to_training_loader(self.build_evaluation_loader(split, is_for_training=True))
        return self.build_evaluation_loader(split)

    def build_evaluation_loader(self, split: str, is_for_training: bool = False) -> AnyLoader:
        """Return a loader over all of `split`. With `is_for_training`, a stream shuffles as it does in training."""
        source_name = split if split in self.sources else "train"
        if split not in self.split_names or not self.sources[source_name].is_stream:
            return self.build_indexed_loader(split)
        self._source_loaders.pop(source_name, None)  # The stream's sample is no longer needed.
        return self._build_stream_loader(self.sources[source_name], is_for_training, is_held_out=source_name != split)

    def build_source_loader(self, source: Source, is_for_training: bool = False) -> AnyLoader:
        """Return a loader over a source that is not one of the config's, with the fitted preprocessing."""
        if source.is_stream:
            return self._build_stream_loader(source, is_for_training)
        return self.build_rows_loader(source.load(self.spec))

    def _build_stream_loader(self, source: Source, is_training: bool, is_held_out: bool = False) -> StreamLoader:
        data = self.config.data
        seed = self.config.train.seed
        if self.validation_split.method:
            source.set_split_method(self.validation_split.method)
        stream = source.build_stream(
            self.spec, StreamSettings(seed, data.batch_size, is_training, is_held_out, data.shuffle)
        )
        return StreamLoader(
            stream,
            self.pipeline,
            data.batch_size,
            self.collator,
            self._get_placement(),
            seed=seed,
            workers=data.workers,
            float_dtype=self.float_dtype,
        )

    def _get_placement(self) -> Placement:
        return Placement(self.group.device, self.group.rank, self.group.size)

    def check_stream_determinism(self, loader: Loader) -> None:
        """Raise `InputError` if an iterable dataset differs between ranks. Warn if it differs between reads."""
        if not (isinstance(loader, StreamLoader) and isinstance(loader.stream, IterableStream)):
            return
        stream = loader.stream
        digest = stream.digest_first_chunk()
        if len(set(self.group.all_gather_object(digest))) > 1:
            raise InputError(
                f"{stream.name} yields different samples in each process. The trainer splits each batch across "
                "processes itself, so the dataset must not shard by rank or use an unseeded random generator."
            )
        if stream.digest_first_chunk() != digest:
            log.warning(
                f"{stream.name} yields different samples each time that it is read, so a resume cannot be "
                "exact. Seed its random generator."
            )

    def build_indexed_loader(self, split: str) -> IndexedLoader:
        """Return a random-access evaluation loader over `split`. For a stream, it covers a bounded sample."""
        if split not in self.split_names:
            key = "data.val or data.val_fraction" if split == "val" else f"data.{split}"
            raise InputError(f"The config has no {'validation' if split == 'val' else split} data. Set {key}.")
        source_name = split if split in self.sources else "train"
        source = self.sources[source_name]
        if source.is_stream and source_name != split:
            stream_loader = self._build_stream_loader(source, is_training=False, is_held_out=True)
            return stream_loader.create_prefix_loader(_MAX_STREAM_PREFIX_SAMPLES)
        row_indices = None
        if source_name == "train" and self.validation_split.holds_out and not source.is_stream:
            row_split = self.validation_split.split
            row_indices = torch.from_numpy(row_split.held_out if split == "val" else row_split.training)
            _ = self.validation_split.time_series  # Loading the source frees the columns that it is computed from.
        if source_name not in self._source_loaders:
            self._source_loaders[source_name] = self.build_rows_loader(source.load(self.spec))
            self.validation_split.release_population()
        loader = self._source_loaders[source_name]
        loader.source.float_dtype = self.float_dtype
        if split == "val" and row_indices is not None:
            loader = replace(loader, time_split=self.validation_split.summarize_time_split(loader.source))
        fold_count = self.config.data.folds
        if split == "val" and fold_count:
            member_rows = MemberRows(loader.source, self.validation_split.folds)
            batch_size = loader.batch_size * fold_count
            return replace(loader, source=member_rows, rows=member_rows.get_held_out_indices(), batch_size=batch_size)
        if row_indices is not None:
            select_samples = loader.source.select_held_out_samples if split == "val" else loader.source.select_samples
            split_rows, row_indices = select_samples(row_indices)
            loader = replace(loader, source=split_rows)
            if not len(row_indices):
                raise InputError(
                    f"data.val_fraction={self.config.data.val_fraction} leaves no usable samples for the {split} split."
                )
        return replace(loader, rows=row_indices)

    def build_rows_loader(self, rows: Rows) -> IndexedLoader:
        """Return a loader over `rows` for evaluation or prediction. Raise `InputError` if there are none."""
        data = self.config.data
        if not len(rows):
            raise InputError(f"The data contains no samples: the source returned an empty {type(rows).__name__}.")
        rows, pipeline = rows.cache_decoded(self.pipeline, ops_may_change=any(data.callbacks.values()))
        if self.group.device.type == "cuda" and not (pipeline.split_ops(rows)[0] or self.collator.needs_raw_items):
            rows.cache_on_device(self.group.device)
        rows.float_dtype = self.float_dtype
        return IndexedLoader(
            rows,
            pipeline,
            data.batch_size,
            collator=self.collator,
            placement=self._get_placement(),
            workers=data.workers,
            seed=self.config.train.seed,
        )

    def to_training_loader(self, loader: Any) -> Any:
        """Return a training copy of `loader`, with the config's sampler, folds, `repeat` and `drop_last` applied."""
        min_batch_size = loader.batch_size if self.config.data.drop_last else 1
        if not isinstance(loader, StreamLoader):
            training_loader = self._source_loaders.get("train")
            is_training_source = training_loader is not None and loader.source is training_loader.source
            if self.config.data.folds and is_training_source:
                loader = attach_fold_samplers(loader, self.config, self.validation_split.folds)
            else:
                loader = attach_sampler(loader, self.config)
        return replace(loader, training=True, min_batch_size=min_batch_size)

    def _iterate_fit_batches(self, preceding_ops: Pipeline) -> Iterator[Batch]:
        """Yield the training samples after `preceding_ops`. For a large split, yield a seeded subset."""
        loader = self.build_indexed_loader("train").create_sequential_loader()
        loader = replace(
            loader, pipeline=Pipeline(stage for stage in preceding_ops.ops if stage in loader.pipeline.ops)
        )
        fields = flatten_fields(loader.get_first_batch(1)).values()
        values_per_sample = max(1, sum(value.numel() for value in fields if isinstance(value, Tensor)))
        if loader.source.reads_per_sample:
            max_samples = _MAX_UNBATCHED_FIT_SAMPLES
        else:
            max_samples = max(_MIN_FIT_SAMPLES, _MAX_FIT_VALUES // values_per_sample)
        indices = generate_permutation(loader.sample_count, self.config.train.seed, "fit")[:max_samples].sort().values
        batch_size = max(1, _FIT_VALUES_PER_BATCH // values_per_sample)
        yield from replace(loader, rows=loader.get_row_indices()[indices], batch_size=batch_size)
