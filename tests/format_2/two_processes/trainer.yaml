train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
optimizer:
  lr: 0.01
model:
  type: mlp
  hidden:
  - 6
  batch_norm: true
  dropout: 0.2
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
