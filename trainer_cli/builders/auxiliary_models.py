"""Building a task's auxiliary models at the start of a run, and verifying them on resume."""

from collections.abc import Mapping

from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.checkpoint.base_weights import digest_weights
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.distributed import fsdp
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.tasks.base import build_frozen_models


def attach_auxiliary_models(forward_pass: ForwardPass, is_sharded: bool) -> dict[str, str]:
    """Build the task's auxiliary models on the device, or sharded across ranks. Return each one's weight digest."""
    models = build_frozen_models(forward_pass.task)
    digests = {name: digest_weights(get_model_weights(model)) for name, model in models.items()}
    for model in models.values():
        if is_sharded:
            fsdp.shard_model(model, forward_pass.group, forward_pass.autocast_dtype)
        else:
            model.to(forward_pass.group.device)
    forward_pass.context.auxiliary_models = models
    return digests


def check_auxiliary_digests(saved_digests: Mapping[str, str], digests: Mapping[str, str], start: StartPoint) -> None:
    """Raise `InputError` if an auxiliary model differs from the checkpoint's, unless `start` allows changes."""
    changed_names = [name for name in {**saved_digests, **digests} if saved_digests.get(name) != digests.get(name)]
    if not changed_names:
        return
    change = f"the weights of the task's auxiliary models have changed: {format_truncated_list(changed_names)}"
    if not start.allows_changes:
        raise InputError(
            f"Cannot resume exactly, because {change}. Make `build_auxiliary_models` return the original weights, "
            "or add --allow-changes."
        )
    start.changes.append(change)
