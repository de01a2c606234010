"""Copying tensors to a device, and reading them on the host again without waiting for that device."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_MAX_RETAINED_BYTES = 2**23
_RETAINED_DTYPES = (torch.bool, torch.int32, torch.int64)  # Token ids, masks and lengths.

# For each device tensor: its source on the host, and the device tensor's version when it was copied.
_host_copies = WeakTensorKeyDictionary()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` through pinned memory, without blocking. The caller must not modify it afterwards."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    pinned_tensor = tensor.pin_memory()
    device_tensor = pinned_tensor.to(device, non_blocking=True)
    is_retained = tensor.dtype in _RETAINED_DTYPES and tensor.nbytes <= _MAX_RETAINED_BYTES
    if is_retained and tensor.is_contiguous() and not device_tensor.is_inference():
        _host_copies[device_tensor] = (tensor, device_tensor._version)
    return device_tensor


def read_on_host(tensor: Tensor) -> Tensor:
    """Return the values of `tensor` on the host, for reading only.

    This does not synchronize if `tensor` is a result of `copy_to_device`, or a view of one, that is still unmodified.
    """
    base = tensor if tensor._base is None else tensor._base
    source, version = _host_copies.get(base, (None, None))
    if source is None or version != base._version or tensor.dtype != source.dtype:
        return tensor.cpu()
    return source.as_strided(tensor.shape, tensor.stride(), source.storage_offset() + tensor.storage_offset())
