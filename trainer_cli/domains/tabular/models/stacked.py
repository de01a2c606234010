"""Layers for several networks of the same shape, computed with one batched matrix multiplication."""

import torch
from torch import Tensor, nn

from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD, Capability.DETERMINISTIC_FORWARD)
class StackedLinear(nn.Module):
    """Map (nets, rows, in_features) to (nets, rows, out_features).

    `stack_shape` is `(nets,)`, or `()` for one network, whose parameters then have `nn.Linear`'s shapes. With
    `init_std`, the weights start at that standard deviation regardless of width and the product is scaled by
    `in_features ** -0.5` instead, so one learning rate suits layers of any width.
    """

    def __init__(
        self, stack_shape: tuple[int, ...], in_features: int, out_features: int, init_std: float | None = None
    ) -> None:
        super().__init__()
        width_scale: float = in_features**-0.5
        weight = torch.empty(*stack_shape, out_features, in_features)
        bias = torch.zeros(*stack_shape, out_features)
        if init_std is None:
            weight.uniform_(-width_scale, width_scale)
            bias.uniform_(-width_scale, width_scale)
        else:
            weight = weight.normal_() * init_std
        self.weight_scale = 1.0 if init_std is None else width_scale
        self.bias_scale = 1.0 if init_std is None else 0.1
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    def forward(self, inputs: Tensor) -> Tensor:
        out_features, in_features = self.weight.shape[-2:]
        weight = self.weight.view(-1, out_features, in_features)
        bias = self.bias.view(-1, 1, out_features)
        return torch.baddbmm(bias, inputs, weight.mT, beta=self.bias_scale, alpha=self.weight_scale)


def group_rows(inputs: Tensor, group_indices: Tensor, group_count: int, max_group_size: int) -> tuple[Tensor, Tensor]:
    """Scatter (..., rows, features) into zero-padded groups: (..., group_count, capacity, features).

    Also return each row's index into the flattened (group_count * capacity) dimension. On a CPU, the capacity is the
    size of the largest group. Elsewhere it is the bound `max_group_size`, since computing the padding costs less than
    reading the size back from the device, and the shapes stay static.
    """
    is_in_group = group_indices[:, None] == torch.arange(group_count, device=group_indices.device)
    cumulative_counts = is_in_group.cumsum(0)
    capacity = int(cumulative_counts[-1].max()) if inputs.is_cpu else max_group_size
    slot_indices = group_indices * capacity + cumulative_counts.gather(1, group_indices[:, None])[:, 0] - 1
    grouped_inputs = inputs.new_zeros(*inputs.shape[:-2], group_count * capacity, inputs.shape[-1])
    return grouped_inputs.index_copy(-2, slot_indices, inputs).unflatten(-2, (group_count, capacity)), slot_indices
