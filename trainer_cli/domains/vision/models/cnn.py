"""A small convolutional network for training from scratch."""

import math
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from trainer_cli.config.schema import BelowOne, Count
from trainer_cli.data.head_spec import HeadSpec, get_output_size
from trainer_cli.data.schema import DataSpec
from trainer_cli.models.grid_pool import GridPool
from trainer_cli.models.image_inputs import convert_to_images, get_image_shape
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_MAX_GRID_SIDE = 4


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Cnn(nn.Module):
    """A block of 3x3 convolutions for each entry of `channels`. Each block halves the height and width."""

    def __init__(
        self,
        data_spec: DataSpec,
        channels: Annotated[list[Count], Field(min_length=1)] = [32, 64, 128],  # noqa: B006
        convs_per_block: Count = 1,
        batch_norm: bool = True,
        dropout: BelowOne = 0.0,
        head_spec: HeadSpec | None = None,
    ) -> None:
        super().__init__()
        in_channels, height, width = get_image_shape(data_spec)
        self.backbone = nn.Sequential()
        for out_channels in channels:
            self.backbone.append(_build_block(in_channels, out_channels, convs_per_block, batch_norm))
            in_channels = out_channels
            height = math.ceil(height / 2)
            width = math.ceil(width / 2)
        grid_size = (min(height, _MAX_GRID_SIDE), min(width, _MAX_GRID_SIDE))
        self.backbone.extend([GridPool(grid_size), nn.Flatten()])
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(in_channels * math.prod(grid_size), get_output_size(data_spec, head_spec))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.dropout(self.backbone(convert_to_images(inputs))))


def _build_block(in_channels: int, out_channels: int, conv_count: int, batch_norm: bool) -> nn.Sequential:
    block = nn.Sequential()
    for index in range(conv_count):
        block.append(nn.Conv2d(out_channels if index else in_channels, out_channels, 3, padding=1, bias=not batch_norm))
        if batch_norm:
            block.append(nn.BatchNorm2d(out_channels))
        if index == conv_count - 1:
            # Pooling before the ReLU produces the same values and applies the ReLU to a quarter of the elements.
            block.append(nn.MaxPool2d(2, ceil_mode=True))
        block.append(nn.ReLU(inplace=True))
    return block
