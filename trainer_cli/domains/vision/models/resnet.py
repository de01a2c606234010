"""Residual networks."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.data.head_spec import HeadSpec, get_output_size
from trainer_cli.data.schema import DataSpec
from trainer_cli.models.image_inputs import convert_to_images, get_image_shape
from trainer_cli.utils.capabilities import Capability, declare_capabilities

_BLOCK_COUNTS_BY_DEPTH = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_STEM_CHANNELS = 64


class ConvSpec(NamedTuple):
    out_channels: int
    kernel_size: int
    stride: int


def _build_conv(in_channels: int, spec: ConvSpec) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, spec.out_channels, spec.kernel_size, spec.stride, spec.kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _get_block_specs(channels: int, stride: int, is_bottleneck: bool) -> list[ConvSpec]:
    if is_bottleneck:
        return [ConvSpec(channels, 1, 1), ConvSpec(channels, 3, stride), ConvSpec(4 * channels, 1, 1)]
    return [ConvSpec(channels, 3, stride), ConvSpec(channels, 3, 1)]


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD, Capability.DETERMINISTIC_FORWARD)
class Block(nn.Module):
    """A convolution and a batch norm for each of `conv_specs`, with a shortcut connection around them."""

    def __init__(self, in_channels: int, conv_specs: list[ConvSpec]) -> None:
        super().__init__()
        self.depth = len(conv_specs)
        channels = in_channels
        for layer_number, spec in enumerate(conv_specs, 1):
            self.add_module(f"conv{layer_number}", _build_conv(channels, spec))
            self.add_module(f"bn{layer_number}", nn.BatchNorm2d(spec.out_channels))
            channels = spec.out_channels
        stride = max(spec.stride for spec in conv_specs)
        self.downsample = (
            None
            if stride == 1 and channels == in_channels
            else nn.Sequential(_build_conv(in_channels, ConvSpec(channels, 1, stride)), nn.BatchNorm2d(channels))
        )

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs
        for layer_number in range(1, self.depth + 1):
            features = getattr(self, f"conv{layer_number}")(features)
            features = getattr(self, f"bn{layer_number}")(features)
            if layer_number < self.depth:
                features = functional.relu(features, inplace=True)
        shortcut = self.downsample(inputs) if self.downsample else inputs
        return functional.relu(features + shortcut, inplace=True)


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD, Capability.SEQUENTIAL_STAGES)
class ResNet(nn.Module):
    """ResNet-18, 34 or 50 (He et al., 2015), with the parameter names that published weights use."""

    def __init__(self, data_spec: DataSpec, depth: Literal[18, 34, 50] = 18, head_spec: HeadSpec | None = None) -> None:
        super().__init__()
        self.conv1 = _build_conv(get_image_shape(data_spec)[0], ConvSpec(_STEM_CHANNELS, 7, 2))
        self.bn1 = nn.BatchNorm2d(_STEM_CHANNELS)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        in_channels = _STEM_CHANNELS
        for stage_index, block_count in enumerate(_BLOCK_COUNTS_BY_DEPTH[depth]):
            stage = nn.Sequential()
            for block_index in range(block_count):
                stride = 2 if stage_index > 0 and block_index == 0 else 1
                conv_specs = _get_block_specs(_STEM_CHANNELS * 2**stage_index, stride, is_bottleneck=depth == 50)
                stage.append(Block(in_channels, conv_specs))
                in_channels = conv_specs[-1].out_channels
            self.add_module(f"layer{stage_index + 1}", stage)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(in_channels, get_output_size(data_spec, head_spec))

    def forward(self, inputs: Tensor) -> Tensor:
        for stage in self.get_stages():
            inputs = stage(inputs)
        return inputs

    def get_stages(self) -> list[Callable[[Tensor], Tensor]]:
        """Return the callables that `forward` applies in order."""
        return [convert_to_images, *self.children()]
