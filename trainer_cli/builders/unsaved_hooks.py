"""Detecting forward hooks that were registered after the model's construction, which a loaded model does not have."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer_cli.builders.dry_run import copy_and_prepare_batch
from trainer_cli.data.batch import Batch
from trainer_cli.engine.dispatch import is_built_in_hook
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.execution.trial_step import discard_side_effects, limit_rows
from trainer_cli.utils.log import log
from trainer_cli.utils.user_code import is_user_module

_COMPARED_ROW_COUNT = 2
_TOLERANCE = 1e-5  # Nondeterministic kernels round differently in each call.
_HookEntry = tuple[str, dict[int, Any], int]  # The layer's name, its table of hooks, and the hook's id.


class UnsavedHookCheck:
    """Detects forward hooks other than `constructed_hooks` that change the outputs in evaluation mode."""

    def __init__(self, constructed_hooks: list[Any]) -> None:
        self._constructed_hooks = constructed_hooks

    def check_if_due(self, runner: Runner) -> None:
        """Call `check_outputs` after an epoch or a validation. In between, a hook may be meant for training only."""
        if runner.batch_idx == 0 or runner.last_validation_step == runner.iter:
            self.check_outputs(runner)

    def check_outputs(self, runner: Runner) -> None:
        """Raise `InputError` on all ranks if removing the new hooks changes the outputs on any rank."""
        entries = self._list_new_hooks(runner.model)
        if not runner.group.all_reduce_max([len(entries)])[0]:
            return
        with runner.state.rollback_hook_changes():
            local_names = _find_affected_layers(runner.forward_pass, runner.train_dataloader.get_first_batch, entries)
        names = next(filter(None, runner.group.all_gather_object(local_names)), None)
        if not names:
            return
        if not runner.group.all_reduce_max([int(_may_remove_hooks_later(runner))])[0]:
            raise InputError(_format_message(names))
        log.warning(_format_message(names))

    def check_before_export(self, forward_pass: ForwardPass, get_batch: Callable[[], Batch]) -> None:
        """Raise `InputError` if removing the new hooks changes the outputs for `get_batch()`."""
        entries = self._list_new_hooks(forward_pass.model)
        if entries and (names := _find_affected_layers(forward_pass, get_batch, entries)):
            raise InputError(_format_message(names))

    def _list_new_hooks(self, model: nn.Module) -> list[_HookEntry]:
        return [
            (name, table, hook_id)
            for name, table, hook_id in _iterate_user_hooks(model)
            if table[hook_id] not in self._constructed_hooks
        ]


def list_forward_hooks(model: nn.Module) -> list[Any]:
    """Return the functions of user code that are registered as forward hooks on the layers of `model`."""
    return [table[hook_id] for _, table, hook_id in _iterate_user_hooks(model)]


def _find_affected_layers(
    forward_pass: ForwardPass, get_batch: Callable[[], Batch], entries: list[_HookEntry]
) -> list[str]:
    """Return the layer names of `entries` if removing those hooks changes the outputs, and otherwise none."""
    with suppress(Exception):  # The model may require the hooks, or have no evaluation mode.
        batch = limit_rows(get_batch(), _COMPARED_ROW_COUNT)
        outputs = _compute_outputs(forward_pass, batch, [])
        if not all(map(_are_close, outputs, _compute_outputs(forward_pass, batch, entries))):
            return [name for name, _, _ in entries]
    return []


def _format_message(layer_names: list[str]) -> str:
    return (
        f"A forward hook that was registered on {format_truncated_list(layer_names)} after construction changes the "
        "model's outputs in evaluation mode, and a loaded model would not have it. Register it in the model's "
        "constructor, or apply it only if `module.training`. If the saved model should lack it, "
        "set train.allow: [unsaved_forward_hooks]."
    )


def _may_remove_hooks_later(runner: Runner) -> bool:
    """Return whether train.max_steps has interrupted an epoch whose `after_train_epoch` calls custom code."""
    is_interrupted = runner.batch_idx > 0 and runner.iter == runner.config.train.max_steps
    return is_interrupted and any(
        "after_train_epoch" in hook.get_triggered_stages() and not is_built_in_hook(hook)
        for hook in runner.hooks.by_name.values()
    )


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(
        second.to(first.dtype), _TOLERANCE, _TOLERANCE, equal_nan=True
    )


def _iterate_user_hooks(model: nn.Module) -> Iterator[_HookEntry]:
    for name, module in model.named_modules(prefix="model"):
        for table in (module._forward_pre_hooks, module._forward_hooks):
            for hook_id, hook in table.items():
                if is_user_module(getattr(getattr(hook, "func", hook), "__module__", None) or "builtins"):
                    yield name, table, hook_id


def _compute_outputs(forward_pass: ForwardPass, batch: Batch, removed_hooks: list[_HookEntry]) -> list[Tensor]:
    with discard_side_effects(forward_pass), forward_pass.use_evaluation_mode():
        for _, table, hook_id in removed_hooks:
            del table[hook_id]
        outputs = forward_pass.compute_outputs(copy_and_prepare_batch(forward_pass, batch))
        return [leaf.clone() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor)]
