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
  type: pretrained
  name: tiny
data:
  train:
    type: image_folder
    path: photos
    size: 12
  val_fraction: 0.2
  batch_size: 6
