"""Read the training state of a checkpoint: everything that a resume needs besides the model's weights."""

from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from trainer_cli.checkpoint import shards
from trainer_cli.checkpoint.migrations.v1_training_state import migrate_training_state_v1
from trainer_cli.checkpoint.migrations.v2_fields import migrate_plan_v2
from trainer_cli.checkpoint.migrations.v2_objects import migrate_training_state_v2
from trainer_cli.checkpoint.reader import STATE_FILE, STATE_TENSORS_FILE, Checkpoint
from trainer_cli.state.stored_keys import check_known_keys
from trainer_cli.state.tree import decode_tree
from trainer_cli.utils.tensors import materialize_tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_STATE_KEYS = ("position", "stopped_early", "plan", "generators", "saved", "by_process", "live_weights", "hook_entries")


def read_plan(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the fields of the stored execution plan, or None for format 1, whose plan cannot be reused."""
    version = checkpoint.manifest.format_version
    if version == 1:
        return None
    plan = decode_tree(checkpoint.read_json(STATE_FILE)["state"]["plan"], {})
    return migrate_plan_v2(plan, checkpoint.read_config_dict()) if version == 2 else plan


def read_training_state(
    checkpoint: Checkpoint, device: torch.device, mesh: "DeviceMesh | None" = None
) -> dict[str, Any]:
    """Return the decoded contents of state.json, converted to the current format.

    Tensors that were on an accelerator go to `device`. Sharded ones are distributed over `mesh`, or else read in full.
    Raises `CorruptCheckpointError` or `UnknownStoredKeyError`.
    """
    location = f"{checkpoint.name}/{STATE_FILE}"
    contents = checkpoint.read_json(STATE_FILE)
    check_known_keys(contents, ("state", "sharded"), location)
    tensors = load_file(checkpoint.get_verified_path(STATE_TENSORS_FILE))
    tensors |= _read_sharded_tensors(checkpoint, contents["sharded"], mesh)
    state = decode_tree(contents["state"], tensors, device)

    version = checkpoint.manifest.format_version
    if version == 1:
        state = migrate_training_state_v1(state)
    else:
        check_known_keys(state, _STATE_KEYS, location)
    if version <= 2:
        state = migrate_training_state_v2(state, checkpoint.read_config_dict())
    check_known_keys(state["position"], ("pass", "step"), f"{location}: position")
    return state


def _read_sharded_tensors(
    checkpoint: Checkpoint, layouts: shards.ShardLayouts, mesh: "DeviceMesh | None"
) -> dict[str, Tensor]:
    if any("parts" not in layout for layout in layouts.values()):
        for filename in checkpoint.manifest.files:
            checkpoint.get_verified_path(filename)
        return shards.read_legacy_shards(layouts, checkpoint.path, mesh)
    lazy_tensors = shards.create_lazy_shard_tensors(layouts, checkpoint.get_verified_path)
    return {key: materialize_tensor(tensor, mesh) for key, tensor in lazy_tensors.items()}
