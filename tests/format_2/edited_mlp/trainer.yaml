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
    type: edit_mlp.EditBuiltIns
optimizer:
  lr: 0.01
imports:
- edit_mlp.py
model:
  type: mlp
  hidden:
  - 6
  dropout: 0.1
data:
  train:
    type: table
    path: t.csv
    target: label
  val_fraction: 0.25
  batch_size: 8
