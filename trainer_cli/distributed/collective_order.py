"""Detecting ranks that run different FSDP units, as with LayerDrop.

FSDP pairs collectives only by their order. If one rank skips a unit, the ranks assemble weights from the shards of
different layers, or hang. So before each unit's collective, the ranks compare on the host which unit it is for.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.errors import InputError

_END_OF_PASS = -1


class CollectiveOrderCheck:
    """Raises `InputError` on every rank as soon as the ranks are about to run different units."""

    not_saved = ("group",)

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self._unit_names: list[str] = []

    def register_hooks(self, model: nn.Module, units: list[nn.Module]) -> None:
        """Check the forward and backward passes of a sharded `model`. These hooks run before FSDP's."""
        names = {module: name for name, module in model.named_modules()}
        self._unit_names = [names[unit] for unit in units]
        for index, unit in enumerate(units):
            unit.register_forward_pre_hook(
                torch.compiler.disable(partial(self._check_unit_forward, index)), prepend=True
            )
            unit.register_forward_hook(
                torch.compiler.disable(partial(self._register_backward_check, index)), prepend=True
            )
        if units:
            model.register_forward_hook(torch.compiler.disable(self._check_end_of_forward), prepend=True)

    def _check_unit_forward(self, index: int, unit: nn.Module, inputs: Any) -> None:
        self._compare_ranks(index, "forward")

    def _register_backward_check(self, index: int, unit: nn.Module, inputs: Any, outputs: Any) -> None:
        _call_at_first_gradient(outputs, partial(self._compare_ranks, index, "backward"))

    def _check_end_of_forward(self, model: nn.Module, inputs: Any, outputs: Any) -> None:
        self._compare_ranks(_END_OF_PASS, "forward")
        check_end_of_backward = partial(self._compare_ranks, _END_OF_PASS, "backward")
        engine = torch.autograd.Variable._execution_engine
        _call_at_first_gradient(outputs, partial(engine.queue_callback, check_end_of_backward))

    def _compare_ranks(self, index: int, pass_name: str) -> None:
        indices = self.group.all_gather_integer(index)
        other_rank = next((rank for rank, rank_index in enumerate(indices) if rank_index != indices[0]), None)
        if other_rank is not None:
            raise InputError(
                f"train.strategy=fsdp needs every rank to run the same blocks in the same order, but in the "
                f"{pass_name} pass rank 0 reached {self._describe_position(indices[0])} and rank {other_rank} reached "
                f"{self._describe_position(indices[other_rank])}. Set train.strategy=ddp, or disable whatever skips "
                "blocks, such as LayerDrop. Routed experts must be inside a block that every rank runs."
            )

    def _describe_position(self, index: int) -> str:
        return "the end" if index == _END_OF_PASS else f"'{self._unit_names[index]}'"


def _call_at_first_gradient(outputs: Any, callback: partial[None]) -> None:
    tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    if tensors:
        torch.autograd.graph.register_multi_grad_hook(tensors, lambda gradient: callback(), mode="any")
