"""Moving max pooling ahead of the ReLU and the batch norm that precede it in an nn.Sequential."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu.norm_relu_pool import apply_norm_relu_pool, apply_relu_saving_input
from trainer_cli.execution.speedup import Speedup
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_NORM_PATTERNS = ([nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d], [nn.BatchNorm2d, nn.MaxPool2d, nn.ReLU])
_CONVOLUTION_PATTERN = [nn.Conv2d, nn.ReLU, nn.MaxPool2d]
_PATTERN_LENGTH = 3


@declare_capabilities(Capability.BUILT_IN)
class PoolingFirst(Speedup):
    def why_not(self) -> str | None:
        if self.plan.device != "cpu" or self.plan.is_tiny:
            return "it applies only to large images on a CPU"
        if "channels_last" not in self.plan.speedups:
            return "it requires channels_last"
        if not any(map(_contains_pattern, self._find_sequences())):
            return "no nn.Sequential has max pooling next to a ReLU"
        return None

    def create_forward_context(self) -> AbstractContextManager[None]:
        calls = {sequence: partial(_call_sequence, sequence) for sequence in self._find_sequences()}
        return allowlist.override_calls(calls)

    def _find_sequences(self) -> list[Any]:
        return [module for module in self.model.modules() if type(module) is nn.Sequential]


def _call_sequence(sequence: nn.Sequential, *arguments: Any, **keywords: Any) -> Any:
    has_one_argument = len(arguments) == 1 and not keywords
    if not (has_one_argument and allowlist.has_no_hooks(sequence) and allowlist.is_default_autograd_mode()):
        return sequence._call_impl(*arguments, **keywords)
    values = arguments[0]
    layers = list(_flatten_layers(sequence))
    while layers:
        window = layers[:_PATTERN_LENGTH]
        if not (type(values) is Tensor and values.ndim == 4 and _matches_pattern(window)):
            values = layers.pop(0)(values)
            continue
        pool = next(layer for layer in window if type(layer) is nn.MaxPool2d)
        if type(window[0]) is nn.Conv2d:
            values = apply_relu_saving_input(pool(window[0](values)))
        else:
            values = apply_norm_relu_pool(values, window[0], pool)
        del layers[:_PATTERN_LENGTH]
    return values


def _flatten_layers(sequence: Any) -> Iterator[nn.Module]:
    """Yield the layers in order, descending into nested sequences that have no hooks and no other override."""
    for module in sequence:
        if type(module) is nn.Sequential and allowlist.has_no_hooks(module) and not _has_other_override(module):
            yield from _flatten_layers(module)
        else:
            yield module


def _has_other_override(module: nn.Module) -> bool:
    return allowlist.is_overridden(module) and getattr(module._compiled_call_impl, "func", None) is not _call_sequence


def _contains_pattern(sequence: nn.Sequential) -> bool:
    layers = list(_flatten_layers(sequence))
    return any(_matches_pattern(layers[index : index + _PATTERN_LENGTH]) for index in range(len(layers)))


def _matches_pattern(layers: list[Any]) -> bool:
    layer_types = [type(layer) for layer in layers]
    if layer_types not in (*_NORM_PATTERNS, _CONVOLUTION_PATTERN):
        return False
    if not all(allowlist.has_no_hooks(layer) and not getattr(layer, "return_indices", False) for layer in layers):
        return False
    if layer_types == _CONVOLUTION_PATTERN:
        return True
    norm = layers[0]
    required_values = (norm.weight, norm.bias, norm.running_mean, norm.momentum)
    return norm.track_running_stats and all(value is not None for value in required_values)
