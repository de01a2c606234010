"""Adaptive average pooling with a deterministic gradient."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD, Capability.DETERMINISTIC_FORWARD)
class GridPool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling that also trains in deterministic mode, where torch's CUDA kernel raises an error."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-2:] == self.output_size:
            return input
        if not torch.are_deterministic_algorithms_enabled():
            return super().forward(input)
        for axis, cell_count in zip((-2, -1), cast(tuple[int, int], self.output_size), strict=True):
            input = _pool_axis(input, axis, cell_count)
        return input


def _pool_axis(values: Tensor, axis: int, cell_count: int) -> Tensor:
    length = values.shape[axis]
    cell_means = []
    for cell_index in range(cell_count):
        start = cell_index * length // cell_count
        stop = math.ceil((cell_index + 1) * length / cell_count)
        cell_means.append(values.narrow(axis, start, stop - start).mean(axis))
    return torch.stack(cell_means, axis)
