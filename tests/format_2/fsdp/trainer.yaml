train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
  strategy: fsdp
hooks:
  checkpoint:
    every_passes: null
  progress: null
  ema:
    decay: 0.9
optimizer:
  lr: 0.01
model:
  type: mlp
  hidden:
  - 6
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
