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
imports:
- stateful_stream.py
model:
  type: mlp
  hidden:
  - 6
data:
  train: stateful_stream.Stateful
  val: stateful_stream.Stateless
  batch_size: 8
