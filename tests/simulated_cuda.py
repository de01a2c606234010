"""A simulated CUDA device: CPU tensors that are marked as device tensors, and checked against CUDA's constraints.

It detects a tensor on the wrong device, a missing `.cpu()`, a read that would synchronize, and Python code that a graph
replay would skip. It does not simulate NCCL, concurrent streams, flash attention, compiled code or memory.
"""

import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda", 0)
CPU = torch.device("cpu")
_MIXED_DEVICE_FUNCTIONS = {"copy_", "view_as", "expand_as", "type_as", "__set__", "__getitem__", "__setitem__"}
_MIXED_DEVICE_FUNCTIONS |= {"_parse_to", "_has_compatible_shallow_copy_type", "__deepcopy__"}
_SYNCHRONIZING_FUNCTIONS = {"item", "tolist", "cpu", "nonzero", "equal", "unique", "masked_select"}
_SYNCHRONIZING_FUNCTIONS |= {"__bool__", "__int__", "__float__", "__index__"}


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_gpu)])
def cuda_device(request, monkeypatch):
    """Run a test on the simulated device, and on a real one if there is one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Its rounding would hide a difference from the CPU.
    with simulate_cuda() if request.param == "simulated" else nullcontext():
        yield request.param


def is_on_device(tensor):
    if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
        return vars(tensor).get("_simulated", False)
    return getattr(tensor.untyped_storage(), "simulated", False)


def _list_tensors(*values):
    """Return the tensors in nested sequences and dicts. `tree_leaves` is too slow to run for every operation."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _list_tensors(*value)
        elif isinstance(value, dict):
            tensors += _list_tensors(*value.values())
    return tensors


