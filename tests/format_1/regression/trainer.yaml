task: regression
model:
  type: tabular
  hidden:
  - 4
  embedding_size: 2
  ramps: 2
optimizer:
  lr: 0.02
  schedule: cosine
hooks:
  ema:
    decay: 0.9
  early_stopping: {}
  checkpoint:
    every_passes: null
data:
  train:
    type: table
    path: customers.csv
    target: spend
    columns:
      joined: ignore
  val_fraction: 0.25
  batch_size: 8
train:
  num_passes: 2
  save_dir: run
