"""Encode nested state as JSON plus a flat dict of tensors, so that nothing is pickled."""

import datetime
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.errors import InputError
from trainer_cli.state.stored_keys import UnknownStoredKeyError

SCALAR_TYPES = {str, int, float, bool, type(None)}
_COLLECTION_TYPES = {"tuple": tuple, "set": set, "frozenset": frozenset, "bytes": bytes}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# The types that are stored as a string, each with the function that parses that string.
_STRING_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "path": (Path, Path),
    "complex": (complex, complex),
    "decimal": (Decimal, Decimal),
    "fraction": (Fraction, Fraction),
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "device": (torch.device, torch.device),
    "dtype": (torch.dtype, _DTYPES.__getitem__),
    "numpy_dtype": (np.dtype, np.dtype),
}
IMMUTABLE_TYPES = (bytes, np.generic, datetime.timedelta, range, slice, *(cls for cls, _ in _STRING_TYPES.values()))
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTION_TYPES,
    **{tag: parse for tag, (_, parse) in _STRING_TYPES.items()},
    "numpy": lambda tensor: tensor.numpy().copy()[()],
    "numpy_text": lambda strings: np.array(strings)[()],
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "timedelta": lambda fields: datetime.timedelta(*fields),
    "range": lambda fields: range(*fields),
    "slice": lambda fields: slice(*fields),
    "sparse": lambda fields: torch.sparse_coo_tensor(*fields[:3], is_coalesced=fields[3], check_invariants=True),
    "complex_tensor": torch.view_as_complex,
}


def are_scalars(values: Iterable[Any]) -> bool:
    """Return whether all `values` are JSON scalars. The loop runs in C, which matters for a large vocabulary."""
    return SCALAR_TYPES.issuperset(map(type, values))


def encode_tree(node: Any, tensors: dict[str, Tensor], key_path: str = "") -> Any:
    """Return the JSON form of `node`, and add its tensors to `tensors` under keys that begin with `key_path`.

    Raises `InputError` for a value of an unsupported type.
    """
    if type(node) in SCALAR_TYPES:
        return node

    def encode_items(items: Any) -> list[Any]:
        if are_scalars(items):
            return list(items)
        return [encode_tree(item, tensors, f"{key_path}/{index}") for index, item in enumerate(items)]

    if isinstance(node, Tensor):
        return _encode_tensor(node, tensors, key_path)
    if isinstance(node, dict | Mapping):
        if not isinstance(node, Counter) and set(map(type, node)) <= {str} and "$" not in node:
            return {
                key: value if type(value) in SCALAR_TYPES else encode_tree(value, tensors, f"{key_path}/{key}")
                for key, value in node.items()
            }
        return {"$": "counter" if isinstance(node, Counter) else "dict", "of": encode_items(list(node.items()))}
    if isinstance(node, list):
        return encode_items(node)
    for tag, collection_type in _COLLECTION_TYPES.items():
        if isinstance(node, collection_type):
            return {"$": tag, "of": encode_items(node)}
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufc":
        native_array = np.array(node, node.dtype.newbyteorder("="))
        return {"$": "numpy", "of": encode_tree(torch.from_numpy(native_array), tensors, key_path)}
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind == "U":
        return {"$": "numpy_text", "of": node.tolist()}
    if isinstance(node, deque):
        return {"$": "deque", "of": encode_items(node), "maxlen": node.maxlen}
    if isinstance(node, datetime.timedelta):
        return {"$": "timedelta", "of": [node.days, node.seconds, node.microseconds]}
    if isinstance(node, range | slice):
        return {"$": type(node).__name__, "of": encode_items([node.start, node.stop, node.step])}
    for tag, (cls, _) in _STRING_TYPES.items():
        if isinstance(node, cls):
            return {"$": tag, "of": str(node)}
    raise InputError(
        f"Cannot save {key_path[1:]}: its type is {type(node).__name__}. A state_dict may contain only tensors, "
        "arrays, numbers, strings and containers of those."
    )


def _encode_tensor(tensor: Tensor, tensors: dict[str, Tensor], key_path: str) -> dict[str, Any]:
    if tensor.is_sparse:
        fields = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
        return {"$": "sparse", "of": encode_tree(fields, tensors, key_path)}
    if tensor.is_complex():  # safetensors does not support most complex dtypes.
        real_view = torch.view_as_real(tensor.detach().resolve_conj())
        return {"$": "complex_tensor", "of": encode_tree(real_view, tensors, key_path)}
    key = key_path if key_path not in tensors else f"{key_path}#{len(tensors)}"
    tensors[key] = tensor
    return {"$": "tensor", "key": key, "on_device": tensor.device.type != "cpu"}


def decode_tree(node: Any, tensors: Mapping[str, Tensor], device: torch.device | None = None) -> Any:
    """Invert `encode_tree`. A tensor that was on an accelerator is moved to `device`."""
    if isinstance(node, list):
        return node if are_scalars(node) else [decode_tree(item, tensors, device) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode_tree(value, tensors, device) for key, value in node.items()}
    tag = node["$"]
    if tag == "tensor":
        tensor = tensors[node["key"]]
        return tensor.to(device) if device and node.get("on_device") else tensor
    contents = decode_tree(node["of"], tensors, device)
    if tag == "deque":
        return deque(contents, node["maxlen"])
    if tag not in _DECODERS:
        raise UnknownStoredKeyError("a value's type tag", [tag])
    return _DECODERS[tag](contents)
