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
  type: tabular
  hidden:
  - 6
  embedding_size: 2
  ramps: 3
  text_size: 3
  nets: 2
  waves: 2
  gated: true
  bins: false
  category_dropout: 0.1
task:
  type: classification
  threshold: f1
  positive: 'yes'
data:
  train:
    type: table
    path: t.csv
    target: label
    weight: w
  folds: 2
  batch_size: 8
