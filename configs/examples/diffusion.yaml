# A denoising diffusion model. The run is measured in steps, and a moving average of the weights draws the samples.
base: [fashion.yaml]
imports: [diffusion.py]
train: {save_dir: runs/diffusion, num_steps: 1500}
model: {type: diffusion.Denoiser, width: 24}
task: diffusion.Denoising
data: {batch_size: 64, val_fraction: 0.01}
optimizer:
  lr: 0.003
  clip_norm: 1
  schedule: {type: cosine, warmup_steps: 50}
hooks:
  ema: {decay: 0.99}
  samples: diffusion.Samples
