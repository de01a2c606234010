"""Read and write the direct state of one object as named slots.

A slot is an attribute, a dict entry or a closure variable. A name that begins with `$` describes the object itself.
Tensors, arrays and random generators also have contents, which are handled separately because they can be large.
"""

import dis
import functools
import types
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from trainer_cli.state.torch_hooks import HOOK_PREFIX, TorchHook, read_hooks, write_hooks
from trainer_cli.utils.randomness import GENERATOR_TYPES, get_generator_state, set_generator_state
from trainer_cli.utils.tensors import copy_into, is_sharded
from trainer_cli.utils.user_code import is_user_module

Slots = dict[str, Any]
GLOBAL_PREFIX = "$global "
TYPES_WITH_CONTENTS = (Tensor, np.ndarray, *GENERATOR_TYPES)

_MAX_NAMED_ENTRIES = 256  # A larger dict stores all values in the slot `$values`, for speed.
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl", "_initialize_hook", "_load_hook"}


def read_slots(obj: Any) -> Slots:
    """Return the slots of `obj`. Their values are not copied."""
    if isinstance(obj, Tensor):
        return _read_tensor(obj)
    if isinstance(obj, nn.Module):
        return _read_module(obj)
    if isinstance(obj, dict):
        return _read_dict(obj)
    if isinstance(obj, list | deque | set):
        return {"$items": tuple(obj), **getattr(obj, "__dict__", {})}
    if isinstance(obj, np.random.Generator):
        return _read_seed_sequence(obj)
    if isinstance(obj, (*TYPES_WITH_CONTENTS, RemovableHandle)):
        return {}
    if isinstance(obj, types.FunctionType):
        return _read_function(obj)
    if isinstance(obj, type | types.ModuleType):
        return _read_namespace(obj)
    return _read_instance(obj)


def write_slots(obj: Any, slots: Slots) -> None:
    """Make `slots` the only slots of `obj`. Slots that already have the right value are not written."""
    changed_slots, removed_slots = diff_slots(read_slots(obj), slots)
    differing_slots = [*changed_slots, *removed_slots]
    if not differing_slots:
        return
    if any(slot.startswith(HOOK_PREFIX) for slot in differing_slots):
        write_hooks(obj, slots)
    if isinstance(obj, nn.Module):
        _write_module(obj, slots, differing_slots)
    elif isinstance(obj, dict):
        _write_dict(obj, slots)
    elif isinstance(obj, types.FunctionType):
        _write_function(obj, changed_slots, removed_slots)
    else:
        _write_special_slots(obj, changed_slots)
        _write_attributes(obj, changed_slots, removed_slots)


def diff_slots(old_slots: Slots, new_slots: Slots) -> tuple[Slots, list[str]]:
    """Return the slots that `new_slots` adds or changes, and the names of those that it removes."""
    changed_slots = {
        slot: value
        for slot, value in new_slots.items()
        if slot not in old_slots or not is_same_value(old_slots[slot], value)
    }
    return changed_slots, [slot for slot in old_slots if slot not in new_slots]


def is_same_value(first_value: Any, second_value: Any) -> bool:
    """Return whether two slot values are identical objects, equal scalars, or tuples of those."""
    if first_value is second_value:
        return True
    if type(first_value) is not type(second_value):
        return False
    if type(first_value) is tuple:
        return len(first_value) == len(second_value) and all(map(is_same_value, first_value, second_value))
    if isinstance(first_value, TorchHook):
        return first_value.function is second_value.function and first_value.position == second_value.position
    return isinstance(first_value, str | int | float) and first_value == second_value


def read_contents(obj: Any) -> Any:
    """Return the values of a tensor or array, without a copy, or the state of a random generator."""
    if isinstance(obj, Tensor):
        return obj.detach()
    return obj if isinstance(obj, np.ndarray) else get_generator_state(obj)


def write_contents(obj: Any, contents: Any) -> None:
    """Write `contents`, a result of `read_contents`, into `obj`, in place where possible."""
    if isinstance(obj, Tensor):
        if obj.is_sparse or obj.shape != contents.shape or obj.dtype != contents.dtype:
            obj.data = contents.to(obj.device, copy=True)
        elif 0 not in obj.stride() or obj.numel() <= 1:  # An expanded view is not writable.
            copy_into(obj.detach(), contents)
    elif not isinstance(obj, np.ndarray):
        set_generator_state(obj, contents)
    elif obj.flags.writeable:
        obj[...] = contents


