"""Read and write the hooks registered on a torch module, tensor or optimizer, as slots."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

HOOK_PREFIX = "$hook "
# For each owner type: its tables of hooks, each with the tables that store its hooks' options.
_HOOK_TABLES: dict[type, dict[str, tuple[str, ...]]] = {
    nn.Module: {
        "_forward_pre_hooks": ("_forward_pre_hooks_with_kwargs",),
        "_forward_hooks": ("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
        "_backward_pre_hooks": (),
        "_backward_hooks": (),
    },
    Tensor: {"_backward_hooks": (), "_post_accumulate_grad_hooks": ()},
    torch.optim.Optimizer: {"_optimizer_step_pre_hooks": (), "_optimizer_step_post_hooks": ()},
}


@dataclass
class TorchHook:
    """A registered hook. Its slot is named `$hook TABLE FUNCTION N`, since hook ids differ between processes."""

    function: Any
    position: int
    flags: tuple[str, ...]  # The option tables that list it.
    id: int | None = field(default=None, compare=False)


def read_hooks(owner: Any, owner_type: type) -> dict[str, TorchHook]:
    """Return the hooks of `owner` by slot name. `owner_type` is `nn.Module`, `Tensor` or `Optimizer`."""
    slots = {}
    for table, option_tables in _HOOK_TABLES[owner_type].items():
        hooks = getattr(owner, table, None)
        if not hooks:
            continue
        name_counts: Counter[str] = Counter()
        for position, (hook_id, function) in enumerate(hooks.items()):
            name = getattr(function, "__qualname__", type(function).__qualname__)
            if name.startswith("LazyModuleMixin."):  # A lazy module permanently removes this hook in its first call.
                continue
            name_counts[name] += 1
            flags = tuple(option_table for option_table in option_tables if hook_id in getattr(owner, option_table))
            slots[f"{HOOK_PREFIX}{table} {name} {name_counts[name]}"] = TorchHook(function, position, flags, hook_id)
    return slots


def write_hooks(owner: Any, slots: dict[str, Any]) -> None:
    """Replace the hooks of `owner` with the hooks among `slots`."""
    owner_type = _get_owner_type(owner)
    live_hooks = read_hooks(owner, owner_type)
    for table, option_tables in _HOOK_TABLES[owner_type].items():
        hooks = {slot: hook for slot, hook in slots.items() if slot.startswith(f"{HOOK_PREFIX}{table} ")}
        if getattr(owner, table, None) is None:
            if not hooks:
                continue
            setattr(owner, table, OrderedDict())
        for table_name in (table, *option_tables):
            getattr(owner, table_name).clear()
        live_ids = _match_live_ids(hooks, live_hooks)
        for slot, hook in sorted(hooks.items(), key=lambda item: item[1].position):
            hook_id = live_ids.get(slot) if hook.id is None else hook.id
            if hook_id is None:  # A negative id marks a hook that was restored, and not registered by user code.
                hook_id = -1 - RemovableHandle(getattr(owner, table)).id
            getattr(owner, table)[hook_id] = hook.function
            for flag in set(hook.flags) & set(option_tables):
                getattr(owner, flag)[hook_id] = True


def _match_live_ids(restored_hooks: dict[str, Any], live_hooks: dict[str, Any]) -> dict[str, int]:
    """Map each restored hook's slot to the id of a live hook of the same name, so that handles stay valid."""
    ids: dict[str, int] = {}
    for prefix in {f"{slot.rpartition(' ')[0]} " for slot in restored_hooks}:
        slots = [slot for slot in restored_hooks if slot.startswith(prefix)]
        slots.sort(key=lambda slot: restored_hooks[slot].position)
        live_ids = [hook.id for slot, hook in live_hooks.items() if slot.startswith(prefix)]
        if len(live_ids) > len(slots):  # User code has re-registered a hook that a previous restore added.
            live_ids = [hook_id for hook_id in live_ids if hook_id >= 0]
        ids |= zip(slots, live_ids, strict=False)
    return ids


def rebind_handle(handle: RemovableHandle, owner: Any, slot: str) -> None:
    """Make `handle.remove()` remove the hook in `slot` of `owner`, if there is one."""
    owner_type = _get_owner_type(owner)
    hook = read_hooks(owner, owner_type).get(slot)
    if hook is None or hook.id is None:
        return
    table = slot.split()[1]
    option_tables = [getattr(owner, option_table) for option_table in _HOOK_TABLES[owner_type][table]]
    RemovableHandle.__init__(handle, getattr(owner, table), extra_dict=option_tables)
    handle.id = hook.id


def _get_owner_type(owner: Any) -> type:
    return next(owner_type for owner_type in _HOOK_TABLES if isinstance(owner, owner_type))
