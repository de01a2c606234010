"""Collators, which combine samples into a batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from trainer_cli.data.batch import Batch, Sample, to_named_fields
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.fields import FieldRole, FieldSpecs, resolve_field_spec
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

RAW_ITEM_KEY = "_item"  # The dataset's unmodified result, which a sample contains if the collator `needs_raw_items`.


@declare_capabilities(Capability.BUILT_IN)
class Collator:
    """Stacks values of equal shape. Any other field stays a list with one entry per sample.

    Attributes:
        needs_raw_items: Whether it receives the dataset's unmodified items, so that every op must run before it.
        field_specs: The specs that the source declares. They are set after preprocessing is fitted.
        float_dtype: The model's dtype, which Python floats get.
    """

    needs_raw_items = False
    field_specs: FieldSpecs = {}
    float_dtype = torch.float32
    not_saved = ("field_specs", "float_dtype")

    def __init__(self, allows_ragged_input: bool = True) -> None:
        self.allows_ragged_input = allows_ragged_input

    def __call__(self, samples: list[Sample]) -> Batch:
        return self._collate_field(samples, "")

    def _collate_field(self, values: list[Any], key: str) -> Any:
        first_value = values[0]
        if isinstance(first_value, Mapping):
            return self._collate_mappings(values, key)
        if isinstance(first_value, list | tuple):
            return self._collate_sequences(values, key)
        if isinstance(first_value, int | float) and None not in values:
            return torch.tensor(values, dtype=self._infer_dtype(values))
        if type(first_value).__module__.startswith("PIL."):
            role = resolve_field_spec(key, self.field_specs).role
            return self._collate_field([_convert_image_to_tensor(image, role) for image in values], key)
        if isinstance(first_value, np.ndarray | np.generic) and first_value.dtype.kind in "biufc":
            return self._collate_field([torch.as_tensor(array.copy()) for array in values], key)
        if not isinstance(first_value, Tensor):
            return values
        if all(value.shape == first_value.shape for value in values):
            return default_collate(values)
        return self.collate_ragged(values, key)

    def _infer_dtype(self, numbers: list[Any]) -> torch.dtype:
        dtype = torch.tensor(numbers).dtype
        return self.float_dtype if dtype == torch.float32 else dtype

    def _collate_mappings(self, mappings: list[Mapping[str, Any]], key: str) -> dict[str, Any]:
        names = mappings[0].keys()
        for mapping in mappings:
            if mapping.keys() != names:
                location = f" under `{key}`" if key else ""
                raise InputError(f"Samples of one batch have different keys{location}: {[*names]} and {[*mapping]}.")
        return {
            name: self._collate_field([mapping[name] for mapping in mappings], f"{key}.{name}".lstrip("."))
            for name in names
        }

    def _collate_sequences(self, sequences: list[Any], key: str) -> Any:
        if any(sequences) and all(map(_is_numeric_sequence, sequences)):
            # An empty list has no dtype, so the dtype of the other samples is used.
            dtype = self._infer_dtype([_get_promoted_element(sequence) for sequence in sequences if sequence])
            return self._collate_field([torch.tensor(sequence, dtype=dtype) for sequence in sequences], key)
        first_sequence = sequences[0]
        is_record = isinstance(first_sequence, tuple) or all(hasattr(item, "shape") for item in first_sequence)
        if first_sequence and is_record and all(len(sequence) == len(first_sequence) for sequence in sequences):
            return tuple(self._collate_field(list(column), key) for column in zip(*sequences, strict=True))
        return sequences

    def collate_ragged(self, values: list[Tensor], key: str) -> Any:
        """Combine the tensors of the field `key`, which differ in shape. The default returns the list."""
        if key == "input" and not self.allows_ragged_input:
            other_shape = next(value.shape for value in values if value.shape != values[0].shape)
            raise InputError(
                f"Samples differ in the shape of `input`: {tuple(values[0].shape)} and {tuple(other_shape)}. "
                "Make the shapes equal with an op, with `data.collate: pad`, or for images with the source's `size`."
            )
        return values


stack_samples = Collator()


@declare_capabilities(Capability.BUILT_IN)
class PaddingCollator(Collator):
    """Pad to the batch's largest size with `value`, and integer targets with `target_value`. Adds `lengths`."""

    def __init__(self, value: float = 0, target_value: int = IGNORED_TARGET) -> None:
        self.value = value
        self.target_value = target_value

    def __call__(self, samples: list[Sample]) -> Batch:
        batch = super().__call__(samples)
        if "lengths" not in batch and getattr(batch.get("input"), "ndim", 0) > 1:
            batch["lengths"] = torch.tensor([len(sample["input"]) for sample in samples])
        return batch

    def collate_ragged(self, values: list[Tensor], key: str) -> Tensor:
        dimension_counts = sorted({value.ndim for value in values})
        if len(dimension_counts) > 1:
            raise InputError(f"Cannot pad `{key}`: samples differ in the number of dimensions, {dimension_counts}.")
        padded_shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
        padded_values = values[0].new_full((len(values), *padded_shape), self._get_padding_value(key, values[0].dtype))
        for row, value in zip(padded_values, values, strict=True):
            row[tuple(map(slice, value.shape))] = value
        return padded_values

    def _get_padding_value(self, key: str, dtype: torch.dtype) -> float:
        field_spec = resolve_field_spec(key, self.field_specs)
        if field_spec.padding_value is not None:
            return field_spec.padding_value
        if field_spec.role in ("target", "mask"):
            return 0 if dtype.is_floating_point else self.target_value
        return self.value


