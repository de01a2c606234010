import torch
from torch import nn
from torch.nn.functional import softplus

from trainer_cli import Hook, Task


class Gan(nn.Module):
    def __init__(self, noise: int = 64):
        super().__init__()
        self.noise = noise
        self.generator = nn.Sequential(
            *(
                nn.Linear(noise, 256),
                nn.BatchNorm1d(256),
                nn.ReLU(),
                nn.Linear(256, 512),
                nn.BatchNorm1d(512),
                nn.ReLU(),
            ),
            *(nn.Linear(512, 784), nn.Sigmoid(), nn.Unflatten(1, (28, 28))),
        )
        self.discriminator = nn.Sequential(
            nn.Flatten(),
            nn.Linear(784, 256),
            nn.LeakyReLU(0.2),
            nn.Linear(256, 128),
            nn.LeakyReLU(0.2),
            nn.Linear(128, 1),
        )

    def forward(self, images):
        return self.discriminator(2 * images - 1)

    def sample_images(self, count):
        return self.generator(torch.randn(count, self.noise, device=self.generator[0].weight.device))


class Adversarial(Task):
    def training_step(self, model, batch, optimizers):
        real = batch["input"]
        fake = model.sample_images(len(real))
        d_loss = optimizers["d"].update(softplus(-model(real)).mean() + softplus(model(fake.detach())).mean())
        g_loss = optimizers["g"].update(softplus(-model(fake)).mean())
        return {"loss": g_loss, "d_loss": d_loss}


class Samples(Hook):
    observes_only = True

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if batch_idx == 0:  # Here the model is in evaluation mode, so sampling does not update batch norm's statistics.
            runner.log_image("samples", runner.model.sample_images(36))
