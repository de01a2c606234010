"""Converting in-memory Python data to batches, rows and loaders."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from trainer_cli.config.schema import Component
from trainer_cli.data.batch import TARGET_KEYS, Batch, cast_batch_inputs, count_rows, select_rows, to_named_fields
from trainer_cli.data.encoders.base import IdentityEncoder
from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.data.loaders.base import LoadedBatch, Loader
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.rows import ArrayRows, Rows
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.sources.base import Source
from trainer_cli.data.tables.frames import append_columns, is_frame
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.tasks.model_call import requires_multiple_arguments
from trainer_cli.utils.randomness import fork_global_rngs

_BATCHED_INPUT_RANKS = {nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5, nn.RNNBase: 3}


def convert_to_tensors(values: Any, device: torch.device, is_argument_list: bool = False) -> Any:
    """Return `values` with their arrays as tensors on `device`. Tensors already on `device` are not copied.

    A sequence is stacked, unless its shapes differ or `is_argument_list` marks it as a model's positional arguments.
    """
    if isinstance(values, Mapping):
        return {
            key: convert_to_tensors(value, device, is_argument_list and key == "input") for key, value in values.items()
        }
    if isinstance(values, list | tuple):
        if values and isinstance(values[0], str | Mapping):
            return values
        if is_argument_list or len({getattr(value, "shape", None) for value in values}) > 1:
            tensors = [convert_to_tensors(value, device) for value in values]
            return tuple(tensors) if is_argument_list or isinstance(values, tuple) else tensors
        values = torch.stack(list(values)) if values and isinstance(values[0], Tensor) else np.asarray(values)
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return (values if isinstance(values, Tensor) else torch.from_dlpack(values)).to(device)


def convert_to_batch(model: LoadedModel, raw_batch: Any) -> Batch:
    """Return `(input, target)` or a dict of arrays as a batch on the model's device."""
    fields = to_named_fields(raw_batch) if isinstance(raw_batch, list | tuple) and raw_batch else raw_batch
    is_batch = isinstance(fields, Mapping) and (
        "input" in fields or any(hasattr(value, "shape") for value in fields.values())
    )
    if not is_batch:
        raise InputError(
            f"A batch must be (input, target), or a dict of arrays with those keys; got {type(raw_batch).__name__}."
        )
    forward_pass = model.model_context.forward_pass
    batch = convert_to_tensors(fields, forward_pass.group.device, requires_multiple_arguments(forward_pass.model))
    return cast_batch_inputs(batch, model.model_context.data.float_dtype)


class PrebatchedLoader(Loader):
    """A loader over existing batches, such as a DataLoader's. They are model inputs, so no op is applied."""

    def __init__(self, model: LoadedModel, batches: Any) -> None:
        if not len(batches):
            raise InputError(f"`data` is a {type(batches).__name__} with no batches.")
        self._model = model
        self._batches = batches
        self.pipeline = Pipeline()
        self.batch_size = getattr(batches, "batch_size", None) or count_rows(self.get_first_batch())

    @property
    def dataset(self) -> Any:
        return getattr(self._batches, "dataset", self._batches)

    @property
    def sample_count(self) -> None:
        return None

    @property
    def steps_per_epoch(self) -> int:
        return len(self._batches)

    def get_first_batch(self, size: int | None = None) -> Batch:
        """Return the first batch, and restore the RNG states so that a DataLoader's shuffle order is unchanged."""
        generator = getattr(self._batches, "generator", None) or torch.Generator()
        generator_state = generator.get_state()
        with fork_global_rngs():
            batch = next(self.iterate_batches())
        generator.set_state(generator_state)
        return select_rows(batch, slice(size)) if size else batch

    def read_epoch(self, epoch: int = 0, start: int = 0) -> Generator[LoadedBatch, None, None]:
        for batch_number, raw_batch in enumerate(self._batches, 1):
            batch = convert_to_batch(self._model, raw_batch)
            yield LoadedBatch(batch, count_rows(batch), batch_number == len(self._batches))


