model:
  type: launched_code.Net
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
train:
  num_passes: 2
  save_dir: run
hooks:
  checkpoint:
    every_passes: null
