"""The values that user code constructs, which may differ in each process: a set's order, or an unseeded constant.

The weights were trained with those values, so a checkpoint records them, and loading it restores them or reports the
difference. Strings are recorded only as a digest and an order, since they may be secrets. Typically process-specific
values are not recorded: timestamps, strings such as paths and ids, and a distributed run's integers and booleans.
"""

import array
import re
import socket
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer_cli.state.fingerprints import compute_fingerprint
from trainer_cli.state.process_values import is_current_time
from trainer_cli.state.slots import GLOBAL_PREFIX, Slots, is_same_value, read_slots, write_contents, write_slots
from trainer_cli.state.snapshot import Snapshot
from trainer_cli.state.tree import SCALAR_TYPES, are_scalars
from trainer_cli.utils import user_code
from trainer_cli.utils.digests import digest_bytes, digest_values
from trainer_cli.utils.tensors import is_sharded

MAX_SAVED_CONSTANT_BYTES = 2**16  # A larger tensor or array is recorded as a sample of its values.
_SAMPLE_SIZE = 256
_MAX_SAVED_NUMBERS = 4096  # A longer sequence is recorded as a digest and an order.
_MAX_SEQUENCE_LENGTH = 1_000_000  # A longer sequence is not recorded.
_SEQUENCE_SLOTS = ("$items", "$keys", "$values", "$_modules", "$_parameters", "$_buffers")
_CONTAINER_TYPES = (dict, list, deque, SimpleNamespace, UserDict, UserList, ChainMap, nn.ModuleDict, nn.ParameterDict)
_DATA_TYPES = (*_CONTAINER_TYPES, Tensor, np.ndarray, torch.quasirandom.SobolEngine)
_FRAMEWORK_PACKAGES = ("torch", "trainer_cli", "transformers", "peft")
_MACHINE_STRING = re.compile(r"/|^(cpu|cuda)")
_GENERATED_STRING = re.compile(r"(\d\D{0,8}){4}|\d\.\d+\.\d")  # An id, a date or a version.


@dataclass
class InitialValueDifferences:
    """The names of the values that this process has constructed differently from the saved run."""

    restored: list[str] = field(default_factory=list)
    unrestorable: list[str] = field(default_factory=list)


