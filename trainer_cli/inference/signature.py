"""A model's inputs and outputs, by position and by name."""

from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.schema import DataSpec, TensorSpec
from trainer_cli.errors import InputError, format_suggestion


class TensorSpecList(list[TensorSpec]):
    """A list that can also be indexed by a tensor's name."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        specs_by_name = {spec.name: spec for spec in self}
        if key not in specs_by_name:
            raise InputError(f"There is no tensor named '{key}'. {format_suggestion(key, specs_by_name)}")
        return specs_by_name[key]


def build_example_batch(spec: DataSpec, input_specs: list[TensorSpec], batch_size: int) -> Batch:
    """Return a batch of the tensors from `build_example_tensors`."""
    return build_batch_from_tensors(spec, input_specs, build_example_tensors(spec, input_specs, batch_size))


def build_batch_from_tensors(spec: DataSpec, input_specs: list[TensorSpec], tensors: tuple[Tensor, ...]) -> Batch:
    """Return a batch with `tensors`, which are in the order of `input_specs`, under the keys that a task reads."""
    names = [input_spec.name for input_spec in input_specs]
    if names == ["input"]:
        return {"input": tensors[0]}
    if names == [f"input_{index}" for index in range(len(names))]:
        return {"input": tuple(tensors)}
    tensors_by_name = dict(zip(names, tensors, strict=True))
    return {"input": tensors_by_name} if spec.has_input else tensors_by_name


def build_example_tensors(spec: DataSpec, input_specs: list[TensorSpec], batch_size: int) -> tuple[Tensor, ...]:
    """Return seeded random inputs that the model accepts, with valid token ids and category codes."""
    generator = torch.Generator().manual_seed(batch_size)
    return tuple(_build_example_tensor(spec, input_spec, batch_size, generator) for input_spec in input_specs)


def _build_example_tensor(
    spec: DataSpec, input_spec: TensorSpec, batch_size: int, generator: torch.Generator
) -> Tensor:
    # Other dynamic axes differ in size from the batch axis, so that an exporter does not constrain them to be equal.
    shape = [size or (batch_size + 5 if axis else batch_size) for axis, size in enumerate(input_spec.shape)]
    dtype = getattr(torch, input_spec.dtype)
    if spec.get_field_spec(input_spec.name).role == "mask":
        mask = torch.ones(shape, dtype=dtype)
        mask[1:, -1] = shape[-1] < 2
        return mask
    if not dtype.is_floating_point:
        upper_bound = spec.vocab_size or (4 if input_spec.name == "input_ids" else 2)
        return torch.randint(upper_bound, shape, generator=generator).to(dtype)
    values = torch.randn(shape, generator=generator, dtype=dtype)
    if len(shape) == 2:
        for column_index, category_count in enumerate(spec.category_sizes, len(spec.features)):
            values[:, column_index] = torch.randint(category_count, shape[:1], generator=generator)
    return values
