train:
  save_dir: run
  num_passes: 9
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
  ema:
    decay: 0.9
  early_stopping:
    patience: 4
    min_delta: 10.0
  reduce_on_plateau:
    patience: 1
    min_delta: 10.0
  parameter_stats:
    every_steps: 4
  time_limit:
    hours: 1
optimizer:
  lr: 0.01
model:
  type: mlp
  hidden:
  - 6
  batch_norm: true
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
