train:
  save_dir: run
  num_passes: 2
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
optimizer:
  lr: 0.01
imports:
- pause_sweep.py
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
sweep:
  method: grid
  prune: true
  space:
    optimizer.lr:
    - 0.001
    - 0.05
    - 0.01
