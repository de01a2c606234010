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
    type: edit_tabular.EditBuiltIns
optimizer:
  lr: 0.01
imports:
- edit_tabular.py
model:
  type: tabular
  hidden:
  - 6
  embedding_size: 2
  ramps: 3
  text_size: 3
  waves: 2
  nets: 2
data:
  train:
    type: table
    path: t.csv
    target: label
  val_fraction: 0.25
  batch_size: 8
