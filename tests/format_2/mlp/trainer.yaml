train:
  save_dir: run
  num_passes: 30
  device: cpu
  threads: null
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
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
