train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
hooks:
  checkpoint:
    every_passes: null
  progress: null
  edit:
    type: edit_cnn.EditBuiltIns
optimizer:
  lr: 0.01
imports:
- edit_cnn.py
model:
  type: cnn
  channels:
  - 2
  dropout: 0.1
data:
  train:
    type: arrays
    path: train.npz
  val_fraction: 0.2
  batch_size: 8
