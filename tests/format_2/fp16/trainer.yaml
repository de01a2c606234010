train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
  precision: fp16
  on_nan: skip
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