class BatchRows(Rows):
    """One large batch, from which consecutive rows are read as views."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return count_rows(self.batch)

    def read_batch(self, indices: Tensor) -> Batch:
        return select_rows(self.batch, slice(int(indices[0]), int(indices[-1]) + 1)) | {"id": indices}


def is_prebatched(model: LoadedModel, data: object) -> bool:
    """Return whether `data` consists of batches. For a list, this is inferred from its first item's shapes."""
    if not isinstance(data, list) or not data:
        return isinstance(data, DataLoader | list)
    fields = to_named_fields(data[0])
    spec = model.model_context.data.spec
    forward_pass = model.model_context.forward_pass
    if spec.get_column_ranges() and "input" not in fields:  # It is a table's record.
        return False
    target = next((fields[key] for key in TARGET_KEYS if key in fields), None)
    input_shape = _get_shape(_find_first_array(fields.get("input", fields)))
    target_shape = _get_shape(target)
    if len(input_shape) < 2 or (target is not None and target_shape[:1] != input_shape[:1]):
        return False
    if spec.tensors:
        return len(input_shape) == len(spec.tensors[0].shape)
    if len(target_shape) == 1 and forward_pass.task.target_kind == "classes":
        return True
    first_layer = next((layer for layer in forward_pass.model.modules() if layer._parameters), None)
    return not any(
        isinstance(first_layer, layer_type) and len(input_shape) == batched_rank - 1
        for layer_type, batched_rank in _BATCHED_INPUT_RANKS.items()
    )


def _find_first_array(values: Any) -> Any:
    if isinstance(values, Mapping):
        return _find_first_array(next(iter(values.values())))
    return values[0] if isinstance(values, tuple | list) and hasattr(values[0], "shape") else values


def _get_shape(values: Any) -> tuple[int, ...]:
    return tuple(values.shape if hasattr(values, "shape") else np.shape(values))


def resolve_source_config(model: LoadedModel, data: object) -> Component | None:
    """Return the source config for a path or for a mapping with a `type`, and None for any other `data`."""
    if isinstance(data, str | Path):
        return model.get_source_config_for_path(data)
    return Component.model_validate(data) if isinstance(data, Mapping) and "type" in data else None


def load_labelled_rows(model: LoadedModel, data: Any) -> Rows | Source:
    """Return the samples of a source config, a table, arrays or a dataset. For a stream, return its source."""
    data_module = model.model_context.data
    if isinstance(data, Component):
        return _load_unless_stream(data_module.build_source(data, "input"), data_module.spec)
    if type(data) is TensorDataset and len(data.tensors) == 2:
        data = data.tensors
    if data_module.spec.get_column_ranges():
        return _load_table_rows(model, data)
    if is_frame(data):
        raise InputError(
            f"`data` is a {type(data).__name__}, but this model was not trained on a table. "
            "Pass (inputs, targets), or a source's config."
        )
    if isinstance(data, tuple | Mapping):
        return _load_array_rows(data, data_module.spec)
    if isinstance(data, Iterator):
        raise InputError(f"`data` is a {type(data).__name__}, which can be read only once. Pass a dataset or a list.")
    if not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(
            f"Cannot use a {type(data).__name__} as `data`. Pass (inputs, targets), a dataset, a path or batches."
        )
    return _load_unless_stream(data_module.build_dataset_source(lambda: data, {}), data_module.spec)


def _load_unless_stream(source: Source, spec: DataSpec) -> Rows | Source:
    return source if source.is_stream else source.load(spec)


def _load_table_rows(model: LoadedModel, data: Any) -> Rows:
    source: Any = model.build_source_for_path("frame")
    if isinstance(data, tuple) and len(data) == 2 and is_frame(data[0]):
        data = append_columns(data[0], source.roles.targets, data[1])
    is_record_list = isinstance(data, list) and all(isinstance(row, Mapping) and "input" not in row for row in data)
    if not (is_record_list or is_frame(data)):
        raise InputError(
            f"`data` is a {type(data).__name__} without column names, but this model encodes a table's columns by "
            "name. Pass a frame, a list of dicts or a file, or the result of `preprocess` as [(inputs, targets)]."
        )
    source.items = data
    return source.load(model.model_context.data.spec)


def _load_array_rows(data: tuple[Any, ...] | Mapping[str, Any], spec: DataSpec) -> Rows:
    fields = data if isinstance(data, Mapping) else dict(zip(("input", "target"), data, strict=True))
    lengths = {key: len(values) for key, values in fields.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The arrays in `data` differ in length: {lengths}.")
    arrays = {
        key: values.detach().cpu() if isinstance(values, Tensor) else np.asarray(values)
        for key, values in fields.items()
    }
    class_labels = spec.get_target_encoder(ClassLabels)
    if class_labels and spec.get_input_encoders(IdentityEncoder):
        arrays["target"] = class_labels.transform(np.asarray(arrays["target"]))
    return ArrayRows(arrays)
