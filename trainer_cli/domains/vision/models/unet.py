"""The U-Net for segmentation."""

import itertools
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.config.schema import Count
from trainer_cli.data.head_spec import HeadSpec, get_output_size
from trainer_cli.data.schema import DataSpec
from trainer_cli.models.image_inputs import convert_to_images, get_image_shape
from trainer_cli.utils.capabilities import Capability, declare_capabilities


def _build_block(in_channels: int, out_channels: int) -> nn.Sequential:
    block = nn.Sequential()
    for conv_in_channels in (in_channels, out_channels):
        block.append(nn.Conv2d(conv_in_channels, out_channels, 3, padding=1, bias=False))
        block.append(nn.BatchNorm2d(out_channels))
        block.append(nn.ReLU(inplace=True))
    return block


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class UNet(nn.Module):
    """A U-Net (Ronneberger et al., 2015), for segmentation. Each entry of `channels` is a level at half the size."""

    def __init__(
        self,
        data_spec: DataSpec,
        channels: Annotated[list[Count], Field(min_length=1)] = [16, 32, 64, 128],  # noqa: B006
        head_spec: HeadSpec | None = None,
    ) -> None:
        super().__init__()
        encoder_channels = itertools.pairwise([get_image_shape(data_spec)[0], *channels])
        self.down = nn.ModuleList(itertools.starmap(_build_block, encoder_channels))
        decoder_channels = list(itertools.pairwise(reversed(channels)))
        self.narrow = nn.ModuleList(nn.Conv2d(in_count, out_count, 1) for in_count, out_count in decoder_channels)
        self.up = nn.ModuleList(_build_block(2 * out_count, out_count) for _, out_count in decoder_channels)
        self.head = nn.Conv2d(channels[0], get_output_size(data_spec, head_spec), 1)

    def forward(self, inputs: Tensor) -> Tensor:
        features = convert_to_images(inputs)
        skip_connections: list[Tensor] = []
        for level, block in enumerate(self.down):
            if level > 0:
                skip_connections.append(features)
                features = functional.max_pool2d(features, 2, ceil_mode=True)
            features = block(features)
        for projection, block in zip(self.narrow, self.up, strict=True):
            skip_features = skip_connections.pop()
            height, width = skip_features.shape[2:]
            # Nearest-neighbour upsampling and cropping support any size, and have a deterministic gradient on CUDA.
            upsampled_features = functional.interpolate(projection(features), scale_factor=2.0)[..., :height, :width]
            features = block(torch.cat([skip_features, upsampled_features], 1))
        return self.head(features)
