"""Resolving `train.lora.targets` to the layers, and the fused parameters of experts, that get adapters."""

from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from trainer_cli.errors import InputError, format_suggestion

BASE_LAYER = "base_layer"  # The attribute in which peft keeps the original layer.
_FUSED_PROJECTION_NAME = "gate_up_proj"
_UNFUSED_PROJECTION_NAMES = frozenset({"gate_proj", "up_proj"})
# A Mamba block reads these layers' weights without calling the layers, which would skip their adapters.
_UNCALLED_MAMBA_LAYER_NAMES = ("out_proj", "dt_proj")


class LoraTargets(NamedTuple):
    layers: list[str]
    expert_parameters: list[str]  # Each stacks one matrix per expert.


def get_original_name(name: str) -> str:
    """Return the name that a weight or a module of an adapted model had before it was adapted."""
    return ".".join(component for component in name.split(".") if component != BASE_LAYER)


def select_targets(
    model: nn.Module,
    patterns: str | list[str],
    trained_parameter_ids: set[int],
    read_saved_names: Callable[[], Iterable[str]] | None,
) -> LoraTargets:
    """Return the full names that `patterns` selects. Raises `InputError` if a pattern selects nothing.

    Earlier releases adapted no experts and excluded no layers from `all-linear`. For those, the weight names from
    `read_saved_names` determine the targets, so that a saved model keeps its adapters.
    """
    layers = _find_frozen_layers(model, trained_parameter_ids)
    expert_parameters = [
        f"{layer_name}.{name}"
        for layer_name, layer in model.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if type(layer).__name__.endswith("Experts")
        and parameter.ndim == 3
        and id(parameter) not in trained_parameter_ids
    ]
    if isinstance(patterns, str):
        layer_names = _select_linear_layers(model, layers)
        excluded_names = _find_excluded_layers(model, layer_names)
    else:
        layer_names, expert_parameters = _match_patterns(patterns, layers, expert_parameters)
        excluded_names = set()
    if read_saved_names and (expert_parameters or excluded_names):
        adapted_names = {
            get_original_name(name.partition(".lora_")[0]) for name in read_saved_names() if ".lora_" in name
        }
        excluded_names -= adapted_names
        expert_parameters = [name for name in expert_parameters if name.rpartition(".")[0] in adapted_names]
    layer_names = [name for name in layer_names if name not in excluded_names]
    if not (layer_names or expert_parameters):
        raise InputError(f"train.lora.targets={patterns}, but the model has no linear layer to adapt. List its layers.")
    return LoraTargets(layer_names, expert_parameters)


def _find_frozen_layers(model: nn.Module, trained_parameter_ids: set[int]) -> dict[str, nn.Module]:
    layers = {}
    for name, layer in model.named_modules():
        weight = next(layer.parameters(recurse=False), None)
        if name and weight is not None and id(weight) not in trained_parameter_ids:
            layers[name] = layer
    return layers


def _select_linear_layers(model: Any, layers: dict[str, nn.Module]) -> list[str]:
    """Return the names of the linear and attention layers, except for a language model's output projection."""
    output_projection = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    embedding_weight_ids = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    # `nn.MultiheadAttention` reads the weights of its `out_proj` without calling it, so it is adapted as a unit.
    attention_names = [name for name, layer in layers.items() if isinstance(layer, nn.MultiheadAttention)]
    linear_names = []
    for name, layer in layers.items():
        is_linear = isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"
        if not is_linear or layer is output_projection or id(layer.weight) in embedding_weight_ids:
            continue
        if name.rpartition(".")[0] not in attention_names:
            linear_names.append(name)
    return linear_names + attention_names


def _find_excluded_layers(model: nn.Module, layer_names: list[str]) -> set[str]:
    """Return the layers that `all-linear` skips: uncalled ones, and those outside a composite's language model."""
    excluded_names = set()
    for name in layer_names:
        parent_name, _, attribute_name = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        if attribute_name in _UNCALLED_MAMBA_LAYER_NAMES and hasattr(parent, "A_log") and hasattr(parent, "D"):
            excluded_names.add(name)
    text_layer_names = {name for name in layer_names if "language_model" in name.split(".")}
    if text_layer_names and hasattr(getattr(model, "config", None), "text_config"):
        excluded_names |= set(layer_names) - text_layer_names
    return excluded_names


def _match_patterns(patterns: list[str], layers: Collection[str], expert_parameters: list[str]) -> LoraTargets:
    """Return the layers and expert parameters that match `patterns`. Raises `InputError` if one has no match.

    An expert parameter matches by its name or its module's. `gate_up_proj` also matches if `patterns` lists both
    `gate_proj` and `up_proj`.
    """
    expert_modules = {name: name.rpartition(".")[0] for name in expert_parameters}
    layer_names = [name for name in layers if name not in expert_modules.values()]
    has_both_unfused_names = _UNFUSED_PROJECTION_NAMES.issubset(patterns)
    targets = LoraTargets([], [])
    for pattern in patterns:
        is_unfused_name = has_both_unfused_names and pattern in _UNFUSED_PROJECTION_NAMES
        matching_layers = [name for name in layer_names if _matches_suffix(name, pattern)]
        matching_parameters = [
            name
            for name, module_name in expert_modules.items()
            if _matches_suffix(name, pattern)
            or _matches_suffix(module_name, pattern)
            or (is_unfused_name and _matches_suffix(name, _FUSED_PROJECTION_NAME))
        ]
        if not (matching_layers or matching_parameters):
            suffixes = dict.fromkeys(name.rpartition(".")[2] for name in (*layers, *expert_parameters))
            raise InputError(
                f"train.lora.targets: '{pattern}' matches no layer. {format_suggestion(pattern, suffixes)}"
            )
        targets.layers.extend(matching_layers)
        targets.expert_parameters.extend(matching_parameters)
    return LoraTargets(*(list(dict.fromkeys(names)) for names in targets))


def _matches_suffix(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")
