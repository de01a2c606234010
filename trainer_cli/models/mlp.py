"""The `mlp` model."""

import itertools
import math
from typing import Literal

import torch
from torch import Tensor, nn

from trainer_cli.config.schema import BelowOne, Count
from trainer_cli.data.head_spec import HeadSpec, get_output_size
from trainer_cli.data.schema import DataSpec
from trainer_cli.utils.capabilities import Capability, declare_capabilities

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
Activation = Literal["relu", "gelu", "silu", "tanh"]


def build_dense_layers(
    widths: list[int], activation: Activation, dropout: float, batch_norm: bool = False
) -> nn.Sequential:
    """Return a linear layer with its activation for each consecutive pair of `widths`."""
    layers = nn.Sequential()
    for input_width, output_width in itertools.pairwise(widths):
        layers.append(nn.Linear(input_width, output_width))
        if batch_norm:
            layers.append(nn.BatchNorm1d(output_width))
        layers.append(ACTIVATIONS[activation]())
        if dropout:
            layers.append(nn.Dropout(dropout))
    return layers


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Mlp(nn.Module):
    """Fully connected layers on the flattened input. A table's categories are one-hot encoded."""

    def __init__(
        self,
        data_spec: DataSpec,
        hidden: list[Count] = [256, 128],  # noqa: B006
        activation: Activation = "relu",
        dropout: BelowOne = 0.0,
        batch_norm: bool = False,
        head_spec: HeadSpec | None = None,
    ) -> None:
        super().__init__()
        self.category_sizes = data_spec.category_sizes
        # Each category code is replaced by one column for each category except "unknown".
        input_width = math.prod(data_spec.input_shape) + sum(size - 2 for size in self.category_sizes)
        widths = [input_width, *hidden]
        self.backbone = build_dense_layers(widths, activation, dropout, batch_norm)
        self.head = nn.Linear(widths[-1], get_output_size(data_spec, head_spec))

    def expand_category_weights(
        self, weights: dict[str, Tensor], prefix: str, previous_sizes: list[int]
    ) -> dict[str, Tensor]:
        """Return the first layer's entry of `weights`, padded with zero columns for the new categories.

        `previous_sizes` are the category counts that `weights` were trained with, and `prefix` is this module's name.
        """
        name = f"{prefix}{'backbone.0' if len(self.backbone) else 'head'}.weight"
        one_hot_widths = [size - 1 for size in previous_sizes]
        if name not in weights or weights[name].shape[1] < sum(one_hot_widths):
            return {}
        numeric_width = weights[name].shape[1] - sum(one_hot_widths)
        numeric_weights, *category_weights = weights[name].split([numeric_width, *one_hot_widths], 1)
        padded_weights = [
            nn.functional.pad(weight, (0, size - 1 - weight.shape[1]))
            for weight, size in zip(category_weights, self.category_sizes, strict=True)
        ]
        return {name: torch.cat([numeric_weights, *padded_weights], 1)}

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim != 2:
            inputs = inputs.reshape(inputs.shape[0], -1)
        if self.category_sizes:
            inputs = self._encode_categories(inputs)
        if not inputs.is_floating_point():
            inputs = inputs.to(self.head.weight.dtype)
        return self.head(self.backbone(inputs))

    def _encode_categories(self, inputs: Tensor) -> Tensor:
        """Replace the trailing code columns by one-hot columns. Code 0, an unknown category, becomes all zeros."""
        column_count = len(self.category_sizes)
        numeric_features, *code_columns = inputs.split([inputs.shape[1] - column_count, *[1] * column_count], 1)
        one_hot_features = [
            codes == torch.arange(1, size, device=inputs.device)
            for codes, size in zip(code_columns, self.category_sizes, strict=True)
        ]
        return torch.cat([numeric_features, *one_hot_features], 1)
