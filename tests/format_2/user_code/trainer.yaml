train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
  decay:
    type: user_parts.Decay
optimizer: null
imports:
- user_parts.py
model: user_parts.Network
task: user_parts.Alternating
optimizers:
  head:
    match: head
    type: torch.optim.NAdam
    lr: 0.01
  body:
    match: body
    type: adamw
    schedule: cosine
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
  ops:
  - type: user_parts.Jitter
    training_only: true
  callbacks:
    grow:
      type: user_parts.GrowJitter