def _read_tensor(tensor: Tensor) -> Slots:
    slots: Slots = {
        "$shape": tuple(tensor.shape),
        "$order": _get_memory_order(tensor),
        "$requires_grad": tensor.requires_grad and tensor.is_leaf,
    }
    if not is_sharded(tensor):
        # Dynamo sets attributes on the tensors that it traces.
        slots |= {name: value for name, value in vars(tensor).items() if "_dynamo_" not in name}
    if tensor.is_leaf:  # The hooks of an activation are released with its graph.
        slots |= read_hooks(tensor, Tensor)
    return slots


def _get_memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the axes from outermost to innermost, or None for row-major order. Rounding depends on that order."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or 0 in tensor.stride():
        return None
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
    return None if order == sorted(order) else tuple(order)


def _read_seed_sequence(generator: np.random.Generator) -> Slots:
    """Return the state that `spawn` advances, which is not part of the bit generator's."""
    sequence = generator.bit_generator.seed_seq
    if not isinstance(sequence, np.random.SeedSequence):
        return {}
    entropy: Any = sequence.entropy
    if not isinstance(entropy, int):
        entropy = tuple(np.ravel(entropy).tolist())
    return {"$seed_sequence": (entropy, sequence.spawn_key, sequence.pool_size, sequence.n_children_spawned)}


def _read_namespace(namespace: type | types.ModuleType) -> Slots:
    slots = {
        name: value for name, value in vars(namespace).items() if not name.startswith(("__", "_abc")) or callable(value)
    }
    return slots | {"$bases": getattr(namespace, "__bases__", ())}


def _read_instance(obj: Any) -> Slots:
    slots = {name: getattr(obj, name) for name in _list_declared_slots(type(obj)) if hasattr(obj, name)}  # type: ignore[arg-type]
    slots |= getattr(obj, "__dict__", {})
    if isinstance(obj, torch.optim.Optimizer):
        slots = {name: value for name, value in slots.items() if not name.startswith("_optimizer_")}
        slots |= read_hooks(obj, torch.optim.Optimizer)
    return slots | {"$class": type(obj)}


