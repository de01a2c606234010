"""Fingerprints of opaque objects. Their state cannot be restored, but a change to it can be detected."""

import enum
import functools
import gc
import queue
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from trainer_cli.state.snapshot import Snapshot, digest_array, digest_contents, rollback_changes
from trainer_cli.state.tree import IMMUTABLE_TYPES, SCALAR_TYPES, are_scalars
from trainer_cli.state.value_categories import ValueCategory, classify_value, is_resource
from trainer_cli.utils.randomness import GENERATOR_TYPES, fork_global_rngs, get_generator_state

_MAX_VISITED_OBJECTS = 200_000  # For one fingerprint. An array or a container of scalars counts as one object.
_MAX_RECOMPUTED_CACHE_ENTRIES = 4  # For one function at each check.
# The instances of these packages store runtime state, such as caches, contexts and workers, which affects no result.
_RUNTIME_PACKAGES = (
    *("asyncio", "concurrent", "contextlib", "logging", "multiprocessing", "subprocess", "tempfile", "threading"),
    *("_thread", "typing", "tokenizers", "transformers", "torch", "trainer_cli"),
)
_TORCH_DATA_MODULES = ("torch.utils.data", "torch.quasirandom")
_CODE_TYPES = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CACHED_FUNCTION_TYPE = type(functools.cache(len))


def compute_fingerprint(value: Any, tracked_names: Mapping[int, str]) -> str:
    """Return a digest of the data that is reachable from `value`.

    An object whose id is in `tracked_names` contributes only that name, because its state is tracked separately.
    """
    digest = xxhash.xxh3_128()
    visited_objects: dict[int, Any] = {}  # The references keep temporary objects alive, so that no id is reused.
    pending_objects = deque([value])
    while pending_objects and len(visited_objects) < _MAX_VISITED_OBJECTS:
        item = pending_objects.popleft()
        if type(item) in SCALAR_TYPES or isinstance(item, (*IMMUTABLE_TYPES, enum.Enum)):
            description = repr(item)
        elif item is not value and id(item) in tracked_names:
            description = tracked_names[id(item)]
        elif id(item) in visited_objects and not isinstance(item, (tuple, *_CODE_TYPES)):
            description = "visited"
        else:
            visited_objects[id(item)] = item
            description, children = _describe_object(item)
            pending_objects += children
        digest.update(f"{description}\0".encode(errors="backslashreplace"))
    return digest.hexdigest()


def _describe_object(obj: Any) -> tuple[str, list[Any]]:
    """Return a description of the data in `obj` itself, and the objects that it refers to."""
    if isinstance(obj, _CODE_TYPES):
        return obj.__name__, []
    if isinstance(obj, Tensor):
        return _describe_tensor(obj), []
    if isinstance(obj, np.memmap) and not obj.flags.writeable:
        return str(obj.shape), []
    if isinstance(obj, np.ma.MaskedArray):
        return "masked", [np.asarray(obj), np.ma.getmaskarray(obj)]
    if isinstance(obj, np.ndarray):
        return (str(obj.shape), [obj.tolist()]) if obj.dtype.hasobject else (digest_array(obj), [])
    if isinstance(obj, bytearray | memoryview):
        return xxhash.xxh3_128_hexdigest(bytes(obj)), []
    if isinstance(obj, GENERATOR_TYPES):
        return "generator", [get_generator_state(obj)]
    if isinstance(obj, torch.ScriptModule):
        return "script", [_read_script_attributes(obj)]
    if isinstance(obj, queue.Queue):
        return "queue", [list(obj.queue)]
    if isinstance(obj, queue.SimpleQueue):
        return str(obj.qsize()), []
    if isinstance(obj, dict | types.MappingProxyType):
        return "dict", [list(obj), list(obj.values())]
    if isinstance(obj, list | tuple | deque | set | frozenset):
        return (repr(list(obj)), []) if are_scalars(obj) else (str(len(obj)), list(obj))
    return type(obj).__name__, [] if _is_runtime_object(obj) else _list_referents(obj)


def _describe_tensor(tensor: Tensor) -> str:
    if classify_value(tensor) is ValueCategory.OBJECT:
        return digest_contents(tensor)
    return "inference" if tensor.is_inference() else f"version {tensor._version}"


def _read_script_attributes(module: Any) -> dict[str, Any]:
    """Return the attributes that a TorchScript module keeps in C++, other than its mode and its tensors."""
    names = torch._C.ConcreteModuleType.from_jit_type(module._type()).get_attributes()  # type: ignore[attr-defined]
    attributes = {name: module.getattr(name) for name in sorted(names) if name != "training"}
    return {name: value for name, value in attributes.items() if not isinstance(value, Tensor)}