class InitialValues:
    """Records the data in the user-defined objects of `built`, other than the weights in `weight_ids`.

    `records` has each object's `slots`, `contents`, `sample` or `digest`, and a digest of its `code`, by name.
    """

    def __init__(self, built_snapshot: Snapshot, weight_ids: Collection[int]) -> None:
        self._built_snapshot = built_snapshot
        self.records: dict[str, dict[str, Any]] = {}
        modules_by_name = _find_defining_modules(built_snapshot)
        code_digests = {module: _digest_module(module) for module in set(modules_by_name.values())}
        for name, module_name in modules_by_name.items():
            if id(built_snapshot.objects[name]) not in weight_ids and (record := self._record_object(name)):
                self.records[name] = record | {"code": code_digests[module_name]}

    def restore_values(
        self, saved_records: Mapping[str, Any], saved_objects: Mapping[str, Any], reconfigured_entries: Collection[str]
    ) -> InitialValueDifferences:
        """Write the values of `saved_records` into the objects and into their snapshot.

        If an object's code has changed, or its root is in `reconfigured_entries`, other values are intended, so only
        the order of its items is restored. A value that `saved_objects` overwrites is never reported as unrestorable.
        """
        differences = InitialValueDifferences()
        for name, saved_record in saved_records.items():
            record = self.records.get(name)
            if record is None:
                continue
            root_name = self._built_snapshot.root_names[self._built_snapshot.opaque.get(name, name)]
            is_reconfigured = root_name in reconfigured_entries or record["code"] != saved_record["code"]
            saved_object = saved_objects.get(name, {})
            if "slots" in record and "slots" in saved_record:
                self._restore_slots(name, saved_record["slots"], saved_object, is_reconfigured, differences)
            elif not is_reconfigured and "contents" not in saved_object:
                self._restore_contents(name, saved_record, differences)
            self.records[name] = self._record_object(name) | {"code": record["code"]}
        return differences

    def _record_object(self, name: str) -> dict[str, Any]:
        obj = self._built_snapshot.objects[name]
        if name in self._built_snapshot.opaque:
            return {"digest": compute_fingerprint(obj, {})}
        if isinstance(obj, Tensor | np.ndarray):
            return _record_contents(obj)
        slot_records = {}
        for slot, value in self._built_snapshot.slots[name].items():
            if _is_data_slot(obj, slot) and self._built_snapshot.is_saved(obj, slot) and _is_recorded(obj, value):
                slot_records[slot] = _record_value(value)
        return {"slots": slot_records} if slot_records else {}

    def _restore_contents(
        self, name: str, saved_record: Mapping[str, Any], differences: InitialValueDifferences
    ) -> None:
        record = self.records[name]
        if any(record.get(key) != saved_record.get(key) for key in ("digest", "shape")):
            differences.unrestorable.append(name)
        elif "sample" in record and "sample" in saved_record:
            if not _are_close(record["sample"], saved_record["sample"]):
                differences.unrestorable.append(name)
        elif "contents" in record and "contents" in saved_record:
            contents = saved_record["contents"]
            if type(contents) is type(record["contents"]) and not _are_close(record["contents"], contents):
                obj = self._built_snapshot.objects[name]
                write_contents(obj, contents.to(obj.dtype) if isinstance(obj, Tensor) else contents)
                differences.restored.append(name)

    def _restore_slots(
        self,
        name: str,
        saved_slots: Mapping[str, Any],
        saved_object: Mapping[str, Any],
        is_reconfigured: bool,
        differences: InitialValueDifferences,
    ) -> None:
        obj = self._built_snapshot.objects[name]
        built_slots = self._built_snapshot.slots[name]
        reordered_slots: Slots = {}
        replaced_slots: Slots = {}
        for slot, record in self.records[name]["slots"].items():
            saved_record = saved_slots.get(slot, record)
            if saved_record == record:
                continue
            if saved_record.get("has_gpu") != record.get("has_gpu"):
                continue
            if saved_record.get("digest") == record.get("digest") is not None:
                sorted_items = sorted(built_slots[slot], key=repr)
                reordered_slots[slot] = tuple(sorted_items[rank] for rank in saved_record["ranks"])
            elif "value" in saved_record:
                if not is_same_value(saved_record["value"], built_slots[slot]):
                    replaced_slots[slot] = saved_record["value"]
            elif (
                not is_reconfigured
                and slot not in saved_object.get("slots", {})
                and _requires_equal_items(slot, built_slots)
            ):
                differences.unrestorable.append(_format_slot_name(name, slot))
        if is_reconfigured and not (reordered_slots and isinstance(obj, _CONTAINER_TYPES)):
            replaced_slots = {}
        restored_slots = reordered_slots | replaced_slots
        if restored_slots and name not in differences.unrestorable:
            write_slots(obj, read_slots(obj) | restored_slots)
            built_slots.update(restored_slots)
            slot_names = (name if isinstance(obj, dict) else _format_slot_name(name, slot) for slot in restored_slots)
            differences.restored += dict.fromkeys(slot_names)


def _find_defining_modules(built_snapshot: Snapshot) -> dict[str, str]:
    """Return the module whose code constructs each user-defined object, and each item of data that one contains."""
    modules_by_name: dict[str, str] = {}
    for name in built_snapshot.slots:
        obj = built_snapshot.objects[name]
        root = built_snapshot.objects.get(built_snapshot.root_names[name])
        module_name = _get_module_name(obj)
        package = module_name.partition(".")[0]
        is_in_root_package = package == _get_module_name(root).partition(".")[0] and package not in _FRAMEWORK_PACKAGES
        if user_code.is_user_module(module_name) or (is_in_root_package and not user_code.is_standard_library(package)):
            modules_by_name[name] = module_name
        elif isinstance(obj, _DATA_TYPES) and built_snapshot.parents.get(name) in modules_by_name:
            modules_by_name[name] = modules_by_name[built_snapshot.parents[name]]
    for name, parent_name in built_snapshot.opaque.items():
        obj = built_snapshot.objects[name]
        is_buffer = isinstance(obj, np.ndarray | array.array | bytearray) and not isinstance(obj, np.memmap)
        if is_buffer and parent_name in modules_by_name:
            modules_by_name[name] = modules_by_name[parent_name]
    return modules_by_name


def _get_module_name(obj: Any) -> str:
    if isinstance(obj, ModuleType):
        return obj.__name__
    return (obj if isinstance(obj, type | FunctionType) else type(obj)).__module__ or ""


