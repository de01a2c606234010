"""The saved attributes of a model and its task: all the state that inference needs besides the weights."""

import json

import torch
from safetensors.torch import load, save
from torch import Tensor

from trainer_cli.checkpoint.migrations.v2_objects import migrate_objects_v2
from trainer_cli.checkpoint.reader import ATTRIBUTE_TENSORS_FILE, ATTRIBUTES_FILE, SavedModel
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.tree import decode_tree, encode_tree
from trainer_cli.utils.tensors import gather_full_tensor


def serialize_attributes(state: SavedState) -> dict[str, bytes]:
    """Return each attribute file's contents by name. A built-in model that changed only its weights has none."""
    sections = {section: entries for section, entries in vars(state).items() if section != "constants"}
    if not any(sections.values()):
        return {}
    tensors: dict[str, Tensor] = {}
    encoded_sections = encode_tree(sections, tensors)
    files = {ATTRIBUTES_FILE: json.dumps(encoded_sections).encode()}
    if tensors:
        files[ATTRIBUTE_TENSORS_FILE] = save({key: _copy_to_host(tensor) for key, tensor in tensors.items()})
    return files


def _copy_to_host(tensor: Tensor) -> Tensor:
    return gather_full_tensor(tensor.detach()).to("cpu", copy=True).contiguous()


def load_attributes(saved_model: SavedModel, device: torch.device) -> SavedState | None:
    """Read the attribute files. Returns None for format 1, which did not store attributes for inference."""
    manifest = saved_model.manifest
    if manifest.format_version == 1:
        return None
    if ATTRIBUTES_FILE not in manifest.files:
        return SavedState()
    tensors = {}
    if ATTRIBUTE_TENSORS_FILE in manifest.files:
        tensors = load(saved_model.read_file(ATTRIBUTE_TENSORS_FILE))
    stored_sections = decode_tree(saved_model.read_json(ATTRIBUTES_FILE), tensors, device)
    if manifest.format_version == 2:
        stored_sections["objects"] = migrate_objects_v2(stored_sections["objects"])
    return SavedState.from_dict(stored_sections, f"{saved_model.name}/{ATTRIBUTES_FILE}")