def _is_runtime_object(obj: Any) -> bool:
    module_name = type(obj).__module__ or ""
    is_runtime_type = module_name.partition(".")[0] in _RUNTIME_PACKAGES
    return (is_runtime_type and not module_name.startswith(_TORCH_DATA_MODULES)) or is_resource(obj)


def _list_referents(obj: Any) -> list[Any]:
    """Return the state that `obj` returns to `copy`, which excludes its caches, or else its attributes."""
    with suppress(Exception):  # The exception type for an uncopyable object depends on its class.
        reduce_value = obj.__reduce_ex__(4)
        if isinstance(reduce_value, tuple):
            item_iterators = [iterator for iterator in reduce_value[3:5] if isinstance(iterator, Iterator)]
            return [*reduce_value[1:3], *map(list, item_iterators)]
    return [getattr(obj, "__dict__", None)]


class OpaqueObjectMonitor:
    """Detects which opaque objects of `snapshot` have changed since this monitor was constructed."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._objects = {name: snapshot.objects[name] for name in snapshot.opaque}
        self._tracked_names = dict(snapshot.names)
        self._fingerprints = {
            name: compute_fingerprint(obj, self._tracked_names) for name, obj in self._objects.items()
        }
        self._verified_cache_keys = {
            name: set(_read_cache(obj)) for name, obj in self._objects.items() if isinstance(obj, _CACHED_FUNCTION_TYPE)
        }

    def find_changes(self, current_snapshot: Snapshot, weight_ids: Collection[int]) -> dict[str, str]:
        """Describe each changed object that is reachable in `current_snapshot`, by name. Weights are excluded."""
        changes = {}
        for name in self._objects.keys() & current_snapshot.opaque.keys():
            obj = self._objects[name]
            if id(obj) in weight_ids:
                continue
            if name in self._verified_cache_keys:
                if not self._is_cache_reproducible(name):
                    changes[name] = "a function whose cached results differ when they are computed again"
            elif compute_fingerprint(obj, self._tracked_names) != self._fingerprints[name]:
                changes[name] = f"a {type(obj).__name__} that has changed during the run"
        return dict(sorted(changes.items()))

    def _is_cache_reproducible(self, name: str) -> bool:
        """Recompute some new entries of an `lru_cache`, as a resumed run would, and compare the results."""
        function = self._objects[name].__wrapped__
        verified_keys = self._verified_cache_keys[name]
        new_entries = [entry for entry in _read_cache(self._objects[name]).items() if entry[0] not in verified_keys]
        for key, cached_result in new_entries[:_MAX_RECOMPUTED_CACHE_ENTRIES]:
            arguments, keywords = _split_cache_key(key, self._objects[name].cache_parameters()["typed"])
            roots = {"function": function, "arguments": [arguments, keywords]}
            device = cached_result.device if isinstance(cached_result, Tensor) else None
            with rollback_changes(roots, keep_parameters=True), fork_global_rngs(len(verified_keys), device):
                result = function(*arguments, **keywords)
            if compute_fingerprint(result, {}) != compute_fingerprint(cached_result, {}):
                return False
            verified_keys.add(key)
        return True


def _read_cache(cached_function: Any) -> dict[Any, Any]:
    """Return the results in an `lru_cache` by key. It has no public accessor, so this uses `gc.get_referents`."""
    referents = gc.get_referents(cached_function)
    parameters = cached_function.cache_parameters()
    if parameters["maxsize"] is None:
        attributes = vars(cached_function)
        return next((dict(item) for item in referents if type(item) is dict and item is not attributes), {})
    # A bounded cache reports its own type, and then the key, the result and the node type of each entry.
    entries = referents[1 : 1 + 3 * cached_function.cache_info().currsize]
    return dict(zip(entries[::3], entries[1::3], strict=False))


def _split_cache_key(key: Any, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments in a cache key: the positional ones, a marker, names and values, and then any types."""
    if type(key) is not tuple:
        return (key,), {}
    marker_index = next((index for index, item in enumerate(key) if type(item) is object), None)
    if marker_index is None:
        return key[: len(key) // 2] if is_typed else key, {}
    keyword_items = key[marker_index + 1 :]
    if is_typed:
        keyword_items = keyword_items[: (len(keyword_items) - marker_index) // 3 * 2]
    return key[:marker_index], dict(zip(keyword_items[::2], keyword_items[1::2], strict=True))