@functools.cache
def _list_declared_slots(cls: type) -> list[str]:
    """Return the names in the `__slots__` of `cls` and its bases."""
    members = (item for base in cls.__mro__[:-1] for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"]


def _write_special_slots(obj: Any, changed_slots: Slots) -> None:
    if "$items" in changed_slots:
        obj.clear()
        add_items = obj.update if isinstance(obj, set) else obj.extend
        add_items(changed_slots["$items"])
    if "$seed_sequence" in changed_slots:
        entropy, spawn_key, pool_size, child_count = changed_slots["$seed_sequence"]
        sequence = obj.bit_generator.seed_seq  # Its attributes are read-only.
        sequence.__init__(entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=child_count)
    if "$order" in changed_slots and not is_sharded(obj):
        order = list(changed_slots["$order"] or range(obj.ndim))
        obj.data = torch.empty_permuted(obj.shape, order, dtype=obj.dtype, device=obj.device).copy_(obj.data)
    if "$requires_grad" in changed_slots and obj.is_leaf:
        obj.requires_grad_(changed_slots["$requires_grad"])


def _write_attributes(obj: Any, changed_slots: Slots, removed_slots: list[str]) -> None:
    # A custom __setattr__ is bypassed, since it may raise or have side effects.
    base_class: Any = type if isinstance(obj, type) else object
    for name in removed_slots:
        if name[0] != "$":
            base_class.__delattr__(obj, name)
    for name, value in changed_slots.items():
        if name[0] != "$":
            base_class.__setattr__(obj, name, value)


def _read_dict(mapping: dict[Any, Any]) -> Slots:
    slots: Slots = {"$keys": tuple(mapping)}
    if len(mapping) <= _MAX_NAMED_ENTRIES and all(type(key) is str and key[:1] != "$" for key in mapping):
        slots |= dict.items(mapping)
    else:
        slots["$values"] = tuple(mapping.values())
    if isinstance(mapping, defaultdict):
        slots["$default_factory"] = mapping.default_factory
    attributes = getattr(mapping, "__dict__", None)
    if attributes and attributes is not mapping:
        slots["$attributes"] = tuple(attributes.items())
    return slots


def _write_dict(mapping: dict[Any, Any], slots: Slots) -> None:
    keys = slots.get("$keys", ())
    if "$values" in slots:
        entries = list(zip(keys, slots["$values"], strict=True))
    else:
        entries = [(key, slots[key]) for key in keys if key in slots]
    base_class: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    base_class.clear(mapping)
    for key, value in entries:
        base_class.__setitem__(mapping, key, value)
    if isinstance(mapping, defaultdict):
        mapping.default_factory = slots.get("$default_factory")
    if "$attributes" in slots:
        vars(mapping).update(slots["$attributes"])


def _read_module(module: nn.Module) -> Slots:
    slots = {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}
    slots["training"] = module.training
    slots["$class"] = get_original_class(module)
    slots["$non_persistent"] = tuple(sorted(module._non_persistent_buffers_set))
    slots["$has_full_backward_hooks"] = module._is_full_backward_hook
    for table in _MODULE_TABLES:
        entries = dict(getattr(module, table).items())
        slots[f"${table}"] = tuple(entries)
        slots |= entries
    return slots | read_hooks(module, nn.Module)


def _write_module(module: nn.Module, slots: Slots, differing_slots: list[str]) -> None:
    registered_names = set()
    for table in _MODULE_TABLES:
        names = [name for name in slots[f"${table}"] if name in slots]
        registered_names.update(names)
        has_changed_keys = f"${table}" in differing_slots
        if has_changed_keys:
            getattr(module, table).clear()
        for name in names:
            if has_changed_keys or name in differing_slots:
                getattr(module, table)[name] = slots[name]
    attributes = vars(module)
    for name in attributes.keys() - _MODULE_INTERNALS:
        if name in registered_names or name not in slots:
            del attributes[name]
    for name, value in slots.items():
        if name[0] != "$" and name != "training" and name not in registered_names:
            attributes[name] = value
    module.training = slots["training"]
    attributes["_non_persistent_buffers_set"] = set(slots["$non_persistent"])
    attributes["_is_full_backward_hook"] = slots["$has_full_backward_hooks"]
    if "$_modules" in differing_slots:
        _match_class_to_parametrizations(module)


def get_original_class(obj: Any) -> type:
    """Return the class that `obj` was constructed from, ignoring the subclass that `parametrize` injects."""
    cls = type(obj)
    return cls.__bases__[0] if cls.__module__ == parametrize.__name__ and "Parametrized" in cls.__name__ else cls


def _match_class_to_parametrizations(module: nn.Module) -> None:
    module.__class__ = get_original_class(module)
    if parametrizations := module._modules.get("parametrizations"):
        parametrize._inject_new_class(module)
        for name in parametrizations._modules:
            parametrize._inject_property(module, name)


def _get_closure_cells(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _read_function(function: types.FunctionType) -> Slots:
    keyword_defaults = tuple((function.__kwdefaults__ or {}).items())
    slots = {"$defaults": function.__defaults__, "$keyword_defaults": keyword_defaults, **vars(function)}
    for name, cell in _get_closure_cells(function).items():
        with suppress(ValueError):  # The variable is not assigned yet.
            slots[name] = cell.cell_contents
    if is_user_module(function.__globals__.get("__name__", "")):
        names = (name for name in get_global_names(function.__code__) if name in function.__globals__)
        slots |= {GLOBAL_PREFIX + name: function.__globals__[name] for name in names}
    return slots


def _write_function(function: types.FunctionType, changed_slots: Slots, removed_slots: list[str]) -> None:
    cells = _get_closure_cells(function)
    for name, value in changed_slots.items():
        if name in cells:
            cells[name].cell_contents = value
        elif name.startswith(GLOBAL_PREFIX):
            function.__globals__[name.removeprefix(GLOBAL_PREFIX)] = value
        elif name == "$defaults":
            function.__defaults__ = value
        elif name == "$keyword_defaults":
            function.__kwdefaults__ = dict(value)
        else:
            vars(function)[name] = value
    for name in removed_slots:
        vars(function).pop(name, None)


@functools.cache
def get_global_names(code: types.CodeType) -> tuple[str, ...]:
    """Return the global variables that `code`, or a function nested in it, reads or writes."""
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname.endswith("_GLOBAL")]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += get_global_names(constant)
    return tuple(dict.fromkeys(names))
