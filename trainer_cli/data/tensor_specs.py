"""The names, shapes and dtypes of a model's input and output tensors."""

from typing import Any

from torch import Tensor

from trainer_cli.data.batch import SAMPLE_WEIGHT_KEY, TARGET_KEYS, Batch, flatten_fields
from trainer_cli.data.schema import TensorSpec


def describe_inputs(batch: Batch) -> list[TensorSpec]:
    """Return the specs of the tensors in `batch` that the model receives."""
    if "input" in batch:
        return describe_tensors(batch["input"], "input")
    excluded_keys = ("id", SAMPLE_WEIGHT_KEY, *TARGET_KEYS)
    return describe_tensors({key: value for key, value in batch.items() if key not in excluded_keys}, "input")


def describe_tensors(values: Any, name: str) -> list[TensorSpec]:
    """Return the specs of a tensor called `name`, a dict's tensors, or a tuple's, which are `name_0` and so on."""
    if type(values) is tuple:
        values = {f"{name}_{index}": value for index, value in enumerate(values)}
    fields = flatten_fields(values) if isinstance(values, dict) else {name: values}
    return [
        TensorSpec(name=key, shape=(None, *value.shape[1:]), dtype=str(value.dtype).removeprefix("torch."))
        for key, value in fields.items()
        if isinstance(value, Tensor)
    ]
