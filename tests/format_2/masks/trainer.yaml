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
  type: unet
  channels:
  - 2
  - 4
task: segmentation
data:
  train:
    type: masks
    path: cells
    size: 8
    channels: 1
  val_fraction: 0.2
  batch_size: 4
  ops:
  - type: random_flip
    keys:
    - input
    - target
