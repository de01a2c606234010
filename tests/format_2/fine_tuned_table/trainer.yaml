train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
  init_model_path: initial
hooks:
  checkpoint:
    every_passes: null
  progress: null
optimizer:
  lr: 0.01
model:
  type: tabular
  hidden:
  - 6
  embedding_size: 2
  ramps: 3
  text_size: 3
  bins: false
data:
  train:
    type: table
    path: t.csv
    target: label
  folds: 2
  batch_size: 8
