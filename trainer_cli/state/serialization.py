"""Encode a snapshot's slots as serializable data, and create objects from that data.

In the encoded form, a dict is always a tag. `{"ref": name}` refers to another object, and `{"keep": True}` marks a
value that is not saved, so that a restore keeps the live value.
"""

import enum
import functools
import random
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trainer_cli.state.code_names import create_closure, get_closure_name, get_code_name, resolve_code_name
from trainer_cli.state.slots import get_original_class
from trainer_cli.state.snapshot import Snapshot
from trainer_cli.state.torch_hooks import TorchHook
from trainer_cli.state.tree import SCALAR_TYPES, are_scalars
from trainer_cli.state.value_categories import ValueCategory, classify_value, get_composite_items, is_resource

KEEP = {"keep": True}
_COMPOSITE_TAGS: dict[type, str] = {
    TorchHook: "hook",
    functools.partial: "partial",
    weakref.ref: "weak",
    frozenset: "frozenset",
}
_COMPOSITE_FACTORIES: dict[str, Callable[..., Any]] = {
    "hook": TorchHook,
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **dict(keywords)),
    "weak": lambda target: weakref.ref(_TemporaryReferent() if target is None else target),
    "frozenset": lambda *items: frozenset(items),
    "tuple": lambda *items: items,
}
_CONTENT_TYPES: dict[str, type] = {
    "array": np.ndarray,
    "numpy_generator": np.random.Generator,
    "random_state": np.random.RandomState,
    "python_generator": random.Random,
    "torch_generator": torch.Generator,
}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class UnresolvedReferenceError(Exception):
    """A saved value refers to an object, class or function that this process does not have."""


class _TemporaryReferent(dict[int, Any]):
    """The target of a weak reference that must be dead: it is collected as soon as the reference exists."""


class SlotEncoder:
    """Encodes the objects of `snapshot`. A resume recreates those in `reproducible_ids` by running their code."""

    def __init__(self, snapshot: Snapshot, reproducible_ids: set[int]) -> None:
        self.snapshot = snapshot
        self.reproducible_ids = reproducible_ids
        self.unserializable: dict[str, str] = {}  # A description of each value that could not be encoded, by its path.

    def encode_slots(self, name: str) -> dict[str, Any]:
        """Return the encoded slots of the object `name`."""
        obj = self.snapshot.objects[name]
        encoded_slots = {}
        for slot, value in self.snapshot.slots[name].items():
            if type(value) in SCALAR_TYPES and slot[:1] != "_":
                encoded_slots[slot] = value
            elif slot != "$class" and self.snapshot.is_saved(obj, slot):
                encoded_slots[slot] = self._encode_value(value, name if slot[:1] == "$" else f"{name}.{slot}")
            else:
                encoded_slots[slot] = KEEP
        return encoded_slots

    def encode_recipe(self, name: str) -> dict[str, Any]:
        """Return the type description from which `create_empty_object` recreates the object `name`."""
        obj = self.snapshot.objects[name]
        if isinstance(obj, Tensor):
            return {"tensor": obj.dtype, "is_parameter": isinstance(obj, nn.Parameter)}
        for tag, cls in _CONTENT_TYPES.items():
            if isinstance(obj, cls):
                return {tag: type(getattr(obj, "bit_generator", None)).__name__}
        recipe: dict[str, Any]
        if isinstance(obj, types.FunctionType):
            recipe = {"closure": get_closure_name(obj)}
        else:
            recipe = {"class": get_code_name(get_original_class(obj))}
        if None in recipe.values() and id(obj) not in self.reproducible_ids and not _is_transformers_hook(obj):
            self.unserializable[name] = f"a {get_original_class(obj).__name__} that was created during the run"
        if isinstance(obj, deque):
            recipe["maxlen"] = obj.maxlen
        return recipe

    def _encode_value(self, value: Any, path: str) -> Any:
        if type(value) in SCALAR_TYPES:
            return value
        name = self.snapshot.names.get(id(value))
        if name is not None:
            if name not in self.snapshot.opaque or id(value) in self.reproducible_ids:
                return {"ref": name}
            return self._encode_opaque(value, path)
        if type(value) is tuple and are_scalars(value):  # It is the most common value, such as a shape.
            return {"make": "tuple", "parts": list(value)}
        if isinstance(value, enum.Enum):
            return {"enum": get_code_name(type(value)), "member": value.name}
        category = classify_value(value)
        if category is ValueCategory.VALUE:
            return value
        if category is ValueCategory.COMPOSITE:
            return self._encode_composite(value, path)
        return self._encode_opaque(value, path)

    def _encode_opaque(self, value: Any, path: str) -> dict[str, Any]:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        if is_code and (code_name := get_code_name(value)):
            return {"code": code_name}
        if not is_resource(value):
            self.unserializable[path] = f"a {type(value).__name__}"
        return KEEP

    def _encode_composite(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, types.MethodType):
            return {"method": value.__name__, "of": self._encode_value(value.__self__, path)}
        items = get_composite_items(value)
        encoded_items = list(items) if are_scalars(items) else [self._encode_value(item, path) for item in items]
        if isinstance(value, tuple) and type(value) is not tuple:
            return {"make": "tuple", "parts": encoded_items, "class": get_code_name(type(value))}
        return {"make": _COMPOSITE_TAGS.get(type(value), "tuple"), "parts": encoded_items}


