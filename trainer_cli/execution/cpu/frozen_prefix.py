"""Finding the frozen prefix of a module: its leading stages whose output depends only on the sample."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from trainer_cli.execution import allowlist
from trainer_cli.models.image_inputs import convert_to_images
from trainer_cli.utils.capabilities import Capability, has_capability

Stage = Callable[[Tensor], Tensor]

# Each of these returns the same output for a sample at every call, independently of the rest of its batch.
_DETERMINISTIC_LAYER_TYPES = (
    *(nn.Sequential, nn.Identity, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.GroupNorm),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Hardswish, nn.Tanh, nn.Sigmoid),
    *(nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d),
)


def get_stages(module: Any) -> list[Stage]:
    """Return the callables that `module` applies in order, or an empty list if those are unknown."""
    if type(module) is nn.Sequential:
        return list(module)
    return module.get_stages() if has_capability(type(module), Capability.SEQUENTIAL_STAGES) else []


def find_frozen_prefix(module: nn.Module) -> list[Stage]:
    """Return the leading stages of `module` that are allowlisted, frozen, deterministic and without hooks."""
    stages = get_stages(module) if allowlist.has_no_hooks(module) else []
    prefix = list(itertools.takewhile(_is_cacheable_stage, stages))
    # An in-place layer ahead of the first parameters modifies a tensor that the caller still references.
    leading_layers = itertools.takewhile(lambda layer: not layer._parameters, iterate_layers(prefix))
    return [] if any(getattr(layer, "inplace", False) for layer in leading_layers) else prefix


def iterate_layers(stages: list[Stage]) -> Iterator[nn.Module]:
    return (layer for stage in stages if isinstance(stage, nn.Module) for layer in stage.modules())


def count_parameters(stages: list[Stage]) -> int:
    return sum(parameter.numel() for layer in iterate_layers(stages) for parameter in layer.parameters(recurse=False))


def apply_stages(stages: list[Stage], values: Tensor) -> Tensor:
    for stage in stages:
        values = stage(values)
    return values


def _is_cacheable_stage(stage: Stage) -> bool:
    if not isinstance(stage, nn.Module):
        return stage is convert_to_images
    is_frozen = not any(parameter.requires_grad for parameter in stage.parameters())
    return is_frozen and all(allowlist.has_no_hooks(layer) and _is_deterministic(layer) for layer in stage.modules())


def _is_deterministic(layer: Any) -> bool:
    layer_type = type(layer)
    if layer_type in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        return not layer.training and layer.running_mean is not None
    if layer_type in (nn.MaxPool1d, nn.MaxPool2d):
        return not layer.return_indices
    if layer_type is nn.Dropout:
        return not (layer.training and layer.p)
    if layer_type is nn.Flatten:
        return layer.start_dim >= 1
    return layer_type in _DETERMINISTIC_LAYER_TYPES or has_capability(layer_type, Capability.DETERMINISTIC_FORWARD)
