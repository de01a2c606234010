import torch
from torch import nn

from trainer_cli import Hook, Task


def build_convolution(in_channels, out_channels, stride=1):
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.GroupNorm(4, out_channels), nn.SiLU())


class Denoiser(nn.Module):
    """A small U-Net. A noisy image is cos(angle) * image + sin(angle) * noise, and it predicts the velocity."""

    def __init__(self, width: int = 24):
        super().__init__()
        self.first = build_convolution(2, width)
        self.down = build_convolution(width, 2 * width, 2)
        self.middle = nn.Sequential(
            build_convolution(2 * width, 2 * width, 2),
            build_convolution(2 * width, 2 * width),
            build_convolution(2 * width, 2 * width),
            nn.Upsample(scale_factor=2),
        )
        self.up = nn.Sequential(build_convolution(2 * width, width), nn.Upsample(scale_factor=2))
        self.last = nn.Sequential(build_convolution(width, width), nn.Conv2d(width, 1, 1))

    def forward(self, noisy, angle):
        fine = self.first(torch.cat([noisy, angle.expand_as(noisy)], 1))
        coarse = self.down(fine)
        return self.last(fine + self.up(coarse + self.middle(coarse)))


class Denoising(Task):
    def forward(self, model, batch):
        images = 2 * batch["input"][:, None] - 1
        noise = torch.randn_like(images)
        angle = torch.rand_like(images[:, :, :1, :1]) * torch.pi / 2
        velocity = angle.cos() * noise - angle.sin() * images
        return model(angle.cos() * images + angle.sin() * noise, angle), velocity

    def loss(self, outputs, batch):
        return nn.functional.mse_loss(*outputs)


class Samples(Hook):
    observes_only = True

    @torch.no_grad()
    def after_val(self, runner, step_count=30):
        images = torch.randn(36, 1, 28, 28, device=runner.group.device)
        angle_step = torch.tensor(torch.pi / 2 / step_count)
        for angle in angle_step * torch.arange(step_count, 0, -1, device=images.device):
            images = angle_step.cos() * images - angle_step.sin() * runner.model(images, angle)
        runner.log_image("samples", (images.clamp(-1, 1) + 1) / 2)