def _digest_module(module_name: str) -> str:
    sources = (path.read_bytes() for path in user_code.find_reachable_user_files(module_name))
    return digest_values(sorted(digest_bytes(user_code.normalize_source(source)) for source in sources))[:16]


def _is_data_slot(owner: Any, slot: str) -> bool:
    if slot.endswith("__") or (slot == "training" and isinstance(owner, nn.Module)):
        return False
    return slot[:1] != "$" or slot in _SEQUENCE_SLOTS or slot.startswith(GLOBAL_PREFIX)


def _is_recorded(owner: Any, value: Any) -> bool:
    if type(value) is tuple:
        return 0 < len(value) <= _MAX_SEQUENCE_LENGTH and _is_serializable_tuple(value)
    if type(value) is str:
        return not (_MACHINE_STRING.search(value) or _GENERATED_STRING.search(value) or value == socket.gethostname())
    if type(value) in (int, bool) and torch.distributed.is_initialized() and not isinstance(owner, dict):
        return False  # It may depend on the rank or the world size.
    return type(value) is bool or (_is_number(value) and not is_current_time(value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


def _is_serializable_tuple(items: tuple[Any, ...]) -> bool:
    return are_scalars(items) or all(
        type(item) in SCALAR_TYPES or _is_number(item) or (type(item) is tuple and _is_serializable_tuple(item))
        for item in items
    )


def _record_value(value: Any) -> dict[str, Any]:
    if type(value) is str:
        return {"digest": digest_values(value)[:16]}
    if type(value) is bool:  # It may select a code path for the machine, so restoring it requires equal `has_gpu`.
        return {"value": value, "has_gpu": torch.cuda.is_available()}
    if type(value) is not tuple or (len(value) <= _MAX_SAVED_NUMBERS and all(map(_is_number, value))):
        return {"value": value}
    keys = list(map(repr, value))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return {"digest": digest_values([keys[index] for index in order])[:16], "ranks": np.argsort(order).tolist()}


def _requires_equal_items(slot: str, slots: Slots) -> bool:
    """Return whether the string or sequence `slot` must match the saved one. Paths and devices are exempt."""
    items = slots[slot]
    if type(items) is str:
        return True
    if slot == "$values" or slot.startswith("$_") or type(items) is not tuple:
        return False
    return not any(isinstance(item, str) and _MACHINE_STRING.search(item) for item in items)


def _record_contents(values: Any) -> dict[str, Any]:
    if isinstance(values, np.ndarray):
        if values.dtype.kind == "U":
            return {"digest": compute_fingerprint(values, {})}
        if values.nbytes <= MAX_SAVED_CONSTANT_BYTES:
            return {"shape": list(values.shape), "contents": values.copy()}
        return {"shape": list(values.shape), "sample": values.flat[_get_sample_indices(values.size)]}
    if values.is_sparse or is_sharded(values) or nn.parameter.is_lazy(values):
        return {}
    tensor = values.detach()
    if tensor.nbytes <= MAX_SAVED_CONSTANT_BYTES:
        return {"shape": list(tensor.shape), "contents": tensor.to("cpu", copy=True)}
    indices = np.unravel_index(_get_sample_indices(tensor.numel()), tuple(tensor.shape))
    return {"shape": list(tensor.shape), "sample": tensor[tuple(map(torch.tensor, indices))].cpu()}


def _get_sample_indices(size: int) -> np.ndarray:
    return np.random.RandomState(0).randint(size, size=_SAMPLE_SIZE)


def _to_cpu_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.cpu()
    return torch.from_numpy(np.array(values, values.dtype.newbyteorder("=")))


def _are_close(first_value: Any, second_value: Any) -> bool:
    """Return whether `first_value` and `second_value` are equal within a tolerance for machine-dependent rounding."""
    tensors = [_to_cpu_tensor(values) for values in (first_value, second_value)]
    tolerance = max(torch.finfo(tensor.dtype).eps ** 0.5 if tensor.is_floating_point() else 0 for tensor in tensors)
    first_values, second_values = (tensor.to(torch.complex128) for tensor in tensors)
    scale = float(first_values.abs().nan_to_num(0, 0, 0).max()) if first_values.numel() else 0
    return torch.allclose(first_values, second_values, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True)


def _format_slot_name(name: str, slot: str) -> str:
    attribute = slot.removeprefix(GLOBAL_PREFIX)
    return name if attribute[:1] == "$" else f"{name}.{attribute}"
