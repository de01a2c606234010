"""Callbacks around each leaf layer of a model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from trainer_cli.data.batch import map_tensors

# Its arguments are the layer's name, its class name, its inputs and its outputs.
LayerCallback = Callable[[str, str, tuple[Any, ...], Any], object]


@contextmanager
def register_layer_callbacks(
    model: nn.Module, before: LayerCallback | None, after: LayerCallback | None
) -> Iterator[None]:
    """Call `before`, with None as outputs, and `after` around each leaf layer for the duration of the block.

    Both receive copies, since a later layer may modify the tensors in place.
    """
    inputs_by_layer: dict[str, Any] = {}

    def handle_layer_entry(name: str, layer: nn.Module, inputs: Any) -> None:
        inputs_by_layer[name] = _clone_tensors(inputs)
        if before:
            before(name, type(layer).__name__, inputs_by_layer[name], None)

    def handle_layer_exit(name: str, layer: nn.Module, _: Any, outputs: Any) -> None:
        inputs = inputs_by_layer.pop(name)
        if after:
            after(name, type(layer).__name__, inputs, _clone_tensors(outputs))

    with ExitStack() as hook_handles:
        if before or after:
            for name, layer in model.named_modules():
                # `nn.MultiheadAttention` uses the weights of its only child without calling it.
                if not layer._modules or isinstance(layer, nn.MultiheadAttention):
                    hook_handles.enter_context(layer.register_forward_pre_hook(partial(handle_layer_entry, name)))
                    hook_handles.enter_context(layer.register_forward_hook(partial(handle_layer_exit, name)))
        yield


def _clone_tensors(values: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), values)
