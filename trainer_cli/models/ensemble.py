"""Ensembles of the fold models that cross-validation trains."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import map_tensors
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities


class BatchSlice(NamedTuple):
    """The rows `start` to `stop` of a global batch of `total` rows, as one rank or micro-batch receives them."""

    start: int
    stop: int
    total: int


class Ensemble(nn.Module):
    """A model whose output is the mean of `size` members' outputs, except inside `route_rows`."""

    route: Tensor | None = None
    batch_slice: BatchSlice | None = None
    output_scale: Tensor
    output_shift: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    @contextmanager
    def route_rows(self, member_indices: Tensor | None, batch_slice: BatchSlice | None = None) -> Iterator[None]:
        """Within this context, compute each row with one ensemble member only.

        `member_indices` has one index per row, or is None to average all members. `batch_slice` locates the rows in
        the global batch, so that the result does not depend on its partitioning. None means the entire batch.
        """
        vars(self).update(route=member_indices, batch_slice=batch_slice)
        try:
            yield
        finally:
            del vars(self)["route"], vars(self)["batch_slice"]

    def set_output_scaling(self, scale: Tensor, shift: Tensor) -> None:
        """Apply `output * scale + shift` to each ensemble member. Both have the shape (members, outputs)."""
        self.register_buffer("output_scale", scale)
        self.register_buffer("output_shift", shift)

    def average_outputs(self, member_outputs: Tensor) -> Tensor:
        """Scale outputs of the shape (members, rows, ...) and return their mean over the members."""
        if hasattr(self, "output_scale"):
            flat_outputs = member_outputs.reshape(self.size, member_outputs.shape[1], -1)
            scaled_outputs = flat_outputs * self.output_scale[:, None] + self.output_shift[:, None]
            member_outputs = scaled_outputs.view_as(member_outputs)
        return member_outputs.mean(0)

    def finalize_routed_outputs(self, outputs: Tensor, member_indices: Tensor) -> Tensor:
        """Scale `outputs`, whose row `i` was computed by the member `member_indices[i]`."""
        if hasattr(self, "output_scale"):
            flat_outputs = outputs.reshape(len(outputs), -1)
            scaled_outputs = flat_outputs * self.output_scale[member_indices] + self.output_shift[member_indices]
            outputs = scaled_outputs.view_as(outputs)
        if outputs.requires_grad:
            # The loss is a mean over all members' rows, but each member needs the gradient of the mean over its rows.
            outputs.register_hook(lambda gradient, size=self.size: gradient * size)
        return outputs


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class ModuleEnsemble(Ensemble):
    """An ensemble of independent modules, each of which returns one tensor with a batch dimension."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__(len(members))
        self.members = nn.ModuleList(members)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        route = self.route
        if route is None:
            member_outputs = [_extract_tensor(member(*args, **kwargs)) for member in self.members]
            return self.average_outputs(torch.stack(member_outputs))

        def run_member(member_index: int, row_mask: Tensor) -> Tensor:
            member_args, member_kwargs = map_tensors(lambda tensor: tensor[row_mask.to(tensor.device)], (args, kwargs))
            return _extract_tensor(self.members[member_index](*member_args, **member_kwargs))

        return self.finalize_routed_outputs(map_routed_rows(run_member, route), route)


def map_routed_rows(run_member: Callable[[int, Tensor], Tensor], route: Tensor) -> Tensor:
    """Call `run_member(member_index, row_mask)` for each member in `route`, and return the outputs in row order.

    This reads `route` back from its device.
    """
    member_outputs = [run_member(member_index, route == member_index) for member_index in route.unique().tolist()]
    return torch.cat(member_outputs)[route.argsort(stable=True).argsort()]


def get_ensemble_members(model: nn.Module) -> list[nn.Module]:
    """Return the members of a `ModuleEnsemble`, or any other model as the only element."""
    return list(model.members) if isinstance(model, ModuleEnsemble) else [model]


def _extract_tensor(outputs: Any) -> Tensor:
    outputs = getattr(outputs, "logits", outputs)
    if not isinstance(outputs, Tensor) or not outputs.ndim:
        actual = "a scalar tensor" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise InputError(
            "data.folds averages the fold models' outputs, so each must return one tensor with a batch dimension. "
            f"It returned {actual}."
        )
    return outputs
