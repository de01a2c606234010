import torch
from torch import nn
from torch.nn import functional

from trainer_cli import Hook, Task


class Vae(nn.Module):
    def __init__(self, latent: int = 16):
        super().__init__()
        self.latent = latent
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 400), nn.ReLU(), nn.Linear(400, 784), nn.Unflatten(1, (28, 28)))

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, 1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


class Elbo(Task):
    def __init__(self, warmup_steps: int = 400):
        self.warmup_steps = warmup_steps

    def loss(self, outputs, batch):
        logits, mean, log_variance = outputs
        errors = functional.binary_cross_entropy_with_logits(logits, batch["input"], reduction="none")
        reconstruction = errors.sum((1, 2)).mean()
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        kl_weight = min(1, self.step / self.warmup_steps)
        return {"loss": reconstruction + kl_weight * kl, "reconstruction": reconstruction, "kl": kl}


class Samples(Hook):
    observes_only = True

    def after_val(self, runner):
        codes = torch.randn(36, runner.model.latent, device=runner.group.device)
        runner.log_image("samples", runner.model.decoder(codes).sigmoid())
