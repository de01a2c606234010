"""Ordinary PyTorch modules, as a user would write them. Every contender trains the same ones."""

import itertools
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional


def build_mlp(widths: list[int], activation: str = "ReLU") -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), getattr(nn, activation)())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


def build_cnn(widths: list[int], image_size: int, kernel_size: int = 3) -> nn.Sequential:
    blocks = [
        nn.Sequential(_build_conv_block(*pair, kernel_size), nn.MaxPool2d(2)) for pair in itertools.pairwise(widths)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(widths[-1] * (image_size >> len(blocks)) ** 2, 10))


class FunctionalCnn(nn.Module):
    """In the style of tutorials: functions between the layers, and `.view()` before the head."""

    def __init__(self, widths: list[int], image_size: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in itertools.pairwise(widths))
        self.hidden = nn.Linear(widths[-1] * (image_size >> len(self.convs)) ** 2, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, images: Tensor) -> Tensor:
        for conv in self.convs:
            images = functional.max_pool2d(functional.relu(conv(images)), 2)
        return self.head(functional.relu(self.hidden(images.view(len(images), -1))))


def build_photo_cnn() -> nn.Sequential:
    return nn.Sequential(
        _build_conv_block(3, 16, stride=2),
        _build_conv_block(16, 32, stride=2),
        _build_conv_block(32, 64, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


class FrozenResNet(nn.Module):
    def __init__(self) -> None:
        from trainer_cli import NumberTarget
        from trainer_cli.data.schema import DataSpec, TensorSpec
        from trainer_cli.domains.vision.models.resnet import ResNet

        super().__init__()
        input_spec = TensorSpec(name="input", shape=(None, 3, 64, 64), dtype="float32")
        data_spec = DataSpec(tensors=[input_spec], targets={"y": NumberTarget()})
        self.backbone = ResNet(data_spec).requires_grad_(False).eval()
        self.backbone.fc = nn.Identity()
        self.head = nn.Linear(512, 10)

    def train(self, mode: bool = True) -> Self:
        """Leave the backbone in evaluation mode."""
        self.training = mode
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        projections = self.attention_in(self.attention_norm(hidden_states)).chunk(3, 2)
        query, key, value = (tensor.unflatten(2, (self.head_count, -1)).transpose(1, 2) for tensor in projections)
        attention_output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden_states = hidden_states + self.attention_out(attention_output.transpose(1, 2).flatten(2))
        return hidden_states + self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(hidden_states))))


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, block_size: int, vocabulary_size: int = 256) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Parameter(torch.zeros(block_size, width))
        self.layers = nn.Sequential(*(_TransformerBlock(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary_size, bias=False)
        self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                is_residual_output = name.endswith("_out.weight")
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5 if is_residual_output else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions))


class Gan(nn.Module):
    """Two MLPs for 28 x 28 images. `forward` returns the discriminator's logits."""

    def __init__(self, noise_size: int = 64, width: int = 256) -> None:
        super().__init__()
        self.noise_size = noise_size
        self.generator = nn.Sequential(build_mlp([noise_size, width, 2 * width, 784], "LeakyReLU"), nn.Tanh())
        self.discriminator = build_mlp([784, 2 * width, width, 1], "LeakyReLU")

    def forward(self, images: Tensor) -> Tensor:
        return self.discriminator(images)

    def run_step(self, real_images: Tensor, update_network: Callable[[str, Tensor], object]) -> Tensor:
        """Update both networks with the contender's `update_network(name, loss)`, and return the generator's loss."""
        fake_images = self.generator(torch.randn(len(real_images), self.noise_size, device=real_images.device))
        real_loss = functional.softplus(-self(real_images)).mean()
        fake_loss = functional.softplus(self(fake_images.detach())).mean()
        update_network("discriminator", real_loss + fake_loss)
        generator_loss = functional.softplus(-self(fake_images)).mean()
        update_network("generator", generator_loss)
        return generator_loss
