model:
  type: mlp
  hidden:
  - 2
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
sweep:
  method: grid
  space:
    optimizer.lr:
    - 0.001
    - 0.05
    - 0.01
train:
  num_passes: 2
  save_dir: run
hooks:
  checkpoint:
    every_passes: null