def _is_transformers_hook(obj: Any) -> bool:
    """Return whether `obj` is a function that transformers installs again whenever it needs it."""
    return isinstance(obj, types.FunctionType) and obj.__module__.startswith("transformers.")


def decode_value(encoded_value: Any, resolve_object: Callable[[str], Any]) -> Any:
    """Decode a slot value. `resolve_object` maps a name to its object. Raises `UnresolvedReferenceError`."""
    if not isinstance(encoded_value, dict):
        return encoded_value
    if "ref" in encoded_value:
        return resolve_object(encoded_value["ref"])
    if "make" in encoded_value:
        items = encoded_value["parts"]
        if not are_scalars(items):
            items = [decode_value(item, resolve_object) for item in items]
        if encoded_value.get("class"):
            return _create_tuple_subclass(_resolve_code(encoded_value["class"], tuple), items)
        return _COMPOSITE_FACTORIES[encoded_value["make"]](*items)
    if "method" in encoded_value:
        method = getattr(decode_value(encoded_value["of"], resolve_object), encoded_value["method"], None)
        if isinstance(method, types.MethodType) and get_code_name(method.__func__):
            return method
    elif "enum" in encoded_value:
        return _resolve_code(encoded_value["enum"], enum.Enum)[encoded_value["member"]]
    elif "code" in encoded_value:
        return _resolve_code(encoded_value["code"])
    raise UnresolvedReferenceError


def create_empty_object(recipe: dict[str, Any], contents: Any, shape: tuple[int, ...], device: torch.device) -> Any:
    """Create an object, without its slots, from `SlotEncoder.encode_recipe`. Raises `UnresolvedReferenceError`."""
    if "tensor" in recipe:
        # A tensor without saved contents is one of the model's weights, which are loaded afterwards.
        values = torch.zeros(shape, dtype=recipe["tensor"], device=device) if contents is None else contents.clone()
        return nn.Parameter(values, requires_grad=False) if recipe["is_parameter"] else values
    if "array" in recipe:
        return np.array(contents)
    if recipe.get("numpy_generator") in _BIT_GENERATORS:
        return np.random.Generator(getattr(np.random, recipe["numpy_generator"])())
    for tag, cls in _CONTENT_TYPES.items():
        if tag in recipe:
            return cls()
    if "closure" not in recipe:
        return _create_empty_instance(recipe)
    function = create_closure(recipe["closure"]) if recipe["closure"] else None
    if function is None:
        raise UnresolvedReferenceError
    return function


def _create_empty_instance(recipe: dict[str, Any]) -> Any:
    cls = _resolve_code(recipe["class"], object)
    instance = cls.__new__(cls)
    if isinstance(instance, deque):
        deque.__init__(instance, (), recipe["maxlen"])
    elif isinstance(instance, nn.Module):
        nn.Module.__init__(instance)
    elif isinstance(instance, torch.optim.Optimizer):
        torch.optim.Optimizer.__setstate__(instance, {"defaults": {}})
    elif isinstance(instance, RemovableHandle):
        RemovableHandle.__init__(instance, _TemporaryReferent())
    return instance


def _resolve_code(name: str | None, base_class: type | None = None) -> Any:
    code = resolve_code_name(name) if name else None
    if code is None or (base_class and not (isinstance(code, type) and issubclass(code, base_class))):
        raise UnresolvedReferenceError
    return code


def _create_tuple_subclass(cls: Any, items: list[Any]) -> Any:
    is_native = cls is torch.Size or hasattr(cls, "n_fields")  # `tuple.__new__` rejects subclasses implemented in C.
    return cls(items) if is_native else tuple.__new__(cls, items)
