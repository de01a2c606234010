train:
  strategy: fsdp
  num_passes: 2
  save_dir: run
model:
  type: mlp
  hidden:
  - 4
optimizer:
  lr: 0.01
hooks:
  ema: {}
  checkpoint:
    every_passes: null
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
