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
- stateless_stream.py
model:
  type: mlp
  hidden:
  - 6
data:
  train: stateless_stream.Stateless
  val: stateless_stream.Stateless
  batch_size: 8
