model:
  type: cnn
  channels:
  - 3
  dropout: 0.2
optimizer:
  lr: 0.01
data:
  train:
    type: image_folder
    path: photos
    size: 6
  val_fraction: 0.25
  batch_size: 4
  ops:
  - type: random_crop
    size: 6
    padding: 1
  - random_flip
  - normalize
  callbacks:
    op_schedule:
      op: random_flip
      option: p
      values:
        1: 0.9
train:
  num_passes: 2
  save_dir: run
hooks:
  checkpoint:
    every_passes: null
