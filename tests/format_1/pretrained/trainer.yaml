model:
  type: huggingface
  name: tiny
optimizer:
  type: sgd
  lr: 0.1
data:
  train:
    type: table
    path: reviews.csv
    target: label
  val_fraction: 0.2
  batch_size: 8
  ops:
  - type: tokenize
    column: text
    tokenizer: tiny
train:
  num_passes: 2
  save_dir: run
hooks:
  checkpoint:
    every_passes: null
