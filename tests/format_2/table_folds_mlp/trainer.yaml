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
  type: mlp
  hidden:
  - 6
task: regression
data:
  train:
    type: table
    path: t.csv
    target:
    - y
    - z
  folds: 2
  split:
    group: user
  batch_size: 8
