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
data:
  train:
    type: shards
    path: shards/*.jsonl
    target: y
    mix: 2
  val_fraction: 0.25
  split: random
  batch_size: 8
