"""Rejecting the conversion of a partial DTensor to a number, which would be the value of one shard.

A reduction of a sharded parameter or gradient, such as `weight.norm()`, is partial until a collective completes it.
That collective cannot be implicit, since the caller may run on one rank only.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from trainer_cli.errors import InputError


def reject_partial_scalars() -> None:
    """Make `item`, `float`, `int` and `bool` raise `InputError` for a partial DTensor."""
    from torch.distributed.tensor import DTensor

    for name in ("item", "__float__", "__int__", "__bool__"):
        setattr(DTensor, name, _build_checked_conversion(getattr(Tensor, name)))


def _build_checked_conversion(convert: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
    def convert_complete_tensor(tensor: Any) -> Any:
        if tensor.device_mesh.size() > 1 and any(placement.is_partial() for placement in tensor.placements):
            raise InputError(
                "Under train.strategy=fsdp, a reduction of a parameter or gradient has only this rank's part of the "
                "value. Complete it on every rank, as in `weight.norm().full_tensor().item()`, or set "
                "train.strategy=ddp."
            )
        return convert(tensor)

    return convert_complete_tensor
