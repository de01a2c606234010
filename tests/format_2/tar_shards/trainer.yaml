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
  type: cnn
  channels:
  - 2
data:
  train:
    type: shards
    path: shards
    size: 6
  val_fraction: 0.25
  batch_size: 8
