"""Restore the values that a model's constructor produced in the run that trained its saved weights."""

from collections.abc import Collection

import torch
from torch import nn

from trainer_cli.checkpoint.attributes import load_attributes
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.checkpoint.weights import get_model_weights, read_weights
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.state_map import StateEntry, StateMap
from trainer_cli.utils.log import log


def restore_initial_values(state: StateMap, attributes: SavedState, changes: Collection[str], model_name: str) -> None:
    """Restore the initial values in `attributes`, given the config's `changes` since `model_name` was saved.

    Raises `InputError` if a value differs and cannot be restored.
    """
    if attributes.unserializable:
        log.warning(
            f"{model_name} is missing the values of {format_truncated_list(attributes.unserializable)}, which "
            "could not be saved. If inference reads them, its results differ from the run's."
        )
    reconfigured_entries = [entry for entry in state.entries if any(change.startswith(entry) for change in changes)]
    if differing_names := state.restore_initial_values(attributes, reconfigured_entries):
        raise InputError(
            f"{model_name} was trained with different values of {format_truncated_list(differing_names)} than this "
            "process has constructed. Seed or sort their inputs, or register a tensor as a buffer. "
            "If a value cannot affect results, list its attribute in the class's `not_saved`."
        )


def inherit_initial_values(model: nn.Module, saved_model: SavedModel | None, config: TrainerConfig) -> None:
    """Restore the initial values of `saved_model` in a `model` that starts a new run from its weights."""
    device = torch.device("cpu")
    attributes = load_attributes(saved_model, device) if saved_model else None
    if saved_model is None or attributes is None or not attributes.initial_values:
        return
    saved_options = saved_model.read_config_dict()["model"]
    if saved_options["type"] != config.model.type:
        return
    weights = get_model_weights(model)
    saved_weights = read_weights(saved_model, lazy=True)
    has_same_shapes = all(weights[name].shape == saved_weights[name].shape for name in weights.keys() & saved_weights)
    is_same_model = has_same_shapes and saved_options == config.to_dict()["model"]
    state = StateMap({"model": StateEntry(model, for_inference=True)}, lambda: weights, device)
    restore_initial_values(state, attributes, () if is_same_model else ("model",), saved_model.name)