def _detach_tensors(value):
    if isinstance(value, (list, tuple)):
        return [_detach_tensors(item) for item in value]
    if isinstance(value, dict):
        return {key: _detach_tensors(item) for key, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value


def _mark_on_device(result):
    for tensor in _list_tensors(result):
        if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            tensor.untyped_storage().simulated = True
    return result


def _is_cuda_name(value):
    return isinstance(value, str | torch.device) and torch.device(value).type == "cuda"


class _DeviceMode(TorchFunctionMode):
    sync_debug_mode = "default"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        tensors = _list_tensors(*args, *kwargs.values())
        uses_device = any(map(is_on_device, tensors))
        if name == "__get__" and uses_device:
            # torch's own Python code must keep selecting its CPU kernels.
            is_called_by_torch = sys._getframe(1).f_globals["__name__"].startswith("torch.")
            overrides = {} if is_called_by_torch else {"device": CUDA, "is_cuda": True, "is_cpu": False}
            attribute = getattr(function.__self__, "__name__", "")
            return overrides[attribute] if attribute in overrides else _mark_on_device(function(*args))
        if uses_device:
            self._check_synchronization(name, tensors)
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, args, kwargs)
        if name == "pin_memory":
            assert not uses_device, "Only a CPU tensor can be pinned."
            return args[0].clone()
        if kwargs.get("device") is not None and name != "_parse_to":
            targets_device = _is_cuda_name(kwargs["device"])
            result = function(*args, **kwargs | {"device": CPU if targets_device else kwargs["device"]})
            return _mark_on_device(result) if targets_device else result
        if uses_device:
            self._check_cuda_rules(name, args, tensors)
        result = function(*args, **kwargs)
        return _mark_on_device(result) if uses_device and not any(result is tensor for tensor in tensors) else result

    def _check_synchronization(self, name, tensors):
        is_mask_index = name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:])
        if name in _SYNCHRONIZING_FUNCTIONS or is_mask_index:
            if self.sync_debug_mode == "error":
                raise RuntimeError(f"called a synchronizing CUDA operation: {name}")
            if self.sync_debug_mode == "warn":
                warnings.warn(f"called a synchronizing CUDA operation: {name}", stacklevel=3)

    def _move_tensor(self, name, args, kwargs):
        tensor, *options = args
        targets = [
            value for value in (*options, kwargs.get("device")) if isinstance(value, str | torch.device | Tensor)
        ]
        if name != "to":
            targets_device = name == "cuda"
        elif targets and not isinstance(targets[0], Tensor):
            targets_device = _is_cuda_name(targets[0])
        else:
            targets_device = is_on_device((targets or [tensor])[0])
        if name == "to":
            kwargs |= {"device": CPU} if "device" in kwargs else {}
            tensor = tensor.to(*(CPU if _is_cuda_name(option) else option for option in options), **kwargs)
        if tensor is args[0] and targets_device != is_on_device(tensor) and not torch.nn.parameter.is_lazy(tensor):
            tensor = tensor.clone()
        return _mark_on_device(tensor) if targets_device else tensor

    def _check_cuda_rules(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become a numpy array. Use .cpu() first.")
        host_tensors = [tensor for tensor in tensors if not is_on_device(tensor)]
        rejects_scalars = name in ("stack", "cat") or name.startswith("_fused_")
        if name not in _MIXED_DEVICE_FUNCTIONS and any(tensor.ndim or rejects_scalars for tensor in host_tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")
        if name.startswith("_fused_") and len({tensor.dtype for tensor in args[0]}) > 1:
            raise RuntimeError("A fused kernel takes one dtype.")
        if name == "binary_cross_entropy" and torch.is_autocast_enabled("cpu"):
            raise RuntimeError("BCELoss is unsafe to autocast.")
        is_strict = torch.are_deterministic_algorithms_enabled()
        is_strict = is_strict and not torch.is_deterministic_algorithms_warn_only_enabled()
        if name == "adaptive_avg_pool2d" and args[0].requires_grad and is_strict and args[1] not in (1, (1, 1), [1, 1]):
            raise RuntimeError("adaptive_avg_pool2d_backward_cuda does not have a deterministic implementation.")


class SimulatedGraph(TorchDispatchMode):
    """Records kernel calls with their tensors, and repeats them on the same memory, with no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.initial_values = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for tensor in _list_tensors(args, kwargs):
            if tensor.untyped_storage() not in self.initial_values:
                self.initial_values[tensor.untyped_storage()] = tensor.untyped_storage().clone()
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            # Detached aliases retain the storage, even if the tensor objects are later modified.
            self.calls.append((function, *_detach_tensors((args, kwargs, result))))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for function, args, kwargs, static_result in self.calls:
                result = function(*args, **(kwargs or {}))
                for destination, source in zip(_list_tensors(static_result), _list_tensors(result), strict=True):
                    if destination.data_ptr() != source.data_ptr():
                        destination.copy_(source)


@contextmanager
def _capture_simulated_graph(graph, pool=None, **options):
    """A real capture runs no kernel, so the simulated one's effects on memory and on the RNG are rolled back."""
    try:
        with torch.random.fork_rng([]), graph:
            yield
    finally:
        with torch._C.DisableTorchFunction():
            for storage, initial_value in graph.initial_values.items():
                storage.copy_(initial_value)


@contextmanager
def simulate_cuda():
    import torch._dynamo  # At import it indexes the functions of `torch.cuda`, which must be the real ones.

    initialize_autocast = torch.autocast.__init__
    device_mode = _DeviceMode()

    def initialize_cpu_autocast(self, device_type, *args, **kwargs):
        initialize_autocast(self, "cpu", *args, **kwargs)

    def return_to_trainer_only(value):
        """Return a stub that returns `value` to `trainer_cli`, and a falsy value to other callers such as torch."""
        return lambda: value if sys._getframe(1).f_globals["__name__"].startswith("trainer_cli.") else type(value)()

    stubs = {
        "is_available": return_to_trainer_only(True),
        "device_count": return_to_trainer_only(1),
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "simulated",
        "get_device_capability": lambda *_: (7, 0),  # There is no flash attention kernel for CPU tensors.
        "is_bf16_supported": lambda **_: True,
        "mem_get_info": lambda *_: (2**34, 2**34),
        "get_rng_state": lambda *_: torch.get_rng_state(),  # The simulated kernels draw from the CPU's generator.
        "get_sync_debug_mode": lambda: device_mode.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(device_mode, "sync_debug_mode", mode),
        "stream": lambda *_: nullcontext(),
        "CUDAGraph": SimulatedGraph,
        "graph": _capture_simulated_graph,
        **{name: mock.MagicMock() for name in ("Stream", "Event", "current_stream", "graph_pool_handle")},
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), lambda *_: 0),
        **dict.fromkeys(("set_device", "manual_seed", "set_rng_state", "synchronize"), lambda *_: None),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stubs))
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", initialize_cpu_autocast))
        stack.enter_context(mock.patch.object(Tensor, "record_stream", lambda *_: None, create=True))
        stack.enter_context(device_mode)
        yield
