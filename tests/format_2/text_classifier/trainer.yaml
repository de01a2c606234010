train:
  save_dir: run
  num_passes: 3
  device: cpu
  threads: 1
  lora:
    rank: 2
hooks:
  checkpoint:
    every_passes: null
  progress: null
optimizer:
  lr: 0.01
model:
  type: huggingface
  name: tiny
data:
  train:
    type: table
    path: t.csv
    target: y
  val_fraction: 0.25
  batch_size: 8
  ops:
  - type: tokenize
    column: text
    tokenizer: tiny
    max_length: 16
