"""Operations on batches. A batch is a nested dict of tensors, tuples and lists, with one row per sample."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.errors import InputError, format_truncated_list

Batch = dict[str, Any]
Sample = dict[str, Any]

TARGET_KEYS = ("target", "labels", "label")  # A batch's target is the first of these keys that it contains.
SAMPLE_WEIGHT_KEY = "sample_weight"
OTHER_COLUMNS_KEY = "(other columns)"  # In a batch's `columns`: the remaining columns of a row, as one string.
MEMBER_KEY = "member"  # In cross-validation: the index of the ensemble member that each sample is routed to.
PADDING_ID = -1  # Pads the token ids of a text column.

_DTYPES_CAST_TO_FLOAT = (torch.uint8, torch.bool, torch.float16, torch.float32, torch.float64)
_DTYPES_CAST_TO_LONG = (torch.int8, torch.int16, torch.int32, torch.uint16, torch.uint32, torch.uint64)


def map_tensors(transform: Callable[[Tensor], Any], tree: Any) -> Any:
    """Return a copy of the nested mappings, lists and tuples in `tree`, with `transform` applied to each tensor."""
    if isinstance(tree, Tensor):
        return transform(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(transform, value) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(transform, value) for value in tree)
    return tree


def move_to_device(tree: Any, move_tensor: Callable[[Tensor], Tensor], device: torch.device) -> Any:
    """Apply `move_tensor` to each tensor, and call `to(device)` on any other leaf that has it (a packed sequence)."""
    if isinstance(tree, Mapping):
        return {key: move_to_device(value, move_tensor, device) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(move_to_device(value, move_tensor, device) for value in tree)
    if isinstance(tree, Tensor):
        return move_tensor(tree)
    return tree.to(device) if hasattr(tree, "to") else tree


def to_named_fields(item: Any) -> Mapping[str, Any]:
    """Convert the result of a dataset or a collate function to a mapping. A tuple's last element is the target."""
    if isinstance(item, Mapping):
        return item
    is_packed_sequence = hasattr(item, "batch_sizes")
    if not isinstance(item, tuple | list) or is_packed_sequence:
        return {"input": item}
    if len(item) <= 2:
        return dict(zip(("input", "target"), item, strict=False))
    if all(isinstance(element, int | float | str) for element in item):
        return {"input": item}
    return {"input": tuple(item[:-1]), "target": item[-1]}


def cast_model_input(values: Any, float_dtype: torch.dtype = torch.float32) -> Any:
    """Cast `values` to the dtypes that layers accept: `float_dtype`, or int64 for indices."""
    if isinstance(values, Tensor):
        if values.dtype in _DTYPES_CAST_TO_FLOAT:
            return values.to(float_dtype)
        return values.long() if values.dtype in _DTYPES_CAST_TO_LONG else values
    # Among several inputs, a bool or uint8 tensor is probably a mask, so only floats are cast.
    source_dtype = torch.float64 if float_dtype == torch.float32 else torch.float32
    return map_tensors(lambda tensor: tensor.to(float_dtype) if tensor.dtype == source_dtype else tensor, values)


def cast_batch_inputs(batch: Batch, float_dtype: torch.dtype) -> Batch:
    """Apply `cast_model_input` to `input` or, if the batch has none, to every field except `target`."""
    if "input" in batch:
        return batch | {"input": cast_model_input(batch["input"], float_dtype)}
    cast_batch = cast_model_input(batch, float_dtype)
    if "target" in batch:
        cast_batch["target"] = batch["target"]
    return cast_batch


def count_rows(tree: Any) -> int:
    """Return the number of samples in a batch or in one of its fields."""
    if isinstance(tree, (dict, Mapping)):  # The check for dict is much faster than the one for Mapping.
        return count_rows(tree["id"] if "id" in tree else next(iter(tree.values())))
    if isinstance(tree, Tensor):
        return tree.shape[0]
    return count_rows(tree[0]) if isinstance(tree, tuple) else len(tree)


def select_rows(tree: Any, index: int | slice) -> Any:
    """Index every field of a batch along the batch dimension."""
    if isinstance(tree, Mapping):
        return {key: select_rows(value, index) for key, value in tree.items()}
    return tuple(select_rows(value, index) for value in tree) if isinstance(tree, tuple) else tree[index]


def find_unsplittable_reason(tree: Any, row_count: int, name: str = "batch") -> str | None:
    """Describe the first field that does not have `row_count` rows, or return None if the batch can be split."""
    if isinstance(tree, Mapping):
        reasons = (find_unsplittable_reason(value, row_count, key) for key, value in tree.items())
    elif type(tree) is tuple:
        reasons = (find_unsplittable_reason(value, row_count, name) for value in tree)
    elif isinstance(tree, list) or getattr(tree, "ndim", 0) > 0:
        return None if len(tree) == row_count else f"`{name}` has {len(tree)} rows for {row_count} samples"
    else:
        return f"`{name}` is a {type(tree).__name__}, which has no rows"
    return next(filter(None, reasons), None)


def extract_sample(batch: Batch, index: int) -> Sample:
    """Return the sample at `index`, with a numeric `id` as a Python number."""
    sample = select_rows(batch, index)
    return sample | {"id": sample["id"].item()} if isinstance(sample.get("id"), Tensor) else sample


def get_field(tree: Batch, path: str) -> Any:
    """Return the value at the dotted `path`, where `target` means any of `TARGET_KEYS`.

    Raises `InputError` if there is none.
    """
    if path == "target":
        path = next((key for key in TARGET_KEYS if key in tree), path)
    if path in tree:
        return tree[path]
    node: Any = tree
    for key in path.split("."):
        if not isinstance(node, Mapping) or key not in node:
            available_keys = format_truncated_list(flatten_fields(tree), 20)
            raise InputError(f"the sample has no key '{path}'. Available keys: {available_keys}.")
        node = node[key]
    return node


def replace_field(tree: Batch, path: str, value: Any) -> Batch:
    """Return a copy of `tree` with `value` at the dotted `path`."""
    key, _, remaining_path = path.partition(".")
    if path in tree or not remaining_path:
        return tree | {path: value}
    return tree | {key: replace_field(tree.get(key, {}), remaining_path, value)}


def flatten_fields(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested mappings, keyed by dotted path."""
    fields: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            fields |= flatten_fields(value, f"{prefix}{key}.")
        else:
            fields[f"{prefix}{key}"] = value
    return fields


def validate_sample_weights(weights: np.ndarray, location: str) -> np.ndarray:
    """Return `weights` as float32. Raises `InputError`, naming `location`, if one is invalid or all are 0."""
    invalid_weights = weights[~(np.isfinite(weights) & (weights >= 0))]
    if len(invalid_weights):
        raise InputError(f"{location}: a weight should be a number of 0 or more, not {invalid_weights[0]}.")
    if not weights.any():
        raise InputError(f"{location}: all {len(weights)} sample weights are 0.")
    return weights.astype(np.float32)
