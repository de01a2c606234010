# A GAN. The task takes the step itself, with an optimizer for each network.
base: [fashion.yaml]
imports: [gan.py]
train: {save_dir: runs/gan, num_passes: 10}
model: {type: gan.Gan, noise: 64}
task: gan.Adversarial
optimizers:
  d: {match: discriminator, type: adam, lr: 0.0004, betas: [0.5, 0.999]}
  g: {match: generator, type: adam, lr: 0.0004, betas: [0.5, 0.999]}
hooks:
  samples: gan.Samples
