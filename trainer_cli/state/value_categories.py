"""Classify Python values by how they can be saved."""

import argparse
import csv
import enum
import functools
import io
import logging
import queue
import socket
import sqlite3
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trainer_cli.state.torch_hooks import TorchHook
from trainer_cli.state.tree import IMMUTABLE_TYPES, SCALAR_TYPES
from trainer_cli.utils.randomness import GENERATOR_TYPES
from trainer_cli.utils.tensors import is_sharded
from trainer_cli.utils.user_code import is_standard_library, is_user_module


class ValueCategory(enum.Enum):
    VALUE = enum.auto()  # Immutable, and stored directly.
    COMPOSITE = enum.auto()  # Immutable, but its items may be mutable: a tuple or a bound method.
    OBJECT = enum.auto()  # It has mutable slots, and possibly contents.
    CODE = enum.auto()  # A class, function or module in user code, whose variables may have state.
    OPAQUE = enum.auto()  # Its state cannot be inspected.


TORCH_HELPER_MODULES = ("torch.nn.utils.", "torch.optim.", "torch.distributions.", "torch.amp.grad_scaler")
_COMPOSITE_TYPES = (
    *(tuple, frozenset, TorchHook, weakref.ref),
    *(types.MethodType, functools.partial, staticmethod, classmethod, property),
)
_OBJECT_TYPES = (
    *(dict, list, deque, set, types.SimpleNamespace, argparse.Namespace, *GENERATOR_TYPES),
    *(nn.Module, torch.optim.Optimizer, RemovableHandle, torch.quasirandom.SobolEngine, torch.utils.data.Sampler),
    *(UserDict, UserList, ChainMap),
)
_RESOURCE_TYPES = (
    io.IOBase,
    type(csv.writer(io.StringIO())),
    sqlite3.Connection,
    sqlite3.Cursor,
    logging.Logger,
    socket.socket,
    threading.Thread,
    type(threading.Lock()),
    type(threading.RLock()),
    types.ModuleType,
)
_OPAQUE_PACKAGES = ("torch", "trainer_cli")  # Apart from `_OBJECT_TYPES`, their attributes are implementation details.
_SUPPORTED_LAYOUTS = (torch.strided, torch.sparse_coo)
_MAX_INSPECTED_ITEMS = 200


def classify_value(value: Any) -> ValueCategory:
    """Return the category that determines how `value` is saved."""
    if isinstance(value, Tensor):
        return ValueCategory.OBJECT if _is_supported_tensor(value) else ValueCategory.OPAQUE
    category = _classify_type(type(value))  # type: ignore[arg-type]
    if category is not None:
        return category
    if isinstance(value, np.ndarray):
        is_supported = value.dtype.kind in "biufcU" and not isinstance(value, np.memmap | np.ma.MaskedArray)
        return ValueCategory.OBJECT if is_supported else ValueCategory.OPAQUE
    if isinstance(value, types.ModuleType):
        return ValueCategory.CODE if is_user_module(value.__name__) else ValueCategory.OPAQUE
    if isinstance(value, types.FunctionType) and "<" in value.__code__.co_qualname:
        return ValueCategory.OBJECT  # A closure or lambda is created at run time, like any other object.
    if isinstance(value, type | types.FunctionType):
        return ValueCategory.CODE if is_user_module(value.__module__) else ValueCategory.OPAQUE
    return ValueCategory.OPAQUE if is_resource(value) else ValueCategory.OBJECT


def _is_supported_tensor(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return is_sharded(tensor)
    return tensor.layout in _SUPPORTED_LAYOUTS


@functools.cache
def _classify_type(cls: type) -> ValueCategory | None:
    """Return the category of all instances of `cls`, or None if it depends on the instance."""
    module_name = cls.__module__ or ""
    if cls in SCALAR_TYPES or issubclass(cls, (*IMMUTABLE_TYPES, enum.Enum)):
        return ValueCategory.VALUE
    if issubclass(cls, _COMPOSITE_TYPES):
        return ValueCategory.COMPOSITE
    if issubclass(cls, (np.ndarray, type, types.FunctionType, types.ModuleType)):
        return None
    if issubclass(cls, _OBJECT_TYPES) or module_name.startswith(TORCH_HELPER_MODULES):
        return ValueCategory.OBJECT
    if is_user_module(module_name):
        return ValueCategory.OPAQUE if issubclass(cls, _RESOURCE_TYPES) else ValueCategory.OBJECT
    has_instance_dict = bool(cls.__dictoffset__)
    if module_name.partition(".")[0] in _OPAQUE_PACKAGES or is_standard_library(module_name) or not has_instance_dict:
        return ValueCategory.OPAQUE
    return None


def is_resource(value: Any) -> bool:
    """Return whether `value` is or contains a resource, such as an open file or a socket, which affects no result."""
    return not isinstance(value, queue.Queue) and _contains_resource(value, max_depth=4)  # A queue's locks guard data.


def _contains_resource(value: Any, max_depth: int) -> bool:
    if isinstance(value, _RESOURCE_TYPES):
        return True
    if max_depth == 0 or isinstance(value, type | Tensor | nn.Module):
        return False
    children = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return any(_contains_resource(child, max_depth - 1) for child in list(children.values())[:_MAX_INSPECTED_ITEMS])


def is_iterator(value: Any) -> bool:
    """Return whether `value` is an iterator other than a resource. Python cannot read an iterator's position."""
    return isinstance(value, Iterator) and not isinstance(value, _RESOURCE_TYPES)


def get_composite_items(composite: Any) -> tuple[Any, ...]:
    """Return the values that a value of the category `COMPOSITE` refers to."""
    match composite:
        case tuple() | frozenset():
            return tuple(composite)
        case TorchHook():
            return composite.function, composite.position, composite.flags
        case types.MethodType():
            return composite.__self__, composite.__func__
        case functools.partial():
            return composite.func, composite.args, tuple(composite.keywords.items())
        case property():
            return composite.fget, composite.fset
        case weakref.ref():
            return (composite(),)
    return (composite.__func__,)
