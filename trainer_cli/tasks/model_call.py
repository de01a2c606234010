"""Passing a batch to a model, and unpacking the model's outputs."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from trainer_cli.data.batch import MEMBER_KEY, SAMPLE_WEIGHT_KEY, TARGET_KEYS, Batch
from trainer_cli.errors import InputError, format_truncated_list

# These fields are passed only to a model that names them, never through `**kwargs`.
_RESERVED_KEYS = ("id", "mix", "columns", "lengths", MEMBER_KEY, SAMPLE_WEIGHT_KEY, *TARGET_KEYS)


class _ForwardSignature(NamedTuple):
    names: list[str]
    required_names: list[str]
    accepts_any_keyword: bool


def call_model(model: nn.Module, batch: Batch) -> Any:
    """Call `model` with the batch's `input`, unpacked if it is a mapping or tuple, or else with keyword arguments."""
    inputs = batch.get("input")
    if inputs is None:
        return model(**select_keyword_arguments(model, batch))
    if not isinstance(inputs, Tensor):
        if isinstance(inputs, Mapping):
            return model(**inputs)
        if type(inputs) is tuple and requires_multiple_arguments(model):
            return model(*inputs)
    if not _has_multiple_parameters(model):
        return model(inputs)
    extra_names = _parse_signature(type(model).forward).required_names[1:]
    return model(inputs, **{name: batch[name] for name in extra_names if name in batch})


def _has_multiple_parameters(model: nn.Module) -> bool:
    """Return whether `model.forward` has several parameters. Unlike `_parse_signature`, it supports TorchScript."""
    code = getattr(model.forward, "__code__", None)
    return code is not None and code.co_argcount > 2


def find_unpassed_arguments(model: nn.Module, batch: Batch) -> list[str]:
    """Return the optional parameters that keep their defaults although `batch` has fields of the same names."""
    if "input" not in batch or isinstance(batch["input"], Mapping | tuple) or not _has_multiple_parameters(model):
        return []
    signature = _parse_signature(type(model).forward)
    excluded_names = (*signature.required_names, *TARGET_KEYS)
    return [name for name in signature.names[1:] if name in batch and name not in excluded_names]


def requires_multiple_arguments(model: nn.Module) -> bool:
    return len(_parse_signature(type(model).forward).required_names) > 1


def select_keyword_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """Return the fields that `model` accepts from a batch without `input`. Raise `InputError` if some are missing."""
    names, required_names, accepts_any_keyword = _parse_signature(type(model).forward)
    input_keys = [key for key, value in batch.items() if key not in _RESERVED_KEYS and not isinstance(value, list)]
    arguments = {
        key: value for key, value in batch.items() if key in names or (accepts_any_keyword and key in input_keys)
    }
    # Hugging Face datasets use `label`, and its models use `labels`.
    if "labels" in names and "labels" not in batch and "label" in batch:
        arguments["labels"] = batch["label"]
    if arguments and arguments.keys() >= set(required_names):
        return arguments
    if len(input_keys) == 1 and len(required_names) == 1:
        return {required_names[0]: batch[input_keys[0]]}
    raise InputError(
        f"Samples have no `input`, only {format_truncated_list(batch)}, and the model's parameters are "
        f"{format_truncated_list(names)}. A dataset must return (input, target), or a dict whose keys are the "
        "model's parameter names."
    )


@functools.cache
def _parse_signature(forward: Callable[..., Any]) -> _ForwardSignature:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named_parameters = [parameter for parameter in parameters if parameter.kind not in variadic_kinds]
    return _ForwardSignature(
        names=[parameter.name for parameter in named_parameters],
        required_names=[parameter.name for parameter in named_parameters if parameter.default is parameter.empty],
        accepts_any_keyword=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
    )


def record_to_dict(outputs: Any) -> Any:
    """Return the fields of a named tuple, dataclass or namespace as a dict. Other outputs are returned unchanged."""
    if hasattr(outputs, "_asdict"):
        return outputs._asdict()
    is_record = dataclasses.is_dataclass(outputs) or isinstance(outputs, SimpleNamespace)
    return dict(vars(outputs)) if is_record and not isinstance(outputs, Mapping) else outputs


def extract_logits(outputs: Any) -> Any:
    """Return `outputs.logits` with the other fields, such as `loss`, as its attributes, or else `outputs` unchanged."""
    logits = getattr(outputs, "logits", None)
    if not isinstance(logits, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        fields = outputs
    elif hasattr(outputs, "_asdict"):
        fields = outputs._asdict()
    else:
        fields = vars(outputs)
    annotated_logits = logits.view_as(logits)
    vars(annotated_logits).update({name: value for name, value in fields.items() if not hasattr(Tensor, name)})
    return annotated_logits


def extract_model_loss(outputs: Any) -> Any:
    """Return the loss that the model computed itself, or None. From a mapping, return all of its scalar fields."""
    if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
        return {name: value for name, value in outputs.items() if getattr(value, "ndim", None) == 0}
    if isinstance(outputs, Tensor) and outputs.ndim == 0:
        return outputs
    return getattr(outputs, "loss", None)
