"""Convert state.json from format 1, which grouped state by category, to format 2's map of named objects."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer_cli.config.merging import Tree
from trainer_cli.config.schema import DEFAULT_OPTIMIZER_NAME
from trainer_cli.utils.randomness import find_generators, set_generator_state

_MODULE_INTERNALS = set(vars(nn.Module()))
_UNCHANGED_KEYS = ("position", "stopped_early", "plan", "live_weights", "hook_entries", "generators")


def migrate_training_state_v1(state: Tree) -> Tree:
    """Convert the state_dicts.

    The model's and optimizer's state can only be converted once those objects exist, so it is returned under
    `format_1`, for `restore_state_v1`.
    """
    state_dicts = dict(state["parts"])
    model_state = state_dicts.pop("model", None)
    settings = state["settings"]

    metric_logger_state = state_dicts["journal"]
    loss_sums = {key: {"loss": sums} if sums[1] else {} for key, sums in metric_logger_state["sums"].items()}
    state_dicts["journal"] = metric_logger_state | {"sums": loss_sums}

    step_state = dict(state_dicts["step"])
    loss_scale = step_state.pop("loss_scale")
    state_dicts["step"] = step_state | {"loss_scales": {DEFAULT_OPTIMIZER_NAME: loss_scale} if loss_scale else {}}

    position = dict(state["position"])
    state_dicts["loader"] = {"samples": position.pop("samples")}
    state_dicts[f"rates.{DEFAULT_OPTIMIZER_NAME}"] = {
        "lr_scale": settings["lr_scale"],
        "factor": settings["factor"],
        "scheduler_steps": 0,
    }
    return {key: state[key] for key in _UNCHANGED_KEYS} | {
        "position": position,
        "saved": {"objects": {}, "state_dicts": state_dicts},
        "by_process": [],
        "format_1": {
            "model": model_state,
            "models": state.get("models", []),
            "moments": state["optimizer"],
            "settings": settings,
        },
    }


def restore_state_v1(stored_state: Tree, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Write the `format_1` entry of a converted state into `model` and `optimizer`.

    A mid-epoch resume calls this twice, so the first call records in `stored_state` how the config built both objects.
    """
    built_groups = stored_state.setdefault("built_groups", [dict(group) for group in optimizer.param_groups])
    settings = stored_state["settings"]
    for edits, built_group, group in zip(settings["groups"], built_groups, optimizer.param_groups, strict=False):
        group.update(built_group)
        for key, (original_value, edited_value) in edits.items():
            if _convert_tuple_to_list(built_group.get(key)) == original_value:
                group[key] = edited_value
        if "lr" not in edits or edits["lr"][0] != built_group["lr"]:
            group["lr"] = group["base_lr"] * settings["factor"]
    for name, parameter in model.named_parameters():
        if name in stored_state["moments"]:
            optimizer.state[parameter] = copy.deepcopy(stored_state["moments"][name])
    if stored_state["model"]:
        built_frozen_names = stored_state.setdefault("built_frozen", _list_frozen_names(model))
        _restore_model(copy.deepcopy(stored_state["model"]), model, built_frozen_names)


def _restore_model(state: Tree, model: nn.Module, built_frozen_names: list[str]) -> None:
    device = next(model.parameters()).device
    for name, module in model.named_modules():
        _restore_module(state["modules"].get(name, {}), module, device)
    initially_frozen_names, frozen_names = state["frozen"]
    if initially_frozen_names != built_frozen_names:  # train.freeze has changed, and takes precedence.
        return
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen_names)
    for name, module in model.named_modules():
        module.training = name not in state["evaluating"]


def _restore_module(state: Tree, module: nn.Module, device: torch.device) -> None:
    attributes = vars(module)
    for key, (_, value) in state.get("settings", {}).items():
        attributes[key] = tuple(value) if isinstance(attributes.get(key), tuple) and value else value
    for key, tensor in state.get("tensors", {}).items():
        current_tensor = getattr(module, key, None)
        setattr(module, key, tensor.to(getattr(current_tensor, "device", device)))
    for key, value in state.get("data", {}).items():
        attributes[key] = _restore_in_place(attributes.get(key), value, device)
    values = [value for key, value in attributes.items() if key not in _MODULE_INTERNALS]
    generators = [generator for value in values for generator in find_generators(value, depth=2)]
    for generator, generator_state in zip(generators, state.get("generators", ()), strict=False):
        set_generator_state(generator, generator_state)
    for extra_state in state.get("extra", ()):
        module.set_extra_state(extra_state)


def _list_frozen_names(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


def _convert_tuple_to_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _restore_in_place(current_value: Any, saved_value: Any, device: torch.device) -> Any:
    """Return `saved_value`, reusing the containers and arrays of `current_value`, which modules may share."""
    if isinstance(saved_value, Tensor):
        return saved_value.to(getattr(current_value, "device", device))
    if isinstance(saved_value, dict):
        return _restore_dict_in_place(current_value, saved_value, device)
    if isinstance(saved_value, list | deque | tuple):
        return _restore_sequence_in_place(current_value, saved_value, device)
    are_arrays = isinstance(saved_value, np.ndarray) and isinstance(current_value, np.ndarray)
    if are_arrays and current_value.shape == saved_value.shape and current_value.flags.writeable:
        current_value[...] = saved_value
        return current_value
    return saved_value


def _restore_dict_in_place(current_dict: Any, saved_value: dict[Any, Any], device: torch.device) -> dict[Any, Any]:
    target = current_dict if isinstance(current_dict, dict) else type(saved_value)()
    has_default = getattr(target, "default_factory", None) is not None
    entries = {}
    for key, value in saved_value.items():
        current_value = target[key] if key in target or has_default else None
        entries[key] = _restore_in_place(current_value, value, device)
    target.clear()
    for key, value in entries.items():  # `Counter.update` would add instead of assigning.
        target[key] = value
    return target


def _restore_sequence_in_place(current_value: Any, saved_value: Any, device: torch.device) -> Any:
    has_same_type = type(current_value) is type(saved_value)
    current_items = dict(enumerate(current_value)) if has_same_type else {}
    items = [_restore_in_place(current_items.get(index), value, device) for index, value in enumerate(saved_value)]
    if isinstance(saved_value, tuple):
        return tuple(items)
    sequence = current_value if has_same_type else saved_value
    sequence.clear()
    sequence.extend(items)
    return sequence
