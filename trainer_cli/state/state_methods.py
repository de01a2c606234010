"""The explicit state interface: `state_dict` and `load_state_dict`, or `get_extra_state` and `set_extra_state`.

A class that defines one of these pairs may list the top-level keys of its state in `state_keys`. Loading a state with
any other key is then an error. The list applies only to the class that defines the methods, and to subclasses that
do not override them.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

_STATE_DICT_METHODS = ("state_dict", "load_state_dict")
_EXTRA_STATE_METHODS = ("get_extra_state", "set_extra_state")


class StateMethods(NamedTuple):
    save: Callable[[], Any]
    load: Callable[[Any], None]
    keys: Collection[str] | None  # None if the class does not declare `state_keys`.


def find_state_methods(obj: object) -> StateMethods | None:
    """Return the bound state methods of `obj`, or None. Those defined by torch are skipped."""
    for save_name, load_name in _list_candidate_methods(obj):
        save_function = getattr(type(obj), save_name, None)
        if save_function is None or not hasattr(type(obj), load_name):
            continue
        if not getattr(save_function, "__module__", "").startswith("torch."):
            defining_class = next(cls for cls in type(obj).__mro__ if save_name in vars(cls))
            keys = vars(defining_class).get("state_keys")
            return StateMethods(getattr(obj, save_name), getattr(obj, load_name), keys)
    return None


@contextmanager
def preserve_explicit_state(obj: object) -> Iterator[None]:
    """Restore `obj` through its state methods after the block, if it has them."""
    methods = find_state_methods(obj)
    state = copy.deepcopy(methods.save()) if methods else None
    yield
    if methods:
        methods.load(state)


def _list_candidate_methods(obj: object) -> list[tuple[str, str]]:
    if isinstance(obj, nn.Module):
        return [_EXTRA_STATE_METHODS]
    if isinstance(obj, torch.optim.Optimizer):
        return [_STATE_DICT_METHODS, _EXTRA_STATE_METHODS]
    return [_STATE_DICT_METHODS]