class FunctionCollator(Collator):
    """Adapts a user's `collate_fn`, which takes a list of the dataset's results as it does in a DataLoader."""

    needs_raw_items = True

    def __init__(self, function: Callable[[list[Any]], Any], ops_change_items: bool) -> None:
        self.function = function
        self.ops_change_items = ops_change_items

    def __call__(self, samples: list[Sample]) -> Batch:
        items = [self._rebuild_item(sample) for sample in samples]
        # A dataset returns None for a sample that its collate function drops.
        ids = [{"id": sample["id"]} for sample, item in zip(samples, items, strict=True) if item is not None]
        if not ids:
            return {"id": []}
        fields = to_named_fields(self.function(list(items)))
        batch = {key: list(value) if _is_transposed(value, items) else value for key, value in fields.items()}
        row_count = len(batch["target"]) if getattr(batch.get("target"), "ndim", 0) == 1 else len(ids)
        return batch | {"id": stack_samples(ids)["id"][:row_count]}

    def _rebuild_item(self, sample: Sample) -> Any:
        """Return `sample` in the structure in which the dataset returned it."""
        raw_item = sample.get(RAW_ITEM_KEY)
        if RAW_ITEM_KEY in sample and not self.ops_change_items:
            return raw_item
        fields = {key: value for key, value in sample.items() if key not in ("id", RAW_ITEM_KEY)}
        if isinstance(raw_item, Mapping) or not fields.keys() <= {"input", "target"}:
            return fields
        if "target" not in fields:
            return fields["input"]
        if isinstance(raw_item, tuple | list) and len(raw_item) > 2:
            return (*fields["input"], fields["target"])
        return (fields["input"], fields["target"])


def _is_transposed(value: Any, items: list[Any]) -> bool:
    """Return whether `value` has one element of each item, as `zip(*items)` yields, and so is not a tuple of inputs."""
    if type(value) is not tuple or len(value) != len(items) or not all(type(item) in (tuple, list) for item in items):
        return False
    return all(any(field is element for field in item) for element, item in zip(value, items, strict=True))


def _is_numeric_sequence(values: Any) -> bool:
    """Return whether `values` is a sequence of numbers, or a list of such lists of equal length."""
    if not isinstance(values, list | tuple):
        return False
    if isinstance(values, list) and values and all(isinstance(row, list) and row for row in values):
        return len(set(map(len, values))) == 1 and all(map(_is_numeric_sequence, values))
    return all(isinstance(value, int | float) for value in values)


def _get_promoted_element(values: Any) -> bool | int | float:
    """Return the first number in `values`, promoted to the widest type among them."""
    return torch.tensor(values).flatten()[0].item()


def _convert_image_to_tensor(image: Any, role: FieldRole) -> Tensor:
    """Convert a Pillow image to channels-first floats in [0, 1], as torchvision does. A mask keeps its values."""
    if role in ("target", "mask"):
        if image.mode in ("1", "L", "P", "I"):
            return torch.from_numpy(np.array(image).astype(np.int64))
    elif image.mode == "P":
        image = image.convert("RGB")
    pixels = np.array(image)
    max_value = {1: 255, 2: 65535}.get(pixels.itemsize, 1) if pixels.dtype.kind == "u" else 1
    return torch.from_numpy(np.atleast_3d(pixels).astype(np.float32) / max_value).permute(2, 0, 1)
