train:
  freeze:
  - backbone
  num_passes: 2
  save_dir: run
model:
  type: cnn
  channels:
  - 3
optimizer:
  lr: 0.01
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
hooks:
  checkpoint:
    every_passes: null
