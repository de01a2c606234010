"""Detecting writes to parameters that FSDP would discard, as in a momentum update or an EMA codebook.

In a forward pass, a unit's parameters are temporary copies of all ranks' shards. At any other time they are DTensors,
on which an assignment to `data` has no effect.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.tensors import compute_bit_checksum, get_local_shard, is_sharded

_NAME_ATTRIBUTE = "_sharded_parameter_name"
# A comparison waits for the device, so after this many calls it runs only when the call count is a power of two.
_ALWAYS_CHECKED_CALL_COUNT = 16
_tensor_data: Any = Tensor.data  # The descriptor that DTensor inherits.


def reject_discarded_writes(model: nn.Module, units: list[nn.Module]) -> None:
    """Make each write that the sharded `model` would discard raise `InputError`."""
    from torch.distributed.tensor import DTensor

    DTensor.data = property(_tensor_data.__get__, _set_sharded_data)  # type: ignore[assignment]
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            setattr(parameter, _NAME_ATTRIBUTE, name)
    names = {module: name for name, module in model.named_modules()}
    for unit in (*units, model):
        check = _ForwardWriteCheck(model, unit, names[unit])
        unit.register_forward_pre_hook(torch.compiler.disable(check.record_checksums))
        unit.register_forward_hook(torch.compiler.disable(check.compare_checksums), prepend=True)


def _set_sharded_data(tensor: Tensor, value: Tensor) -> None:
    name = getattr(tensor, _NAME_ATTRIBUTE, None)
    # After `data *= factor`, the value is the tensor's own shard.
    if name and not get_local_shard(value).is_set_to(get_local_shard(tensor)):
        raise InputError(
            f"train.strategy=fsdp cannot apply an assignment to `.data` of the sharded parameter {name}. Write in "
            "place instead, as with `.data.copy_(value)`, in a hook's `after_train_iter`. Or set train.strategy=ddp."
        )
    _tensor_data.__set__(tensor, value)


class _ForwardWriteCheck:
    """Compares the gathered parameters of one unit before and after its forward pass in training."""

    not_saved = ("_model", "_call_count", "_checksums")

    def __init__(self, model: nn.Module, unit: nn.Module, unit_name: str) -> None:
        self._model = model
        self._unit_name = unit_name
        self._sharded_names = tuple(name for name, value in unit.named_parameters(unit_name) if is_sharded(value))
        self._call_count = 0
        self._checksums: dict[str, Tensor] = {}

    def record_checksums(self, unit: nn.Module, inputs: Any) -> None:
        self._checksums = {}
        if self._model.training:
            self._call_count += 1
            if self._call_count <= _ALWAYS_CHECKED_CALL_COUNT or self._call_count.bit_count() == 1:
                self._checksums = self._compute_checksums(unit)

    def compare_checksums(self, unit: nn.Module, inputs: Any, outputs: Any) -> None:
        if not self._checksums:
            return
        checksums = self._compute_checksums(unit)
        if names := [name for name, value in self._checksums.items() if not value.equal(checksums.get(name, value))]:
            raise InputError(
                f"train.strategy=fsdp would discard the forward pass's write to {format_truncated_list(names)}, "
                "since it runs on a gathered copy. Write in a hook's `after_train_iter`, register the tensor as a "
                "buffer, or set train.strategy=ddp."
            )

    def _compute_checksums(self, unit: nn.Module) -> dict[str, Tensor]:
        """Return a checksum of each parameter that is currently gathered."""
        parameters = dict(unit.named_parameters(self._unit_name))
        return {
            name: compute_bit_checksum(parameters[name])
            for name in self._sharded_names
            if name in parameters and not is_sharded(parameters[name])
        }
