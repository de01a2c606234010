"""Calling a compiled graph without its guards, whose cost dominates in an overhead-bound step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.engine.forward import ReportedValues

DirectCall = Callable[[Batch], ReportedValues | None]


class GraphCall(NamedTuple):
    """A recorded call of a compiled graph."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    results: Any


def build_direct_call(
    calls: list[GraphCall], batch: Batch, reported_values: ReportedValues, parameters: list[Tensor]
) -> DirectCall | None:
    """Return a function that repeats the second of two guarded `calls` on another batch and sets the gradients.

    Return None unless the calls differed only in the batch, and returned only `reported_values` and the gradients.
    """
    previous_call, call = calls
    keys_by_id = {id(value): key for key, value in batch.items()}
    indices_by_id = {id(result): index for index, result in enumerate(call.results)}
    reported_indices = {name: indices_by_id.get(id(value), -1) for name, value in reported_values.items()}
    gradient_indices = [
        (parameter, indices_by_id.get(id(parameter.grad), -1)) for parameter in parameters if parameter.grad is not None
    ]
    used_indices = {*reported_indices.values(), *(index for _, index in gradient_indices)}
    if previous_call.function is not call.function or used_indices != set(range(len(call.results))):
        return None
    if not all(isinstance(value, Tensor) for value in batch.values()):  # Other values need the guards.
        return None
    batch_arguments = []
    for index, (previous_value, value) in enumerate(zip(previous_call.arguments, call.arguments, strict=True)):
        if id(value) in keys_by_id:
            batch_arguments.append((index, keys_by_id[id(value)], value.shape, value.stride(), value.dtype))
        elif previous_value is not value:
            return None
    function = call.function
    arguments = list(call.arguments)

    def call_graph(batch: Batch) -> ReportedValues | None:
        """Run the graph on `batch` and return the reported values, or None if its signature has changed."""
        for index, key, shape, stride, dtype in batch_arguments:
            value = batch[key]
            if value.shape != shape or value.stride() != stride or value.dtype != dtype:
                return None
            arguments[index] = value
        results = function(*arguments)
        for parameter, index in gradient_indices:
            parameter.grad = results[index]
        return {name: results[index] for name, index in reported_indices.items()}

    return call_graph
