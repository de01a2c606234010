"""A model with its preprocessing, ready for evaluation, prediction and export."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer_cli.builders.data.sources import is_source_class
from trainer_cli.builders.model import ModelContext, load_saved_model, restore_saved_state
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.checkpoint.refit import find_validated_checkpoint
from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.data.batch import Batch, move_to_device
from trainer_cli.data.collate import PaddingCollator
from trainer_cli.data.encoders.base import IdentityEncoder
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import TensorSpec
from trainer_cli.data.sources.base import Source
from trainer_cli.data.streams.shard_files import contains_shards
from trainer_cli.data.tensor_specs import describe_inputs, describe_tensors
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.non_finite import find_non_finite_rows
from trainer_cli.errors import InputError
from trainer_cli.inference.session import InferenceSession, get_inference_batch_size, open_session
from trainer_cli.inference.signature import build_example_batch
from trainer_cli.registry import resolve_component
from trainer_cli.state.state_map import StateMap
from trainer_cli.storage.paths import to_path
from trainer_cli.tasks.model_call import record_to_dict
from trainer_cli.utils.randomness import fork_global_rngs

if TYPE_CHECKING:
    from trainer_cli.inference.prediction.predictor import Predictor


class LoadedModel:
    """A model, its task and its data pipeline. It builds no optimizer, and changes no setting of the process.

    `state` is None unless a config describes the model, so that it could be rebuilt. `saved` is the checkpoint or
    bundle that the weights came from, if any. `lock` serializes inference from several threads.
    """

    def __init__(
        self,
        model_context: ModelContext,
        state: StateMap | None = None,
        saved_model: SavedModel | None = None,
        trust_code: bool = True,
    ) -> None:
        self.model_context = model_context
        self.state = state
        self.saved_model = saved_model
        self.lock = threading.RLock()
        self._trust_code = trust_code
        self._session: InferenceSession | None = None
        self._predictor: Predictor | None = None
        # Building a source takes as long as one prediction, so it is cached with the config that it came from.
        self._item_source: tuple[TrainerConfig, Source] | None = None

    @classmethod
    def from_saved(cls, saved_model: SavedModel, config: TrainerConfig, group: ProcessGroup, trust_code: bool) -> Self:
        """Build the model that `config` describes, with the weights and preprocessing of `saved_model`."""
        model_context, state = load_saved_model(saved_model, config, group, trust_code)
        return cls(model_context, state, saved_model, trust_code)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def load_checkpoint(self, saved_model: SavedModel) -> None:
        """Load the weights and attributes of another checkpoint of the same run."""
        assert self.state
        restore_saved_state(self.model_context, self.state, saved_model, self._trust_code)
        self.saved_model = saved_model

    @property
    def name(self) -> str:
        """The checkpoint, bundle or weights file that the model was loaded from."""
        return self.saved_model.name if self.saved_model else str(self.model_context.config.train.init_model_path)

    @cached_property
    def validated_model(self) -> LoadedModel | None:
        """For a refitted model, the one whose validation it inherits, or None if that is not available."""
        validated_checkpoint = find_validated_checkpoint(self.saved_model) if self.saved_model else None
        if validated_checkpoint is None:
            return None
        context = self.model_context
        return type(self).from_saved(validated_checkpoint, context.config, context.data.group, self._trust_code)

    @property
    def predictor(self) -> Predictor:
        """The task's predictor. It is built on first use, and again only if the task is replaced."""
        from trainer_cli.inference.prediction.predictor import Predictor

        with self.lock:
            forward_pass = self.model_context.forward_pass
            if self._predictor is None or self._predictor.forward_pass is not forward_pass:
                self._predictor = forward_pass.task.build_predictor(self) or Predictor(self)
            return self._predictor

    @contextmanager
    def open_shared_session(self, sample_loader: IndexedLoader | None = None) -> Iterator[InferenceSession]:
        """Open a session that all inference reuses until the block ends, or yield the one that is already open."""
        stack = ExitStack()
        with self.lock:
            if self._session is None:
                self._session = stack.enter_context(open_session(self.model_context, sample_loader))
                stack.callback(setattr, self, "_session", None)
            session = self._session
        try:
            yield session
        finally:
            with self.lock:
                stack.close()

    def compute_outputs(self, batch: Batch) -> Any:
        """Return the model's raw outputs for one batch, in evaluation mode."""
        with self.lock, self.open_shared_session() as session:
            return session.compute_outputs(batch)

    def iterate_outputs(self, loader: IndexedLoader, unbatched: bool = False) -> Iterator[tuple[Batch, Any]]:
        """Yield each batch of `loader` with the model's raw outputs. `unbatched` forces a batch size of 1."""
        # A custom collate function may reorder or drop samples. At batch size 1, outputs stay aligned with their ids.
        unbatched = unbatched or loader.collator.needs_raw_items
        # For a single batch, selecting speed-ups takes longer than it saves.
        should_optimize = not unbatched and loader.sample_count > get_inference_batch_size(self.model_context)
        with self.lock, self.open_shared_session(loader if should_optimize else None) as session:
            for batch in replace(loader, batch_size=1 if unbatched else session.batch_size):
                if not unbatched or len(batch["id"]):
                    yield batch, session.compute_outputs(batch)

    def iterate_validated_outputs(self, rows: Rows) -> Iterator[tuple[Batch, Any]]:
        """Yield each batch of `rows` with its outputs. Raise `InputError` at a sample with a non-finite output."""
        loader = self.build_rows_loader(rows)
        for batch, outputs in self.iterate_outputs(loader, unbatched=self._has_outputs_per_position(loader)):
            if isinstance(outputs, Tensor) and outputs.ndim:
                is_non_finite = find_non_finite_rows(outputs)
                if is_non_finite.any():
                    sample_id = batch["id"][int(is_non_finite.nonzero()[0])]
                    raise InputError(f"The model's outputs are not finite for sample {sample_id}. Check its values.")
            yield batch, outputs

    def _has_outputs_per_position(self, loader: IndexedLoader) -> bool:
        """Return whether an output may depend on the sequence length, so that in a batch it would include padding."""
        if not (isinstance(loader.collator, PaddingCollator) and len(loader)):
            return False
        batch = loader.get_first_batch(1)
        if "lengths" not in batch:
            return False
        length = int(batch["lengths"][0])
        outputs = tree_leaves(record_to_dict(self.compute_outputs(batch)))
        return any(length in output.shape[1:] for output in outputs if isinstance(output, Tensor))

    def build_rows_loader(self, rows: Rows) -> IndexedLoader:
        """Return a loader of `rows`. Raise `InputError` if they are arrays whose shape differs from training."""
        data = self.model_context.data
        loader = data.build_rows_loader(rows)
        is_single_array = data.spec.get_input_encoders(IdentityEncoder) and len(data.spec.tensors) == 1
        if is_single_array and not any(data.config.data.callbacks.values()):
            _check_sample_shape(tuple(loader.get_first_batch(1)["input"].shape[1:]), data.spec.tensors[0].shape[1:])
        return loader

    def build_source_loader(self, source: Source) -> IndexedLoader | StreamLoader:
        """Return a loader of the labelled samples of `source`."""
        data = self.model_context.data
        return data.build_source_loader(source) if source.is_stream else self.build_rows_loader(source.load(data.spec))

    @property
    def reads_files(self) -> bool:
        """Whether the model's data came from a `Source`, which can then read other files in the same way."""
        source_configs = list(self.model_context.config.data.get_sources().values())
        return bool(source_configs) and is_source_class(source_configs[0])

    def get_source_config_for_path(self, path: str | Path) -> Component:
        """Return the config of a source that reads `path` as the training data was read."""
        source_config = Component(type="arrays")
        if self.reads_files:
            source_config = next(iter(self.model_context.config.data.get_sources().values()))
        source_class: Any = resolve_component("source", source_config.type)
        if not (source_class.is_stream and contains_shards(to_path(path))):
            source_config = source_class.get_file_source_config(source_config, self.model_context.data.spec)
            source_class = resolve_component("source", source_config.type)
        return source_config.model_copy(update=dict.fromkeys(source_class.file_options) | {"path": str(path)})

    def get_source_config_for_split(self, split: str) -> Component:
        """Return the config of the first source of `split`. Raise `InputError` if the split has no source."""
        data = self.model_context.data
        split_names = data.get_split_names(split)
        source_config = data.config.data.get_sources().get(split_names[0]) if split_names else None
        if source_config:
            return source_config
        message = f"The config has no source in data.{split}."
        if split_names and self.reads_files:
            message += " Its held-out rows are in the training file; pass that file as --input."
        raise InputError(message)

    def build_source_for_path(self, path: str | Path) -> Source:
        """Return a source that reads `path` as the training data was read."""
        return self.model_context.data.build_source(self.get_source_config_for_path(path), "input")

    def encode_items(self, items: Sequence[Any]) -> Rows:
        """Return the samples for raw in-memory items, such as dicts for a table or Pillow images."""
        return copy.copy(self.get_item_source()).from_items(items, self.model_context.data.spec)

    def get_item_source(self) -> Source:
        """Return the source that reads in-memory items."""
        data = self.model_context.data
        if self._item_source is None or self._item_source[0] is not data.config:
            source = self.build_source_for_path("items") if self.reads_files else data.build_dataset_source(list, {})
            self._item_source = (data.config, source)
        return self._item_source[1]

    def record_input_specs(self, batch: Batch) -> None:
        """Store the input shapes of `batch` in the data spec if it has none, as for a module without a config."""
        data = self.model_context.data
        if not data.spec.tensors:
            data.spec = data.spec.replace(tensors=describe_inputs(batch), has_input="input" in batch)

    def infer_output_specs(self, input_specs: list[TensorSpec], for_export: bool = False) -> list[TensorSpec]:
        """Return the names and shapes of the model's outputs, or with `for_export`, of an exported graph's.

        Raise `InputError` if the model fails on inputs of these shapes.
        """
        convert_outputs = self.model_context.forward_pass.task.get_exported_outputs if for_export else record_to_dict
        data = self.model_context.data
        device = data.group.device
        batch = move_to_device(build_example_batch(data.spec, input_specs, 2), lambda tensor: tensor.to(device), device)
        try:
            with fork_global_rngs():
                outputs = convert_outputs(self.compute_outputs(batch))
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            shapes = [input_spec.shape for input_spec in input_specs]
            raise InputError(
                f"The model does not run on inputs of shape {shapes}: {error}\n"
                "If its inputs differ from the data's, as a generator's do, pass their shapes to `Model.resize`."
            ) from None
        output_specs = describe_tensors(tuple(outputs) if isinstance(outputs, list | tuple) else outputs, "output")
        batch_size = input_specs[0].shape[0]
        return [spec.model_copy(update={"shape": (batch_size, *spec.shape[1:])}) for spec in output_specs]


def _check_sample_shape(actual: tuple[int, ...], expected: tuple[int | None, ...]) -> None:
    """Raise `InputError` if the shape `actual` differs from a static `expected` shape, ignoring axes of size 1."""
    if None not in expected and [size for size in actual if size != 1] != [size for size in expected if size != 1]:
        raise InputError(f"The model was trained on samples of shape {expected}, but the input has shape {actual}.")
